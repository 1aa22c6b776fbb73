"""A U-Net that learns as much as it can from few operations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...errors import VoxmixError
from ..kernels.convolution import convolve_for_training, is_same_size
from ..kernels.pieces import eager_cpu
from ..layers import ConvUNet, Triples, channels_first, pad_to_multiple
from .nnunet import total_stride

#: Each level's width as a multiple of the first's. Doubling would spend the time on the deepest levels' weights.
_GROWTH = (1, 2, 3, 5, 8, 10, 12, 14)


class Conv3d(nn.Conv3d):
    """Torch's layer, with quicker gradients on a CPU. It keeps the name, from which a study draws its first weights."""

    padding: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and self._takes_the_kernel(input):
            return convolve_for_training(input.movedim(1, -1), self.weight, self.bias).movedim(-1, 1)
        return self._conv_forward(input, self.weight, self.bias)

    @torch.jit.unused
    def _takes_the_kernel(self, x: Tensor) -> bool:
        suits = is_same_size(self.weight, self.stride, self.padding) and self.in_channels > 1
        return suits and eager_cpu(x) and torch.is_grad_enabled()


#: The convolution, its transpose and the norm, by whether the network is 2D.
_LAYERS: dict[bool, tuple[type, type, type]] = {
    True: (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d),
    False: (Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d),
}


class CompactUNet(ConvUNet):
    """One convolution at full size and two at each lower level, with batch norm, ReLU and skips that are added.

    It takes any input size and has one head. If no stride or kernel crosses the slices, it is a 2D network that takes
    each slice alone.

    Args:
        width: channels of the first level, or of each.
        strides, kernels: a triple for each level.
    """

    roles = ("encoder.0.0.",), ("encoder.",), ("head.",)

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 5,
        width: int | Sequence[int] = 16,
        strides: Triples,
        kernels: Triples,
        checkpointing: bool = False,
    ) -> None:
        widths = [width * times for times in _GROWTH[: len(strides)]] if isinstance(width, int) else list(width)
        if len(widths) != len(strides):
            raise VoxmixError(f"width is {width}, but there are {len(strides)} stages. Give one number, or one each.")
        super().__init__(total_stride(strides), widths, checkpointing)
        self.flat = all(triple[0] == 1 for triple in (*strides, *kernels))
        conv, up, norm = _LAYERS[self.flat]
        steps = [tuple(stride[self.flat :]) for stride in strides]

        def unit(before: int, level: int, stride: Sequence[int] | int = 1) -> list[nn.Module]:
            kernel = tuple(kernels[level][self.flat :])
            padding = tuple(side // 2 for side in kernel)
            layer = conv(before, widths[level], kernel, stride, padding, bias=False)
            return [layer, norm(widths[level]), nn.ReLU(inplace=True)]

        levels = range(len(widths) - 1)
        self.encoder.append(nn.Sequential(*unit(in_channels, 0)))
        self.encoder += [
            nn.Sequential(*unit(widths[i], i + 1, steps[i + 1]), *unit(widths[i + 1], i + 1)) for i in levels
        ]
        self.decoder.extend(
            _Up(up(widths[i + 1], widths[i], steps[i + 1], steps[i + 1], bias=False), unit(widths[i], i))
            for i in reversed(levels)
        )
        self.head = conv(widths[0], out_channels, 1)

    def _levels(self, image: Tensor) -> list[Tensor]:
        x = pad_to_multiple(image, self.multiple).movedim(1, -1)
        return self._skips(channels_first(x.flatten(0, 1) if self.flat else x))

    def _tokens(self, x: Tensor, batch: int) -> Tensor:
        return x.movedim(1, -1).unflatten(0, [batch, -1]) if self.flat else x.movedim(1, -1)

    def encode(self, image: Tensor) -> list[Tensor]:
        """Each encoder level's map, channels last, the finest first."""
        return [self._tokens(level, len(image)) for level in self._levels(image)]

    def forward(self, image: Tensor) -> Tensor:
        skips = self._levels(image)
        x = skips.pop()
        for level in self.decoder:
            if not torch.jit.is_scripting() and self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(level, x, skips.pop(), use_reentrant=False)
            else:
                x = level(x, skips.pop())
        d, h, w = image.shape[2:]
        return self._tokens(self.head(x), len(image))[:, :d, :h, :w].movedim(-1, 1).contiguous()


class _Up(nn.Module):
    def __init__(self, up: nn.Module, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.up, self.mix = up, nn.Sequential(*layers)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.mix(self.up(x).add_(skip))
