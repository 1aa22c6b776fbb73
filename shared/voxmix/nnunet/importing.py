"""``voxmix import-nnunet``: everything is read and checked first, and only then is the bundle written."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from ..bundle.record import Record
from ..bundle.writing import new_bundle
from ..dataset.description import read_description
from ..dataset.layouts import find_scans
from ..errors import VoxmixError, some
from ..image.io import read_image, stem
from ..image.volume import axis_indices
from ..nets.cost import count_parameters
from ..nets.unets.nnunet import PlannedUNet
from ..transforms.plan import Plan
from ..util.console import progress, say
from ..util.files import child
from .bundle import check_target, imported_record, replaced_files, write_imported
from .plans import clean_up_steps, configuration_of, network_arguments, plan_of, reader_axes, require_paintable
from .results import Results, open_results, read_checkpoint

FINAL = "checkpoint_final.pth"


def import_nnunet(
    model: Path,
    bundle: Path,
    *,
    configuration: str | None = None,
    folds: Sequence[str] = (),
    checkpoint: str = FINAL,
    axes: str | None = None,
    training_scans: Path | None = None,
    totalsegmentator: bool = False,
    overwrite: bool = False,
) -> Record:
    """Write the trained bundle of an nnU-Net v2 results folder or zip, and return its record.

    Args:
        axes, training_scans: the axis order of the training files, or those files.
        totalsegmentator: take its conventions, also for a data set that is not named after it.

    Raises:
        VoxmixError: if voxmix could not predict as nnU-Net does with this model.
    """
    axes = _read_axes(axes) if axes is not None else None
    check_target(bundle, overwrite)
    if model.name.startswith("fold_") and (model.absolute().parent / "plans.json").is_file():
        model, folds = model.absolute().parent, folds or [model.name]
    with open_results(model) as results:
        folder = results.model(configuration)
        plans, plans_path = results.json(folder / "plans.json"), model / folder / "plans.json"
        if folder / "dataset.json" not in results.names:
            raise VoxmixError(f"{model / folder}: has no dataset.json. Copy it there from the raw data set.")
        described = read_description(results.fetch(folder / "dataset.json"))
        with _blamed(model / folder / "dataset.json"):
            require_paintable(described)
        with _blamed(plans_path):
            name, turned = str(plans["dataset_name"]), reader_axes(plans)
        totalsegmentator |= "totalsegmentator" in name.lower()
        folds = [str(fold).lower().removeprefix("fold_") for fold in folds]
        if totalsegmentator and not folds and any(folder / "fold_0" == file.parent for file in results.names):
            folds = ["0"]
        files = results.checkpoints(folder, folds, checkpoint)
        read = [read_checkpoint(results.fetch(file)) for file in progress(files.values(), "reading", unit="fold")]
        if len({(fold.trainer, fold.configuration, fold.mirrored) for fold in read}) > 1:
            raise VoxmixError(f"{model / folder}: its folds differ in trainer or configuration. Choose with --folds.")
        with _blamed(plans_path):
            planned = configuration_of(plans, read[0].configuration)
            arguments = network_arguments(planned)
            plan = plan_of(plans, planned, described, None, ())
            with torch.device("meta"):
                network = PlannedUNet(in_channels=plan.in_channels, out_channels=plan.out_channels, **arguments)
        states = [fold.state_for(network, arguments["residual"]) for fold in read]

        seen_axes, hashes = _read_training_scans(training_scans, plan.in_channels) if training_scans else (None, {})
        axes = _stored_axes(turned or ("RAS" if totalsegmentator else None), axes, seen_axes)
        plan = plan_of(plans, planned, described, axes, read[0].mirrored)
        if totalsegmentator:  # it resamples every axis alike, before nnU-Net sees the scan
            plan = replace(plan, nnunet={**plan.nnunet, "separate_z": False})
        elif steps := results.postprocessing(folder, files):
            stored = results.json(steps)
            with _blamed(model / steps):
                plan = replace(plan, clean_up=clean_up_steps(stored, plan.label_values))
        held_out = [{stem(Path(case)) for case in results.validation_cases(file)} for file in files.values()]
        data = {"credit": described.credit, **_training_set(results, folder, axes)}

    first = read[0]
    source: dict[str, Any] = {"dataset": name, "trainer": first.trainer, "configuration": first.configuration}
    source |= {"axes": axes, "checkpoint": checkpoint, "totalsegmentator": totalsegmentator}
    source["scans_known"] = len(hashes) >= max(data["cases"], 2)

    def record(members: Sequence[int]) -> Record:
        epochs = min(read[member].epochs for member in members)
        facts = {"folds": [list(files)[member] for member in members], "epochs": epochs}
        unseen = set.intersection(*(held_out[member] for member in members))
        seen = [scan for case, scan in hashes.items() if case not in unseen]
        return imported_record(plan, arguments, count_parameters(network), seen, data | {"imported": source | facts})

    records = [record(range(len(read))), *(record([member]) for member in range(1, len(read)))]
    with new_bundle(bundle, replaced_files) as staged:
        write_imported(staged, records, arguments, states, mirror=not totalsegmentator)
    _caution(plan, records[0].data["imported"], first.has_stock_trainer)
    return records[0]


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    """Report any fault in the block as one of the file ``path``."""
    try:
        yield
    except VoxmixError as error:
        raise VoxmixError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else f"is not as nnU-Net writes it ({error})"
        raise VoxmixError(f"{path}: {cause}. Use the file that came with the weights.") from None


def _read_axes(given: str) -> str:
    axes = given.strip().upper().rstrip("+")
    if not {*axes} <= {*"RLAPSI"} or sorted(axis_indices(axes)) != [0, 1, 2]:
        raise VoxmixError(
            f"--axes is '{given}'. It must be the direction in which each of a file's three indices grows, as "
            "nibabel.aff2axcodes gives it: LPS or RAS, for example."
        )
    return axes


def _read_training_scans(source: Path, channels: int) -> tuple[str, dict[str, str]]:
    """The usual axis order of the scans, and each one's content hash. ``source`` is a scan or a folder."""
    orders, hashes = Counter[str](), {}
    files = find_scans(child(source, "imagesTr", "images") or source, channels)
    for case, paths in progress(files.items(), "reading the training scans"):
        scan = read_image(paths)
        orders[scan.axes] += 1
        hashes[case] = scan.content_hash()
    if len(orders) > 1:
        counts = some(f"{count} are {axes}" for axes, count in orders.most_common())
        say(f"warning: the training scans differ in axis order: {counts}. The model may confuse left and right.")
    return orders.most_common(1)[0][0], hashes


def _stored_axes(turned: str | None, given: str | None, seen: str | None) -> str | None:
    """The axis order of what nnU-Net read. If every scan was ``turned`` first, the files' own does not matter."""
    if turned and given not in (None, turned):
        raise VoxmixError(f"--axes is {given}, but this model saw every scan turned to {turned}. Leave --axes out.")
    if not turned and given and seen not in (None, given):
        raise VoxmixError(f"--axes is {given}, but the training scans are {seen}. Leave --axes out.")
    return turned or given or seen


def _training_set(results: Results, folder: PurePosixPath, axes: str | None) -> dict[str, Any]:
    """The number of cases, and the range of their voxel sizes along S, A and R. Prediction can do without both."""
    facts: dict[str, Any] = {"cases": 0}
    with suppress(KeyError, TypeError, ValueError):
        facts["cases"] = int(results.json(folder / "dataset.json")["numTraining"])
    with suppress(KeyError, TypeError, ValueError, IndexError, VoxmixError):
        if axes:
            spacings = np.array(results.json(folder / "dataset_fingerprint.json")["spacings"], float)
            upright = spacings[:, axis_indices("SAR", axes[::-1])]
            facts["spacing_range"] = np.round([upright.min(axis=0), upright.max(axis=0)], 3).tolist()
    return facts


def _caution(plan: Plan, source: Mapping[str, Any], stock_trainer: bool) -> None:
    if not stock_trainer:
        say(
            f"warning: the trainer {source['trainer']} is not one of nnU-Net's. Its weights fit the plans, but it may "
            "change the network in a way that they do not show. Compare a mask with nnU-Net's."
        )
    if source["totalsegmentator"]:
        say(
            "note: TotalSegmentator's conventions apply: RAS order, fold 0 and no mirroring. They are untested with "
            "its real weights, so compare a mask with its own. Some of its models need a licence."
        )
    if "transpose" in plan.nnunet:
        say(
            "warning: the axis order of the training scans is unknown, so each scan will be taken as it is stored, "
            "as nnU-Net does. One in another order can have left and right swapped. Pass --training_scans or --axes."
        )
