"""Whether a set of contours is no worse than the first set, within margins (non-inferiority)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from ..metrics.pass_levels import Level, Measured
from .between_sets import ALPHA, by_patient
from .paired import Error, holm

#: The skewness of the patients' losses that the test of their mean allows for. A log-normal's is 6.2.
_SKEWNESS = 7
#: With fewer patients, the sign test cannot reach ``ALPHA``.
FEWEST_PATIENTS = math.ceil(-math.log2(ALPHA))
NO_WORSE, WORSE, NOT_SHOWN = "no worse", "worse", "not shown"


@dataclass(frozen=True)
class MarginTest:
    """One organ and measure of a set, against its baseline. The fields are the columns of ``margins.csv``.

    Attributes:
        mean_loss, largest_loss: over the ``n`` patients, by how much the set is worse. A gain is negative.
        beyond: the patients whose loss reaches the margin.
        unmeasured: contours that only this set has missed or invented, and that the measure therefore leaves out.
    """

    set: str
    baseline: str
    organ: str
    metric: str
    margin: float
    n: int
    mean_loss: float
    largest_loss: float
    beyond: int
    unmeasured: int
    p: float
    p_hochberg: float = math.nan
    verdict: str = NOT_SHOWN


def p_below(losses: np.ndarray, margin: float) -> float:
    """The p-value that both the median and the mean of the patients' losses are below ``margin``.

    The sign test of the median is exact. A small sample seldom shows a long tail of losses, so the t test of the mean
    always allows for one: its critical value q grows by Cornish and Fisher's term, skewness (2q² + 1) / 6√n.
    """
    if len(losses) < 2:
        return 1.0
    error, term = Error.of_mean(losses), _SKEWNESS / 6 / math.sqrt(len(losses))
    t = (margin - losses.mean()) / (math.sqrt(error.variance) or 1e-12)
    if t <= term:
        return 1.0
    quantile = (math.sqrt(1 + 8 * term * (t - term)) - 1) / (4 * term)
    return max(_sign_test(losses < margin), float(special.stdtr(error.freedom, -quantile)))


def _sign_test(holds: np.ndarray) -> float:
    """The p-value that it holds for most patients."""
    return float(special.bdtr(np.count_nonzero(~holds), len(holds), 0.5))


def judge_margins(
    sets: Mapping[str, Measured], patients: Mapping[str, str], margins: Mapping[str, Sequence[Level]]
) -> list[MarginTest]:
    """Test each later set against the first, by each organ's margins. All tests are one family.

    Hochberg's correction costs nothing where every test passes, which is what a verdict on the whole set needs.
    A set is worse where most patients are shown to lose more than the margin.
    """
    (baseline, theirs), *others = sets.items()
    tests, p_worse, rows = [], [], [(organ, margin) for organ in margins for margin in margins[organ]]
    for name, ours in others:
        for organ, margin in rows:
            new, old = by_patient(ours, theirs, [organ], margin.key, patients)
            losses = old - new if margin.at_least else new - old
            lost = sum(_is_lost(ours[key], theirs.get(key, {}), margin.key) for key in ours if key[1] == organ)
            mean, largest = (float(losses.mean()), float(losses.max())) if len(losses) else (math.nan, math.nan)
            counts = len(losses), mean, largest, int(np.count_nonzero(losses >= margin.limit)), lost
            p = 1.0 if lost else p_below(losses, margin.limit)
            tests.append(MarginTest(name, baseline, organ, margin.key, margin.limit, *counts, p))
            p_worse.append(_sign_test(losses > margin.limit))
    return [
        replace(test, p_hochberg=p, verdict=NO_WORSE if p < ALPHA else WORSE if worse < ALPHA else NOT_SHOWN)
        for test, p, worse in zip(tests, _hochberg([test.p for test in tests]), holm(p_worse), strict=True)
    ]


def _is_lost(ours: Mapping[str, float | None], theirs: Mapping[str, float | None], metric: str) -> bool:
    if metric not in ours:  # its dose is unknown, as when the contour leaves the dose grid
        return theirs.get(metric) is not None
    fails, baseline_fails = (0 in (side.get("reference_ml"), side.get("prediction_ml")) for side in (ours, theirs))
    return fails and not baseline_fails and None in (ours.get(metric), theirs.get(metric))


def _hochberg(values: Sequence[float]) -> list[float]:
    order, corrected = np.argsort(values)[::-1], np.empty(len(values))
    corrected[order] = np.minimum.accumulate(np.take(values, order) * np.arange(1, len(values) + 1))
    return corrected.tolist()
