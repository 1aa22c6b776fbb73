"""The geometry of box-and-point strips, in per cent of their width. The page draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_DISTANCE_TICKS = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)


@dataclass(frozen=True)
class Scale:
    """An axis from its first tick to its last. ``compressed`` is log(1 + x), which fits 0 beside a penalty."""

    ticks: tuple[float, ...]
    compressed: bool = False

    def place(self, value: float) -> float:
        low, high, at = (math.log1p(x) if self.compressed else x for x in (self.ticks[0], self.ticks[-1], value))
        return round(100 * (at - low) / (high - low), 1)


@dataclass(frozen=True)
class Strip:
    """The five-number summary, and each value as (place, height from 0 to 1)."""

    quartiles: list[float]
    points: list[tuple[float, float]]


def fraction_scale(values: Sequence[float]) -> Scale:
    """Up to 1, from the highest round number that leaves no value out."""
    low = next(start for start in (0.9, 0.75, 0.5, 0.0) if min(values, default=0) >= start)
    return Scale(tuple(np.linspace(low, 1, 6).round(2).tolist()))


def distance_scale(values: Sequence[float]) -> Scale:
    largest = max([*values, 2])
    top = next((tick for tick in _DISTANCE_TICKS if tick >= largest), math.ceil(largest))
    below = [tick for tick in _DISTANCE_TICKS if tick < top]
    if len(below) > 7:
        below = [tick for tick in (0, 2, 5, 20, 100) if tick < top / 2]
    return Scale((*below, top), compressed=True)


def strip(values: Sequence[float], scale: Scale) -> Strip:
    # Steps of the golden ratio scatter the points evenly, and the same way every time.
    points = [(scale.place(value), (0.5 + 0.618034 * index) % 1) for index, value in enumerate(values)]
    return Strip([scale.place(value) for value in np.percentile(values, (0, 25, 50, 75, 100))], points)
