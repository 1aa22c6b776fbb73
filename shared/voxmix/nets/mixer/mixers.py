"""The token mixers, and the table that names them.

A mixer is built from a :class:`Site` and maps channels-last tokens to the same shape. Its block gives it an MLP
unless the class sets ``with_mlp = False``.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels.pieces import join, maximum_slabs, mean_slabs, piecewise
from ..layers import Site, norm_layer, three_wide
from .attention import WindowAttention

MixerFactory = Callable[[Site], nn.Module]


class Convolution(nn.Module):
    """A dense 3×3×3 convolution, then norm and GELU. It mixes channels too, so it replaces the MLP as well."""

    with_mlp = False

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.conv = three_wide(site.channels, site.channels, flat=site.flat)
        self.norm = norm_layer(site.channels, site.norm)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.norm(self.conv(x)))


class _Pooling(nn.Module):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.norm = norm_layer(site.channels, site.norm)
        self.across = 0 if site.flat else 1  # how many slices it reaches on either side


class MaxPooling(_Pooling):
    """The maximum over 3×3×3 neighbours, then norm and GELU. Unlike PoolFormer, it does not subtract its input."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and self.across and piecewise(self, x):
            return join(map(F.gelu, map(self.norm, maximum_slabs(x))), x.shape)
        pooled = F.max_pool3d(x.permute(0, 4, 1, 2, 3), [2 * self.across + 1, 3, 3], 1, [self.across, 1, 1])
        return F.gelu(self.norm(pooled.permute(0, 2, 3, 4, 1)))


class AveragePooling(_Pooling):
    """The mean over 3×3×3 neighbours, with zeros outside the grid, then norm and GELU."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and self.across and piecewise(self, x):
            return join(map(F.gelu, map(self.norm, mean_slabs(x))), x.shape)
        # The operator's own padding refuses grids thinner than 3.
        padded = F.pad(x, [0, 0, 1, 1, 1, 1, self.across, self.across])
        pooled = F.avg_pool3d(padded.permute(0, 4, 1, 2, 3), [2 * self.across + 1, 3, 3], stride=1)
        return F.gelu(self.norm(pooled.permute(0, 2, 3, 4, 1)))


MIXERS: dict[str, MixerFactory] = {
    "attention": WindowAttention,
    "conv": Convolution,
    "max_pool": MaxPooling,
    "avg_pool": AveragePooling,
}
