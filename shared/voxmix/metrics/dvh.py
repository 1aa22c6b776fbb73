"""Dose-volume histograms, and the measures that are read from them."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import VoxmixError
from ..image.dose import Dose, Shape
from ..util.standard_names import is_serial

#: The name under which the reference stands among the sets of contours.
REFERENCE = "reference"
#: What the name of a measure starts with when it is a prediction's value minus the reference's.
DELTA = "delta_"
#: Less than this share of a structure outside the dose grid is a matter of rounding.
OUTSIDE_PERCENT = 0.1
_NUMBER = r"(\d{1,6}(?:\.\d{1,6})?|\.\d{1,6})"


class Histogram:
    """The dose in one structure.

    Attributes:
        covered_cc: the part inside the dose grid, which all but ``volume_cc`` is of.
        extreme_points: where its lowest and its highest dose are.
    """

    def __init__(self, shape: Shape, dose: Dose) -> None:
        top = max(float(dose.volume.array.max()), 1e-3)
        self._width = 10.0 ** math.ceil(math.log10(top / 2e5))  # 1 mGy for a plan of 20 to 200 Gy
        self._stride = next(bins for bins in (50, 100, 200, 500) if top <= self._width * bins * 500)  # of the curve
        bins = np.zeros(round(top / self._width) + 2)
        self.volume_cc, self.outside_cc, total = 0.0, 0.0, 0.0
        self.lowest, self.highest, self.extreme_points = math.inf, -math.inf, np.zeros((2, 3))
        ends = []
        for points, cc in shape.samples(dose):
            values = dose.at(points)
            self.take_extremes(points, values)
            ends += [points.min(axis=0), points.max(axis=0)]
            values = values[~np.isnan(values)]
            self.volume_cc += cc * len(points)
            self.outside_cc += cc * (len(points) - len(values))
            np.add.at(bins, np.rint(values / self._width).astype(int), cc)
            total += cc * values.sum()
        self._at_least = bins[::-1].cumsum()[::-1]
        self.covered_cc = float(self._at_least[0])
        self.mean = total / self.covered_cc if self.covered_cc else math.nan
        self.outside_percent = 100 * self.outside_cc / (self.volume_cc or 1)
        self._at_edge = -math.inf
        if self.covered_cc:
            self._take_peaks(shape, dose, np.array(ends))
        if self.covered_cc and self.outside_percent >= OUTSIDE_PERCENT:
            rim = (points[dose.depth(dose.indices(points)) < 1] for points, _ in shape.samples(dose))
            self._at_edge = max(np.nanmax(dose.at(points), initial=0) for points in rim)

    def take_extremes(self, points: np.ndarray, values: np.ndarray) -> None:
        """Count these doses, at points of the structure, towards its lowest and highest."""
        if np.isnan(values).all():
            return
        if values[low := np.nanargmin(values)] < self.lowest:
            self.lowest, self.extreme_points[0] = float(values[low]), points[low]
        if values[high := np.nanargmax(values)] > self.highest:
            self.highest, self.extreme_points[1] = float(values[high]), points[high]

    def _take_peaks(self, shape: Shape, dose: Dose, ends: np.ndarray) -> None:
        """Samples pass by the very top of a hot spot. That is at a dose voxel's centre, so look at those."""
        corners = dose.indices(np.array(list(itertools.product(*np.sort(ends, axis=0)[[0, -1]].T))))
        box = tuple(slice(max(math.floor(side.min()), 0), max(math.ceil(side.max()) + 1, 0)) for side in corners)
        peaks = dose.extremes_beyond(self.lowest, self.highest, box)
        peaks = peaks[shape.holds(peaks)] if len(peaks) else peaks
        self.take_extremes(peaks, dose.at(peaks))

    def of_whole(self, value: float | None) -> float | None:
        """A mean, a share or a minimum, unless part of the structure has no known dose."""
        return value if self.outside_percent < OUTSIDE_PERCENT else None

    def of_hot_spot(self, gy: float | None) -> float | None:
        """A dose of the hottest part, unless the structure gets as much where it leaves the grid."""
        return gy if gy is not None and gy > self._at_edge + self._width else None

    def dose_to(self, cc: float) -> float | None:
        """The least dose in the hottest ``cc``; ``None`` if the structure is smaller than that."""
        reached = np.count_nonzero(self._at_least >= cc * (1 - 1e-9))
        return float(np.clip((reached - 1) * self._width, self.lowest, self.highest)) if reached else None

    def volume_at(self, gy: float) -> float:
        """The volume in cc that gets ``gy`` or more."""
        return float(self._at_least[min(round(gy / self._width), len(self._at_least) - 1)])

    def curve(self) -> np.ndarray:
        """Rows of a dose and the percentage of the volume that gets at least that. A plateau has only its ends."""
        if not self.of_whole(self.covered_cc):
            return np.empty((0, 2))
        levels = np.arange(int(self.highest / self._width + 1) // self._stride + 2) * self._stride
        shares = 100 * self._at_least.take(levels, mode="clip") / self.covered_cc
        changes = np.diff(shares, prepend=-1, append=-1) != 0
        return np.column_stack([levels * self._width, shares])[changes[1:] | changes[:-1]]


@dataclass(frozen=True)
class DoseMeasure:
    """A column of ``dose.csv``, with the name and the unit that a page gives it."""

    key: str
    name: str
    unit: str
    compute: Callable[[Histogram], float | None] = field(compare=False)

    @property
    def heading(self) -> str:
        return f"{self.name}, {self.unit}"


VOLUME, _, _, DMEAN = _FIXED = (
    DoseMeasure("volume_cc", "Volume", "cc", lambda dvh: dvh.volume_cc),
    DoseMeasure("dmin_gy", "Dmin", "Gy", lambda dvh: dvh.of_whole(dvh.lowest)),
    DoseMeasure("dmax_gy", "Dmax", "Gy", lambda dvh: dvh.of_hot_spot(dvh.highest)),
    DoseMeasure("dmean_gy", "Dmean", "Gy", lambda dvh: dvh.of_whole(float(dvh.mean))),
)


def dose_measure(word: str) -> DoseMeasure:
    """Read a measure as people write it, such as ``D95%``, ``D2cc``, ``V20Gy`` or ``V20Gy_cc``, or by its column."""
    text = "".join(word.casefold().split())
    if fixed := next((measure for measure in _FIXED if text in (measure.key, measure.name.casefold())), None):
        return fixed
    if (match := re.fullmatch(f"d{_NUMBER}(?:cc|ml|cm3)(?:_gy)?", text)) and (cc := float(match[1])):
        return DoseMeasure(f"d{cc:g}cc_gy", f"D{cc:g}cc", "Gy", lambda dvh: dvh.of_hot_spot(dvh.dose_to(cc)))
    if (match := re.fullmatch(f"d{_NUMBER}%?(?:_gy)?", text)) and 0 < (share := float(match[1])) <= 100:
        return DoseMeasure(
            f"d{share:g}_gy", f"D{share:g}%", "Gy", lambda dvh: dvh.of_whole(dvh.dose_to(dvh.covered_cc * share / 100))
        )
    if match := re.fullmatch(f"v{_NUMBER}gy_?(cc|%|percent)?", text):
        gy = float(match[1])
        if match[2] == "cc":
            return DoseMeasure(
                f"v{gy:g}gy_cc",
                f"V{gy:g}Gy",
                "cc",
                lambda dvh: None if dvh.of_hot_spot(gy) is None else dvh.volume_at(gy),
            )
        return DoseMeasure(
            f"v{gy:g}gy_percent", f"V{gy:g}Gy", "%", lambda dvh: dvh.of_whole(100 * dvh.volume_at(gy) / dvh.covered_cc)
        )
    raise VoxmixError(f"'{word}' is not a dose measure. Write it as Dmean, D95%, D0.03cc, V20Gy or V20Gy_cc.")


def dose_measures(words: Iterable[str]) -> list[DoseMeasure]:
    return list(dict.fromkeys(map(dose_measure, words)))


#: What every ``dose.csv`` has, and those of them that a page shows if the user names none.
STANDARD = [*_FIXED, *dose_measures(("D99", "D95", "D5", "D1", "D0.03cc", "D2cc", "V20Gy", "V40Gy", "V60Gy"))]
SHOWN = dose_measures(("Volume", "Dmean", "Dmin", "Dmax", "D95", "D0.03cc", "V40Gy"))
NEAR_MAXIMUM = dose_measure("D0.03cc")


def leading_measure(organ: str) -> DoseMeasure:
    """The one that matters most: the near-maximum dose of a serial organ, and the mean of any other."""
    return NEAR_MAXIMUM if is_serial(organ) else DMEAN


@dataclass(frozen=True, eq=False)
class OrganDose:
    """One organ of one case, as one set of contours has it.

    Attributes:
        values: by column, with ``None`` for a blank.
        reason: why some or all of them are blank. Such a contour is not judged by its dose.
    """

    set: str
    case: str
    organ: str
    values: Mapping[str, float | None]
    outside_percent: float | None = None
    curve: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    reason: str = ""


def measure_shapes(
    shapes: Mapping[tuple[str, str, str], Shape], dose: Dose, measures: Sequence[DoseMeasure]
) -> list[OrganDose]:
    """The dose in the structures of one case, each under its set, case and organ.

    Each also gets the others' extremes that lie within it, so that its Dmax is never below that of one inside it.
    """
    histograms = {names: Histogram(shape, dose) for names, shape in shapes.items()}
    points = np.reshape([dvh.extreme_points for dvh in histograms.values() if dvh.covered_cc], (-1, 3))
    doses, rows = dose.at(points), []
    for names, dvh in histograms.items():
        if (beyond := np.flatnonzero((doses < dvh.lowest) | (doses > dvh.highest))).size and dvh.covered_cc:
            held = beyond[shapes[names].holds(points[beyond])]
            dvh.take_extremes(points[held], doses[held])
        values = {
            measure.key: measure.compute(dvh) if dvh.covered_cc or measure == VOLUME else None for measure in measures
        }
        reason = f"{dvh.outside_percent:.3g}% outside the dose grid" if dvh.outside_percent >= OUTSIDE_PERCENT else ""
        rows.append(OrganDose(*names, values, dvh.outside_percent, dvh.curve(), reason))
    return rows


#: By set, then by case and organ: each measure minus the reference's, under its ``DELTA`` name.
Differences = dict[str, dict[tuple[str, str], dict[str, float | None]]]


def dose_differences(rows: Sequence[OrganDose]) -> Differences:
    drawn = {(row.case, row.organ): row.values for row in rows if row.set == REFERENCE}
    differences: Differences = {}
    for row in rows:
        if row.set != REFERENCE and (theirs := drawn.get((row.case, row.organ))):
            differences.setdefault(row.set, {})[row.case, row.organ] = {
                DELTA + key: None if value is None or (other := theirs[key]) is None else value - other
                for key, value in row.values.items()
            }
    return differences
