"""Ranking arms, and how the ranks would move with other patients and other runs."""

import numpy as np
from scipy import stats

from .paired import RESAMPLES


def ranks(means: np.ndarray) -> np.ndarray:
    """Along the last axis. The highest mean has rank 1, and equal ones share their ranks' mean."""
    return stats.rankdata(-means, axis=-1)


def resampled_ranks(scores: np.ndarray, patient_seed: int, run_seed: int) -> np.ndarray:
    """From (arms, runs, patients) to (resamples, arms). All arms get the same draws of runs and of patients.

    A resample in which an arm has no score is all NaN.
    """
    _, runs, patients = scores.shape
    of_run = np.random.default_rng([patient_seed, run_seed, 1]).multinomial(runs, [1 / runs] * runs, RESAMPLES)
    of_patient = np.random.default_rng(patient_seed).multinomial(patients, [1 / patients] * patients, RESAMPLES)
    # Each patient weighs 1, shared among their runs. A fold that is drawn twice thus counts twice.
    shares = np.isfinite(scores) / np.maximum(np.isfinite(scores).sum(1, keepdims=True), 1)
    total, weight = ((of_run @ values * of_patient).sum(-1) for values in (shares * np.nan_to_num(scores), shares))
    with np.errstate(invalid="ignore"):
        return ranks((total / weight).T)
