"""nnFormer (Zhou et al., 2021) in its brain-tumour configuration, from the blocks of the thesis's network."""

from typing import Any

import torch
from torch import Tensor, nn

from ..layers import Conv, Expand, Site, as_switch, pad_to_multiple
from ..mixer.attention import WindowAttention, attend, from_windows, to_windows
from ..mixer.blocks import Block, DecoderStage, EncoderStage, embedding
from .parts import Network3D


class _SkipAttention(WindowAttention):
    """The upsampled map is the query as it is; keys and values come from the skip. Windows are not shifted."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.qkv = nn.Linear(site.channels, 2 * site.channels)

    def across(self, query: Tensor, skip: Tensor) -> Tensor:
        b, d, h, w, c = query.shape
        m = min(self.window, d, h, w)
        x = pad_to_multiple(torch.cat([query, self.qkv(skip)], dim=4).movedim(4, 1), [m] * 3).movedim(1, 4)
        mixed = attend(to_windows(x, m).view(-1, m**3, 3, self.heads, c // self.heads), self._relative_bias(m), None)
        return self.proj(from_windows(mixed.reshape(b, -1, m**3, c), m, list(x.shape[1:4]))[:, :d, :h, :w])


class _Up(DecoderStage):
    """Its first block attends from the upsampled map to the skip."""

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        first: Any = self.blocks[0]
        up = self.up(x)
        x = up + skip + first.drop_path(first.mixer.across(first.norm(up), first.norm(skip)))
        x = x + first.drop_path(first.mlp(x))
        for block in list(self.blocks)[1:]:
            x = block(x)
        return x


class NNFormer(Network3D):
    """Ablated, it has no blocks, a linear 4×4×4 tokeniser, and linear 2×2×2 merging between its stages."""

    multiple = (32, 32, 32)
    roles = ("embed.conv1.",), ("embed.", "encoder."), ("head.",)

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 4,
        width: int = 96,
        heads: int = 3,
        depth: int = 2,
        drop_path: float = 0.2,
        ablate: bool = False,
    ) -> None:
        super().__init__()
        self.ablated = as_switch("ablate", ablate)

        def blocks(level: int, place: int, stages: int, count: int, first: type = WindowAttention) -> list[Block]:
            built = []
            for index in range(0 if self.ablated else depth):
                site = Site(width << level, count, 8 if level == 2 else 4, index % 2 == 1, relative_bias=True)
                rate = drop_path * (place * depth + index) / (stages * depth - 1)
                built.append(Block(WindowAttention if index else first, site, 4, rate))
            return built

        self.embed = embedding(in_channels, width, (4, 4, 4), norm=True)
        self.encoder = nn.ModuleList(
            EncoderStage(width << i - 1 if i else None, width << i, blocks(i, i, 4, heads << i), True) for i in range(4)
        )
        if self.ablated:
            self.embed = nn.Sequential()
            self.embed.conv1, self.embed.norm1 = Conv(in_channels, width, 4, 4), nn.LayerNorm(width)
        for i in () if self.ablated else (1, 2, 3):
            self.encoder.set_submodule(f"{i}.down.conv", Conv(width << i - 1, width << i, 3, 2, 1))
        stage = DecoderStage if self.ablated else _Up
        self.decoder = nn.ModuleList(
            stage(width << i + 1, width << i, blocks(i, 2 - i, 3, heads << i + 1, _SkipAttention), True)
            for i in (2, 1, 0)
        )
        self.head = Expand(width, out_channels, (4, 4, 4))

    def predict(self, image: Tensor) -> list[Tensor]:
        x, skips = self.embed(image.movedim(1, 4)), []
        for stage in self.encoder:
            x, skip = stage(x)
            skips.append(skip)
        x = skips.pop()
        for stage in self.decoder:
            x = stage(x, skips.pop())
        return [self.head(x).movedim(4, 1).contiguous()]
