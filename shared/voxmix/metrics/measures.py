"""What can be measured on one organ's two masks. A measure's docstring is its definition in the reports.

Space beyond the edge of a mask's array counts as background.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.spatial import KDTree

from ..image.pieces import find_pieces
from ..image.volume import SHEAR_LIMIT_DEGREES, Volume, axis_indices, reorient

Spacing = tuple[float, ...]

#: Headers hold float32, so two steps of "1 mm" can come to a hair more than a tolerance of 2 mm.
_ROUNDING = 1e-6
#: The least intersection over union at which a predicted piece has found a lesion.
MATCHING_IOU = 0.1


@dataclass(frozen=True)
class Matching:
    """The connected pieces of a prediction, paired one to one with those of the reference.

    Attributes:
        drawn, predicted: the number of pieces on each side.
        dice: the Dice of each pair.
        stray_voxels: the size of each predicted piece that shares no voxel with the reference.
    """

    drawn: int
    predicted: int
    dice: list[float]
    stray_voxels: np.ndarray


def match_pieces(predicted: np.ndarray, drawn: np.ndarray) -> Matching:
    """Pair the pieces of two boolean masks, from the highest intersection over union down to ``MATCHING_IOU``."""
    (predicted_pieces, predicted_sizes), (drawn_pieces, drawn_sizes) = find_pieces(predicted), find_pieces(drawn)
    both = predicted & drawn
    codes = predicted_pieces[both].astype(np.int64) * len(drawn_sizes) + drawn_pieces[both]
    codes, shared = np.unique(codes, return_counts=True)
    pieces, lesions = np.divmod(codes, len(drawn_sizes))
    totals = predicted_sizes[pieces] + drawn_sizes[lesions]
    iou = shared / (totals - shared)
    # Ties go by size, so that the order of the array's axes does not decide them.
    order = np.lexsort((-predicted_sizes[pieces], -totals, -iou))
    used, dice_by_lesion = set(), {}
    for index in order[iou[order] >= MATCHING_IOU]:
        if pieces[index] not in used and lesions[index] not in dice_by_lesion:
            used.add(pieces[index])
            dice_by_lesion[lesions[index]] = float(2 * shared[index] / totals[index])
    stray = np.delete(predicted_sizes, [0, *pieces])
    return Matching(len(drawn_sizes) - 1, len(predicted_sizes) - 1, list(dice_by_lesion.values()), stray)


@dataclass(frozen=True)
class Pair:
    """One organ as predicted and as drawn: two boolean masks of one shape, cut from the scan whose grid is ``grid``."""

    predicted: np.ndarray
    drawn: np.ndarray
    grid: Volume
    tolerance_mm: float
    diagonal_mm: float = math.nan

    @property
    def limit_mm(self) -> float:
        """The least distance that is beyond the tolerance."""
        return (self.tolerance_mm + _ROUNDING) * (1 + _ROUNDING)

    @cached_property
    def counts(self) -> tuple[int, int]:
        return int(np.count_nonzero(self.predicted)), int(np.count_nonzero(self.drawn))

    @cached_property
    def distances(self) -> tuple[np.ndarray, ...]:
        """In mm, from each surface voxel of one mask to the other's surface, both ways. Neither may be empty."""
        return _nearest(_surface_voxels(self.predicted), _surface_voxels(self.drawn), _steps(self.grid))

    @cached_property
    def matching(self) -> Matching:
        return match_pieces(self.predicted, self.drawn)

    @property
    def axial_axes(self) -> str:
        """The grid's axes with the one nearest to axial first, from caudal to cranial."""
        return "S" + self.grid.axes.replace("S", "").replace("I", "")

    @cached_property
    def axial(self) -> tuple[np.ndarray, np.ndarray, Spacing]:
        """Both masks and the spacing, along the :attr:`axial_axes`."""
        axes, turned = self.grid.axes, self.axial_axes
        predicted, drawn = (np.ascontiguousarray(reorient(mask, axes, turned)) for mask in (self.predicted, self.drawn))
        return predicted, drawn, tuple(self.grid.spacing[axis] for axis in axis_indices(turned, axes))

    @cached_property
    def slices(self) -> tuple[np.ndarray, np.ndarray]:
        """For each mask, which of the axial slices have it."""
        predicted, drawn = (np.asarray(mask.any(axis=(1, 2))) for mask in self.axial[:2])
        return predicted, drawn


def dice(pair: Pair) -> float:
    """Twice the shared volume over the sum of both volumes, from 0 to 1."""
    return float(2 * np.count_nonzero(pair.predicted & pair.drawn) / sum(pair.counts))


def hd95(pair: Pair) -> float:
    """The 95th percentile of the distances from one surface to the other, in mm on the scan's own grid.
    It is taken in both directions and the larger one counts, as in MONAI."""
    return max(float(np.percentile(one_way, 95)) for one_way in pair.distances)


def surface_dice(pair: Pair) -> float:
    """The share of both surfaces, by area, that lies within the tolerance of the other."""
    codes = _corner_codes(pair.predicted), _corner_codes(pair.drawn)  # as Nikolov et al. (2018) do
    predicted, drawn = ((code != 0) & (code != 255) for code in codes)
    areas = _area_by_code(pair.grid.spacing)[np.concatenate([codes[0][predicted], codes[1][drawn]])]
    near = np.isfinite(np.concatenate(_nearest(predicted, drawn, _steps(pair.grid), pair.limit_mm)))
    return float(areas[near].sum() / areas.sum())


def pooled_hd95(pair: Pair) -> float:
    """The 95th percentile of both directions' distances taken together, as in MedPy.
    It can be far lower than HD95, so compare a published figure only with the same form."""
    return float(np.percentile(np.concatenate(pair.distances), 95))


def mean_distance(pair: Pair) -> float:
    """The mean of both directions' surface distances taken together."""
    return float(np.concatenate(pair.distances).mean())


def reference_volume(pair: Pair) -> float:
    return pair.counts[1] * pair.grid.voxel_ml


def predicted_volume(pair: Pair) -> float:
    return pair.counts[0] * pair.grid.voxel_ml


def volume_error(pair: Pair) -> float:
    return (pair.counts[0] - pair.counts[1]) * pair.grid.voxel_ml


def relative_volume_error(pair: Pair) -> float | None:
    """The predicted volume minus the reference's, as a percentage of the reference's."""
    ours, theirs = pair.counts
    return 100 * (ours - theirs) / theirs if theirs else None


def added_path(pair: Pair) -> float:
    """APL: the length of contour that would have to be redrawn. In each axial slice, it is the part of the reference's
    outline that lies beyond the tolerance of the predicted outline. For a missed organ it is the whole length."""
    prediction, reference, (_, down, across) = pair.axial  # the measure is that of Vaassen et al. (2020)
    codes = _corner_codes(reference, by_slice=True), _corner_codes(prediction, by_slice=True)
    drawn, predicted = ((code != 0) & (code != 15) for code in codes)
    corner = np.hypot(down, across) / 2
    by_code = np.full(16, corner)  # marching squares: the outline cuts one corner, two, or runs straight
    by_code[[3, 12]], by_code[[5, 10]], by_code[[6, 9]] = across, down, 2 * corner
    apart = np.diag([2 * pair.limit_mm + 1, down, across])  # so that no other slice is within reach
    far = np.isinf(_one_way(_Points(drawn, apart), _Points(predicted, apart), pair.limit_mm))
    return float(by_code[codes[0][drawn][far]].sum())


def shared_dice(pair: Pair) -> float:
    """Dice on the axial slices that both contours have. It is 0 if they share none."""
    shared = np.logical_and(*pair.slices)
    if not shared.any():
        return 0.0
    return dice(Pair(pair.axial[0][shared], pair.axial[1][shared], pair.grid, pair.tolerance_mm))


def shared_hd95(pair: Pair) -> float:
    """HD95 between the side walls on those slices. It is the scan's diagonal if they share none."""
    shared = np.logical_and(*pair.slices)
    if not shared.any():
        return pair.diagonal_mm
    predicted, drawn, _ = pair.axial
    steps = _steps(pair.grid.window((0, 0, 0), (1, 1, 1)).oriented(pair.axial_axes))
    distances = _nearest(_walls(predicted, shared), _walls(drawn, shared), steps)
    return max(float(np.percentile(one_way, 95)) for one_way in distances)


def cranial_error(pair: Pair) -> float | None:
    """How much further the prediction reaches towards the head than the reference. It is negative if it stops short."""
    return _overreach(pair, -1)


def caudal_error(pair: Pair) -> float | None:
    """How much further the prediction reaches towards the feet than the reference. It is negative if it stops short."""
    return _overreach(pair, 1)


def _overreach(pair: Pair, direction: int) -> float | None:
    ours, theirs = (int(slices[::direction].argmax()) for slices in pair.slices)
    return (theirs - ours) * pair.axial[2][0] if all(pair.counts) else None


def centroid_shift(pair: Pair) -> float:
    """The distance between the two centres of mass."""
    return float(np.linalg.norm(pair.grid.affine[:3, :3] @ (_centroid(pair.predicted) - _centroid(pair.drawn))))


def largest_distance(pair: Pair) -> float:
    """The Hausdorff distance: the largest distance from either surface to the other. It shows a small island that
    HD95 passes over."""
    return max(float(one_way.max()) for one_way in pair.distances)


def stray_pieces(pair: Pair) -> int:
    """The prediction's connected pieces that share no voxel with the reference. Voxels connect at corners too."""
    return len(pair.matching.stray_voxels)


def lesions(pair: Pair) -> int:
    """The reference's connected pieces, however small. Each is matched with at most one predicted piece, and the
    other way round. The best overlap goes first, and a match needs an intersection over union of 0.1."""
    return pair.matching.drawn


def missed_lesions(pair: Pair) -> int:
    """The lesions without a match."""
    return pair.matching.drawn - len(pair.matching.dice)


def false_lesions(pair: Pair) -> int:
    """The predicted pieces without a match."""
    return pair.matching.predicted - len(pair.matching.dice)


def lesion_f1(pair: Pair) -> float:
    """Twice the matches over the number of pieces on both sides, from 0 to 1."""
    return 2 * len(pair.matching.dice) / (pair.matching.drawn + pair.matching.predicted)


def lesion_dice(pair: Pair) -> float:
    """The mean Dice over lesions, whatever their size. A missed or false one counts as 0."""
    return sum(pair.matching.dice) / (pair.matching.drawn + false_lesions(pair))


def false_positive_volume(pair: Pair) -> float:
    """The volume of the stray pieces."""
    return int(pair.matching.stray_voxels.sum()) * pair.grid.voxel_ml


def _centroid(mask: np.ndarray) -> np.ndarray:
    face = mask.view(np.uint8).sum(axis=0, dtype=np.uint32)
    profiles = ([np.count_nonzero(plane) for plane in mask], face.sum(axis=1), face.sum(axis=0))
    return np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])


def _surface_voxels(mask: np.ndarray) -> np.ndarray:
    """The voxels that share a face with the background."""
    padded = np.pad(mask, 1)
    inner = padded[:-2, 1:-1, 1:-1] & padded[2:, 1:-1, 1:-1]
    inner &= padded[1:-1, :-2, 1:-1] & padded[1:-1, 2:, 1:-1]
    inner &= padded[1:-1, 1:-1, :-2] & padded[1:-1, 1:-1, 2:]
    return mask & ~inner


def _walls(mask: np.ndarray, slices: np.ndarray) -> np.ndarray:
    """The surface voxels within the true ``slices``. Other slices count as full, so that a cut makes no face."""
    within = slices[:, None, None]
    filled = np.pad(mask | ~within, ((1, 1), (0, 0), (0, 0)), constant_values=True)
    return _surface_voxels(filled)[1:-1] & within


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


def _steps(grid: Volume) -> np.ndarray:
    """Each axis's step in mm, as a row. Only those of a sheared grid, as from a tilted gantry, need their direction."""
    return grid.affine[:3, :3].T if grid.shear_degrees > SHEAR_LIMIT_DEGREES else np.diag(grid.spacing)


def _nearest(
    first: np.ndarray, second: np.ndarray, steps: np.ndarray, limit: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Distances from each true element to the other array's nearest, both ways; infinite from ``limit`` up."""
    points = _Points(first, steps), _Points(second, steps)
    return _one_way(points[0], points[1], limit), _one_way(points[1], points[0], limit)


class _Points:
    """The true elements of an array, by flat index and in mm."""

    def __init__(self, mask: np.ndarray, steps: np.ndarray) -> None:
        self.mask, self.indices = mask, np.flatnonzero(mask)
        self.mm = np.column_stack(np.unravel_index(self.indices, mask.shape)) @ steps


def _one_way(sources: _Points, targets: _Points, limit: float) -> np.ndarray:
    distances, apart = np.zeros(len(sources.mm)), ~targets.mask.ravel()[sources.indices]
    tree = KDTree(targets.mm, leafsize=32, balanced_tree=False, compact_nodes=False)
    distances[apart] = tree.query(sources.mm[apart], distance_upper_bound=limit)[0]
    return distances
