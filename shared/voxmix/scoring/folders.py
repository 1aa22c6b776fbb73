"""``voxmix score`` and ``voxmix compare``: one or several sets of contours, from their paths to the report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..dataset.description import default_names, own_values
from ..dataset.layouts import labels_by_case
from ..dataset.layouts import open_dataset as locate_references
from ..dataset.numbering import mixed_values
from ..dataset.scans import holds_images, passed_over
from ..dicom.files import require_libraries
from ..errors import VoxmixError, some, unknown
from ..image.io import stem
from ..image.volume import SHEAR_LIMIT_DEGREES
from ..metrics.case import check_tolerance, score_case, score_regions, without_ignored
from ..metrics.dvh import REFERENCE
from ..metrics.table import OrganScore
from ..report.score_page import Findings
from ..util.console import progress, said_once
from ..util.files import check_writable, walk
from ..util.names import plain
from .extras import Extras, Options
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
from .pairing import is_dicom_side, pair_cases, unpredicted_notes
from .scored import Placed, Scored

MAX_SETS, MAX_NAME = 12, 40
_AS_A_MAP = (
    "A label map is scored against the references as one label map, in which overlaps go to the earlier organ. "
    "DICOM contours are scored against each whole organ."
)


@said_once()
def score_and_report(predictions: Path, references: Path, out: Path, options: Options) -> Findings:
    """Score each prediction on its reference's grid, extended to hold both, and write tables and report to ``out``.

    Either side may be RTSTRUCT or SEG files. Labels that are regions are scored as regions.

    Raises:
        VoxmixError: if a prediction has no reference or lies on another grid, or a label value has no name.
    """
    _check_request(out, options)
    extras = Extras.read(out, options.dose, options.dose_measures, options.pass_levels)
    scored = _measure(predictions, references, out, options, extras)
    warn(scored.notes)
    inputs = {"Predictions": predictions, "References": references, "Organs file": options.organs}
    title = options.title or "Segmentation scores"
    return report_sets(out, {PREDICTION: scored}, options.tolerance_mm, title, inputs, extras)


@said_once()
def compare_folders(
    references: Path, out: Path, predictions: Mapping[str, Path], set_organs: Mapping[str, Path], options: Options
) -> Findings:
    """Score each named set of ``predictions`` as :func:`score_and_report` does, and test each pair of sets.

    ``set_organs`` are the organs files of the sets that have structure names of their own.
    """
    _check_names(list(predictions))
    for name in set_organs.keys() - predictions.keys():
        raise unknown("set in --prediction_organs", name, predictions)
    _check_request(out, options)
    for name, path in predictions.items():
        if not path.exists():
            raise VoxmixError(f"{name}: {path}: no such file or folder. Check the path.")
    extras = Extras.read(out, options.dose, options.dose_measures, options.pass_levels)
    masks = locate_references(references).masks
    dicom = {name for name, path in predictions.items() if _either_is_dicom(path, masks)}
    sets = {}
    for name, path in predictions.items():
        organs = options.organs if name in dicom or not dicom else None
        set_options = replace(options, organs=organs, prediction_organs=set_organs.get(name))
        try:
            scored = _measure(path, references, out, set_options, extras)
        except VoxmixError as error:
            raise VoxmixError(f"{name}: {error}") from None
        if scored.structures.get("reference") and not scored.structures["prediction"]:
            scored = replace(scored, notes=[*scored.notes, _AS_A_MAP])
        warn(scored.notes, name)
        sets[name] = scored
    _check_alike(sets)
    if masks.is_file() and all(len(scored.sources) == 1 for scored in sets.values()):
        sets = _as_one_case(sets)
    inputs = {"References": references, "Organs file": options.organs}
    for name, path in predictions.items():
        inputs |= {f"Set {name}": path, f"Organs file of {name}": set_organs.get(name)}
    return report_sets(out, sets, options.tolerance_mm, options.title or "Comparison of contours", inputs, extras)


def _check_request(out: Path, options: Options) -> None:
    check_tolerance(options.tolerance_mm)
    check_output_folder(out)
    check_writable(out)


def _check_names(names: Sequence[str]) -> None:
    if not 2 <= len(names) <= MAX_SETS:
        raise VoxmixError(f"compare takes 2 to {MAX_SETS} sets, not {len(names)}. For one set, use 'voxmix score'.")
    for place, name in enumerate(names):
        if not (plain(name) and name.isprintable() and len(name) <= MAX_NAME) or plain(name) == REFERENCE:
            raise VoxmixError(f"{name!r} cannot be a set's name. Choose another, of up to {MAX_NAME} characters.")
        if plain(name) in map(plain, names[:place]):
            raise VoxmixError(f"two sets are called '{name}', apart from case and punctuation. Rename one.")


def _check_alike(sets: Mapping[str, Scored]) -> None:
    (first, ours), *others = ((name, {row.organ for row in scored.scores}) for name, scored in sets.items())
    for name, theirs in others:
        if ours.isdisjoint(theirs):
            raise VoxmixError(
                f"{first} and {name} have no organ in common: {some(sorted(ours), 3)} against "
                f"{some(sorted(theirs), 3)}. Name the label values with --labels."
            )


def _as_one_case(sets: Mapping[str, Scored]) -> dict[str, Scored]:
    """Against a single label map, DICOM contours are named by their series and a mask by its reference."""
    (case,) = next(iter(sets.values())).sources
    renamed = {}
    for name, scored in sets.items():
        (files,) = scored.sources.values()
        renamed[name] = replace(
            scored, scores=[replace(row, case=case) for row in scored.scores], sources={case: files}
        )
    return renamed


def _either_is_dicom(predictions: Path, references: Path) -> bool:
    return is_dicom_side(predictions, references) or is_dicom_side(references, predictions)


def _measure(predictions: Path, references: Path, out: Path, options: Options, extras: Extras) -> Scored:
    """The scores of one set. Of the ``extras``, the doses are paired with its cases before those are scored."""
    task, labels, repair = task_with_regions(options.task), options.labels, options.repair
    located = locate_references(references)
    described = located.described(labels)
    names, declared, ignore = described.labels, described.mask_names, described.ignore
    notes = _unread(predictions, located.masks)
    if _either_is_dicom(predictions, located.masks):
        if described.regions:
            raise VoxmixError(
                f"{labels or located.description}: its regions are made of label values, which DICOM structures lack. "
                "Give label maps on both sides, or name each value with --labels."
            )
        if task:
            raise VoxmixError(
                f"{predictions} and {references}: {task}'s regions are made of label values, which DICOM structures "
                "lack. Give label maps on both sides, or leave --task out."
            )
        require_libraries()
        from .contours import Comparison

        return Comparison(predictions, located, described, out, options, extras).measure()
    if unused := options.organs or options.prediction_organs:
        raise VoxmixError(f"{unused}: matches DICOM structures, and both sides are label maps. Use --labels.")
    images = options.images or (located.images if located.images and holds_images(located.images) else None)
    sources, unpredicted = pair_cases(predictions, located.masks, images, located.listed_pairs(), declared.values())
    # References without a prediction count too, so that an organ's value does not depend on which cases are scored.
    drawn = [files.reference for files in sources.values()]
    if unpredicted:
        drawn = list(labels_by_case(located.masks, skip=predictions, cases=sources).values())
    named, said = match_names(drawn, [files.prediction for files in sources.values()], declared)
    sources = {case: replace(files, organs=named, ignore=ignore) for case, files in sources.items()}
    extras.pair(sources)

    names_path = (labels or located.description or references) if names or named else None
    assumed = bool(task and not named)
    regions = described.regions
    if task and not regions:
        names, regions = names_and_regions(task, names or named, names_path)
    region_names = dict(zip(own_values(regions), regions, strict=True))
    complete = names or (named if all(map(Path.is_dir, drawn)) else {})
    left_out = not_contoured(located.table, sources, complete) if complete else {}
    tolerances = tolerances_by_value(options.organ_tolerances, region_names or names or named)

    measured: dict[tuple[str, int], OrganScore] = {}
    findings: dict[str, list[str]] = defaultdict(list)
    values: dict[str, list[int]] = {}
    for case, files in progress(sources.items(), "scoring"):
        prediction, reference = files.read()
        undrawn = left_out.get(case, ())
        sides = ("reference", reference, files.reference), ("prediction", prediction, files.prediction)
        for role, mask, path in sides:
            values[f"the {role} of {case}"] = present = label_values(mask, path, declared or names, names_path)
            in_header = {value: mask.names[value] for value in present if value in mask.names}
            named = default_names(present) | in_header | named
            for note in mask.notes:
                findings[f"{role}(s), {{}}: {note}"].append(case)
            lacking = files.organs.keys() - mask.names.keys() - {ignore, *undrawn}
            if lacking and path.is_dir():
                organs_lacking = some(files.organs[value] for value in sorted(lacking))
                findings[f"{role}(s) have no mask for {organs_lacking}, which counts as empty: {{}}."].append(case)
        placed = files.place(prediction, reference, repair)
        for finding in _grid_warnings(placed, repair, unseen=bool(images and not files.images)):
            findings[f"{finding}: {{}}."].append(case)
        if ignore in values[f"the reference of {case}"]:
            findings["case(s) have voxels with the ignore label, which are left out of the scores: {}."].append(case)
        masks = without_ignored(placed.prediction, placed.reference, ignore)
        score = partial(score_regions, regions=regions) if regions else partial(score_case, labels=names or named)
        limits: dict[str, Any] = {"tolerance_mm": options.tolerance_mm, "organ_tolerances": tolerances}
        rows = score(case, *masks, not_contoured=undrawn, diagonal_mm=placed.diagonal_mm, **limits)
        measured |= {(case, row.label): row for row in rows}
    if not measured:
        raise VoxmixError(f"{predictions} and {references}: every label map is empty. Check that they are the masks.")
    if not names:  # only now are all the label values known
        if mixed := mixed_values(values):
            is_error, text = mixed
            if is_error:
                raise VoxmixError(f"{predictions} and {references}: {text}")
            said.append(text[0].upper() + text[1:])
        names = dict(sorted(named.items()))
        left_out = not_contoured(located.table, sources, names)

    scores = [
        OrganScore(case=case, label=label, organ=organ, status="not_contoured")
        if label in left_out.get(case, ())
        else measured.get((case, label), OrganScore(case=case, label=label, organ=organ, status="absent"))
        for case in sources
        for label, organ in (region_names or names).items()
    ]
    notes += unpredicted_notes(unpredicted, len(sources))
    said += [f"{len(cases)} {finding.replace('{}', some(cases), 1)}" for finding, cases in findings.items()]
    if assumed:
        said.append(
            "The labels have no names, so 1 is taken for the oedema and 2 for the enhancing tumour. "
            "The Decathlon's files have the enhancing tumour as 3: name the labels with --labels."
        )
    return Scored(scores, sources, notes + said, repair, regions, case_column(located.table, sources, "patient"))


def _unread(predictions: Path, references: Path) -> list[str]:
    """Name what looks like a mask and is not read. The note for the report has no paths, which may name patients."""
    notes = []
    for role, side, other in (("predictions", predictions, references), ("references", references, predictions)):
        if not is_dicom_side(side, other):
            skipped = passed_over(side, filter(stem, walk(side, skip=other)), skip=other)
            warn(skipped)
            if skipped:
                notes.append(f"Some files among the {role} were not read. The terminal names them.")
    return notes


def _grid_warnings(placed: Placed, repair: str | None, unseen: bool) -> list[str]:
    sheared = placed.reference.shear_degrees > SHEAR_LIMIT_DEGREES
    warnings = {
        f"prediction(s) lay on another grid and were repaired by {repair}": placed.repaired,
        "case(s) have two masks that cover different boxes, and are taken for crops of one scan": placed.staggered,
        f"case(s) have axes sheared by over {SHEAR_LIMIT_DEGREES}°, so their distances are approximate": sheared,
        "case(s) have no scan of their name among the images": unseen,
    }
    return [warning for warning, holds in warnings.items() if holds]
