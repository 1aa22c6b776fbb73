"""What nnU-Net's networks have in common: a U that takes any input size and has a head at several levels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .layers import crop_padding, pad_to_multiple
from .switch import as_switch
from .topology import total_stride


class DeeplySupervisedUNet(nn.Module):
    """In training mode it returns the logits of its first ``outputs`` heads, the finest first.

    A subclass fills ``encoder``, ``decoder`` and ``heads``. A stage of the decoder takes the level below and a skip.
    """

    def __init__(
        self, strides: Sequence[Sequence[int]], widths: Sequence[int], outputs: int, checkpointing: bool
    ) -> None:
        super().__init__()
        self.multiple, self.token_size, self.encoder_widths = total_stride(strides), [1, 1, 1], list(widths)
        self.outputs, self.checkpointing = outputs, as_switch("checkpointing", checkpointing)
        self.encoder, self.decoder, self.heads = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()

    def _padded(self, image: Tensor) -> Tensor:
        padded = pad_to_multiple(image, self.multiple)
        if list(padded.shape[2:]) == self.multiple:  # instance norm needs more than one voxel at the lowest level
            padded = torch.cat([padded, torch.zeros_like(padded)], dim=4)
        return padded

    def _levels(self, x: Tensor) -> list[Tensor]:
        skips: list[Tensor] = []
        for stage in self.encoder:
            if not torch.jit.is_scripting() and self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(stage, x, use_reentrant=False)
            else:
                x = stage(x)
            skips.append(x)
        return skips

    def encode(self, image: Tensor) -> list[Tensor]:
        """Each encoder stage's map, channels last, the finest first."""
        return [level.movedim(1, -1) for level in self._levels(self._padded(image))]

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        padded = self._padded(image)
        skips = self._levels(padded)
        x = skips.pop()
        decoded: list[Tensor] = []
        for stage in self.decoder:
            if not torch.jit.is_scripting() and self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(stage, x, skips.pop(), use_reentrant=False)
            else:
                x = stage(x, skips.pop())
            decoded.insert(0, x)
        logits: list[Tensor] = []
        for level, head in enumerate(self.heads):
            if level < (self.outputs if self.training else 1):
                logits.append(crop_padding(head(decoded[level]), image, padded))
        if self.training:
            return logits
        return logits[0]
