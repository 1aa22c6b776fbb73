"""What a family of comparisons allows one to conclude."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .paired import Difference

Verdict = Literal["better", "worse", "equivalent", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """A verdict with its Holm-corrected p-values. ``detectable`` holds at Holm's strictest level."""

    verdict: Verdict
    reason: str
    p_holm: float
    p_seeds_holm: float
    p_equivalent: float
    p_equivalent_holm: float
    detectable: float
    p_joint_holm: float = math.nan


def judge(family: Sequence[Difference], *, alpha: float, margin: float, lower_is_better: bool) -> list[Judgement]:
    """Judge comparisons that are corrected together. With a ``margin`` of NaN none is equivalent.

    A difference that is both significant and within the margin is better or worse, and its reason says so.
    """
    within = [found.p_equivalent(margin) if math.isfinite(margin) else math.nan for found in family]
    tests = [[getattr(found, name) for found in family] for name in ("p", "p_seeds", "p_joint")]
    judgements = []
    for found, raw, patients, seeds, joint, close in zip(family, within, *map(holm, [*tests, within]), strict=True):
        detectable = found.detectable(alpha / len(family))
        verdict: Verdict = "inconclusive"
        if not found.replicated:
            reason = "one seed"
        elif patients < alpha and joint < alpha and found.sign:
            verdict = "better" if (found.sign < 0) == lower_is_better else "worse"
            reason = "within the margin" if close < alpha else ""
        elif close < alpha:
            verdict, reason = "equivalent", ""
        elif math.isinf(detectable):
            reason = "too few patients"
        else:
            reason = "seeds could explain it" if patients < alpha <= joint else ""
        judgements.append(
            Judgement(
                verdict=verdict,
                reason=reason,
                p_holm=patients,
                p_seeds_holm=seeds,
                p_joint_holm=joint,
                p_equivalent=raw,
                p_equivalent_holm=close,
                detectable=detectable,
            )
        )
    return judgements


def holm(values: Sequence[float]) -> list[float]:
    """Holm's correction. A test that could not be made stays NaN, and still counts in the family's size."""
    from statsmodels.stats.multitest import multipletests  # takes a second, which a refusal should not wait for

    if len(values) < 2:
        return list(values)
    gc.freeze()  # statsmodels collects garbage on every call, which would take most of a report's time
    try:
        corrected = multipletests(np.nan_to_num(values, nan=1), method="holm")[1]
    finally:
        gc.unfreeze()
    return np.where(np.isnan(values), np.nan, corrected).tolist()
