"""Scoring label maps on disk, from the paths to the report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..console import progress, say
from ..data.description import default_names, numbering_clash, read_labels
from ..data.io import on_grid, read_mask
from ..data.regions import own_values
from ..data.volume import SHEAR_LIMIT_DEGREES
from ..dicom.files import require_libraries
from ..errors import VoxmixError, some
from ..metrics.case import OrganScore, check_tolerance, score_case
from ..metrics.regions import score_regions
from .labels import label_values, names_and_regions, not_contoured, task_with_regions, tolerances_by_value
from .output import check_output_folder, write_scores
from .pairing import holds_scans, is_dicom_side, locate_references, pair_cases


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
) -> list[OrganScore]:
    """Score each prediction on its reference's grid and write the tables and the report to ``out``.

    Either side may be RTSTRUCT or SEG files, whose names the files ``organs`` and ``prediction_organs`` then match.
    ``organ_tolerances`` replace ``tolerance_mm`` for the organs that they name. A ``task`` that has overlapping
    regions is scored by those, which ``organ_tolerances`` then name; any other changes nothing.

    Raises:
        VoxmixError: if a prediction has no reference or lies on another grid, or a label value has no name.
    """
    check_tolerance(tolerance_mm)
    task = task_with_regions(task)
    check_output_folder(out)
    found = locate_references(references)
    names = read_labels(labels) if labels else found.organ_names()
    if is_dicom_side(predictions, found.masks) or is_dicom_side(found.masks, predictions):
        if task:
            raise VoxmixError(
                f"{predictions} and {references}: {task}'s regions are made of label values, which DICOM structures "
                "lack. Give label maps on both sides, or leave --task out."
            )
        require_libraries()
        from .contours import Comparison  # label maps need no DICOM library

        comparison = Comparison(
            predictions, found, images or found.images, out, names, organs, prediction_organs, repair
        )
        return comparison.run(tolerance_mm, organ_tolerances or {}, title)
    if unused := organs or prediction_organs:
        raise VoxmixError(f"{unused}: matches DICOM structures, and both sides are label maps. Use --labels.")
    names_path, assumed = (labels or found.description or references) if names else None, bool(task and not names)
    names, regions = names_and_regions(task, names, names_path) if task else (names, {})
    region_names = dict(zip(own_values(regions), regions, strict=True))
    images = images or (found.images if holds_scans(found.images) else None)
    sources, unpredicted = pair_cases(predictions, found.masks, images)
    left_out = not_contoured(found.table, sources, names) if names else {}
    tolerances = tolerances_by_value(organ_tolerances or {}, region_names or names)

    measured: dict[tuple[str, int], OrganScore] = {}
    sheared, repaired = [], []
    for case, files in progress(sources.items(), "scoring"):
        prediction, reference = read_mask(files.prediction), read_mask(files.reference)
        if clash := numbering_clash(files.prediction, prediction.names, reference.names):
            raise VoxmixError(clash)
        present = {
            *label_values(reference, files.reference, names, names_path),
            *label_values(prediction, files.prediction, names, names_path),
        }
        if not prediction.oriented(reference.axes).same_grid(reference):
            repaired.append(case)
        if reference.shear_degrees > SHEAR_LIMIT_DEGREES:
            sheared.append(case)
        prediction = on_grid(prediction, reference, files.prediction, files.reference, repair)
        options: dict[str, Any] = {"tolerance_mm": tolerance_mm, "organ_tolerances": tolerances}
        if regions:
            rows = score_regions(case, prediction, reference, regions, not_contoured=left_out.get(case, ()), **options)
        else:
            rows = score_case(case, prediction, reference, names or default_names(present), **options)
        measured |= {(case, row.label): row for row in rows}
    if not measured:
        raise VoxmixError(f"{predictions} and {references}: every label map is empty. Check that they are the masks.")
    if not names:  # only now are all the label values known
        names = default_names({label for _, label in measured})
        left_out = not_contoured(found.table, sources, names)

    scores = [
        OrganScore(case=case, label=label, organ=organ, status="not_contoured")
        if label in left_out.get(case, ())
        else measured.get((case, label), OrganScore(case=case, label=label, organ=organ, status="absent"))
        for case in sources
        for label, organ in (region_names or names).items()
    ]
    unseen = [case for case, files in sources.items() if images and not files.images]
    findings = {
        f"of {len(sources) + len(unpredicted)} references have no prediction and are NOT in these scores": unpredicted,
        f"prediction(s) lay on another grid and were repaired by {repair}": repaired,
        f"case(s) have axes sheared by over {SHEAR_LIMIT_DEGREES}°, so their distances are approximate": sheared,
        "case(s) have no scan of their name among the images": unseen,
    }
    notes = [f"{len(cases)} {finding}: {some(cases)}." for finding, cases in findings.items() if cases]
    if assumed:
        notes.append(
            "The labels have no names, so 1 is taken for the oedema and 2 for the enhancing tumour. "
            "The Decathlon's files have the enhancing tumour as 3: name the labels with --labels."
        )
    for note in notes:
        say(f"WARNING: {note}")
    write_scores(
        out, scores, sources, tolerance_mm=tolerance_mm, title=title, notes=notes, repair=repair, regions=regions
    )
    return scores
