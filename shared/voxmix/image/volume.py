"""An array with its place in the patient, and the geometry that needs no interpolation."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from nibabel import orientations
from scipy import ndimage

from ..errors import VoxmixError

#: Two grids are the same if their corners agree to this share of the smallest voxel side.
GRID_TOLERANCE = 0.01
#: Axes further than this from a right angle make distances in mm noticeably wrong.
SHEAR_LIMIT_DEGREES = 0.5

Box = tuple[slice, ...]


class Segment(NamedTuple):
    """An organ of a segmentation from 3D Slicer: the voxels that have ``value`` in the channel ``layer``."""

    name: str
    value: int
    layer: int


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels whose last three axes are spatial, and the affine from those indices to RAS millimetres.

    ``header`` is the NIfTI header that the voxels came with, if any, so that a mask can repeat its geometry.
    ``names`` are those that a label map itself gives its values, and ``segments`` those of a file as it is stored.
    ``notes`` are what the reader has to tell the user.
    """

    array: np.ndarray
    affine: np.ndarray
    header: Any = field(default=None, repr=False)
    names: dict[int, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    segments: Sequence[Segment] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[-3:]

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def axes(self) -> str:
        """The direction in which each index grows, such as ``"LPS"``."""
        return _axes(np.asarray(self.affine, float).tobytes())

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def shear_degrees(self) -> float:
        """How far the worst pair of axes is from a right angle."""
        unit = self.affine[:3, :3] / self.spacing
        return float(np.degrees(np.arcsin(min(1.0, np.abs(unit.T @ unit - np.eye(3)).max()))))

    def oriented(self, axes: str) -> "Volume":
        """The same voxels, flipped and transposed so that the indices grow towards ``axes``."""
        change = _change(self.axes, axes)
        return Volume(
            reorient(self.array, self.axes, axes), self.affine @ orientations.inv_ornt_aff(change, self.shape)
        )

    def corner_offset_mm(self, other: "Volume") -> float:
        """The largest distance between a corner voxel of this grid and the same corner of ``other``."""
        return float(np.linalg.norm(self._corners() - other._corners(), axis=1).max())

    def same_grid(self, other: "Volume") -> bool:
        return self.shape == other.shape and self.corner_offset_mm(other) <= GRID_TOLERANCE * min(self.spacing)

    def offset_in(self, grid: "Volume") -> np.ndarray | None:
        """The index in ``grid`` of this box's first corner, or ``None`` if its voxels are not those of that lattice."""
        turned = self.oriented(grid.axes)
        start = np.rint(np.linalg.solve(grid.affine, turned.affine[:, 3])[:3]).astype(int)
        shape = np.maximum(turned.shape, 2)  # a single slice has a thickness too
        return start if grid.window(start, shape).same_grid(turned.window((0, 0, 0), shape)) else None

    def is_box_of(self, grid: "Volume") -> bool:
        """Whether this is ``grid``, cropped or padded.

        A moved box with the grid's own sides, in any order, does not count: its header is probably wrong.
        """
        turned = self.oriented(grid.axes)
        resized = sorted(self.shape) != sorted(grid.shape)
        return turned.same_grid(grid) or (resized and self.offset_in(grid) is not None)

    def window(self, start: Any, shape: Any) -> "Volume":
        """An empty box of this lattice, which may reach past the array. It takes no memory."""
        affine = self.affine.copy()
        affine[:, 3] = self.affine @ [*start, 1]
        return Volume(np.broadcast_to(np.uint8(0), tuple(map(int, shape))), affine)

    def unbounded(self) -> "Volume":
        """An empty box of this lattice that reaches past the array by more than any scan's side."""
        return self.window([-1000] * 3, np.add(self.shape, 2000))

    def boxed(self, grid: "Volume") -> "Volume":
        """A 3D map cropped and padded to ``grid``, whose lattice it shares."""
        turned = self.oriented(grid.axes)
        array = turned.array
        if not turned.same_grid(grid):
            start = self.offset_in(grid)
            assert start is not None
            array = cut_block(array, -start, np.array(grid.shape))
        return replace(self, array=array, affine=grid.affine, header=grid.header)

    def content_hash(self) -> str:
        """A hash of the voxel values that a new name, format, data type or axis order does not change."""
        array = self.oriented("SAR").array
        sha = hashlib.sha256(str(array.shape[-3:]).encode())
        for channel in array.reshape(-1, *array.shape[-3:]) if array.ndim == 3 else array:
            for plane in channel:
                sha.update(np.ascontiguousarray(plane, dtype="<f4").data)
        return sha.hexdigest()[:32]

    def _corners(self) -> np.ndarray:
        indices = np.array(list(itertools.product(*[(0, side - 1) for side in self.shape])))
        return indices @ self.affine[:3, :3].T + self.affine[:3, 3]


@functools.lru_cache(maxsize=64)
def _axes(affine: bytes) -> str:
    """Cached, because nibabel decomposes the matrix and one small scan needs this dozens of times."""
    return "".join(orientations.aff2axcodes(np.frombuffer(affine).reshape(4, 4)))


@functools.cache
def _change(source: str, target: str) -> np.ndarray:
    return orientations.ornt_transform(orientations.axcodes2ornt(source), orientations.axcodes2ornt(target))


def axis_indices(axes: str, among: str = "SAR") -> list[int]:
    """Where in ``among`` each of ``axes`` is, whichever way it points."""
    plain = str.maketrans("LPI", "RAS")
    return [among.translate(plain).index(axis) for axis in axes.translate(plain)]


def reorient(array: np.ndarray, source: str, target: str) -> np.ndarray:
    """A view of ``array`` with its last three axes turned from the directions ``source`` to ``target``."""
    lead = array.ndim - 3
    change = _change(source, target).astype(int)
    flipped = np.flip(array, tuple(lead + axis for axis in range(3) if change[axis, 1] < 0))
    return flipped.transpose(*range(lead), *(lead + np.argsort(change[:, 0])))


def cut_block(array: np.ndarray, start: np.ndarray, size: np.ndarray) -> np.ndarray:
    """A box of the last three axes, with zeros where it leaves the array."""
    low, high = np.clip(start, 0, array.shape[-3:]), np.clip(start + size, 0, array.shape[-3:])
    block = np.zeros((*array.shape[:-3], *size), array.dtype)
    d, h, w = map(slice, low - start, high - start)
    block[..., d, h, w] = array[..., low[0] : high[0], low[1] : high[1], low[2] : high[2]]
    return block


def union(boxes: Sequence[Box]) -> Box:
    """The box round all of ``boxes``."""
    return tuple(
        slice(min(part.start for part in parts), max(part.stop for part in parts)) for parts in zip(*boxes, strict=True)
    )


def bounding_box(mask: np.ndarray, margin: int = 0) -> Box | None:
    """The smallest box round the true voxels, widened by ``margin`` within the array; ``None`` if there are none."""
    box = []
    for axis, side in enumerate(mask.shape):
        hits = np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        if not hits.size:
            return None
        box.append(slice(max(int(hits[0]) - margin, 0), min(int(hits[-1]) + 1 + margin, side)))
    return tuple(box)


def organ_boxes(mask: np.ndarray) -> dict[int, Box]:
    """The bounding box of each label value in ``mask``, without the background."""
    if (outer := bounding_box(mask)) is None:
        return {}
    return {
        value: tuple(
            slice(whole.start + side.start, whole.start + side.stop) for whole, side in zip(outer, box, strict=True)
        )
        for value, box in enumerate(ndimage.find_objects(mask[outer].astype(np.uint16, order="C")), start=1)
        if box
    }


def nonzero_box(channels: np.ndarray) -> Box:
    """The box round the voxels that are not zero in some channel, or the whole array if there are none."""
    return bounding_box(np.asarray(channels.any(axis=0))) or tuple(slice(0, side) for side in channels.shape[1:])


def as_scan(array: Any, affine: Any, channels: int) -> Volume:
    """A user's array as a float32 scan (channels, x, y, z). The channels of a 4D array may come first or last."""
    if affine is None:
        raise VoxmixError("an array does not say where its voxels lie. Give its affine too, as nibabel has it.")
    voxels = np.array(_plain(array), np.float32)
    fitting = [axis for axis in (0, -1) if voxels.ndim == 4 and voxels.shape[axis] == channels]
    if len(fitting) != 1 and not (voxels.ndim == 3 and channels == 1):
        raise VoxmixError(
            f"the array is {voxels.shape}. Give three spatial axes and {channels} channel(s), either first or last."
        )
    if not np.isfinite(voxels).all():
        raise VoxmixError("the array has voxels that are NaN or infinite. Replace them with a real value.")
    if voxels.min() == voxels.max():
        raise VoxmixError(f"every voxel of the array is {voxels.max():g}. Give a scan.")
    return Volume(np.moveaxis(voxels, fitting[0], 0) if fitting else voxels[None], _checked(affine))


def as_mask(array: Any, affine: Any, name: str) -> Volume:
    voxels = _plain(array)
    if voxels.ndim != 3 or not np.array_equal(values := voxels.clip(0, 2**16 - 1).astype(np.uint16), voxels):
        raise VoxmixError(f"{name} is not a label map. Give three axes of whole numbers from 0 to 65,535.")
    return Volume(values, _checked(affine))


def _plain(array: Any) -> np.ndarray:
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def _checked(affine: Any) -> np.ndarray:
    matrix = np.array(_plain(affine), float)
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        raise VoxmixError("the affine is not that of a 3D grid. Give a 4×4 matrix from indices to RAS millimetres.")
    return matrix
