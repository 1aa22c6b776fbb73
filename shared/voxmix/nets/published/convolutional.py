"""Three convolutional baselines: nnU-Net's ResEnc, and MONAI's MedNeXt and SegResNet under MONAI's weight names."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.networks import nets
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...errors import VoxmixError
from ..layers import Triples, as_switch
from ..unets.nnunet import PlannedUNet, stage_blocks
from .parts import Network3D

#: By the blocks of the deepest stage: each stage's blocks, and their expansion. 2, 4 and 8 are MedNeXt S, M and L.
_MEDNEXT = {
    1: ((1, 1, 1, 1, 1), (2, 2, 2, 2, 2)),
    2: ((2, 2, 2, 2, 2), (2, 2, 2, 2, 2)),
    4: ((3, 4, 4, 4, 4), (2, 3, 4, 4, 4)),
    8: ((3, 4, 8, 8, 8), (3, 4, 8, 8, 8)),
}


class ResEnc(PlannedUNet):
    """nnU-Net's U-Net with a residual encoder.

    Args:
        depth: the most blocks in a stage, of nnU-Net's 1, 3, 4, 6, 6, ...
        stages: how many ``strides`` there are.
    """

    def __init__(self, *, strides: Triples, depth: int = 6, stages: int | None = None, **arguments: Any) -> None:
        if stages not in (None, len(strides)):
            raise VoxmixError(f"strides is {strides}, but there are {stages} stages. Give a triple for each.")
        blocks = [min(count, depth) for count in stage_blocks(len(strides), True)[0]]
        super().__init__(strides=strides, residual=True, blocks=blocks, **arguments)


class _FiveLevels(Network3D):
    """A network of MONAI's that halves each axis four times. For patches of one slice it is built in 2D."""

    #: The ``depth`` of the published size.
    full_depth: int

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 4,
        patch_size: Sequence[int] = (128, 128, 128),
        width: int = 32,
        depth: int | None = None,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.flat, self.checkpointing = patch_size[0] == 1, as_switch("checkpointing", checkpointing)
        self.multiple = (1 if self.flat else 16, 16, 16)
        sizes = (2 if self.flat else 3, width, in_channels, out_channels)
        for name, child in self.build(sizes, self.full_depth if depth is None else depth).named_children():
            self.add_module(name, child)

    def build(self, sizes: tuple[int, int, int, int], depth: int) -> nn.Module:
        """MONAI's network. ``sizes`` are its first arguments: dimensions, width, and channels in and out."""
        raise NotImplementedError

    def run(self, blocks: Any, x: Tensor) -> Tensor:
        for block in blocks:
            again = self.checkpointing and torch.is_grad_enabled()
            x = checkpoint(block, x, use_reentrant=False) if again else block(x)
        return x

    def padded(self, image: Tensor) -> Tensor:
        padded = super().padded(image)
        if max(padded.shape[3 if self.flat else 2 :]) == 16:  # the norms need more than one voxel at the lowest level
            padded = torch.cat([padded, torch.zeros_like(padded)], dim=4)
        return padded


class MedNeXt(_FiveLevels):
    """ConvNeXt blocks with 3×3×3 kernels, also for the steps down and up. The default is size L."""

    full_depth = 8
    roles = (("stem.",), ("stem.", "enc_stages.", "down_blocks.", "bottleneck."), ("out_0.", "out_blocks."))
    stem: Any
    enc_stages: Any
    down_blocks: Any
    bottleneck: Any
    up_blocks: Any
    dec_stages: Any
    out_0: Any
    out_blocks: Any

    def build(self, sizes: tuple[int, int, int, int], depth: int) -> nn.Module:
        if depth not in _MEDNEXT:
            raise VoxmixError(f"MedNeXt has no depth {depth}. Give 2, 4 or 8 for its sizes S, M and L, or 1.")
        (*blocks, deepest), (*ratios, widest) = _MEDNEXT[depth]
        network = nets.MedNeXt(
            *sizes,
            encoder_expansion_ratio=ratios,
            decoder_expansion_ratio=ratios[::-1],
            bottleneck_expansion_ratio=widest,
            kernel_size=3,
            deep_supervision=True,
            use_residual_connection=True,
            blocks_down=blocks,
            blocks_bottleneck=deepest,
            blocks_up=blocks[::-1],
        )
        network.out_blocks[0].requires_grad_(False)  # as in nnU-Net, the coarsest head has no weight in the loss
        return network

    def predict(self, image: Tensor) -> list[Tensor]:
        x, skips, logits = self.stem(image), [], list[Tensor]()
        for stage, down in zip(self.enc_stages, self.down_blocks, strict=True):
            skips.append(self.run(stage, x))
            x = self.run([down], skips[-1])
        x = self.run(self.bottleneck, x)
        for up, stage, head in zip(self.up_blocks, self.dec_stages, [*self.out_blocks[1:], self.out_0], strict=True):
            x = self.run(stage, self.run([up], x) + skips.pop())
            if self.training or not skips:
                logits.insert(0, head(x))
        return logits


class SegResNet(_FiveLevels):
    """MONAI's ``SegResNetDS`` with instance norm and four heads, without the paper's autoencoder branch.

    Args:
        depth: the most blocks in a stage, of 1, 2, 2, 4, 4.
    """

    full_depth = 4
    roles = (("encoder.conv_init.",), ("encoder.",), tuple(f"up_layers.{level}.head." for level in range(4)))
    encoder: Any
    up_layers: Any

    def build(self, sizes: tuple[int, int, int, int], depth: int) -> nn.Module:
        blocks = tuple(min(count, depth) for count in (1, 2, 2, 4, 4))
        return nets.SegResNetDS(*sizes, norm="instance", blocks_down=blocks, dsdepth=4)

    def predict(self, image: Tensor) -> list[Tensor]:
        x, skips, logits = self.encoder.conv_init(image), [], list[Tensor]()
        for level in self.encoder.layers:
            skips.append(self.run(level["blocks"], x))
            x = level["downsample"](skips[-1])
        skips.pop()
        for level in self.up_layers:
            x = self.run(level["blocks"], level["upsample"](x) + skips.pop())
            if self.training or not skips:
                logits.insert(0, level["head"](x))
        return logits
