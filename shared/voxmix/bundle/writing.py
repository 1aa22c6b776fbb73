"""Writing a trained bundle, which needs neither the data nor the bundle that it came from."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch
from torch import Tensor

from .. import __version__
from ..config.trained import trained_config, trained_inference
from ..config.tree import Tree, checksums, config_text, is_dynamic, literal
from ..config.workflow import Config, Workflow
from ..errors import VoxmixError
from ..report.curves import draw_learning_curve, draw_pretext_curves
from ..util.files import atomic, file_digest, read_text, write_json, write_text
from ..util.outputs import replacing
from ..util.weights import save_tensors
from ..zoo.metadata import metadata
from ..zoo.networks import ISENSEE
from .card import CURVE, model_card
from .catalog import BUNDLE, LOCATOR, PACKAGE, WEIGHTS, read_config, shipped
from .own_code import own_modules
from .pack import OWN_CODE, package_files, shareable_files
from .record import Record

_COPIED = ("LICENSE", "configs/logging.conf")
_OVERLAYS = ("evaluate", "multi_gpu_train")


def versions() -> dict[str, str]:
    found = {"voxmix": __version__, "monai": monai.__version__, "torch": torch.__version__, "numpy": np.__version__}
    return {name: str(version).partition("+")[0] for name, version in found.items()}


def source_bundle(config: Config) -> Path:
    """The bundle whose other files go with the running config, which may itself be a copy kept elsewhere."""
    files = [*_COPIED, *(f"configs/{stem}.json" for stem in ("inference", *_OVERLAYS))]
    for folder in (config.bundle_root, config.folder, shipped().get(config.tree["variant"]), PACKAGE.parent):
        if folder and all((folder / name).is_file() for name in files):
            return folder
    raise VoxmixError(f"{config.bundle_root}: not a complete bundle. Pass the bundle's folder as --bundle_root.")


def write_bundle(
    out: Path,
    workflow: Workflow,
    values: Mapping[str, Any],
    record: Record,
    weights: Mapping[str, Tensor],
    locator: Mapping[str, Any] | None = None,
) -> None:
    """Write the bundle of a run whose settings came to ``values``."""
    config, source = workflow.config, source_bundle(workflow.config)
    train = trained_config(config.tree, values, config.given, record.plan)
    network = _with_literals(workflow, config.tree["network_def"], "network_def")
    inference = trained_inference(read_config(source, "inference"), train, network, bool(locator))
    code = own_modules(inference)  # such as a mixer, without which it cannot predict
    record = replace(record, data=record.data | {"own_code": list(code)}) if code else record
    scripts = {path.relative_to(source).as_posix(): path for path in source.glob(OWN_CODE)}
    with new_bundle(out) as staged:
        write_configs(staged, source, train, inference, record)
        for name, path in (scripts | code).items():
            write_text(staged / name, read_text(path))
        if locator:
            save_tensors(staged / LOCATOR, locator)
        (draw_pretext_curves if record.self_supervised else draw_learning_curve)(staged / CURVE, record.history)
        write_text(staged / "docs" / "README.md", model_card(record))
        save_tensors(staged / WEIGHTS, {name: tensor.cpu().contiguous() for name, tensor in weights.items()})


def write_configs(out: Path, source: Path, train: Tree, inference: Tree, record: Record) -> None:
    """Write these two configs, the metadata, the record, and the files that are as in the ``source`` bundle."""
    configs = {stem: read_config(source, stem) for stem in _OVERLAYS} | {"train": train, "inference": inference}
    for stem, tree in configs.items():
        write_text(out / "configs" / f"{stem}.json", config_text(tree))
    for name in _COPIED:
        write_text(out / name, read_text(source / name))
    write_json(out / "configs/metadata.json", trained_metadata(record))
    record.write(out)


def write_ensemble(out: Path, folds: Sequence[Path], record: Record, chosen: Mapping[str, Any]) -> None:
    """Make ``out`` the bundle that averages ``folds``, which are trained bundles in it.

    ``chosen`` are the settings of prediction that replace the first fold's.
    """
    train, inference = (read_config(folds[0], stem) for stem in ("train", "inference"))
    for tree in (train, inference):
        tree |= chosen
        tree["checksums"] |= checksums(tree, [name for name in chosen if tree["checksums"][name] != "given"])
    inference["folds"] = {fold.name: file_digest(fold / WEIGHTS) for fold in folds[1:]}

    with new_bundle(out) as staged:
        for name, path in shareable_files(folds[0]).items():
            with atomic(staged / name, durable=True) as temporary:
                shutil.copyfile(path, temporary)
        write_configs(staged, folds[0], train | {"fold": "each"}, inference, record)
        write_text(staged / "docs" / "README.md", model_card(record))


def weight_files(bundle: Path) -> list[Path]:
    """Its weights, with their locator and their exports."""
    names = (WEIGHTS, LOCATOR, "models/model.ts", "models/model.onnx")
    return [bundle / name for name in names if (bundle / name).is_file()]


@contextmanager
def new_bundle(out: Path, stale: Callable[[Path], Iterable[Path]] = weight_files) -> Iterator[Path]:
    """Yield a folder for a bundle's files. They replace those in ``out`` together, and the ``stale`` ones go.

    A packed bundle's user may have no other voxmix, so such a bundle gets a copy of this one.
    """
    packed = (PACKAGE.parent / "configs" / "metadata.json").is_file()
    copies = (packed or (out / PACKAGE.name / "__init__.py").is_file()) and PACKAGE.parent.resolve() != out.resolve()

    def earlier() -> list[Path]:
        return [*stale(out), *(out.glob(f"{PACKAGE.name}/**/*.py") if copies else ())]

    with replacing(out, BUNDLE, earlier=earlier, overwrite=True, manifest=False) as staged:
        for name, path in package_files().items() if copies else ():
            write_text(staged / name, read_text(path))
        yield staged


def trained_metadata(record: Record) -> dict[str, Any]:
    organs = ", ".join(record.plan["label_names"])
    description = f"The variant {record.variant}, trained on {record.data['cases']} cases to segment {organs}."
    if source := record.data.get("imported"):
        description = f"A model that nnU-Net v2 trained on {source['dataset']} to segment {organs}."
    if record.folds:
        description += f" It is an ensemble of {len(record.folds)} folds."
    if record.self_supervised:
        description = (
            f"The encoder of {record.identity['encoder']}, trained on {record.data['cases']} unlabelled scans."
        )
    content = metadata(record.variant, description, record.plan, record.versions)
    theirs = "The authors of the imported model"
    return content | ({"authors": theirs, "copyright": theirs, "references": [ISENSEE]} if source else {})


def _with_literals(workflow: Workflow, node: Any, where: str) -> Any:
    """``node`` with each reference and expression replaced by its value, where JSON can hold that value."""
    if isinstance(node, Mapping):
        keys = [key for key in node if key != "_requires_"]
        return {key: _with_literals(workflow, node[key], f"{where}#{key}") for key in keys}
    if isinstance(node, list):
        return [_with_literals(workflow, child, f"{where}#{index}") for index, child in enumerate(node)]
    if is_dynamic(node):
        with suppress(TypeError):
            return literal(json.loads(json.dumps(workflow.get(where))))
    return node
