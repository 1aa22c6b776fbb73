"""Distances between the surfaces of two masks. Space beyond the array's edge counts as background."""

from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree

Spacing = tuple[float, ...]

#: Headers hold float32, so two steps of "1 mm" can come to a hair more than a tolerance of 2 mm.
_ROUNDING = 1e-6


def surface_distances(first: np.ndarray, second: np.ndarray, spacing: Spacing) -> tuple[np.ndarray, np.ndarray]:
    """The distance in mm from each surface voxel of ``first`` to the nearest of ``second``, and the reverse.

    A surface voxel shares a face with the background. Neither mask may be empty.
    """
    return _nearest(_surface_voxels(first), _surface_voxels(second), spacing)


def wall_distances(
    first: np.ndarray, second: np.ndarray, slices: np.ndarray, spacing: Spacing
) -> tuple[np.ndarray, np.ndarray]:
    """As :func:`surface_distances`, within the true ``slices``. Other slices count as full, so a cut makes no face."""
    within, ends = slices[:, None, None], ((1, 1), (0, 0), (0, 0))
    one, other = (
        _surface_voxels(np.pad(mask | ~within, ends, constant_values=True))[1:-1] & within for mask in (first, second)
    )
    return _nearest(one, other, spacing)


def surface_dice(first: np.ndarray, second: np.ndarray, spacing: Spacing, tolerance_mm: float) -> float:
    """The share of both surfaces' area that lies within ``tolerance_mm`` of the other (Nikolov et al., 2018)."""
    codes = _corner_codes(first), _corner_codes(second)
    one, other = ((code != 0) & (code != 255) for code in codes)
    areas = _area_by_code(spacing)[np.concatenate([codes[0][one], codes[1][other]])]
    limit = (tolerance_mm + _ROUNDING) * (1 + _ROUNDING)
    near = np.isfinite(np.concatenate(_nearest(one, other, spacing, limit)))
    return float(areas[near].sum() / areas.sum())


def added_path(prediction: np.ndarray, reference: np.ndarray, spacing: Spacing, tolerance_mm: float) -> float:
    """The length in mm of the reference's outlines that is beyond ``tolerance_mm`` of the prediction's in the same
    slice, and so has to be drawn anew (Vaassen et al., 2020). The first axis runs across the slices.
    """
    codes = _corner_codes(reference, by_slice=True), _corner_codes(prediction, by_slice=True)
    drawn, predicted = ((code != 0) & (code != 15) for code in codes)
    down, across = spacing[1:]
    corner = np.hypot(down, across) / 2
    by_code = np.full(16, corner)  # marching squares: the outline cuts one corner, two, or runs straight
    by_code[[3, 12]], by_code[[5, 10]], by_code[[6, 9]] = across, down, 2 * corner
    limit = (tolerance_mm + _ROUNDING) * (1 + _ROUNDING)
    apart = (2 * limit + 1, down, across)  # so that no other slice is within reach
    far = np.isinf(_one_way(_Points(drawn, apart), _Points(predicted, apart), limit))
    return float(by_code[codes[0][drawn][far]].sum())


def _surface_voxels(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, 1)
    inner = padded[:-2, 1:-1, 1:-1] & padded[2:, 1:-1, 1:-1]
    inner &= padded[1:-1, :-2, 1:-1] & padded[1:-1, 2:, 1:-1]
    inner &= padded[1:-1, 1:-1, :-2] & padded[1:-1, 1:-1, 2:]
    return mask & ~inner


def _corner_codes(mask: np.ndarray, *, by_slice: bool = False) -> np.ndarray:
    """For each voxel corner, a bit for each of the eight voxels that meet there, or of a slice's four, as in MONAI."""
    code = np.pad(mask, 1).view(np.uint8)
    code = code if by_slice else code[:-1] * 16 + code[1:]
    code = code[:, :-1] * 4 + code[:, 1:]
    return code[:, :, :-1] * 2 + code[:, :, 1:]


@lru_cache(maxsize=64)
def _area_by_code(spacing: Spacing) -> np.ndarray:
    """The area in mm² of the marching-cubes patch at a corner, by its code."""
    from monai.metrics.utils import get_code_to_measure_table  # takes seconds, which a refusal should not wait for

    return np.asarray(get_code_to_measure_table(spacing)[0].tolist())


def _nearest(
    first: np.ndarray, second: np.ndarray, spacing: Spacing, limit: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Distances from each true element to the other array's nearest, both ways; infinite from ``limit`` up."""
    one, other = _Points(first, spacing), _Points(second, spacing)
    return _one_way(one, other, limit), _one_way(other, one, limit)


class _Points:
    """The true elements of an array, by flat index and in mm."""

    def __init__(self, mask: np.ndarray, spacing: Spacing) -> None:
        self.mask, self.indices = mask, np.flatnonzero(mask)
        self.mm = np.column_stack(np.unravel_index(self.indices, mask.shape)) * spacing


def _one_way(sources: _Points, targets: _Points, limit: float) -> np.ndarray:
    distances, apart = np.zeros(len(sources.mm)), ~targets.mask.ravel()[sources.indices]
    tree = KDTree(targets.mm, leafsize=32, balanced_tree=False, compact_nodes=False)
    distances[apart] = tree.query(sources.mm[apart], distance_upper_bound=limit)[0]
    return distances
