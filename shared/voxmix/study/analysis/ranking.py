"""The arms' ranks by mean Dice on each data set, and over all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...stats.ranks import ranks, resampled_ranks
from .results import Results, Sample


@dataclass(frozen=True)
class Rank:
    """``low`` and ``high`` span 95% of the resamples, and ``first`` is the share of them that the arm leads."""

    rank: float
    low: float
    high: float
    first: float


def rank_arms(studies: Mapping[str, Results]) -> dict[tuple[str, str], dict[str, Rank]]:
    """By data set and scale. Two empty names give the mean rank, over the scales with all arms and then the sets."""
    arms = list(dict.fromkeys(arm for results in studies.values() for arm in results.arms))
    ranked, complete = {}, []
    for set_index, (name, results) in enumerate(studies.items()):
        with_all_arms = []
        for scale_index, scale in enumerate(results.scales):
            dice = results.dice(scale)
            samples = {arm: dice[arm] for arm in arms if arm in dice}
            if (scores := _paired_scores(list(samples.values()))) is not None:
                observed = ranks(np.array([sample.mean for sample in samples.values()]))
                drawn = np.vstack([observed, resampled_ranks(scores, set_index, scale_index)])
                ranked[name, scale] = _summary(list(samples), drawn)
                with_all_arms += [drawn] * (len(samples) == len(arms))
        if with_all_arms:
            complete.append(np.mean(with_all_arms, axis=0))
    if len(complete) == len(studies):
        ranked["", ""] = _summary(arms, np.mean(complete, axis=0))
    return ranked


def _paired_scores(samples: Sequence[Sample]) -> np.ndarray | None:
    """(arms, runs, patients), of the runs that all trained arms have."""
    trained = [set(sample.runs) for sample in samples if sample.runs]
    shared = sorted(set.intersection(*trained)) if trained else []
    if len(samples) < 2 or (trained and not shared):
        return None
    return np.array(np.broadcast_arrays(*(sample.rows(shared) for sample in samples)))


def _summary(arms: Sequence[str], drawn: np.ndarray) -> dict[str, Rank]:
    """The first row has the ranks that were observed, and the others those of the resamples."""
    resamples = drawn[1:][np.isfinite(drawn[1:]).all(axis=1)]
    low, high = np.quantile(resamples, [0.025, 0.975], axis=0, method="nearest")
    leads = np.isclose(resamples, resamples.min(axis=1, keepdims=True))
    first = (leads / leads.sum(axis=1, keepdims=True)).mean(axis=0)
    return {arm: Rank(*map(float, row)) for arm, *row in zip(arms, drawn[0], low, high, first, strict=True)}
