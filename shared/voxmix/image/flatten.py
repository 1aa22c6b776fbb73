"""One label map from organs that come with names, as training needs it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import VoxmixError, some
from ..util.names import name_key, plain
from ..util.standard_names import organ_key
from .structures import ContourSet, Voxels, united
from .volume import Volume

_UNNAMED = re.compile(r"(segment|label)\d*")


def is_unnamed(name: str) -> bool:
    """Whether a segment still has the name that it was created with, such as ``Segment_1``."""
    return bool(_UNNAMED.fullmatch(plain(name)))


def values_by_name(organs: Mapping[int, str], names: Collection[str] = ()) -> dict[str, int]:
    """The value of each organ's name, by its :func:`name_key`.

    Those of ``names`` that stand for an organ count too, as ``Bone_Mandible`` does, unless its own name is among them.
    """
    present = set(map(name_key, names))
    lacking = {organ_key(name): value for value, name in organs.items() if name_key(name) not in present}
    others = {name_key(name): lacking[organ_key(name)] for name in names if organ_key(name) in lacking}
    return others | {name_key(name): value for value, name in organs.items()}


def paint(parts: Mapping[int, Voxels | None], grid: Volume, organs: Mapping[int, str]) -> Volume:
    """Where organs overlap the smaller one wins, so that a tumour survives in its liver. The notes give each loss.

    Of two of one size, the later in ``organs`` wins.
    """
    array = np.zeros(grid.shape, np.uint8 if max(parts) < 256 else np.uint16)
    losses = []
    drawn = {value: voxels for value, voxels in parts.items() if voxels}
    for value in sorted(drawn, key=lambda value: (-drawn[value].count, list(organs).index(value))):
        box, inside = drawn[value].box, drawn[value].mask
        covered = np.bincount(array[box][inside])
        losses += [
            f"{organs[int(other)]} loses {covered[other] * grid.voxel_ml:.3g} ml to {organs[value]}"
            for other in np.flatnonzero(covered)
            if other
        ]
        array[box][inside] = value
    notes = [f"its organs overlap, and the smaller one keeps the voxels: {some(losses, 20)}."] if losses else []
    return Volume(array, grid.affine, grid.header, {value: organs[value] for value in parts}, notes)


def flatten(contours: ContourSet, organs: Mapping[int, str]) -> Volume:
    """One label map of the masks that have the names of ``organs``."""
    known, grid = values_by_name(organs, [part.name for part in contours.structures]), contours.grid
    assert grid
    parts: dict[int, list[Voxels]] = {}
    unknown = []
    for structure in contours.structures:
        voxels, _ = structure.place(grid)
        if value := known.get(name_key(structure.name)):
            parts.setdefault(value, []).extend([voxels] if voxels else [])
        else:
            unknown.append(f"'{structure.name}' ({(voxels.count if voxels else 0) * grid.voxel_ml:.3g} ml)")
    if not parts:
        raise no_organ(contours.source, unknown, organs)
    mask = paint({value: united(namesakes) for value, namesakes in parts.items()}, grid, organs)
    notes = [f"the segments {some(unknown, 20)} are not among the organs, and are left out."] if unknown else []
    return replace(mask, notes=[*contours.notes, *notes, *mask.notes])


def renumber(volume: Volume, path: Path, organs: Mapping[int, str]) -> Volume:
    """A segmentation of one layer, with the values that ``organs`` gives its names. Other values stay as they are."""
    known, array = values_by_name(organs, [segment.name for segment in volume.segments]), volume.array[0]
    moves = {segment.value: known.get(name_key(segment.name), segment.value) for segment in volume.segments}
    names: dict[int, str] = {}
    for segment in volume.segments:
        value = moves[segment.value]
        if name_key(other := names.setdefault(value, segment.name)) != name_key(segment.name):
            raise VoxmixError(
                f"{path}: '{other}' and '{segment.name}' would both be the value {value}. "
                "Give each segment an organ's name and a value of its own."
            )
        if value in organs and name_key(segment.name) not in known and not is_unnamed(segment.name):
            raise VoxmixError(
                f"{path}: its segment '{segment.name}' has the value of {organs[value]}, which may be another organ. "
                "Give the segment its organ's name, or a value that no organ has."
            )
    if any(old != new for old, new in moves.items()):
        table = np.arange(max(int(array.max()), *moves) + 1, dtype=np.uint16)
        table[list(moves)] = list(moves.values())
        array = (table.astype(np.uint8) if table.max() < 256 else table)[array]
    return Volume(array, volume.affine, volume.header, names, volume.notes)


def no_organ(path: Path | str, names: Sequence[str], organs: Mapping[int, str]) -> VoxmixError:
    wanted = f"none of which is among {some(organs.values())}" if organs else "which have no label values"
    return VoxmixError(f"{path}: holds {some(names)}, {wanted}. Name the organs in dataset.json or with --labels.")
