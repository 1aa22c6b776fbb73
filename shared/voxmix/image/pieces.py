"""The connected pieces of an organ, which of them are mere specks, and the faces of a scan that they touch."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .volume import Box

#: A piece is sizeable from the volume of a 6 mm ball. A smaller one is too, if it has a twentieth of the voxels of the
#: organ's largest piece, and more than a few. All else is a speck.
SPECK_ML, SPECK_SHARE, SPECK_VOXELS = 0.1, 0.05, 4
_OPPOSITE = dict(zip("RLAPSI", "LRPAIS", strict=True))


def find_pieces(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's piece, counted from 1, and the voxels of each piece by that number. Corners connect."""
    pieces, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    return pieces, np.bincount(pieces[mask], minlength=1)


def sizeable(sizes: np.ndarray, voxel_ml: float) -> np.ndarray:
    """Which of an organ's pieces, given in voxels, are more than specks."""
    largest = sizes.max()
    return (sizes > 0) & (sizes >= min(SPECK_ML / voxel_ml, max(SPECK_SHARE * largest, SPECK_VOXELS), largest))


def surviving(classes: np.ndarray, resampled: np.ndarray, count: int, voxel_ml: float) -> np.ndarray:
    """A row for each piece of the first ``count`` organs: its class, its ml, and whether ``resampled`` has any of it.

    Specks of a few voxels have no row.
    """
    rows, sides = [np.zeros((0, 3))], list(zip(classes.shape, resampled.shape, strict=True))
    for index, box in enumerate(ndimage.find_objects(classes, count), start=1):
        if box:
            pieces, sizes = find_pieces(classes[box] == index)
            ends = zip(box, sides, strict=True)
            nearest = [(2 * np.arange(part.start, part.stop) + 1) * new // (2 * old) for part, (old, new) in ends]
            kept = np.bincount(pieces[resampled[np.ix_(*nearest)] == index], minlength=len(sizes)) > 0
            counted = sizeable(sizes, voxel_ml) | (sizes >= SPECK_VOXELS)
            rows.append(np.column_stack([np.full(len(sizes), index), sizes * voxel_ml, kept])[counted])
    return np.concatenate(rows)


def faces_reached(box: Box, shape: Sequence[int], axes: str) -> str:
    """The directions, such as ``"SL"``, in which ``box`` ends where an array with these ``axes`` does."""
    return "".join(
        _OPPOSITE[axis] * (part.start == 0) + axis * (part.stop == side)
        for part, side, axis in zip(box, shape, axes, strict=True)
    )
