"""TransUNet and TransFuse: two ways to combine a 2D ResNet with a ViT."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import as_switch
from .parts import (
    InstanceNorm,
    Network2D,
    Position,
    Residual,
    ViT,
    conv_norm,
    doubled,
    norm_conv,
    resized,
    stage_outputs,
)


class _StandardisedConv(nn.Conv2d):
    """Each filter is used with a mean of zero and a variance of one."""

    def __init__(self, before: int, after: int, kernel: int, stride: int = 1) -> None:
        super().__init__(before, after, kernel, stride, kernel // 2, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        weight = F.layer_norm(self.weight, self.weight.shape[1:])
        return F.conv2d(input, weight, None, self.stride, self.padding)


def _conv(before: int, after: int, kernel: int, stride: int = 1, relu: bool = True) -> nn.Sequential:
    norm = nn.GroupNorm(math.gcd(32, after, max(after // 2, 1)), after)
    return nn.Sequential(_StandardisedConv(before, after, kernel, stride), norm, *[nn.ReLU(inplace=True)] * relu)


def _stage(before: int, inner: int, blocks: int, stride: int) -> list[Residual]:
    def bottleneck(before: int, stride: int, shortcut: nn.Module | None) -> Residual:
        layers = _conv(before, inner, 1), _conv(inner, inner, 3, stride), _conv(inner, 4 * inner, 1, relu=False)
        return Residual(*layers, shortcut=shortcut, after=nn.ReLU(inplace=True))

    shortcut = nn.Sequential(_StandardisedConv(before, 4 * inner, 1, stride), InstanceNorm(4 * inner, affine=True))
    return [bottleneck(before, stride, shortcut), *(bottleneck(4 * inner, 1, None) for _ in range(blocks - 1))]


class TransUNet(Network2D):
    """R50-ViT-B/16 (Chen et al., 2021): a ResNet, a ViT on its deepest map, and a light decoder.

    The stem's pooling is padded, where the authors' code fills the skip with zeros.
    Ablated, it loses the ViT layers and their final norm; the token convolution and the position table stay.
    """

    roles = ("encoder.0.0.",), ("encoder.", "tokens.", "position.", "transformer."), ("head.",)

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 4,
        patch_size: Sequence[int] = (1, 512, 512),
        width: int = 64,
        embed_width: int = 768,
        heads: int = 12,
        depth: int = 12,
        ablate: bool = False,
    ) -> None:
        super().__init__()
        self.ablated = as_switch("ablate", ablate)
        self.encoder = nn.ModuleList([
            _conv(in_channels, width, 7, 2),
            nn.Sequential(nn.MaxPool2d(3, 2, 1), *_stage(width, width, 3, 1)),
            nn.Sequential(*_stage(4 * width, 2 * width, 4, 2)),
            nn.Sequential(*_stage(8 * width, 4 * width, 9, 2)),
        ])  # fmt: skip
        self.tokens = nn.Conv2d(16 * width, embed_width, 1)
        self.position, self.dropout = Position(embed_width, patch_size[-2:], 16, std=0), nn.Dropout(0.1)
        self.transformer = nn.Identity() if self.ablated else ViT(embed_width, heads, depth, 4, 0.1)
        self.neck = conv_norm(embed_width, 8 * width)
        steps = (16 * width, 4 * width), (8 * width, 2 * width), (3 * width, width), (width, 16)
        self.decoder = nn.ModuleList(nn.Sequential(conv_norm(a, b), conv_norm(b, b)) for a, b in steps)
        self.head = nn.Conv2d(16, out_channels, 3, padding=1)

    def predict(self, image: Tensor) -> list[Tensor]:
        skips = stage_outputs(self.encoder, image)
        x = self.neck(self.transformer(self.dropout(self.position(self.tokens(skips.pop())))))
        for step in self.decoder:
            x = step(torch.cat([doubled(x), skips.pop()], dim=1) if skips else doubled(x))
        return [self.head(x)]


def _block(before: int, after: int, stride: int = 1) -> Residual:
    shortcut = None if before == after else conv_norm(before, after, 1, stride, relu=False)
    layers = conv_norm(before, after, 3, stride), conv_norm(after, after, relu=False)
    return Residual(*layers, shortcut=shortcut, after=nn.ReLU(inplace=True))


class _Fusion(nn.Module):
    """Joins the convolutional map gated by pixel, the Transformer's gated by channel, and their product."""

    def __init__(self, width: int, other: int, reduction: int) -> None:
        super().__init__()
        self.by_pixel = conv_norm(2, 1, 7, relu=False)
        hidden = max(other // reduction, 1)
        self.by_channel = nn.Sequential(nn.Conv2d(other, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, other, 1))
        self.local, self.wide = (conv_norm(before, width, 1, relu=False) for before in (width, other))
        self.product = conv_norm(width, width)
        joined, half = 2 * width + other, max(width // 2, 1)
        layers = norm_conv(joined, half, 1), norm_conv(half, half), norm_conv(half, width, 1)
        self.join = Residual(*layers, shortcut=nn.Conv2d(joined, width, 1), after=nn.Dropout2d(0.1))

    def forward(self, local: Tensor, wide: Tensor) -> Tensor:
        pixels = self.by_pixel(torch.stack([local.amax(1), local.mean(1)], dim=1)).sigmoid()
        channels = self.by_channel(wide.mean((2, 3), keepdim=True)).sigmoid()
        product = self.product(self.local(local) * self.wide(wide))
        return self.join(torch.cat([local * pixels, wide * channels, product], dim=1))


class _Up(nn.Module):
    """Doubles the grid and joins a skip that an attention gate has weighted."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.coarse, self.fine = (conv_norm(before, width, 1, relu=False) for before in (2 * width, width))
        self.gate = nn.Sequential(nn.ReLU(), conv_norm(width, 1, 1, relu=False), nn.Sigmoid())
        self.block = _block(3 * width, width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = doubled(x)
        return self.block(torch.cat([skip * self.gate(self.coarse(x) + self.fine(skip)), x], dim=1))


class TransFuse(Network2D):
    """TransFuse-S (Zhang et al., 2021): a ResNet and a ViT side by side, fused at three scales.

    Unlike the authors', its position table has at most 16×16 entries, and is resized to the input.
    Ablated, its second branch is the patch embedding and the position table, without the ViT.
    """

    roles = ("stem.0.0.", "tokens."), ("stem.", "resnet.", "tokens.", "position.", "transformer."), ("heads.",)

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 4,
        patch_size: Sequence[int] = (1, 512, 512),
        width: int = 64,
        embed_width: int = 384,
        heads: int = 6,
        depth: int = 8,
        ablate: bool = False,
    ) -> None:
        super().__init__()
        self.ablated = as_switch("ablate", ablate)
        self.stem = nn.Sequential(conv_norm(in_channels, width, 7, 2), nn.MaxPool2d(3, 2, 1))
        self.resnet = nn.ModuleList([nn.Sequential(*(_block(width, width) for _ in range(3)))])
        for channels, blocks in ((2 * width, 4), (4 * width, 6)):
            opening = _block(channels // 2, channels, 2)
            self.resnet.append(nn.Sequential(opening, *(_block(channels, channels) for _ in range(blocks - 1))))
        self.tokens = nn.Conv2d(in_channels, embed_width, 16, 16)
        # The reference's input is small, and the published count has no room for a table of all tokens at 512².
        self.position = Position(embed_width, [min(side, 256) for side in patch_size[-2:]], 16)
        self.transformer = nn.Identity() if self.ablated else ViT(embed_width, heads, depth, 4, 0.0)
        self.ups = nn.ModuleList([_block(embed_width, 2 * width), _block(2 * width, width)])
        self.fusions = nn.ModuleList(
            [_Fusion(4 * width, embed_width, 4), _Fusion(2 * width, 2 * width, 2), _Fusion(width, width, 1)]
        )
        self.decoder, self.dropout = nn.ModuleList([_Up(2 * width), _Up(width)]), nn.Dropout2d(0.2)
        self.necks = nn.ModuleList(conv_norm(width, width) for _ in range(2))
        self.necks.append(nn.Sequential(conv_norm(4 * width, width, 1), conv_norm(width, width)))
        self.heads = nn.ModuleList(nn.Conv2d(width, out_channels, 3, padding=1) for _ in range(3))

    def predict(self, image: Tensor) -> list[Tensor]:
        x, local = self.stem(image), []
        for stage in self.resnet:
            local.append(x := self.dropout(stage(x)))
        wide = [self.dropout(self.transformer(self.position(self.tokens(image))))]
        for up in self.ups:
            wide.append(self.dropout(up(doubled(wide[-1]))))
        fused = [fusion(local.pop(), wide_map) for fusion, wide_map in zip(self.fusions, wide, strict=True)]
        x = fused[0]
        for up, skip in zip(self.decoder, fused[1:], strict=True):
            x = up(x, skip)
        maps = (x, wide[-1], fused[0]) if self.training else (x,)
        return [resized(self.heads[i](self.necks[i](features)), image.shape[2:]) for i, features in enumerate(maps)]
