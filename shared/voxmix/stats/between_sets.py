"""Paired tests between sets of contours of the same patients."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from ..metrics.dvh import DELTA, DMEAN, NEAR_MAXIMUM, leading_measure
from ..metrics.pass_levels import Measured
from ..metrics.table import HEADLINE, METRICS
from .paired import holm, paired_difference

ALPHA = 0.05
MEAN = "mean"
#: The measures that are tested, with their headings. The dose's error is tested by its size.
TESTED = {key: METRICS[key].heading for key in (*HEADLINE, "shared_dice")}
TESTED |= {DELTA + dose.key: f"Absolute error in {dose.heading}" for dose in (NEAR_MAXIMUM, DMEAN)}


@dataclass(frozen=True)
class SetDifference:
    """A set minus its baseline, over ``n`` patients. The fields are the columns of ``comparisons.csv``.

    Attributes:
        verdict: ``better``, ``worse``, ``not shown``, or ``too few patients`` if no result could have been significant.
    """

    set: str
    baseline: str
    organ: str
    metric: str
    n: int
    difference: float
    ci_low: float
    ci_high: float
    p: float
    p_holm: float
    verdict: str


def compare_sets(sets: Mapping[str, Measured], patients: Mapping[str, str]) -> list[SetDifference]:
    """Test each set against each earlier one. A case that ``patients`` lacks is a patient of its own.

    Holm's correction covers all pairs and organs of one measure. The means over organs are a family of their own.
    The near-maximum dose is tested in serial organs only.
    """
    organs = list(dict.fromkeys(organ for measured in sets.values() for _, organ in measured))
    families = []
    for metric in TESTED:
        if metric == DELTA + NEAR_MAXIMUM.key:
            families.append((metric, {organ: [organ] for organ in organs if leading_measure(organ) == NEAR_MAXIMUM}))
        else:
            families += [(metric, {MEAN: organs})] * (len(organs) > 1) + [
                (metric, {organ: [organ] for organ in organs})
            ]
    results = []
    for metric, family in families:
        tests = []
        for (title, members), (baseline, name) in itertools.product(family.items(), itertools.combinations(sets, 2)):
            ours, theirs = by_patient(sets[name], sets[baseline], members, metric, patients)
            if paired := paired_difference(ours[None], theirs[None]):
                better = (paired.sign > 0) == (metric in METRICS and METRICS[metric].kind == "overlap")
                lean = "not shown" if not paired.sign else "better" if better else "worse"
                numbers = paired.n, paired.difference, *paired.interval, paired.p, paired.p
                tests.append(SetDifference(name, baseline, title, metric, *numbers, lean))
        for test, corrected in zip(tests, holm([test.p for test in tests]), strict=True):
            hopeless = 2.0 ** (1 - test.n) * len(tests) >= ALPHA
            verdict = test.verdict if corrected < ALPHA else "too few patients" if hopeless else "not shown"
            results.append(replace(test, p_holm=corrected, verdict=verdict))
    return results


def by_patient(
    ours: Measured, theirs: Measured, organs: Sequence[str], metric: str, patients: Mapping[str, str]
) -> np.ndarray:
    """Both sets' means for each patient, over those of the patient's contours for which both have a value."""
    pairs = defaultdict(list)
    for case, organ in (key for key in ours if key[1] in organs and key in theirs):
        value, other = ours[case, organ].get(metric), theirs[case, organ].get(metric)
        if value is not None and other is not None:
            pairs[patients.get(case, case).casefold()].append((abs(value), abs(other)))
    return np.array([[fmean(pair[side] for pair in of_patient) for of_patient in pairs.values()] for side in (0, 1)])
