"""From the structures of a case to the voxels of the wanted organs. They match by name, never by value."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import VoxmixError, some
from ..image.structures import Structure, Voxels, joined
from ..image.volume import Volume
from ..util.names import name_key
from ..util.standard_names import organ_key
from .description import Description
from .organs import Organ

#: The name of the voxels that nobody has annotated.
IGNORE = "ignore"
Matches = dict[Organ, list[Structure]]


@dataclass(frozen=True)
class PlacedOrgans:
    """The voxels of each organ that is drawn, and the structure that gave them, by label value; and warnings."""

    voxels: dict[int, Voxels] = field(default_factory=dict)
    structures: dict[int, Structure] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def match_organs(structures: Sequence[Structure], organs: Collection[Organ]) -> Matches:
    """Each organ's structures. One that has an organ's very name does not count as another form of a second organ."""
    matches: Matches = {organ: [] for organ in organs}
    for structure in structures:
        fitting = [organ for organ in organs if organ.matches(structure.name)]
        namesakes = [organ for organ in fitting if name_key(organ.name) == name_key(structure.name)]
        for organ in fitting:
            if organ.patterns or organ in namesakes or not namesakes:
                matches[organ].append(structure)
    return matches


def as_regions(structures: Sequence[Structure], described: Description, organs: Sequence[Organ]) -> list[Structure]:
    """A structure for each region: the union of those that are named after it, a region in it, or one of its values.

    ``organs`` give other names for any of those.

    Raises:
        VoxmixError: if a structure of another name may be a missing part of a region.
    """
    parts = {name: [value] for value, name in described.labels.items()} | dict(described.regions)
    patterns = {organ_key(organ.name): organ.patterns for organ in organs}
    matches = match_organs(structures, [Organ(0, name, patterns.get(organ_key(name), ())) for name in parts])
    regions = []
    others = [other for other in {*structures}.difference(*matches.values()) if other.name != IGNORE]
    for name, values in described.regions.items():
        inside = [part for part in matches if matches[part] and {*parts[part.name]} <= {*values}]
        lacking = sorted({*values}.difference(*(parts[part.name] for part in inside)))
        if inside and lacking and others and not organs:
            raise VoxmixError(
                f"{structures[0].source}: has no {name}, and no {some(described.labels[value] for value in lacking)} "
                f"to make it of. It has {some(sorted(other.name for other in others))}. "
                "Say which is which in an organs file."
            )
        if inside:
            regions.append(joined(name, list(dict.fromkeys(member for part in inside for member in matches[part]))))
    return regions


def place_organs(matches: Matches, grid: Volume, frame: str = "") -> PlacedOrgans:
    """Put the organs on ``grid``. An empty structure counts as not drawn.

    A structure that several files hold with the same name and voxels, as after a replan, counts once.

    Raises:
        VoxmixError: if two structures are one organ or the reverse, or a structure is in another ``frame``.
    """
    placed = PlacedOrgans()
    owners: dict[Structure, Organ] = {}
    for organ, structures in matches.items():
        for structure in structures:
            where = f"{structure.source}: '{structure.name}'"
            if frame and structure.frame and structure.frame != frame:
                raise VoxmixError(
                    f"{where} is in another frame of reference than the scan. Export it with the scan it was drawn on. "
                    "If it was drawn on this one and only the UID is wrong, pass --ignore_frame."
                )
            voxels, notes = structure.place(grid)
            placed.notes.extend(notes)
            if voxels is None:
                placed.notes.extend([f"'{structure.name}' is empty and is skipped."] if structure.is_dicom else [])
                continue
            if structure in owners:
                raise VoxmixError(
                    f"{where} matches both {owners[structure].name} and {organ.name}. "
                    "Narrow the names in the organs file."
                )
            if other := placed.structures.get(organ.value):
                if other.name == structure.name and voxels.same_as(placed.voxels[organ.value]):
                    continue
                raise _two_for_one(organ, other, structure)
            if structure.is_dicom and (skipped := np.count_nonzero(~voxels.mask.any(axis=(0, 1)))):
                placed.notes.append(f"'{structure.name}' is not drawn on {skipped} slice(s) between its ends.")
            owners[structure], placed.voxels[organ.value], placed.structures[organ.value] = organ, voxels, structure
    return placed


def _two_for_one(organ: Organ, first: Structure, second: Structure) -> VoxmixError:
    if first.is_dicom and first.source != second.source:
        remedy = (
            "Choose one file with --structure_set, or --prediction_structure_set for predictions: "
            "approved, unapproved, latest, earliest, a date or its label."
        )
    else:
        remedy = "Narrow its names in the organs file, or remove one of them."
    return VoxmixError(
        f"{organ.name} is matched by both '{first.name}' in {first.source} and '{second.name}' in {second.source}. "
        + remedy
    )


def overlap_notes(voxels: Mapping[int, Voxels], label: Volume, organs: Collection[Organ]) -> list[str]:
    """The organs that lose much to earlier ones in ``label``, the label map of ``voxels``."""
    notes = []
    for organ in organs:
        if drawn := voxels.get(organ.value):
            lost = np.mean(label.array[drawn.box][drawn.mask] != organ.value)
            if lost > 0.25:
                notes.append(f"{lost:.0%} of {organ.name} goes to earlier organs that overlap it.")
    return notes
