"""Winograd's F(4, 3): four outputs of a three-tap filter from six multiplications instead of twelve."""

import torch
from torch import Tensor
from torch.nn import functional as F

TILE, POINTS = 4, 6
_INPUT = [
    [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
]  # fmt: skip
_FILTER = [
    [1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1],
]  # fmt: skip
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def winograd_along_depth(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A padded 3×3×3 convolution of channels-last tokens, as six 2D convolutions for every four slices."""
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
