"""Sliding-window inference as the thesis did it: evenly spread windows whose probabilities are blended."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import Tensor
from torch.nn import functional as F

from ..image.top_k import TopK
from ..image.volume import Box
from ..nets.outputs import class_scores, finest
from ..review.agreement import Agreement, MirrorVotes
from ..util.console import progress, say
from .logits import as_probabilities_, by_class
from .runtime import Runtime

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
        for along, length, part in zip(starts, patch, inner, strict=True):
            edges = sorted(
                {min(max(edge, part.start), part.stop) for start in along for edge in (start, start + length)}
            )
            pairs = list(itertools.pairwise(edges))
            self.spans.append(
                {start: [(low, high) for low, high in pairs if start <= low < start + length] for start in along}
            )
        self.depths = [Counter(itertools.chain(*spans.values())) for spans in self.spans]
        self.open: dict[tuple[Span, ...], tuple[Tensor, Tensor | None, int]] = {}  # sums, their classes, windows
        self.result: TopK | None = None

    def add(
        self, window: Box, dims: Sequence[int], logits: Tensor, weights: Tensor, scores: Callable, raw: bool = False
    ) -> None:
        """Add the (1, classes, d, h, w) ``logits`` of a window that was mirrored along ``dims``.

        With ``raw``, the ``scores`` are still logits. A class that did not wait then goes on from the least that did.
        """
        if self.result is None:
            self.result = TopK.background(logits.shape[1], [part.stop - part.start for part in self.inner])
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


#: MONAI Deploy and Label pass only tensors from one part to the next. Under these keys of a tensor's metadata, the
#: prepared image carries its focus to the inferer, and the probabilities carry the inferer's findings on.
FOCUS, FINDINGS = "voxmix_focus", "voxmix_findings"


def with_findings(item: Mapping[str, Any]) -> dict[str, Any]:
    """The item, with the findings that its ``pred`` carries, if any."""
    return {**getattr(item["pred"], "meta", {}).get(FINDINGS, {}), **item}


def window_starts(size: int, patch: int, overlap: float) -> list[int]:
    """The fewest windows that overlap by at least ``overlap``, spread evenly from one end to the other."""
    slack = max(size - patch, 0)
    count = math.ceil(slack / max(patch * (1 - overlap), 1)) + 1
    return np.linspace(0, slack, count).round().astype(int).tolist()


class SlidingWindows(Inferer):
    """Returns class probabilities for an input of any size.

    MONAI's own inferer steps by a fixed amount and blends logits, which gives other masks than the thesis's.

    Args:
        mirror_dims: spatial axes; the result is the mean over every combination of mirrorings along them.
        sigma: the blending Gaussian's standard deviation, as a share of the patch.
        batch_voxels: small windows go through the network together, up to this many voxels; by default few on a CPU
            and four of the thesis's patches on a GPU.
        device: where the result is summed; by default with the input, or on the host if it does not fit there.
        search: a :class:`Search`, which chooses the part of the input to cover; by default all of it.
        regions: if the network predicts overlapping regions, the class numbers of each. See :func:`class_scores`.
        window_scale: along each side that is longer than one voxel, a window may be this many patches long. Its
            ``overlap`` stays a share of the patch, which is all the context that training gave the network.
        painted: unless it is ``None``, logits are blended, as nnU-Net does. See :attr:`Plan.painted`.
        runtime: what runs the network on a CPU; by default torch in float32.
    """

    def __init__(
        self,
        patch_size: Sequence[int],
        overlap: float = 0.5,
        mirror_dims: Sequence[int] = (),
        sigma: float = 0.125,
        batch_voxels: int | None = None,
        device: str | torch.device | None = None,
        search: Any = None,
        regions: Sequence[Sequence[int]] = (),
        window_scale: float = 1,
        painted: Sequence[int] | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        self.patch_size, self.overlap, self.sigma, self.device = list(patch_size), overlap, sigma, device
        self.batch_voxels, self.search, self.regions, self.window_scale = batch_voxels, search, regions, window_scale
        self.painted, self.runtime = painted, runtime or Runtime()
        dims = [dim + 2 for dim in mirror_dims if self.patch_size[dim] > 1]
        self.flips = [list(chosen) for n in range(len(dims) + 1) for chosen in itertools.combinations(dims, n)]
        # Each scan gets a copy of this object, with its own values of these two.
        self._top_k, self._agreement = False, Agreement("mirroring")

    def passes(self, shape: Sequence[int]) -> int:
        """How many forward passes an input of this spatial shape takes."""
        return len(self.flips) * math.prod(map(len, self.sized_for(shape)._starts(shape)))

    def voxels(self, shape: Sequence[int]) -> int:
        """Those of all passes together."""
        return self.passes(shape) * math.prod(self.sized_for(shape).patch_size)

    def sized_for(self, shape: Sequence[int]) -> "SlidingWindows":
        """A copy whose ``patch_size`` is the window that an input of this spatial shape gets."""
        sized = copy.copy(self)
        sides = zip(self.patch_size, shape, strict=True)
        sized.patch_size = [
            1 if patch == 1 else min(max(patch, side), int(patch * self.window_scale)) for patch, side in sides
        ]
        sized.window_scale, sized.overlap = 1, self.overlap / self.window_scale
        return sized

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        bound = (lambda windows: network(windows, *args, **kwargs)) if args or kwargs else network
        scores, findings = self.predict(inputs, bound)
        return MetaTensor(scores, meta={FINDINGS: findings}) if isinstance(inputs, MetaTensor) else scores

    def predict(
        self, inputs: Tensor, network: Callable[..., Tensor], top_k: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """The probabilities, and what the search and the mirrored passes have found, as entries for the scan's item.

        With ``top_k``, which is for one scan, the probabilities are a list that holds its :class:`TopK`.
        """
        image, focus = inputs.as_subclass(Tensor), getattr(inputs, "meta", {}).get(FOCUS)

        def run(device: str | torch.device | None) -> tuple[Any, dict[str, Any]]:
            windows = self.sized_for(image.shape[2:])
            windows.device, windows._top_k, windows._agreement = device, top_k, Agreement("mirroring")
            with self.runtime.running(network, image, windows.patch_size, windows.passes(image.shape[2:])) as forward:
                scores, findings = (
                    self.search(image, forward, windows, focus) if self.search else (windows.cover(image, forward), {})
                )
            return scores, findings | ({} if windows._agreement.pairs is None else {"agreement": windows._agreement})

        try:
            return run(self.device)
        except torch.OutOfMemoryError:
            if self.device:
                raise
        # Only out here has the error let go of the first attempt's tensors.
        say("note: the GPU's memory is too small for this scan's probabilities, so they are summed on the host.")
        return run("cpu")

    def cover(self, image: Tensor, network: Callable[[Tensor], Tensor]) -> Any:
        """The probabilities of all of ``image``."""
        shape, scores = image.shape[2:], partial(class_scores, regions=self.regions)
        if self.painted is not None:
            scores = partial(by_class, painted=self.painted, classes=max(map(max, self.regions), default=0) + 1)
        lacking = [max(patch - side, 0) for patch, side in zip(self.patch_size, shape, strict=True)]
        inner = tuple(slice(gap // 2, gap // 2 + side) for gap, side in zip(lacking, shape, strict=True))
        if any(lacking):
            image = F.pad(image, [pad for gap in lacking[::-1] for pad in (gap // 2, gap - gap // 2)])
        tiles, result = Tiles(self._starts(shape), self.patch_size, inner, len(self.flips)), torch.empty(0)
        votes = MirrorVotes(self._agreement, self._starts(shape), self.patch_size, inner, len(self.flips))
        for batch in self._batches(image):
            logits = finest(network(torch.cat([image[:, :, *box].flip(dims) for box, dims, _ in batch])))
            views = (logits if self._top_k else scores(logits).to(self.device or image.device)).split(len(image))
            del logits
            for at, (box, dims, (wd, wh, ww)) in enumerate(batch):
                votes.add(box, dims, views[at])
                weights = wd[:, None, None] * wh[:, None] * (ww / len(self.flips))
                if self._top_k:
                    tiles.add(box, dims, views[at], weights, scores, self.painted is not None)
                    continue
                if not result.numel():
                    result = views[at].new_zeros(*views[at].shape[:2], *image.shape[2:])
                result[:, :, *box].addcmul_(views[at].flip(dims), weights)
            del views  # with many classes they are large, and the next pass needs the room
        if self.painted is not None and not self._top_k:
            as_probabilities_(result, self.painted)
        return [tiles.result] if self._top_k else result[:, :, *inner]

    def _batches(self, image: Tensor) -> Iterator[list[tuple[Box, list[int], tuple[Tensor, ...]]]]:
        """For each pass, the window, its mirroring and its weights along each axis."""
        shape, device = image.shape[2:], self.device or image.device
        # Per axis, each window's bell divided by the sum of all bells; their products add up to one everywhere.
        axes = []
        for side, patch, starts in zip(shape, self.patch_size, self._starts(shape), strict=True):
            bell = torch.exp(-0.5 * ((torch.arange(patch, device=device) - patch // 2) / (self.sigma * patch)) ** 2)
            cover = torch.stack([F.pad(bell, [start, side - patch - start]) for start in starts]).sum(0)
            axes.append([(slice(start, start + patch), bell / cover[start : start + patch]) for start in starts])
        windows = [tuple(zip(*window, strict=True)) for window in itertools.product(*axes)]
        passes = [(box, dims, weights) for box, weights in windows for dims in self.flips]
        size = max((self.batch_voxels or (2**18 if image.is_cpu else 2**22)) // math.prod(self.patch_size), 1)
        count = math.ceil(len(passes) / size)
        for at in progress(range(count), "windows", unit="batch", leave=False):
            yield passes[at * size : (at + 1) * size] if self._top_k else passes[at::count]

    def _starts(self, shape: Sequence[int]) -> list[list[int]]:
        return [window_starts(side, patch, self.overlap) for side, patch in zip(shape, self.patch_size, strict=True)]
