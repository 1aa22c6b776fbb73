"""Changing the voxel size of an array while its outer faces stay where they are.

Spline interpolation is separable, so each axis is one matrix product. That gives the values of
``scipy.ndimage.zoom(grid_mode=True)`` in a small part of its time, and lets a caller work on any box alone.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

#: Beyond this ratio of largest to smallest voxel side, the coarsest axis takes the nearest slice.
ANISOTROPY_LIMIT = 3


def axis_matrices(
    source: Sequence[int], target: Sequence[int], spacing: Sequence[float], order: int, *, smooth: bool = False
) -> list[np.ndarray]:
    """For each axis, the (target, source) weights of a spline of ``order``. ``spacing`` is that of the scan itself.

    With ``smooth``, an axis that shrinks by more than half is blurred first, which averages noise instead of
    sampling it.
    """
    matrices = []
    for old, new, side in zip(source, target, spacing, strict=True):
        weights = np.eye(old, dtype=np.float32)
        if old != new:
            across_slices = side == max(spacing) and side > ANISOTROPY_LIMIT * min(spacing) * 1.001
            if smooth and old > 2 * new:
                weights = ndimage.gaussian_filter1d(weights, (old / new - 1) / 2, axis=0, mode="nearest")
            weights = spline_matrix(weights, (np.arange(new) + 0.5) * old / new - 0.5, 0 if across_slices else order)
        matrices.append(weights)
    return matrices


def spline_matrix(weights: np.ndarray, places: np.ndarray, order: int) -> np.ndarray:
    """The rows of ``weights``, interpolated at ``places``."""
    columns = [ndimage.map_coordinates(column, [places], order=order, mode="nearest") for column in weights.T]
    weights = np.stack(columns, axis=1)
    weights[np.abs(weights) < 1e-9] = 0  # the spline's far tail would be slow subnormal numbers
    return weights


def apply_matrices(array: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Resample a 3D array, the axes that shrink most first."""
    array = np.ascontiguousarray(array, dtype=np.float32)
    for axis in sorted(range(3), key=lambda axis: matrices[axis].shape[0] / matrices[axis].shape[1]):
        matrix = matrices[axis]
        if matrix.shape[0] != matrix.shape[1] or not np.array_equal(matrix, np.eye(len(matrix))):
            if axis == 0:
                array = (matrix @ array.reshape(len(array), -1)).reshape(-1, *array.shape[1:])
            else:
                array = matrix @ array if axis == 1 else array @ matrix.T
    return array


def resample_classes(classes: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Interpolate each class's mask inside its own box. A voxel goes to the strongest class, background included."""
    shape = [len(matrix) for matrix in matrices]
    if shape == list(classes.shape):
        return classes
    result = np.zeros(shape, np.uint8)
    strongest, total = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    for index, box in enumerate(ndimage.find_objects(classes), start=1):
        reached = [
            np.flatnonzero(matrix[:, part].any(axis=1)) for matrix, part in zip(matrices, box or (), strict=False)
        ]
        if box and all(rows.size for rows in reached):
            region = tuple(slice(rows[0], rows[-1] + 1) for rows in reached)
            cut = [matrix[rows, part] for matrix, rows, part in zip(matrices, region, box, strict=True)]
            share = apply_matrices(classes[box] == index, cut)
            result[region][share > strongest[region]] = index
            strongest[region] = np.maximum(strongest[region], share)
            total[region] += share
    result[strongest < 1 - total] = 0
    return result
