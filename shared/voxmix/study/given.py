"""Arms that a study does not train: another tool's masks, and trained bundles that are used as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle.catalog import WEIGHTS, first_config
from ..bundle.record import read_record
from ..dataset.cases import Case, item_organs
from ..dataset.description import default_names, read_label_description
from ..dataset.layouts import labels_by_case
from ..errors import VoxmixError, some
from ..image.io import read_mask, write_volume
from ..image.volume import Volume
from ..inference.evaluation import MASKS
from ..inference.saving import mask_path
from ..metrics.case import score_case, without_ignored
from ..planning.cohort import Cohort
from ..scoring.labels import label_values
from ..scoring.scored import place, scan_grid
from ..transforms.plan import Plan
from ..util.files import child, digest, file_digest, walk
from ..util.names import plain
from .arms import Arm
from .patients import Cases, Patients
from .task import Task


def describe_given(
    arm: Arm, data: Cohort, labels: Mapping[int, str], patients: Patients, test: Cases
) -> dict[str, Any]:
    """A task's ``given``, once the arm is known to fit these test cases. Its ``key`` changes with the masks."""
    assert arm.given
    if arm.bundle:
        record = read_record(arm.given)
        scans = [(None, scan) for scan in record.scan_hashes]
        patients.refuse_leaks(arm.entry, f"the trained bundle {arm.name}", scans, test)
    with arm.blamed():
        if arm.bundle:
            if record.self_supervised or record.plan.get("regions"):
                raise VoxmixError("it does not predict organs one by one. Use another bundle.")
            plan, masks = Plan(**record.plan), dict[str, Path]()
            data.require_fit(data.require(), replace(plan, label_values=[*labels], label_names=[*labels.values()]))
            names, files = plan.labels, [arm.given / WEIGHTS, first_config(arm.given, "inference")]
        else:
            masks = _masks(arm.given, test)
            names = read_label_description(path).labels if (path := child(arm.given, "dataset.json")) else {}
            files = [file for mask in masks.values() for file in (sorted(walk(mask)) if mask.is_dir() else [mask])]
        values = _values(names, labels)
    key = digest(list(map(file_digest, files)), values, arm.changes)
    return {"key": key, "labels": [*labels.items()], "values": values, "masks": {c: str(p) for c, p in masks.items()}}


def score_given(task: Task, predicted: Path) -> list[dict[str, Any]]:
    """Score the user's masks, or else those in ``predicted``, and keep each with the study's label values."""
    labels, values = dict(task.given["labels"]), dict(task.given["values"])
    rows: list[dict[str, Any]] = []
    for item in task.test:
        case = Case.from_item(item)
        if case.name in task.given["masks"]:
            mask = read_mask(path := Path(task.given["masks"][case.name]), None if values else labels)
        else:
            mask = read_mask(path := mask_path(predicted, case.name, "nifti"))
        if values:
            table = np.array([values.get(value, 0) for value in range(int(mask.array.max()) + 1)], np.uint16)
            mask = Volume(table[mask.array], mask.affine)
        label_values(mask, path, labels, Path(task.dataset))
        reference = read_mask(case.label, item_organs(item))
        placed = place(mask, reference, scan_grid(case.images), (path, case.label), task.changes.get("repair"))
        write_volume(task.folder / MASKS / f"{case.name}.nii.gz", placed.prediction)
        scores = score_case(
            case.name,
            *without_ignored(placed.prediction, placed.reference, case.ignore),
            labels,
            tolerance_mm=task.changes["tolerance_mm"],
            not_contoured=case.not_contoured(labels),
            diagonal_mm=placed.diagonal_mm,
        )
        rows += map(asdict, scores)
    return rows


def _masks(folder: Path, test: Cases) -> dict[str, Path]:
    found = {name.casefold(): path for name, path in labels_by_case(folder, cases=test).items()}
    if lacking := [name for name in sorted(test) if name.casefold() not in found]:
        raise VoxmixError(
            f"{folder} has no mask for {len(lacking)} test case(s): {some(lacking)}. Predict them, named as their "
            "labels are, or test on the cases that it has: 'folds' takes a splits_final.json."
        )
    return {name: found[name.casefold()] for name in sorted(test)}


def _values(names: Mapping[int, str], labels: Mapping[int, str]) -> Sequence[tuple[int, int]]:
    """The study's value for each of the arm's, by the organs' names. Nothing if the values stay as they are."""
    if names == labels or any(side == default_names(side) for side in (names, labels)):
        return []
    theirs = {plain(name): value for value, name in names.items()}
    if lacking := [name for name in labels.values() if plain(name) not in theirs]:
        raise VoxmixError(
            f"it has no organ called {some(lacking)}, only {some(names.values())}. Use its names in dataset.json."
        )
    return [(theirs[plain(name)], value) for value, name in labels.items()]
