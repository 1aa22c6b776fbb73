"""Writing the trained bundle of a model from nnU-Net, from the configs of the shipped bundle with its network."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..bundle.catalog import WEIGHTS, blank_config, shipped
from ..bundle.config import config_text, plan_component
from ..errors import VoxmixError
from ..nets.unets.nnunet import stage_blocks
from ..store.card import imported_card
from ..store.metadata import trained_metadata
from ..store.record import Record, fold_name, listed_folds
from ..store.writing import COPIED, remove_weights, versions
from ..transforms.plan import Plan
from ..util.files import check_writable, file_digest, read_text, write_json, write_text
from ..util.weights import save_tensors

_PRESET = "thesis"
#: How ``nnUNetv2_predict`` covers a scan.
_PREDICTION = {"search": "exhaustive", "overlap": 0.5, "window_scale": 1.0, "largest_component": "auto"}


def check_target(bundle: Path, overwrite: bool) -> None:
    check_writable(bundle)
    if (bundle / "plans.json").exists():
        raise VoxmixError(f"{bundle}: is nnU-Net's own folder. Give a new folder for the bundle.")
    if not overwrite and bundle.exists() and any(bundle.iterdir()):
        raise VoxmixError(f"{bundle}: is not empty. Give a new folder for the bundle, or pass --overwrite.")


def imported_record(
    plan: Plan, network: Mapping[str, Any], parameters: int, scan_hashes: Sequence[str], data: dict[str, Any]
) -> Record:
    """``network`` are the arguments of ``PlannedUNet``, and ``data`` has the model's origin under ``imported``."""
    variant, folds = "resenc" if network["residual"] else "unet", data["imported"]["folds"]
    own = {"depth": max(network["blocks"])} if network["residual"] else {"layout": "planned"}
    fold = "each" if len(folds) > 1 else int(folds[0]) if folds[0].isdigit() else folds[0]
    return Record(
        variant=variant,
        preset=_PRESET,
        plan=plan.to_dict(),
        architecture={name: network[name] for name in ("width", "strides", "kernels")} | {"stages": "auto"} | own,
        parameters=parameters,
        identity={"variant": variant, "fold": fold},
        scan_hashes=sorted(scan_hashes),
        data=data | {"kept": "last"},
        steps=0,
        minutes=0,
        hardware="",
        history=[],
        validation={},
        versions=versions(),
    )


def write_imported(
    out: Path,
    records: Sequence[Record],
    network: Mapping[str, Any],
    states: Sequence[Mapping[str, Tensor]],
    mirror: bool,
) -> None:
    """The first fold's bundle, with the other folds inside it. A folder with weights is always a whole bundle."""
    remove_weights(out)
    with suppress(VoxmixError):
        for name in {*listed_folds(out)} & {fold_name(number) for number in range(1, 100)}:
            shutil.rmtree(out / name, ignore_errors=True)
    folds = {}
    for number in range(1, len(states)):
        write_imported(out / fold_name(number), [records[number]], network, [states[number]], mirror)
        folds[fold_name(number)] = file_digest(out / fold_name(number) / WEIGHTS)
    record, prediction = records[0], _PREDICTION | {"mirror": mirror}
    inference: dict[str, Any] = _inference_config(record, network) | prediction
    inference["other_members"] |= {"folds": folds} if folds else {}
    for name in COPIED:
        write_text(out / name, read_text(shipped()[record.variant] / name))
    write_text(out / "configs/train.json", config_text(_train_config(record, network, prediction)))
    write_text(out / "configs/inference.json", config_text(inference))
    write_json(out / "configs/metadata.json", trained_metadata(record))
    write_text(out / "docs/README.md", imported_card(record, mirror))
    record.write(out)
    save_tensors(out / WEIGHTS, states[0])


def _inference_config(record: Record, network: Mapping[str, Any]) -> dict[str, Any]:
    config, plan = blank_config(record.variant, "inference"), Plan(**record.plan)
    config["inferer"]["painted"] = "$@plan.painted"
    channels = {"in_channels": plan.in_channels, "out_channels": plan.out_channels}
    built = {"_target_": "voxmix.nets.PlannedUNet", "_requires_": "@package", **channels, **network}
    return config | {"trained": True, "plan": plan_component(record.plan), "network_def": built}


def _train_config(record: Record, network: Mapping[str, Any], prediction: dict[str, Any]) -> dict[str, Any]:
    """The shipped recipe for this network and these patches. Evaluation builds on it."""
    config = blank_config(record.variant)
    config["validate"]["inferer"]["painted"] = "$@plan.painted"
    encoder, decoder = stage_blocks(len(network["strides"]), network["residual"])
    encoder = [min(count, record.architecture.get("depth", count)) for count in encoder]
    if [encoder, decoder] != [network["blocks"], network["decoder_blocks"]]:  # which no setting can give
        kept = {name: config["network_def"][name] for name in ("in_channels", "out_channels", "checkpointing")}
        config["network_def"] = {"_target_": "voxmix.nets.PlannedUNet", **kept, **network}
    patches = {name: record.plan.get(name, False) for name in ("spacing", "patch_size", "own_slices", "mirror_axes")}
    config["presets"][_PRESET] |= record.architecture | patches | prediction
    stored = {"trained": True, "stored_plan": plan_component(record.plan)}
    return config | stored | {"preset": _PRESET, "fold": record.identity["fold"]}
