"""Testing again after each new seed, at the error rate of a single test."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import special

_STUDIES = 200_000
_LEVELS = np.geomspace(1e-3, 0.9, 12)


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
