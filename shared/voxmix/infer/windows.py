"""Sliding-window inference as the thesis did it: evenly spread windows whose probabilities are blended."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from torch import Tensor
from torch.nn import functional as F

from ..console import progress
from ..nets.outputs import finest
from ..nets.regions import class_scores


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
        device: where the result is summed; by default with the input. ``cpu`` spares a GPU's memory.
        search: a :class:`Search`, which chooses the part of the input to cover; by default all of it.
        regions: if the network predicts overlapping regions, the class numbers of each. See :func:`class_scores`.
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
    ) -> None:
        self.patch_size, self.overlap, self.sigma, self.device = list(patch_size), overlap, sigma, device
        self.batch_voxels, self.search, self.regions = batch_voxels, search, regions
        dims = [dim + 2 for dim in mirror_dims if patch_size[dim] > 1]
        self.flips = [list(chosen) for n in range(len(dims) + 1) for chosen in itertools.combinations(dims, n)]

    def passes(self, shape: Sequence[int]) -> int:
        """How many forward passes an input of this spatial shape takes."""
        return len(self.flips) * math.prod(map(len, self._starts(shape)))

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        def bound(views: Tensor) -> Tensor:
            return network(views, *args, **kwargs)

        image = inputs.as_subclass(Tensor)
        return self.search(image, bound, self) if self.search else self.cover(image, bound)

    def cover(self, image: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        """The probabilities of all of ``image``."""
        shape, device = image.shape[2:], self.device or image.device
        lacking = [max(patch - side, 0) for patch, side in zip(self.patch_size, shape, strict=True)]
        if any(lacking):
            image = F.pad(image, [pad for gap in lacking[::-1] for pad in (gap // 2, gap - gap // 2)])

        # Per axis, each window's bell divided by the sum of all bells; their products add up to one everywhere.
        windows = []
        for side, patch, starts in zip(image.shape[2:], self.patch_size, self._starts(shape), strict=True):
            bell = torch.exp(-0.5 * ((torch.arange(patch, device=device) - patch // 2) / (self.sigma * patch)) ** 2)
            cover = torch.stack([F.pad(bell, [start, side - patch - start]) for start in starts]).sum(0)
            windows.append([(slice(start, start + patch), bell / cover[start : start + patch]) for start in starts])

        passes: list[Any] = list(itertools.product(*windows, self.flips))
        voxels = self.batch_voxels or (2**18 if image.is_cpu else 2**22)
        batches = math.ceil(len(passes) / max(voxels // math.prod(self.patch_size), 1))
        result = torch.empty(0)
        for first in progress(range(batches), "windows", unit="batch", leave=False):
            batch = passes[first::batches]
            views = torch.cat([image[:, :, d, h, w].flip(dims) for (d, _), (h, _), (w, _), dims in batch])
            probabilities = class_scores(finest(network(views)), self.regions).to(device)
            if not result.numel():
                result = probabilities.new_zeros(len(image), probabilities.shape[1], *image.shape[2:])
            for ((d, wd), (h, wh), (w, ww), dims), view in zip(batch, probabilities.split(len(image)), strict=True):
                result[:, :, d, h, w].addcmul_(
                    view.flip(dims), wd[:, None, None] * wh[:, None] * (ww / len(self.flips))
                )
        d, h, w = (slice(gap // 2, gap // 2 + side) for gap, side in zip(lacking, shape, strict=True))
        return result[:, :, d, h, w]

    def _starts(self, shape: Sequence[int]) -> list[list[int]]:
        return [window_starts(side, patch, self.overlap) for side, patch in zip(shape, self.patch_size, strict=True)]
