"""The factors that turn a PET series' rescaled values into body-weight SUV.

The rules are those of Vácha et al. (oncoray/suv_computation, 2026), which draw on QIBA and on DICOM PS3.3.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from pydicom import Dataset

from ..errors import VoxmixError
from .files import named
from .images import Slice, frame_header
from .reading import parsing, read_header, text

_PHILIPS_SUV, _PHILIPS_ACTIVITY, _GE_SCAN_START = 0x70531000, 0x70531009, 0x0009100D
_DAY = 86_400
#: A scan lies at most this many half-lives after the injection. A dynamic one may begin some seconds before it.
_MOST_HALF_LIVES, _HEAD_START = 10, 600
#: No series is acquired for longer than this.
_LONGEST = 4 * 3600
_DATE = re.compile(r"(\d{4})[.-]?(\d\d)[.-]?(\d\d)")
_TIME = re.compile(r"([01]\d|2[0-3])(?::?([0-5]\d)(?::?([0-6]\d(?:\.\d*)?))?)?")
_OFFSET = re.compile(r"([+-])(\d\d)(\d\d)$")


@dataclass(frozen=True)
class _Moment:
    """Seconds from the midnight that begins ``day``, which is unknown where a file gives a time alone."""

    seconds: float
    day: date | None

    def plus(self, seconds: float) -> "_Moment":
        return replace(self, seconds=self.seconds + seconds)

    def since(self, other: "_Moment", at_least: float = -_DAY / 2) -> float:
        """The seconds from ``other`` to this. Without both days, the shortest such span that is ``at_least``."""
        if self.day and other.day:
            return (self.day - other.day).days * _DAY + self.seconds - other.seconds
        return (self.seconds - other.seconds - at_least) % _DAY + at_least


def suv_factors(slices: Sequence[Slice]) -> tuple[list[float], list[str]]:
    """Each slice's factor, and warnings.

    Raises:
        VoxmixError: with the tag that is missing or unusable.
    """
    stored, headers = functools.lru_cache(maxsize=1)(read_header), []
    for image in slices:
        with parsing(image.path):
            header, number = stored(image.path), image.frame_number
            headers.append(_Pet(image.path, frame_header(header, number, every_tag=True) if number else header))
    is_derived = any(pet.series_time_is_late for pet in headers)
    factors = []
    for pet in headers:
        with parsing(pet.path):
            factors.append(pet.factor(is_derived))
    return factors, list(dict.fromkeys(note for pet in headers for note in pet.notes))


class _Pet:
    """One slice's header. Masses are in kg, heights in cm and times in seconds."""

    def __init__(self, path: Path, header: Dataset) -> None:
        self.path, self.header = path, header
        self.tracer = (header.get("RadiopharmaceuticalInformationSequence") or [Dataset()])[0]
        self.series_time = self._moment(header, "Series")
        self.acquired = self._moment(header, "Acquisition")
        if self.acquired and not self.acquired.day and self.series_time and self.series_time.day:
            self.acquired = _read_moment(_value(header, "StudyDate"), _value(header, "AcquisitionTime"))
        self.notes: list[str] = []

    @property
    def series_time_is_late(self) -> bool:
        """Post-processing gives a series the time at which it was made. One time may be rounded to a second."""
        return bool(self.series_time and self.acquired and not -_LONGEST < self.series_time.since(self.acquired) < 1)

    def factor(self, is_derived: bool) -> float:
        """``is_derived`` tells that the series' time is later than the acquisition of some slice."""
        units = self._choice("Units", "BQML", "GML", "CM2ML", "CNTS")
        if not (_value(self.header, "RescaleSlope") or "NumberOfFrames" in self.header):
            raise self._refusal("it has no RescaleSlope")
        if units == "GML":
            return 1.0 if text(self.header, "SUVType").upper() in ("", "BW") else self._weight / self._normalising_mass
        if units == "CM2ML":
            surface_cm2 = 1e4 * 0.007184 * self._height**0.725 * self._weight**0.425
            return 1000 * self._weight / surface_cm2
        to_bq_ml = 1.0
        if units == "CNTS":
            if to_suv := _positive(_value(self.header, _PHILIPS_SUV)):
                return to_suv
            if not (to_bq_ml := _positive(_value(self.header, _PHILIPS_ACTIVITY))):
                raise self._refusal("it is in counts, and has neither of Philips' factors (7053,1000) and (7053,1009)")
        return to_bq_ml * 1000 * self._weight / self._decayed_dose(is_derived)

    @property
    def _weight(self) -> float:
        weight = self._number(self.header, "PatientWeight")
        return weight / 1000 if weight > 1000 else weight  # given in grams

    @property
    def _height(self) -> float:
        size = self._number(self.header, "PatientSize")
        return size if size > 3 else 100 * size  # DICOM asks for metres, and some sites enter centimetres

    @property
    def _normalising_mass(self) -> float:
        """The lean or ideal body mass that the file's own SUV is based on."""
        kind = self._choice("SUVType", "LBM", "LBMJAMES128", "LBMJANMA", "IBW")
        weight, height = self._weight, self._height
        squared, bmi = (weight / height) ** 2, weight / (height / 100) ** 2
        male, female = {
            "LBM": (1.10 * weight - 120 * squared, 1.07 * weight - 148 * squared),
            "LBMJAMES128": (1.10 * weight - 128 * squared, 1.07 * weight - 148 * squared),
            "LBMJANMA": (9270 * weight / (6680 + 216 * bmi), 9270 * weight / (8780 + 244 * bmi)),
            "IBW": (48.0 + 1.06 * (height - 152), 45.5 + 0.91 * (height - 152)),
        }[kind]
        mass = {"M": male, "F": female, "O": (male + female) / 2}[self._choice("PatientSex", "M", "F", "O")]
        if mass <= 0:
            raise self._refusal(f"its PatientWeight and PatientSize give no {kind} mass above zero")
        return mass

    def _decayed_dose(self, is_derived: bool) -> float:
        """The injected Bq, decayed to the time that the slice stands for."""
        dose = self._number(self.tracer, "RadionuclideTotalDose")
        dose *= 1e6 if dose < 1e5 else 1  # given in MBq
        correction = self._choice("DecayCorrection", "ADMIN", "START", "NONE")
        if correction == "ADMIN":
            return dose
        moment = self._scan_start(is_derived) if correction == "START" else self._mean_moment()
        return dose * 0.5 ** (self._since_injection(moment) / self._half_life)

    @property
    def _half_life(self) -> float:
        return self._number(self.tracer, "RadionuclideHalfLife")

    def _scan_start(self, is_derived: bool) -> _Moment:
        if of_ge := self._date_time(_value(self.header, _GE_SCAN_START)):
            return of_ge
        if self.series_time and not is_derived:
            return self.series_time
        mean, reference_ms = self._mean_moment(), _finite(_value(self.header, "FrameReferenceTime"))
        if reference_ms is None:
            raise self._refusal("its SeriesTime is not the start of the scan, and it has no FrameReferenceTime")
        return mean.plus(-reference_ms / 1000)

    def _mean_moment(self) -> _Moment:
        """When the activity had its mean over the frame."""
        if not self.acquired:
            raise self._refusal("it has no AcquisitionTime")
        rate = math.log(2) / self._half_life
        decay = rate * self._number(self.header, "ActualFrameDuration") / 1000
        return self.acquired.plus(math.log(decay / -math.expm1(-decay)) / rate)

    def _since_injection(self, moment: _Moment) -> float:
        """By the dates if they fit. Otherwise by the times of day, since anonymisers shift some dates only."""
        injected = self._moment(self.tracer, "RadiopharmaceuticalStart")
        if not injected:
            raise self._refusal("it has no RadiopharmaceuticalStartDateTime or RadiopharmaceuticalStartTime")
        clock = _read_moment("", _value(self.tracer, "RadiopharmaceuticalStartTime"))
        if clock and not injected.seconds:  # a date that was padded with zeros
            injected = replace(injected, seconds=clock.seconds)
        as_given = moment.since(injected, -_HEAD_START)
        by_clock = moment.since(replace(injected, day=None), -_HEAD_START)
        fitting = [span for span in (as_given, by_clock) if -_HEAD_START <= span <= _MOST_HALF_LIVES * self._half_life]
        if not fitting:
            raise self._refusal(
                f"its RadiopharmaceuticalStartTime is after the scan, or over {_MOST_HALF_LIVES} half-lives before it"
            )
        if not injected.seconds and fitting[0] > _LONGEST:
            raise self._refusal("its RadiopharmaceuticalStartTime is 000000, hours before the scan")
        is_dated = injected.day and moment.day
        if fitting[0] != as_given or (not is_dated and _MOST_HALF_LIVES * self._half_life > 2 * _DAY):
            self.notes.append("no date of injection fits the scan's, so SUV takes it to be under a day earlier.")
        return fitting[0]

    def _moment(self, dataset: Dataset, event: str) -> _Moment | None:
        """From the tag ``<event>DateTime``, or else from ``<event>Date`` and ``<event>Time``."""
        both, day, time = (_value(dataset, event + part) for part in ("DateTime", "Date", "Time"))
        return self._date_time(both) or _read_moment(day or both[:8], time)

    def _date_time(self, value: str) -> _Moment | None:
        """In the zone of the file's other times, if both zones are known."""
        moment = _read_moment(value[:8], _OFFSET.sub("", value)[8:])
        stated, local = _zone(value), _zone(_value(self.header, "TimezoneOffsetFromUTC"))
        return moment.plus(local - stated) if moment and stated is not None and local is not None else moment

    def _number(self, dataset: Dataset, keyword: str) -> float:
        if not (number := _positive(_value(dataset, keyword))):
            raise self._refusal(f"it has no {keyword} above zero")
        return number

    def _choice(self, keyword: str, *known: str) -> str:
        if (value := _value(self.header, keyword).upper()) not in known:
            stated = f"its {keyword} is {value[:16]}" if value else f"it has no {keyword}"
            raise self._refusal(f"{stated}, where one of {', '.join(known)} is needed")
        return value

    def _refusal(self, cause: str) -> VoxmixError:
        return VoxmixError(
            f"{named(self.path)}: cannot be converted to SUV, because {cause}. Export it with that corrected. "
            "Or take all PET as it is: import-dicom and predict have --pet_units stored."
        )


def _value(dataset: Dataset, tag: str | int) -> str:
    """A tag as it is stored. A private one may have no known type, and a sloppy number must not pass for damage."""
    try:
        element = dataset.get_item(tag)
    except ValueError:  # DICOM has no such keyword
        return ""
    value = None if element is None else element.value
    stored = value.decode("latin-1") if isinstance(value, bytes) else "" if value is None else str(value)
    return "".join(filter(str.isprintable, stored)).strip()


def _finite(value: str) -> float | None:
    try:
        number = float(value.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _positive(value: str) -> float:
    """The number, or 0 if there is none above zero."""
    return max(_finite(value) or 0.0, 0.0)


def _read_moment(day: str, time: str) -> _Moment | None:
    if not (clock := _TIME.fullmatch(time)):
        return None
    seconds = sum(float(part or 0) * unit for part, unit in zip(clock.groups(), (3600, 60, 1), strict=True))
    try:
        return _Moment(seconds, date(*map(int, parts.groups())) if (parts := _DATE.fullmatch(day)) else None)
    except ValueError:  # an anonymiser's 00000000
        return _Moment(seconds, None)


def _zone(value: str) -> int | None:
    """The offset from UTC at the end of a value, in seconds."""
    if not (offset := _OFFSET.search(value)):
        return None
    return int(f"{offset[1]}1") * (3600 * int(offset[2]) + 60 * int(offset[3]))
