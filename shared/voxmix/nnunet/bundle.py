"""Writing the trained bundle of a model from nnU-Net, from the configs of the shipped bundle with its network."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..bundle.card import imported_card
from ..bundle.catalog import WEIGHTS, read_config, shipped
from ..bundle.pack import shareable_files
from ..bundle.record import Record, fold_name, listed_folds, part_name
from ..bundle.writing import versions, weight_files, write_configs
from ..config.settings import SETTINGS
from ..config.trained import trained_config, trained_inference
from ..config.tree import Tree, checksums, config_text, literal, target
from ..errors import VoxmixError
from ..nets.unets.nnunet import stage_blocks
from ..transforms.plan import Plan
from ..util.files import check_writable, file_digest, write_text
from ..util.weights import save_tensors
from ..zoo.components import ours, refs
from .totalsegmentator import Convention

_PRESET = "thesis"
#: How ``nnUNetv2_predict`` covers a scan.
_PREDICTION = {"search": "exhaustive", "mirror": True, "overlap": 0.5, "window_scale": 1.0, "largest_component": "auto"}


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


@dataclass(frozen=True)
class Member:
    """One network of an imported model: a fold, or a part. ``network`` are the arguments of ``PlannedUNet``."""

    record: Record
    network: Mapping[str, Any]
    weights: Mapping[str, Tensor]


def replaced_files(bundle: Path) -> list[Path]:
    """The files of an earlier model in ``bundle`` that must not outlive it: its weights, and its other members."""
    files = weight_files(bundle)
    with suppress(VoxmixError):
        for name in filter(re.compile(r"(fold|part)_\d+").fullmatch, listed_folds(bundle)):
            files += [*shareable_files(bundle / name).values(), *weight_files(bundle / name)]
    return files


def write_imported(out: Path, members: Sequence[Member], convention: Convention | None) -> None:
    """Write the first member's bundle into the empty folder ``out``, with the others inside it.

    ``convention`` is TotalSegmentator's for the model, if that is one of its.
    """
    record, network = members[0].record, members[0].network
    plan, source, folds = Plan(**record.plan), shipped()[record.variant], {}
    for number, member in enumerate(members[1:], start=1):
        name = part_name(number) if plan.first_part else fold_name(number)
        write_imported(out / name, [member], convention)
        folds[name] = file_digest(out / name / WEIGHTS)
    prediction = _PREDICTION | ({"mirror": False, "overlap": convention.overlap} if convention else {})
    train = _train_config(read_config(source, "train"), record, network, prediction)
    channels = {"in_channels": plan.in_channels, "out_channels": plan.out_channels}
    built = {"_target_": "voxmix.nets.PlannedUNet", **channels, **network}
    inference = trained_inference(read_config(source, "inference"), train, built, has_locator=False)
    if convention and not convention.task and convention.labels and plan.label_names[convention.labels :]:
        inference["organs"] = literal(list(plan.label_names[: convention.labels]))
    if convention and convention.crop:
        inference["preprocessing"] = _with_crop(inference["preprocessing"], convention)
    inference["checksums"] |= checksums(inference, ["organs", "preprocessing"])
    write_configs(out, source, train, inference | {"folds": folds}, record)
    if convention and convention.crop:
        overlay = read_config(source, "evaluate")
        overlay["locator"] = None
        overlay["validate#preprocessing"] = _with_crop(train["validate"]["preprocessing"], convention)
        overlay["+checksums"] |= checksums(overlay, ["locator"])
        write_text(out / "configs/evaluate.json", config_text(overlay))
    write_text(out / "docs/README.md", imported_card(record))
    save_tensors(out / WEIGHTS, members[0].weights)


def _with_crop(preprocessing: Tree, convention: Convention) -> Tree:
    """The crop comes before the plan's grid. It takes the place of the focus as the locator's user."""
    steps = [step for step in preprocessing["transforms"] if not target(step).endswith("Focusd")]
    crop = {"organs": list(convention.crop), "margin_mm": convention.margin_mm}
    steps.insert(-1, ours("CropToOrgansd", **refs("settings", "device"), **crop))
    return preprocessing | {"transforms": steps}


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
