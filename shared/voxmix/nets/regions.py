"""From a network's maps of nested regions to one score a class."""

import itertools
from collections.abc import Sequence

from torch import Tensor


def class_scores(logits: Tensor, regions: Sequence[Sequence[int]] = ()) -> Tensor:
    """The softmax; or, given each region's class numbers, scores whose largest is that of the innermost region found.

    A region is found where its sigmoid is above a half. The scores are linear in the sigmoids, so they may be blended,
    resampled and averaged like probabilities.
    """
    if not regions:
        return logits.float().softmax(1)
    scores = logits.new_zeros(len(logits), len(regions) + 1, *logits.shape[2:]).float()
    own = [min(set(outer) - set(inner)) for outer, inner in itertools.pairwise([*regions, ()])]
    scores[:, own] = (logits.float().sigmoid() - 0.5).cumsum(1)
    return scores
