"""Self-attention inside shifted 3D windows."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels.attention import biased_attention
from ..kernels.pieces import by_windows, eager_cpu, piecewise
from ..layers import Site, check_heads


def relative_index(window: int, flat: bool = False) -> Tensor:
    """For each (query, key) pair of a cubic or ``flat`` window, the bias table's row: one row for each offset."""
    steps = torch.arange(window, device="cpu")  # these steps are slow on the meta device
    position = torch.cartesian_prod(steps[:1] if flat else steps, steps, steps)
    offset = position[:, None] - position[None] + position[-1]
    side = 2 * window - 1
    return ((offset[..., 0] * side + offset[..., 1]) * side + offset[..., 2]).to(torch.get_default_device())


def to_windows(x: Tensor, m: int, flat: bool = False) -> Tensor:
    """(batch, d, h, w, channels) to (batch, windows, m³, channels), or m² for ``flat`` windows."""
    b, d, h, w, c = x.shape
    deep = 1 if flat else m
    x = x.reshape(b, d // deep, deep, h // m, m, w // m, m * c).permute(0, 1, 3, 5, 2, 4, 6)
    return x.reshape(b, -1, deep * m * m, c)


def from_windows(x: Tensor, m: int, grid: list[int]) -> Tensor:
    """The inverse of :func:`to_windows`."""
    b, c = x.shape[0], x.shape[-1]
    d, h, w = grid
    deep = x.shape[2] // (m * m)
    x = x.reshape(b, d // deep, h // m, w // m, deep, m, m * c).permute(0, 1, 4, 2, 5, 3, 6)
    return x.reshape(b, d, h, w, c)


def rolled(x: Tensor, shift: int) -> Tensor:
    return x if shift == 0 else x.roll([shift, shift, shift], [1, 2, 3])


def shift_mask(grid: list[int], m: int, shift: int, device: torch.device, flat: bool = False) -> Tensor:
    """(windows, m³, m³): -1000 between tokens that are neighbours only because the shift wrapped round, else 0.

    Swin's -100 would leave them subnormal weights, which make an Intel processor's products several times slower.
    """
    d, h, w = [(torch.arange(side, device=device) >= side - shift).float() for side in grid]
    wrapped = 4 * d[:, None, None] + 2 * h[None, :, None] + w[None, None, :]
    wrapped = to_windows(wrapped[None, :, :, :, None], m, flat)[0]
    return (wrapped != wrapped.transpose(1, 2)).float() * -1000.0


def attend(qkv: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
    """(windows, tokens, 3, heads, width) to (windows, tokens, heads, width), with a bias a head and a mask a window."""
    if not torch.jit.is_scripting() and eager_cpu(qkv) and bias is not None and bias.requires_grad:
        return biased_attention(qkv, bias, mask)
    added = None if bias is None else bias[None].to(qkv.dtype)
    if mask is not None:
        mask = mask[:, None].to(qkv.dtype)
        added = mask if added is None else added + mask
    width = qkv.shape[-1]
    if qkv.is_cuda and width % 8 != 0:  # CUDA's fused operator needs a multiple of 8, and zeros change no product
        q, k, v = [part.transpose(1, 2) for part in F.pad(qkv, [0, 8 - width % 8]).unbind(2)]
        return F.scaled_dot_product_attention(q, k, v, added, scale=width**-0.5).transpose(1, 2)[..., :width]
    q, k, v = [part.transpose(1, 2) for part in qkv.unbind(2)]
    return F.scaled_dot_product_attention(q, k, v, added).transpose(1, 2)


class WindowAttention(nn.Module):
    """Multi-head attention within windows, with an optional learned bias for each relative position.

    On a grid no larger than the window, the window shrinks to the grid's shortest side and is not shifted.
    At a flat site each slice has its own square windows.
    Padding tokens act as ordinary keys, as in the thesis's code.
    """

    index: Tensor

    def __init__(self, site: Site) -> None:
        super().__init__()
        check_heads(site.channels, site.heads)
        self.heads, self.window, self.shifted, self.flat = site.heads, site.window, site.shifted, site.flat
        self.qkv = nn.Linear(site.channels, 3 * site.channels)
        self.proj = nn.Linear(site.channels, site.channels)
        rows = (2 * site.window - 1) ** (2 if site.flat else 3)
        self.bias_table = nn.Parameter(0.02 * torch.randn(rows, site.heads)) if site.relative_bias else None
        self.register_buffer("index", relative_index(site.window, site.flat), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.flat:
            return self._in_windows(x.flatten(0, 1)[:, None]).reshape(x.shape)
        return self._in_windows(x)

    def _in_windows(self, x: Tensor) -> Tensor:
        b, d, h, w, c = x.shape
        shortest = min([h, w] if self.flat else [d, h, w])
        m = min(self.window, shortest)
        shift = m // 2 if self.shifted and shortest > m else 0
        deep = 1 if self.flat else m
        grid = [(d + deep - 1) // deep * deep, (h + m - 1) // m * m, (w + m - 1) // m * m]
        if grid != [d, h, w]:
            x = F.pad(x, [0, 0, 0, grid[2] - w, 0, grid[1] - h, 0, grid[0] - d])
        bias = self._relative_bias(m)
        mask = shift_mask(grid, m, shift, x.device, self.flat).repeat(b, 1, 1) if shift > 0 else None
        if not torch.jit.is_scripting() and piecewise(self, x):
            x = self._piecewise(x, m, shift, bias, mask)
        else:
            mixed = self._mix(to_windows(rolled(x, -shift), m, self.flat).flatten(0, 1), bias, mask)
            x = rolled(from_windows(mixed.view(b, -1, deep * m * m, c), m, grid), shift)
        return x if grid == [d, h, w] else x[:, :d, :h, :w]

    def _mix(self, windows: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
        count, n, c = windows.shape
        qkv = self.qkv(windows).view(count, n, 3, self.heads, c // self.heads)
        return self.proj(attend(qkv, bias, mask).reshape(count, n, c))

    def _piecewise(self, x: Tensor, m: int, shift: int, bias: Tensor | None, mask: Tensor | None) -> Tensor:
        places = torch.arange(x.numel() // x.shape[-1], device=x.device).view(*x.shape[:4], 1)
        order = to_windows(rolled(places, -shift), m, self.flat).flatten(0, 1)[..., 0]
        return by_windows(
            x, order, lambda windows, some: self._mix(windows, bias, None if mask is None else mask[some])
        )

    def _relative_bias(self, m: int) -> Tensor | None:
        """(heads, m³, m³). A window smaller than the one built uses the middle of the same table."""
        table = self.bias_table
        if table is None:
            return None
        index = self.index.view([1 if self.flat else self.window, self.window, self.window] * 2)[:m, :m, :m, :m, :m, :m]
        return table.t().index_select(1, index.flatten()).view(self.heads, index.shape[0] * m * m, -1)
