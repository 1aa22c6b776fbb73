"""Arms that a study does not train: another tool's masks, and trained bundles that are used as they are."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..bundle.catalog import WEIGHTS, first_config
from ..bundle.record import read_record
from ..dataset.cases import Case
from ..dataset.description import Description, default_names
from ..dataset.scans import is_dicom
from ..errors import VoxmixError, some
from ..image.flatten import paint
from ..image.io import write_volume
from ..image.volume import Volume
from ..inference.evaluation import MASKS
from ..inference.saving import mask_path
from ..metrics.case import SHARED_SLICES, score_shared_slices
from ..scoring.contours import Contours
from ..scoring.options import Options
from ..scoring.organs import Organs
from ..scoring.pairing import namesakes
from ..scoring.scored import CasePair, Placed
from ..scoring.sources import open_sources
from ..transforms.plan import Plan
from ..util.files import digest, file_digest, walk
from ..util.names import plain
from .analysis.outcome import Analysis
from .arms import Arm
from .patients import Cases
from .sources import Sources
from .task import Task


def describe_outside(sources: Sources) -> dict[str, Any]:
    """A task's ``outside``: the organs of the test set, those that are scored, and those that the runs learn."""
    tested, learnt = sources.organs.described, sources.learnt.described
    named: dict[str, Mapping[Any, Any]] = {"labels": tested.labels, "regions": tested.regions}
    named |= {"names": learnt.labels, "own_regions": learnt.regions}
    return {key: [*names.items()] for key, names in named.items()} | {"scored": [*sources.scored], "masks": {}}


def describe_given(arm: Arm, sources: Sources, test: Cases) -> dict[str, Any]:
    """A task's ``given``, once the arm is known to fit these test cases. Its ``key`` changes with the masks."""
    assert arm.given
    organs, labels = sources.organs, sources.organs.described.labels
    if arm.bundle:
        record = read_record(arm.given)
        scans = [(None, scan) for scan in record.scan_hashes]
        sources.patients.refuse_leaks(arm.entry, f"the trained bundle {arm.name}", scans, test)
    with arm.blamed():
        if arm.bundle:
            if record.self_supervised:
                raise VoxmixError("it is an encoder, which segments nothing. Use another bundle.")
            plan, masks = Plan(**record.plan), dict[str, Path]()
            sources.require_channels(plan)
            names, files = plan.labels, [arm.given / WEIGHTS, first_config(arm.given, "inference")]
        else:
            masks, names = _masks(arm.given, test, labels)
            files = [file for mask in masks.values() for file in (sorted(walk(mask)) if mask.is_dir() else [mask])]
        unscored = {*organs.rows.values()} - {*sources.scored.values()}
        values = _values(names, {value: name for value, name in labels.items() if name not in unscored})
    key = digest(list(map(file_digest, files)), values, arm.changes)
    given: dict[str, Any] = {"key": key, "labels": [*labels.items()], "values": values}
    given["masks"] = {case: str(path) for case, path in masks.items()}
    given |= {"regions": [*organs.described.regions.items()]} if organs.described.regions else {}
    given |= {"scored": [*sources.scored]} if unscored else {}
    return given | ({"names": [*names.items()]} if values or (unscored and names) else {})


def score_given(task: Task, predicted: Path) -> list[dict[str, Any]]:
    """Score the user's contours, or else the masks in ``predicted``, and keep each with the study's label values."""
    given, rows = task.given or task.outside, []
    organs = Organs(Description(dict(given["labels"]), regions=dict(given.get("regions", ()))))
    described = organs.described
    if "names" in given:
        described = Description(dict(given["names"]), regions=dict(given.get("own_regions", ())))
    for case in map(Case.from_item, task.test):
        path = Path(given["masks"].get(case.name) or mask_path(predicted, case.name, "nifti"))
        if is_dicom(path):
            (source,), _ = open_sources([path], Options(), None)
            (contours,) = source.cases.values()
        else:
            contours = Contours.of_mask(path, described)
        placed = CasePair.of_case(contours, case, organs.described, task.changes.get("repair")).read()
        painted = paint(dict.fromkeys(organs.rows) | placed.prediction.voxels, placed.grid, organs.rows)
        write_volume(task.folder / MASKS / f"{case.name}.nii.gz", Volume(painted.array, painted.affine))
        undrawn = organs.rows_with(case.not_contoured(organs.described.labels))
        scores = placed.scores(case.name, undrawn, tolerance_mm=task.changes.get("tolerance_mm", Analysis.tolerance_mm))
        scores = [score for score in scores if score.label in given.get("scored", organs.rows)]
        rows += [with_shared_slices(asdict(score), placed, task.tubular) for score in scores]
    return rows


def with_shared_slices(row: dict[str, Any], placed: Placed, tubular: Collection[str]) -> dict[str, Any]:
    """Where a study has ``tubular`` organs, those get the scores on shared slices, and the others get blanks."""
    if row["organ"] not in tubular or row["dice"] is None:
        return row | (dict.fromkeys(SHARED_SLICES) if tubular else {})
    predicted, drawn = (side.voxels.get(row["label"]) for side in (placed.prediction, placed.reference))
    return row | score_shared_slices(predicted, drawn, placed.grid, placed.diagonal_mm)


def _masks(folder: Path, test: Cases, labels: Mapping[int, str]) -> tuple[dict[str, Path], dict[int, str]]:
    """Each test case's file or folder, and the names that the masks' own ``dataset.json`` gives their values."""
    (source,), _ = open_sources([folder], Options(), None, cases=test, organs=labels.values())
    fitting = namesakes(
        {name: [name] for name in sorted(test)},
        {case: [name, *_file_names(case)] for name, case in source.cases.items()},
    )
    if lacking := [name for name in fitting if len(fitting[name]) != 1]:
        raise VoxmixError(
            f"{folder} has no mask for {len(lacking)} test case(s): {some(lacking)}. Predict them, named as their "
            "labels are, or test on the cases that it has: 'folds' takes a splits_final.json."
        )
    if several := [name for name, (contours,) in fitting.items() if contours.files[1:]]:
        raise VoxmixError(f"{folder} has several structure sets for {some(several)}. Keep one for each.")
    if trained := [name for name, (contours,) in fitting.items() if contours.is_of_training_scan]:
        raise VoxmixError(f"its model was trained on the test case(s) {some(trained)}. Test on other patients.")
    masks = {name: contours.mask or contours.files[0].path for name, (contours,) in fitting.items()}
    return masks, source.layout.described().labels


def _file_names(contours: Contours) -> list[str]:
    """A data set that was not imported from DICOM knows no series, so a structure set goes by its file's name."""
    return [file.path.name.partition(".")[0] for file in contours.files]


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
