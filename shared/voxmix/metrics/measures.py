"""What can be measured on one organ's two masks. A function's docstring is its definition in the reports."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..data.volume import Volume
from . import surface


@dataclass(frozen=True)
class Pair:
    """One organ as predicted and as drawn: two boolean masks of one shape, cut from the scan whose grid is ``grid``."""

    predicted: np.ndarray
    drawn: np.ndarray
    grid: Volume
    tolerance_mm: float

    @cached_property
    def counts(self) -> tuple[int, int]:
        return int(np.count_nonzero(self.predicted)), int(np.count_nonzero(self.drawn))

    @cached_property
    def distances(self) -> tuple[np.ndarray, ...]:
        """In mm, from each surface voxel of one mask to the other's surface, for both directions."""
        return tuple(surface.surface_distances(self.predicted, self.drawn, self.grid.spacing))


def dice(pair: Pair) -> float:
    """Twice the shared volume over the sum of both volumes, from 0 to 1."""
    return float(2 * np.count_nonzero(pair.predicted & pair.drawn) / sum(pair.counts))


def hd95(pair: Pair) -> float:
    """From each surface voxel, the distance to the other mask's surface, in mm on the scan's own grid.
    HD95 is the larger of the two one-way 95th percentiles, as in MONAI."""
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
    """Prediction minus reference, as a share of the reference. An invented organ has none."""
    ours, theirs = pair.counts
    return 100 * (ours - theirs) / theirs if theirs else None


def added_path(pair: Pair) -> float:
    """The length of the reference's outlines, over the axial slices, that lies beyond the tolerance of the prediction's
    outline in the same slice: what would have to be drawn anew. For a missed organ it is the whole length."""
    across = next(axis for axis, direction in enumerate(pair.grid.axes) if direction in "SI")
    order = [across, *(axis for axis in range(3) if axis != across)]
    predicted, drawn = (np.ascontiguousarray(mask.transpose(order)) for mask in (pair.predicted, pair.drawn))
    return surface.added_path(predicted, drawn, tuple(pair.grid.spacing[axis] for axis in order), pair.tolerance_mm)


def centroid_shift(pair: Pair) -> float:
    """The distance between the two centres of mass."""
    return float(np.linalg.norm(pair.grid.affine[:3, :3] @ (_centroid(pair.predicted) - _centroid(pair.drawn))))


def _centroid(mask: np.ndarray) -> np.ndarray:
    face = mask.view(np.uint8).sum(axis=0, dtype=np.uint32)
    profiles = ([np.count_nonzero(plane) for plane in mask], face.sum(axis=1), face.sum(axis=0))
    return np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])
