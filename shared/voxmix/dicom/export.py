"""What a folder tree holds, from the files' headers alone: series, and the label files that are drawn on them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.tag import Tag

from ..console import progress, say
from ..errors import VoxmixError, some
from ..files import digest, file_digest
from .archive import Member, ZipFault, is_zip, members
from .contents import Export, LabelFile
from .files import dicom_files, named, report_unread
from .images import Slice, frames_of
from .phases import PHASE_KEYWORDS
from .reading import damaged, given_uid, nested, own_uid, parsing, read_header, text
from .series import Series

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
    *("NumberOfFrames", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    *("SeriesNumber", "InstanceNumber", *PHASE_KEYWORDS),
)
#: What the files of one series in one folder share, where they have no series UID.
_OF_A_SERIES = (*IDENTIFIERS, "StudyInstanceUID", "FrameOfReferenceUID", "SeriesNumber")
_TAGS = [Tag(keyword) for keyword in _KEYWORDS]


def read_export(source: Path, *, skip: Path | None = None, phase: str | None = None) -> Export:
    """Survey the DICOM files at or under ``source``, whatever their names. Exact copies count once."""
    report_unread(source, skip=skip)
    return read_files(dicom_files(source, skip=skip), phase=phase)


def read_files(paths: Iterable[Path], *, phase: str | None = None, dose: Path | None = None) -> Export:
    """``phase`` is the one to take of each series that has several. The caller reads the RT Doses under ``dose``."""
    survey = _Survey(phase)
    for path in progress(sorted(paths), "reading headers", unit="file"):
        survey.add(path)
    export = survey.finish()
    if survey.others:
        kinds = some((f"{count} {kind}" for kind, count in survey.others.most_common()), 10)
        say(f"note: DICOM files that are neither CT, MR or PET slices nor contours are left out: {kinds}.")
    if unused := [path for path in export.doses if not (dose and path.resolve().is_relative_to(dose.resolve()))]:
        why = "They lie outside the dose's path." if dose else "'voxmix dvh' reads them, and so does --dose in scoring."
        say(f"note: {len(unused)} RT Dose file(s) are not used. {why}")
    if phase is not None and not any(series.phases for series in export.series.values()):
        say("warning: --phase changes nothing, since no series holds several phases. Each series is a case.")
    return export


class _Survey:
    """An export while its headers are read. Cases get their names at the end, when each series is whole."""

    def __init__(self, phase: str | None) -> None:
        self.export, self.phase = Export(), phase
        self.others: Counter[str] = Counter()
        self._seen: dict[str, list[Path]] = defaultdict(list)
        self._found: dict[object, Series] = {}
        self._files: dict[Series, list[Path]] = defaultdict(list)

    def add(self, path: Path) -> None:
        self.export.identifiers[path] = ("",) * (1 + len(IDENTIFIERS))
        try:
            if is_zip(path):
                _refuse_zip(path)
            with parsing(path):
                header = read_header(path, _TAGS)
                self.export.identifiers[path] = ("", *(text(header, keyword) for keyword in IDENTIFIERS))
                if not self._is_copy(path, header):
                    self._sort(path, header)
        except VoxmixError as error:
            self.export.faults[path] = str(error)

    def _is_copy(self, path: Path, header: Dataset) -> bool:
        """Without UIDs, two patients may well have an empty slice in common."""
        instance = given_uid(header, "SOPInstanceUID") or given_uid(header.file_meta, "MediaStorageSOPInstanceUID")
        if not instance or ("Rows" in header and not given_uid(header, "SeriesInstanceUID")):
            return False
        namesakes = self._seen[instance]
        if same := next((one for one in namesakes[:10] if file_digest(one) == file_digest(path)), None):
            self.export.copies.setdefault(same, []).append(path)
        else:
            namesakes.append(path)
        return same is not None

    def _sort(self, path: Path, header: Dataset) -> None:
        kind = own_uid(header, "SOPClassUID")
        if "SOPInstanceUID" not in header:  # it may end within its class UID
            kind = text(header.file_meta, "MediaStorageSOPClassUID") or kind
        if kind == uid.RTStructureSetStorage or kind in _SEGMENTATIONS:
            self.export.labels.append(_label_file(path, header, kind in _SEGMENTATIONS))
        elif kind in _IMAGES or kind in _MULTI_FRAME:
            if "LOCALIZER" in text(header, "ImageType"):
                self.others["scout"] += 1
            elif "Rows" not in header:  # it ends early, perhaps within its series' UID
                raise damaged(path)
            else:
                series = self._series(path, header, (_IMAGES | _MULTI_FRAME)[uid.UID(kind)])
                series.images += frames_of(path, header) if kind in _MULTI_FRAME else [Slice.from_header(path, header)]
        elif kind == uid.RTDoseStorage:
            self.export.doses.append(path)
        elif not kind and "Rows" in header:
            raise VoxmixError(f"{named(path)}: has no SOP class UID to say what it is. Export it again with that.")
        elif kind != uid.MediaStorageDirectoryStorage:
            if not kind or "SOPInstanceUID" not in header:
                raise damaged(path)
            self.others[uid.UID(kind).name.removesuffix(" Storage") if uid.UID(kind).keyword else "private"] += 1

    def _series(self, path: Path, header: Dataset, modality: str) -> Series:
        own = given_uid(header, "SeriesInstanceUID")
        key = own or (path.parent, modality, *(text(header, keyword) for keyword in _OF_A_SERIES))
        patient = text(header, "PatientID") or text(header, "PatientName") or given_uid(header, "StudyInstanceUID")
        series = self._found.setdefault(key, Series(own, modality, patient, phase=self.phase, unnamed=not own))
        if patient != series.patient and not series.faults:
            series.faults.append(
                f"{named(self._files[series][0])} and {named(path)}: have one series UID but are of two patients. "
                "Export them with UIDs of their own."
            )
        self._files[series].append(path)
        return series

    def _content_uid(self, series: Series) -> str:
        """The same wherever the files lie and whatever they are called, and another for any other scan."""
        hashes = set()
        for path in self._files[series]:
            with suppress(VoxmixError):  # reading the series reports it
                hashes.add(file_digest(path))
        return f"2.25.{int(digest(sorted(hashes)), 16)}"

    def finish(self) -> Export:
        export = self.export
        owners: dict[Path, Series] = {}
        for series, paths in self._files.items():
            if series.images or not export.faults.keys().isdisjoint(paths):
                series.uid = series.uid or self._content_uid(series)
                series.patient = series.patient or series.uid
                owners |= dict.fromkeys(paths, export.series.setdefault(series.uid, series))
        _blame_series(export, owners)
        cases = {path: series.case for path, series in owners.items()}
        for file in export.labels:
            with suppress(VoxmixError):
                cases[file.path] = export.case_of(file)
        for path, case in cases.items():
            for one in (path, *export.copies.get(path, ())):
                export.identifiers[one] = (case, *export.identifiers[path][1:])
        return export


def _refuse_zip(path: Path) -> None:
    if isinstance(path, Member):
        raise VoxmixError(f"{named(path)}: is a zip within a zip. Unpack the outer one.")
    try:
        members(path)
    except ZipFault as fault:
        raise VoxmixError(f"{named(path)}: {fault}") from None


def _blame_series(export: Export, owners: dict[Path, Series]) -> None:
    """Charge each unreadable file to its series, since a lost first or last slice would leave no gap to show it.

    A file that does not say its series goes to the one in its folder, unless the folder has several.
    """
    by_folder = defaultdict(set)
    for path, series in owners.items():
        by_folder[path.parent].add(series)
    for path, fault in export.faults.items():
        suspects = [owners[path]] if path in owners else list(by_folder[path.parent])
        if len(suspects) == 1 and not is_zip(path):
            suspects[0].faults.append(fault)


def _label_file(path: Path, header: Dataset, is_seg: bool) -> LabelFile:
    if is_seg:
        names = [text(segment, "SegmentLabel") for segment in header.SegmentSequence if segment.SegmentNumber]
        frames, series = {given_uid(header, "FrameOfReferenceUID")}, nested([header], "ReferencedSeriesSequence")
    else:
        names = [text(roi, "ROIName") for roi in header.StructureSetROISequence]
        frames = {given_uid(roi, "ReferencedFrameOfReferenceUID") for roi in header.StructureSetROISequence}
        listed = nested([header], "ReferencedFrameOfReferenceSequence")
        used = [frame for frame in listed if text(frame, "FrameOfReferenceUID") in frames] or listed
        series = nested(used, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
    uids = list(dict.fromkeys(filter(None, (given_uid(one, "SeriesInstanceUID") for one in series))))
    ours = text(header, "Manufacturer") == "voxmix"
    return LabelFile(path, is_seg, names, uids, frames - {""}, ours, text(header, "PatientID"))
