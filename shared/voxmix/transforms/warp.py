"""Cutting training patches from prepared scans, and turning and scaling a batch of them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from ..image.volume import cut_block
from .augment import split_uniform

#: The classes whose masks are interpolated together, so that a hundred organs need no more memory than these.
_CLASSES_AT_ONCE = 6
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
#: For each block of a stack that is to be warped, its row and its size before padding.
Sizes = Mapping[int, Sequence[int]]


class Block(NamedTuple):
    """The part of a scan that a patch covers. The patch's voxel ``v`` lies at ``affine @ (*v, 1)`` in it.

    Without an ``affine``, it is the patch itself.
    """

    image: np.ndarray
    label: np.ndarray
    affine: np.ndarray | None = None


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
        image, label = self.warp(**stack_blocks([self.draw(data)], self.patch_size))
        item = {key: value for key, value in data.items() if key not in ("positions", "foreground")}
        return item | {"image": image[0].numpy(), "label": label[0].numpy()}

    def draw(self, data: Mapping[str, Any]) -> Block:
        """Draw a patch's place, angles and scale, and cut its block."""
        image, label = np.asarray(data["image"]), np.asarray(data["label"])
        if label.ndim == 4:  # one of MONAI's transforms came first
            label = label[0]
        start = self._start(np.array(label.shape), np.asarray(data["positions"]), data["foreground"])
        matrix = np.eye(3)
        if self.R.rand() < self.rotate_prob:
            angles = self.R.uniform(-self.degrees, self.degrees, 3) * ([1, 0, 0] if self.in_plane else 1)
            if self.full_turn and self.R.rand() < self.full_turn:
                angles[0] *= 180 / self.degrees
            matrix = _rotation(np.radians(angles)) * self.spacing / self.spacing[:, None]
        if self.R.rand() < self.scale_prob:
            matrix[:, self.in_plane :] *= split_uniform(self.R, *self.scale)
        if np.array_equal(matrix, np.eye(3)):
            return Block(cut_block(image, start, self.patch_size), cut_block(label, start, self.patch_size))
        half = (self.patch_size - 1) / 2
        centre = start + half
        corners = (_CORNERS * half) @ matrix.T + centre
        margin = np.array([0 if self.in_plane else self.order, self.order, self.order])
        start = np.floor(corners.min(axis=0) + 1e-9).astype(int) - margin
        size = np.ceil(corners.max(axis=0) - 1e-9).astype(int) + margin + 1 - start
        affine = np.column_stack([matrix, centre - start - matrix @ half])
        return Block(cut_block(image, start, size), cut_block(label, start, size), affine)

    def _start(self, shape: np.ndarray, positions: np.ndarray, foreground: bool) -> np.ndarray:
        slack = shape - self.patch_size
        low, high = np.minimum(slack, 0), np.maximum(slack, 0)
        start = self.R.randint(low, high + 1)
        if foreground and len(positions):
            organs = np.flatnonzero(np.bincount(positions[:, 0]))
            rows = np.flatnonzero(positions[:, 0] == organs[self.R.randint(len(organs))])
            centred = np.clip(positions[rows[self.R.randint(len(rows))], 1:] - self.patch_size // 2, low, high)
            start = np.where(slack > 0, centred, start)
        return start

    def warp(
        self, image: Tensor, label: Tensor, affine: Tensor, warped: Sizes, classes: list[int], linear: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The patches of stacked blocks, on their device. ``linear`` rules out splines, which need the host."""
        inner: Any = (..., *map(slice, self.patch_size))
        patches, labels = image[inner].to(torch.float32, copy=True), label[inner].clone()
        if warped:
            rows = torch.tensor(list(warped)).to(image.device, non_blocking=True)
            image, label, grid = image[rows].float(), label[rows], self._grid(affine, image.shape[2:])
            is_linear = linear or self.order == 1
            patches[rows] = self._interpolate(image, grid) if is_linear else self._splines(image, affine, warped)
            labels[rows] = self._strongest_class(label, grid, classes)
        return patches, labels

    def _grid(self, affine: Tensor, block: Sequence[int]) -> Tensor:
        """Where each voxel lies in its block, as ``grid_sample`` wants it: from −1 to 1, with the last axis first."""
        axes, sides = range(self.in_plane, 3), self.patch_size.tolist()
        coordinates = []
        for to in reversed(axes):
            row = affine[:, to].view(-1, 4, *[1] * len(axes)) * (2 / (block[to] - 1))
            place = row[:, 3] - 1
            for axis in axes:
                place = place + row[:, axis] * torch.arange(sides[axis], device=row.device).view(-1, *[1] * (2 - axis))
            coordinates.append(place)
        return torch.stack(coordinates, -1)

    def _interpolate(self, values: Tensor, grid: Tensor) -> Tensor:
        """In plane, the slices pass for channels."""
        sampled = F.grid_sample(values.flatten(1, 1 + self.in_plane), grid, align_corners=True)
        return sampled.view(len(values), -1, *self.patch_size.tolist())

    def _strongest_class(self, label: Tensor, grid: Tensor, classes: list[int]) -> Tensor:
        """The background has the share that the other ``classes`` leave."""
        result = label.new_zeros(len(label), 1, *self.patch_size.tolist())
        strongest, total = torch.zeros_like(result, dtype=torch.float32), torch.zeros_like(result, dtype=torch.float32)
        for first in range(0, len(classes), _CLASSES_AT_ONCE):
            values = classes[first : first + _CLASSES_AT_ONCE]
            shares = self._interpolate(torch.cat([label == value for value in values], 1).float(), grid)
            for value, share in zip(values, shares.split(1, 1), strict=True):
                result.masked_fill_(share > strongest, value)
                strongest, total = torch.maximum(strongest, share), total + share
        return result * (strongest > 1 - total)

    def _splines(self, images: Tensor, affines: Tensor, sizes: Sizes) -> Tensor:
        first = int(self.in_plane)
        sides = tuple(self.patch_size[first:])
        patches = [
            ndimage.affine_transform(part, affine[first:, first:], output_shape=sides, order=self.order)
            for image, affine, size in zip(images.numpy(), affines.numpy(), sizes.values(), strict=True)
            for part in image[:, *map(slice, size)].reshape(-1, *size[first:])
        ]
        return torch.from_numpy(np.reshape(patches, (len(images), -1, *self.patch_size)))


def stack_blocks(blocks: Sequence[Block], patch_size: np.ndarray) -> dict[str, Any]:
    """The arguments of :meth:`SamplePatchd.warp`. Each block is padded at its far ends to a common size."""
    size = np.max([tuple(patch_size), *(block.label.shape for block in blocks)], axis=0)
    image = np.zeros((len(blocks), len(blocks[0].image), *size), blocks[0].image.dtype)
    label = np.zeros((len(blocks), 1, *size), blocks[0].label.dtype)
    for row, block in enumerate(blocks):
        inner: Any = (row, ..., *map(slice, block.label.shape))
        image[inner], label[inner] = block.image, block.label
    warped = {row: block.label.shape for row, block in enumerate(blocks) if block.affine is not None}
    affine = np.array([blocks[row].affine for row in warped], np.float32)
    classes = np.flatnonzero(np.bincount(label[label > 0].astype(int))).tolist()
    tensors = {"image": image, "label": label, "affine": affine}
    return {name: torch.from_numpy(array) for name, array in tensors.items()} | {"warped": warped, "classes": classes}


def _rotation(angles: np.ndarray) -> np.ndarray:
    """About the first axis, then the second, then the third."""
    (cx, cy, cz), (sx, sy, sz) = np.cos(angles), np.sin(angles)
    first = np.array([[1, 0, 0], [0, cx, -sx], [0, sx, cx]])
    second = np.array([[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]])
    return np.array([[cz, -sz, 0], [sz, cz, 0], [0, 0, 1]]) @ second @ first
