"""Absolute position encodings, added once to the embedded tokens. The relative bias lives in the attention."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import unknown

POSITIONS = ("relative", "learned", "sinusoid", "none", "reference_sinusoid")


class LearnedPosition(nn.Module):
    """A learned vector for each token, resized trilinearly for a grid of another size."""

    def __init__(self, channels: int, grid: Sequence[int]) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(1, channels, *grid))

    def forward(self, x: Tensor) -> Tensor:
        table: Tensor = self.table
        if table.shape[2:] != x.shape[1:4]:
            table = F.interpolate(table, size=x.shape[1:4], mode="trilinear")
        return x + table.permute(0, 2, 3, 4, 1)


def sinusoid(length: int, channels: int, device: torch.device) -> Tensor:
    """(length, channels): sine and cosine in turn, at wavelengths that rise from 2π towards 10000 × 2π."""
    frequency = torch.pow(10000.0, -torch.arange(0, channels, 2, device=device) / channels)
    angle = torch.arange(length, device=device)[:, None] * frequency
    return torch.stack([angle.sin(), angle.cos()], dim=2).flatten(1)


class SinusoidPosition(nn.Module):
    """A fixed 3D encoding: a third of the channels for each axis, rounded up to whole sine and cosine pairs."""

    def forward(self, x: Tensor) -> Tensor:
        _, d, h, w, c = x.shape
        share = (c + 5) // 6 * 2
        parts = [
            sinusoid(d, share, x.device)[:, None, None].expand(d, h, w, share),
            sinusoid(h, share, x.device)[None, :, None].expand(d, h, w, share),
            sinusoid(w, share, x.device)[None, None, :].expand(d, h, w, share),
        ]
        return x + torch.cat(parts, dim=3)[:, :, :, :c].to(x.dtype)


class ReferenceSinusoid(nn.Module):
    """What the thesis's code computed by mistake, constant along two axes. It is here only for imported weights.

    That code took the channel for the position and the last axis for the frequency.
    """

    def forward(self, x: Tensor) -> Tensor:
        w, c = x.shape[3], x.shape[4]
        return x + sinusoid(c, 64, x.device).t()[torch.arange(w, device=x.device) % 64].to(x.dtype)


def absolute_position(name: str, channels: int, grid: Sequence[int]) -> nn.Module:
    """The layer that the encoding ``name`` puts after the embedding."""
    if name not in POSITIONS:
        raise unknown("position encoding", name, POSITIONS)
    if name == "learned":
        return LearnedPosition(channels, grid)
    return {"sinusoid": SinusoidPosition, "reference_sinusoid": ReferenceSinusoid}.get(name, nn.Identity)()
