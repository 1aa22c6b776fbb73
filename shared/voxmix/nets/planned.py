"""nnU-Net v2's two networks, with strides and kernels given by stage."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import VoxmixError
from .layers import as_triple
from .supervised import DeeplySupervisedUNet
from .switch import as_switch

_ONES = (1, 1, 1)


def stage_widths(stages: int, width: int = 32, max_width: int = 320) -> list[int]:
    return [min(width << stage, max_width) for stage in range(stages)]


def stage_blocks(stages: int, residual: bool) -> tuple[list[int], list[int]]:
    """How many blocks nnU-Net gives each stage of its encoder, and of its decoder."""
    if residual:
        return [1, 3, 4, *[6] * stages][:stages], [1] * (stages - 1)
    return [2] * stages, [2] * (stages - 1)


class ConvNorm(nn.Module):
    """A convolution, an instance norm and, if ``active``, a leaky ReLU."""

    def __init__(
        self,
        before: int,
        after: int,
        kernel: Sequence[int],
        stride: Sequence[int] = _ONES,
        active: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__()
        padding = as_triple([side // 2 for side in kernel])
        self.conv = nn.Conv3d(before, after, as_triple(kernel), as_triple(stride), padding, bias=bias)
        self.norm = nn.InstanceNorm3d(after, affine=True)
        self.active = active

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        return F.leaky_relu_(x) if self.active else x


class ResidualBlock(nn.Module):
    """Two convolutions beside a shortcut that averages, then projects. It starts as the shortcut alone."""

    def __init__(self, before: int, after: int, kernel: Sequence[int], stride: Sequence[int] = _ONES) -> None:
        super().__init__()
        self.first = ConvNorm(before, after, kernel, stride)
        self.second = ConvNorm(after, after, kernel, active=False)
        self.pool = nn.AvgPool3d(as_triple(stride)) if max(stride) > 1 else nn.Identity()
        self.project = ConvNorm(before, after, _ONES, active=False, bias=False) if before != after else nn.Identity()
        nn.init.zeros_(self.second.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu_(self.second(self.first(x)) + self.project(self.pool(x)))


class UpStage(nn.Module):
    def __init__(self, before: int, after: int, kernel: Sequence[int], stride: Sequence[int], blocks: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(before, after, as_triple(stride), as_triple(stride))
        self.blocks = nn.Sequential(*(ConvNorm(after if at else 2 * after, after, kernel) for at in range(blocks)))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.blocks(torch.cat([self.up(x), skip], dim=1))


class PlannedUNet(DeeplySupervisedUNet):
    """nnU-Net's ``PlainConvUNet`` or ``ResidualEncoderUNet``, weight for weight, padded so that any input size works.

    In training mode it returns a list of logits, the finest first. nnU-Net gives its coarsest head no weight in the
    loss, so that head is frozen and not computed.

    Args:
        width: channels of the first stage, which double from there up to ``max_width``; or those of every stage.
        strides, kernels: a triple for each stage, as :func:`topology` gives them.
        residual: build the encoder of residual blocks, behind a stem of one convolution.
        blocks: for each stage of the encoder, how many convolutions or residual blocks it has. nnU-Net's by default.
        decoder_blocks: the convolutions of each stage of the decoder, the coarsest first.
        checkpointing: save memory in training by computing each stage again in the backward pass.
    """

    def __init__(
        self,
        *,
        in_channels: int,
        out_channels: int,
        width: int | Sequence[int] = 32,
        max_width: int = 320,
        strides: Sequence[Sequence[int]],
        kernels: Sequence[Sequence[int]],
        residual: bool = False,
        blocks: Sequence[int] | None = None,
        decoder_blocks: Sequence[int] | None = None,
        checkpointing: bool = False,
    ) -> None:
        stages, residual = len(strides), as_switch("residual", residual)
        widths = stage_widths(stages, width, max_width) if isinstance(width, int) else list(width)
        usual = stage_blocks(stages, residual)
        blocks, decoder_blocks = blocks or usual[0], decoder_blocks or usual[1]
        _check(strides, kernels, widths, blocks, decoder_blocks)
        super().__init__(strides, widths, max(stages - 2, 1), checkpointing)

        block = ResidualBlock if residual else ConvNorm
        for stage, (after, kernel) in enumerate(zip(widths, kernels, strict=True)):
            stem = [ConvNorm(in_channels, after, kernel)] if residual and not stage else []
            before = widths[stage - 1] if stage else after if residual else in_channels
            first = block(before, after, kernel, strides[stage])
            self.encoder.append(
                nn.Sequential(*stem, first, *(block(after, after, kernel) for _ in range(blocks[stage] - 1)))
            )
        self.decoder.extend(
            UpStage(widths[stage + 1], widths[stage], kernels[stage], strides[stage + 1], count)
            for stage, count in zip(reversed(range(stages - 1)), decoder_blocks, strict=True)
        )
        self.heads.extend(nn.Conv3d(channels, out_channels, 1) for channels in widths[:-1])
        self.heads[self.outputs :].requires_grad_(False)
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                nn.init.kaiming_normal_(layer.weight, a=0.01)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    @torch.jit.unused
    def weight_roles(self) -> dict[str, tuple[str, ...]]:
        """Where the parameters that fine-tuning treats specially are, as prefixes of their names."""
        return {"stem": ("encoder.0.0.conv.",), "encoder": ("encoder.",), "heads": ("heads.",)}


def _check(
    strides: Sequence[Sequence[int]],
    kernels: Sequence[Sequence[int]],
    widths: Sequence[int],
    blocks: Sequence[int],
    decoder_blocks: Sequence[int],
) -> None:
    stages = len(strides)
    if stages < 2 or list(strides[0]) != [1, 1, 1] or any(len(one) != 3 or min(one) < 1 for one in strides):
        raise VoxmixError(f"the U-Net cannot have the strides {strides}. Give two or more triples, [1, 1, 1] first.")
    if len(kernels) != stages or any(len(one) != 3 or any(side % 2 == 0 for side in one) for one in kernels):
        raise VoxmixError(f"the U-Net cannot have the kernels {kernels}. Give {stages} triples of odd numbers.")
    for name, given, count in (
        ("width", widths, stages),
        ("blocks", blocks, stages),
        ("decoder_blocks", decoder_blocks, stages - 1),
    ):
        if len(given) != count or min(given) < 1:
            raise VoxmixError(f"a U-Net of {stages} stages cannot have {name} {given}. Give {count} positive numbers.")
