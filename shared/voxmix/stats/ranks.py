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
    with np.errstate(invalid="ignore"):
        values = (of_run @ np.nan_to_num(scores)) / (of_run @ np.isfinite(scores))
        weights = of_patient * np.isfinite(values)
        return ranks(((weights * np.nan_to_num(values)).sum(-1) / weights.sum(-1)).T)
