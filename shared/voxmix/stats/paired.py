"""Two arms on the same patients, and the verdicts that a family of such comparisons allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from scipy import special, stats

POWER = 0.8
RESAMPLES = 2000

_ENUMERATED = 13  # up to this many patients scipy's default is exact even with ties
ROUNDING = 1e-10  # means of equal scores over different numbers of seeds differ in their last bits
EFFICIENCY = 3 / math.pi  # of the signed-rank test against the t test, on normal data
Verdict = Literal["better", "worse", "equivalent", "inconclusive"]


@dataclass(frozen=True)
class Error:
    """The variance of a mean, and the degrees of freedom with which it is known. One value gives NaN."""

    variance: float
    freedom: float

    @classmethod
    def of_mean(cls, values: np.ndarray) -> "Error":
        count = len(values)
        return cls(float(values.var(ddof=1)) / count, count - 1) if count > 1 else cls(math.nan, math.nan)

    def __add__(self, other: "Error") -> "Error":
        """The error of a sum or difference, by Welch and Satterthwaite."""
        total = self.variance + other.variance
        if total == 0:
            return Error(0.0, self.freedom + other.freedom)
        return Error(total, 1 / sum((part.variance / total) ** 2 / part.freedom for part in (self, other)))

    def reach(self, probability: float) -> float:
        """The distance that the error stays below with this probability."""
        return float(special.stdtrit(self.freedom, probability)) * math.sqrt(self.variance)

    def tail(self, distance: float) -> float:
        """The probability of an error of ``distance`` or more."""
        if self.variance == 0:
            return float(distance <= 0)
        return float(special.stdtr(self.freedom, -distance / math.sqrt(self.variance)))


@dataclass(frozen=True, kw_only=True)
class Difference:
    """An arm minus its baseline, over the ``n`` patients that both have. What cannot be computed is NaN.

    Attributes:
        interval: the 95% bootstrap interval over patients and seeds.
        p: Wilcoxon's signed-rank test over patients, each averaged over seeds.
        p_seeds, seed_interval: Welch's t test over the seeds' means, and its 95% interval.
        sign: 1 or -1 if the mean, the ranks and the seeds all point that way, or else 0.
        noise_floor: the standard deviation between the means of one arm's seeds, pooled over both arms.
    """

    n: int
    seeds: tuple[int, int]
    means: tuple[float, float]
    difference: float
    interval: tuple[float, float]
    p: float
    p_seeds: float
    seed_interval: tuple[float, float]
    sign: int
    noise_floor: float
    patient_error: Error
    seed_error: Error

    @property
    def replicated(self) -> bool:
        """Whether each arm has several seeds, so that the noise of training can be estimated."""
        return min(self.seeds) > 1

    @property
    def p_joint(self) -> float:
        """The p-value that a verdict needs beside Wilcoxon's."""
        return self.p_seeds

    def p_equivalent(self, margin: float) -> float:
        """Two one-sided t tests (TOST) that the difference is within ±``margin``, against both kinds of error."""
        return (self.patient_error + self.seed_error).tail(margin - abs(self.difference))

    def detectable(self, alpha: float) -> float:
        """About the least true difference that both tests find with ``POWER``; infinite with too few patients."""
        if 2.0 ** (1 - self.n) > alpha:
            return math.inf
        hurdles = self.seed_error.reach(1 - alpha / 2), self.patient_error.reach(1 - alpha / 2) / EFFICIENCY**0.5
        return max(hurdles) + (self.patient_error + self.seed_error).reach(POWER)


def present_mean(scores: np.ndarray, axis: int) -> np.ndarray:
    """The means along ``axis``, ignoring NaN. A row or column that is all NaN is left out."""
    counts = np.isfinite(scores).sum(axis)
    return np.nansum(scores, axis)[counts > 0] / counts[counts > 0]


def paired_difference(arm: np.ndarray, baseline: np.ndarray) -> Difference | None:
    """Compare two arms, whose numbers of seeds may differ. ``None`` if no patient has a score in both."""
    shared = np.isfinite(arm).any(axis=0) & np.isfinite(baseline).any(axis=0)
    if not shared.any():
        return None
    ours, theirs = (present_mean(side[:, shared], 0) for side in (arm, baseline))
    seeds = [present_mean(side[:, shared], 1) for side in (arm, baseline)]
    differences = ours - theirs
    difference, seed_difference = float(differences.mean()), float(seeds[0].mean() - seeds[1].mean())
    seed_error = Error.of_mean(seeds[0]) + Error.of_mean(seeds[1])
    p, lean = signed_rank(differences)
    sign = int(np.sign(difference)) if abs(difference) > ROUNDING else 0
    freedom = len(seeds[0]) + len(seeds[1]) - 2
    return Difference(
        n=len(differences),
        seeds=(len(seeds[0]), len(seeds[1])),
        means=(float(ours.mean()), float(theirs.mean())),
        difference=difference,
        interval=bootstrap_interval(differences, *seeds),
        p=p,
        p_seeds=float(np.minimum(2 * seed_error.tail(abs(seed_difference)), 1)),
        seed_interval=(seed_difference - seed_error.reach(0.975), seed_difference + seed_error.reach(0.975)),
        sign=sign if sign == lean == np.sign(seed_difference) else 0,
        noise_floor=math.sqrt(sum(means.var() * len(means) for means in seeds) / freedom) if freedom else math.nan,
        patient_error=Error.of_mean(differences),
        seed_error=seed_error,
    )


def signed_rank(differences: np.ndarray) -> tuple[float, int]:
    """The p-value of ``scipy.stats.wilcoxon`` with its defaults, or 1 if all are 0; and the ranks' direction."""
    moved = differences[differences != 0]
    if not len(moved):
        return 1.0, 0
    ranks = stats.rankdata(np.abs(moved))
    balance = float(ranks @ np.sign(moved))
    if len(differences) > _ENUMERATED:
        return float(stats.wilcoxon(differences).pvalue), int(np.sign(balance))
    # With a tie or a zero, scipy goes through the same sign patterns one at a time, which takes seconds.
    balances = np.zeros(1)
    for rank in ranks:
        balances = np.concatenate([balances + rank, balances - rank])
    return float(np.mean(np.abs(balances) >= abs(balance))), int(np.sign(balance))


def bootstrap_interval(patients: np.ndarray, *seed_means: np.ndarray) -> tuple[float, float]:
    """A 95% interval for the mean of ``patients``, which resamples them and the seeds of each arm behind them.

    Resampling two or three seeds gives far too narrow an interval. So each part is scaled to its unbiased variance,
    and the percentiles are widened by Student's t over the normal quantile. A single seed adds nothing.
    """
    if len(patients) < 2:
        return math.nan, math.nan
    parts = [patients, *(means for means in seed_means if len(means) > 1)]
    shifts = sum(_weights(len(part), stream) @ (part - part.mean()) for stream, part in enumerate(parts))
    error = sum(map(Error.of_mean, parts[1:]), Error.of_mean(patients))
    widening = special.stdtrit(error.freedom, 0.975) / special.ndtri(0.975)
    low, high = patients.mean() + widening * np.quantile(shifts, (0.025, 0.975))
    return float(low), float(high)


@lru_cache(maxsize=32)
def _weights(count: int, stream: int) -> np.ndarray:
    """Each value's weight in each resample. They are seeded, so an interval depends on its own scores alone."""
    draws = np.random.default_rng([count, stream]).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return draws / math.sqrt(count * (count - 1))


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """A verdict with its Holm-corrected p-values. ``detectable`` holds at ``level``, Holm's strictest."""

    verdict: Verdict
    reason: str
    p_holm: float
    p_seeds_holm: float
    p_equivalent: float
    p_equivalent_holm: float
    detectable: float
    level: float
    p_joint_holm: float = math.nan


def judge(
    family: Sequence[Difference],
    *,
    alpha: float,
    margin: float,
    lower_is_better: bool,
    families: int = 1,
    awaited: int = 0,
) -> list[Judgement]:
    """Judge comparisons that are corrected together. With a ``margin`` of NaN none is equivalent.

    ``families`` like this one share ``alpha`` equally, so that none's verdicts depend on another's scores.
    The family has ``awaited`` more members without scores yet, so that an early report is no more lenient.
    A difference that is both significant and within the margin is better or worse, and its reason says so.
    """
    if not family:
        return []
    within = [test.p_equivalent(margin) if math.isfinite(margin) else math.nan for test in family]
    tests = [[getattr(test, name) for test in family] for name in ("p", "p_seeds", "p_joint")]
    level, unknown, judgements = alpha / (len(family) + awaited) / families, [math.nan] * awaited, []
    corrected = [holm([families * p for p in values] + unknown)[: len(family)] for values in (*tests, within)]
    for test, raw, patients, seeds, joint, close in zip(family, within, *corrected, strict=True):
        detectable = test.detectable(level)
        verdict: Verdict = "inconclusive"
        if not test.replicated:
            reason = "one seed"
        elif patients < alpha and joint < alpha and test.sign:
            verdict = "better" if (test.sign < 0) == lower_is_better else "worse"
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
                level=level,
            )
        )
    return judgements


def holm(values: Sequence[float]) -> list[float]:
    """Holm's correction. A test that could not be made stays NaN, and still counts in the family's size."""
    p = np.nan_to_num(values, nan=1)
    order = np.argsort(p)
    remaining = np.arange(len(p), 0, -1)
    corrected = np.empty(len(p))
    corrected[order] = np.maximum.accumulate(p[order] * remaining).clip(max=1)
    return np.where(np.isnan(values), np.nan, corrected).tolist()
