"""The forms in which networks return their logits, and the way from overlapping regions to one score per class."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

Outputs = Tensor | Sequence[Tensor]


def heads(outputs: Outputs) -> Sequence[Tensor]:
    """Each head's logits, the finest first. MONAI's DynUNet stacks them along a second axis; nnU-Net's give a list."""
    if isinstance(outputs, Tensor):
        return outputs.unbind(1) if outputs.ndim == 6 else [outputs]
    return outputs


def finest(outputs: Outputs) -> Tensor:
    return heads(outputs)[0]


def class_scores(logits: Tensor, regions: Sequence[Sequence[int]] = ()) -> Tensor:
    """The softmax; or, given each region's class numbers, scores whose largest is of the class that fits the maps best.

    A class scores by how far the sigmoids of its regions are above a half. That is linear in the sigmoids, so scores
    may be blended, resampled and averaged like probabilities. Of classes in the same regions, the first listed wins.
    """
    if not regions:
        return logits.float().softmax(1)
    margins = logits.float().sigmoid() - 0.5
    scores = margins.new_full((len(logits), max(map(max, regions)) + 1, *logits.shape[2:]), -1)
    for membership, index in _classes(regions).items():
        scores[:, index] = margins[:, sorted(membership)].sum(1)
    return scores


def class_probabilities(scores: np.ndarray, regions: Sequence[Sequence[int]] = ()) -> np.ndarray:
    """From one scan's :func:`class_scores`: a class has the probability of its regions, less that of those inside."""
    if not regions:
        return scores
    classes = sorted(_classes(regions).items(), key=lambda item: len(item[0]))
    probabilities = np.zeros_like(scores)
    for membership, index in classes:  # first, the probability of lying in all of a class's regions
        probabilities[index] = 1
        for outer, other in classes:
            if outer < membership and not any(outer < between < membership for between, _ in classes):
                # The sigmoid of the one further region; of several, the least probability of all at once.
                further = scores[index] - scores[other] + 1 - len(membership - outer) / 2
                probabilities[index] = np.minimum(probabilities[index], further.clip(0, probabilities[other]))
    for membership, index in reversed(classes):
        inside = sum(probabilities[other] for inner, other in classes if inner > membership)
        probabilities[index] = (probabilities[index] - inside).clip(0)
    return probabilities / probabilities.sum(axis=0)


def _classes(regions: Sequence[Sequence[int]]) -> dict[frozenset[int], int]:
    """The class that a voxel gets, by the regions that it lies in."""
    classes: dict[frozenset[int], int] = {frozenset(): 0}
    for index in (index for members in regions for index in members):
        classes.setdefault(frozenset(number for number, members in enumerate(regions) if index in members), index)
    return classes
