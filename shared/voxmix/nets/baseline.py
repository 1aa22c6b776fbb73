"""The nnU-Net baseline."""

import math
from collections.abc import Sequence

import torch
from monai.networks.nets import DynUNet
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import VoxmixError
from .layers import crop_padding, pad_to_multiple
from .switch import as_switch


class BaselineUNet(nn.Module):
    """MONAI's DynUNet, padded so that any input size works. The defaults are the thesis's baseline.

    In training mode it returns a list of logits, the finest first.

    Args:
        width: channels of the first level. They double from there, up to ``max_width``.
        stages: the number of levels, at least 3.
        token_size: as in :class:`MixerUNet`. An axis with a smaller side than the others counts as coarse: the
            first level neither convolves along it nor halves it.
        outputs: how many levels have a head, at most.
        checkpointing: save memory in training by computing each level again in the backward pass.
    """

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 5,
        width: int = 32,
        max_width: int = 320,
        stages: int = 6,
        token_size: Sequence[int] = (2, 4, 4),
        outputs: int = 4,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        if stages < 3 or not isinstance(width, int):
            raise VoxmixError(f"the U-Net cannot have {stages} stages of width {width}. Give 3 or more, and one width.")
        self.checkpointing = as_switch("checkpointing", checkpointing)
        fine = [side == max(token_size) for side in token_size]
        strides = [[1, 1, 1], [2 if axis else 1 for axis in fine]] + [[2, 2, 2]] * (stages - 2)
        filters = [min(width << stage, max_width) for stage in range(stages)]
        self.multiple = [math.prod(axis) for axis in zip(*strides, strict=True)]
        net = DynUNet(
            spatial_dims=3,
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=[[3 if axis else 1 for axis in fine]] + [[3, 3, 3]] * (stages - 1),
            strides=strides,
            upsample_kernel_size=strides[1:],
            filters=filters,
        )
        # DynUNet's own wiring stores each weight under two names, and with deep supervision it cannot be scripted.
        self.encoder = nn.ModuleList([net.input_block, *net.downsamples, net.bottleneck])
        self.token_size, self.encoder_widths = [1, 1, 1], filters
        self.decoder = net.upsamples
        self.heads = nn.ModuleList(net.get_output_block(level) for level in range(min(outputs, stages - 1)))
        self.heads.apply(net.initialize_weights)

    def _padded(self, image: Tensor) -> Tensor:
        padded = pad_to_multiple(image, self.multiple)
        if list(padded.shape[2:]) == self.multiple:  # instance norm needs more than one voxel at the lowest level
            padded = torch.cat([padded, torch.zeros_like(padded)], dim=4)
        return padded

    def _levels(self, x: Tensor) -> list[Tensor]:
        skips: list[Tensor] = []
        for block in self.encoder:
            if not torch.jit.is_scripting() and self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
            skips.append(x)
        return skips

    def encode(self, image: Tensor) -> list[Tensor]:
        """Each encoder level's map, channels last, the finest first."""
        return [level.movedim(1, -1) for level in self._levels(self._padded(image))]

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        padded = self._padded(image)
        skips = self._levels(padded)
        x = skips.pop()
        decoded: list[Tensor] = []
        for block in self.decoder:
            if not torch.jit.is_scripting() and self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(block, x, skips.pop(), use_reentrant=False)
            else:
                x = block(x, skips.pop())
            decoded.insert(0, x)
        logits: list[Tensor] = []
        for level, head in enumerate(self.heads):
            if level == 0 or self.training:
                logits.append(crop_padding(head(decoded[level]), image, padded))
        if self.training:
            return logits
        return logits[0]

    @torch.jit.unused
    def weight_roles(self) -> dict[str, tuple[str, ...]]:
        """Where the parameters that fine-tuning treats specially are, as prefixes of their names."""
        return {"stem": ("encoder.0.conv1.",), "encoder": ("encoder.",), "heads": ("heads.",)}
