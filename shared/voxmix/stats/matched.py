"""Two arms whose runs come in pairs, tested again after each new seed at the error rate of a single test."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import special

from .paired import EFFICIENCY, POWER, ROUNDING, Difference, Error, signed_rank

_STUDIES = 200_000
_LEVELS = np.geomspace(1e-3, 0.9, 12)
_NO_NOISE = Error(0.0, math.inf)
_MORE_PATIENTS = (1, 1.25, 1.5, 2, 3, 5, 10)
_MOST_SEEDS = 100
#: Fewer patients say nothing of how a difference varies between patients, so they show no equivalence.
_FEWEST_PATIENTS = 3
#: A t test over fewer folds than this has next to no power.
ENOUGH_FOLDS = 5


def over_looks(p_values: Sequence[float], planned: Sequence[int]) -> float:
    """One p-value from those of two-sided t tests at the first of the ``planned`` numbers of pairs.

    Each look's p-value is divided by its weight, and the least counts. The result is the probability that so small a
    one turns up at any planned look although there is no difference. So it holds wherever the study stops.
    """
    if len(planned) < 2:
        return p_values[0] if p_values else 1.0
    least = float(np.min(np.divide(p_values, _weights(planned)[: len(p_values)]), initial=1))
    return float(np.interp(least, *_chances(tuple(planned))))


def last_level(alpha: float, planned: Sequence[int]) -> float:
    """The p-value that the last planned look must reach for :func:`over_looks` to give ``alpha``."""
    return float(np.interp(alpha, *_chances(tuple(planned))[::-1])) if len(planned) > 1 else alpha


def _weights(planned: Sequence[int]) -> np.ndarray:
    """A t test of few pairs has little power, so early looks get little of the error rate."""
    return np.divide(planned, planned[-1]) ** 2


@lru_cache(maxsize=16)
def _chances(planned: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Levels, and how often some look's weighted p-value is below each, in seeded studies of normal noise."""
    random, weights = np.random.default_rng(0), _weights(planned)
    total, squares, hits, before = np.zeros(_STUDIES), np.zeros(_STUDIES), np.zeros((len(_LEVELS), _STUDIES), "u2"), 0
    for pairs, weight in zip(planned, weights, strict=True):
        new = random.normal(size=_STUDIES)
        total += new * (pairs - before) ** 0.5
        squares += new**2 + 2 * random.standard_gamma((pairs - before - 1) / 2, _STUDIES)
        t_squared = total**2 * (pairs - 1) / (pairs * squares - total**2)
        hits += t_squared > special.stdtrit(pairs - 1, _LEVELS * weight / 2)[:, None] ** 2
        before = pairs
    # The hits' expected number is known exactly. Only how much they overlap is taken from the simulation.
    chances = _LEVELS * weights.sum() * (hits > 0).sum(axis=1) / hits.sum(axis=1)
    return np.r_[0, _LEVELS, 1], np.r_[0, np.minimum(chances, 1), 1]


@dataclass(frozen=True)
class Look:
    """A mean difference and its errors.

    Attributes:
        runs: from how the pairs of runs differ.
        patients: what is added because some patients favour one arm in every pair, which more runs do not shrink.
        between_folds: the part of the runs' variance that lies between folds, which more seeds do not shrink.
    """

    difference: float
    runs: Error
    patients: Error
    between_folds: float = 0.0

    @classmethod
    def over_folds(cls, differences: np.ndarray, folds: Sequence[str]) -> "Look":
        """``folds`` names each row's fold. A fold's training patients may favour one arm with every seed.

        So each fold counts once, by its mean. With fewer than ``ENOUGH_FOLDS``, each run counts instead, unless the
        folds differ more than seeds explain.
        """
        look, scored = cls.of(differences), np.isfinite(differences).any(axis=1)
        groups = [differences[scored & np.equal(folds, name)] for name in dict.fromkeys(folds)]
        groups = [rows for rows in groups if len(rows)]
        if not 1 < len(groups) < scored.sum():
            return look
        with np.errstate(invalid="ignore"):
            coarse = cls.of(np.array([np.nansum(rows, axis=0) / np.isfinite(rows).sum(axis=0) for rows in groups]))
        agree = coarse.runs.variance + coarse.patients.variance <= look.runs.variance + look.patients.variance
        if agree and len(groups) < ENOUGH_FOLDS:
            return look
        squares = sum(np.nanmean(rows, axis=1).var() * len(rows) for rows in groups)
        within = squares / (scored.sum() - len(groups)) / scored.sum()
        return replace(coarse, between_folds=float(max(coarse.runs.variance - within, 0)))

    @classmethod
    def of(cls, differences: np.ndarray) -> "Look":
        """From (pairs, patients). Under cross-validation each row is blank but for one fold's patients."""
        present = np.isfinite(differences)
        rows, columns = present.any(axis=1), present.any(axis=0)
        if (pairs := int(rows.sum())) < 2:
            unknown = Error(math.nan, math.nan)
            return cls(float(np.nanmean(differences)) if pairs else math.nan, unknown, unknown)
        present = present[rows][:, columns]
        values, sizes, repeats = np.where(present, differences[rows][:, columns], 0), present.sum(1), present.sum(0)
        difference, means = float((values.sum(0) / repeats).mean()), values.sum(1) / sizes
        spread = ((sizes / sizes.sum() * (means - difference)) ** 2).sum() * pairs / (pairs - 1)
        runs, count, folds = Error(float(spread), pairs - 1), len(repeats), pairs / repeats.mean()
        if repeats.max() < 2 or count <= folds:  # each patient is in one pair, so the pairs' spread has it all
            return cls(difference, runs, _NO_NOISE)
        # The analysis of variance of pairs × patients.
        centred = (values - means[:, None]) * present
        by_patient, freedom = centred.sum(0) / repeats, count - folds
        chance = (((centred - by_patient) * present) ** 2).sum() / (repeats - 1).sum() * (1 / repeats).sum() / freedom
        observed = (by_patient**2).sum() / freedom
        if (lasting := observed - chance) <= 0:
            return cls(difference, runs, _NO_NOISE)
        unseen = (pairs - folds) / (pairs - 1)
        return cls(difference, runs, Error(float(unseen * lasting / count), float(freedom * (lasting / observed) ** 2)))

    # Satterthwaite's sum trusts a few runs that agree by chance, so the runs' own error must be passed too.
    def tail(self, distance: float) -> float:
        return float(np.maximum(self.runs.tail(distance), (self.runs + self.patients).tail(distance)))

    def reach(self, probability: float) -> float:
        return float(np.maximum(self.runs.reach(probability), (self.runs + self.patients).reach(probability)))


@dataclass(frozen=True, kw_only=True)
class MatchedDifference(Difference):
    """``p_seeds`` is the paired t test over the runs, and ``interval`` a t interval over runs and patients.

    Attributes:
        pairs: the pairs of runs; 0 between two sets of masks that were not trained here.
        now, looks: the evidence of all pairs, and of as many as each of ``planned`` that has been reached.
        planned: the numbers of pairs at which the study tests.
    """

    pairs: int
    now: Look
    looks: Sequence[Look]
    planned: Sequence[int]

    @property
    def replicated(self) -> bool:
        return self.pairs != 1

    @property
    def p_joint(self) -> float:
        lean = math.copysign(1, self.difference)
        return self._over_looks([look.tail(lean * look.difference) for look in self.looks])

    def p_equivalent(self, margin: float) -> float:
        """All pairs must bear it out too, since an arm may gain seeds for another comparison after this was decided."""
        if self.n < _FEWEST_PATIENTS:
            return math.nan
        *tails, now = (look.tail(margin - abs(look.difference)) for look in (*self.looks, self.now))
        early = self._over_looks(tails) / 2 if min(tails, default=1) < 0.5 else min(tails, default=1)
        return float(np.maximum(early, now))

    def detectable(self, alpha: float) -> float:
        if 2.0 ** (1 - self.n) > alpha:
            return math.inf
        return _detectable(self.now, self.patient_error, alpha, last_level(alpha, self.planned))

    def to_settle(self, alpha: float, margin: float) -> tuple[int, int] | None:
        """About the further seeds and patients that would give a verdict with ``POWER``, if the estimates are true.

        Patients are asked for only where seeds alone will not do. ``None`` if neither is within reach.
        """
        seeds, runs, lasting = max(self.seeds), self.now.runs, self.now.patients
        if not self.replicated or self.n < 2:
            return None
        fixed = self.now.between_folds
        by_fold = fixed or self.pairs >= ENOUGH_FOLDS * seeds > 0
        chance = max(self.patient_error.variance - lasting.variance, 0)
        counts = range(seeds, max(seeds, _MOST_SEEDS) + 1) if self.pairs else [seeds]
        for most, times, count in itertools.product((4 * seeds + 10, math.inf), _MORE_PATIENTS, counts):
            n, more = math.ceil(self.n * times), count / seeds if self.pairs else 1
            if count > most or (times, more) == (1, 1) or n < _FEWEST_PATIENTS:
                continue
            look = Look(
                self.difference,
                Error(fixed + (runs.variance - fixed) / more, (runs.freedom + 1) * (1 if by_fold else more) - 1),
                Error(lasting.variance / times, lasting.freedom * times),
            )
            ranks = Error((lasting.variance + chance / more) / times, n - 1)
            shown = 2.0 ** (1 - n) <= alpha and abs(self.difference) >= _detectable(look, ranks, alpha, alpha)
            if shown or margin - abs(self.difference) >= look.reach(1 - alpha) + look.reach(POWER):
                return count - seeds, n - self.n
        return None

    def _over_looks(self, tails: Sequence[float]) -> float:
        return over_looks([min(2 * tail, 1) for tail in tails], self.planned) if self.replicated else math.nan


def matched_difference(
    arm: np.ndarray,
    baseline: np.ndarray,
    seeds: tuple[int, int],
    planned: Sequence[int] = (),
    folds: Sequence[str] = (),
) -> MatchedDifference | None:
    """Compare (runs, patients), row with row in the order of their seeds. ``None`` if they share no patient.

    An arm with 0 ``seeds`` was not trained here, and its one row stands against each of the other's. ``folds`` names
    each row's fold, if there are several.
    """
    arm, baseline = np.broadcast_arrays(arm, baseline)
    both = np.isfinite(arm) & np.isfinite(baseline)
    if not both.any():
        return None
    sides = [np.where(both, side, np.nan)[:, both.any(axis=0)] for side in (arm, baseline)]
    ours, theirs = (np.nanmean(side, axis=0) for side in sides)
    rows, patients = sides[0] - sides[1], ours - theirs
    pairs, difference = int(both.any(axis=1).sum()) if any(seeds) else 0, float(patients.mean())
    now = Look.over_folds(rows, folds) if pairs else Look(difference, _NO_NOISE, Error.of_mean(patients))
    planned = planned if pairs else ()
    looks = [Look.over_folds(rows[:size], folds[:size]) for size in planned if size < len(rows)]
    looks += [now] * (len(rows) in planned)
    p, lean = signed_rank(patients)
    sign = int(np.sign(difference)) if abs(difference) > ROUNDING else 0
    reach = Error.of_mean(patients).reach(0.975) if pairs == 1 else now.reach(0.975)
    trained = [side[both.any(axis=1)] for side, count in zip(sides, seeds, strict=True) if count and pairs > 1]
    return MatchedDifference(
        n=len(patients),
        seeds=seeds,
        means=(float(ours.mean()), float(theirs.mean())),
        difference=difference,
        interval=(difference - reach, difference + reach) if len(patients) > 1 else (math.nan, math.nan),
        p=p,
        p_seeds=float(np.minimum(2 * now.runs.tail(abs(difference) * abs(sign)), 1)) if pairs else math.nan,
        seed_interval=(difference - now.runs.reach(0.975), difference + now.runs.reach(0.975)),
        sign=sign if sign == lean else 0,
        noise_floor=math.sqrt(np.mean(list(map(_between_runs, trained)))) if trained else math.nan,
        patient_error=Error.of_mean(patients),
        seed_error=now.runs,
        pairs=pairs,
        now=now,
        looks=looks if planned else [now],
        planned=planned,
    )


def _detectable(look: Look, patients: Error, alpha: float, level: float) -> float:
    hurdles = look.reach(1 - level / 2), patients.reach(1 - alpha / 2) / EFFICIENCY**0.5
    return max(hurdles) + look.reach(POWER)


def _between_runs(scores: np.ndarray) -> float:
    """The variance between the means of one arm's runs on the same patients."""
    repeats = np.isfinite(scores).sum(axis=0).mean()
    shifts = np.nanmean(scores - np.nanmean(scores, axis=0), axis=1)
    return float((shifts**2).mean() * repeats / (repeats - 1)) if repeats > 1 else math.nan
