"""A dose in the patient, and the points at which a structure samples it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from ..errors import VoxmixError
from .io import read_image
from .volume import Volume, bounding_box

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

    def at(self, points: np.ndarray) -> np.ndarray:
        """The dose at points in RAS millimetres, trilinearly. Over half a voxel past the outer centres it is NaN."""
        to_index = np.linalg.inv(self.volume.affine)
        indices = to_index[:3, :3] @ points.T + to_index[:3, 3:]
        if (heights := self.heights) is not None:
            ends = 2 * heights[[0, -1]] - heights[[1, -2]]
            indices[2] = np.interp(indices[2], [ends[0], *heights, ends[1]], np.arange(-1, len(heights) + 1))
        values = ndimage.map_coordinates(self.volume.array, indices, float, order=1, mode="nearest")
        for along, side in zip(indices, self.volume.shape, strict=True):
            values[np.abs(along - (side - 1) / 2) > side / 2 + 1e-3] = np.nan
        return values

    def step_mm(self, volume_mm3: float) -> float:
        """The distance between samples of a structure of this size: half a dose voxel, or less if it is small."""
        fine = min((volume_mm3 / FEWEST_SAMPLES) ** (1 / 3), min(self.volume.spacing) / 2)
        return max(fine, (volume_mm3 / MOST_SAMPLES) ** (1 / 3), 0.02)


#: Batches of points in RAS millimetres, each with the volume in cc that one of its points stands for.
Samples = Iterator[tuple[np.ndarray, float]]
#: A structure, as a function that gives the points at which it samples a dose.
Shape = Callable[[Dose], Samples]


def scatter(first: int, count: int) -> np.ndarray:
    """``count`` points of an endless sequence that fills the unit cube evenly."""
    points = 0.5 + _STRIDES[:, None] * np.arange(first, first + count)
    return (points - np.floor(points)).T


def voxel_samples(mask: Volume, dose: Dose) -> Samples:
    """Points throughout a mask's voxels. On the dose's own grid they are the centres, so nothing is interpolated."""
    mask = mask.oriented("RAS")
    if (box := bounding_box(mask.array)) is None:
        return
    inside, corner = mask.array[box], [side.start for side in box]
    voxels, voxel_mm3 = np.flatnonzero(inside), 1000 * mask.voxel_ml
    aligned = dose.heights is None and mask.offset_in(dose.volume) is not None
    per_voxel = 1 if aligned else math.ceil(voxel_mm3 / dose.step_mm(len(voxels) * voxel_mm3) ** 3)
    for first in range(0, len(voxels) * per_voxel, BATCH):
        numbers = np.arange(first, min(first + BATCH, len(voxels) * per_voxel))
        indices = np.column_stack(np.unravel_index(voxels[numbers // per_voxel], inside.shape)) + corner
        offsets = 0 if aligned else scatter(first, len(numbers)) - 0.5
        yield apply_affine(mask.affine, indices + offsets), mask.voxel_ml / per_voxel


def read_dose_image(path: Path) -> Dose:
    """A NIfTI, NRRD or MHA file, whose values are taken for Gy."""
    image = read_image([path])
    if len(image.array) != 1:
        raise VoxmixError(f"{path}: has {len(image.array)} channels. Give the total dose as one 3D image.")
    if (low := image.array.min()) < -0.01 * image.array.max():
        raise VoxmixError(f"{path}: has values down to {low:g}, so it is a scan or a difference. Give a dose in Gy.")
    return Dose(Volume(image.array[0].clip(0), image.affine, notes=image.notes))
