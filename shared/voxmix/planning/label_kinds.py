"""Telling organs from what may be lesions, by the training labels and their names.

A tumour can be single, of steady size and in every training case, and the next patient can still have two. So a label
may be a lesion until something shows that it is an organ: its name, or a neighbour with which it forms one body.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ..dataset.label_words import has_lesion_name, has_organ_name
from ..dataset.survey import Survey

#: It takes so many cases to show that a label is one piece of steady size, unless it has an organ's name.
_FEWEST_CASES = 4
_MOST = 0.8
#: An organ's largest piece holds this share of it, in this share of the cases.
_WHOLE, _NEARLY_ALL = 0.9, 0.95
#: The most by which an organ's volume varies, as the standard deviation of its logarithm.
_STEADY = 1.0
#: Two organs form one body if they touch in this share of all cases, and neither is over so many times the other.
_TOUCHING, _SIZE_RATIO = 0.9, 4


def whole_organs(labels: Mapping[int, str], surveys: Sequence[Survey]) -> list[list[int]]:
    """The values of the labels that are organs of one piece. Those that form one body share a list."""
    if any(survey.ignored for survey in surveys):  # another piece may lie where nobody looked
        return []
    volumes = {
        value: volume
        for value, name in labels.items()
        if not has_lesion_name(name) and (volume := _steady_volume(surveys, value, has_organ_name(name)))
    }
    neighbours = [{organ.value: organ.neighbours for organ in survey.organs} for survey in surveys]
    bodies = DisjointSet(volumes)
    for first, second in itertools.combinations(volumes, 2):
        is_comparable = 1 / _SIZE_RATIO <= volumes[first] / volumes[second] <= _SIZE_RATIO
        if is_comparable and np.mean([second in case.get(first, ()) for case in neighbours]) >= _TOUCHING:
            bodies.merge(first, second)
    return [body for body in sorted(map(sorted, bodies.subsets())) if len(body) > 1 or has_organ_name(labels[body[0]])]


def possible_lesions(labels: Mapping[int, str], surveys: Sequence[Survey]) -> list[int]:
    """The values of the labels that nothing shows to be organs."""
    organs = {value for body in whole_organs(labels, surveys) for value in body}
    named = {value for value, name in labels.items() if has_organ_name(name) and not _is_scattered(surveys, value)}
    return [value for value in labels if value not in organs | named]


def usual_labels(labels: Mapping[int, str], surveys: Sequence[Survey]) -> list[int]:
    """The values of the labels that nearly every case has, apart from those with a lesion's name."""
    counts = Counter(organ.value for survey in surveys for organ in survey.organs)
    common = [value for value in labels if counts[value] >= max(_MOST * len(surveys), 1)]
    return [value for value in common if not has_lesion_name(labels[value])]


def _is_scattered(surveys: Sequence[Survey], value: int) -> bool:
    """Whether a label is often in more pieces than a pair. Metastases may be named after their site, as ``bone``."""
    pieces = [organ.pieces for survey in surveys for organ in survey.organs if organ.value == value]
    return 2 * sum(count > 2 for count in pieces) >= len(pieces) > 0


def _steady_volume(surveys: Sequence[Survey], value: int, is_named: bool) -> float | None:
    """A label's median volume in mm³, if it is one piece of steady size."""
    cases = [(survey, organ) for survey in surveys for organ in survey.organs if organ.value == value]
    if len(cases) < (1 if is_named else _FEWEST_CASES):
        return None
    volumes = [organ.voxels * math.prod(survey.spacing) for survey, organ in cases]
    is_whole = np.mean([organ.largest_piece >= _WHOLE for _, organ in cases]) >= _NEARLY_ALL
    split = sum(organ.pieces > 1 for _, organ in cases)
    has_satellites = 2 * split >= len(cases) and split >= min(len(cases), 2)  # one case of two may be a slip of the pen
    is_steady = np.std(np.log(volumes)) <= _STEADY
    return float(np.median(volumes)) if is_whole and is_steady and not has_satellites else None


def coarsest_spacing(labels: Mapping[int, str], surveys: Sequence[Survey], usual: np.ndarray) -> np.ndarray:
    """The largest voxel that keeps every possible lesion, in mm along S, A and R.

    For the sake of a speck, which may be a slip of the pen, it is never finer than the ``usual`` spacing.
    """
    values = possible_lesions(labels, surveys)
    drawn = [survey for survey in surveys if survey.ignored < 0.5]  # a scribble is no lesion
    lesions = [organ for survey in drawn for organ in survey.organs if organ.value in values]
    limits = [organ.kept_by for organ in lesions if organ.kept_by]
    limits += [np.maximum(organ.specks_kept_by, usual) for organ in lesions if organ.specks_kept_by]
    return np.min([[math.inf] * 3, *limits], axis=0)
