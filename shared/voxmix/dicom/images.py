"""One image's place, phase and values, whether it is a file of its own or a frame of one."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydicom import Dataset

from ..errors import VoxmixError
from .files import named
from .reading import check_pixels, damaged, decoding, numbers, own_uid, parsing, pixels, read_header, read_whole, text

#: What may tell phases apart, the most telling first, and its unit. In free text, only a percentage counts.
PHASE_KEYWORDS = {
    "NominalPercentageOfRespiratoryPhase": "%",
    "NominalPercentageOfCardiacPhase": "%",
    "SeriesDescription": "%",
    "ImageComments": "%",
    "TemporalPositionIdentifier": "",
    "TemporalPositionIndex": "",
    "TriggerTime": "",
    "EchoNumbers": "",
    "AcquisitionNumber": "",
    "FrameAcquisitionNumber": "",
}
_PERCENTAGE = re.compile(r"(?<![\d.,])(\d{1,3}(?:[.,]\d+)?) ?%")
_OF_A_FRAME = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "FrameType", *PHASE_KEYWORDS)


def phase_marks(header: Dataset) -> tuple[float | None, ...]:
    """An image's number for each of ``PHASE_KEYWORDS``."""
    return tuple(_mark(header, keyword) for keyword in PHASE_KEYWORDS)


def _mark(header: Dataset, keyword: str) -> float | None:
    with suppress(Exception):  # a sloppy value here must not cost a scan that has no phases
        value = text(header, keyword)
        if keyword in ("SeriesDescription", "ImageComments"):
            value = _PERCENTAGE.findall(value)[-1].replace(",", ".")
        return float(value) if np.isfinite(float(value)) else None
    return None


def find_phases(heights: np.ndarray, marks: Sequence[Sequence[float | None]]) -> dict[str, list[int]]:
    """The indices of each phase's images, by its name. Nothing, unless most places have several images."""
    order = np.argsort(heights)
    places = np.empty(len(heights), int)
    places[order] = np.cumsum(np.diff(heights[order], prepend=heights[order[0]]) >= 0.01)
    if np.median(np.bincount(places)) < 2:
        return {}
    for values, unit in zip(zip(*marks, strict=True), PHASE_KEYWORDS.values(), strict=False):
        groups = defaultdict(list)
        for index, value in enumerate(values):
            groups[value].append(index)
        apart = all(len(set(places[group])) == len(group) for group in groups.values())
        if None not in groups and apart and 2 * max(map(len, groups.values())) > places.max() + 1:
            return {f"{value:.10g}{unit}": groups[value] for value in sorted(groups)}
    return {}


def is_phase(name: str, wanted: object) -> bool:
    """Whether ``wanted``, such as 50, "50.0" or "50 %", means the phase ``name``."""
    try:
        return float(name.rstrip("%")) == float(str(wanted).replace(",", ".").rstrip("% "))
    except ValueError:
        return False


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Slice:
    """One image's place. ``steps`` holds the LPS step in mm to the next column, and that to the next row.

    Attributes:
        frame: the UID of its frame of reference, or blank.
        frame_number: its place in a multi-frame file, from 1.
        number: its instance number, if it is a file of its own.
        marks: its value for each of ``PHASE_KEYWORDS``.
    """

    path: Path
    uid: str
    sop_class: str
    frame: str
    size: tuple[int, int]
    position: np.ndarray
    steps: np.ndarray
    frame_number: int | None = None
    number: int | None = None
    marks: tuple[float | None, ...] = ()

    @classmethod
    def from_header(cls, path: Path, header: Dataset) -> "Slice":
        directions = numbers(header.ImageOrientationPatient, 6).reshape(2, 3)
        spacing = numbers(header.PixelSpacing, 2)[::-1]
        if spacing.min() <= 0 or np.abs(directions @ directions.T - np.eye(2)).max() > 0.01:
            raise damaged(path)
        number = header.get_item("InstanceNumber")  # as it is stored, since a sloppy one does no harm
        digits = number.value.strip() if number is not None and isinstance(number.value, bytes) else b""
        return cls(
            path=path,
            uid=own_uid(header, "SOPInstanceUID"),
            sop_class=own_uid(header, "SOPClassUID"),
            frame=text(header, "FrameOfReferenceUID"),
            size=(int(header.Columns), int(header.Rows)),
            position=numbers(header.ImagePositionPatient, 3),
            steps=directions * spacing[:, None],
            number=int(digits) if digits.isdigit() and len(digits) < 13 else None,
            marks=phase_marks(header),
        )

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.steps)
        return normal / np.linalg.norm(normal)

    def reference(self) -> Dataset:
        """The item by which another file refers to this image."""
        item = Dataset()
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = self.sop_class, self.uid
        if self.frame_number:
            item.ReferencedFrameNumber = self.frame_number
        return item


def stated_count(image: Slice) -> int:
    """How many images its header gives its series, or 0. Few scanners say."""
    keywords = ("NumberOfSeriesRelatedInstances", "ImagesInAcquisition", "NumberOfSlices")
    with suppress(VoxmixError), parsing(image.path):
        header = read_header(image.path, keywords)
        return max(int(header.get(keyword) or 0) for keyword in keywords)
    return 0


def frame_header(header: Dataset, number: int, every_tag: bool = False) -> Dataset:
    """The header of a multi-frame file as that frame would have it in a file of its own.

    Of the frame's own tags it has those of its place and phase, or ``every_tag``.
    """
    flat = Dataset()
    flat.file_meta = header.file_meta
    flat.update({element.tag: element for element in header if "FunctionalGroups" not in element.keyword})
    shared = header.get("SharedFunctionalGroupsSequence", ())
    for groups in (*shared, header.PerFrameFunctionalGroupsSequence[number - 1]):
        for group in (item.value[0] for item in groups if item.VR == "SQ" and item.value and not item.is_private):
            for keyword in list(group.keys()) if every_tag else (*_OF_A_FRAME, "SliceThickness"):
                if keyword in group:
                    flat.add(group[keyword])
    return flat


def frames_of(path: Path, header: Dataset) -> list[Slice]:
    """The frames of a multi-frame file, without those marked as localisers. Call it inside ``parsing``."""
    count = int(header.NumberOfFrames)
    if count != len(header.PerFrameFunctionalGroupsSequence):
        raise damaged(path)
    headers = ((number, frame_header(header, number)) for number in range(1, count + 1))
    return [
        replace(Slice.from_header(path, flat), frame_number=number, number=None)
        for number, flat in headers
        if "LOCALIZER" not in text(flat, "FrameType")
    ]


class PixelReader:
    """Gives an image's rescaled values as (rows, columns). It keeps the last two multi-frame files open."""

    def __init__(self) -> None:
        self._opened = functools.lru_cache(maxsize=2)(_multi_frame)

    def __call__(self, image: Slice) -> np.ndarray:
        with parsing(image.path):
            if image.frame_number is None:
                plane = _single_frame(image.path)
            else:
                dataset = self._opened(image.path)
                with decoding(dataset, image.path):
                    options = {"apply_real_world_transform": False, "apply_presentation_lut": False}
                    plane = dataset.get_frame(image.frame_number, **options).astype(np.float32)
        if not np.isfinite(plane).all():
            raise damaged(image.path)
        return plane


def _single_frame(path: Path) -> np.ndarray:
    dataset = read_whole(path)
    if "ModalityLUTSequence" in dataset:
        raise VoxmixError(f"{named(path)}: its values need a look-up table. Export it with a rescale slope.")
    slope, intercept = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
    if dataset.get("RescaleSlope") == 0 and dataset.get("Modality") == "PT":  # a slice without counts
        slope = 0.0
    (stored,) = pixels(dataset, path)
    return stored.astype(np.float32) * np.float32(slope) + np.float32(intercept)


def _multi_frame(path: Path) -> Dataset:
    import highdicom as hd  # slow to import, and most series do without it

    dataset = read_whole(path)
    check_pixels(dataset, path)
    dataset.SOPClassUID = own_uid(dataset, "SOPClassUID")
    for keyword in ("DimensionIndexSequence", "DimensionOrganizationSequence"):  # the frames' positions say it all
        dataset.pop(keyword, None)
    return hd.Image.from_dataset(dataset, copy=False)
