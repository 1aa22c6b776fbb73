"""From the structures of some files to the regions of the wanted organs."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..errors import VoxmixError, some
from ..image.volume import Volume
from .export import LabelFile
from .files import named
from .organs import Organ
from .series import Series
from .structures import Region, Structure


def structures_on(series: Series | None, files: Sequence[LabelFile]) -> tuple[list[Structure], list[str]]:
    """The files' structures, without those that are drawn on another phase than the chosen one, and notes."""
    structures = [structure for file in files for structure in file.structures()]
    notes = [
        f"{named(file.path)} has no UID of a series, and is taken to be drawn on the one beside it."
        for file in files
        if not (file.series or file.frames)
    ]
    if series is None or not series.chosen:
        return structures, notes
    phase_of = {(image.uid, image.frame_number): name for name, images in series.phases.items() for image in images}
    drawn = {structure: set(map(phase_of.get, structure.images())) - {None} for structure in structures}
    others = [structure for structure, phases in drawn.items() if phases and series.chosen not in phases]
    if others and not any(series.chosen in phases for phases in drawn.values()):
        phases = some(name for name in series.phases if any(name in drawn[structure] for structure in others))
        raise VoxmixError(f"{named(others[0].path)}: is drawn on phase {phases}, not {series.chosen}. Change --phase.")
    kept = [structure for structure in structures if structure not in others]
    if others:
        notes.append(f"left out, being drawn on another phase: {some(repr(other.name) for other in others)}.")
    if unsure := [repr(structure.name) for structure in kept if drawn[structure] != {series.chosen}]:
        notes.append(
            f"taken for phase {series.chosen}, though the file does not say that they are drawn on it alone: "
            f"{some(unsure)}."
        )
    return kept, notes


def match_organs(structures: Sequence[Structure], organs: Iterable[Organ]) -> dict[Organ, list[Structure]]:
    return {organ: [structure for structure in structures if organ.matches(structure.name)] for organ in organs}


def place_organs(
    matches: dict[Organ, list[Structure]], grid: Volume, frame: str = "", chosen: dict[int, Structure] | None = None
) -> tuple[dict[int, Region], list[str]]:
    """The region of each organ that is drawn, by label value, and notes. An empty structure counts as not drawn.

    A structure that several files hold with the same name and voxels, as after a replan, counts once.
    ``chosen`` is filled with each region's structure, by label value.

    Raises:
        VoxmixError: if two structures are one organ or the reverse, or a structure is in another ``frame``.
    """
    regions: dict[int, Region] = {}
    owners: dict[Structure, Organ] = {}
    notes = []
    for organ, structures in matches.items():
        for structure in structures:
            where = f"{named(structure.path)}: '{structure.name}'"
            if frame and structure.frame and structure.frame != frame:
                raise VoxmixError(
                    f"{where} is in another frame of reference than the scan. Export it with the scan it was drawn on."
                )
            region, said = structure.place(grid)
            notes += said
            if region is None:
                notes.append(f"'{structure.name}' is empty and is skipped.")
                continue
            if structure in owners:
                raise VoxmixError(
                    f"{where} matches both {owners[structure].name} and {organ.name}. "
                    "Narrow the names in the organs file."
                )
            if other := next((earlier for earlier, owner in owners.items() if owner == organ), None):
                if other.name == structure.name and region.same_voxels(regions[organ.value]):
                    continue
                raise VoxmixError(
                    f"{organ.name} is matched by both '{other.name}' in {named(other.path)} and '{structure.name}' in "
                    f"{named(structure.path)}. Narrow its names in the organs file, or remove one of them."
                )
            if skipped := np.count_nonzero(~region.mask.any(axis=(0, 1))):
                notes.append(f"'{structure.name}' is not drawn on {skipped} slice(s) between its ends.")
            owners[structure], regions[organ.value] = organ, region
    if chosen is not None:
        chosen.update({organ.value: structure for structure, organ in owners.items()})
    return regions, notes


def overlap_notes(regions: Mapping[int, Region], label: Volume, organs: Iterable[Organ]) -> list[str]:
    """The organs that lose much to earlier ones in ``label``, the label map of ``regions``."""
    notes = []
    for organ in organs:
        if region := regions.get(organ.value):
            lost = np.mean(label.array[region.box][region.mask] != organ.value)
            if lost > 0.25:
                notes.append(f"{lost:.0%} of {organ.name} goes to earlier organs that overlap it.")
    return notes
