"""TransBTS (Wang et al., 2021): a convolutional U with a ViT at its bottom."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import as_switch
from .parts import Network3D, Position, Residual, ViT, conv_norm, stage_outputs


def _block(width: int) -> Residual:
    def half() -> list[nn.Module]:
        return [nn.GroupNorm(math.gcd(8, width), width), nn.ReLU(inplace=True), nn.Conv3d(width, width, 3, padding=1)]

    return Residual(*half(), *half())


def _pair(before: int, after: int) -> list[nn.Module]:
    return [conv_norm(before, after, dims=3), conv_norm(after, after, dims=3)]


class _Up(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Sequential(nn.Conv3d(2 * width, width, 1), nn.ConvTranspose3d(width, width, 2, 2))
        self.join = nn.Sequential(nn.Conv3d(2 * width, width, 1), Residual(*_pair(width, width)))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.join(torch.cat([skip, self.up(x)], dim=1))


class TransBTS(Network3D):
    """Ablated, it loses the ViT layers; the token convolution and the position table stay."""

    multiple = (8, 8, 8)
    roles = ("stem.0.",), ("stem.", "encoder.", "tokens.", "position.", "transformer."), ("head.",)

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 4,
        patch_size: Sequence[int] = (128, 128, 128),
        width: int = 16,
        embed_width: int = 512,
        heads: int = 8,
        depth: int = 4,
        ablate: bool = False,
    ) -> None:
        super().__init__()
        self.ablated, bottom = as_switch("ablate", ablate), 8 * width
        self.stem = nn.Sequential(nn.Conv3d(in_channels, width, 3, padding=1), nn.Dropout3d(0.2))
        self.encoder = nn.ModuleList([_block(width)])
        for channels, blocks in ((2 * width, 2), (4 * width, 2), (bottom, 4)):
            down = nn.Conv3d(channels // 2, channels, 3, 2, 1)
            self.encoder.append(nn.Sequential(down, *(_block(channels) for _ in range(blocks))))
        self.tokens = nn.Sequential(nn.BatchNorm3d(bottom), nn.ReLU(), nn.Conv3d(bottom, embed_width, 3, padding=1))
        self.position, self.dropout = Position(embed_width, patch_size, 8, std=0), nn.Dropout(0.1)
        self.transformer = (
            nn.Identity() if self.ablated else ViT(embed_width, heads, depth, 8, 0.1, qkv_bias=False, norm=False)
        )
        self.neck = nn.Sequential(*_pair(embed_width, bottom), Residual(*_pair(bottom, bottom)))
        self.decoder = nn.ModuleList(_Up(width << level) for level in (2, 1, 0))
        self.head = nn.Conv3d(width, out_channels, 1)

    def predict(self, image: Tensor) -> list[Tensor]:
        skips = stage_outputs(self.encoder, self.stem(image))
        x = self.neck(self.transformer(self.dropout(self.position(self.tokens(skips.pop())))))
        for up in self.decoder:
            x = up(x, skips.pop())
        return [self.head(x)]
