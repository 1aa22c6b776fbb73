"""``voxmix import-nnunet``: everything is read and checked first, and only then is the bundle written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from ..bundle.record import Record
from ..bundle.writing import new_bundle
from ..dataset.description import read_description
from ..errors import VoxmixError, blaming
from ..image.io import stem
from ..image.volume import axis_indices
from ..nets.cost import count_parameters
from ..nets.unets.nnunet import PlannedUNet
from ..review.plausibility import needs_orientation
from ..transforms.plan import Plan
from ..util.console import progress, say
from .axes import read_axes, read_training_scans, stored_axes
from .bundle import Member, check_target, imported_record, replaced_files, write_imported
from .plans import clean_up_steps, configuration_of, network_arguments, plan_of, reader_axes, require_paintable
from .results import Results, open_results, read_checkpoint
from .totalsegmentator import CONVENTIONS, PUBLIC, TASKS, Convention, find_parts, published_name

FINAL = "checkpoint_final.pth"


@dataclass(frozen=True)
class _Options:
    """What the user has said about the model. See :func:`import_nnunet`."""

    folds: Sequence[str]
    checkpoint: str
    axes: str | None
    training_scans: Path | None


def import_nnunet(
    model: Path,
    bundle: Path,
    *,
    configuration: str | None = None,
    folds: Sequence[str] = (),
    checkpoint: str = FINAL,
    axes: str | None = None,
    training_scans: Path | None = None,
    totalsegmentator: bool | None = None,
    overwrite: bool = False,
) -> Record:
    """Write the trained bundle of an nnU-Net v2 results folder or zip, and return its record.

    Args:
        configuration: which of several models, or which of TotalSegmentator's tasks to merge from its parts.
        axes, training_scans: the axis order of the training files, or those files.
        totalsegmentator: whether to take its conventions. By default a published model's name decides, unless
            ``training_scans`` or other ``axes`` than RAS show that the model is the user's own.

    Raises:
        VoxmixError: if voxmix could not predict as nnU-Net does with this model, or does not know its axis order.
    """
    axes = read_axes(axes) if axes is not None else None
    check_target(bundle, overwrite)
    if model.name.startswith("fold_") and (model.absolute().parent / "plans.json").is_file():
        model, folds = model.absolute().parent, folds or [model.name]
    options = _Options([str(fold).lower().removeprefix("fold_") for fold in folds], checkpoint, axes, training_scans)
    if totalsegmentator is None and (configuration or "").lower().partition("/")[0] in TASKS:
        totalsegmentator = True
    may_be_theirs = totalsegmentator or (totalsegmentator is None and not training_scans and axes in (None, "RAS"))
    convention: Convention | None
    with open_results(model) as results:
        if may_be_theirs and (parts := find_parts(results, configuration)):
            conventions = [CONVENTIONS[str(published_name(results, folder))] for folder in parts]
            convention, members = conventions[0], _read_parts(results, parts, conventions, options)
        else:
            folder = results.model(configuration)
            convention = _convention(results, folder, totalsegmentator, bool(may_be_theirs), options)
            members = _read_model(results, folder, convention, options)
    with new_bundle(bundle, replaced_files) as staged:
        write_imported(staged, members, convention)
    if convention:
        say(
            "note: TotalSegmentator's conventions apply: RAS order, its resampling and no mirroring. They are untested "
            "with its real weights, so compare a mask with its own. For a model of your own, pass --totalsegmentator "
            "False."
        )
    for note in members[0].record.data["imported"]["notes"]:
        say(f"note: {note}")
    return members[0].record


def _convention(
    results: Results, folder: PurePosixPath, stated: bool | None, may_be_theirs: bool, options: _Options
) -> Convention | None:
    """TotalSegmentator's for this model, if it is one of its. One that it has not published keeps its own spacing."""
    name = published_name(results, folder)
    if stated:
        return CONVENTIONS[name] if name else Convention(zoom=None)
    if name in PUBLIC and may_be_theirs and not options.axes:
        raise VoxmixError(
            f"{results.source}: both TotalSegmentator and others have a model called Dataset{name}. "
            "Pass --totalsegmentator for the first, or else --training_scans or --axes."
        )
    if name and name not in PUBLIC and may_be_theirs:
        return CONVENTIONS[name]
    if name and stated is None:
        say(f"note: Dataset{name} is taken for your own. If it is TotalSegmentator's, pass --totalsegmentator.")
    return None


def _read_model(
    results: Results, folder: PurePosixPath, convention: Convention | None, options: _Options
) -> list[Member]:
    """A model's folds. The first has the record of them all."""
    place, plans = results.source / folder, results.json(folder / "plans.json")
    if folder / "dataset.json" not in results.names:
        raise VoxmixError(f"{place}: has no dataset.json. Copy it there from the raw data set.")
    described = read_description(results.fetch(folder / "dataset.json"))
    with _blamed(place / "dataset.json"):
        require_paintable(described)
    with _blamed(place / "plans.json"):
        name, turned = str(plans["dataset_name"]), reader_axes(plans)
    has_first = any(folder / "fold_0" == file.parent for file in results.names)
    folds = options.folds or (["0"] if convention and not convention.all_folds and has_first else [])
    files = results.checkpoints(folder, folds, options.checkpoint)
    read = [read_checkpoint(results.fetch(file)) for file in progress(files.values(), "reading", unit="fold")]
    first = read[0]
    if len({(fold.trainer, fold.configuration, fold.mirrored) for fold in read}) > 1:
        raise VoxmixError(f"{place}: its folds differ in trainer or configuration. Choose with --folds.")
    with _blamed(place / "plans.json"):
        planned = configuration_of(plans, first.configuration)
        arguments = network_arguments(planned)
        plan = plan_of(plans, planned, described, "RAS", ())
        with torch.device("meta"):
            network = PlannedUNet(in_channels=plan.in_channels, out_channels=plan.out_channels, **arguments)
    states = [fold.state_for(network, arguments["residual"]) for fold in read]

    scans = options.training_scans
    seen_axes, hashes = read_training_scans(scans, plan.in_channels) if scans else (None, {})
    if not (axes := stored_axes(turned or ("RAS" if convention else None), options.axes, seen_axes)):
        raise VoxmixError(
            f"{place}: does not say in which axis order its training scans were stored, so left and right could be "
            "exchanged. Pass one of those scans as --training_scans, or their order, such as --axes LPS. MOOSE's "
            "models take RAS and MRSegmentator's LPS; for one of TotalSegmentator's, pass --totalsegmentator."
        )
    plan = plan_of(plans, planned, described, axes, first.mirrored)
    if convention:
        plan = convention.applied_to(plan)
    elif steps := results.postprocessing(folder, files):
        stored = results.json(steps)
        with _blamed(results.source / steps):
            plan = replace(plan, clean_up=clean_up_steps(stored, plan.label_values))
    if not (first.has_stock_trainer or convention):
        say(
            f"warning: the trainer {first.trainer} is not one of nnU-Net's. Its weights fit the plans, but it may "
            "change the network in a way that they do not show. Compare a mask with nnU-Net's."
        )
    held_out = [{stem(Path(case)) for case in results.validation_cases(file)} for file in files.values()]
    data = {"credit": described.credit, **_training_set(results, folder, axes)}
    if (turned or convention) and needs_orientation(plan.labels, ()):  # such a model was trained by its scans' headers
        data["needs_orientation"] = True
    source: dict[str, Any] = {"dataset": name, "trainer": first.trainer, "configuration": first.configuration}
    source |= {"axes": axes, "checkpoint": options.checkpoint, "totalsegmentator": bool(convention)}
    source |= {"scans_known": len(hashes) >= max(data["cases"], 2), "notes": convention.notes if convention else []}

    def record(numbers: Sequence[int]) -> Record:
        epochs = min(read[number].epochs for number in numbers)
        facts = {"folds": [list(files)[number] for number in numbers], "epochs": epochs}
        unseen = set.intersection(*(held_out[number] for number in numbers))
        seen = [scan for case, scan in hashes.items() if case not in unseen]
        return imported_record(plan, arguments, count_parameters(network), seen, data | {"imported": source | facts})

    records = [record(range(len(read))), *(record([number]) for number in range(1, len(read)))]
    return [Member(fold, arguments, state) for fold, state in zip(records, states, strict=True)]


def _read_parts(
    results: Results, folders: Sequence[PurePosixPath], conventions: Sequence[Convention], options: _Options
) -> list[Member]:
    """A task's parts, with the label values that they have in it. The first has the record and the labels of all."""
    parts: list[Member] = []
    labels: dict[int, str] = {}
    for folder, convention in zip(folders, conventions, strict=True):
        part, *others = _read_model(results, folder, convention, options)
        plan, place = Plan(**part.record.plan), results.source / folder
        if others:
            raise VoxmixError(f"{place}: would give {len(others) + 1} folds, but a part has one. Choose with --folds.")
        channels = parts[0].record.plan["channels"] if parts else plan.channels
        is_clear = not plan.regions and {*labels.values()}.isdisjoint(plan.label_names)
        if not is_clear or len(plan.label_values) > (convention.labels or 0) or len(plan.channels) != len(channels):
            raise VoxmixError(
                f"{place}: its labels or channels are not those of a part of TotalSegmentator's {convention.task}. "
                "Download it again, or import it alone."
            )
        plan = replace(plan, label_values=[value + convention.offset for value in plan.label_values])
        parts.append(replace(part, record=replace(part.record, plan=plan.to_dict())))
        labels |= plan.labels
    first = parts[0].record
    merged = {
        "label_values": [*labels],
        "label_names": [*labels.values()],
        "first_part": len(first.plan["label_names"]),
    }
    source = first.data["imported"] | {"dataset": f"the {len(parts)} parts of TotalSegmentator's {conventions[0].task}"}
    record = replace(
        first,
        plan=first.plan | merged,
        parameters=sum(part.record.parameters for part in parts),
        scan_hashes=sorted({scan for part in parts for scan in part.record.scan_hashes}),
        data=first.data | {"imported": source},
    )
    return [replace(parts[0], record=record), *parts[1:]]


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    """Report any fault in the block as one of the file ``path``."""
    try:
        with blaming(path):
            yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else f"is not as nnU-Net writes it ({error})"
        raise VoxmixError(f"{path}: {cause}. Use the file that came with the weights.") from None


def _training_set(results: Results, folder: PurePosixPath, axes: str) -> dict[str, Any]:
    """The number of cases, and the range of their voxel sizes along S, A and R. Prediction can do without both."""
    facts: dict[str, Any] = {"cases": 0}
    with suppress(KeyError, TypeError, ValueError):
        facts["cases"] = int(results.json(folder / "dataset.json")["numTraining"])
    with suppress(KeyError, TypeError, ValueError, IndexError, VoxmixError):
        spacings = np.array(results.json(folder / "dataset_fingerprint.json")["spacings"], float)
        upright = spacings[:, axis_indices("SAR", axes[::-1])]
        facts["spacing_range"] = np.round([upright.min(axis=0), upright.max(axis=0)], 3).tolist()
    return facts
