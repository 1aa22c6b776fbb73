"""Choosing among the RTSTRUCT and SEG files of one series, and opening those as its contours."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ..errors import VoxmixError, some
from ..image.structures import ContourSet, Structure
from .export import LabelFile
from .files import named
from .series import Series


def choose_files(files: Sequence[LabelFile], choice: str | None) -> list[LabelFile]:
    """Those of one series' files that have this approval, date or label, or else the ``latest`` or ``earliest``.

    The error quotes no label and no date, since either may identify the patient.
    """
    word = " ".join((choice or "").casefold().split())
    if not word:
        return list(files)
    if word in ("latest", "earliest"):
        times = sorted(file.written for file in files)
        if files[1:] and not times[0]:
            raise VoxmixError(f"{_listed(files)}: one has no date, so none is the {word}. Choose by approval or label.")
        chosen = [file for file in files if file.written == times[-1 if word == "latest" else 0]]
    elif word in ("approved", "unapproved"):
        chosen = [file for file in files if file.approval == word]
    else:
        date = re.sub(r"[-./]", "", word) if re.fullmatch(r"\d{4}([-./]?\d\d){2}", word) else None
        labelled = [file for file in files if fnmatchcase(file.label, word.replace("[", "[[]"))]
        chosen = labelled or [file for file in files if file.written[:8] == date]
    if not chosen:
        raise VoxmixError(f"{_listed(files)}: none is the structure set '{choice}'. Choose another, or leave it out.")
    return chosen


def _listed(files: Sequence[LabelFile]) -> str:
    return some(f"{named(file.path)}, {file.approval}" for file in files)


def open_structure_sets(series: Series | None, files: Sequence[LabelFile], ignore_frame: bool = False) -> ContourSet:
    """The structures of ``files``, without those that are drawn on another phase than the chosen one.

    With ``ignore_frame``, those of a file that names the series count as lying in its frame of reference.
    """
    structures, notes = [], []
    for file in files:
        trusted = ignore_frame and series and series.uid in file.series
        structures += [replace(structure, frame="") if trusted else structure for structure in file.structures()]
        if not (file.series or file.frames):
            notes.append(f"{named(file.path)} has no UID of a series, and is taken to be drawn on the one beside it.")
    if series and series.chosen:
        structures, remarks = _of_phase(series, structures)
        notes += remarks
    return ContourSet(structures, some(named(file.path) for file in files), notes=notes)


def _of_phase(series: Series, structures: Sequence[Structure]) -> tuple[list[Structure], list[str]]:
    phase_of = {(image.uid, image.frame_number): name for name, images in series.phases.items() for image in images}
    drawn = {part: set(map(phase_of.get, part.images())) - {None} for part in structures if part.images}
    others = [structure for structure, phases in drawn.items() if phases and series.chosen not in phases]
    if others and not any(series.chosen in phases for phases in drawn.values()):
        phases = some(name for name in series.phases if any(name in drawn[structure] for structure in others))
        raise VoxmixError(f"{others[0].source}: is drawn on phase {phases}, not {series.chosen}. Change --phase.")
    kept, notes = [structure for structure in structures if structure not in others], []
    if others:
        notes.append(f"left out, being drawn on another phase: {some(repr(other.name) for other in others)}.")
    if unsure := [repr(structure.name) for structure in kept if drawn[structure] != {series.chosen}]:
        notes.append(
            f"taken for phase {series.chosen}, though the file does not say that they are drawn on it alone: "
            f"{some(unsure)}."
        )
    return kept, notes
