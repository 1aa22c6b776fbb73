"""Multi-scale deformable attention in 3D (Zhu et al., 2021), in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .parts import check_heads

Grids = Sequence[Sequence[int]]


def centres(grid: Sequence[int], device: torch.device) -> Tensor:
    """(voxels, 3): the middle of each voxel, from 0 to 1 along depth, height and width."""
    axes = [(torch.arange(side, device=device) + 0.5) / side for side in grid]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, 2)


class DeformableAttention(nn.Module):
    """Each head of each token takes a weighted mean of a few points of every level, which its query chooses.

    Tokens are (batch, count, width): the voxels of all ``grids``, one level after another. An offset is in voxels of
    the level that it samples, along depth, height and width. Outside a level the values are zero.
    """

    def __init__(self, width: int, heads: int, levels: int = 2, points: int = 4) -> None:
        super().__init__()
        check_heads(width, heads)
        self.shape = heads, levels, points
        self.offsets = nn.Linear(width, 3 * math.prod(self.shape))
        self.weights = nn.Linear(width, math.prod(self.shape))
        self.values, self.proj = nn.Linear(width, width), nn.Linear(width, width)
        # Each head starts along one of six directions, with point i at i steps. Weights of exactly zero would leave
        # whatever enters only the queries without a gradient.
        directions = torch.cat([torch.eye(3), -torch.eye(3)])[torch.arange(heads) % 6]
        start = directions[:, None, None] * torch.arange(1, points + 1)[:, None]
        with torch.no_grad():
            self.offsets.bias.copy_(start.expand(*self.shape, 3).flatten())
            self.weights.bias.zero_()
        for layer in (self.offsets, self.weights):
            nn.init.normal_(layer.weight, std=1e-4)

    def forward(self, queries: Tensor, tokens: Tensor, grids: Grids) -> Tensor:
        (batch, count, width), (heads, levels, points) = tokens.shape, self.shape
        offsets = self.offsets(queries).view(batch, count, heads, levels, points, 3).transpose(1, 2).flatten(0, 1)
        weights = self.weights(queries).view(batch, count, heads, -1).softmax(3).transpose(1, 2)
        weights = weights.reshape(batch * heads, 1, count, levels, points)
        own = torch.cat([centres(grid, tokens.device) for grid in grids])[:, None]
        values = self.values(tokens).transpose(1, 2).split([math.prod(grid) for grid in grids], dim=2)
        parts = []
        for level, (grid, value) in enumerate(zip(grids, values, strict=True)):
            at = own + offsets[:, :, level] / own.new_tensor(grid)
            at = (2 * at - 1).flip(-1)[:, None]  # grid_sample wants -1..1, with the last axis first
            found = F.grid_sample(value.reshape(batch * heads, -1, *grid).to(at.dtype), at, align_corners=False)
            parts.append((found[:, :, 0] * weights[:, :, :, level]).sum(3))
        return self.proj(torch.stack(parts).sum(0).view(batch, width, count).transpose(1, 2))
