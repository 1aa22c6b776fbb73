"""What the published networks share: base classes that take any input size, and layers with channels first."""

import math
from collections.abc import Iterable, Sequence

import torch
from monai.networks.blocks import MLPBlock
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import Network, check_heads, crop_padding, pad_to_multiple


class Network3D(Network):
    """Pads its input to ``multiple``, and crops the logits that :meth:`predict` gives for it.

    In training mode it returns a list of logits, the main head's first.
    """

    multiple: Sequence[int]
    #: Whether :meth:`predict` is a 2D network, which gets the slices of all volumes as one batch.
    flat = False

    def predict(self, image: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def padded(self, image: Tensor) -> Tensor:
        return pad_to_multiple(image, list(self.multiple))

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        padded = self.padded(image)
        if self.flat:
            by_slice = self.predict(padded.transpose(1, 2).flatten(0, 1))
            logits = [head.unflatten(0, (-1, padded.shape[2])).transpose(1, 2) for head in by_slice]
        else:
            logits = self.predict(padded)
        logits = [crop_padding(head, image, padded) for head in logits]
        return logits if self.training else logits[0]


class Network2D(Network3D):
    """Takes each slice of a volume by itself. It also takes plain slices, (batch, channels, h, w)."""

    multiple, flat = (1, 16, 16), True

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        if image.ndim == 5:
            return super().forward(image)
        logits = super().forward(image[:, :, None])
        return logits[:, :, 0] if isinstance(logits, Tensor) else [head[:, :, 0] for head in logits]


def stage_outputs(stages: Iterable[nn.Module], x: Tensor) -> list[Tensor]:
    """Run the stages one after another, and keep the result of each."""
    outputs = []
    for stage in stages:
        x = stage(x)
        outputs.append(x)
    return outputs


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    """A 2D or 3D map, interpolated linearly."""
    if tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear" if x.ndim == 4 else "trilinear")


def doubled(x: Tensor) -> Tensor:
    return resized(x, [2 * side for side in x.shape[2:]])


def conv_norm(
    before: int, after: int, kernel: int = 3, stride: int = 1, *, dims: int = 2, relu: bool = True
) -> nn.Sequential:
    """A convolution, batch norm and ReLU. The norm would cancel a bias, so there is none."""
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    layers = [conv(before, after, kernel, stride, kernel // 2, bias=False), norm(after)]
    return nn.Sequential(*layers, *[nn.ReLU(inplace=True)] * relu)


def norm_conv(before: int, after: int, kernel: int = 3) -> nn.Sequential:
    """The same three layers in 2D, with the convolution last."""
    conv = nn.Conv2d(before, after, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(before), nn.ReLU(inplace=True), conv)


class Residual(nn.Module):
    """``after(shortcut(x) + layers(x))``; a missing part does nothing."""

    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None, after: nn.Module | None = None) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.shortcut, self.after = shortcut or nn.Identity(), after or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.shortcut(x) + self.layers(x))


class InstanceNorm(nn.GroupNorm):
    """Instance norm, except that a map of under eight voxels is normalised over its channels too.

    Alone, one voxel would always become zero, and torch refuses it.
    """

    def __init__(self, channels: int, affine: bool = False) -> None:
        super().__init__(channels, channels, affine=affine)

    def forward(self, input: Tensor) -> Tensor:
        groups = self.num_groups if math.prod(input.shape[2:]) >= 8 else 1
        if (
            groups > 1 and input.element_size() == 2
        ):  # CUDA's autocast would run a group norm, and all after it, in 32 bits
            return F.instance_norm(input, weight=self.weight, bias=self.bias, eps=self.eps)
        return F.group_norm(input, groups, self.weight, self.bias, self.eps)


def replace_instance_norms(network: nn.Module) -> None:
    """Put :class:`InstanceNorm` in the place of torch's, which in MONAI's networks have no parameters."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.InstanceNorm3d):
            network.set_submodule(name, InstanceNorm(layer.num_features))


class Position(nn.Module):
    """Adds a learned vector for each token of a map. The table is resized for a map of another size."""

    def __init__(self, width: int, patch_size: Sequence[int], token: int, std: float = 0.02) -> None:
        super().__init__()
        self.table = nn.Parameter(std * torch.randn(1, width, *(math.ceil(side / token) for side in patch_size)))

    def forward(self, x: Tensor) -> Tensor:
        return x + resized(self.table, x.shape[2:])


class ViTLayer(nn.Module):
    """Residual attention over all tokens, then a residual MLP, each after a layer norm."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float, qkv_bias: bool) -> None:
        super().__init__()
        check_heads(width, heads)
        self.heads = heads
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = Residual(nn.LayerNorm(width), MLPBlock(width, hidden, dropout))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.mlp(x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))


class ViT(nn.Module):
    """``depth`` layers on the positions of a map, which keeps its shape."""

    def __init__(
        self, width: int, heads: int, depth: int, ratio: int, dropout: float, qkv_bias: bool = True, norm: bool = True
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(ViTLayer(width, heads, ratio * width, dropout, qkv_bias) for _ in range(depth)))
        self.norm = nn.LayerNorm(width) if norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.layers(x.flatten(2).transpose(1, 2))).transpose(1, 2).reshape(x.shape)
