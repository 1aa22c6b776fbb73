"""What is known of the organs that are scored: their values, their tolerances, and where nobody drew them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..data.cases import parse_not_contoured, take_row
from ..data.description import numbering_clash, plain
from ..data.table import read_case_table
from ..data.volume import Volume
from ..errors import VoxmixError, some, unknown
from ..metrics.case import check_tolerance, organ_boxes
from .scores import CaseFiles, is_score_table


def tolerances_by_value(tolerances: Mapping[str, float], names: Mapping[int, str]) -> dict[int, float]:
    """Tolerances by label value, from those by organ name."""
    if tolerances and not names:
        raise VoxmixError("a tolerance for one organ needs the organs' names. Give them with --labels.")
    values = {plain(name): value for value, name in names.items()}
    for organ, tolerance in tolerances.items():
        check_tolerance(tolerance)
        if plain(organ) not in values:
            raise unknown("organ with a tolerance", organ, names.values())
    return {values[plain(organ)]: tolerance for organ, tolerance in tolerances.items()}


def label_values(mask: Volume, path: Path, names: Mapping[int, str], names_path: Path | None) -> list[int]:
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


def not_contoured(
    path: Path | None, sources: Mapping[str, CaseFiles], names: Mapping[int, str]
) -> dict[str, tuple[int, ...]]:
    table = read_case_table(path) if path and not is_score_table(path) else {}
    return {
        case: parse_not_contoured(cell, names, f"{path}, case '{case}'")
        for case, files in sources.items()
        if (cell := (take_row(table, case, files.images) or {}).get("not_contoured"))
    }
