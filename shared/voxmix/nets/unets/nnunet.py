"""nnU-Net's networks: its rule for strides and kernels, the thesis's baseline, and version 2's two U-Nets."""

import math
from collections.abc import Sequence

import torch
from monai.networks.nets import DynUNet
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ...errors import VoxmixError
from ..layers import ConvUNet, Triples, as_switch, as_triple, crop_padding, pad_to_multiple


def topology(
    spacing: Sequence[float], patch_size: Sequence[float], min_edge: int = 4
) -> tuple[list[list[int]], list[list[int]]]:
    """The strides and the kernels of each stage, the finest first. A patch of one slice keeps both flat.

    A stage halves the axes that have at least twice ``min_edge`` voxels left and less than twice the finest spacing
    among those. A coarse axis is not convolved along until the others have caught up with it, or at the last stage.

    >>> topology([3, 1, 1], [8, 16, 16])
    ([[1, 1, 1], [1, 2, 2], [2, 2, 2]], [[1, 3, 3], [3, 3, 3], [3, 3, 3]])
    """
    axes = range(1 if patch_size[0] == 1 else 0, 3)
    mm, sides = {axis: spacing[axis] for axis in axes}, list(patch_size)
    strides, kernels, convolved = [[1, 1, 1]], [], set[int]()
    while long := [axis for axis in axes if sides[axis] >= 2 * min_edge]:
        halved = [axis for axis in long if mm[axis] / min(mm[other] for other in long) < 2]
        if len(halved) == 1 and sides[halved[0]] < 3 * min_edge:
            break
        convolved |= {axis for axis in axes if mm[axis] / min(mm.values()) < 2}
        kernels.append([3 if axis in convolved else 1 for axis in range(3)])
        strides.append([2 if axis in halved else 1 for axis in range(3)])
        for axis in halved:
            mm[axis], sides[axis] = 2 * mm[axis], math.ceil(sides[axis] / 2)
    return strides, [*kernels, [3 if axis in axes else 1 for axis in range(3)]]


def total_stride(strides: Sequence[Sequence[int]]) -> list[int]:
    """What each side of a patch must be a multiple of."""
    return [math.prod(axis) for axis in zip(*strides, strict=True)]


def token_size(spacing: Sequence[float], patch_size: Sequence[int], long_from: float = math.inf) -> list[int]:
    """Two voxels, and one along a coarse axis. Twice that along a side of the patch that is ``long_from`` or more."""
    sides = zip(spacing, patch_size, strict=True)
    return [(1 if mm > 2.5 * min(spacing) or side == 1 else 2) << (side >= long_from) for mm, side in sides]


_ONES = (1, 1, 1)


def stage_widths(stages: int, width: int = 32, max_width: int = 320) -> list[int]:
    return [min(width << stage, max_width) for stage in range(stages)]


def stage_blocks(stages: int, residual: bool) -> tuple[list[int], list[int]]:
    """How many blocks nnU-Net gives each stage of its encoder, and of its decoder."""
    if residual:
        return [1, 3, 4, *[6] * stages][:stages], [1] * (stages - 1)
    return [2] * stages, [2] * (stages - 1)


class DeeplySupervisedUNet(ConvUNet):
    """In training mode it returns the logits of its first ``outputs`` heads, the finest first.

    A subclass fills ``encoder``, ``decoder`` and ``heads``. A stage of the decoder takes the level below and a skip.
    """

    def __init__(self, strides: Triples, widths: Sequence[int], outputs: int, checkpointing: bool) -> None:
        super().__init__(total_stride(strides), widths, checkpointing)
        self.outputs, self.heads = outputs, nn.ModuleList()

    def _padded(self, image: Tensor) -> Tensor:
        padded = pad_to_multiple(image, self.multiple)
        if list(padded.shape[2:]) == self.multiple:  # instance norm needs more than one voxel at the lowest level
            padded = torch.cat([padded, torch.zeros_like(padded)], dim=4)
        return padded

    def encode(self, image: Tensor) -> list[Tensor]:
        """Each encoder stage's map, channels last, the finest first."""
        return [level.movedim(1, -1) for level in self._skips(self._padded(image))]

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        padded = self._padded(image)
        skips = self._skips(padded)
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

    roles = ("encoder.0.conv1.",), ("encoder.",), ("heads.",)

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
        filters = stage_widths(stages, width, max_width)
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
        inputs = [2 * after] + [after] * (blocks - 1)  # the first also gets the skip
        self.blocks = nn.Sequential(*(ConvNorm(channels, after, kernel) for channels in inputs))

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

    roles = ("encoder.0.0.conv.",), ("encoder.",), ("heads.",)

    def __init__(
        self,
        *,
        in_channels: int,
        out_channels: int,
        width: int | Sequence[int] = 32,
        max_width: int = 320,
        strides: Triples,
        kernels: Triples,
        residual: bool = False,
        blocks: Sequence[int] | None = None,
        decoder_blocks: Sequence[int] | None = None,
        checkpointing: bool = False,
    ) -> None:
        stages, residual = len(strides), as_switch("residual", residual)
        widths = stage_widths(stages, width, max_width) if isinstance(width, int) else list(width)
        usual = stage_blocks(stages, residual)
        blocks, decoder_blocks = blocks or usual[0], decoder_blocks or usual[1]
        _check_topology(strides, kernels)
        _check_counts("width", widths, stages, stages)
        _check_counts("blocks", blocks, stages, stages)
        _check_counts("decoder_blocks", decoder_blocks, stages - 1, stages)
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


def _check_topology(strides: Triples, kernels: Triples) -> None:
    stages = len(strides)
    if stages < 2 or list(strides[0]) != [1, 1, 1] or any(len(stride) != 3 or min(stride) < 1 for stride in strides):
        raise VoxmixError(f"the U-Net cannot have the strides {strides}. Give two or more triples, [1, 1, 1] first.")
    if len(kernels) != stages or any(len(kernel) != 3 or any(side % 2 == 0 for side in kernel) for kernel in kernels):
        raise VoxmixError(f"the U-Net cannot have the kernels {kernels}. Give {stages} triples of odd numbers.")


def _check_counts(name: str, given: Sequence[int], count: int, stages: int) -> None:
    if len(given) != count or min(given) < 1:
        raise VoxmixError(f"a U-Net of {stages} stages cannot have {name} {given}. Give {count} positive numbers.")
