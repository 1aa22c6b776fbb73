"""UTNet (Gao et al., 2021): a 2D U with attention to an 8×8 summary of the map at four scales."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import as_switch, check_heads
from .parts import Network2D, Residual, doubled, norm_conv, resized, stage_outputs

_KEYS = 8


def _block(before: int, after: int) -> Residual:
    shortcut = None if before == after else norm_conv(before, after, 1)
    return Residual(norm_conv(before, after), norm_conv(after, after), shortcut=shortcut)


def _separable(before: int, after: int) -> nn.Sequential:
    depthwise = nn.Conv2d(before, before, 3, padding=1, groups=before, bias=False)
    return nn.Sequential(depthwise, nn.Conv2d(before, after, 1, bias=False))


class _Attention(nn.Module):
    """Queries come from one map, and keys and values from another of ``source`` channels, or else from the same."""

    def __init__(self, width: int, heads: int, source: int | None = None) -> None:
        super().__init__()
        check_heads(width, heads)
        self.heads, self.norm = heads, nn.BatchNorm2d(width)
        self.q = _separable(width, width if source else 3 * width)
        self.kv = nn.Sequential(nn.BatchNorm2d(source), _separable(source, 2 * width)) if source else None
        self.proj = nn.Sequential(_separable(width, width), nn.Dropout(0.1))
        self.offset_bias = nn.Parameter(0.02 * torch.randn(heads, 2 * _KEYS - 1, 2 * _KEYS - 1))

    def forward(self, x: Tensor, other: Tensor | None = None) -> Tensor:
        q = self.q(self.norm(x))
        q, kv = (q, self.kv(other)) if self.kv else (q[:, : x.shape[1]], q[:, x.shape[1] :])
        q, k, v = (
            part.flatten(2).unflatten(1, (self.heads, -1)).transpose(2, 3).contiguous()
            for part in (q, *resized(kv, (_KEYS, _KEYS)).chunk(2, dim=1))
        )
        keys = torch.arange(_KEYS, device=x.device)
        rows, columns = (torch.arange(n, device=x.device)[:, None] * _KEYS // n - keys + _KEYS - 1 for n in x.shape[2:])
        bias = self.offset_bias[:, rows][..., columns].transpose(2, 3).reshape(1, self.heads, -1, _KEYS**2)
        bias = (bias * q.shape[3] ** -0.5).to(q.dtype)  # it is scaled together with the products
        mixed = F.scaled_dot_product_attention(q, k, v, bias, dropout_p=0.1 * self.training)
        return self.proj(mixed.transpose(2, 3).reshape(x.shape))


class _Up(nn.Module):
    def __init__(self, width: int, attention: _Attention | None, last: bool) -> None:
        super().__init__()
        self.attention, self.narrow = attention, nn.Conv2d(2 * width, width, 1)
        self.mlp = nn.Identity() if last else Residual(norm_conv(width, width, 1))
        self.blocks = nn.Sequential(_block(2 * width, width), *(_block(width, width) for _ in range(last)))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        up = doubled(self.narrow(x))
        if self.attention:
            up = up + self.attention(skip, x)
        return self.blocks(torch.cat([self.mlp(up), skip], dim=1))


class UTNet(Network2D):
    """Ablated, it loses the seven attention operators with their norms; the rest of their blocks stays.

    The first convolutions see the image itself. The reference puts a ReLU before them, which clips its darker half.
    """

    roles = ("encoder.0.0.layers.0.", "encoder.0.0.shortcut."), ("encoder.",), ("heads.",)

    def __init__(
        self, *, in_channels: int = 1, out_channels: int = 4, width: int = 32, heads: int = 4, ablate: bool = False
    ) -> None:
        super().__init__()
        self.ablated = as_switch("ablate", ablate)
        first, shortcut = (nn.Conv2d(in_channels, width, side, padding=side // 2, bias=False) for side in (3, 1))
        stem = nn.Sequential(Residual(first, norm_conv(width, width), shortcut=shortcut), _block(width, width))
        self.encoder = nn.ModuleList([stem])
        for channels in (width << level for level in (1, 2, 3, 4)):
            attention = nn.Identity() if self.ablated else Residual(_Attention(channels, heads))
            mlp = Residual(norm_conv(channels, channels, 1))
            self.encoder.append(nn.Sequential(nn.MaxPool2d(2), _block(channels // 2, channels), attention, mlp))
        self.decoder = nn.ModuleList()
        for channels in (8 * width, 4 * width, 2 * width, width):
            last = channels == width
            across = None if self.ablated or last else _Attention(channels, heads, 2 * channels)
            self.decoder.append(_Up(channels, across, last))
        self.heads = nn.ModuleList(nn.Conv2d(width << level, out_channels, 1) for level in range(4))

    def predict(self, image: Tensor) -> list[Tensor]:
        skips = stage_outputs(self.encoder, image)
        decoded = [skips.pop()]
        for up in self.decoder:
            decoded.insert(0, up(decoded[0], skips.pop()))
        return [resized(self.heads[i](decoded[i]), image.shape[2:]) for i in range(4 if self.training else 1)]
