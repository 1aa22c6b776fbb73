"""One label map from organs that come with names: 3D Slicer's segments, or a folder with one mask per organ."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import VoxmixError, some
from ..util.names import plain
from .volume import Box, Volume, bounding_box

_UNNAMED = re.compile(r"(segment|label)\d*")


@dataclass(frozen=True)
class Part:
    """One organ's voxels within ``box``, which is ``None`` if it has none."""

    value: int
    box: Box | None
    inside: np.ndarray

    @classmethod
    def of(cls, value: int, mask: np.ndarray) -> "Part":
        box = bounding_box(mask)
        return cls(value, box, mask[box].copy() if box else np.zeros(0, bool))


def is_unnamed(name: str) -> bool:
    """Whether a segment still has the name that it was created with, such as ``Segment_1``."""
    return bool(_UNNAMED.fullmatch(plain(name)))


def values_by_name(organs: Mapping[int, str]) -> dict[str, int]:
    return {plain(name): value for value, name in organs.items()}


def paint(parts: Sequence[Part], grid: Volume, organs: Mapping[int, str], notes: Sequence[str] = ()) -> Volume:
    """Where organs overlap the smaller one wins, so that a tumour survives in its liver. The notes give each loss.

    Of two of one size, the later in ``organs`` wins.
    """
    array = np.zeros(grid.shape, np.uint8 if max(part.value for part in parts) < 256 else np.uint16)
    losses = []
    for part in sorted(parts, key=lambda part: (-np.count_nonzero(part.inside), list(organs).index(part.value))):
        if part.box:
            covered = np.bincount(array[part.box][part.inside])
            losses += [
                f"{organs[int(value)]} loses {covered[value] * grid.voxel_ml:.3g} ml to {organs[part.value]}"
                for value in np.flatnonzero(covered)
                if value not in (0, part.value)
            ]
            array[part.box][part.inside] = part.value
    if losses:
        notes = [*notes, f"its organs overlap, and the smaller one keeps the voxels: {some(losses, 20)}."]
    names = {part.value: organs[part.value] for part in parts}
    return Volume(array, grid.affine, grid.header, names, [*grid.notes, *notes])


def renumber(volume: Volume, path: Path, organs: Mapping[int, str]) -> Volume:
    """A segmentation of one layer, with the values that ``organs`` gives its names. Other values stay as they are."""
    known, array = values_by_name(organs), volume.array[0]
    moves = {segment.value: known.get(plain(segment.name), segment.value) for segment in volume.segments}
    names: dict[int, str] = {}
    notes = list(volume.notes)
    for segment in volume.segments:
        value = moves[segment.value]
        if plain(other := names.setdefault(value, segment.name)) != plain(segment.name):
            raise VoxmixError(
                f"{path}: '{other}' and '{segment.name}' would both be the value {value}. "
                "Give each segment an organ's name and a value of its own."
            )
        if value in organs and plain(segment.name) not in known and not is_unnamed(segment.name):
            notes.append(f"no organ is called '{segment.name}', so by its value {value} it counts as {organs[value]}.")
    if any(old != new for old, new in moves.items()):
        table = np.arange(max(int(array.max()), *moves) + 1, dtype=np.uint16)
        table[list(moves)] = list(moves.values())
        array = (table.astype(np.uint8) if table.max() < 256 else table)[array]
    return Volume(array, volume.affine, volume.header, names, notes)


def merge_layers(volume: Volume, path: Path, organs: Mapping[int, str]) -> Volume:
    """One label map from a segmentation of several layers. Only the names count, since each layer starts at 1."""
    known, parts, unknown = values_by_name(organs), [], []
    for index, layer in enumerate(volume.array):
        values = [segment.value for segment in volume.segments if segment.layer == index]
        if not np.isin(layer, [0, *values]).all():
            raise VoxmixError(f"{path}: layer {index} has values that belong to no segment. Save it again in Slicer.")
    for segment in volume.segments:
        mask = volume.array[segment.layer] == segment.value
        if value := known.get(plain(segment.name)):
            parts.append(Part.of(value, mask))
        else:
            unknown.append(f"'{segment.name}' ({np.count_nonzero(mask) * volume.voxel_ml:.3g} ml)")
    if not parts:
        raise no_organ(path, unknown, organs)
    notes = [f"the segments {some(unknown, 20)} are not among the organs, and are left out."] if unknown else []
    return paint(parts, volume, organs, notes)


def no_organ(path: Path, names: Sequence[str], organs: Mapping[int, str]) -> VoxmixError:
    wanted = f"none of which is among {some(organs.values())}" if organs else "which have no label values"
    return VoxmixError(f"{path}: holds {some(names)}, {wanted}. Name the organs in dataset.json or with --labels.")
