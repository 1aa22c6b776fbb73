"""The series and label files of an export, and which label file is drawn on which series."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from ..errors import VoxmixError
from .files import case_name, named
from .rtstruct import read_rtstruct
from .seg import read_seg
from .series import Series
from .structures import Structure


@dataclass(frozen=True, eq=False, repr=False)
class LabelFile:
    """An RTSTRUCT or SEG: its structures' ``names``, and the UIDs of the ``series`` and ``frames`` that it refers to.

    ``ours`` tells that voxmix wrote it. ``patient`` is its patient's ID, or blank.
    """

    path: Path
    is_seg: bool
    names: list[str]
    series: list[str]
    frames: set[str]
    ours: bool
    patient: str = ""

    def structures(self) -> list[Structure]:
        return read_seg(self.path) if self.is_seg else read_rtstruct(self.path)


@dataclass(eq=False, repr=False)
class Export:
    """The DICOM files of a tree.

    Attributes:
        series: the CT, MR and PET series by UID.
        doses: the RT Dose files.
        copies: the other paths of each file that is there more than once.
        faults: what is wrong with each file that could not be read.
        identifiers: each file's case, if it has one, and its identifiers, of which the patient's ID is the first.
    """

    series: dict[str, Series] = field(default_factory=dict)
    labels: list[LabelFile] = field(default_factory=list)
    doses: list[Path] = field(default_factory=list)
    copies: dict[Path, list[Path]] = field(default_factory=dict)
    faults: dict[Path, str] = field(default_factory=dict)
    identifiers: dict[Path, tuple[str, ...]] = field(default_factory=dict)

    @property
    def private(self) -> set[str]:
        """The patients' IDs, and the parts of their names."""
        patients = {cells[1:3] for cells in self.identifiers.values()}
        return {word for own, name in patients for word in (own, *re.findall(r"[^\s^=,]{2,}", name))}

    def series_of(self, file: LabelFile) -> Series:
        """The series that ``file`` refers to. Failing that, the one in its frame of reference, or beside it."""
        found = [self.series[one] for one in file.series if one in self.series] or self._unreferenced(file)
        if len(found) == 1:
            return found[0]
        if found:
            raise VoxmixError(f"{named(file.path)}: fits {len(found)} series. Keep only the one that it was drawn on.")
        if not (file.series or file.frames):
            raise VoxmixError(f"{named(file.path)}: has no UID of a series. Put it in one folder with its series.")
        raise VoxmixError(
            f"{named(file.path)}: the CT, MR or PET series that it was drawn on is missing"
            f"{'; those that are here are other series' if self.series else ''}. Export that series with it."
        )

    def case_of(self, file: LabelFile) -> str:
        """The case of the series that ``file`` is drawn on, which need not be here if the file names it."""
        try:
            return self.series_of(file).case
        except VoxmixError:
            if len(file.series) == 1:
                return case_name(file.series[0])
            raise

    def _unreferenced(self, file: LabelFile) -> list[Series]:
        def may_fit(series: Series) -> bool:
            patient = self.identifiers[series.images[0].path][1]
            if not series.unnamed and (file.series or file.frames):
                return not file.series
            return patient == file.patient or not (patient and file.patient)

        possible = [one for one in self.series.values() if one.images and may_fit(one)]
        if file.series or file.frames:
            possible = [one for one in possible if one.images[0].frame in file.frames]
            if len(possible) < 2:
                return possible
        nearness = {one: _shared_folders(file, one) for one in possible}
        best = max([len(file.path.parent.parts) - 1, *nearness.values()])  # the file's folder, or the one above
        near = [
            one
            for one in possible
            if nearness[one] == best and all(_shared_folders(other, one) <= best for other in self.labels)
        ]
        if file.frames and not any(one.unnamed for one in near):  # a frame's several series tell nothing by their place
            return possible
        return near


def _shared_folders(file: LabelFile, series: Series) -> int:
    pairs = zip(file.path.parent.parts, series.images[0].path.parent.parts, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
