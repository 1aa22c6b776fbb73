"""Summing overlapping windows in tiles, each of which is reduced to its leading classes once its last window is in."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..data.volume import Box
from .leading import Leading
from .logits import as_probabilities_

Span = tuple[int, int]
#: Of more than twice this many classes, a voxel keeps this many while it waits for a later row of windows.
WAITING = 16


class Tiles:
    """The sum for one scan. Only the tiles of the present window need hold every class.

    The windows must come row by row along the last axis.

    Args:
        starts: along each axis, where the windows start in the padded scan.
        inner: the scan itself in the padded one.
        views: how often each window is added.
    """

    def __init__(self, starts: Sequence[Sequence[int]], patch: Sequence[int], inner: Box, views: int) -> None:
        self.inner, self.views = inner, views
        self.spans: list[dict[int, list[Span]]] = []  # along each axis, the tiles' sides by a window's start
        for own, length, part in zip(starts, patch, inner, strict=True):
            edges = sorted({min(max(edge, part.start), part.stop) for at in own for edge in (at, at + length)})
            pairs = list(itertools.pairwise(edges))
            self.spans.append({at: [(low, high) for low, high in pairs if at <= low < at + length] for at in own})
        self.depths = [Counter(itertools.chain(*spans.values())) for spans in self.spans]
        self.open: dict[tuple[Span, ...], tuple[Tensor, Tensor | None, int]] = {}  # sums, their classes, windows
        self.result: Leading | None = None

    def add(
        self, window: Box, dims: Sequence[int], logits: Tensor, weights: Tensor, scores: Callable, raw: bool = False
    ) -> None:
        """Add the (1, classes, d, h, w) ``logits`` of a window that was mirrored along ``dims``.

        With ``raw``, the ``scores`` are still logits. A class that did not wait then goes on from the least that did.
        """
        if self.result is None:
            self.result = Leading.background(logits.shape[1], [part.stop - part.start for part in self.inner])
        for tile in itertools.product(*(spans[part.start] for spans, part in zip(self.spans, window, strict=True))):
            box = _from(tile, window)
            mirrored = [
                slice(logits.shape[dim] - part.stop, logits.shape[dim] - part.start) if dim in dims else part
                for dim, part in enumerate(box, start=2)
            ]
            share = scores(logits[:, :, *mirrored]).to(weights.device)
            share = share.flip(dims) if dims else share
            total, classes, added = self.open.pop(tile) if tile in self.open else (torch.zeros_like(share), None, 0)
            if classes is not None:
                total = (torch.zeros_like(share) + (total.amin(1, True) if raw else 0)).scatter_(
                    1, classes.long(), total
                )
            total.addcmul_(share, weights[box])
            d, h, w = (depths[span] for depths, span in zip(self.depths, tile, strict=True))
            if (added := added + 1) == d * h * w * self.views:
                self.result[:, *_from(tile, self.inner)] = (as_probabilities_(total) if raw else total)[0]
            elif added % (w * self.views) or total.shape[1] <= 2 * WAITING:
                self.open[tile] = total, None, added
            else:
                total, classes = total.topk(WAITING, dim=1, sorted=False)
                self.open[tile] = total, classes.short(), added


def _from(tile: Sequence[Span], origin: Box) -> Box:
    return tuple(slice(low - part.start, high - part.start) for (low, high), part in zip(tile, origin, strict=True))
