"""Which mirrorings would turn one label into another."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from .survey import Survey

#: Each anatomical axis, and the direction in which its index grows once a scan is oriented.
AXES = {"left-right": "R", "anterior-posterior": "A", "superior-inferior": "S"}

_WORDS = {
    "left-right": r"l|r|lt|rt|li|re|sx|dx|sn|ds|sin|dex|gauche|droite?|\w*(left|right)\w*"
    r"|(link|recht|sinist|dext|destr|izq|derech|esquerd|direit)\w*",
    "anterior-posterior": r"ant|post|(anterior|posterior|ventral|dorsal)\w*|front|back",
    "superior-inferior": r"sup|inf|(superior|inferior|cranial|caudal)\w*|upper|lower",
}


def sided_axes(labels: Mapping[int, str], surveys: Sequence[Survey]) -> dict[str, str]:
    """The axes along which scans must not be mirrored, each with its reason.

    A name can give a label a side. So can the data, whatever the names: two labels of like size that lie side by
    side, the same way round in nearly every case.
    """
    found = {}
    for axis, pattern in _WORDS.items():
        for name in labels.values():
            words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())
            if any(re.fullmatch(pattern, word) for word in words):
                found[axis] = f"the label '{name}' names a direction"
                break
    if "left-right" not in found and (pair := _lateral_pair(labels, surveys)):
        found["left-right"] = f"'{labels[pair[0]]}' and '{labels[pair[1]]}' lie side by side like a left and a right"
    return found


def _lateral_pair(labels: Mapping[int, str], surveys: Sequence[Survey]) -> tuple[int, int] | None:
    cases = [{organ.value: organ for organ in survey.organs} for survey in surveys]
    gaps = {}
    for first, second in itertools.combinations(labels, 2):
        both = [(organs[first], organs[second]) for organs in cases if first in organs and second in organs]
        if both:
            offset = np.array([np.subtract(one.centre, other.centre) for one, other in both])
            beside = np.sign(offset[:, 2]) * (np.abs(offset).argmax(axis=1) == 2)
            size_ratio = np.median([one.voxels / other.voxels for one, other in both])
            if abs(beside.mean()) >= 0.8 and 0.5 <= size_ratio <= 2:
                gaps[first, second] = abs(offset[:, 2].mean())
    return max(gaps, key=gaps.__getitem__, default=None)
