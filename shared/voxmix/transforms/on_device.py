"""Warping and augmenting patches on the training device. A worker only cuts the block and draws the random numbers.

The worker goes through the same transforms as the host would, and takes the same draws from the same stream. Each
transform leaves an operation behind instead of its result.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.transforms import RandGaussianNoised, RandScaleIntensityd, RandShiftIntensityd
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from .augment import (
    RandBlurd,
    RandContrastd,
    RandGammad,
    RandLowResolutiond,
    RandMirrord,
    RandShadingd,
    SamplePatchd,
    split_uniform,
)

#: A function and its further arguments. It is called with the image and the label first, and returns both.
Operation = tuple[Any, ...]
Pair = tuple[Tensor, Tensor]


def obstacle(steps: Sequence[Any], keys: Sequence[str]) -> str | None:
    """Why the device cannot do these steps, if it cannot. Those before the sampler stay on the host."""
    if {*keys} != {"image", "label"}:
        return "a patch is not just an image and a label"
    if SamplePatchd not in (kinds := list(map(type, steps))):
        return "the patches are not cut by SamplePatchd"
    for step in steps[kinds.index(SamplePatchd) + 1 :]:
        if type(step) not in _DRAWS or getattr(step, "keys", ("image",)) != ("image",):
            return f"{type(step).__name__} has no form for the device"
    return None


def draw(sampler: SamplePatchd, steps: Sequence[Any], item: Mapping[str, Any]) -> dict[str, Any]:
    """The block that a patch covers, as it is stored, and the operations that turn it into the patch."""
    image, label, matrix, offset = sampler.block(item)
    sides, operations = sampler.patch_size.tolist(), list[Operation]()
    if matrix is not None:
        present = np.flatnonzero(np.bincount(label.ravel())).tolist()
        operations.append((_warp, np.column_stack([matrix, offset]).tolist(), sides, present, sampler.in_plane))
    for step in steps:
        operations += _DRAWS[type(step)](step, (len(image), *sides))
    return {"image": torch.from_numpy(image), "label": torch.from_numpy(label[None]), "operations": operations}


@dataclass
class _Place:
    buffer: torch.dtype
    part: slice
    shape: torch.Size


def pack(blocks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the tensors of a batch's blocks into one for each type. A worker opens a file for each that it sends."""
    parts, ends = defaultdict[torch.dtype, list[Tensor]](list), defaultdict[torch.dtype, int](int)

    def place(tensor: Tensor) -> _Place:
        parts[tensor.dtype].append(tensor.flatten())
        ends[tensor.dtype] += tensor.numel()
        return _Place(tensor.dtype, slice(ends[tensor.dtype] - tensor.numel(), ends[tensor.dtype]), tensor.shape)

    outline = tree_map_only(Tensor, place, blocks)
    return {"outline": outline, "buffers": {dtype: torch.cat(tensors) for dtype, tensors in parts.items()}}


def finish(packed: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    """The batch's ``image`` and ``label``, from what :func:`pack` gave. Nothing here waits for the device."""
    buffers = {dtype: buffer.to(device, non_blocking=True) for dtype, buffer in packed["buffers"].items()}
    patches = []
    blocks = tree_map_only(_Place, lambda slot: buffers[slot.buffer][slot.part].view(slot.shape), packed["outline"])
    for block in blocks:
        pair = block["image"].float(), block["label"]
        for function, *arguments in block["operations"]:
            pair = function(*pair, *arguments)
        patches.append(pair)
    images, labels = zip(*patches, strict=True)
    return {"image": torch.stack(images), "label": torch.stack(labels)}


def _warp(
    image: Tensor, label: Tensor, affine: list[list[float]], sides: list[int], present: list[int], in_plane: bool
) -> Pair:
    """``affine`` maps a voxel of the patch to its place in the block. In plane, the slices pass for channels."""
    axes = range(in_plane, 3)
    voxels = torch.meshgrid(*(torch.arange(sides[axis], device=image.device) for axis in axes), indexing="ij")
    places: list[Any] = [
        sum(affine[to][axis] * voxels[axis - in_plane] for axis in axes) + affine[to][3] for to in axes
    ]
    # grid_sample wants positions in -1..1 with the last axis first.
    grid = torch.stack([places[to - in_plane] * (2 / (image.shape[to + 1] - 1)) - 1 for to in axes][::-1], -1)

    def linear(values: Tensor) -> Tensor:
        return F.grid_sample(values.flatten(0, int(in_plane))[None], grid[None], align_corners=True).view(-1, *sides)

    classes, strongest = label.new_zeros(1, *sides), image.new_zeros(1, *sides)
    for value in present:  # one at a time, so that a hundred organs need no more memory than one
        share = linear((label == value).float())
        classes, strongest = classes.masked_fill(share > strongest, value), torch.maximum(share, strongest)
    return linear(image), classes


def _rescale(image: Tensor, label: Tensor, factor: Tensor | float, added: Tensor) -> Pair:
    return image * factor + added, label


def _filter(image: Tensor, label: Tensor, deep: Tensor, high: Tensor, wide: Tensor) -> Pair:
    """For each channel, a matrix along each axis."""
    image = (deep @ image.flatten(2)).view(image.shape)
    return high[:, None] @ image @ wide[:, None].mT, label


def _by_channel(reduce: Callable[..., Tensor], image: Tensor, **options: Any) -> Tensor:
    return reduce(image, dim=(1, 2, 3), keepdim=True, **options)


def _contrast(image: Tensor, label: Tensor, factor: Tensor) -> Pair:
    mean = _by_channel(torch.mean, image)
    return ((image - mean) * factor + mean).clamp(_by_channel(torch.amin, image), _by_channel(torch.amax, image)), label


def _gamma(image: Tensor, label: Tensor, gamma: Tensor, sign: int) -> Pair:
    values = sign * image - _by_channel(torch.amin, sign * image)
    curved = sign * (values / (_by_channel(torch.amax, values) + 1e-7)) ** gamma
    spread = _by_channel(torch.std, image, correction=0) / (_by_channel(torch.std, curved, correction=0) + 1e-8)
    return (curved - _by_channel(torch.mean, curved)) * spread + _by_channel(torch.mean, image), label


def _shade(image: Tensor, label: Tensor, field: Tensor) -> Pair:
    darkest = _by_channel(torch.amin, image)
    return (image - darkest) * field + darkest, label


def _mirror(image: Tensor, label: Tensor, axes: list[int]) -> Pair:
    return image.flip(axes), label.flip(axes)


def _floats(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def _draw_noise(step: RandGaussianNoised, shape: Sequence[int]) -> list[Operation]:
    """Running MONAI's transform on zeros gives its noise."""
    noise = np.asarray(step({"image": np.zeros(shape, np.float32)})["image"])
    return [(_rescale, 1.0, torch.from_numpy(noise))] if step._do_transform else []


def _draw_line(step: RandScaleIntensityd | RandShiftIntensityd, shape: Sequence[int]) -> list[Operation]:
    """Running MONAI's transform on the values 0 and 1 gives its offset and its factor."""
    ends = np.asarray(step({"image": np.tile(np.arange(2, dtype=np.float32), (shape[0], 1, 1, 1))})["image"])
    return [(_rescale, _floats(np.diff(ends)), _floats(ends[..., :1]))] if step._do_transform else []


def _draw_filter(step: RandBlurd | RandLowResolutiond, shape: Sequence[int]) -> list[Operation]:
    def matrices(value: float) -> list[np.ndarray]:
        if isinstance(step, RandLowResolutiond):
            return [enlarge @ shrink for shrink, enlarge in zip(*step.matrices(shape[1:], value), strict=True)]
        return [ndimage.gaussian_filter1d(np.eye(side), value, axis=0) for side in shape[1:]]

    if step.R.rand() >= step.prob:
        return []
    by_channel = [matrices(step.R.uniform(*step.limits)) for _ in range(shape[0])]
    return [(_filter, *map(_floats, zip(*by_channel, strict=True)))]


def _draw_curve(step: RandContrastd | RandGammad, shape: Sequence[int]) -> list[Operation]:
    if step.R.rand() >= step.prob:
        return []
    values = _floats([split_uniform(step.R, *step.limits) for _ in range(shape[0])]).view(-1, 1, 1, 1)
    return [(_gamma, values, step.sign) if isinstance(step, RandGammad) else (_contrast, values)]


def _draw_shading(step: RandShadingd, shape: Sequence[int]) -> list[Operation]:
    return [] if (field := step.draw_field(shape[1:])) is None else [(_shade, torch.from_numpy(field))]


def _draw_mirror(step: RandMirrord, shape: Sequence[int]) -> list[Operation]:
    return [(_mirror, axes)] if (axes := list(step.draw_axes())) else []


_DRAWS: dict[type, Callable[[Any, Sequence[int]], list[Operation]]] = {
    RandGaussianNoised: _draw_noise,
    RandScaleIntensityd: _draw_line,
    RandShiftIntensityd: _draw_line,
    RandBlurd: _draw_filter,
    RandLowResolutiond: _draw_filter,
    RandContrastd: _draw_curve,
    RandGammad: _draw_curve,
    RandMirrord: _draw_mirror,
    RandShadingd: _draw_shading,
}
