"""Window attention whose bias is being trained.

Torch's fused CPU operator gives no gradient for a bias, and what it falls back on makes several passes over all the
scores. Here one head of a few windows at a time stays in the cache, and no head is copied out of the projection.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

SCORES_AT_ONCE = 1 << 18


def biased_attention(qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    """(windows, tokens, 3, heads, width) to (windows, tokens, heads, width).

    ``bias`` is (heads, tokens, tokens). ``mask`` is (windows, tokens, tokens) and gets no gradient.
    """
    if len(qkv) * bias.numel() > SCORES_AT_ONCE:
        return _BiasedAttention.apply(qkv, bias, mask)
    # So few scores, as on a slice's coarser grids, stay in the cache anyway. All heads at once are then quicker.
    q, k, v = qkv.permute(2, 0, 3, 1, 4).contiguous()
    scores = (q * q.shape[-1] ** -0.5) @ k.mT + bias
    return ((scores if mask is None else scores + mask[:, None]).softmax(-1) @ v).transpose(1, 2)


def _pieces(qkv: Tensor) -> Iterator[tuple[slice, int]]:
    windows, tokens, _, heads, _ = qkv.shape
    step = max(SCORES_AT_ONCE // tokens**2, 1)
    return product([slice(start, start + step) for start in range(0, windows, step)], range(heads))


class _BiasedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
        result = qkv.new_empty(qkv[:, :, 0].shape)
        weights = []
        for some, head in _pieces(qkv):
            q, k, v = qkv[some, :, :, head].unbind(2)
            scores = torch.baddbmm(bias[head], q, k.mT, alpha=q.shape[-1] ** -0.5)
            if mask is not None:
                scores += mask[some]
            weights.append(scores.softmax(-1))
            result[some, :, head] = weights[-1] @ v
        ctx.save_for_backward(qkv, *weights)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, Tensor, None]:
        qkv, *weights = ctx.saved_tensors
        _, tokens, _, heads, width = qkv.shape
        d_qkv, d_bias = torch.empty_like(qkv), qkv.new_zeros(heads, tokens, tokens)
        for (some, head), weight in zip(_pieces(qkv), weights, strict=True):
            q, k, v = qkv[some, :, :, head].unbind(2)
            d_q, d_k, d_v = d_qkv[some, :, :, head].unbind(2)
            d_out = d_result[some, :, head]
            d_scores = torch.ops.aten._softmax_backward_data(d_out @ v.mT, weight, -1, weight.dtype)
            d_bias[head] += d_scores.sum(0)
            torch.mul(d_scores @ k, width**-0.5, out=d_q)
            torch.mul(d_scores.mT @ q, width**-0.5, out=d_k)
            d_v.copy_(weight.mT @ d_out)
        return d_qkv, d_bias, None
