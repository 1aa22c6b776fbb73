"""TransUNet, R50-ViT-B/16 (Chen et al., 2021): a 2D ResNet, a ViT on its deepest map, and a light decoder.

The stem's pooling is padded, where the authors' code fills the skip with zeros.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import as_switch
from .parts import InstanceNorm, Network2D, Position, Residual, ViT, conv_norm, doubled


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
    """Ablated, it loses the ViT layers and their final norm; the token convolution and the position table stay."""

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

    def predict_slices(self, image: Tensor) -> list[Tensor]:
        x, skips = image, []
        for stage in self.encoder:
            skips.append(x := stage(x))
        x = self.neck(self.transformer(self.dropout(self.position(self.tokens(skips.pop())))))
        for step in self.decoder:
            x = step(torch.cat([doubled(x), skips.pop()], dim=1) if skips else doubled(x))
        return [self.head(x)]
