"""Fast convolutions of channels-last tokens on a CPU: slab by slab for prediction, and with gradients for training.

The wide 3×3×3 ones with stride 1 use Winograd's F(4, 3), which gets four outputs from six multiplications. Input and
filter are each mapped to six points, multiplied point by point, and mapped back to a tile of four outputs.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .pieces import allocate, slab_ranges, slices_at_once

TILE, POINTS = 4, 6
TILES_AT_ONCE = 128
WINOGRAD_CHANNELS = 80  # with fewer, mapping to the points and back can cost more than it saves
#: The same limit for training on many tokens. Torch's own convolution has wider registers to use with AVX-512.
_TRAINING_CHANNELS = 16 if torch.backends.cpu.get_cpu_capability() == "AVX2" else WINOGRAD_CHANNELS


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values. These points round better than the usual 0, ±1, ±2 and ∞."""
    return np.vstack([np.vander([0, 1, -1, 0.5, -2], terms, increasing=True), np.eye(terms)[-1]])


INPUT_MAP, FILTER_MAP, OUTPUT_MAP = np.linalg.inv(_evaluation(POINTS)).T, _evaluation(3), _evaluation(TILE).T


def is_same_size(weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> bool:
    return (*weight.shape[2:], *stride, *padding) == (3, 3, 3, 1, 1, 1, 1, 1, 1)


def pays_for_transform(x: Tensor) -> bool:
    """The weights are mapped to the points on every call, so nothing goes stale. That takes many tokens to repay."""
    return x.shape[1] >= TILE and math.prod(x.shape[:4]) >= 12 * x.shape[4]


def slices_to_points(depth: int) -> np.ndarray:
    """(points, tiles, depth): the weight of each slice in each point of each tile, with zeros for the padding."""
    tiles = -(-depth // TILE)
    weights = np.zeros((POINTS, tiles, tiles * TILE + 2))
    for tile in range(tiles):
        weights[:, tile, tile * TILE : tile * TILE + POINTS] = INPUT_MAP
    return weights[:, :, 1 : depth + 1]


def winograd_along_depth(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A padded 3×3×3 convolution of channels-last tokens, as six 2D convolutions for every four slices.

    It halves the multiplications, and autograd can follow it.
    """
    b, d, h, w, c = x.shape
    tiles = -(-d // TILE)
    planes = x.new_tensor(slices_to_points(d)).flatten(0, 1) @ x.transpose(0, 1).reshape(d, -1)
    filters = x.new_tensor(FILTER_MAP) @ weight.permute(2, 0, 3, 4, 1).reshape(3, -1)
    pairs = zip(planes.view(POINTS, -1, h, w, c), filters.view(POINTS, -1, 3, 3, c), strict=True)
    products = [  # every output takes point 1 once, so the bias goes there
        F.conv2d(plane.movedim(-1, 1), taps.movedim(-1, 1), bias if point == 1 else None, padding=1).movedim(1, -1)
        for point, (plane, taps) in enumerate(pairs)
    ]
    result = x.new_tensor(OUTPUT_MAP) @ torch.stack(products).view(POINTS, -1)
    result = result.view(TILE, tiles, b, h, w, -1).permute(2, 1, 0, 3, 4, 5).flatten(1, 2)
    return result if d == tiles * TILE else result[:, :d]


def winograd_slabs(x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[Tensor]:
    """The result for each sample in turn, a few slices at a time, with an eighth of the multiplications.

    It has no gradient. Two buffers take turns to hold every intermediate result.
    """
    _, d, h, w, c = x.shape
    out_channels = len(weight)
    to_points, to_tiles = x.new_tensor(INPUT_MAP), x.new_tensor(OUTPUT_MAP)
    filters = allocate(POINTS**3, c, out_channels)
    taps = weight.permute(2, 3, 4, 1, 0).reshape(27, -1)
    torch.mm(x.new_tensor(np.kron(np.kron(FILTER_MAP, FILTER_MAP), FILTER_MAP)), taps, out=filters.flatten(1))
    deep, high, wide = (math.ceil(side / TILE) for side in (d, h, w))
    step = min(max(TILES_AT_ONCE // (high * wide), 1), deep)
    ping, pong = (allocate(step * high * wide * POINTS**3 * max(c, out_channels)) for _ in range(2))
    for sample in x:
        for first in range(0, deep, step):
            tiles = range(first, min(first + step, deep))
            y = _spread(to_points, sample.reshape(1, d, -1), tiles, ping)
            y = _spread(to_points, y.view(-1, h, w * c), range(high), pong)
            y = _spread(to_points, y.view(-1, w, c), range(wide), ping)
            y = _product(y.view(-1, POINTS**3, c).transpose(0, 1), filters, pong)
            for axis, buffer in enumerate((ping, pong, ping)):
                y = _product(to_tiles, y.view(TILE**axis, POINTS, -1), buffer)
            y = y.view(TILE, TILE, TILE, wide, high, len(tiles), -1).permute(5, 0, 4, 1, 3, 2, 6)
            slab = torch.add(y, bias, out=x.new_empty(y.shape)).view(1, -1, high * TILE, wide * TILE, out_channels)
            yield slab[:, : d - first * TILE, :h, :w]


def _spread(to_points: Tensor, x: Tensor, tiles: range, buffer: Tensor) -> Tensor:
    """(before, side, after) to (tiles, before, points, after). Dropping the matrix's columns stands for the padding."""
    before, side, after = x.shape
    result = buffer[: len(tiles) * before * POINTS * after].view(len(tiles), -1)
    for tile, part in zip(tiles, result, strict=True):
        first = tile * TILE - 1
        start, stop = max(first, 0), min(first + POINTS, side)
        _product(to_points[:, start - first : stop - first], x[:, start:stop], part)
    return result


def _product(left: Tensor, right: Tensor, buffer: Tensor) -> Tensor:
    shape = (len(right), left.shape[-2], right.shape[-1])
    return torch.bmm(left.expand(len(right), -1, -1), right, out=buffer[: math.prod(shape)].view(shape))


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


def convolve_for_training(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Winograd's form needs many channels or many tokens to gain. With many narrow tokens, torch's own is fastest."""
    channels = x.shape[-1]
    few_tokens = x.numel() // channels < 32 * channels
    if channels >= (WINOGRAD_CHANNELS if few_tokens else _TRAINING_CHANNELS) and pays_for_transform(x):
        return winograd_along_depth(x, weight, bias)
    if few_tokens:
        return _Direct.apply(x, weight.contiguous(memory_format=torch.channels_last_3d), bias)
    return F.conv3d(x.movedim(-1, 1), weight, bias, padding=1).movedim(1, -1)


class _Direct(torch.autograd.Function):
    """Torch's convolution, with the weights' gradient as three matrix products, which is faster on small grids."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv3d(x.movedim(-1, 1), weight, bias, padding=1).movedim(1, -1)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            F.conv_transpose3d(d_result.movedim(-1, 1), weight, padding=1).movedim(1, -1) if for_x else None,
            _weight_gradient(x, d_result) if for_weight else None,
            d_result.sum((0, 1, 2, 3)) if for_bias else None,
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
