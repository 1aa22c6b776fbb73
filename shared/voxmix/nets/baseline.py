"""The nnU-Net baseline."""

from collections.abc import Sequence

import torch
from monai.networks.nets import DynUNet

from ..errors import VoxmixError
from .supervised import DeeplySupervisedUNet


class BaselineUNet(DeeplySupervisedUNet):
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
        if stages < 3 or not isinstance(width, int):
            raise VoxmixError(f"the U-Net cannot have {stages} stages of width {width}. Give 3 or more, and one width.")
        fine = [side == max(token_size) for side in token_size]
        strides = [[1, 1, 1], [2 if axis else 1 for axis in fine]] + [[2, 2, 2]] * (stages - 2)
        filters = [min(width << stage, max_width) for stage in range(stages)]
        super().__init__(strides, filters, min(outputs, stages - 1), checkpointing)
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
        self.encoder.extend([net.input_block, *net.downsamples, net.bottleneck])
        self.decoder.extend(net.upsamples)
        self.heads.extend(net.get_output_block(level) for level in range(self.outputs))
        self.heads.apply(net.initialize_weights)

    @torch.jit.unused
    def weight_roles(self) -> dict[str, tuple[str, ...]]:
        """Where the parameters that fine-tuning treats specially are, as prefixes of their names."""
        return {"stem": ("encoder.0.conv1.",), "encoder": ("encoder.",), "heads": ("heads.",)}
