"""How often the test of ``compare --margins`` says "no worse", in simulated patients.

Losses have a standard deviation of 1. The first table has the error rate, where the true mean loss equals the margin.
The second has the power, where it is half or one standard deviation below.
"""

from collections.abc import Callable

import numpy as np

from voxmix.stats.between_sets import ALPHA
from voxmix.stats.margins import p_below
from voxmix.util.console import columns

TRIALS, PATIENTS = 4000, (5, 8, 12, 25, 50, 100)
random = np.random.default_rng(0)


def failing(share: float, size: tuple[int, int]) -> np.ndarray:
    """That share of patients lose ten times the others' spread."""
    losses = random.normal(size=size) + 10 * ((random.random(size) < share) - share)
    return losses / (1 + 100 * share * (1 - share)) ** 0.5


def log_normal(size: tuple[int, int]) -> np.ndarray:
    return (random.lognormal(size=size) - np.e**0.5) / (np.e**2 - np.e) ** 0.5


SHAPES: dict[str, Callable[[tuple[int, int]], np.ndarray]] = {
    "normal": lambda size: random.normal(size=size),
    "heavy tails (t, 3)": lambda size: random.standard_t(3, size) / 3**0.5,
    "exponential": lambda size: random.exponential(size=size) - 1,
    "log-normal": log_normal,
    "log-normal gains": lambda size: -log_normal(size),
    "failures in 30%": lambda size: failing(0.3, size),
    "failures in 10%": lambda size: failing(0.1, size),
}


def row(title: str, shape: str, margin: float) -> list[str]:
    samples = (SHAPES[shape]((TRIALS, count)) for count in PATIENTS)
    return [title, *(f"{np.mean([p_below(trial, margin) < ALPHA for trial in trials]):.1%}" for trials in samples)]


if __name__ == "__main__":
    print(columns([["error, by patients", *map(str, PATIENTS)], *(row(shape, shape, 0) for shape in SHAPES)]))
    powers = [row(f"margin of {margin} SD", "normal", margin) for margin in (0.5, 1, 2)]
    print(columns([["power, by patients", *map(str, PATIENTS)], *powers]))
