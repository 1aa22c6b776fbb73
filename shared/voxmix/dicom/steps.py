"""A stack whose slice step changes, and the even grid that stands for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..data.volume import Volume


@dataclass(frozen=True, eq=False)
class UnevenGrid(Volume):
    """An even grid at a stack's finest step. ``heights`` are where the real slices lie, as indices of its planes."""

    heights: np.ndarray = field(kw_only=True)


def slice_heights(grid: Volume) -> np.ndarray:
    return grid.heights if isinstance(grid, UnevenGrid) else np.arange(grid.shape[2], dtype=float)


def in_slices(grid: Volume, indices: np.ndarray) -> np.ndarray:
    """Points in the grid's indices, with their last coordinate counted in real slices."""
    if not isinstance(grid, UnevenGrid):
        return indices
    heights = grid.heights
    below = (np.searchsorted(heights, indices[:, 2]) - 1).clip(0, len(heights) - 2)
    return np.column_stack([indices[:, :2], below + (indices[:, 2] - heights[below]) / np.diff(heights)[below]])


def plane_of_each_slice(grid: Volume) -> np.ndarray:
    return np.floor(slice_heights(grid) + 0.5).astype(int)


def slice_of_each_plane(grid: Volume) -> np.ndarray:
    """The nearest real slice, and of two the lower, so that no volume is gained."""
    heights = slice_heights(grid)
    nearest = np.searchsorted((heights[1:] + heights[:-1]) / 2 + 0.01, np.arange(grid.shape[2]))
    nearest[plane_of_each_slice(grid)] = np.arange(len(heights))
    return nearest


def interpolated(slices: np.ndarray, grid: UnevenGrid) -> np.ndarray:
    """From the real (slices, rows, columns) to the grid's planes, linearly."""
    array = np.empty(grid.shape[::-1], np.float32)
    for plane, place in enumerate(np.interp(np.arange(len(array)), grid.heights, np.arange(len(slices))).round(4)):
        low, share = math.floor(place), place % 1
        array[plane] = slices[low] * (1 - share) + slices[math.ceil(place)] * share
    return array


def even_heights(heights: np.ndarray) -> np.ndarray:
    """Heights in mm as indices of the coarsest even grid that spans them with no step wider than their finest."""
    finest = min(run.mean() for run in runs_of(np.diff(heights)))
    span = heights[-1] - heights[0]
    return (heights - heights[0]) / span * math.ceil(span / finest - 0.1)


def runs_of(steps: np.ndarray) -> list[np.ndarray]:
    """The steps, split wherever they change by over a tenth."""
    starts = [0]
    for index, step in enumerate(steps):
        if abs(step - steps[starts[-1]]) > 0.1 * steps[starts[-1]]:
            starts.append(index)
    return np.split(steps, starts[1:])


def unexplained_step(steps: np.ndarray, numbers: Sequence[int | None]) -> int | None:
    """The index of a step that no change of protocol explains, if there is one. ``numbers`` are the images' own.

    A step is the protocol's if it lasts: three times, or twice if it cannot be a gap. One odd step may join two such
    runs, if they differ and it is no wider than the wider of them. Skipped numbers that fit a step show a gap.
    """
    runs = runs_of(steps)
    means = [float(run.mean()) for run in runs]
    jumps = np.diff([number or 0 for number in numbers])
    jumps = np.abs(jumps) if (jumps > 0).all() or (jumps < 0).all() else np.zeros(len(steps))
    if (gaps := np.flatnonzero((jumps > jumps.min()) & (steps * jumps.min() >= 0.9 * jumps * min(means)))).size:
        return int(gaps[0])

    def lasts(index: int) -> bool:
        ratios = means[index] / np.array(means)
        multiple = ((ratios > 1.5) & (np.abs(ratios - ratios.round()) < 0.1)).any()
        return len(runs[index]) >= (3 if multiple and (jumps != 1).any() else 2)

    def joins(index: int) -> bool:
        if not (0 < index < len(runs) - 1 and len(runs[index]) == 1 and lasts(index - 1) and lasts(index + 1)):
            return False
        fine, coarse = sorted(means[index - 1 : index + 2 : 2])
        return coarse > 1.1 * fine and 0.25 * fine <= means[index] <= coarse

    odd = [index for index in range(len(runs)) if not (lasts(index) or joins(index))]
    return sum(map(len, runs[: max(odd, key=means.__getitem__)])) if odd else None
