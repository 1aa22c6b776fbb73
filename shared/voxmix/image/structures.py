"""Named structures that may overlap. Contours of every format open as these."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .grids import (
    UnevenGrid,
    by_position,
    extent_in,
    plane_of_each_slice,
    repaired,
    require_inside,
    slice_of_each_plane,
    stack_of_slices,
)
from .volume import Box, Volume, bounding_box, cut_block, organ_boxes, union

#: An image's UID and, in a multi-frame file, its frame's number.
ImageReference = tuple[str, int | None]


class Voxels:
    """A structure's voxels: the part ``box`` of a grid, and a mask within it. Many large ones fit in memory as bits."""

    def __init__(self, box: Box, mask: np.ndarray) -> None:
        self.box, self.count = box, int(np.count_nonzero(mask))
        self._shape, self._bits = mask.shape, np.packbits(mask, axis=None)

    @classmethod
    def of(cls, mask: np.ndarray, corner: Iterable[int] = (0, 0, 0)) -> "Voxels | None":
        """The true voxels of a mask that starts at the index ``corner`` of its grid; ``None`` if there are none."""
        if (box := bounding_box(mask)) is None:
            return None
        moved = (slice(side.start + int(at), side.stop + int(at)) for side, at in zip(box, corner, strict=True))
        return cls(tuple(moved), mask[box])

    @property
    def mask(self) -> np.ndarray:
        return np.unpackbits(self._bits, count=int(np.prod(self._shape))).reshape(self._shape).view(bool)

    @property
    def corner(self) -> np.ndarray:
        return np.array([side.start for side in self.box])

    def within(self, box: Box) -> np.ndarray:
        """The mask, cut and padded to another part of the grid."""
        start, stop = np.array([(side.start, side.stop) for side in box]).T
        return cut_block(self.mask, start - self.corner, stop - start)

    def same_as(self, other: "Voxels") -> bool:
        return self.box == other.box and np.array_equal(self._bits, other._bits)

    def without(self, other: "Voxels") -> "Voxels | None":
        return Voxels.of(self.mask & ~other.within(self.box), self.corner)

    def as_volume(self, grid: Volume) -> Volume:
        return Volume(self.mask.view(np.uint8), grid.window(self.corner, self._shape).affine)

    def moved(self, source: Volume, grid: Volume, name: str = "a mask") -> "Voxels | None":
        """These voxels of the grid ``source`` on another ``grid``, by position. None of them may be cut off."""
        if source.shape == grid.shape and np.array_equal(source.affine, grid.affine):
            return self
        cut = self.as_volume(source)
        require_inside(cut, grid, name, "its scan")
        low, high = (end.clip(0, grid.shape) for end in extent_in(grid, [cut]))
        return Voxels.of(by_position(cut, grid.window(low, high - low)), low) if (high > low).all() else None

    def on_planes(self, grid: Volume) -> "Voxels":
        """Voxels that are counted in real slices on the grid's planes, each of which takes the nearest slice."""
        if not isinstance(grid, UnevenGrid):
            return self
        nearest, drawn = slice_of_each_plane(grid), self.box[2]
        planes = slice(*np.searchsorted(nearest, [drawn.start, drawn.stop]).tolist())
        return Voxels((*self.box[:2], planes), self.mask[:, :, nearest[planes] - drawn.start])

    def on_slices(self, grid: Volume) -> "Voxels | None":
        """The reverse of :meth:`on_planes`: each real slice takes its nearest plane."""
        if not isinstance(grid, UnevenGrid):
            return self
        mask = self.within((*self.box[:2], slice(0, grid.shape[2])))
        return Voxels.of(mask[:, :, plane_of_each_slice(grid)], [*self.corner[:2], 0])


def united(parts: Sequence[Voxels]) -> Voxels | None:
    if len(parts) < 2:
        return next(iter(parts), None)
    box = union([part.box for part in parts])
    mask = np.zeros([side.stop - side.start for side in box], bool)
    for part in parts:
        inner = (slice(side.start - at.start, side.stop - at.start) for side, at in zip(part.box, box, strict=True))
        mask[tuple(inner)] |= part.mask
    return Voxels(box, mask)


def moved(organs: Mapping[int, Voxels], source: Volume, grid: Volume) -> dict[int, Voxels]:
    """The organs of the grid ``source`` on another ``grid``."""
    return {value: voxels for value in organs if (voxels := organs[value].moved(source, grid))}


def by_value(label_map: np.ndarray) -> dict[int, Voxels]:
    """The voxels of each value in a label map, without the background."""
    return {value: Voxels(box, label_map[box] == value) for value, box in organ_boxes(label_map).items()}


#: A structure's voxels on a grid, or ``None`` if it has none; and warnings.
Placement = tuple[Voxels | None, list[str]]


@dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """One structure of a file. Its voxels are made only when they are asked for.

    Attributes:
        source: what messages call its file.
        value: its value, if it is part of a label map.
        frame: the UID of its frame of reference, or blank.
        images: in a DICOM file, gives the images that it says it is drawn on.
        outlines: in an RTSTRUCT, gives its closed contours in LPS millimetres, and whether every overlap cancels.
    """

    name: str
    source: str
    place: Callable[[Volume], Placement]
    value: int | None = None
    frame: str = ""
    images: Callable[[], set[ImageReference]] | None = None
    outlines: Callable[[], tuple[list[np.ndarray], bool]] | None = None

    @classmethod
    def of_mask(
        cls, name: str, source: str, voxels: Voxels | None, grid: Volume, value: int | None = None
    ) -> "Structure":
        return cls(name, source, lambda other: (voxels and voxels.moved(grid, other, source), []), value)

    @property
    def is_dicom(self) -> bool:
        return self.images is not None


def joined(name: str, parts: Sequence[Structure]) -> Structure:
    """One structure that is the union of ``parts``."""

    def place(grid: Volume) -> Placement:
        placed = [part.place(grid) for part in parts]
        return united([voxels for voxels, _ in placed if voxels]), [note for _, notes in placed for note in notes]

    return replace(parts[0], name=name, place=place, outlines=None) if parts[1:] else replace(parts[0], name=name)


@dataclass(frozen=True, eq=False, repr=False)
class ContourSet:
    """The structures of one scan.

    Attributes:
        source: what messages call its file or folder.
        grid: the one that masks are stored on. DICOM structures have none of their own.
        notes: what the reader has to tell the user.
    """

    structures: Sequence[Structure]
    source: str
    grid: Volume | None = None
    notes: Sequence[str] = ()

    @classmethod
    def of_label_map(cls, label_map: Volume, source: str) -> "ContourSet":
        """A 3D label map's structures. One whose value the map does not name is called as in ``label_2``."""
        grid = replace(label_map.window((0, 0, 0), label_map.shape), header=label_map.header)
        voxels = by_value(label_map.array)
        structures = [
            Structure.of_mask(label_map.names.get(value, f"label_{value}"), source, voxels.get(value), grid, value)
            for value in sorted({*voxels, *label_map.names})
        ]
        return cls(structures, source, grid, label_map.notes)

    def fitted_to(self, grid: Volume, grid_name: str, repair: str | None) -> "ContourSet":
        """This set with structures that can be placed on ``grid``, as :func:`~.grids.repaired` allows."""
        if self.grid is None:
            return self
        if stack := stack_of_slices(grid, self.grid):
            place = partial(_by_slice, stack)
        else:
            header = repaired(self.grid, grid, self.source, grid_name, repair)
            if header is self.grid:
                return self
            place = partial(_by_header, self.grid.affine @ np.linalg.inv(header.affine))
        return replace(self, structures=[replace(part, place=partial(place, part)) for part in self.structures])


def _by_slice(stack: Volume, structure: Structure, grid: Volume) -> Placement:
    voxels, notes = structure.place(stack)
    return voxels and voxels.on_planes(grid), notes


def _by_header(change: np.ndarray, structure: Structure, grid: Volume) -> Placement:
    """To move the grid by ``change`` is to give the structure the opposite move."""
    return structure.place(Volume(grid.array, change @ grid.affine))


def label_map(organs: Mapping[int, Voxels], grid: Volume) -> Volume:
    """Paint organs by label value. Where they overlap, the first wins."""
    array = np.zeros(grid.shape, np.uint8 if max(organs, default=0) < 256 else np.uint16, order="F")
    for value, voxels in reversed(list(organs.items())):
        array[voxels.box][voxels.mask] = value
    return Volume(array, grid.affine)
