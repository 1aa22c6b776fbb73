"""Convolution of channels-last tokens without gradients, a slab at a time, in the form that suits the shapes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .pieces import slab_ranges, slices_at_once
from .winograd import WINOGRAD_CHANNELS, is_same_size, pays_for_transform, winograd_slabs


def output_shape(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> list[int]:
    axes = zip(x.shape[1:4], weight.shape[2:], stride, padding, strict=True)
    return [len(x), *((side + 2 * pad - taps) // step + 1 for side, taps, step, pad in axes), len(weight)]


def convolved_slabs(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Sequence[int], padding: Sequence[int]
) -> Iterator[Tensor]:
    """The result's slabs in memory order."""
    if is_same_size(weight, stride, padding) and x.shape[-1] >= WINOGRAD_CHANNELS and pays_for_transform(x[:1]):
        yield from winograd_slabs(x, weight, bias)
        return
    b, d, h, w, channels = output_shape(x, weight, stride, padding)
    few_tokens = b * d * h * w <= 2 * channels
    by_columns = few_tokens or not torch.backends.mkldnn.is_available()
    if not by_columns:
        weight = weight.contiguous(memory_format=torch.channels_last_3d)
    # Each slab reorders the weights and reads its neighbours' edges, so these slabs are larger than other pieces.
    slices = max(4 * slices_at_once(h * w * channels), -(-16 * channels // (h * w)))
    for samples, start, stop in slab_ranges(b, d, slices):
        first, end = start * stride[0] - padding[0], (stop - 1) * stride[0] - padding[0] + weight.shape[2]
        if (start, stop) == (0, d):
            slab, around = x[samples], padding
        else:
            slab, around = x[samples, max(first, 0) : end], (0, *padding[1:])
            if first < 0 or end > x.shape[1]:
                slab = F.pad(slab, [0, 0, 0, 0, 0, 0, max(-first, 0), max(end - x.shape[1], 0)])
        yield (_by_columns if by_columns else _by_onednn)(slab, weight, bias, stride, around)


def _by_columns(x: Tensor, weight: Tensor, bias: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """One matrix product with the weights as they are stored, where copying the neighbours is the smaller job."""
    x = F.pad(x, [0, 0, padding[2], padding[2], padding[1], padding[1], padding[0], padding[0]])
    for axis in range(3):
        x = x.unfold(axis + 1, weight.shape[axis + 2], stride[axis])
    return F.linear(x.flatten(4), weight.flatten(1), bias)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """What ``conv3d`` calls, except on one small sample, where it takes a form that is several times slower."""
    x = x.contiguous().movedim(-1, 1)
    return torch.mkldnn_convolution(x, weight, bias, padding, stride, (1, 1, 1), 1).movedim(1, -1)
