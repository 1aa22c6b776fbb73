"""Winograd's F(4, 3): four outputs of a three-tap filter from six multiplications instead of twelve.

Input and filter are each mapped to six points, multiplied point by point, and mapped back to a tile of four outputs.
Both forms here compute the 3×3×3 convolution with stride 1 and zero padding, on channels-last tokens.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .pieces import allocate

TILE, POINTS = 4, 6
TILES_AT_ONCE = 128
WINOGRAD_CHANNELS = 80  # with fewer, mapping to the points and back can cost more than it saves


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values. These points round better than the usual 0, ±1, ±2 and ∞."""
    return np.vstack([np.vander([0, 1, -1, 0.5, -2], terms, increasing=True), np.eye(terms)[-1]])


_INPUT, _FILTER, _OUTPUT = np.linalg.inv(_evaluation(POINTS)).T, _evaluation(3), _evaluation(TILE).T


def is_same_size(weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> bool:
    return (*weight.shape[2:], *stride, *padding) == (3, 3, 3, 1, 1, 1, 1, 1, 1)


def pays_for_transform(x: Tensor) -> bool:
    """The weights are mapped to the points on every call, so nothing goes stale. That takes many tokens to repay."""
    return x.shape[1] >= TILE and math.prod(x.shape[:4]) >= 12 * x.shape[4]


def winograd_along_depth(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A padded 3×3×3 convolution of channels-last tokens, as six 2D convolutions for every four slices.

    It halves the multiplications, and autograd can follow it.
    """
    b, d, h, w, c = x.shape
    tiles = -(-d // TILE)
    spread, transform = x.new_zeros(POINTS, tiles, tiles * TILE + 2), x.new_tensor(_INPUT)
    for tile in range(tiles):
        spread[:, tile, tile * TILE : tile * TILE + POINTS] = transform
    planes = spread.flatten(0, 1)[:, 1 : d + 1] @ x.transpose(0, 1).reshape(d, -1)
    filters = x.new_tensor(_FILTER) @ weight.permute(2, 0, 3, 4, 1).reshape(3, -1)
    pairs = zip(planes.view(POINTS, -1, h, w, c), filters.view(POINTS, -1, 3, 3, c), strict=True)
    products = [  # every output takes point 1 once, so the bias goes there
        F.conv2d(plane.movedim(-1, 1), taps.movedim(-1, 1), bias if point == 1 else None, padding=1).movedim(1, -1)
        for point, (plane, taps) in enumerate(pairs)
    ]
    result = x.new_tensor(_OUTPUT) @ torch.stack(products).view(POINTS, -1)
    result = result.view(TILE, tiles, b, h, w, -1).permute(2, 1, 0, 3, 4, 5).flatten(1, 2)
    return result if d == tiles * TILE else result[:, :d]


def winograd_slabs(x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[Tensor]:
    """The result for each sample in turn, a few slices at a time, with an eighth of the multiplications.

    It has no gradient. Two buffers take turns to hold every intermediate result.
    """
    _, d, h, w, c = x.shape
    out_channels = len(weight)
    to_points, to_tiles = x.new_tensor(_INPUT), x.new_tensor(_OUTPUT)
    filters = allocate(POINTS**3, c, out_channels)
    taps = weight.permute(2, 3, 4, 1, 0).reshape(27, -1)
    torch.mm(x.new_tensor(np.kron(np.kron(_FILTER, _FILTER), _FILTER)), taps, out=filters.flatten(1))
    deep, high, wide = (math.ceil(side / TILE) for side in (d, h, w))
    step = min(max(TILES_AT_ONCE // (high * wide), 1), deep)
    one, other = (allocate(step * high * wide * POINTS**3 * max(c, out_channels)) for _ in range(2))
    for sample in x:
        for first in range(0, deep, step):
            tiles = range(first, min(first + step, deep))
            y = _spread(to_points, sample.reshape(1, d, -1), tiles, one)
            y = _spread(to_points, y.view(-1, h, w * c), range(high), other)
            y = _spread(to_points, y.view(-1, w, c), range(wide), one)
            y = _product(y.view(-1, POINTS**3, c).transpose(0, 1), filters, other)
            for axis, buffer in enumerate((one, other, one)):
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
