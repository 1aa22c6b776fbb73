"""Putting a volume on another's grid, and the grid of a series whose slice step changes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from ..errors import VoxmixError, unknown
from .formats import MAX_VOXELS
from .volume import Volume, bounding_box

REPAIRS = ("copy_header", "resample", "by_index", "by_direction")
AIR_HU = -1024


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


def stack_of_slices(grid: Volume, volume: Volume) -> Volume | None:
    """The grid of ``volume`` in the axes of an uneven ``grid``, if it has one plane for each real slice.

    That is how ITK and dcm2niix read such a series. They state the mean step or the first, and interpolate nothing.
    """
    if not isinstance(grid, UnevenGrid):
        return None
    turned, heights = volume.oriented(grid.axes), grid.heights
    shape, last = (*grid.shape[:2], len(heights)), len(heights) - 1
    for step, start in itertools.product((heights[-1] / last, heights[1], heights[-1] - heights[-2]), (0, last)):
        stretch = np.diag([1, 1, step, 1.0])
        stretch[2, 3] = heights[start] - start * step
        stack = Volume(np.broadcast_to(np.uint8(0), shape), grid.affine @ stretch)
        if turned.same_grid(stack) and not turned.same_grid(grid):
            return stack
    return None


def union_grid(grid: Volume, others: Sequence[Volume], path: Path | str) -> Volume:
    """``grid``, extended until it holds all of ``others``. ``path`` is for the error message."""
    low, high = extent_in(grid, [grid, *others])
    if math.prod(high - low) > MAX_VOXELS:
        raise VoxmixError(
            f"{path}: lies so far off that one grid round all is past the limit of {MAX_VOXELS:,} voxels. "
            "Check that the files belong together."
        )
    return grid if tuple(high - low) == grid.shape else grid.window(low, high - low)


def extent_in(grid: Volume, volumes: Sequence[Volume]) -> tuple[np.ndarray, np.ndarray]:
    """The first index of ``grid`` whose voxel's centre lies within the box round ``volumes``, and one past the last."""
    ends = np.concatenate([_edges_in(grid, volume) for volume in volumes])
    return np.ceil(ends.min(axis=0) + 0.01), np.floor(ends.max(axis=0) - 0.01) + 1


def _edges_in(grid: Volume, volume: Volume) -> np.ndarray:
    """The outer corners of ``volume``, as indices of ``grid``."""
    corners = list(itertools.product(*[(-0.5, side - 0.5) for side in volume.shape]))
    return apply_affine(np.linalg.inv(grid.affine) @ volume.affine, corners)


def require_inside(mask: Volume, grid: Volume, path: Path | str, grid_path: Path | str) -> None:
    """Refuse a mask of which some voxels lie wholly outside ``grid``."""
    to_grid = np.linalg.inv(grid.affine) @ mask.affine
    centre = (np.array(grid.shape) - 1) / 2
    reach = centre + 0.49 + np.abs(to_grid[:3, :3]).sum(axis=1) / 2
    if (np.abs(_edges_in(grid, mask) - centre) < reach).all() or not (box := bounding_box(mask.array)):
        return
    count = 0
    for index in range(box[0].start, box[0].stop):
        voxels = np.argwhere(mask.array[index : index + 1]) + np.array([index, 0, 0])
        count += int((np.abs(apply_affine(to_grid, voxels) - centre) > reach).any(axis=1).sum())
    if count:
        raise VoxmixError(
            f"{path}: {count * mask.voxel_ml:.3g} ml of its organs lie outside {grid_path}, and would be cut off. "
            "Check that the two files belong together; if they do, crop the label map to the scan."
        )


def by_position(mask: Volume, grid: Volume) -> np.ndarray:
    """A 3D map's voxels on ``grid``: the very same ones if the two share a lattice, or else the nearest."""
    if mask.offset_in(grid) is not None:
        return mask.boxed(grid).array
    to_mask = np.linalg.inv(mask.affine) @ grid.affine
    return ndimage.affine_transform(mask.array, to_mask, output_shape=grid.shape, order=0, mode="grid-constant")


def repaired(volume: Volume, grid: Volume, path: Path | str, grid_path: Path | str, repair: str | None) -> Volume:
    """``volume`` with the header by which it goes onto ``grid``. The paths are for the error message.

    Another axis order is free, and so is a label map that is cropped or padded. Anything more needs a ``repair``.
    ``resample`` trusts the header. ``by_index`` pairs the voxels as they are stored, and ``by_direction`` first turns
    them as the header says. ``copy_header`` is either where both come to the same, or the header says nothing.
    """
    if repair is not None and repair not in REPAIRS:
        raise unknown("repair", repair, REPAIRS)
    turned = volume.oriented(grid.axes)
    if turned.same_grid(grid):
        return volume
    if repair == "copy_header" and volume.axes != grid.axes and not _says_nothing(volume):
        raise VoxmixError(
            f"{path}: is stored in the axis order {volume.axes}, and {grid_path} in {grid.axes}, so copying the header "
            "may mirror it. Pass --repair by_direction if its axis order is right, or by_index if that is wrong too."
        )
    if repair in ("copy_header", "by_index") and volume.shape == grid.shape:
        return replace(volume, affine=grid.affine)
    if repair == "by_direction" and turned.shape == grid.shape:
        return replace(volume, affine=grid.affine @ np.linalg.inv(turned.affine) @ volume.affine)
    if repair == "resample" or (volume.array.ndim == 3 and volume.is_box_of(grid)):
        return volume
    differences = [f"corners up to {offset:.2f} mm apart"] if (offset := turned.corner_offset_mm(grid)) > 0.005 else []
    if turned.shape != grid.shape:
        differences.append(f"{_size(turned)} voxels against {_size(grid)}")
    remedy = (
        "If only its header is wrong, pass --repair copy_header (equal sizes only); "
        "if it was drawn on another grid, pass --repair resample."
        if volume.array.ndim == 3
        else "If the channels are registered, pass --repair resample, which pairs their voxels by position."
    )
    raise VoxmixError(f"{path}: not on the grid of {grid_path}: {', and '.join(differences)}. {remedy}")


def on_grid(volume: Volume, grid: Volume, path: Path, grid_path: Path, repair: str | None = None) -> Volume:
    """Put ``volume`` on ``grid``, as :func:`repaired` allows.

    Raises:
        VoxmixError: also if a part of an organ would be cut off.
    """
    volume = repaired(volume, grid, path, grid_path, repair)
    turned = volume.oriented(grid.axes)
    array = turned.array
    if not turned.same_grid(grid):
        require_inside(volume, grid, path, grid_path)
        array = by_position(volume, grid)
        if volume.array.any() and not array.any():
            raise VoxmixError(f"{path}: lies wholly outside {grid_path}. Check that the two files belong together.")
    return replace(volume, array=array, affine=grid.affine, header=grid.header)


def covered_by(scan: Volume, grid: Volume) -> np.ndarray:
    """For each voxel of ``grid``, whether its centre lies in ``scan``."""
    return by_position(Volume(np.ones(scan.shape, np.uint8), scan.affine), grid) > 0


def interpolated_on(scan: Volume, grid: Volume, name: object, outside: float | None = None) -> Volume:
    """A scan interpolated linearly at the voxel centres of ``grid``, with a note if it leaves much of that bare.

    Those voxels get ``outside``: by default air in a channel that has air, and else 0. ``name`` is for messages.
    """
    if (turned := scan.oriented(grid.axes)).same_grid(grid):
        return replace(scan, array=turned.array, affine=grid.affine, header=grid.header)
    covered = covered_by(scan, grid)
    if not covered.any():
        raise VoxmixError(f"{name} lies wholly outside the grid of its case. Check that the scans belong together.")
    to_source, channels = np.linalg.inv(scan.affine) @ grid.affine, []
    for channel in scan.array.reshape(-1, *scan.shape):
        moved = ndimage.affine_transform(channel, to_source, 0, grid.shape, np.float32, order=1, mode="nearest")
        moved[~covered] = AIR_HU * (channel.min() <= -800) if outside is None else outside
        channels.append(moved)
    notes = list(scan.notes)
    # A PET is often half as wide again as its CT, so a bare rim is usual. Bare slices are not.
    if covered.mean() < 0.4 or covered.any(axis=(0, 1)).mean() < 0.9:
        notes.append(f"{name} covers only {covered.mean():.0%} of the case's grid. The rest is taken for air.")
    array = np.stack(channels) if scan.array.ndim == 4 else channels[0]
    return Volume(array, grid.affine, grid.header, notes=notes)


def _says_nothing(volume: Volume) -> bool:
    """Whether a header is the one that nibabel or ITK gives to a bare array."""
    has_no_codes = volume.header is not None and not (volume.header["sform_code"] or volume.header["qform_code"])
    return has_no_codes or any(np.array_equal(volume.affine, np.diag([sign, sign, 1, 1])) for sign in (1, -1))


def _size(volume: Volume) -> str:
    return "×".join(map(str, volume.shape))
