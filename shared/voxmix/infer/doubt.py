"""What is kept of a scan's probabilities to judge its mask by: three bytes a voxel, however many organs it has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from ..data.plan import Plan
from ..data.prepare import Trace
from ..data.volume import Box, bounding_box
from ..nets.regions import class_probabilities
from .leading import Leading, Scores

#: Doubt counts for an organ up to this far beyond the box round its mask.
MARGIN_MM = 10.0
#: A share of a half is stored as 255.
STEPS = 510
_SLAB = 2**20


@dataclass(frozen=True, eq=False)
class Doubt:
    """Each voxel's two likeliest classes, in the part of the network's grid round the organs.

    Attributes:
        share: the second class's share of the two probabilities, in ``STEPS``.
        places: for each of the trace's axes, the index on the scan at which each plane lies, as a fraction.
        plan: the one whose class numbers these are.
    """

    first: np.ndarray
    second: np.ndarray
    share: np.ndarray
    places: list[np.ndarray]
    plan: Plan

    @classmethod
    def of(cls, scores: Scores, plan: Plan, trace: Trace, regions: Sequence[Sequence[int]] = ()) -> "Doubt":
        """``scores`` are probabilities or, given ``regions``, those of :func:`class_scores`."""
        shape = scores.shape[1:]
        places = [
            part.start + (np.arange(side) + 0.5) * (part.stop - part.start) / side - 0.5
            for part, side in zip(trace.box, shape, strict=True)
        ]
        organs = scores.classes[0] > 0 if isinstance(scores, Leading) else scores[1:].max(axis=0) > scores[0]
        inner = bounding_box(organs) or (slice(0, 1),) * 3
        box = tuple(
            _between(at, at[part.start] - MARGIN_MM / step - 1, at[part.stop - 1] + MARGIN_MM / step + 1)
            for at, part, step in zip(places, inner, trace.spacing, strict=True)
        )
        size = [part.stop - part.start for part in box]
        first, second = np.empty((2, *size), np.min_scalar_type(scores.shape[0] - 1))
        share = np.empty(size, np.uint8)
        planes = max(_SLAB // (size[1] * size[2] * min(scores.shape[0], 16)), 1)
        for slab in (slice(start, start + planes) for start in range(0, size[0], planes)):
            if isinstance(scores, Leading):
                classes, chances = (one[:2, *box][:, slab] for one in (scores.classes, scores.chances))
            else:
                classes, chances = _two_likeliest(class_probabilities(scores[:, *box][:, slab], regions))
            first[slab], second[slab] = classes
            share[slab] = chances[1] / (chances[0] + chances[1] + 1e-12) * STEPS + 0.5
        return cls(first, second, share, [at[part] for at, part in zip(places, box, strict=True)], plan)

    def near(self, box: Box, trace: Trace) -> Box:
        """The part of these arrays within ``MARGIN_MM`` of a box on the scan."""
        return tuple(
            _between(at, part.start - 0.5 - MARGIN_MM / step, part.stop - 0.5 + MARGIN_MM / step)
            for at, part, step in zip(self.places, box, trace.spacing, strict=True)
        )

    def on_scan(self, box: Box) -> np.ndarray:
        """The second class's share, from 0 to a half, at each voxel of a box on the scan."""
        nearest, covered = [], []
        for at, part in zip(self.places, box, strict=True):
            gaps = np.abs(np.arange(part.start, part.stop)[:, None] - at)
            nearest.append(gaps.argmin(axis=1))
            covered.append(gaps.min(axis=1) <= (at[1] - at[0] if len(at) > 1 else np.inf))
        d, h, w = covered
        return self.share[np.ix_(*nearest)] / np.float32(STEPS) * (d[:, None, None] & h[:, None] & w)


def _between(places: np.ndarray, low: float, high: float) -> slice:
    return slice(int(np.searchsorted(places, low)), int(np.searchsorted(places, high, "right")))


def _two_likeliest(chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their classes and probabilities.

    Positive floats sort as their bits do. With the class in the lowest bits, a running maximum finds both at once,
    many times faster than a partition across the channels.
    """
    if chances.min() < 0 or chances.max() > 1.01:  # a user's own inferer may give logits
        chances = softmax(chances, axis=0)
    low_bits = (1 << len(chances).bit_length()) - 1
    best = np.zeros((2, *chances.shape[1:]), np.int32)
    for number, channel in enumerate(chances.astype(np.float32, copy=False).view(np.int32)):
        key = channel & ~low_bits | number
        np.maximum(best[1], np.minimum(best[0], key), out=best[1])
        np.maximum(best[0], key, out=best[0])
    return best & low_bits, (best & ~low_bits).view(np.float32)
