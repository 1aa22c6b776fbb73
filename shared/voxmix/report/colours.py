"""The colours of organs and the greys of scans, in every picture."""

import itertools
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_COLOURS = (
    *("#ff6b5e", "#f5c518", "#35c5f0", "#5fd35f", "#d083ff", "#ff9d33", "#ff7fc4", "#2fd6b5"),
    *("#7d96ff", "#b9d932", "#c9925e", "#a9c7d9", "#e0407b", "#2f9e6e", "#f0b9a0"),
)
_SOFT_TISSUE_HU = (-160.0, 240.0)


def organ_colours(labels: Iterable[T]) -> dict[T, str]:
    return dict(zip(labels, itertools.cycle(_COLOURS), strict=False))


def display_window(image: np.ndarray, near_organs: np.ndarray) -> tuple[float, float]:
    """Soft tissue for a CT, known by air near −1000 or below and tissue near 0; else the range near the organs."""
    sample = image[::2, ::2, ::2]
    if sample.min() < -800 and np.mean((near_organs > _SOFT_TISSUE_HU[0]) & (near_organs < _SOFT_TISSUE_HU[1])) > 0.2:
        return _SOFT_TISSUE_HU
    low, high = np.percentile(near_organs, (0.5, 99.5))
    return float(low), float(high if high > low else low + 1)
