"""The metrics that a study can compare, and how each is written."""

import math
from dataclasses import dataclass

from ...errors import unknown
from ...metrics.summary import figure
from .outcome import Analysis


@dataclass(frozen=True)
class Measure:
    """A column of ``results.csv``. Distances are in mm and better when lower; the others are fractions."""

    key: str
    name: str
    margin_of: str = ""

    @property
    def distance(self) -> bool:
        return self.key.endswith("_mm")

    @property
    def heading(self) -> str:
        return self.name[0].upper() + self.name[1:] + (", mm" if self.distance else "")

    def margin(self, analysis: Analysis) -> float:
        return analysis.margins.get(self.key, analysis.margins.get(self.margin_of, math.nan))

    def text(self, value: float, sign: str = "") -> str:
        form = f"{sign}z.{2 if self.distance else 3}f"
        return figure(value if math.isfinite(value) else None, form).replace("-", "−")


WHOLE = (
    Measure("dice", "Dice"),
    Measure("hd95_mm", "HD95"),
    Measure("surface_dice", "surface Dice"),
    Measure("hd95_pooled_mm", "pooled HD95", "hd95_mm"),
    Measure("mean_distance_mm", "mean distance"),
)
TUBULAR = (
    Measure("shared_dice", "Dice on shared slices", "dice"),
    Measure("shared_hd95_mm", "HD95 on shared slices", "hd95_mm"),
    Measure("length_error_mm", "length error", "hd95_mm"),
)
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
