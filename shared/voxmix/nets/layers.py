"""What the networks share: base classes, padding, and small layers on channels-last tokens.

Tokens are (batch, depth, height, width, channels). Layer norm and linear maps want the channels last, and the
convolution kernels read that layout without a copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..errors import VoxmixError
from .kernels.convolution import convolve_for_training, convolved_slabs, is_same_size, output_shape
from .kernels.pieces import eager_cpu, join

#: A stride or a kernel size for each stage of a network.
Triples = Sequence[Sequence[int]]


def as_switch(name: str, value: bool | str) -> bool:
    """MONAI's command line hands "false" over as text, which Python would take for true."""
    if str(value).lower() not in ("true", "false"):
        raise VoxmixError(f"{name} is '{value}'. Write True or False.")
    return str(value).lower() == "true"


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise VoxmixError(f"a width of {width} cannot be split into {heads} heads. Change one of them.")


class Network(nn.Module):
    """A segmentation network that tells fine-tuning where its parts are."""

    #: The prefixes of the names of the stem's, the encoder's and the heads' parameters.
    roles: tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]

    def weight_roles(self) -> dict[str, tuple[str, ...]]:
        return dict(zip(("stem", "encoder", "heads"), self.roles, strict=True))


class ConvUNet(Network):
    """The base of the convolutional U-Nets. A subclass fills ``encoder`` and ``decoder`` with their stages."""

    def __init__(self, multiple: list[int], widths: Sequence[int], checkpointing: bool) -> None:
        super().__init__()
        self.multiple, self.token_size, self.encoder_widths = multiple, [1, 1, 1], list(widths)
        self.checkpointing = as_switch("checkpointing", checkpointing)
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()

    def _skips(self, x: Tensor) -> list[Tensor]:
        skips: list[Tensor] = []
        for stage in self.encoder:
            if not torch.jit.is_scripting() and self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(stage, x, use_reentrant=False)
            else:
                x = stage(x)
            skips.append(x)
        return skips


@dataclass(frozen=True)
class Site:
    """One block's settings. Every mixer is built from this alone and uses what concerns it.

    Attributes:
        channels: the width of the tokens.
        heads: the number of attention heads.
        window: the side of an attention window, already shrunk to the stage's grid.
        shifted: whether this is one of the alternate blocks whose windows are shifted.
        relative_bias: whether position is encoded by a relative bias.
        norm: whether layer norms are built.
        flat: whether the slices are too thick to be neighbours here, so that each is mixed by itself.
    """

    channels: int
    heads: int = 1
    window: int = 4
    shifted: bool = False
    relative_bias: bool = False
    norm: bool = True
    flat: bool = False


def norm_layer(channels: int, enabled: bool) -> nn.Module:
    return nn.LayerNorm(channels) if enabled else nn.Identity()


def pad_to_multiple(image: Tensor, multiple: list[int]) -> Tensor:
    """Append zeros to the last three axes, up to a whole number of ``multiple``."""
    padding: list[int] = []
    for axis in (2, 1, 0):
        side = image.shape[axis - 3]
        padding += [0, (multiple[axis] - side % multiple[axis]) % multiple[axis]]
    return F.pad(image, padding) if max(padding) > 0 else image


def crop_padding(logits: Tensor, image: Tensor, padded: Tensor) -> Tensor:
    """Cut off the part of ``logits``, at whatever scale, that belongs to the padding."""
    d, h, w = [-(-image.shape[axis] * logits.shape[axis] // padded.shape[axis]) for axis in (2, 3, 4)]
    return logits[:, :, :d, :h, :w]


def channels_first(tokens: Tensor) -> Tensor:
    """The axis order that torch's convolutions take, with the channels still last in memory, where they are quicker.

    A single channel counts as contiguous wherever it lies, so only a copy can make it the last.
    """
    if tokens.shape[-1] == 1:
        tokens = tokens.clone(memory_format=torch.contiguous_format)
    return tokens.contiguous().movedim(-1, 1)


def three_wide(in_channels: int, out_channels: int, stride: Sequence[int] = (1, 1, 1), flat: bool = False) -> "Conv":
    """A padded 3×3×3 convolution, or a 1×3×3 one."""
    return Conv(in_channels, out_channels, (1 if flat else 3, 3, 3), as_triple(stride), (0 if flat else 1, 1, 1))


def as_triple(sides: Sequence[int]) -> tuple[int, int, int]:
    return sides[0], sides[1], sides[2]


class Conv(nn.Conv3d):
    """A convolution that takes and returns channels-last tokens."""

    padding: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and eager_cpu(input) and self.bias is not None:
            if not torch.is_grad_enabled():
                return self.in_slabs(input)
            if is_same_size(self.weight, self.stride, self.padding) and self.in_channels > 1:
                return convolve_for_training(input.contiguous(), self.weight, self.bias)
        if self.kernel_size[0] == 1 and self.kernel_size[1] > 1 and self.stride[0] == 1:  # 2D kernels are quicker
            slices = channels_first(input.flatten(0, 1))
            x = F.conv2d(slices, self.weight[:, :, 0], self.bias, self.stride[1:], self.padding[1:])
            return x.permute(0, 2, 3, 1).unflatten(0, [input.shape[0], -1])
        x = F.conv3d(channels_first(input), self.weight, self.bias, self.stride, self.padding)
        return x.permute(0, 2, 3, 4, 1).contiguous()  # torch's kernel for small grids puts the channels first

    def in_slabs(self, x: Tensor, then: Sequence[nn.Module] = ()) -> Tensor:
        """The convolution, then layers that treat each token alone, on a CPU and without gradients."""
        assert self.bias is not None
        slabs = convolved_slabs(x, self.weight, self.bias, self.stride, self.padding)
        for layer in then:
            slabs = map(layer, slabs)
        return join(slabs, output_shape(x, self.weight, self.stride, self.padding))


class Expand(nn.Module):
    """A transposed convolution whose kernel equals its stride, computed as one linear map a token.

    The parameters keep the transposed convolution's layout and initial scale, which differs from a linear layer's.
    """

    def __init__(self, in_channels: int, out_channels: int, factor: Sequence[int]) -> None:
        super().__init__()
        layer = nn.ConvTranspose3d(in_channels, out_channels, as_triple(factor))
        assert layer.bias is not None
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        b, d, h, w, width = x.shape
        _, channels, fd, fh, fw = self.weight.shape
        if not torch.jit.is_scripting() and eager_cpu(x) and b * d * h * w < width:  # reorder the smaller of the two
            x = (x @ self.weight.flatten(1)).view(b, d, h, w, channels, fd, fh, fw).permute(0, 1, 5, 2, 6, 3, 7, 4)
            return x.reshape(b, d * fd, h * fh, w * fw, channels) + self.bias
        x = F.linear(x, self.weight.permute(2, 3, 4, 1, 0).flatten(0, 3), self.bias.repeat(fd * fh * fw))
        x = x.view(b, d, h, w, fd, fh, fw * channels).permute(0, 1, 4, 2, 5, 3, 6)
        return x.reshape(b, d * fd, h * fh, w * fw, channels)


class DropPath(nn.Module):
    """Stochastic depth: in training, drop a residual branch for a whole sample and scale up the others."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = float(rate)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0.0:
            return x
        keep = torch.rand([x.shape[0], 1, 1, 1, 1], device=x.device) >= self.rate
        return x * (keep.to(x.dtype) / (1 - self.rate))


def is_as_built(network: nn.Module) -> bool:
    """Whether it has no layer of the user's own, no hook, and has not been through ``torch.compile``."""
    return network._compiled_call_impl is None and all(
        type(layer).__module__.startswith(("torch.nn.", "monai.", "einops.", "voxmix."))
        and "forward" not in vars(layer)
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        for layer in network.modules()
    )
