"""CoTr (Xie et al., 2021): a residual U whose two deepest maps pass through deformable attention.

A token with zero offsets samples its own voxel, where the authors' code swaps two axes. The query layers start near
zero instead of at zero, so that every parameter has a gradient.
"""

import math
from collections.abc import Sequence

import torch
from monai.networks.blocks import MLPBlock
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import as_switch, check_heads
from .parts import InstanceNorm, Network3D, Residual, resized, stage_outputs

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
        origins = torch.cat([centres(grid, tokens.device) for grid in grids])[:, None]
        values = self.values(tokens).transpose(1, 2).split([math.prod(grid) for grid in grids], dim=2)
        parts = []
        for level, (grid, value) in enumerate(zip(grids, values, strict=True)):
            sides = torch.stack([origins.new_ones(()) * side for side in grid])  # a CUDA graph cannot copy them over
            places = origins + offsets[:, :, level] / sides
            places = (2 * places - 1).flip(-1)[:, None]  # grid_sample wants -1..1, with the last axis first
            by_head = value.reshape(batch * heads, -1, *grid).to(places.dtype)
            sampled = F.grid_sample(by_head, places, align_corners=False)
            parts.append((sampled[:, :, 0] * weights[:, :, :, level]).sum(3))
        return self.proj(torch.stack(parts).sum(0).view(batch, width, count).transpose(1, 2))


def _conv(before: int, after: int, kernel: int = 3, stride: int | tuple[int, int, int] = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(before, after, kernel, stride, kernel // 2, bias=False), InstanceNorm(after, True))


def _stage(before: int, width: int, blocks: int) -> nn.Sequential:
    opening = Residual(_conv(before, width, 3, 2), shortcut=_conv(before, width, 1, 2), after=nn.LeakyReLU())
    return nn.Sequential(opening, *(Residual(_conv(width, width), after=nn.LeakyReLU()) for _ in range(blocks - 1)))


def _sinusoid(grid: Sequence[int], width: int, device: torch.device) -> Tensor:
    """(voxels, width): a third of the channels for each axis, whose length counts as 2π."""
    frequency = 10000.0 ** (-torch.arange(0, width // 3, 2, device=device) / (width // 3))
    angle = 2 * math.pi * centres(grid, device)[..., None] * frequency
    return torch.stack([angle.sin(), angle.cos()], dim=3).flatten(1)


class _Layer(nn.Module):
    """Its norms come after the residuals."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = DeformableAttention(width, heads)
        self.dropout, self.norm = nn.Dropout(0.1), nn.LayerNorm(width)
        self.mlp = Residual(MLPBlock(width, 4 * width, 0.1), after=nn.LayerNorm(width))

    def forward(self, x: Tensor, position: Tensor, grids: Grids) -> Tensor:
        return self.mlp(self.norm(x + self.dropout(self.attention(x + position, x, grids))))


class _Transformer(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.levels = nn.Parameter(torch.randn(2, width))
        self.layers = nn.ModuleList(_Layer(width, heads) for _ in range(depth))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        grids = [skip.shape[2:] for skip in maps]
        x = torch.cat([skip.flatten(2) for skip in maps], dim=2).transpose(1, 2)
        places = [_sinusoid(grid, x.shape[2], x.device) + self.levels[level] for level, grid in enumerate(grids)]
        position = torch.cat(places)
        for layer in self.layers:
            x = layer(x, position, grids)
        parts = x.transpose(1, 2).split([len(place) for place in places], dim=2)
        return [part.reshape(skip.shape) for part, skip in zip(parts, maps, strict=True)]


class CoTr(Network3D):
    """Ablated, the encoder's maps go straight to the decoder."""

    multiple = (8, 16, 16)
    roles = ("encoder.0.0.0.",), ("encoder.", "transformer."), ("heads.",)

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 4,
        width: int = 64,
        heads: int = 6,
        depth: int = 6,
        ablate: bool = False,
    ) -> None:
        super().__init__()
        self.ablated, widths = as_switch("ablate", ablate), [width, 3 * width, 6 * width, 6 * width]
        stem = nn.Sequential(_conv(in_channels, width, 7, (1, 2, 2)), nn.LeakyReLU())
        self.encoder = nn.ModuleList([stem, *map(_stage, widths, widths[1:], (3, 3, 2))])
        self.transformer = nn.Identity() if self.ablated else _Transformer(widths[3], heads, depth)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(widths[i + 1], widths[i], 2, 2, bias=False) for i in (2, 1, 0))
        self.decoder = nn.ModuleList(
            Residual(_conv(channels, channels), nn.LeakyReLU(), _conv(channels, channels), nn.LeakyReLU())
            for channels in widths[2::-1]
        )
        self.heads = nn.ModuleList(nn.Conv3d(channels, out_channels, 1) for channels in (width, *widths[:3]))

    def predict(self, image: Tensor) -> list[Tensor]:
        skips = stage_outputs(self.encoder, image)
        skips[2:] = self.transformer(skips[2:])
        decoded = [skips.pop()]
        for up, block in zip(self.ups, self.decoder, strict=True):
            decoded.insert(0, block(up(decoded[0]) + skips.pop()))
        main = resized(self.heads[0](decoded[0]), image.shape[2:])  # both are linear, and this order is the cheaper
        return [main, *(self.heads[level + 1](decoded[level]) for level in range(3 * self.training))]
