"""From a network's maps of nested regions to one score a class."""

import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor


def class_scores(logits: Tensor, regions: Sequence[Sequence[int]] = ()) -> Tensor:
    """The softmax; or, given each region's class numbers, scores whose largest is that of the innermost region found.

    A region is found where its sigmoid is above a half. The scores are linear in the sigmoids, so they may be blended,
    resampled and averaged like probabilities.
    """
    if not regions:
        return logits.float().softmax(1)
    scores = logits.new_zeros(len(logits), len(regions) + 1, *logits.shape[2:]).float()
    scores[:, _own_classes(regions)] = (logits.float().sigmoid() - 0.5).cumsum(1)
    return scores


def class_probabilities(scores: np.ndarray, regions: Sequence[Sequence[int]] = ()) -> np.ndarray:
    """From one scan's :func:`class_scores`: a class has the probability of its region, less that of the next inside."""
    if not regions:
        return scores
    order = [0, *_own_classes(regions)]
    within = np.minimum.accumulate((np.diff(scores[order], axis=0) + 0.5).clip(0, 1))
    probabilities = np.zeros_like(scores)
    probabilities[order] = -np.diff(within, axis=0, prepend=1, append=0)
    return probabilities


def _own_classes(regions: Sequence[Sequence[int]]) -> list[int]:
    return [min(set(outer) - set(inner)) for outer, inner in itertools.pairwise([*regions, ()])]
