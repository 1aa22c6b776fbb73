"""What RTSTRUCT and SEG have in common: named structures, and the voxels that they cover."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset

from ..image.volume import Box, Volume
from .reading import text
from .series import UnevenGrid, slice_of_each_plane

#: How far off a slice a contour or a frame may lie, and how far apart two on one slice, as shares of the step.
OFF_SLICE, WITHIN_SLICE = 0.35, 0.1
#: An image's UID and, in a multi-frame file, its frame's number.
Reference = tuple[str, int | None]


@dataclass(frozen=True, eq=False)
class Region:
    """A structure's voxels: the part ``box`` of a grid, and the mask within it."""

    box: Box
    mask: np.ndarray

    def same_voxels(self, other: "Region") -> bool:
        return self.box == other.box and np.array_equal(self.mask, other.mask)


@dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """One structure of a file.

    Attributes:
        frame: the UID of its frame of reference, or blank.
        place: gives its region on a grid, or ``None`` if it has no voxel, and warnings.
        images: gives the images that it says it is drawn on.
        contours: in an RTSTRUCT, gives its closed contours in LPS millimetres, and whether every overlap cancels.
    """

    name: str
    path: Path
    frame: str
    place: Callable[[Volume], tuple[Region | None, list[str]]]
    images: Callable[[], set[Reference]] = set
    contours: Callable[[], tuple[list[np.ndarray], bool]] | None = None


def references(items: Iterable[Dataset]) -> set[Reference]:
    """The images that the items of a sequence refer to."""
    return {
        (text(item, "ReferencedSOPInstanceUID"), int(number) or None)
        for item in items
        for number in np.ravel(item.get("ReferencedFrameNumber") or 0)
    }


def on_planes(region: Region, grid: Volume) -> Region:
    """A region of the real slices on the grid's planes, each of which takes the nearest slice."""
    if not isinstance(grid, UnevenGrid):
        return region
    nearest, drawn = slice_of_each_plane(grid), region.box[2]
    planes = slice(*np.searchsorted(nearest, [drawn.start, drawn.stop]).tolist())
    return Region((*region.box[:2], planes), region.mask[:, :, nearest[planes] - drawn.start])


def fit_slices(heights: np.ndarray) -> bool:
    """Whether planes at these heights, in slice indices, are the grid's own and not those of a finer one."""
    planes = np.rint(heights)
    near = np.abs(heights - planes).max(initial=0) <= OFF_SLICE
    return bool(near and all(np.ptp(heights[planes == plane]) <= WITHIN_SLICE for plane in set(planes)))


def label_map(regions: Mapping[int, Region], grid: Volume) -> Volume:
    """Paint regions by label value. Where they overlap, the first wins."""
    array = np.zeros(grid.shape, np.uint8 if max(regions, default=0) < 256 else np.uint16, order="F")
    for value, region in reversed(list(regions.items())):
        array[region.box][region.mask] = value
    return Volume(array, grid.affine)
