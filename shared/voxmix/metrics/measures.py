"""What can be measured on one organ's two masks. A function's docstring is its definition in the reports."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..image.volume import Volume, reorient
from . import surface


@dataclass(frozen=True)
class Pair:
    """One organ as predicted and as drawn: two boolean masks of one shape, cut from the scan whose grid is ``grid``."""

    predicted: np.ndarray
    drawn: np.ndarray
    grid: Volume
    tolerance_mm: float
    diagonal_mm: float = math.nan

    @cached_property
    def counts(self) -> tuple[int, int]:
        return int(np.count_nonzero(self.predicted)), int(np.count_nonzero(self.drawn))

    @cached_property
    def distances(self) -> tuple[np.ndarray, ...]:
        """In mm, from each surface voxel of one mask to the other's surface, for both directions."""
        return tuple(surface.surface_distances(self.predicted, self.drawn, self.grid.spacing))

    @cached_property
    def axial(self) -> tuple[np.ndarray, np.ndarray, surface.Spacing]:
        """Both masks and the spacing, with the slices nearest to axial first, from caudal to cranial."""
        axes = self.grid.axes
        across = next(axis for axis, direction in enumerate(axes) if direction in "SI")
        turned = "S" + axes[:across] + axes[across + 1 :]
        predicted, drawn = (np.ascontiguousarray(reorient(mask, axes, turned)) for mask in (self.predicted, self.drawn))
        spacing = self.grid.spacing
        return predicted, drawn, (spacing[across], *spacing[:across], *spacing[across + 1 :])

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
    return surface.surface_dice(pair.predicted, pair.drawn, pair.grid.spacing, pair.tolerance_mm)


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
    return surface.added_path(*pair.axial, pair.tolerance_mm)


def shared_dice(pair: Pair) -> float:
    """Dice on the axial slices that both contours have. It is 0 if they share none."""
    if not (shared := np.logical_and(*pair.slices)).any():
        return 0.0
    return dice(Pair(pair.axial[0][shared], pair.axial[1][shared], pair.grid, pair.tolerance_mm))


def shared_hd95(pair: Pair) -> float:
    """HD95 between the side walls on those slices. It is the scan's diagonal if they share none."""
    if not (shared := np.logical_and(*pair.slices)).any():
        return pair.diagonal_mm
    predicted, drawn, spacing = pair.axial
    return max(float(np.percentile(way, 95)) for way in surface.wall_distances(predicted, drawn, shared, spacing))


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


def _centroid(mask: np.ndarray) -> np.ndarray:
    face = mask.view(np.uint8).sum(axis=0, dtype=np.uint32)
    profiles = ([np.count_nonzero(plane) for plane in mask], face.sum(axis=1), face.sum(axis=0))
    return np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])
