"""The connected pieces of an organ, which of them are mere specks, and the faces of a scan that they touch."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .volume import Box

#: A speck is smaller than a ball of 6 mm, and than a twentieth of the organ's largest piece. All else is sizeable.
SPECK_ML, SPECK_SHARE = 0.1, 0.05
_OPPOSITE = dict(zip("RLAPSI", "LRPAIS", strict=True))


def find_pieces(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's piece, counted from 1, and the voxels of each piece by that number. Corners connect."""
    pieces = ndimage.label(mask, np.ones((3, 3, 3)))[0]
    return pieces, np.bincount(pieces[mask], minlength=1)


def sizeable(sizes: np.ndarray, voxel_ml: float) -> np.ndarray:
    """Which of an organ's pieces, given in voxels, are more than specks."""
    return (sizes > 0) & ((sizes * voxel_ml >= SPECK_ML) | (sizes >= SPECK_SHARE * sizes.max()))


def union(boxes: Sequence[Box]) -> Box:
    """The box round all of ``boxes``."""
    return tuple(
        slice(min(part.start for part in parts), max(part.stop for part in parts)) for parts in zip(*boxes, strict=True)
    )


def faces_reached(box: Box, shape: Sequence[int], axes: str) -> str:
    """The directions, such as ``"SL"``, in which ``box`` ends where an array with these ``axes`` does."""
    return "".join(
        _OPPOSITE[axis] * (part.start == 0) + axis * (part.stop == side)
        for part, side, axis in zip(box, shape, axes, strict=True)
    )
