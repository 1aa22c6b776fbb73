"""Bringing a prediction and its reference onto one grid, without cutting either."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.io import on_grid, read_grid, union_grid
from ..data.volume import Volume, bounding_box
from ..errors import VoxmixError


@dataclass(frozen=True)
class Placed:
    """
    Attributes:
        diagonal_mm: that of the scan or, without one on this grid, of the box round both files.
        repaired: whether the prediction needed the repair.
        staggered: whether each file reaches past the other, with no scan to show that both are parts of it.
    """

    prediction: Volume
    reference: Volume
    diagonal_mm: float
    repaired: bool
    staggered: bool


def scan_grid(images: Sequence[Path]) -> Volume | None:
    """The grid of a case's scan. The scores do not need it, so a damaged scan is left for its picture to report."""
    with suppress(VoxmixError):
        return read_grid(images[0]) if images else None
    return None


def place(
    prediction: Volume, reference: Volume, scan: Volume | None, paths: tuple[Path, Path], repair: str | None
) -> Placed:
    """Extend the reference's grid over both. Either may be cropped or padded; anything more needs the ``repair``."""
    scan = scan if scan and reference.is_box_of(scan) else None
    sides = (prediction, reference)
    # Two boxes of one size in different places are a wrong header, unless something shows that both were cropped.
    anchored = bool(scan and prediction.is_box_of(scan))
    free = prediction.is_box_of(reference) or (
        prediction.offset_in(reference) is not None and (anchored or all(map(_is_tight, sides)))
    )
    grid = reference
    if free or repair == "resample":
        grid = union_grid(reference, [prediction], paths[0])
    staggered = free and not anchored and all(sorted(side.shape) != sorted(grid.shape) for side in sides)
    predicted = prediction.boxed(grid) if free else on_grid(prediction, grid, *paths, repair)
    whole = scan or (grid if free else reference)
    diagonal = float(np.linalg.norm(np.multiply(whole.shape, whole.spacing)))
    return Placed(predicted, reference.boxed(grid), diagonal, not free, staggered)


def _is_tight(mask: Volume) -> bool:
    return bounding_box(mask.array) in (None, tuple(slice(0, side) for side in mask.shape))
