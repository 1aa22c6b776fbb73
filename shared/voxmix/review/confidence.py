"""Each organ's confidence, which estimates its Dice from the uncertainty of its voxels, and the slices to look at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import softmax

from ..dataset.description import own_values
from ..image.top_k import Scores, TopK
from ..image.volume import Box, Volume, bounding_box, organ_boxes, reorient, union
from ..nets.outputs import class_probabilities
from ..transforms.plan import Plan
from ..transforms.prepare import Trace
from ..viewer.data import thickest_axis

#: Uncertainty counts for an organ up to this far beyond the box round its mask.
MARGIN_MM = 10.0
#: A share of a half is stored as 255.
STEPS = 510
#: The power of a voxel's probability that is its sureness.
_SHARPNESS = 20
_SLAB = 2**20


@dataclass(frozen=True, eq=False)
class Uncertainty:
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
    def of(cls, scores: Scores, plan: Plan, trace: Trace, regions: Sequence[Sequence[int]] = ()) -> "Uncertainty":
        """``scores`` are probabilities or, given ``regions``, those of :func:`class_scores`."""
        shape = scores.shape[1:]
        places = [
            part.start + (np.arange(side) + 0.5) * (part.stop - part.start) / side - 0.5
            for part, side in zip(trace.box, shape, strict=True)
        ]
        organs = scores.classes[0] > 0 if isinstance(scores, TopK) else scores[1:].max(axis=0) > scores[0]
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
            if isinstance(scores, TopK):
                classes, chances = (array[:2, *box][:, slab] for array in (scores.classes, scores.probabilities))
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

    def sureness(self, box: Box) -> np.ndarray:
        """For each voxel of a box on the scan, 1 if the network has no doubt, and near 0 once it has some."""
        return (1 - self.on_scan(box)) ** _SHARPNESS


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


#: How many slices of an organ are named, and how far apart they are at least.
SLICES, APART_MM = 3, 4.0
_OPPOSITE = dict(zip("RASLPI", "LPIRAS", strict=True))


@dataclass(frozen=True)
class OrganReview:
    """One organ of one mask, or one region of a model of regions.

    Attributes:
        confidence: the estimated Dice; 0 if the organ was not found. It is ``None`` if a transform of the user's has
            left no probabilities on the mask's grid.
        calibrated: whether the estimate was fitted to this bundle's held-out cases.
        basis: ``ensemble``, ``mirroring`` or, after a single pass, ``probabilities``.
        expected_dice: the Dice that the probabilities imply.
        agreement: the pairwise Dice of the ensemble's members or of the mirrored passes.
        slices: where the most error is expected, the worst first, by their :func:`slice_numbers`.
        positions: where those slices cross the organ, such as ``"S 12.5"`` for 12.5 mm superior.
    """

    label: int
    organ: str
    confidence: float | None
    volume_ml: float
    calibrated: bool = False
    basis: str = "probabilities"
    expected_dice: float | None = None
    agreement: float | None = None
    slices: list[int] = field(default_factory=list)
    positions: list[str] = field(default_factory=list)

    @property
    def uncalibrated(self) -> float | None:
        """The confidence before any calibration: the mean of ``expected_dice`` and, if there is one, ``agreement``."""
        if self.expected_dice is None:
            return self.confidence
        return self.expected_dice if self.agreement is None else (self.expected_dice + self.agreement) / 2


def structures(plan: Plan) -> dict[int, tuple[str, list[int]]]:
    """The name and the label values of each organ, or of each region, by its label in tables."""
    if plan.regions:
        return dict(
            zip(
                own_values(plan.regions), ((name, list(members)) for name, members in plan.regions.items()), strict=True
            )
        )
    return {value: (name, [value]) for value, name in plan.labels.items()}


def slice_axis(mask: Volume, item: Mapping[str, Any]) -> int:
    """That of a DICOM series; otherwise the axis of the thickest slices, or the axial one if none is thicker."""
    return 2 if "series" in item else thickest_axis(mask)


def slice_numbers(mask: Volume, item: Mapping[str, Any]) -> dict[int, int]:
    """The number that a viewer shows for each slice, by its index: DICOM's image number, or else a count from 1."""
    if "series" in item and mask.shape == item["series"].grid.shape:
        return item["series"].image_numbers
    return {plane: plane + 1 for plane in range(mask.shape[slice_axis(mask, item)])}


def measure_organs(mask: Volume, item: Mapping[str, Any]) -> list[OrganReview]:
    """The organs of the finished 3D ``mask`` of an item that has been through :class:`ToScanGridd`, uncalibrated."""
    plan, trace, agreement = item["plan"], item["trace"], item.get("agreement")
    uncertainty = item.get("uncertainty") if mask.same_grid(item["scan"]) else None
    values = reorient(mask.array, mask.axes, trace.axes)
    boxes, voxel_ml, found = organ_boxes(values), mask.voxel_ml, []
    slices = _Slices(mask, trace.axes, slice_axis(mask, item), slice_numbers(mask, item))
    for label, (name, members) in structures(plan).items():
        organ = OrganReview(label, name, 0.0, 0.0, basis=agreement.basis if agreement else "probabilities")
        if present := [boxes[value] for value in members if value in boxes]:
            box = union(present)
            voxels = sum(int(np.count_nonzero(values[box] == value)) for value in members)
            organ = replace(organ, confidence=None, volume_ml=voxels * voxel_ml)
            if uncertainty:
                near, classes = uncertainty.near(box, trace), uncertainty.plan.classes(members)
                dice, errors = _expected(uncertainty, near, classes, slices.axis)
                numbers, positions = slices.worst(errors, uncertainty.places[slices.axis][near[slices.axis]], box)
                agreed = agreement.dice(classes) if agreement else None
                organ = replace(organ, expected_dice=dice, agreement=agreed, slices=numbers, positions=positions)
        found.append(replace(organ, confidence=organ.uncalibrated))
    return found


def _expected(uncertainty: Uncertainty, near: Box, classes: list[int], axis: int) -> tuple[float, np.ndarray]:
    """The Dice of an organ if each voxel were wrong as often as the network says, and the wrong voxels by plane."""
    inside, second = (np.isin(array[near], classes, kind="sort") for array in (uncertainty.first, uncertainty.second))
    wrong = uncertainty.share[near] * (inside != second)
    errors = wrong.sum(axis=tuple({0, 1, 2} - {axis}), dtype=np.int64) / STEPS
    right = np.count_nonzero(inside) - (wrong * inside).sum(dtype=np.int64) / STEPS
    return float(2 * right / (2 * right + errors.sum())) if right else 0.0, errors


class _Slices:
    """Names the planes of a scan that has been turned to ``axes``. ``scan_axis`` is its slice axis before that."""

    def __init__(self, mask: Volume, axes: str, scan_axis: int, numbers: Mapping[int, int]) -> None:
        direction, turned = mask.axes[scan_axis], mask.oriented(axes)
        self.reversed = direction not in axes
        self.axis = axes.index(_OPPOSITE[direction] if self.reversed else direction)
        self.affine, self.step, last = turned.affine, mask.spacing[scan_axis], mask.shape[scan_axis] - 1
        self.numbers = {last - plane if self.reversed else plane: number for plane, number in numbers.items()}
        self.world = "RASLPI".index(direction) % 3

    def worst(self, errors: np.ndarray, places: np.ndarray, box: Box) -> tuple[list[int], list[str]]:
        chosen: list[int] = []
        slices = np.array(sorted(self.numbers))
        for plane in np.argsort(-errors, kind="stable"):
            index = int(slices[np.abs(slices - np.rint(places[plane])).argmin()])
            if len(chosen) == SLICES or not errors[plane]:
                break
            if all(abs(index - other) * self.step >= APART_MM for other in chosen):
                chosen.append(index)
        centre, positions = [(part.start + part.stop - 1) / 2 for part in box], []
        for index in chosen:
            centre[self.axis] = index
            mm = self.affine[self.world] @ [*centre, 1]
            positions.append(f"{('LPI' if mm < 0 else 'RAS')[self.world]} {abs(mm):.1f}")
        return [self.numbers[index] for index in chosen], positions
