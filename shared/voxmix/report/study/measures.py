"""The metrics that a study can compare, and how each is written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import unknown
from ...metrics.summary import figure
from ...metrics.table import MARGINS, METRICS
from ...metrics.tubular import SHARED_SLICES
from .outcome import Analysis


@dataclass(frozen=True)
class Measure:
    """A column of ``results.csv``. Distances are in mm and better when lower; the others are fractions."""

    key: str
    name: str
    margin_of: str = ""

    @property
    def distance(self) -> bool:
        return METRICS[self.margin_of or self.key].kind == "distance"

    @property
    def heading(self) -> str:
        return self.name[0].upper() + self.name[1:] + (", mm" if self.distance else "")

    def margin(self, analysis: Analysis) -> float:
        return analysis.margins.get(self.key, analysis.margins.get(self.margin_of, math.nan))

    def text(self, value: float, sign: str = "") -> str:
        form = f"{sign}z.{2 if self.distance else 3}f"
        return figure(value if math.isfinite(value) else None, form).replace("-", "−")

    def possible(self, interval: Sequence[float]) -> list[float]:
        """The ends of a difference's interval, which for a fraction cannot reach past ±1."""
        most = math.inf if self.distance else 1
        return [math.copysign(min(abs(end), most), end) for end in interval]

    def ends(self, interval: Sequence[float]) -> list[str]:
        return [self.text(end, "+") for end in self.possible(interval)]


WHOLE = tuple(Measure(key, METRICS[key].name) for key in MARGINS)
TUBULAR = tuple(Measure(key, *row) for key, row in SHARED_SLICES.items())
DICE, SURFACE_DICE = WHOLE[0], WHOLE[2]


def trusts_spacing(analysis: Analysis) -> bool:
    """Whether millimetres and millilitres may be shown. A study on Dice alone may have a placeholder for a spacing."""
    return any(key != DICE.key for key in analysis.metrics)


def measures_of(analysis: Analysis) -> list[Measure]:
    """Dice, the study's other metrics, and those of its tubular organs."""
    known = {measure.key: measure for measure in WHOLE}
    for key in analysis.metrics:
        if key not in known:
            raise unknown("metric", key, known)
    tubular = [measure for measure in TUBULAR if trusts_spacing(analysis) or not measure.distance]
    return [known[key] for key in dict.fromkeys([DICE.key, *analysis.metrics])] + (tubular if analysis.tubular else [])
