"""What a folder tree holds, from the files' headers alone: series, and the label files that are drawn on them."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.tag import Tag

from ..console import progress
from ..errors import VoxmixError
from .files import case_name, dicom_files, named
from .reading import damaged, parsing, read_header, text
from .rtstruct import read_rtstruct
from .seg import read_seg
from .series import Series, Slice
from .structures import Structure

_IMAGES = {uid.CTImageStorage: "CT", uid.MRImageStorage: "MR", uid.PositronEmissionTomographyImageStorage: "PET"}
_MULTI_FRAME = {
    **dict.fromkeys((uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage), "CT"),
    **dict.fromkeys((uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage), "MR"),
    **dict.fromkeys((uid.EnhancedPETImageStorage, uid.LegacyConvertedEnhancedPETImageStorage), "PET"),
}
_SEGMENTATIONS = (uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")
IDENTIFIERS = ("PatientID", "PatientName", "StudyDate", "SeriesDescription", "SeriesInstanceUID")
_KEYWORDS = (
    *("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "ImageType", "Manufacturer"),
    *("Rows", "Columns", "PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient", *IDENTIFIERS),
    *("StructureSetROISequence", "ReferencedFrameOfReferenceSequence", "SegmentSequence", "ReferencedSeriesSequence"),
)
_TAGS = [Tag(keyword) for keyword in _KEYWORDS]


@dataclass(frozen=True, eq=False, repr=False)
class LabelFile:
    """An RTSTRUCT or SEG: its structures' ``names``, and the UIDs of the ``series`` and ``frames`` that it refers to.

    ``ours`` tells that voxmix wrote it.
    """

    path: Path
    is_seg: bool
    names: list[str]
    series: list[str]
    frames: set[str]
    ours: bool

    def structures(self) -> list[Structure]:
        return read_seg(self.path) if self.is_seg else read_rtstruct(self.path)


@dataclass(eq=False, repr=False)
class Export:
    """The DICOM files of a tree.

    Attributes:
        series: the CT, MR and PET series by UID.
        copies: the other paths of each file that is there more than once.
        faults: what is wrong with each file that could not be read.
        identifiers: each file's case, if it has one, and its ``IDENTIFIERS``.
    """

    series: dict[str, Series] = field(default_factory=dict)
    labels: list[LabelFile] = field(default_factory=list)
    copies: dict[Path, list[Path]] = field(default_factory=dict)
    faults: dict[Path, str] = field(default_factory=dict)
    identifiers: dict[Path, tuple[str, ...]] = field(default_factory=dict)

    def series_of(self, file: LabelFile) -> Series:
        """The series that ``file`` refers to. If it names none, the only series in its frame of reference."""
        if file.series:
            found = [self.series[one] for one in file.series if one in self.series]
        else:
            found = [one for one in self.series.values() if any(image.frame in file.frames for image in one.images[:1])]
        if len(found) == 1:
            return found[0]
        if found:
            raise VoxmixError(f"{named(file.path)}: fits {len(found)} series. Keep only the one that it was drawn on.")
        raise VoxmixError(
            f"{named(file.path)}: the CT, MR or PET series that it was drawn on is missing"
            f"{'; those that are here are other series' if self.series else ''}. Export that series with it."
        )


def read_export(source: Path, *, skip: Path | None = None) -> Export:
    """Survey the DICOM files at or under ``source``, whatever their names. Exact copies count once."""
    return read_files(dicom_files(source, skip=skip))


def read_files(paths: Iterable[Path]) -> Export:
    export = Export()
    seen: dict[str, list[Path]] = defaultdict(list)
    for path in progress(sorted(paths), "reading headers", unit="file"):
        export.identifiers[path] = ("",) * (1 + len(IDENTIFIERS))
        try:
            with parsing(path):
                header = read_header(path, _TAGS)
                namesakes = seen[text(header, "SOPInstanceUID")]
                if same := next((one for one in namesakes[:10] if filecmp.cmp(path, one, shallow=False)), None):
                    export.copies.setdefault(same, []).append(path)
                    export.identifiers[path] = export.identifiers[same]
                else:
                    namesakes.append(path)
                    _add(export, path, header)
        except VoxmixError as error:
            export.faults[path] = str(error)
    _blame_series(export)
    return export


def _blame_series(export: Export) -> None:
    """Charge each unreadable file to its series, since a lost first or last slice would leave no gap to show it.

    A file that does not say its series goes to the one in its folder, unless the folder has several.
    """
    by_case = {series.case: series for series in export.series.values()}
    by_folder = defaultdict(set)
    for series in export.series.values():
        for image in series.images:
            by_folder[image.path.parent].add(series)
    for path, fault in export.faults.items():
        case = export.identifiers[path][0]
        suspects = [by_case[case]] if case in by_case else list(by_folder[path.parent])
        if len(suspects) == 1:
            suspects[0].faults.append(fault)


def _add(export: Export, path: Path, header: Dataset) -> None:
    kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    kind = header.get("SOPClassUID") if "SOPInstanceUID" in header and "SOPClassUID" in header else kind
    if not kind or ("SOPInstanceUID" not in header and kind != uid.MediaStorageDirectoryStorage):
        raise damaged(path)
    case = ""
    try:
        if kind == uid.RTStructureSetStorage or kind in _SEGMENTATIONS:
            export.labels.append(file := _label_file(path, header, kind in _SEGMENTATIONS))
            case = case_name(file.series[0]) if len(file.series) == 1 else ""
        elif (kind in _IMAGES or kind in _MULTI_FRAME) and "LOCALIZER" not in text(header, "ImageType"):
            if "Rows" not in header:  # it ends early, perhaps within its series' UID
                raise damaged(path)
            key = str(header.SeriesInstanceUID)
            patient = text(header, "PatientID") or text(header, "PatientName") or text(header, "StudyInstanceUID")
            series = export.series.setdefault(key, Series(key, (_IMAGES | _MULTI_FRAME)[kind], patient or key))
            case = series.case
            if kind in _MULTI_FRAME:
                series.faults.append(f"{named(path)}: is a multi-frame image. Export the series as one file a slice.")
            else:
                series.images.append(Slice.from_header(path, header))
    finally:
        export.identifiers[path] = (case, *(text(header, keyword) for keyword in IDENTIFIERS))


def _label_file(path: Path, header: Dataset, is_seg: bool) -> LabelFile:
    if is_seg:
        names = [text(segment, "SegmentLabel") for segment in header.SegmentSequence if segment.SegmentNumber]
        frames, series = {text(header, "FrameOfReferenceUID")}, header.get("ReferencedSeriesSequence") or ()
    else:
        names = [text(roi, "ROIName") for roi in header.StructureSetROISequence]
        frames = {text(roi, "ReferencedFrameOfReferenceUID") for roi in header.StructureSetROISequence}
        listed = header.get("ReferencedFrameOfReferenceSequence") or ()
        used = [frame for frame in listed if text(frame, "FrameOfReferenceUID") in frames] or listed
        studies = [study for frame in used for study in frame.get("RTReferencedStudySequence") or ()]
        series = [one for study in studies for one in study.get("RTReferencedSeriesSequence") or ()]
    uids = list(dict.fromkeys(filter(None, (text(one, "SeriesInstanceUID") for one in series))))
    return LabelFile(path, is_seg, names, uids, frames - {""}, text(header, "Manufacturer") == "voxmix")
