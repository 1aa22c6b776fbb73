"""Cutting a training patch from a prepared scan, and the augmentations that MONAI's transforms do in another way."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, RandomizableTransform, Transform
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn import functional as F

from ..image.resample import apply_matrices, axis_matrices
from ..image.volume import cut_block


def split_uniform(random: np.random.RandomState, low: float, high: float) -> float:
    """A fair coin picks the part of the range below or above 1; the value is uniform within that part."""
    if low < 1 < high:
        low, high = (low, 1) if random.rand() < 0.5 else (1, high)
    return float(random.uniform(low, high))


class SamplePatchd(Randomizable, Transform):
    """Replace ``image`` and ``label`` by a patch, reading only the block that it covers.

    If the item's ``foreground`` is true, the patch is centred on a random voxel of a random organ, as far as the scan
    allows. Space outside the scan is zero and background. Rotation is rigid in millimetres. A patch of one slice
    stays in its slice.

    Args:
        degrees: the largest rotation about each axis.
        scale: the range of the one factor for all axes; above 1 widens the field of view.
        order: 3 interpolates the image with cubic splines, 1 linearly. Each class's mask is interpolated linearly.
        in_plane: turn and scale within the slices only, as suits thick ones.
        full_turn: the share of rotations that take any angle within the slices.
    """

    def __init__(
        self,
        patch_size: Sequence[int],
        spacing: Sequence[float],
        rotate_prob: float = 0.0,
        degrees: float = 30.0,
        scale_prob: float = 0.0,
        scale: Sequence[float] = (0.7, 1.4),
        order: int = 3,
        in_plane: bool = False,
        full_turn: float = 0.0,
    ) -> None:
        self.patch_size, self.spacing = np.array(patch_size), np.array(spacing)
        self.rotate_prob, self.degrees, self.scale_prob, self.scale = rotate_prob, degrees, scale_prob, scale
        self.order, self.in_plane, self.full_turn = order, in_plane or patch_size[0] == 1, full_turn

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        image, label, matrix, offset = self.block(data)
        if matrix is not None:
            image, label = self._warp(image.astype(np.float32), label, matrix, offset)
        item = {key: value for key, value in data.items() if key not in ("positions", "foreground")}
        return item | {"image": image.astype(np.float32), "label": label[None]}

    def block(self, data: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray]:
        """Draw a patch, and cut the image and the label that it covers.

        The patch's voxel ``v`` lies at ``matrix @ v + offset`` in them. Without a matrix, they are the patch itself.
        """
        image, label = np.asarray(data["image"]), np.asarray(data["label"])
        if label.ndim == 4:  # one of MONAI's transforms came first
            label = label[0]
        start = self._start(np.array(label.shape), data["positions"], data["foreground"])
        matrix = np.eye(3)
        if self.R.rand() < self.rotate_prob:
            angles = self.R.uniform(-self.degrees, self.degrees, 3) * ([1, 0, 0] if self.in_plane else 1)
            if self.full_turn and self.R.rand() < self.full_turn:
                angles[0] *= 180 / self.degrees
            rotation = Rotation.from_euler("xyz", angles, degrees=True)
            matrix = rotation.as_matrix() * self.spacing / self.spacing[:, None]
        if self.R.rand() < self.scale_prob:
            matrix[:, self.in_plane :] *= split_uniform(self.R, *self.scale)
        if np.array_equal(matrix, np.eye(3)):
            return cut_block(image, start, self.patch_size), cut_block(label, start, self.patch_size), None, np.zeros(3)
        half = (self.patch_size - 1) / 2
        centre = start + half
        corners = np.array(list(itertools.product(*zip(-half, half, strict=True)))) @ matrix.T + centre
        margin = np.array([0 if self.in_plane else self.order, self.order, self.order])
        start = np.floor(corners.min(axis=0) + 1e-9).astype(int) - margin
        size = np.ceil(corners.max(axis=0) - 1e-9).astype(int) + margin + 1 - start
        return cut_block(image, start, size), cut_block(label, start, size), matrix, centre - start - matrix @ half

    def _start(self, shape: np.ndarray, positions: np.ndarray, foreground: bool) -> np.ndarray:
        slack = shape - self.patch_size
        low, high = np.minimum(slack, 0), np.maximum(slack, 0)
        start = self.R.randint(low, high + 1)
        if foreground and len(positions):
            organ = positions[positions[:, 0] == self.R.choice(np.unique(positions[:, 0]))]
            centred = np.clip(organ[self.R.randint(len(organ)), 1:] - self.patch_size // 2, low, high)
            start = np.where(slack > 0, centred, start)
        return start

    def _warp(
        self, image: np.ndarray, label: np.ndarray, matrix: np.ndarray, offset: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        half, size = (self.patch_size - 1) / 2, np.array(label.shape)

        # grid_sample wants positions in -1..1 with the last axis first. In plane, it takes the slices for channels.
        centre = matrix @ half + offset
        theta = np.column_stack([matrix * half, centre - (size - 1) / 2]) * 2 / np.maximum(size - 1, 1)[:, None]
        theta = theta[:0:-1, [2, 1, 3]] if self.in_plane else theta[::-1, [2, 1, 0, 3]]
        sides = self.patch_size.tolist()[self.in_plane :]
        # affine_grid warns of a side of 1, whose two ends are the same here.
        grid = F.affine_grid(torch.tensor(theta[None]).float(), [1, 1, *np.maximum(sides, 2)], align_corners=True)
        grid = grid[:, *map(slice, sides)]

        def linear(channels: np.ndarray, places: torch.Tensor = grid) -> np.ndarray:
            values = torch.from_numpy(channels.astype(np.float32, copy=False))
            if self.in_plane:
                slices = F.grid_sample(values.flatten(0, 1)[None], places, align_corners=True)
                return slices.view(-1, *self.patch_size).numpy()
            return F.grid_sample(values[None], places, align_corners=True)[0].numpy()

        # Only voxels that an organ reaches need each class's share.
        classes, label = label, np.zeros(self.patch_size, np.uint8)
        present = np.flatnonzero(np.bincount(classes.ravel())).astype(np.uint8)
        if present.any() and self.in_plane:
            label = present[linear(classes == present[:, None, None, None]).argmax(axis=0)]
        elif present.any() and (near := linear(classes[None] > 0)[0] > 0).any():
            shares = linear(classes == present[:, None, None, None], grid[:, torch.from_numpy(near)][None, None])
            label[near] = present[shares.argmax(axis=0).ravel()]
        if self.order == 1:
            return linear(image), label
        first = int(self.in_plane)
        matrix, offset = matrix[first:, first:], offset[first:]
        parts = image.reshape(-1, *size[first:])
        warped = [ndimage.affine_transform(part, matrix, offset, tuple(sides), order=self.order) for part in parts]
        return np.reshape(warped, (-1, *self.patch_size)), label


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
