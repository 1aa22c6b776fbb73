"""The scans of a prediction, where those are DICOM series."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..dataset.scans import holds_images
from ..dicom.files import dicom_files, holds_dicom, require_libraries
from ..errors import VoxmixError


class DicomScans:
    """An export's series. Building this reads every file's header.

    Attributes:
        unread: what is wrong with each file that belongs to no series.
        skipped: why each case that :meth:`choose` has left out does not match.
    """

    def __init__(self, source: Path, skip: Path | None, phase: float | None = None) -> None:
        require_libraries()
        from ..dicom.export import read_export, read_files

        if skip and skip.resolve().is_relative_to(source.resolve()):
            others = [path for path in dicom_files(skip) if not path.name.endswith((".rtstruct.dcm", ".seg.dcm"))]
            if read_files(others).series:
                raise VoxmixError("the output folder holds some of the scans, which would be left out. Choose another.")
        self.export = read_export(source, skip=skip, phase=None if phase is None else str(phase))
        claimed = {fault for series in self.export.series.values() for fault in series.faults}
        self.unread = [fault for fault in self.export.faults.values() if fault not in claimed]
        self.skipped: dict[str, str] = {}

    @classmethod
    def find(cls, source: Path, skip: Path | None, kind: str, phase: float | None = None) -> "DicomScans | None":
        """The DICOM files, if DICOM is to be written or there are no other scans. ``kind`` is the masks' format."""
        if not source.exists() or (kind == "nifti" and holds_images(source, skip=skip)):
            return None
        if not holds_dicom(source, skip=skip):
            if kind == "nifti":
                return None
            raise VoxmixError(f"the format {kind} refers to DICOM slices, and the scans hold none. Give DICOM.")
        if kind == "nifti" and skip is None:
            raise VoxmixError("the output folder holds the scans, so masks would be taken for scans. Choose another.")
        return cls(source, skip, phase)

    def choose(self, **wanted: Sequence[str]) -> None:
        """Leave out of :attr:`items` the series that do not pass the :class:`SeriesFilter` of ``wanted``."""
        from ..dicom.export import SeriesFilter

        objection = SeriesFilter(**wanted).objection
        self.skipped = {series.case: why for series in self.export.series.values() if (why := objection(series))}

    @property
    def items(self) -> list[dict[str, Any]]:
        return [
            {
                "case": series.case,
                "image": [image.path for image in series.images],
                "paths": [series.case],
                "series": series,
            }
            for series in self.export.series.values()
            if series.case not in self.skipped
        ]

    def link_codes(self, out: Path, overwrite: bool = False) -> None:
        from ..dicom.identifiers import identifiers_beside, link_results, refuse_reused_uids

        if not overwrite and any(out.glob("case_*")):
            refuse_reused_uids(identifiers_beside(out), self.export)
        link_results(out, self.export)
        if not self.export.series:
            raise VoxmixError(" ".join(["the scans hold no CT, MR or PET series. Export series.", *self.unread[:1]]))
