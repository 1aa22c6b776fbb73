"""Augmentations of patches. Each draws its numbers patch by patch, and changes a whole batch at once on any device."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from monai.transforms import RandGaussianNoised, RandomizableTransform, RandScaleIntensityd, RandShiftIntensityd
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from ..image.resample import axis_matrices

Shape = Sequence[int]


def split_uniform(random: np.random.RandomState, low: float, high: float) -> float:
    """A fair coin picks the part of the range below or above 1; the value is uniform within that part."""
    if low < 1 < high:
        low, high = (low, 1) if random.rand() < 0.5 else (1, high)
    return float(random.uniform(low, high))


class Augmentation(RandomizableTransform):
    """With probability ``prob``, change the arrays that ``changes`` names. Calling it changes a single patch."""

    changes: Sequence[str] = ("image",)
    #: The other arrays that :meth:`change` takes, before the numbers.
    reads: Sequence[str] = ()
    #: Whether it makes patches unlike any of the training site's. Those become rarer towards the end of a run.
    imitates_a_scanner = False

    def numbers(self, shape: Shape) -> Sequence[Any]:
        """The random arrays for one patch of (channels, d, h, w). They have the same shapes for every patch."""
        raise NotImplementedError

    def change(self, image: Tensor, *numbers: Any) -> Tensor:
        """The changed batch. Each of the ``numbers`` has a row for each patch."""
        raise NotImplementedError

    def draw(self, shape: Shape) -> Sequence[Any] | None:
        return self.numbers(shape) if self.R.rand() < self.prob else None

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if (drawn := self.draw(data["image"].shape)) is None:
            return dict(data)
        read = [torch.from_numpy(np.array(data[key]))[None] for key in self.reads]
        numbers, changed = [*read, *stack_numbers([drawn])], dict(data)
        for key in self.changes:
            array = np.asarray(data[key], np.float32 if key == "image" else None).copy()
            changed[key] = self.change(torch.from_numpy(array)[None], *numbers)[0].numpy()
        return changed


def stack_numbers(drawn: Sequence[Sequence[Any]]) -> list[Tensor]:
    return [torch.from_numpy(np.array(rows, np.float32)) for rows in zip(*drawn, strict=True)]


def _by_channel(reduce: Callable[..., Tensor], image: Tensor, **options: Any) -> Tensor:
    return reduce(image, dim=(2, 3, 4), keepdim=True, **options)


def _with_moments_of(image: Tensor, changed: Tensor) -> Tensor:
    """``changed``, with each channel's mean and standard deviation as in ``image``."""
    image_mean, changed = _by_channel(torch.mean, image), changed - _by_channel(torch.mean, changed)
    old, new = (_by_channel(torch.mean, values.square()).sqrt() for values in (image - image_mean, changed))
    return changed * (old / (new + 1e-8)) + image_mean


def _along_axes(image: Tensor, deep: Tensor, high: Tensor, wide: Tensor) -> Tensor:
    """Apply a matrix along each axis. Each is (patches, channels, new, old), where 1 may stand for all."""
    image = (deep @ image.flatten(3)).unflatten(3, image.shape[3:])
    return high[:, :, None] @ image @ wide[:, :, None].mT


@lru_cache(maxsize=1024)
def _resizing(old: int, new: int, order: int) -> np.ndarray:
    return axis_matrices([old], [new], [1], order)[0]


class _ByChannel(Augmentation):
    """Each channel has its own draw from ``limits``."""

    def __init__(self, prob: float, limits: Sequence[float]) -> None:
        super().__init__(prob)
        self.limits = limits

    def numbers(self, shape: Shape) -> Sequence[Any]:
        return [np.reshape([split_uniform(self.R, *self.limits) for _ in range(shape[0])], (-1, 1, 1, 1))]


class _Filter(_ByChannel):
    def matrix(self, side: int, value: float) -> np.ndarray:
        raise NotImplementedError

    def numbers(self, shape: Shape) -> Sequence[Any]:
        values = [self.R.uniform(*self.limits) for _ in range(shape[0])]
        return [[self.matrix(side, value) for value in values] for side in shape[1:]]

    def change(self, image: Tensor, *matrices: Tensor) -> Tensor:
        return _along_axes(image, *matrices)


class RandBlurd(_Filter):
    """A Gaussian blur with one σ, in voxels, for all axes."""

    def matrix(self, side: int, value: float) -> np.ndarray:
        return ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), value, axis=0)


class RandLowResolutiond(_Filter):
    """Shrink by nearest neighbour and enlarge again with cubic splines."""

    def matrix(self, side: int, value: float) -> np.ndarray:
        small = max(1, round(side * value))
        # After a product of NumPy's own, its threads spin for a while and take the cores from torch's.
        return (torch.tensor(_resizing(small, side, 3)) @ torch.tensor(_resizing(side, small, 0))).numpy()


class RandContrastd(_ByChannel):
    """Scale about the mean, and clip to the former range."""

    def change(self, image: Tensor, *numbers: Tensor) -> Tensor:
        mean = _by_channel(torch.mean, image)
        return ((image - mean) * numbers[0] + mean).clamp(
            _by_channel(torch.amin, image), _by_channel(torch.amax, image)
        )


class RandGammad(_ByChannel):
    """A gamma curve on values scaled to [0, 1], with the mean and standard deviation restored."""

    def __init__(self, prob: float, limits: Sequence[float], negate: bool = False) -> None:
        super().__init__(prob, limits)
        self.sign = -1 if negate else 1

    def change(self, image: Tensor, *numbers: Tensor) -> Tensor:
        values = self.sign * image
        values = values - _by_channel(torch.amin, values)
        return _with_moments_of(image, self.sign * (values / (_by_channel(torch.amax, values) + 1e-7)) ** numbers[0])


class RandShadingd(Augmentation):
    """The uneven gain of an MRI coil: a smooth field multiplies what lies above each channel's darkest value.

    The field's logarithm has a standard deviation of up to ``strength`` at the patch's corners, edges and middle.
    A ``local`` field varies over a third of the patch, as near a surface coil. The patch is then standardised again,
    as its scan would be, with a random contrast and offset in place of what the rest of the scan would do to it.
    """

    def __init__(self, prob: float, strength: float, local: bool = False) -> None:
        super().__init__(prob)
        self.strength, self.local, self.imitates_a_scanner = strength, local, local

    def numbers(self, shape: Shape) -> Sequence[Any]:
        knots = [min(side, 4 if self.local else 3) for side in shape[1:]]
        logarithm = self.R.uniform(0, self.strength) * (self.R.normal(size=(1, *knots)) + self.R.normal())
        matrices = [_resizing(count, side, 3)[None] for count, side in zip(knots, shape[1:], strict=True)]
        line = [np.exp(self.R.uniform(-0.9, 0.4)), self.R.uniform(-0.3, 0.5)] if self.local else []
        return [logarithm, *matrices, *np.reshape(line, (-1, 1, 1, 1, 1))]

    def change(self, image: Tensor, *numbers: Tensor) -> Tensor:
        darkest = _by_channel(torch.amin, image)
        shaded = (image - darkest) * _along_axes(*numbers[:4]).exp() + darkest
        if not self.local:
            return shaded
        (contrast, offset), mean = numbers[4:], _by_channel(torch.mean, image)
        return (_with_moments_of(image, shaded) - mean) * contrast + mean + offset


class RandAppearanced(Augmentation):
    """Another protocol's contrast and texture, by random convolutions (Ouyang et al., doi:10.1109/TMI.2022.3224067).

    Each channel goes through four small layers with fresh random kernels of side 1 or 3. A random share of the result
    is blended in, and the mean and the standard deviation are restored. With ``in_plane``, no kernel crosses slices.
    """

    imitates_a_scanner = True
    _WIDTHS = (1, 2, 2, 2, 1)

    def __init__(self, prob: float, in_plane: bool = False) -> None:
        super().__init__(prob)
        self.in_plane = in_plane

    def numbers(self, shape: Shape) -> Sequence[Any]:
        sides = [1 if self.in_plane or shape[1] == 1 else 3, 3, 3]
        centre = np.pad([[[1]]], [[side // 2] * 2 for side in sides])
        layers = []
        for before, after in itertools.pairwise(self._WIDTHS):
            kernel = self.R.normal(size=(shape[0] * after, before, *sides))
            layers += [kernel * centre if self.R.rand() < 0.5 else kernel, self.R.normal(size=shape[0] * after)]
        return [self.R.rand(shape[0], 1, 1, 1), *layers]

    def change(self, image: Tensor, *numbers: Tensor) -> Tensor:
        groups, values = image.shape[0] * image.shape[1], image.flatten(0, 1)[None]
        for layer, (kernel, bias) in enumerate(zip(numbers[1::2], numbers[2::2], strict=True)):
            values = F.leaky_relu(values) if layer else values
            values = F.conv3d(values, kernel.flatten(0, 1), bias.flatten(), padding="same", groups=groups)
        return _with_moments_of(image, image.lerp(_with_moments_of(image, values.view(image.shape)), numbers[0]))


class RandForeignBodyd(Augmentation):
    """A plain ellipsoid with a wall in the background, as a coil's balloon, an implant or a cyst would be.

    A network that has seen no round thing but its organ takes any such object for the organ.
    """

    reads, imitates_a_scanner = ("label",), True

    def numbers(self, shape: Shape) -> Sequence[Any]:
        radius, offsets = self.R.uniform(0.15, 0.4) * max(shape[1:]), []
        for axis, side in enumerate(shape[1:]):
            offset = (np.arange(side) - self.R.uniform(0.1, 0.9) * (side - 1)) / (radius * self.R.uniform(0.75, 1.3))
            offsets.append(offset.reshape(1, *(side if at == axis else 1 for at in range(3))))
        wall, filling = (self.R.uniform(-1.5, most, (shape[0], 1, 1, 1)) for most in (3, 1))
        return [*offsets, wall, filling + self.R.normal(0, self.R.uniform(0, 0.15), shape)]

    def change(self, image: Tensor, *numbers: Tensor) -> Tensor:
        """The greys are in standard deviations from the patch's mean."""
        label, deep, high, wide, wall, filling = numbers
        depth = 8 * (1 - deep.square() - high.square() - wide.square())
        grey = wall.lerp(filling, (depth - 2).clamp(0, 1))
        body = _by_channel(torch.mean, image) + _by_channel(torch.std, image) * grey
        return image.lerp(body.maximum(_by_channel(torch.amin, image)), depth.clamp(0, 1) * (label == 0))


class RandMirrord(Augmentation):
    """Mirror ``image`` and ``label`` along each of the spatial ``dims``, each with probability ``prob``."""

    changes = ("image", "label")

    def __init__(self, dims: Sequence[int], prob: float = 0.5) -> None:
        super().__init__(prob)
        self.dims = dims

    def draw(self, shape: Shape) -> Sequence[Any] | None:
        mirrored = [self.R.rand() < self.prob for _ in self.dims]
        return mirrored if any(mirrored) else None

    def change(self, image: Tensor, *numbers: Tensor) -> Tensor:
        for dim, mirrored in zip(self.dims, numbers, strict=True):
            image = torch.where(mirrored.view(-1, 1, 1, 1, 1) > 0, image.flip(dim + 2), image)
        return image


class _Stock(Augmentation):
    """One of MONAI's transforms that multiply and add. What it does to zeros and to ones gives its numbers."""

    def __init__(self, step: Any, inner: str) -> None:
        super().__init__(step.prob)
        self.step, self.inner = step, getattr(step, inner)

    def draw(self, shape: Shape) -> Sequence[Any] | None:
        if self.step.R.rand() >= self.prob:
            return None
        if isinstance(self.step, RandGaussianNoised):
            return np.ones((1, 1, 1, 1)), np.asarray(self.inner(np.zeros(shape, np.float32)))
        ends = np.asarray(self.inner(np.tile(np.arange(2, dtype=np.float32), (shape[0], 1, 1, 1))))
        return np.diff(ends), ends[..., :1]

    def change(self, image: Tensor, *numbers: Tensor) -> Tensor:
        return image * numbers[0] + numbers[1]


_STOCK = {RandGaussianNoised: "rand_gaussian_noise", RandScaleIntensityd: "scaler", RandShiftIntensityd: "shifter"}


def for_batches(step: Any) -> Augmentation | None:
    """The form of a transform that changes whole batches, if it has one."""
    if type(step) in _STOCK and step.keys == ("image",):
        return _Stock(step, _STOCK[type(step)])
    return step if type(step).__call__ is Augmentation.__call__ else None
