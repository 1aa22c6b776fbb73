"""The parts of the U: the embedding, the absolute position encodings, the block, and the stages."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ...errors import unknown
from ..kernels.pieces import add_by_tokens, piecewise
from ..layers import Conv, DropPath, Expand, Site, as_triple, norm_layer, three_wide
from .mixers import MixerFactory

POSITIONS = ("relative", "learned", "sinusoid", "none", "reference_sinusoid")


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _in_turn(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


class Embedding(nn.Sequential):
    """Convolutions, each followed by layers that treat every token alone."""

    checkpointing = False

    def forward(self, input: Tensor) -> Tensor:
        x = input
        if not torch.jit.is_scripting() and self.checkpointing and torch.is_grad_enabled():
            for step in self._steps():
                x = checkpoint(_in_turn, step, x, use_reentrant=False)
        elif not torch.jit.is_scripting() and piecewise(self, x) and self._is_stock():
            for step in self._steps():
                first = step[0]
                x = first.in_slabs(x, step[1:]) if isinstance(first, Conv) else _in_turn(step, x)
        else:
            for layer in self:
                x = layer(x)
        return x

    @torch.jit.unused
    def _is_stock(self) -> bool:
        """A layer that a user has swapped in may need more than one token at a time."""
        return all(type(layer) in (Conv, nn.GELU, nn.LayerNorm, nn.Identity) for layer in self)

    def _steps(self) -> list[list[nn.Module]]:
        """The layers, split before each convolution."""
        steps: list[list[nn.Module]] = []
        for layer in self:
            if isinstance(layer, Conv) or not steps:
                steps.append([])
            steps[-1].append(layer)
        return steps


def embedding(in_channels: int, width: int, token_size: Sequence[int], norm: bool, flat: bool = False) -> nn.Sequential:
    """Four 3×3×3 convolutions from voxels to tokens. The first and third share the stride between them.

    Where one halving is enough the first does it, so that none of them works at full resolution.
    """
    most = 2 if max(token_size) > 2 else 1
    late = (min(token_size[0], most), min(token_size[1], most), min(token_size[2], most))
    early = (token_size[0] // late[0], token_size[1] // late[1], token_size[2] // late[2])
    half = width // 2
    return Embedding(OrderedDict(
        conv1=three_wide(in_channels, half, early, flat), act1=nn.GELU(), norm1=norm_layer(half, norm),
        conv2=three_wide(half, half, flat=flat), act2=nn.GELU(), norm2=norm_layer(half, norm),
        conv3=three_wide(half, width, late, flat), act3=nn.GELU(), norm3=norm_layer(width, norm),
        conv4=three_wide(width, width, flat=flat), norm4=norm_layer(width, norm),
    ))  # fmt: skip


class Block(nn.Module):
    """A residual mixer, then a residual MLP unless the mixer does without."""

    checkpointing = False

    def __init__(self, mixer: MixerFactory, site: Site, mlp_ratio: float, drop_path: float) -> None:
        super().__init__()
        width, hidden = site.channels, round(site.channels * mlp_ratio)
        self.norm = norm_layer(width, site.norm)
        self.mixer = mixer(site)
        self.mlp: nn.Module | None = None
        if getattr(self.mixer, "with_mlp", True):
            norm = norm_layer(width, site.norm)
            self.mlp = _named(norm=norm, fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width))
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and self.checkpointing and torch.is_grad_enabled():
            return checkpoint(self._branches, x, use_reentrant=False)
        return self._branches(x)

    def _branches(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.mixer(self.norm(x)))
        if self.mlp is not None:
            if not torch.jit.is_scripting() and not self.training and piecewise(self, x):
                return add_by_tokens(x, self.mlp)
            x = x + self.drop_path(self.mlp(x))
        return x


class EncoderStage(nn.Module):
    """Halve the grid (except in the first stage), run the blocks, and return the result and its normalised skip."""

    def __init__(
        self, previous: int | None, width: int, blocks: Sequence[Block], norm: bool, stride: Sequence[int] = (2, 2, 2)
    ) -> None:
        super().__init__()
        step = as_triple(stride)
        self.down = (
            nn.Identity()
            if previous is None
            else _named(act=nn.GELU(), norm=norm_layer(previous, norm), conv=Conv(previous, width, step, step))
        )
        self.blocks = nn.Sequential(*blocks)
        self.skip_norm = norm_layer(width, norm)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.blocks(self.down(x))
        return x, self.skip_norm(x)


class DecoderStage(nn.Module):
    """Double the grid, add the skip and run the blocks."""

    def __init__(
        self, previous: int, width: int, blocks: Sequence[Block], norm: bool, stride: Sequence[int] = (2, 2, 2)
    ) -> None:
        super().__init__()
        self.up = _named(norm=norm_layer(previous, norm), conv=Expand(previous, width, stride))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.blocks(self.up(x) + skip)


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
