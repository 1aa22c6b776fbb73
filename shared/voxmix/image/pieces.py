"""The connected pieces of an organ: which are mere specks, how they lie, and which voxel sizes keep them."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .volume import Box

#: A piece is sizeable from the volume of a 6 mm ball. A smaller one is too, if it has a twentieth of the voxels of the
#: organ's largest piece, and more than a few. All else is a speck.
SPECK_ML, SPECK_SHARE, SPECK_VOXELS = 0.1, 0.05, 4
#: No plan has voxels as large as this.
_LARGEST_VOXEL_MM = 12
DIRECTIONS = {"S": "superior", "I": "inferior", "A": "anterior", "P": "posterior", "R": "right", "L": "left"}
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


def keeping_spacings(
    pieces: np.ndarray, sizes: np.ndarray, spacing: Sequence[float]
) -> tuple[list[float], list[float]]:
    """The largest voxel that is sure to keep all sizeable pieces, and that for the specks; empty if there are none.

    A speck counts if it has a few voxels and is no crumb at the edge of a sizeable piece.
    """
    is_sizeable = sizeable(sizes, float(np.prod(spacing)) / 1000)
    large, small = [], []
    for number, box in enumerate(ndimage.find_objects(pieces), start=1):
        around = tuple(slice(max(part.start - 2, 0), part.stop + 2) for part in box)
        if is_sizeable[number]:
            large.append(_keeping_spacing(pieces[box] == number, spacing))
        elif sizes[number] >= SPECK_VOXELS and not is_sizeable[pieces[around]].any():
            small.append(_keeping_spacing(pieces[box] == number, spacing))
    return np.min(large, axis=0).tolist(), np.min(small, axis=0).tolist() if small else []


def _keeping_spacing(piece: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """The largest voxel that is sure to have its centre well inside ``piece``, wherever the grid lies.

    A box is grown inside the piece, its shortest side first. Linear interpolation rounds the box's corners off by
    0.3 voxels on each side.
    """
    counts, growing = np.ones(3), [0, 1, 2]
    while growing:
        axis = min(growing, key=lambda axis: counts[axis] * spacing[axis])
        lower, upper = _shifted(piece, axis)
        if (counts[axis] - 1) * spacing[axis] < _LARGEST_VOXEL_MM and (fitting := lower & upper).any():
            piece = fitting
            counts[axis] += 1
        else:
            growing.remove(axis)
    return np.maximum(counts - 0.6, 1) * spacing


def _shifted(array: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Two views, in which neighbours along ``axis`` lie at the same index."""
    before = (slice(None),) * axis
    return array[*before, :-1], array[*before, 1:]


def touching(values: np.ndarray, value: int, box: Box) -> list[int]:
    """The other labels that share a voxel's face with ``value``, which lies in ``box``."""
    around = values[tuple(slice(max(part.start - 1, 0), part.stop + 1) for part in box)]
    others: set[int] = set()
    for lower, upper in (_shifted(around, axis) for axis in range(3)):
        edge = (lower == value) != (upper == value)
        others.update(np.unique([lower[edge], upper[edge]]).tolist())
    return sorted(others - {0, value})


def widest_gap(mask: np.ndarray, spacing: Sequence[float]) -> float:
    """The longest stretch in mm, along any axis, that is empty between two parts of ``mask``."""
    filled = [np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    return max(float(np.diff(planes).max(initial=1) - 1) * mm for planes, mm in zip(filled, spacing, strict=True))


def faces_reached(box: Box, shape: Sequence[int], axes: str) -> str:
    """The directions, such as ``"SL"``, in which ``box`` ends where an array with these ``axes`` does."""
    return "".join(
        _OPPOSITE[axis] * (part.start == 0) + axis * (part.stop == side)
        for part, side, axis in zip(box, shape, axes, strict=True)
    )
