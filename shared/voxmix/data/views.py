"""From an unlabelled scan to the two turned and corrupted views of one crop."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from monai.transforms import Randomizable, Transform

from .resample import apply_matrices, axis_matrices

#: What the transforms below leave for a batch.
VIEW_KEYS = ("image", "original", "turns", "cut")


class CropInsided(Randomizable, Transform):
    """Replace ``image`` by a crop round a random voxel of its foreground, moved so as to lie inside the scan.

    A scan that is smaller than the crop is stretched to fill it, equally along both axes of the slice plane. Padding
    would show how a view was turned, and be trivial to paint in.
    """

    def __init__(self, patch_size: Sequence[int]) -> None:
        self.patch_size = np.array(patch_size)

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        image, positions = data["image"], data["positions"]
        shape = np.array(image.shape[1:])
        size = np.minimum(self.patch_size, shape)
        size[1:] = size[1:].min()
        centre = positions[self.R.randint(len(positions)), 1:] if len(positions) else shape // 2
        start = np.clip(centre - size // 2, 0, shape - size)
        crop = image[:, *map(slice, start, start + size)].astype(np.float32)
        if (size < self.patch_size).any():
            matrices = axis_matrices(size.tolist(), self.patch_size.tolist(), (1, 1, 1), order=1)
            crop = np.stack([apply_matrices(channel, matrices) for channel in crop])
        return {"image": crop}


class TwoTurnedViewsd(Randomizable, Transform):
    """Replace ``image`` by two views of it, each turned in the slice plane by its own number of quarter ``turns``."""

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        turns = self.R.randint(4, size=2).astype(np.int64)
        return {**data, "image": np.stack([np.rot90(data["image"], k, axes=(2, 3)) for k in turns]), "turns": turns}


class CutOutd(Randomizable, Transform):
    """Fill random boxes of each view with noise until they cover ``share`` of it, overlaps counted once.

    The views as they were become ``original``, and ``cut`` marks the voxels.

    Args:
        sides: the least and the greatest side of a box, as shares of the view's.
    """

    def __init__(self, share: float = 0.3, sides: Sequence[float] = (0.05, 0.25)) -> None:
        self.share, self.sides = share, sides

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        original = data["image"]
        cut = np.stack([self._boxes(np.array(view.shape[1:]))[None] for view in original])
        # Gaussian noise whose three deviations span each channel's range, as the reference's spans 0 to 1.
        low, high = np.percentile(original[:, :, ::2, ::2, ::2], [0.5, 99.5], axis=(2, 3, 4), keepdims=True)
        noise = low + (high - low) * np.clip(0.5 + self.R.standard_normal(original.shape) / 6, 0, 1)
        return {**data, "image": np.where(cut, noise, original).astype(np.float32), "original": original, "cut": cut}

    def _boxes(self, shape: np.ndarray) -> np.ndarray:
        cut, lacking = np.zeros(shape, bool), self.share * shape.prod()
        while lacking > 0:
            sizes = np.ceil(self.R.uniform(*self.sides, (64, 3)) * shape).astype(int)
            starts = self.R.randint(1 - sizes, shape)  # so that the border is cut as often as the middle
            for low, high in zip(np.maximum(starts, 0).tolist(), (starts + sizes).tolist(), strict=True):
                if lacking > 0:
                    box = cut[*map(slice, low, high)]
                    lacking -= box.size - np.count_nonzero(box)
                    box[...] = True
        return cut
