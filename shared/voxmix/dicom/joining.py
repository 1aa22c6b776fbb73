"""Several series of one patient as the channels of one case. They must share a frame of reference."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..dataset.channels import Channel
from ..errors import VoxmixError, some
from ..image.grids import AIR_HU, interpolated_on
from ..image.volume import Volume
from .export import SeriesFilter
from .reading import is_uid, parsing, read_header, text
from .series import Series


@dataclass(frozen=True)
class Joined:
    """The series of one case, a channel each. ``base`` gives the case its grid and its name, and gets its contours.

    Attributes:
        fault: why the case's series could not be found, if they could not.
    """

    base: Series
    channels: tuple[Series, ...]
    fault: str = ""

    @classmethod
    def single(cls, series: Series, fault: str = "") -> "Joined":
        return cls(series, (series,), fault)

    def check(self) -> None:
        if self.fault:
            raise VoxmixError(self.fault)
        for series in self.channels:
            series.check()

    @property
    def files(self) -> list[Path]:
        self.check()
        return list(dict.fromkeys(image.path for series in self.channels for image in series.slices))

    def read(self, suv: Sequence[bool]) -> list[Volume]:
        """Each channel on the grid of ``base``, with its notes. ``suv`` says for each whether PET is converted."""
        self.check()
        volumes = []
        for series, convert in zip(self.channels, suv, strict=True):
            volume = series.read(suv=convert)
            volume = replace(volume, notes=[*series.notes, *volume.notes])
            if series is not self.base:
                name = _title(series)
                volume = replace(volume, notes=[f"{name}: {note}" for note in volume.notes])
                volume = interpolated_on(volume, self.base.grid, name, AIR_HU if series.modality == "CT" else 0)
            volumes.append(volume)
        return volumes


class Joiner:
    """Finds each channel's series.

    Args:
        channels: as ``read_channels`` gives them. ``grid`` is the place of the one whose grid the cases take.
        contoured: the series that have contours, which go before others that fit as well.
    """

    def __init__(
        self, series: Iterable[Series], channels: Sequence[str], grid: int = 0, contoured: Collection[Series] = ()
    ) -> None:
        self.channels, self.grid, self.contoured = list(map(Channel.from_text, channels)), grid, contoured
        self._by_patient = defaultdict(list)
        for scan in series:
            self._by_patient[scan.patient].append(scan)
        self._fits, self._tags = functools.cache(_fits), functools.cache(_tags)

    def every_case(self) -> list[Joined]:
        """A case for each series of the grid's channel. A patient without one gets a case that says so."""
        cases: list[Joined] = []
        for scans in self._by_patient.values():
            fitting = [[scan for scan in scans if self._fits(scan, channel)] for channel in self.channels]
            starts = fitting[self.grid] or next(filter(None, fitting), scans)[:1]
            cases += map(self.around, starts)
        return list({case.base: case for case in cases}.values())

    def is_wanted(self, series: Series) -> bool:
        """Whether it fits some channel."""
        return any(self._fits(series, channel) for channel in self.channels)

    def around(self, start: Series) -> Joined:
        """The case in the frame of reference of ``start``, which need not be one of its channels."""
        scans = self._by_patient[start.patient]
        fitting = [[scan for scan in scans if self._fits(scan, channel)] for channel in self.channels]
        near = [[scan for scan in options if _in_one_frame(scan, start)] for options in fitting]
        # A study that has a series of the same kind as this one is another examination, whatever its frame's UID.
        alike = {self._tags(scan)[0] for options in near if start in options for scan in options}
        others = alike - {self._tags(start)[0]}
        near = [[scan for scan in options if self._tags(scan)[0] not in others] for options in near]
        chosen: dict[int, Series] = {}
        # The narrowest pattern chooses first, so that *t1* leaves the series of *t1*ce* alone.
        for index in sorted(range(len(near)), key=lambda index: len(near[index])):
            options = self._likeliest([scan for scan in near[index] if scan not in chosen.values()], start)
            if len(options) != 1:
                elsewhere = [scan for scan in fitting[index] if not _in_one_frame(scan, start)]
                return Joined.single(start, _why_not(self.channels, index, start, options, elsewhere))
            chosen[index] = options[0]
        return Joined(chosen[self.grid], tuple(chosen[index] for index in sorted(chosen)))

    def _likeliest(self, options: list[Series], start: Series) -> list[Series]:
        """Of several, those of the same study; then those with attenuation correction, ``start``, or with contours."""
        preferences = (
            lambda scan: self._tags(scan)[0] == self._tags(start)[0],
            lambda scan: "ATTN" in self._tags(scan)[1],
            lambda scan: scan is start,
            lambda scan: scan in self.contoured,
        )
        for prefers in preferences:
            if len(options) > 1:
                options = list(filter(prefers, options)) or options
        return options


def _fits(series: Series, channel: Channel) -> bool:
    return not SeriesFilter([channel.modality], channel.patterns).objection(series)


def _tags(series: Series) -> tuple[str, str]:
    """Its study's UID, and the corrections of a PET."""
    for image in series.images[:1]:
        with suppress(VoxmixError), parsing(image.path):  # reading the series reports it
            header = read_header(image.path, ["StudyInstanceUID", "CorrectedImage"])
            return text(header, "StudyInstanceUID"), text(header, "CorrectedImage")
    return "", ""


def _frame(series: Series) -> str:
    """Its frame of reference, or blank if an anonymiser has emptied that or left a filler."""
    frame = series.images[0].frame if series.images else ""
    return frame if is_uid(frame) else ""


def _in_one_frame(series: Series, other: Series) -> bool:
    return series is other or _frame(series) == _frame(other) != ""


def _title(series: Series) -> str:
    return f"the {series.modality} series {series.case}"


def _why_not(
    channels: Sequence[Channel], index: int, start: Series, options: Sequence[Series], elsewhere: Sequence[Series]
) -> str:
    channel = channels[index]
    if options:
        example = ",".join(f"{other.name}=*pattern*" if other is channel else str(other) for other in channels)
        return (
            f"{len(options)} series fit the channel {channel}: {some(scan.case for scan in options)}. "
            f"Choose by description, as in --channels '{example}', or remove the others."
        )
    if not elsewhere:
        return (
            f"its patient has no {channel.modality} series for the channel {channel}. "
            "Export that series too, or correct --channels."
        )
    if broken := next((scan for scan in (start, *elsewhere) if scan.faults), None):
        return broken.faults[0]
    is_unknown = not all(map(_frame, (start, *elsewhere)))
    cause = "have no frame of reference UID that joins them" if is_unknown else "lie in different frames of reference"
    return (
        f"{_title(start)} and {some(map(_title, elsewhere))} {cause}, and voxmix does not register. "
        f"Export the {channel.name} in the same frame."
    )
