"""Scoring label maps on disk, from the paths to the report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..dataset.description import Regions, default_names, own_values, read_label_description
from ..dataset.numbering import mixed_values
from ..dataset.scans import passed_over
from ..dicom.files import require_libraries
from ..errors import VoxmixError, some
from ..image.io import stem
from ..image.volume import SHEAR_LIMIT_DEGREES
from ..metrics.case import check_tolerance, score_case, score_regions, without_ignored
from ..metrics.table import OrganScore
from ..report.score_page import Findings
from ..util.console import progress, said_once, say
from ..util.files import check_writable, walk
from .extras import Extras
from .labels import (
    case_column,
    label_values,
    match_names,
    names_and_regions,
    not_contoured,
    task_with_regions,
    tolerances_by_value,
)
from .output import PREDICTION, check_output_folder, report_sets, warn
from .pairing import holds_scans, is_dicom_side, labels_by_case, locate_references, pair_cases
from .scored import Placed, Scored, place, scan_grid


def score_folders(
    predictions: Path,
    references: Path,
    out: Path,
    *,
    images: Path | None = None,
    labels: Path | None = None,
    tolerance_mm: float = 2.0,
    repair: str | None = None,
    title: str = "Segmentation scores",
    organ_tolerances: Mapping[str, float] | None = None,
    organs: Path | None = None,
    prediction_organs: Path | None = None,
    task: str | None = None,
    phase: str | None = None,
    dose: Path | None = None,
    dose_measures: Sequence[str] = (),
    pass_levels: Path | None = None,
) -> list[OrganScore]:
    """Score each prediction on its reference's grid, extended to hold both, and write tables and report to ``out``.

    Either side may be RTSTRUCT or SEG files, whose names the files ``organs`` and ``prediction_organs`` then match.
    ``organ_tolerances`` replace ``tolerance_mm`` for the organs that they name. A ``task`` that has overlapping
    regions is scored by those, which ``organ_tolerances`` then name; any other changes nothing. So are labels that
    are regions themselves.

    Raises:
        VoxmixError: if a prediction has no reference or lies on another grid, or a label value has no name.
    """
    return list(score_and_report(**locals()).scores[PREDICTION])


@said_once()
def score_and_report(
    predictions: Path,
    references: Path,
    out: Path,
    *,
    title: str = "Segmentation scores",
    tolerance_mm: float = 2.0,
    dose: Path | None = None,
    dose_measures: Sequence[str] = (),
    pass_levels: Path | None = None,
    **options: Any,
) -> Findings:
    """As :func:`score_folders`, but it returns the doses and the pass levels too."""
    check_request(out, tolerance_mm)
    extras = Extras.read(out, dose, dose_measures, pass_levels)
    scored = measure_folders(predictions, references, out, extras, tolerance_mm=tolerance_mm, **options)
    warn(scored.notes)
    inputs = {"Predictions": predictions, "References": references, "Organs file": options.get("organs")}
    return report_sets(out, {PREDICTION: scored}, tolerance_mm, title, inputs, extras)


def check_request(out: Path, tolerance_mm: float) -> None:
    check_tolerance(tolerance_mm)
    check_output_folder(out)
    check_writable(out)


def measure_folders(
    predictions: Path,
    references: Path,
    out: Path,
    extras: Extras,
    *,
    tolerance_mm: float,
    images: Path | None = None,
    labels: Path | None = None,
    repair: str | None = None,
    organ_tolerances: Mapping[str, float] | None = None,
    organs: Path | None = None,
    prediction_organs: Path | None = None,
    task: str | None = None,
    phase: str | None = None,
) -> Scored:
    """The scores of one set. Of the ``extras``, the doses are paired with its cases before those are scored."""
    task = task_with_regions(task)
    found = locate_references(references)
    described = read_label_description(labels) if labels else found.described()
    names, declared, ignore = described.labels, described.mask_names, described.ignore
    notes = _unread(predictions, found.masks)
    if is_dicom_side(predictions, found.masks) or is_dicom_side(found.masks, predictions):
        if described.regions:
            raise VoxmixError(
                f"{labels or found.description}: its regions are made of label values, which DICOM structures lack. "
                "Give label maps on both sides, or name each value with --labels."
            )
        if task:
            raise VoxmixError(
                f"{predictions} and {references}: {task}'s regions are made of label values, which DICOM structures "
                "lack. Give label maps on both sides, or leave --task out."
            )
        require_libraries()
        from .contours import Comparison

        sides = (predictions, found, images or found.images, out, names, organs, prediction_organs)
        return Comparison(*sides, repair, phase, ignore, extras).measure(tolerance_mm, organ_tolerances or {})
    if unused := organs or prediction_organs:
        raise VoxmixError(f"{unused}: matches DICOM structures, and both sides are label maps. Use --labels.")
    images = images or (found.images if holds_scans(found.images) else None)
    sources, unpredicted = pair_cases(predictions, found.masks, images, found.listed_pairs(), declared.values())
    # References without a prediction count too, so that an organ's value does not depend on which cases are scored.
    drawn = [files.reference for files in sources.values()]
    if unpredicted:
        drawn = list(labels_by_case(found.masks, skip=predictions, cases=sources).values())
    named, said = match_names(drawn, [files.prediction for files in sources.values()], declared)
    sources = {case: replace(files, organs=named, ignore=ignore) for case, files in sources.items()}
    extras.pair(sources)

    names_path = (labels or found.description or references) if names or named else None
    assumed = bool(task and not named)
    regions = described.regions
    if task and not regions:
        names, regions = names_and_regions(task, names or named, names_path)
    region_names = dict(zip(own_values(regions), regions, strict=True))
    complete = names or (named if all(map(Path.is_dir, drawn)) else {})
    left_out = not_contoured(found.table, sources, complete) if complete else {}
    tolerances = tolerances_by_value(organ_tolerances or {}, region_names or names or named)

    measured: dict[tuple[str, int], OrganScore] = {}
    findings: dict[str, list[str]] = defaultdict(list)
    values: dict[str, list[int]] = {}
    for case, files in progress(sources.items(), "scoring"):
        prediction, reference = files.read()
        for role, mask, path in (
            ("reference", reference, files.reference),
            ("prediction", prediction, files.prediction),
        ):
            values[f"the {role} of {case}"] = own = label_values(mask, path, declared or names, names_path)
            named = default_names(own) | {value: mask.names[value] for value in own if value in mask.names} | named
            for note in mask.notes:
                findings[f"{role}(s), {{}}: {note}"].append(case)
            if path.is_dir() and (
                lacking := files.organs.keys() - mask.names.keys() - {ignore, *left_out.get(case, ())}
            ):
                organs_lacking = some(files.organs[value] for value in sorted(lacking))
                findings[f"{role}(s) have no mask for {organs_lacking}, which counts as empty: {{}}."].append(case)
        placed = place(prediction, reference, scan_grid(files.images), (files.prediction, files.reference), repair)
        for finding in _doubts(placed, repair, unseen=bool(images and not files.images)):
            findings[f"{finding}: {{}}."].append(case)
        if ignore in values[f"the reference of {case}"]:
            findings["case(s) have voxels with the ignore label, which are left out of the scores: {}."].append(case)
        options = {"tolerance_mm": tolerance_mm, "organ_tolerances": tolerances}
        rows = _score(case, placed, names or named, regions, ignore, not_contoured=left_out.get(case, ()), **options)
        measured |= {(case, row.label): row for row in rows}
    if not measured:
        raise VoxmixError(f"{predictions} and {references}: every label map is empty. Check that they are the masks.")
    if not names:  # only now are all the label values known
        if (mixed := mixed_values(values)) and mixed[0]:
            raise VoxmixError(f"{predictions} and {references}: {mixed[1]}")
        said += [mixed[1][0].upper() + mixed[1][1:]] if mixed else []
        names = dict(sorted(named.items()))
        left_out = not_contoured(found.table, sources, names)

    scores = [
        OrganScore(case=case, label=label, organ=organ, status="not_contoured")
        if label in left_out.get(case, ())
        else measured.get((case, label), OrganScore(case=case, label=label, organ=organ, status="absent"))
        for case in sources
        for label, organ in (region_names or names).items()
    ]
    if unpredicted:
        count = f"{len(unpredicted)} of {len(sources) + len(unpredicted)}"
        said.insert(0, f"{count} references have no prediction and are NOT in these scores: {some(unpredicted)}.")
    said += [f"{len(cases)} {finding.replace('{}', some(cases), 1)}" for finding, cases in findings.items()]
    if assumed:
        said.append(
            "The labels have no names, so 1 is taken for the oedema and 2 for the enhancing tumour. "
            "The Decathlon's files have the enhancing tumour as 3: name the labels with --labels."
        )
    return Scored(scores, sources, notes + said, repair, regions, case_column(found.table, sources, "patient"))


def _unread(predictions: Path, references: Path) -> list[str]:
    """Name what looks like a mask and is not read. The note for the report has no paths, which may name patients."""
    notes = []
    for role, side, other in (("predictions", predictions, references), ("references", references, predictions)):
        if not is_dicom_side(side, other):
            for text in (said := passed_over(side, filter(stem, walk(side, skip=other)), skip=other)):
                say(f"WARNING: {text}")
            notes += [f"Some files among the {role} were not read. The terminal names them."] * bool(said)
    return notes


def _doubts(placed: Placed, repair: str | None, unseen: bool) -> list[str]:
    sheared = placed.reference.shear_degrees > SHEAR_LIMIT_DEGREES
    doubts = {
        f"prediction(s) lay on another grid and were repaired by {repair}": placed.repaired,
        "case(s) have two masks that cover different boxes, and are taken for crops of one scan": placed.staggered,
        f"case(s) have axes sheared by over {SHEAR_LIMIT_DEGREES}°, so their distances are approximate": sheared,
        "case(s) have no scan of their name among the images": unseen,
    }
    return [doubt for doubt, holds in doubts.items() if holds]


def _score(
    case: str, placed: Placed, names: Mapping[int, str], regions: Regions, ignore: int | None, **options: Any
) -> list[OrganScore]:
    sides = (case, *without_ignored(placed.prediction, placed.reference, ignore))
    options["diagonal_mm"] = placed.diagonal_mm
    return score_regions(*sides, regions, **options) if regions else score_case(*sides, names, **options)
