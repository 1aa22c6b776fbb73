"""Telling apart the phases of a series that covers its slices several times, as 4D-CT does."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from pydicom import Dataset

from .reading import text

#: What may tell phases apart, the most telling first, and its unit. In free text, only a percentage counts.
PHASE_KEYWORDS = {
    "NominalPercentageOfRespiratoryPhase": "%",
    "NominalPercentageOfCardiacPhase": "%",
    "SeriesDescription": "%",
    "ImageComments": "%",
    "TemporalPositionIdentifier": "",
    "TemporalPositionIndex": "",
    "TriggerTime": "",
    "EchoNumbers": "",
    "AcquisitionNumber": "",
    "FrameAcquisitionNumber": "",
}
_PERCENTAGE = re.compile(r"(?<![\d.,])(\d{1,3}(?:[.,]\d+)?) ?%")


def phase_marks(header: Dataset) -> tuple[float | None, ...]:
    """An image's number for each of ``PHASE_KEYWORDS``."""
    return tuple(_mark(header, keyword) for keyword in PHASE_KEYWORDS)


def _mark(header: Dataset, keyword: str) -> float | None:
    with suppress(Exception):  # a sloppy value here must not cost a scan that has no phases
        value = text(header, keyword)
        if keyword in ("SeriesDescription", "ImageComments"):
            value = _PERCENTAGE.findall(value)[-1].replace(",", ".")
        return float(value) if np.isfinite(float(value)) else None
    return None


def find_phases(heights: np.ndarray, marks: Sequence[Sequence[float | None]]) -> dict[str, list[int]]:
    """The indices of each phase's images, by its name. Nothing, unless most places have several images."""
    order = np.argsort(heights)
    places = np.empty(len(heights), int)
    places[order] = np.cumsum(np.diff(heights[order], prepend=heights[order[0]]) >= 0.01)
    if np.median(np.bincount(places)) < 2:
        return {}
    for values, unit in zip(zip(*marks, strict=True), PHASE_KEYWORDS.values(), strict=False):
        groups = defaultdict(list)
        for index, value in enumerate(values):
            groups[value].append(index)
        apart = all(len(set(places[group])) == len(group) for group in groups.values())
        if None not in groups and apart and 2 * max(map(len, groups.values())) > places.max() + 1:
            return {f"{value:.10g}{unit}": groups[value] for value in sorted(groups)}
    return {}


def is_phase(name: str, wanted: object) -> bool:
    """Whether ``wanted``, such as 50, "50.0" or "50 %", means the phase ``name``."""
    try:
        return float(name.rstrip("%")) == float(str(wanted).replace(",", ".").rstrip("% "))
    except ValueError:
        return False
