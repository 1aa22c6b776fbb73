"""Spending the network's passes only where the organs are, and more wherever that is in doubt."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..console import say
from ..data.plan import Plan
from ..data.volume import Box
from ..nets.locator import Locator
from .locating import body_box, load_locator, organs_box, whole, with_margin
from .windows import SlidingWindows, window_starts

MODES = ("fast", "located", "body", "exhaustive")
FAST_OVERLAP = 0.25


class Search:
    """Chooses the part of a scan that :class:`SlidingWindows` covers. The rest is background.

    Args:
        mode: ``exhaustive`` takes the whole scan, and ``body`` leaves out the air round a CT. ``located`` takes the
            box that the locator finds, and ``fast`` does so without mirroring and with little overlap.
        path: the locator's file. Without one, ``located`` and ``fast`` take the body.
        expected: whether the bundle was trained with a locator, so that a missing file deserves a warning.

    Attributes:
        regions: the boxes that were predicted in the latest scan, in turn.
    """

    def __init__(
        self, plan: Plan, mode: str = "located", path: str | Path | None = None, expected: bool = False
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"expected one of {MODES}, got {mode!r}")
        self.plan, self.mode, self.path, self.expected = plan, mode, path, expected
        self.locator: Locator | None = None
        self.regions: list[Box] = []

    def __call__(self, inputs: Tensor, network: Callable[[Tensor], Tensor], windows: SlidingWindows) -> Tensor:
        if self.mode == "fast":
            windows = copy.copy(windows)
            windows.flips, windows.overlap = [[]], min(windows.overlap, FAST_OVERLAP)
        results = [self._search(image, network, windows) for image in inputs]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _search(self, image: Tensor, network: Callable[[Tensor], Tensor], windows: SlidingWindows) -> Tensor:
        shape, patch = image.shape[1:], windows.patch_size
        self.regions = []

        def predict(region: Box) -> Tensor:
            self.regions.append(region)
            return windows.cover(image[None, :, *region], network)

        if self.mode == "exhaustive":
            return predict(whole(shape))
        body = _filled(body_box(image, self.plan), windows, shape)
        core = self._locate(image)
        region = body if core is None else _filled(with_margin(core, shape, self.plan.spacing), windows, shape)
        spent = 0
        # A search that has come near the cost of the whole body takes that instead.
        while core and (spent := spent + windows.passes(_sides(region))) < windows.passes(_sides(body)):
            probabilities = predict(region)
            classes = probabilities[0].max(0).indices.cpu().numpy()
            if not np.bincount(classes.ravel(), minlength=probabilities.shape[1])[1:].all():
                break
            if (wider := _widened(region, _organs(classes, region, core, self.plan), patch, shape)) == region:
                return _placed(probabilities, region, shape)
            region = wider
        return _placed(predict(body), body, shape)

    def _locate(self, image: Tensor) -> Box | None:
        if self.mode == "body":
            return None
        if self.locator is None and self.path and Path(self.path).is_file():
            self.locator = load_locator(Path(self.path), self.plan)
        if self.locator is None and self.expected:
            say(f"warning: {self.path}: no such file, so the whole body is searched. Restore it, or set bundle_root.")
        return organs_box(self.locator, image, self.plan) if self.locator else None


def _sides(box: Box) -> list[int]:
    return [part.stop - part.start for part in box]


def _filled(box: Box, windows: SlidingWindows, shape: Sequence[int]) -> Box:
    """``box``, made as large within the scan as it can be without taking more windows."""
    parts = []
    for part, patch, side in zip(box, windows.patch_size, shape, strict=True):
        count = len(window_starts(part.stop - part.start, patch, windows.overlap))
        size = min(patch + int((count - 1) * max(patch * (1 - windows.overlap), 1)), side)
        start = min(max((part.start + part.stop - size) // 2, 0), side - size)
        parts.append(slice(start, start + size))
    return tuple(parts)


def _organs(classes: np.ndarray, region: Box, core: Box, plan: Plan) -> np.ndarray:
    """The organs of a region's mask without their specks: the large pieces, and any that the locator saw too."""
    inside = tuple(slice(c.start - r.start, c.stop - r.start) for c, r in zip(core, region, strict=True))
    found = np.zeros(classes.shape, bool)
    for index, value in enumerate(plan.label_values, start=1):
        pieces = ndimage.label(classes == index, np.ones((3, 3, 3)))[0]
        sizes = np.bincount(pieces.ravel())
        kept = sizes >= 0.5 * sizes[1:].max()
        if value not in plan.single_piece:
            kept[np.unique(pieces[inside])] = True
        found |= kept[pieces] & (pieces > 0)
    return found


def _widened(region: Box, organs: np.ndarray, patch: Sequence[int], shape: Sequence[int]) -> Box:
    """``region``, half a patch further at each face that an organ touches."""
    parts = []
    for axis, (part, length, side) in enumerate(zip(region, patch, shape, strict=True)):
        low, high = (int(organs.take(face, axis).any()) * max(length // 2, 1) for face in (0, -1))
        parts.append(slice(max(part.start - low, 0), min(part.stop + high, side)))
    return tuple(parts)


def _placed(probabilities: Tensor, region: Box, shape: Sequence[int]) -> Tensor:
    """A region's probabilities in a scan of background. NumPy's zeros take no memory until they are written."""
    if region == whole(shape):
        return probabilities
    size = (*probabilities.shape[:2], *shape)
    result = torch.from_numpy(np.zeros(size, np.float32)) if probabilities.is_cpu else probabilities.new_zeros(size)
    result[:, 0] = 1
    result[:, :, *region] = probabilities
    return result
