"""The 3×3×3 convolution with stride 1 and zero padding, on channels-last tokens, for training."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .winograd import WINOGRAD_CHANNELS, pays_for_transform, winograd_along_depth


def convolve_for_training(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Winograd's form needs many channels or many tokens to gain. With many narrow tokens, torch's own is fastest."""
    channels = x.shape[-1]
    few_tokens = x.numel() // channels < 32 * channels
    if channels >= (WINOGRAD_CHANNELS if few_tokens else 32) and pays_for_transform(x):
        return winograd_along_depth(x, weight, bias)
    if few_tokens:
        return _Direct.apply(x, weight.contiguous(memory_format=torch.channels_last_3d), bias)
    return F.conv3d(x.movedim(-1, 1), weight, bias, padding=1).movedim(1, -1)


class _Direct(torch.autograd.Function):
    """Torch's convolution, with the weights' gradient as three matrix products, which is faster on small grids."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv3d(x.movedim(-1, 1), weight, bias, padding=1).movedim(1, -1)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, _ = ctx.needs_input_grad
        return (
            F.conv_transpose3d(d_result.movedim(-1, 1), weight, padding=1).movedim(1, -1) if for_x else None,
            _weight_gradient(x, d_result) if for_weight else None,
            d_result.sum((0, 1, 2, 3)),
        )


def _weight_gradient(x: Tensor, d_result: Tensor) -> Tensor:
    """One product for each offset in depth, of the gradient's three offsets in height with the input's in width."""
    left, right = _neighbours(d_result, 2), _neighbours(x, 3)
    pairs = [(left[1:], right[:-1]), (left, right), (left[:-1], right[1:])]
    products = torch.stack([a.flatten(0, 1).t() @ b.flatten(0, 1) for a, b in pairs])
    return products.view(3, 3, -1, 3, x.shape[-1]).flip(1).permute(2, 4, 0, 1, 3).contiguous()


def _neighbours(x: Tensor, axis: int) -> Tensor:
    """(depth, tokens of that depth, 3 × channels): each token between its two neighbours along ``axis``."""
    padded = F.pad(x, [0, 0] * (4 - axis) + [1, 1])
    return padded.unfold(axis, 3, 1).permute(1, 0, 2, 3, 5, 4).reshape(x.shape[1], -1, 3 * x.shape[-1])
