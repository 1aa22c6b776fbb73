"""Probabilities of many classes in a large scan, kept as each voxel's few likeliest, and worked on block by block."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .volume import Box, reorient

if TYPE_CHECKING:
    from ..transforms.plan import Plan

#: How many classes a voxel keeps, once the probabilities of all would take more than ``MAX_BYTES``.
KEPT, MAX_BYTES = 4, 2**30
BLOCK = 48


def too_large(plan: "Plan", shape: Sequence[int]) -> bool:
    """Whether :class:`TopK` should stand for the probabilities of a prepared scan of this spatial shape."""
    classes = not (plan.regions or plan.region_order)
    return classes and plan.out_channels > 2 * KEPT and 4 * plan.class_count * math.prod(shape) > MAX_BYTES


@dataclass(frozen=True, eq=False)
class TopK:
    """Stands for an array of (classes, d, h, w) probabilities, of which ``[:, d, h, w]`` reads and writes a box.

    The classes that a voxel does not keep share what is left of 1 evenly.

    Attributes:
        classes, probabilities: (``KEPT``, d, h, w), the likeliest first.
    """

    count: int
    classes: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def background(cls, count: int, shape: Sequence[int]) -> "TopK":
        probabilities = np.zeros((KEPT, *shape), np.float32)  # NumPy's zeros take no memory until they are written
        probabilities[0] = 1
        return cls(count, np.zeros(probabilities.shape, np.min_scalar_type(count - 1)), probabilities)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self.classes.shape[1:])

    def __getitem__(self, index: Box) -> np.ndarray:
        classes, probabilities = self.classes[index], self.probabilities[index]
        full = np.empty((self.count, *classes.shape[1:]), np.float32)
        full[:] = ((1 - probabilities.sum(axis=0)) / (self.count - KEPT)).clip(0, probabilities[-1])
        for rank in reversed(range(KEPT)):  # unwritten voxels name the background at every rank
            np.put_along_axis(full, classes[rank, None], probabilities[rank, None], axis=0)
        return full

    def __setitem__(self, index: Box, given: "np.ndarray | Tensor | TopK") -> None:
        if isinstance(given, TopK):
            self.probabilities[index], self.classes[index] = given.probabilities, given.classes
        else:
            probabilities, classes = torch.as_tensor(given).topk(KEPT, dim=0)
            self.probabilities[index], self.classes[index] = probabilities.cpu().numpy(), classes.cpu().numpy()


Scores = np.ndarray | TopK


def on_host(scores: Tensor | TopK) -> Scores:
    return scores if isinstance(scores, TopK) else np.asarray(scores.detach().cpu())


def winners(scores: Tensor | TopK) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's likeliest class, and its probability."""
    if isinstance(scores, TopK):
        return scores.classes[0], scores.probabilities[0]
    probabilities, classes = scores.detach().max(0)
    return classes.cpu().numpy(), probabilities.cpu().numpy()


def turned(scores: Scores, source: str, target: str) -> Scores:
    if isinstance(scores, TopK):
        classes = reorient(scores.classes, source, target)
        return TopK(scores.count, classes, reorient(scores.probabilities, source, target))
    return reorient(scores, source, target)


def blocks(matrices: Sequence[np.ndarray], within: Box, side: float = BLOCK) -> Iterator[tuple[Box, Box, list]]:
    """Split a resampling to the box ``within``: each target box, the source box that it needs, and their matrices.

    Neither box is much longer than ``side``.
    """
    axes = []
    for matrix, part in zip(matrices, within, strict=True):
        step = max(int(min(side, side * matrix.shape[0] / matrix.shape[1], len(matrix))), 1)
        targets = [slice(start, min(start + step, part.stop)) for start in range(part.start, part.stop, step)]
        used = [np.flatnonzero(matrix[target].any(axis=0)) for target in targets]
        sources = [slice(columns[0], columns[-1] + 1) for columns in used]
        axes.append(list(zip(targets, sources, strict=True)))
    for pairs in itertools.product(*axes):
        target, source = zip(*pairs, strict=True)
        yield target, source, [matrix[pair] for matrix, pair in zip(matrices, pairs, strict=True)]
