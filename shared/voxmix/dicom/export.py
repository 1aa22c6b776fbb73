"""What a folder tree holds, from the files' headers alone: series, and the label files that are drawn on them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.tag import Tag

from ..errors import VoxmixError, some
from ..image.structures import Structure
from ..util.console import progress, say
from ..util.files import digest, file_digest
from .files import UNDECIDED, Member, ZipFault, case_name, dicom_files, is_zip, members, named, report_unread
from .images import PHASE_KEYWORDS, Slice, frames_of
from .reading import damaged, given_uid, nested, own_uid, parsing, read_header, text
from .rtstruct import read_rtstruct
from .seg import read_seg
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
    *("ApprovalStatus", "StructureSetLabel", "StructureSetDate", "StructureSetTime", "SoftwareVersions"),
    *("ContentLabel", "ContentDate", "ContentTime"),
)
#: What the files of one series in one folder share, where they have no series UID.
_OF_A_SERIES = (*IDENTIFIERS, "StudyInstanceUID", "FrameOfReferenceUID", "SeriesNumber")
_TAGS = [Tag(keyword) for keyword in _KEYWORDS]


@dataclass(frozen=True, eq=False, repr=False)
class LabelFile:
    """An RTSTRUCT or SEG: its structures' ``names``, and the UIDs of the ``series`` and ``frames`` that it refers to.

    Attributes:
        ours, stamp: whether voxmix wrote it, and what it then says of its origin.
        patient: its patient's ID, or blank.
        approval, label: in lower case.
        written: its date and time as DICOM writes them, or blank.
    """

    path: Path
    is_seg: bool
    names: list[str]
    series: list[str]
    frames: set[str]
    ours: bool
    stamp: str
    patient: str
    approval: str
    label: str
    written: str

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
        return {word for patient_id, name in patients for word in (patient_id, *re.findall(r"[^\s^=,]{2,}", name))}

    def labels_among(self, paths: set[Path]) -> list[LabelFile]:
        """The RTSTRUCT and SEG files that are among ``paths``, or of which a copy is."""
        return [file for file in self.labels if paths & {file.path, *self.copies.get(file.path, ())}]

    def faults_among(self, paths: Collection[Path]) -> list[str]:
        """The faults of those ``paths`` that may be contours or doses. A slice's series reports its fault."""
        return [fault for path, fault in self.faults.items() if path in paths and not self.identifiers[path][0]]

    def by_series(self, files: Iterable[LabelFile]) -> tuple[dict[Series, list[LabelFile]], list[str]]:
        """The files that are drawn on each series, and why the others have no series."""
        drawn, problems = defaultdict(list), []
        for file in files:
            try:
                drawn[self.series_of(file)].append(file)
            except VoxmixError as error:
                problems.append(str(error))
        return dict(drawn), problems

    def series_of(self, file: LabelFile) -> Series:
        """The series that ``file`` refers to. Failing that, the one in its frame of reference, or beside it."""
        fitting = [self.series[key] for key in file.series if key in self.series] or self._unreferenced(file)
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise VoxmixError(
                f"{named(file.path)}: fits {len(fitting)} series. Keep only the one that it was drawn on."
            )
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
        """The series that may be meant by a file that names none of those that are here."""

        def may_fit(series: Series) -> bool:
            patient = self.identifiers[series.images[0].path][1]
            if not series.unnamed and (file.series or file.frames):
                return not file.series
            return patient == file.patient or not (patient and file.patient)

        possible = [series for series in self.series.values() if series.images and may_fit(series)]
        if file.series or file.frames:
            possible = [series for series in possible if series.images[0].frame in file.frames]
            if len(possible) < 2:
                return possible
        nearness = {series: _shared_folders(file, series) for series in possible}
        best = max([len(file.path.parent.parts) - 1, *nearness.values()])  # the file's folder, or the one above
        near = [
            series
            for series in possible
            if nearness[series] == best and all(_shared_folders(other, series) <= best for other in self.labels)
        ]
        # The folders cannot choose among several series with UIDs in one frame of reference.
        if file.frames and not any(series.unnamed for series in near):
            return possible
        return near


def _shared_folders(file: LabelFile, series: Series) -> int:
    pairs = zip(file.path.parent.parts, series.images[0].path.parent.parts, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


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
        self._by_key: dict[object, Series] = {}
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
        """Whether an earlier file has the same UID and bytes. Without UIDs, two patients' empty slices may be equal."""
        instance = given_uid(header, "SOPInstanceUID") or given_uid(header.file_meta, "MediaStorageSOPInstanceUID")
        if not instance or ("Rows" in header and not given_uid(header, "SeriesInstanceUID")):
            return False
        namesakes = self._seen[instance]
        if same := next((earlier for earlier in namesakes[:10] if file_digest(earlier) == file_digest(path)), None):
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
        series_uid = given_uid(header, "SeriesInstanceUID")
        key = series_uid or (path.parent, modality, *(text(header, keyword) for keyword in _OF_A_SERIES))
        patient = text(header, "PatientID") or text(header, "PatientName") or given_uid(header, "StudyInstanceUID")
        new = Series(series_uid, modality, patient, phase=self.phase, unnamed=not series_uid)
        series = self._by_key.setdefault(key, new)
        if patient != series.patient and not series.faults:
            series.faults.append(
                f"{named(self._files[series][0])} and {named(path)}: have one series UID but are of two patients. "
                "Export them with UIDs of their own."
            )
        self._files[series].append(path)
        return series

    def _content_uid(self, series: Series) -> str:
        """A UID for a series that has none. It depends on the files' bytes, and not on their names or places."""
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
            for copy in (path, *export.copies.get(path, ())):
                export.identifiers[copy] = (case, *export.identifiers[path][1:])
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
    uids = list(dict.fromkeys(filter(None, (given_uid(item, "SeriesInstanceUID") for item in series))))
    label, date, time = (
        text(header, ("Content" if is_seg else "StructureSet") + part) for part in ("Label", "Date", "Time")
    )
    return LabelFile(
        path,
        is_seg,
        names,
        uids,
        frames - {""},
        ours=text(header, "Manufacturer") == "voxmix",
        stamp=text(header, "SoftwareVersions"),
        patient=text(header, "PatientID"),
        approval=text(header, "ApprovalStatus").casefold() or "unapproved",
        label=_key(label),
        written=date and date + time,
    )


@dataclass(frozen=True)
class SeriesFilter:
    """A series must match one entry of each list that is given. Patterns take ``*`` and ``?``, in any letter case."""

    modality: Sequence[str] = ()
    description: Sequence[str] = ()
    body_part: Sequence[str] = ()

    def objection(self, series: Series) -> str:
        """Why ``series`` is left out, or blank. It quotes no description, since one may name the patient."""
        if self.modality and series.modality not in self.modality:
            return f"it is {series.modality}, which --modality does not list."
        tests = {"SeriesDescription": "description", "BodyPartExamined": "body_part"}
        for image in series.images[:1] if self.description or self.body_part else ():
            with suppress(VoxmixError), parsing(image.path):  # a damaged series stays, so that it is reported
                header = read_header(image.path, list(tests))
                for keyword, name in tests.items():
                    value = _key(text(header, keyword))
                    patterns = [_key(pattern).replace("[", "[[]") for pattern in getattr(self, name)]
                    if patterns and not any(fnmatchcase(value, pattern) for pattern in patterns):
                        verdict = "does not match" if value else UNDECIDED
                        return f"its {keyword} {verdict} --{name}."
        return ""


def _key(words: str) -> str:
    return " ".join(words.casefold().split())
