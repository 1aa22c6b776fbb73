"""What is known of the organs that are scored: their values, their tolerances, and where nobody drew them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..dataset.cases import parse_not_contoured, take_row
from ..dataset.description import default_names, numbering_clash, read_case_table
from ..dataset.numbering import number_organs
from ..dataset.tasks import REGIONS, read_task, task_regions
from ..errors import VoxmixError, some, unknown
from ..image.volume import Volume
from ..metrics.case import check_tolerance, organ_boxes
from ..util.names import plain
from .output import is_score_table
from .scored import CaseFiles


def task_with_regions(task: str | None) -> str | None:
    """The task's full name if it is scored by regions."""
    try:
        name = None if task is None else read_task(task)
    except ValueError as error:
        raise VoxmixError(f"the task is '{task}'. It must be {error}.") from None
    return name if name in REGIONS else None


def names_and_regions(
    task: str, names: dict[int, str], names_path: Path | None
) -> tuple[dict[int, str], dict[str, list[int]]]:
    """The labels' names and the task's regions. Without ``names``, the label values are taken to be the task's."""
    names = names or default_names({value for members in REGIONS[task].values() for value in members})
    try:
        return names, task_regions(task, names)
    except VoxmixError as error:
        raise VoxmixError(f"{names_path}: {error}") from None


def match_names(
    references: Sequence[Path], predictions: Sequence[Path], declared: Mapping[int, str]
) -> tuple[dict[int, str], list[str]]:
    """The organs' names by label value, for masks that come with names; and warnings.

    They are the ``declared`` ones, or else those that the references name, or else those that the predictions name.

    Raises:
        VoxmixError: if names and values do not pair one to one.
    """
    drawn = number_organs(references, declared)
    drawn.require_names(references)
    both = number_organs([*references, *predictions], drawn.organs)
    both.require_names(references)
    if clashes := list((drawn.clashes or both.clashes).values()):
        raise VoxmixError(clashes[0] + (f" ({len(clashes) - 1} more file(s) clash.)" if len(clashes) > 1 else ""))
    notes = []
    if drawn.chosen and any(path not in both.named for path in predictions):
        notes.append(f"The predictions have values, but {drawn.describe_chosen()} If that is wrong, pass --labels.")
    if unused := both.unused_masks():
        notes.append(f"{len(unused)} kind(s) of mask are not among the organs, and are NOT scored: {some(unused, 20)}.")
    return both.organs, notes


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
    """The values in a label map. If there are ``names``, each must be among them.

    ``names`` without a ``names_path`` are those of a task.
    """
    if clash := numbering_clash(path, mask.names, names):
        raise VoxmixError(clash)
    boxes = organ_boxes(mask.array)
    if names and (unnamed := [value for value in boxes if value not in names]):
        counts = some(f"{value} ({np.count_nonzero(mask.array[boxes[value]] == value)} voxels)" for value in unnamed)
        if names_path is None:
            raise VoxmixError(
                f"{path}: has label values that the task lacks: {counts}. Renumber them to {some(names)}, "
                "or leave --task out."
            )
        raise VoxmixError(
            f"{path}: has label values that {names_path} does not name: {counts}. "
            "Name every value in a file given with --labels, or correct the label map."
        )
    return list(boxes)


def not_contoured(
    path: Path | None, sources: Mapping[str, CaseFiles], names: Mapping[int, str]
) -> dict[str, tuple[int, ...]]:
    cells = case_column(path, sources, "not_contoured")
    return {case: parse_not_contoured(cell, names, f"{path}, case '{case}'") for case, cell in cells.items()}


def case_column(path: Path | None, sources: Mapping[str, CaseFiles], column: str) -> dict[str, str]:
    """The cells that are filled in one column of a data set's ``cases.csv``, by case."""
    table = read_case_table(path) if path and not is_score_table(path) else {}
    rows = {case: take_row(table, case, files.images) or {} for case, files in sources.items()}
    return {case: row[column] for case, row in rows.items() if row.get(column)}
