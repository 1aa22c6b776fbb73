"""Writing the trained bundle of a model from nnU-Net, from the configs of the shipped bundle with its network."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..bundle.card import imported_card
from ..bundle.catalog import WEIGHTS, read_config, shipped
from ..bundle.pack import shareable_files
from ..bundle.record import Record, fold_name, listed_folds
from ..bundle.writing import versions, weight_files, write_configs
from ..config.settings import SETTINGS
from ..config.trained import trained_config, trained_inference
from ..config.tree import Tree
from ..errors import VoxmixError
from ..nets.unets.nnunet import stage_blocks
from ..transforms.plan import Plan
from ..util.files import check_writable, file_digest, write_text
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
    layout = {"depth": max(network["blocks"])} if network["residual"] else {"layout": "planned"}
    fold = "each" if len(folds) > 1 else int(folds[0]) if folds[0].isdigit() else folds[0]
    return Record(
        variant=variant,
        preset=_PRESET,
        plan=plan.to_dict(),
        architecture={name: network[name] for name in ("width", "strides", "kernels")} | {"stages": "auto"} | layout,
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


def replaced_files(bundle: Path) -> list[Path]:
    """The files of an earlier model in ``bundle`` that must not outlive it: its weights, and its other folds."""
    files = weight_files(bundle)
    with suppress(VoxmixError):
        for name in {*listed_folds(bundle)} & {fold_name(number) for number in range(1, 100)}:
            files += [*shareable_files(bundle / name).values(), *weight_files(bundle / name)]
    return files


def write_imported(
    out: Path,
    records: Sequence[Record],
    network: Mapping[str, Any],
    states: Sequence[Mapping[str, Tensor]],
    mirror: bool,
) -> None:
    """Write the first fold's bundle into the empty folder ``out``, with the other folds inside it."""
    folds = {}
    for number in range(1, len(states)):
        write_imported(out / fold_name(number), [records[number]], network, [states[number]], mirror)
        folds[fold_name(number)] = file_digest(out / fold_name(number) / WEIGHTS)
    record, plan, source = records[0], Plan(**records[0].plan), shipped()[records[0].variant]
    train = _train_config(read_config(source, "train"), record, network, _PREDICTION | {"mirror": mirror})
    channels = {"in_channels": plan.in_channels, "out_channels": plan.out_channels}
    built = {"_target_": "voxmix.nets.PlannedUNet", **channels, **network}
    inference = trained_inference(read_config(source, "inference"), train, built, has_locator=False)
    write_configs(out, source, train, inference | {"folds": folds}, record)
    write_text(out / "docs/README.md", imported_card(record, mirror))
    save_tensors(out / WEIGHTS, states[0])


def _train_config(tree: Tree, record: Record, network: Mapping[str, Any], prediction: Mapping[str, Any]) -> Tree:
    """The shipped recipe for this network and these patches. Evaluation builds on it."""
    encoder, decoder = stage_blocks(len(network["strides"]), network["residual"])
    encoder = [min(count, record.architecture.get("depth", count)) for count in encoder]
    if [encoder, decoder] != [network["blocks"], network["decoder_blocks"]]:  # which no setting can give
        kept = {
            name: tree["network_def"][name] for name in ("_requires_", "in_channels", "out_channels", "checkpointing")
        }
        tree["network_def"] = {"_target_": "voxmix.nets.PlannedUNet", **kept, **network}
    patches = {name: record.plan.get(name, False) for name in ("spacing", "patch_size", "own_slices", "mirror_axes")}
    imported = record.architecture | patches | dict(prediction) | {"fold": record.identity["fold"]}
    tree["presets"][_PRESET] = imported
    values = {name: value for name, value in tree.items() if name in SETTINGS} | imported
    return trained_config(tree | {"preset": _PRESET}, values, (), record.plan)
