"""What RTSTRUCT and SEG have in common: named structures, and the voxels that they cover."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.volume import Box, Volume


@dataclass(frozen=True, eq=False)
class Region:
    """A structure's voxels: the part ``box`` of a grid, and the mask within it."""

    box: Box
    mask: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """One structure of a file.

    Attributes:
        frame: the UID of its frame of reference, or blank.
        place: gives its region on a grid, or ``None`` if it has no voxel, and what else there is to say.
    """

    name: str
    path: Path
    frame: str
    place: Callable[[Volume], tuple[Region | None, list[str]]]


def label_map(regions: Mapping[int, Region], grid: Volume) -> Volume:
    """Paint regions by label value. Where they overlap, the first wins."""
    array = np.zeros(grid.shape, np.uint8 if max(regions, default=0) < 256 else np.uint16, order="F")
    for value, region in reversed(list(regions.items())):
        array[region.box][region.mask] = value
    return Volume(array, grid.affine)
