"""Pass levels: what an organ's contour has to reach, and the file that says so."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, Strict, TypeAdapter, ValidationError

from ..dataset.organs import Organ
from ..errors import VoxmixError, some, unknown
from ..util.files import read_yaml
from ..util.names import name_key, plain
from .dvh import DELTA, DoseMeasure, dose_measure
from .table import METRICS

#: By case and organ, the measures of one set of contours. A blank is ``None`` or left out.
Measured = Mapping[tuple[str, str], Mapping[str, float | None]]

_EVERY_ORGAN = "all"
_EXAMPLE = "Write one organ a line, as in 'rectum: {dice: 0.8, hd95_mm: 5}'."
#: A volume or a count alone says nothing of how well two contours agree.
_JUDGED = {plain(key): key for key in METRICS if key not in ("reference_ml", "prediction_ml", "lesions")}
#: The form of the file: organs, each followed by measures and their levels. ``_Pairs`` gives a mapping as a tuple.
_Entries = Annotated[tuple[tuple[Any, Any], ...], Strict(), Field(min_length=1)]
_FILE: TypeAdapter[Any] = TypeAdapter(Annotated[tuple[tuple[str, _Entries], ...], Strict(), Field(min_length=1)])
_FRACTION: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, le=1)])
_AMOUNT: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, allow_inf_nan=False)])


@dataclass(frozen=True)
class Level:
    """A limit for the measure in the column ``key``: its least value if ``at_least``, or else its greatest size."""

    key: str
    limit: float
    at_least: bool
    text: str

    def is_met(self, value: float) -> bool:
        rounding = 1e-6 * self.limit  # headers hold float32, so one slice of "3 mm" can be a hair more than 3
        return value >= self.limit - rounding if self.at_least else abs(value) <= self.limit + rounding


#: Levels on shared slices say nothing of the other slices, so this one comes with them.
_MOST_OF_IT = Level("covered_share", 0.5, True, "Covers at least half of the reference")


@dataclass(frozen=True)
class Check:
    """One contour against one level. ``passed`` is ``None`` where there is no value to judge, as without a dose."""

    set: str
    case: str
    organ: str
    level: Level
    value: float | None
    passed: bool | None


def check_levels(name: str, measured: Measured, levels: Mapping[str, Sequence[Level]]) -> list[Check]:
    """Judge the set ``name`` by each organ's ``levels``. A missed or false-positive organ fails them all.

    A contour with no measure at all has no reference, and is not judged.
    """
    checks = []
    for (case, organ), values in measured.items():
        drawn, predicted = values.get("reference_ml"), values.get("prediction_ml")
        if drawn and predicted is not None:
            values = {**values, _MOST_OF_IT.key: (values["dice"] or 0) * (drawn + predicted) / 2 / drawn}
        for level in levels.get(organ, ()):
            value = values.get(level.key)
            passed = None if value is None else level.is_met(value)
            checks.append(Check(name, case, organ, level, value, False if 0 in (drawn, predicted) else passed))
    return checks


def contour_results(checks: Sequence[Check]) -> dict[tuple[str, str, str], bool | None]:
    """By set, case and organ: ``False`` if a level is failed, ``True`` if all are met, and otherwise ``None``."""
    outcomes: dict[tuple[str, str, str], set[bool | None]] = {}
    for check in checks:
        outcomes.setdefault((check.set, check.case, check.organ), set()).add(check.passed)
    return {key: False if False in passed else None if None in passed else True for key, passed in outcomes.items()}


class _Pairs(yaml.BaseLoader):
    """Gives a mapping as a tuple of pairs, so that a key which is there twice is not lost."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return tuple(self.construct_pairs(node, deep))


@dataclass(frozen=True)
class PassLevels:
    """A file's levels by organ, as it names them, and the dose measures that those need.

    A level that is ``None`` waives the one that all organs have.
    """

    path: Path
    by_name: dict[str, dict[str, Level | None]]
    dose_measures: list[DoseMeasure]

    @classmethod
    def read(cls, path: Path) -> "PassLevels":
        content = read_yaml(path, _Pairs)
        try:
            organs = _FILE.validate_python(content)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            if not place:
                raise VoxmixError(f"{path}: holds no pass levels. {_EXAMPLE}") from None
            organ, _ = content[place[0]]
            raise VoxmixError(f"{path}: '{organ}' is not followed by measures and their levels. {_EXAMPLE}") from None
        levels = cls(path, {}, [])
        for organ, pairs in organs:
            if name_key(organ) in map(name_key, levels.by_name):
                raise VoxmixError(f"{path}: '{organ}' is given twice. Keep one.")
            levels.by_name[organ] = {}
            for name, text in pairs:
                try:
                    levels._add(organ, str(name), str(text))
                except VoxmixError as error:
                    raise VoxmixError(f"{path}, {organ}: {error}") from None
        return levels

    def for_organs(self, organs: Collection[str]) -> tuple[dict[str, list[Level]], list[str]]:
        """Each organ's levels, its own replacing those under ``all``; and a warning on organs without any.

        Raises:
            VoxmixError: if the file names an organ that is not among these.
        """
        for name in self.by_name:
            if not (plain(name) == _EVERY_ORGAN or any(Organ(0, organ).matches(name) for organ in organs)):
                raise VoxmixError(f"{self.path}: {unknown('organ', name, organs)}")
        by_organ, notes = {}, []
        for organ in organs:
            common = [name for name in self.by_name if plain(name) == _EVERY_ORGAN]
            names = [*common, *filter(Organ(0, organ).matches, self.by_name)]
            levels = {key: level for name in names for key, level in self.by_name[name].items()}
            by_organ[organ] = list(filter(None, levels.values()))
            if any(level.key.startswith("shared_") for level in by_organ[organ]):
                by_organ[organ].append(_MOST_OF_IT)
        if lacking := [organ for organ, levels in by_organ.items() if not levels]:
            notes.append(f"There are no pass levels for {some(lacking)}.")
        return by_organ, notes

    def _add(self, organ: str, name: str, text: str) -> None:
        """Read the level ``text`` of the measure ``name``."""
        if key := _JUDGED.get(plain(name)):
            metric = METRICS[key]
            title, unit, at_least, signed = metric.title, metric.unit, metric.kind == "overlap", "error" in key
        elif plain(name).startswith(plain(DELTA)):
            dose = dose_measure(name.strip()[len(plain(DELTA)) :].lstrip("_- "))
            self.dose_measures.append(dose)
            key, title, unit, at_least, signed = DELTA + dose.key, f"Δ{dose.name}", dose.unit, False, True
        elif not text and name.strip().isdigit():
            raise VoxmixError(f"a number is cut in two by the comma before '{name}'. Use a decimal point.")
        else:
            try:
                meant = DELTA + dose_measure(name).key
            except VoxmixError:
                raise unknown("measure", name, _JUDGED.values()) from None
            raise VoxmixError(f"a level is for the difference from the reference's {name}. Write it as {meant}.")
        if key in self.by_name[organ]:
            raise VoxmixError(f"{key} is given twice. Keep one.")
        if plain(text) in ("none", "null"):
            self.by_name[organ][key] = None
            return
        number = text.strip().casefold().removesuffix(unit.casefold()).removeprefix("±" * signed)
        try:
            limit = (_FRACTION if at_least else _AMOUNT).validate_python(float(number))
        except ValueError:
            wanted = "from 0 to 1, such as 0.8" if at_least else f"of {f'0 {unit}'.strip()} or more, such as 2.5"
            raise VoxmixError(f"the level of {name} is '{text}'. Give a number {wanted}.") from None
        relation = "≥ " if at_least else "within ±" if signed else "≤ "
        self.by_name[organ][key] = Level(key, limit, at_least, f"{title} {relation}{limit:g} {unit}".strip())
