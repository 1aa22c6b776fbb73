"""UNETR and Swin UNETR (Hatamizadeh et al., 2022), from MONAI."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.networks import nets
from torch import Tensor, nn

from ...errors import VoxmixError
from ..layers import Network, as_switch, check_heads, crop_padding, pad_to_multiple
from .parts import Network3D, Position, replace_instance_norms


class UNETR(Network3D):
    """MONAI's layers, wired here because its own wiring takes one input size only.

    Ablated, the linear tokeniser alone feeds the decoder: the layers, the final norm and the position table go.
    """

    multiple = (16, 16, 16)
    roles = (
        ("tokens.", "encoder.0.layer.conv1.", "encoder.0.layer.conv3."),
        ("tokens.", "position.", "transformer.", "norm."),
        ("head.",),
    )

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 4,
        patch_size: Sequence[int] = (128, 128, 128),
        width: int = 16,
        embed_width: int = 768,
        heads: int = 12,
        ablate: bool = False,
    ) -> None:
        super().__init__()
        check_heads(embed_width, heads)
        self.ablated = as_switch("ablate", ablate)
        net = nets.UNETR(in_channels, out_channels, 16, width, embed_width, 4 * embed_width, heads)
        replace_instance_norms(net)
        for block in net.vit.blocks:
            block.norm_cross_attn = nn.Identity()  # MONAI builds it and never uses it
        self.tokens = net.vit.patch_embedding.patch_embeddings
        self.position = nn.Identity() if self.ablated else Position(embed_width, patch_size, 16)
        self.transformer = nn.ModuleList(nn.Identity() if self.ablated else block for block in net.vit.blocks)
        self.norm = nn.Identity() if self.ablated else net.vit.norm
        self.encoder = nn.ModuleList([net.encoder1, net.encoder2, net.encoder3, net.encoder4])
        self.decoder = nn.ModuleList([net.decoder5, net.decoder4, net.decoder3, net.decoder2])
        self.head = net.out

    def predict(self, image: Tensor) -> list[Tensor]:
        grid = self.position(self.tokens(image))
        x, taps = grid.flatten(2).transpose(1, 2), [image]
        for index, block in enumerate(self.transformer):
            x = block(x)
            if index in (3, 6, 9):
                taps.append(x.transpose(1, 2).reshape(grid.shape))
        x = self.norm(x).transpose(1, 2).reshape(grid.shape)
        for up, encode in zip(self.decoder, reversed(self.encoder), strict=True):
            x = up(x, encode(taps.pop()))
        return [self.head(x)]


class SwinUNETR(nets.SwinUNETR, Network):
    """MONAI's network under MONAI's weight names, for input of any size. ``width`` is its feature size.

    Ablated, the encoder keeps only its patch embedding and its patch merging.
    """

    multiple = (32, 32, 32)
    swinViT: Any
    roles = ("swinViT.patch_embed.proj.", "encoder1.layer.conv1.", "encoder1.layer.conv3."), ("swinViT.",), ("out.",)

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 14,
        width: int = 48,
        heads: int = 3,
        depth: int = 2,
        window: int = 7,
        checkpointing: bool = False,
        ablate: bool = False,
    ) -> None:
        if width % 12:
            raise VoxmixError(f"Swin UNETR cannot have a width of {width}. Give a multiple of 12.")
        check_heads(width, heads)
        wanted = torch.get_default_device()
        with torch.device("cpu" if wanted.type == "meta" else wanted):  # MONAI reads its drop rates from a tensor
            super().__init__(
                in_channels,
                out_channels,
                feature_size=width,
                depths=[depth] * 4,
                num_heads=[heads << stage for stage in range(4)],
                window_size=window,
                use_checkpoint=as_switch("checkpointing", checkpointing),
            )
        self.to(wanted)
        replace_instance_norms(self)
        self.token_size, self.encoder_widths = [2, 2, 2], [width << level for level in range(5)]
        self.ablated = as_switch("ablate", ablate)
        for stage in range(1, 5) if self.ablated else ():
            self.swinViT.get_submodule(f"layers{stage}.0").blocks = nn.ModuleList()

    def encode(self, image: Tensor) -> list[Tensor]:
        """The encoder's maps, channels last, the finest first."""
        return [skip.movedim(1, -1) for skip in self.swinViT(image, self.normalize)]

    def forward(self, x_in: Tensor) -> Tensor:
        padded = pad_to_multiple(x_in, list(self.multiple))
        return crop_padding(super().forward(padded), x_in, padded)
