"""How well an ensemble's members, or a network's mirrored passes, agree on each organ: their pairwise Dice."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..image.volume import Box

_CHUNK = 2**20


class Agreement:
    """Counts the pairs of classes that any two voters give one voxel. ``basis`` says who the voters are."""

    def __init__(self, basis: str) -> None:
        self.basis = basis
        self.pairs: np.ndarray | None = None

    def add(self, maps: Sequence[np.ndarray], count: int) -> None:
        """Add the voters' maps of ``count`` classes for the same part of a scan."""
        pairs = np.zeros((count, count), np.int64) if self.pairs is None else self.pairs
        maps, couples = [classes.ravel() for classes in maps], list(itertools.combinations(range(len(maps)), 2))
        for start in range(0, maps[0].size, _CHUNK):
            votes = np.stack([classes[start : start + _CHUNK] for classes in maps])
            low, high = votes.min(axis=0), votes.max(axis=0)
            pairs += np.diag(np.bincount(low[(low == high) & (low > 0)], minlength=count)) * len(couples)
            split = votes[:, low != high].astype(np.intp)
            for voter, other in couples:
                pairs += np.bincount(split[voter] * count + split[other], minlength=count**2).reshape(count, count)
        self.pairs = pairs

    def dice(self, classes: Sequence[int]) -> float | None:
        """The Dice of the union of ``classes``, with the voxels of all pairs of voters pooled."""
        assert self.pairs is not None
        sizes = self.pairs[classes, :].sum() + self.pairs[:, classes].sum()
        return float(2 * self.pairs[np.ix_(classes, classes)].sum() / sizes) if sizes else None


class MirrorVotes:
    """Hands each window's mirrored passes to an :class:`Agreement`. A voxel counts once, in the nearest window.

    The other arguments are those of :class:`Tiles`.
    """

    def __init__(
        self, agreement: Agreement, starts: Sequence[Sequence[int]], patch: Sequence[int], inner: Box, views: int
    ) -> None:
        self.agreement, self.views = agreement, views
        self.cores: list[dict[int, slice]] = []
        for along, length, part in zip(starts, patch, inner, strict=True):
            edges = [
                part.start,
                *((start + following + length) // 2 for start, following in itertools.pairwise(along)),
                part.stop,
            ]
            spans = zip(along, itertools.pairwise(edges), strict=True)
            self.cores.append({at: slice(low - at, high - at) for at, (low, high) in spans})
        self.waiting: dict[tuple[int, ...], list[Tensor]] = {}

    def add(self, window: Box, dims: Sequence[int], scores: Tensor) -> None:
        """Add the (1, classes, d, h, w) ``scores`` of a window that was mirrored along ``dims``."""
        if self.views < 2:
            return
        corner, count = tuple(part.start for part in window), scores.shape[1]
        core = [cores[start] for cores, start in zip(self.cores, corner, strict=True)]
        for dim in dims:
            core[dim - 2] = slice(scores.shape[dim] - core[dim - 2].stop, scores.shape[dim] - core[dim - 2].start)
        classes = scores[:1, :, *core].max(1, keepdim=True).indices.short()
        self.waiting.setdefault(corner, []).append(classes.flip(list(dims)))
        if len(self.waiting[corner]) == self.views:
            self.agreement.add(list(torch.cat(self.waiting.pop(corner)).cpu().numpy()), count)
