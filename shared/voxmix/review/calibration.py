"""Fitting confidence to the Dice of held-out cases. What is stored is one number an organ, and names no case.

(1 − Dice) / Dice is the wrong volume over twice the right one. A network makes some multiple of the errors that it
expects, and that multiple is the organ's factor. So calibration keeps the order of one organ's cases.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..image.volume import Volume
from .confidence import OrganReview, measure_organs

CALIBRATION_FORMAT = 1
#: An organ's factor leans on that of all organs, as if it had this many more cases with that one.
_LEANING = 3


class Sample(NamedTuple):
    """One organ of a held-out case, with its uncalibrated ``confidence``."""

    case: str
    label: int
    confidence: float
    dice: float


def samples_of(mask: Volume, item: Mapping[str, Any]) -> list[Sample]:
    """Those of an item that has its ``scores``."""
    dice = {score.label: score.dice for score in item["scores"]}
    return [
        Sample(item["case"], organ.label, organ.confidence, dice[organ.label])
        for organ in (measure_organs(mask, item) if "uncertainty" in item else ())
        if organ.confidence and dice.get(organ.label) is not None
    ]


def fit_calibration(samples: Sequence[Sample]) -> dict[str, Any]:
    """Medians, so that one failed case does not mark down all others. Without samples there is no calibration."""
    logs = defaultdict(list)
    for sample in samples:
        logs[sample.label].append(math.log(_errors(sample.dice) / _errors(sample.confidence)))
    if not logs:
        return {}
    overall = statistics.median(ratio for ratios in logs.values() for ratio in ratios)
    organs = {
        str(label): (
            len(ratios),
            (len(ratios) * statistics.median(ratios) + _LEANING * overall) / (len(ratios) + _LEANING),
        )
        for label, ratios in sorted(logs.items())
    }
    return _stored(len({sample.case for sample in samples}), organs)


def pooled_calibration(folds: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One calibration from those of a cross-validation's folds."""
    folds = [fold for fold in folds if _factors(fold)]
    logs: defaultdict[str, list[float]] = defaultdict(list)
    for fold in folds:
        for label, fit in fold["organs"].items():
            logs[label] += [math.log(fit["factor"])] * fit["cases"]
    organs = {label: (len(ratios), statistics.fmean(ratios)) for label, ratios in logs.items()}
    return _stored(sum(fold["cases"] for fold in folds), organs) if organs else {}


def calibrated(organ: OrganReview, calibration: Mapping[str, Any] | None) -> OrganReview:
    """``organ`` with the confidence that ``calibration`` gives it, whichever one it had before."""
    factor, raw = _factors(calibration).get(str(organ.label)), organ.uncalibrated
    if raw is None:
        return organ
    confidence = raw / (raw + factor * (1 - raw)) if factor else raw
    return replace(organ, confidence=confidence, calibrated=bool(factor))


def review_organs(mask: Volume, item: Mapping[str, Any]) -> list[OrganReview]:
    """The organs of a finished mask, calibrated by the facts in the item's ``training``."""
    organs = measure_organs(mask, item) if "trace" in item else []
    return [calibrated(organ, item.get("training", {}).get("calibration")) for organ in organs]


def _factors(calibration: Mapping[str, Any] | None) -> dict[str, float]:
    """A later release's calibration counts as none: it must not keep a scan from its mask."""
    if not calibration or calibration.get("format") != CALIBRATION_FORMAT:
        return {}
    return {label: fit["factor"] for label, fit in calibration["organs"].items()}


def _errors(dice: float) -> float:
    dice = min(max(dice, 0.001), 0.999)
    return (1 - dice) / dice


def _stored(cases: int, organs: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    rows = {label: {"cases": count, "factor": float(f"{math.exp(log):.4g}")} for label, (count, log) in organs.items()}
    return {"format": CALIBRATION_FORMAT, "cases": cases, "organs": rows}
