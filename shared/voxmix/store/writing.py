"""Writing a trained bundle, which needs neither the data nor the bundle that it came from."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch
from torch import nn

from .. import __version__
from ..bundle import live
from ..bundle.identity import blank_config
from ..bundle.settings import ARCHITECTURE, INHERITED, Settings
from ..errors import VoxmixError
from ..files import read_json, read_text, write_json, write_text
from ..generate import template
from ..infer.locating import save_locator
from ..nets.locator import Locator
from ..report.curve import draw_learning_curve
from ..report.pretext import draw_pretext_curves
from ..settings.parsing import literal
from ..weights import save_tensors
from .card import CURVE, model_card
from .catalog import LOCATOR, PACKAGE, WEIGHTS, shipped
from .metadata import trained_metadata
from .pack import OWN_CODE, package_files
from .record import Record

#: Ids that say where and how this one run took place. The trained bundle gets their defaults back.
_LOCAL = (
    *("bundle_root", "dataset_dir", "output_dir", "cache_dir", "device", "overwrite"),
    *("max_minutes", "max_steps", "pretrained", "freeze_encoder", "keep_plan", "repair"),
)
_COPIED = ("LICENSE", "configs/evaluate.json", "configs/multi_gpu_train.json", "configs/logging.conf")


def versions() -> dict[str, str]:
    found = {"voxmix": __version__, "monai": monai.__version__, "torch": torch.__version__, "numpy": np.__version__}
    return {name: str(version).partition("+")[0] for name, version in found.items()}


def source_bundle(settings: Settings, variant: str) -> Path:
    """The bundle whose other files go with the running config, which may itself be a copy kept elsewhere."""
    for folder in (settings.bundle_root, live.own_folder(), shipped().get(variant), PACKAGE.parent):
        if folder and all((folder / name).is_file() for name in (*_COPIED, "configs/inference.json")):
            return folder
    raise VoxmixError(f"{settings.bundle_root}: not a complete bundle. Pass the bundle's folder as --bundle_root.")


def write_bundle(
    out: Path, settings: Settings, record: Record, network: nn.Module, locator: Locator | None = None
) -> None:
    """Write every file, the weights last: a folder with weights is always a whole bundle."""
    source = source_bundle(settings, record.variant)
    files = {
        "configs/train.json": _train_config(settings, record),
        "configs/inference.json": _inference_config(read_json(source / "configs/inference.json"), settings, record),
        "configs/metadata.json": trained_metadata(record),
    }
    (out / WEIGHTS).unlink(missing_ok=True)
    for stale in ("model.ts", "model.onnx"):  # exports of the weights that are being replaced
        (out / "models" / stale).unlink(missing_ok=True)
    for name, content in files.items():
        write_json(out / name, json.loads(json.dumps(content, default=str)))
    for name in (*_COPIED, *(str(path.relative_to(source)) for path in source.glob(OWN_CODE))):
        write_text(out / name, read_text(source / name))
    # A packed bundle's user may have no other voxmix, and an old copy must not outlive the weights that it came with.
    packed = (PACKAGE.parent / "configs" / "metadata.json").is_file()
    if (packed or (out / PACKAGE.name / "__init__.py").is_file()) and PACKAGE.parent.resolve() != out.resolve():
        for name, path in package_files().items():
            write_text(out / name, read_text(path))
    (out / LOCATOR).unlink(missing_ok=True)
    if locator:
        save_locator(out / LOCATOR, locator)
    record.write(out)
    (draw_pretext_curves if record.self_supervised else draw_learning_curve)(out / CURVE, record.history)
    write_text(out / "docs" / "README.md", model_card(record))
    save_tensors(out / WEIGHTS, {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()})


def _plan(record: Record) -> dict[str, Any]:
    return {"_target_": template.PLAN, "_requires_": "@package", **literal(record.plan)}


def _train_config(settings: Settings, record: Record) -> dict[str, Any]:
    """The config that ran, with the plan and the architecture fixed and everything local taken out."""
    config = live.config()
    blank = blank_config(record.variant)
    config |= {name: blank[name] for name in (*_LOCAL, "package", "parallel_network") if name in blank}
    for part in ("train", "validate"):
        config[part]["dataset"]["data"] = blank[part]["dataset"]["data"]
    # The user's own ids may hold data lists. Only those that something still refers to are kept.
    config = _with_referenced({name: value for name, value in config.items() if name in blank}, config)
    config |= dict.fromkeys(config.keys() & {*ARCHITECTURE, "compile"})
    unset = {name: off for name, off in (("parameter_ratio", 0), ("ablate", False)) if name in config}
    config["presets"][settings.preset] |= unset | record.architecture
    return config | {"preset": settings.preset, "trained": True, "stored_plan": _plan(record)}


def _inference_config(config: dict[str, Any], settings: Settings, record: Record) -> dict[str, Any]:
    ran = live.config()
    config |= {name: settings.values[name] for name in INHERITED if name in settings.values}
    config |= {"package": template.package(), "trained": True, "plan": _plan(record)}
    config["network_def"] = _resolved(ran["network_def"], "network_def") | {"_requires_": "@package"}
    ablate = literal(record.architecture.get("ablate", False))
    if isinstance(ablate, list):
        config["network_def"] = template.without_modules(config["network_def"], ablate)
    return _with_referenced(config | dict.fromkeys(config.keys() & {"ablate"}, ablate), ran)


def _with_referenced(config: dict[str, Any], ran: Mapping[str, Any]) -> dict[str, Any]:
    """``config``, with the imports of ``ran`` and those of its ids that ``config`` refers to."""
    wanted = ["imports", *_references(config)]
    while wanted:
        if (name := wanted.pop()) in ran and name not in config:
            config[name] = ran[name]
            wanted += _references(ran[name])
    return config


def _references(node: Any) -> list[str]:
    return re.findall(r"@(\w+)", json.dumps(node, default=str))


def _resolved(node: Any, where: str) -> Any:
    """``node`` with each reference and expression replaced by its value, where JSON can hold that value."""
    if isinstance(node, Mapping):
        return {key: _resolved(item, f"{where}#{key}") for key, item in node.items() if key != "_requires_"}
    if isinstance(node, list):
        return [_resolved(item, f"{where}#{index}") for index, item in enumerate(node)]
    if isinstance(node, str) and node.startswith(("@", "$")):
        try:
            return literal(json.loads(json.dumps(live.parser().get_parsed_content(where))))
        except TypeError:
            return node
    return node
