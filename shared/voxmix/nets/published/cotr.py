"""CoTr (Xie et al., 2021): a residual U whose two deepest maps pass through a deformable Transformer.

A token with zero offsets samples its own voxel, where the authors' code swaps two axes. The query layers start near
zero instead of at zero, so that every parameter has a gradient.
"""

import math
from collections.abc import Sequence

import torch
from monai.networks.blocks import MLPBlock
from torch import Tensor, nn

from ..switch import as_switch
from .deformable import DeformableAttention, Grids, centres
from .frame import Network3D
from .parts import InstanceNorm, Residual, resized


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
        grids, x = [one.shape[2:] for one in maps], torch.cat([one.flatten(2) for one in maps], dim=2).transpose(1, 2)
        places = [_sinusoid(grid, x.shape[2], x.device) + self.levels[level] for level, grid in enumerate(grids)]
        position = torch.cat(places)
        for layer in self.layers:
            x = layer(x, position, grids)
        parts = x.transpose(1, 2).split([len(one) for one in places], dim=2)
        return [part.reshape(one.shape) for part, one in zip(parts, maps, strict=True)]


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
            Residual(_conv(own, own), nn.LeakyReLU(), _conv(own, own), nn.LeakyReLU()) for own in widths[2::-1]
        )
        self.heads = nn.ModuleList(nn.Conv3d(own, out_channels, 1) for own in (width, *widths[:3]))

    def predict(self, image: Tensor) -> list[Tensor]:
        x, skips = image, []
        for stage in self.encoder:
            skips.append(x := stage(x))
        skips[2:] = self.transformer(skips[2:])
        decoded = [skips.pop()]
        for up, block in zip(self.ups, self.decoder, strict=True):
            decoded.insert(0, block(up(decoded[0]) + skips.pop()))
        main = resized(self.heads[0](decoded[0]), image.shape[2:])  # both are linear, and this order is the cheaper
        return [main, *(self.heads[level + 1](decoded[level]) for level in range(3 * self.training))]
