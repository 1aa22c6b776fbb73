"""Swin UNETR (Hatamizadeh et al., 2022), from MONAI."""

import torch
from monai.networks import nets
from torch import Tensor, nn

from ...errors import VoxmixError
from ..layers import crop_padding, pad_to_multiple
from ..switch import as_switch
from .parts import check_heads, replace_instance_norms


class SwinUNETR(nets.SwinUNETR):
    """MONAI's network under MONAI's weight names, for input of any size. ``width`` is its feature size.

    Ablated, the encoder keeps only its patch embedding and its patch merging.
    """

    multiple = (32, 32, 32)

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
        return [one.movedim(1, -1) for one in self.swinViT(image, self.normalize)]

    def forward(self, x_in: Tensor) -> Tensor:
        padded = pad_to_multiple(x_in, list(self.multiple))
        return crop_padding(super().forward(padded), x_in, padded)

    def weight_roles(self) -> dict[str, tuple[str, ...]]:
        """Where the parameters that fine-tuning treats specially are, as prefixes of their names."""
        stem = ("swinViT.patch_embed.proj.", "encoder1.layer.conv1.", "encoder1.layer.conv3.")
        return {"stem": stem, "encoder": ("swinViT.",), "heads": ("out.",)}
