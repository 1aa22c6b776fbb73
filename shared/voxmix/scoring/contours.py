"""One case's contours in any format, and all the cases under a path."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..dataset.cases import parse_not_contoured, take_row
from ..dataset.description import Description, read_case_table
from ..dataset.layouts import Layout
from ..dicom.files import named
from ..errors import VoxmixError
from ..image.io import mask_files, read_contours, read_image
from ..image.stamp import TRAINED_ON, is_of_training_scan
from ..image.structures import ContourSet
from ..image.volume import Volume
from ..metrics.table import is_score_table
from ..viewer.data import View

if TYPE_CHECKING:
    from ..dicom.export import LabelFile
    from ..dicom.series import Series


@dataclass(frozen=True, eq=False, repr=False)
class Contours:
    """One case's contours in any format: whose they are, and how to read them.

    Attributes:
        read: gives the structures. A folder of masks leaves out those whose names its argument rejects.
        mask: its label map or its folder of masks.
        files: its RTSTRUCT and SEG files.
        described: what its own ``dataset.json`` says of its label values.
        series: the DICOM series that it is drawn on, if that is at hand.
        scan: the files of its scan, if that is no DICOM series.
        aliases: the case's other names: that of its scan, and its series' code.
        frames, patient: the UIDs of its frames of reference, and its patient's ID, as far as they are known.
        channels: the series to show in place of ``series`` alone, by name.
    """

    read: Callable[[Callable[[str], bool]], ContourSet]
    mask: Path | None = None
    files: Sequence["LabelFile"] = ()
    described: Description = field(default_factory=Description)
    series: "Series | None" = None
    scan: tuple[Path, ...] = ()
    aliases: tuple[str, ...] = ()
    frames: frozenset[str] = frozenset()
    patient: str = ""
    channels: Mapping[str, "Series"] = field(default_factory=dict)

    @classmethod
    def of_mask(cls, path: Path, described: Description, scan: Sequence[Path] = ()) -> "Contours":
        return cls(partial(read_contours, path), path, described=described, scan=tuple(scan))

    @classmethod
    def in_memory(cls, contours: ContourSet) -> "Contours":
        return cls(lambda _: contours)

    @property
    def frame(self) -> str:
        """The frame of reference of its series, if that is at hand."""
        return self.series.images[0].frame if self.series and self.series.images else ""

    @property
    def is_of_training_scan(self) -> bool:
        """Whether voxmix predicted it with a model that was trained on this very scan."""
        return is_of_training_scan(self.mask) if self.mask else any(TRAINED_ON in file.stamp for file in self.files)

    @property
    def is_folder(self) -> bool:
        return bool(self.mask and self.mask.is_dir())

    def read_scan(self) -> View | None:
        """Its scan as the viewer shows it, if that is at hand. PET is in SUV where its headers allow."""
        if not self.series:
            with suppress(VoxmixError):  # further channels may lie on other grids
                if self.scan[1:]:
                    return View("", read_image(self.scan), {}, self.described.channels)
            return View("", read_image(self.scan[:1]), {}, self.described.channels) if self.scan else None
        from ..dicom.joining import Joined

        channels = self.channels or {self.series.modality: self.series}
        names, suv = [name.partition("=")[0] for name in channels], [False] * len(channels)
        for place, series in enumerate(channels.values()):
            with suppress(VoxmixError):
                series.check(suv=True)
                suv[place] = series.modality == "PET"
        volumes = Joined(self.series, tuple(channels.values())).read(suv)
        array = np.stack([volume.array for volume in volumes]) if volumes[1:] else volumes[0].array[None]
        names = [name + ", SUV" * is_suv for name, is_suv in zip(names, suv, strict=True)]
        return View("", Volume(array, self.series.grid.affine), {}, names, self.series.image_numbers)

    def mask_names(self) -> list[str]:
        """The names of a folder's masks."""
        return list(mask_files(self.mask)) if self.mask else []

    def __str__(self) -> str:
        return self.mask.name if self.mask else named(self.files[0].path)


def no_series(contours: Contours | str) -> VoxmixError:
    return VoxmixError(f"{contours}: the series that it was drawn on is missing. Give it with --images.")


@dataclass(frozen=True)
class Source:
    """The contours at or under a path.

    Attributes:
        is_single: whether the user has pointed at one case: a single mask, or a folder with one mask per organ.
        faults: why other files or cases are not among the ``cases``.
        notes: warnings for a report. They have no paths, which may name patients.
    """

    layout: Layout
    cases: dict[str, Contours]
    is_single: bool = False
    faults: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def is_dicom(self) -> bool:
        return not any(contours.mask for contours in self.cases.values())

    def column(self, name: str) -> dict[str, str]:
        """The cells that are filled in one column of the data set's ``cases.csv``, by case."""
        path = self.layout.table
        table = read_case_table(path) if path and not is_score_table(path) else {}
        names = {case: part.aliases[0] if part.mask and part.series else case for case, part in self.cases.items()}
        rows = {case: take_row(table, names[case], contours.scan) or {} for case, contours in self.cases.items()}
        return {case: row[name] for case, row in rows.items() if row.get(name)}

    def not_contoured(self, labels: Mapping[int, str], cases: Collection[str]) -> dict[str, tuple[int, ...]]:
        cells = {case: cell for case, cell in self.column("not_contoured").items() if case in cases}
        table = self.layout.table
        return {case: parse_not_contoured(cell, labels, f"{table}, case '{case}'") for case, cell in cells.items()}
