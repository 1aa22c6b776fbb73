"""Spending the network's passes only where the organs are, and more wherever that is in doubt."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..image.pieces import find_pieces, sizeable
from ..image.top_k import TopK, winners
from ..image.volume import Box, union
from ..nets.locator import Locator
from ..transforms.plan import Plan
from ..util.console import say
from .focus import Focus
from .locating import SURE, body_box, load_locator, locate, located_boxes, whole, with_margin
from .windows import SlidingWindows, window_starts

MODES = ("fast", "located", "body", "exhaustive")
FAST_OVERLAP = 0.25

#: A region of a scan, and its probabilities.
Part = tuple[Box, Any]


class Search:
    """Chooses the part of a scan that :class:`SlidingWindows` covers. The rest is background.

    Args:
        mode: ``exhaustive`` takes the whole scan, and ``body`` leaves out the air round a CT. ``located`` takes the
            boxes that the locator finds, and ``fast`` does so without mirroring and with little overlap.
        locator: the locator or its file. Without one, ``located`` and ``fast`` take the body.
        expected: whether the bundle was trained with a locator, so that a missing file deserves a warning.
    """

    def __init__(
        self, plan: Plan, mode: str = "located", locator: Locator | str | Path | None = None, expected: bool = False
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"expected one of {MODES}, got {mode!r}")
        self.plan, self.mode, self.expected, self._source = plan, mode, expected, locator

    @cached_property
    def locator(self) -> Locator | None:
        if self._source is None or isinstance(self._source, Locator):
            return self._source
        if Path(self._source).is_file():
            return load_locator(Path(self._source), self.plan)
        if self.expected:
            say(
                f"warning: {self._source}: no such file, so the whole body is searched. Restore it, or set bundle_root."
            )
        return None

    def __call__(
        self, inputs: Tensor, network: Callable[[Tensor], Tensor], windows: SlidingWindows, focus: Focus | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The probabilities of a batch of scans, and the findings of the last. ``focus`` narrows what is looked for.

        The findings are the ``searched`` boxes, in turn. Where the locator was used, they also have the cells in
        which it was sure of each organ, ``sure_cells``, and the organs that are ``cut_off`` by the boxes.
        """
        if self.mode == "fast":
            windows = copy.copy(windows)
            windows.flips, windows.overlap = [[]], min(windows.overlap, FAST_OVERLAP)
        results, findings = zip(*(self._search(image, network, windows, focus) for image in inputs), strict=True)
        if isinstance(results[0], TopK):
            return list(results), findings[-1]
        return results[0][None] if len(results) == 1 else torch.stack(results), findings[-1]

    def _search(
        self, image: Tensor, network: Callable[[Tensor], Tensor], windows: SlidingWindows, focus: Focus | None
    ) -> tuple[Any, dict[str, Any]]:
        shape, searched = image.shape[1:], list[Box]()

        def predict(region: Box) -> Tensor | TopK:
            searched.append(region)
            return windows.cover(image[None, :, *region], network)[0]

        if focus and not focus.values:  # the other parts of a merged model have all that is wanted
            corner = whole((1, 1, 1))
            return _placed([(corner, predict(corner))], shape), {"searched": searched}
        if self.mode == "exhaustive" and not (focus and focus.located):
            return predict(whole(shape)), {"searched": searched}
        body = _filled(body_box(image, self.plan), windows, shape)
        cores, sure_cells = self._locate(image, focus)
        parts, cut_off = self._follow(cores, predict, windows, shape, windows.passes(_sides(body)), focus)
        located = {} if sure_cells is None else {"sure_cells": sure_cells, "cut_off": cut_off}
        return _placed(parts or [(body, predict(body))], shape), {"searched": searched, **located}

    def _follow(
        self,
        cores: list[Box],
        predict: Callable[[Box], Any],
        windows: SlidingWindows,
        shape: Sequence[int],
        limit: int,
        focus: Focus | None,
    ) -> tuple[list[Part], list[str]]:
        """Predict round ``cores``, and wider until no organ is cut. Nothing if one is missing, or at ``limit``.

        Also returns the organs of which a doubtful piece goes on beyond the boxes.
        """
        regions = _joined(
            cores, windows, lambda core: _filled(with_margin(core, shape, self.plan.spacing), windows, shape)
        )
        parts: list[Part] = []
        while regions:
            parts = [part for part in parts if part[0] in regions]
            new = [region for region in regions if region not in [done for done, _ in parts]]
            if (limit := limit - sum(windows.passes(_sides(region)) for region in new)) <= 0:
                break
            parts += [(region, predict(region)) for region in new]
            wider, found, cut = [], set(), set()
            for region, scores in parts:
                classes, chances = winners(scores)
                classes = focus.only(classes, self.plan) if focus else classes
                followed, notable = _pieces(classes, chances, [_overlap(core, region) for core in cores], self.plan)
                wider.append(_widened(region, followed, windows.patch_size, shape))
                found.update(classes[followed])
                cut.update(classes[notable & _rim(region, shape)])
            del scores, classes, chances
            if len(found) < len(focus.values if focus else self.plan.label_values):
                break
            if wider == [region for region, _ in parts]:
                return parts, [self.plan.label_names[index - 1] for index in sorted(cut)]
            regions = _joined(wider, windows, lambda region: region)
        return [], []

    def _locate(self, image: Tensor, focus: Focus | None) -> tuple[list[Box], np.ndarray | None]:
        """The boxes round the organs, and the cells in which the bundle's own locator is sure, if that was used."""
        shape = image.shape[1:]
        if focus and focus.located:
            return focus.boxes(shape, self.plan), None
        if self.mode == "body" or self.locator is None:
            return [], None
        cells = locate(self.locator, image, self.plan)
        return focus.among(cells, shape, self.plan) if focus else located_boxes(cells, shape, self.plan), cells > SURE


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


def _overlap(box: Box, region: Box) -> Box:
    """The part of ``box`` that lies in ``region``, counted from the region's corner. It may be empty."""
    return tuple(
        slice(*(min(max(end, outer.start), outer.stop) - outer.start for end in (part.start, part.stop)))
        for part, outer in zip(box, region, strict=True)
    )


def _joined(boxes: Sequence[Box], windows: SlidingWindows, region_of: Callable[[Box], Box]) -> list[Box]:
    """The boxes' regions, after joining any two boxes whose regions overlap or that cost no more together."""

    def cost(*some: Box) -> int:
        return windows.passes(_sides(region_of(union(some))))

    def belong(box: Box, other: Box) -> bool:
        return all(_sides(_overlap(region_of(box), region_of(other)))) or cost(box, other) <= cost(box) + cost(other)

    apart: list[Box] = []
    for box in boxes:
        while near := next((other for other in apart if belong(box, other)), None):
            apart.remove(near)
            box = union([box, near])
        apart.append(box)
    return list(map(region_of, apart))


def _pieces(classes: np.ndarray, chances: np.ndarray, cores: Sequence[Box], plan: Plan) -> np.ndarray:
    """Two maps of a region's mask: the pieces to follow beyond it, and the sizeable ones that have a sure voxel.

    A piece is followed if it is large, if the locator saw it too, or if it is sizeable and most of it is sure. One sure
    voxel is not enough, because false positives often have one, and would lead the search through the whole body.
    """
    followed, notable = maps = np.zeros((2, *classes.shape), bool)
    in_main, in_outlying = np.zeros((2, *classes.shape), bool)
    for at, core in enumerate(cores):
        (in_outlying if at else in_main)[core] = True
    for index, (value, box) in enumerate(zip(plan.label_values, ndimage.find_objects(classes), strict=False), start=1):
        if box:
            pieces, sizes = find_pieces(classes[box] == index)
            # The scores of regions are no probabilities.
            sure = sizes if plan.regions else np.bincount(pieces[chances[box] > SURE], minlength=len(sizes))
            counts = sizeable(sizes, math.prod(plan.spacing) / 1000) & (sure > 0)
            chosen = counts & (2 * sure >= sizes) | (2 * sizes >= sizes.max())
            chosen[pieces[in_outlying[box] | in_main[box] & (value not in plan.single_piece)]] = True
            followed[box] |= chosen[pieces] & (pieces > 0)
            notable[box] |= counts[pieces]
    return maps


def _rim(region: Box, shape: Sequence[int]) -> np.ndarray:
    """The voxels of ``region`` beyond which the scan goes on."""
    rim = np.ones(_sides(region), bool)
    rim[*(slice(int(at.start > 0), -1 if at.stop < side else None) for at, side in zip(region, shape, strict=True))] = 0
    return rim


def _widened(region: Box, organs: np.ndarray, patch: Sequence[int], shape: Sequence[int]) -> Box:
    """``region``, half a patch further at each face that an organ touches."""
    parts = []
    for axis, (part, length, side) in enumerate(zip(region, patch, shape, strict=True)):
        low, high = (int(organs.take(face, axis).any()) * max(length // 2, 1) for face in (0, -1))
        parts.append(slice(max(part.start - low, 0), min(part.stop + high, side)))
    return tuple(parts)


def _placed(parts: Sequence[Part], shape: Sequence[int]) -> Tensor | TopK:
    """The regions' probabilities in a scan of background. NumPy's zeros take no memory until they are written."""
    region, first = parts[0]
    if region == whole(shape):
        return first
    result: Any
    if isinstance(first, TopK):
        result = TopK.background(first.count, shape)
    else:
        size = (len(first), *shape)
        result = torch.from_numpy(np.zeros(size, np.float32)) if first.is_cpu else first.new_zeros(size)
        result[0] = 1
    for region, scores in parts:
        result[:, *region] = scores
    return result
