"""Writing a trained bundle, which needs neither the data nor the bundle that it came from."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch
from torch import nn

from .. import __version__
from ..bundle.catalog import LOCATOR, PACKAGE, WEIGHTS, blank_config, shipped
from ..bundle.config import (
    RunConfig,
    config_text,
    from_preset,
    is_dynamic,
    needed,
    package,
    part,
    plan_component,
    references,
    without_modules,
)
from ..bundle.readers import literal
from ..bundle.table import ARCHITECTURE, INHERITED, RUN, SETTINGS, Table
from ..errors import VoxmixError
from ..inference.locating import save_locator
from ..nets.locator import Locator
from ..report.curves import draw_learning_curve, draw_pretext_curves
from ..util.files import atomic, file_digest, read_json, read_text, write_json, write_text
from ..util.weights import save_tensors
from .card import CURVE, model_card
from .metadata import trained_metadata
from .own_code import own_modules
from .pack import OWN_CODE, package_files, shareable_files
from .record import Record

#: Ids that say where and how this one run took place. The trained bundle gets their defaults back.
_LOCAL = ("bundle_root", "device", "parallel_network", *(name for name, row in RUN.items() if row.local))
#: Handlers that hold this one run's server or starting weights.
_LOCAL_HANDLERS = ("MLFlowHandler", "CheckpointLoader")
COPIED = ("LICENSE", "configs/evaluate.json", "configs/multi_gpu_train.json", "configs/logging.conf")


def versions() -> dict[str, str]:
    found = {"voxmix": __version__, "monai": monai.__version__, "torch": torch.__version__, "numpy": np.__version__}
    return {name: str(version).partition("+")[0] for name, version in found.items()}


def source_bundle(settings: Table, variant: str) -> Path:
    """The bundle whose other files go with the running config, which may itself be a copy kept elsewhere."""
    for folder in (settings.bundle_root, settings.config.folder, shipped().get(variant), PACKAGE.parent):
        if folder and all((folder / name).is_file() for name in (*COPIED, "configs/inference.json")):
            return folder
    raise VoxmixError(f"{settings.bundle_root}: not a complete bundle. Pass the bundle's folder as --bundle_root.")


def write_bundle(
    out: Path, settings: Table, record: Record, network: nn.Module, locator: Locator | None = None
) -> None:
    """Write every file, the weights last: a folder with weights is always a whole bundle."""
    source = source_bundle(settings, record.variant)
    inference = _inference_config(read_json(source / "configs/inference.json"), settings, record, bool(locator))
    configs = {"configs/train.json": _train_config(settings, record), "configs/inference.json": inference}
    remove_weights(out)
    for name, content in configs.items():
        write_text(out / name, config_text(json.loads(json.dumps(content, default=str))))
    write_json(out / "configs/metadata.json", trained_metadata(record))
    for name in (*COPIED, *(str(path.relative_to(source)) for path in source.glob(OWN_CODE))):
        write_text(out / name, read_text(source / name))
    for name, path in (own := own_modules(inference)).items():  # such as a mixer, without which it cannot predict
        write_text(out / name, read_text(path))
    record = replace(record, data=record.data | {"own_code": list(own)}) if own else record
    _copy_package(out)
    if locator:
        save_locator(out / LOCATOR, locator)
    record.write(out)
    (draw_pretext_curves if record.self_supervised else draw_learning_curve)(out / CURVE, record.history)
    write_text(out / "docs" / "README.md", model_card(record))
    save_tensors(out / WEIGHTS, {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()})


def write_ensemble(out: Path, folds: Sequence[Path], record: Record, chosen: Mapping[str, Any]) -> None:
    """Make ``out`` the bundle that averages ``folds``, which are trained bundles in it. The weights come last.

    ``chosen`` are the settings of prediction that replace the first fold's.
    """
    train, inference = (read_json(folds[0] / "configs" / f"{name}.json") for name in ("train", "inference"))
    train["presets"][record.preset] |= chosen
    inference |= chosen
    inference["other_members"]["folds"] = {fold.name: file_digest(fold / WEIGHTS) for fold in folds[1:]}
    texts = {"configs/train.json": config_text(train | {"fold": "each"}), "docs/README.md": model_card(record)}
    texts["configs/inference.json"] = config_text(inference)

    def copy(name: str | Path) -> None:
        with atomic(out / name) as temporary:
            shutil.copyfile(folds[0] / name, temporary)

    remove_weights(out)
    for name in shareable_files(folds[0]).keys() - {WEIGHTS.as_posix(), *texts}:
        copy(name)
    for name, text in texts.items():
        write_text(out / name, text)
    write_json(out / "configs/metadata.json", trained_metadata(record))
    _copy_package(out)
    record.write(out)
    copy(WEIGHTS)


def remove_weights(out: Path) -> None:
    """Those that are being replaced, with their locator and their exports."""
    for name in (WEIGHTS, LOCATOR, "models/model.ts", "models/model.onnx"):
        (out / name).unlink(missing_ok=True)


def _copy_package(out: Path) -> None:
    """A packed bundle's user may have no other voxmix, and an old copy must not outlive the weights it came with."""
    packed = (PACKAGE.parent / "configs" / "metadata.json").is_file()
    if (packed or (out / PACKAGE.name / "__init__.py").is_file()) and PACKAGE.parent.resolve() != out.resolve():
        for name, path in package_files().items():
            write_text(out / name, read_text(path))


def _train_config(settings: Table, record: Record) -> dict[str, Any]:
    """The config that ran, with the plan and the architecture fixed and everything local taken out."""
    config, blank = settings.config.written, blank_config(record.variant)
    config |= {name: blank[name] for name in _LOCAL if name in blank} | {"package": package()}
    for section in ("train", "validate"):
        config[section]["dataset"]["data"] = blank[section]["dataset"]["data"]
        if isinstance(handlers := config[section].get("handlers"), list):
            handlers[:] = [one for one in handlers if not str(part(one, "_target_")).endswith(_LOCAL_HANDLERS)]
    if settings.next_round:
        config["train"]["trainer"]["max_epochs"] = blank["train"]["trainer"]["max_epochs"]
    # The user's own ids may hold data lists. Only those that something still refers to are kept.
    config = _with_referenced({name: one for name, one in config.items() if name in {*blank, *settings.names}}, config)
    for name in settings.names:
        refitted = settings.preset == "auto" and name in settings.given  # other data would get another value
        if (name in ARCHITECTURE and not refitted) or (SETTINGS[name].local and name not in RUN):
            config[name] = None if name in config["settings"] else from_preset(name)  # an old config passes each on
    unset = {name: off for name, off in (("parameter_ratio", 0), ("ablate", False)) if name in config}
    config["presets"][settings.preset] |= settings.chosen | unset | record.architecture
    return config | {"preset": settings.preset, "trained": True, "stored_plan": plan_component(record.plan)}


def _inference_config(config: dict[str, Any], settings: Table, record: Record, located: bool) -> dict[str, Any]:
    ran = settings.config.written
    config["other_members"].pop("folds", None)  # those of an ensemble that is trained again
    config |= {name: settings.values[name] for name in INHERITED if name in settings.values}
    config |= {"package": package(), "trained": True, "plan": plan_component(record.plan)}
    config["network_def"] = _resolved(settings.config, ran["network_def"], "network_def") | {"_requires_": "@package"}
    ablate = literal(record.architecture.get("ablate", False))
    if isinstance(ablate, list):
        config["network_def"] = without_modules(config["network_def"], ablate)
    if part(config, "inferer#search#_target_") == "voxmix.inference.search.Search":
        config["inferer"]["search"]["expected"] = located
    return _with_referenced(config | dict.fromkeys(config.keys() & {"ablate"}, ablate), ran)


def _with_referenced(config: dict[str, Any], ran: dict[str, Any]) -> dict[str, Any]:
    """``config``, with the imports of ``ran`` and those of its ids that ``config`` refers to."""
    wanted = {name.partition("#")[0] for name in needed(ran, ["imports", *references(config)], stop=config)}
    return config | {name: value for name, value in ran.items() if name in wanted}


def _resolved(config: RunConfig, node: Any, where: str) -> Any:
    """``node`` with each reference and expression replaced by its value, where JSON can hold that value."""
    if isinstance(node, Mapping):
        return {key: _resolved(config, item, f"{where}#{key}") for key, item in node.items() if key != "_requires_"}
    if isinstance(node, list):
        return [_resolved(config, item, f"{where}#{index}") for index, item in enumerate(node)]
    if is_dynamic(node):
        try:
            return literal(json.loads(json.dumps(config.get(where))))
        except TypeError:
            return node
    return node
