"""Scoring label maps on disk, from the paths to the report."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..console import progress, say
from ..data.cases import parse_not_contoured, take_row
from ..data.description import default_names, numbering_clash, read_description, read_labels
from ..data.io import on_grid, read_mask
from ..data.table import read_case_table
from ..data.volume import SHEAR_LIMIT_DEGREES, Volume
from ..errors import VoxmixError, some
from ..metrics.case import OrganScore, check_tolerance, organ_boxes, score_case
from .pairing import holds_scans, locate_references, pair_cases
from .scores import CaseFiles, check_output_folder, is_score_table, write_scores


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
) -> list[OrganScore]:
    """Score each prediction on its reference's grid and write the tables and the report to ``out``.

    Raises:
        VoxmixError: if a prediction has no reference or lies on another grid, or a label value has no name.
    """
    check_tolerance(tolerance_mm)
    check_output_folder(out)
    found = locate_references(references)
    images = images or (found.images if holds_scans(found.images) else None)
    sources, unpredicted = pair_cases(predictions, found.masks, images)
    names = read_labels(labels) if labels else read_description(found.description).labels if found.description else {}
    left_out = _not_contoured(found.table, sources, names) if names else {}

    measured: dict[tuple[str, int], OrganScore] = {}
    sheared, repaired = [], []
    for case, files in progress(sources.items(), "scoring"):
        prediction, reference = read_mask(files.prediction), read_mask(files.reference)
        if clash := numbering_clash(files.prediction, prediction.names, reference.names):
            raise VoxmixError(clash)
        present = {
            *_label_values(reference, files.reference, names, labels or found.description),
            *_label_values(prediction, files.prediction, names, labels or found.description),
        }
        if not prediction.oriented(reference.axes).same_grid(reference):
            repaired.append(case)
        if reference.shear_degrees > SHEAR_LIMIT_DEGREES:
            sheared.append(case)
        prediction = on_grid(prediction, reference, files.prediction, files.reference, repair)
        rows = score_case(case, prediction, reference, names or default_names(present), tolerance_mm=tolerance_mm)
        measured |= {(case, row.label): row for row in rows}
    if not measured:
        raise VoxmixError(f"{predictions} and {references}: every label map is empty. Check that they are the masks.")
    if not names:  # only now are all the label values known
        names = default_names({label for _, label in measured})
        left_out = _not_contoured(found.table, sources, names)

    scores = [
        OrganScore(case=case, label=label, organ=organ, status="not_contoured")
        if label in left_out.get(case, ())
        else measured.get((case, label), OrganScore(case=case, label=label, organ=organ, status="absent"))
        for case in sources
        for label, organ in names.items()
    ]
    unseen = [case for case, files in sources.items() if images and not files.images]
    findings = {
        f"of {len(sources) + len(unpredicted)} references have no prediction and are NOT in these scores": unpredicted,
        f"prediction(s) lay on another grid and were repaired by {repair}": repaired,
        f"case(s) have axes sheared by over {SHEAR_LIMIT_DEGREES}°, so their distances are approximate": sheared,
        "case(s) have no scan of their name among the images": unseen,
    }
    notes = [f"{len(cases)} {finding}: {some(cases)}." for finding, cases in findings.items() if cases]
    for note in notes:
        say(f"WARNING: {note}")
    write_scores(out, scores, sources, tolerance_mm=tolerance_mm, title=title, notes=notes, repair=repair)
    return scores


def _label_values(mask: Volume, path: Path, names: Mapping[int, str], names_path: Path | None) -> list[int]:
    """The values in a label map. If there are ``names``, each must be among them."""
    if clash := numbering_clash(path, mask.names, names):
        raise VoxmixError(clash)
    boxes = organ_boxes(mask.array)
    if names and (unnamed := [value for value in boxes if value not in names]):
        counts = some(f"{value} ({np.count_nonzero(mask.array[boxes[value]] == value)} voxels)" for value in unnamed)
        raise VoxmixError(
            f"{path}: has label values that {names_path} does not name: {counts}. "
            "Name every value in a file given with --labels, or correct the label map."
        )
    return list(boxes)


def _not_contoured(
    path: Path | None, sources: Mapping[str, CaseFiles], names: Mapping[int, str]
) -> dict[str, tuple[int, ...]]:
    table = read_case_table(path) if path and not is_score_table(path) else {}
    return {
        case: parse_not_contoured(cell, names, f"{path}, case '{case}'")
        for case, files in sources.items()
        if (cell := (take_row(table, case, files.images) or {}).get("not_contoured"))
    }
