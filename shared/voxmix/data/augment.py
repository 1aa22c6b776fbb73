"""The recipe's augmentations that MONAI's own transforms do in another way. Each changes a patch's ``image``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from monai.transforms import RandomizableTransform
from scipy import ndimage

from .resample import apply_matrices, axis_matrices
from .sampling import split_uniform


class _ChannelAugmentation(RandomizableTransform):
    """With probability ``prob``, change each channel by its own draw from ``limits``."""

    def __init__(self, prob: float, limits: Sequence[float]) -> None:
        super().__init__(prob)
        self.limits = limits

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if self.R.rand() >= self.prob:
            return dict(data)
        channels = [self.change(channel) for channel in np.asarray(data["image"])]
        return {**data, "image": np.stack(channels).astype(np.float32)}

    def change(self, channel: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class RandBlurd(_ChannelAugmentation):
    """A Gaussian blur with one σ, in voxels, for all axes."""

    def change(self, channel: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(channel, self.R.uniform(*self.limits))


class RandContrastd(_ChannelAugmentation):
    """Scale about the mean, and clip to the former range."""

    def change(self, channel: np.ndarray) -> np.ndarray:
        mean = channel.mean()
        return np.clip((channel - mean) * split_uniform(self.R, *self.limits) + mean, channel.min(), channel.max())


class RandLowResolutiond(_ChannelAugmentation):
    """Shrink by nearest neighbour and enlarge again with cubic splines."""

    def change(self, channel: np.ndarray) -> np.ndarray:
        shrink, enlarge = self.matrices(channel.shape, self.R.uniform(*self.limits))
        return apply_matrices(apply_matrices(channel, shrink), enlarge)

    def matrices(self, shape: Sequence[int], factor: float) -> tuple[list[np.ndarray], list[np.ndarray]]:
        small = [max(1, round(side * factor)) for side in shape]
        return axis_matrices(shape, small, (1, 1, 1), 0), axis_matrices(small, shape, (1, 1, 1), 3)


class RandGammad(_ChannelAugmentation):
    """A gamma curve on values scaled to [0, 1], with the mean and standard deviation restored."""

    def __init__(self, prob: float, limits: Sequence[float], negate: bool = False) -> None:
        super().__init__(prob, limits)
        self.sign = -1 if negate else 1

    def change(self, channel: np.ndarray) -> np.ndarray:
        values = self.sign * channel
        curved = self.sign * ((values - values.min()) / (np.ptp(values) + 1e-7)) ** split_uniform(self.R, *self.limits)
        return (curved - curved.mean()) / (curved.std() + 1e-8) * channel.std() + channel.mean()


class RandShadingd(RandomizableTransform):
    """The uneven gain of an MRI coil: a smooth field multiplies what lies above each channel's darkest value.

    The field's logarithm has a standard deviation of up to ``strength`` at the patch's corners, edges and middle.
    """

    def __init__(self, prob: float, strength: float) -> None:
        super().__init__(prob)
        self.strength = strength

    def draw_field(self, shape: Sequence[int]) -> np.ndarray | None:
        if self.R.rand() >= self.prob:
            return None
        knots = [min(side, 3) for side in shape]
        logarithm = self.R.uniform(0, self.strength) * (self.R.normal(size=knots) + self.R.normal())
        return np.exp(apply_matrices(logarithm, axis_matrices(knots, shape, (1, 1, 1), 3))).astype(np.float32)

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        image = np.asarray(data["image"])
        if (field := self.draw_field(image.shape[1:])) is None:
            return dict(data)
        darkest = image.min(axis=(1, 2, 3), keepdims=True)
        return {**data, "image": (image - darkest) * field + darkest}


class RandMirrord(RandomizableTransform):
    """Mirror ``image`` and ``label`` along each of the spatial ``dims``, each with probability ``prob``."""

    def __init__(self, dims: Sequence[int], prob: float = 0.5) -> None:
        super().__init__(prob)
        self.dims = dims

    def draw_axes(self) -> tuple[int, ...]:
        return tuple(dim + 1 for dim in self.dims if self.R.rand() < self.prob)

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        axes = self.draw_axes()
        return {**data, **{key: np.flip(np.asarray(data[key]), axes).copy() for key in ("image", "label")}}
