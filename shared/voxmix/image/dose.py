"""A dose in the patient, and the points at which a structure samples it."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from ..errors import VoxmixError
from .io import read_volume
from .structures import Voxels
from .volume import Box, Volume

#: A structure gets about this many samples at the least, and at the most.
FEWEST_SAMPLES, MOST_SAMPLES = 200_000, 8_000_000
#: How many samples are held at one time.
BATCH = 2**18
#: Steps that fill a cube evenly and never repeat: the inverse powers of the root of x⁴ = x + 1.
_STRIDES = 1.2207440846057596 ** -np.arange(1.0, 4)


@dataclass(frozen=True, eq=False)
class Dose:
    """A 3D dose in Gy. Where its frames are unevenly spaced, ``heights`` are their places along the third axis."""

    volume: Volume
    heights: np.ndarray | None = None

    def indices(self, points: np.ndarray) -> np.ndarray:
        """Points in RAS millimetres as indices of the dose's array, with the axis first."""
        to_index = np.linalg.inv(self.volume.affine)
        indices = to_index[:3, :3] @ points.T + to_index[:3, 3:]
        if (heights := self.heights) is not None:
            ends = 2 * heights[[0, -1]] - heights[[1, -2]]
            indices[2] = np.interp(indices[2], [ends[0], *heights, ends[1]], np.arange(-1, len(heights) + 1))
        return indices

    def at(self, points: np.ndarray) -> np.ndarray:
        """The dose at points in RAS millimetres, trilinearly. Over half a voxel past the outer centres it is NaN."""
        indices = self.indices(points)
        values = ndimage.map_coordinates(self.volume.array, indices, float, order=1, mode="nearest")
        values[self.depth(indices) < -1e-3] = np.nan
        return values

    def depth(self, indices: np.ndarray) -> np.ndarray:
        """How many voxels each point lies within the grid's outer faces."""
        sides = np.array(self.volume.shape)[:, None]
        return (sides / 2 - np.abs(indices - (sides - 1) / 2)).min(axis=0)

    def extremes_beyond(self, lowest: float, highest: float, box: Box) -> np.ndarray:
        """The places in the part ``box`` of the grid where the dose has a peak or a trough beyond these values."""
        array, nodes = self.volume.array, []
        for sign, limit in ((1, highest), (-1, lowest)):
            beyond = np.argwhere(array[box] > limit if sign > 0 else array[box] < limit)
            beyond += [side.start for side in box]
            rises = [
                sign * (array[tuple((beyond + step).clip(0, np.array(array.shape) - 1).T)] - array[tuple(beyond.T)])
                for step in (*np.eye(3, dtype=int), *-np.eye(3, dtype=int))
            ]
            nodes.append(beyond[(np.max(rises, axis=0) <= 0) & (np.min(rises, axis=0) < 0)])
        indices = np.concatenate(nodes).astype(float)
        if self.heights is not None:
            indices[:, 2] = self.heights[indices[:, 2].astype(int)]
        return apply_affine(self.volume.affine, indices)

    def step_mm(self, volume_mm3: float) -> float:
        """The distance between samples of a structure of this size: half a dose voxel, or less if it is small."""
        fine = min((volume_mm3 / FEWEST_SAMPLES) ** (1 / 3), min(self.volume.spacing) / 2)
        return max(fine, (volume_mm3 / MOST_SAMPLES) ** (1 / 3), 0.02)


#: Batches of points in RAS millimetres, each with the volume in cc that one of its points stands for.
Samples = Iterator[tuple[np.ndarray, float]]


@dataclass(frozen=True, eq=False)
class Shape:
    """A structure in the patient.

    Attributes:
        samples: gives the points at which it samples a dose. Those on its surface stand for no volume.
        holds: tells which of some points lie within it or on its surface.
    """

    samples: Callable[[Dose], Samples]
    holds: Callable[[np.ndarray], np.ndarray]


def scatter(first: int, count: int) -> np.ndarray:
    """``count`` points of an endless sequence that fills the unit cube evenly."""
    points = 0.5 + _STRIDES[:, None] * np.arange(first, first + count)
    return (points - np.floor(points)).T


def voxel_shape(voxels: Voxels, grid: Volume) -> Shape:
    return Shape(partial(_voxel_samples, voxels, grid), partial(_voxels_hold, voxels, grid))


def _voxel_samples(structure: Voxels, grid: Volume, dose: Dose) -> Samples:
    """Points throughout the voxels. On the dose's own grid they are the centres, so nothing is interpolated."""
    mask = structure.as_volume(grid).oriented("RAS")
    inside = mask.array.view(bool)
    voxels, voxel_mm3 = np.flatnonzero(inside), 1000 * mask.voxel_ml
    aligned = dose.heights is None and mask.offset_in(dose.volume) is not None
    per_voxel = 1 if aligned else math.ceil(voxel_mm3 / dose.step_mm(len(voxels) * voxel_mm3) ** 3)
    for first in range(0, len(voxels) * per_voxel, BATCH):
        numbers = np.arange(first, min(first + BATCH, len(voxels) * per_voxel))
        indices = np.column_stack(np.unravel_index(voxels[numbers // per_voxel], inside.shape))
        offsets = 0 if aligned else scatter(first, len(numbers)) - 0.5
        yield apply_affine(mask.affine, indices + offsets), mask.voxel_ml / per_voxel
    if not aligned:
        corners = np.argwhere(_surface_corners(inside))
        for first in range(0, len(corners), BATCH):
            yield apply_affine(mask.affine, corners[first : first + BATCH] - 0.5), 0.0


def _surface_corners(inside: np.ndarray) -> np.ndarray:
    """For each voxel corner, whether some but not all of the eight voxels that meet there are true."""
    count = np.pad(inside, 1).view(np.uint8)
    count = count[:-1] + count[1:]
    count = count[:, :-1] + count[:, 1:]
    return (count[:, :, :-1] + count[:, :, 1:]) % 8 > 0


def _voxels_hold(voxels: Voxels, grid: Volume, points: np.ndarray) -> np.ndarray:
    indices, mask = apply_affine(np.linalg.inv(grid.affine), points) - voxels.corner, voxels.mask.view(np.uint8)
    nudged = (indices + nudge for nudge in itertools.product((-1e-3, 1e-3), repeat=3))
    return np.any([ndimage.map_coordinates(mask, at.T, order=0, mode="grid-constant") for at in nudged], axis=0)


def read_dose_image(path: Path) -> Dose:
    """A NIfTI, NRRD or MHA file, with its values as they are."""
    image = read_volume(path)
    if len(image.array) != 1:
        raise VoxmixError(f"{path}: has {len(image.array)} channels. Give the total dose as one 3D image.")
    if not np.isfinite(image.array).all():
        raise VoxmixError(f"{path}: has voxels that are NaN or infinite. Replace them with a real dose.")
    if (low := image.array.min()) < -0.01 * image.array.max():
        raise VoxmixError(f"{path}: has values down to {low:g}, so it is a scan or a difference. Give a dose in Gy.")
    return Dose(Volume(image.array[0].astype(np.float32).clip(0), image.affine, notes=image.notes))
