"""Pass levels: what an organ's contour has to reach, and the files that give those, margins and dose goals."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import Field, TypeAdapter

from ..dataset.organs import Organ
from ..errors import VoxmixError, blaming, some, unknown
from ..util.files import read_yaml
from ..util.names import name_key, plain
from ..util.standard_names import may_be_target
from .dvh import DELTA, DoseMeasure, dose_measure
from .table import METRICS

#: By case and organ, the measures of one set of contours. A blank is ``None`` or left out.
Measured = Mapping[tuple[str, str], Mapping[str, float | None]]

_EVERY_ORGAN = "all"
PASS_LEVELS, MARGINS, GOALS = "pass levels", "margins", "dose goals"
_EXAMPLES = {
    PASS_LEVELS: "rectum: {dice: 0.8, hd95_mm: 5}",
    MARGINS: "all: {dice: 0.02, hd95_mm: 1}",
    GOALS: "SpinalCord: {dmax_gy: 45}",
}
#: A volume or a count alone says nothing of how well two contours agree.
_JUDGED = {plain(key): key for key in METRICS if key not in ("reference_ml", "prediction_ml", "lesions")}
_EITHER_WAY = "could be a lower or an upper limit. Write 'at least' or 'at most' before the number."
_FRACTION: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, le=1)])
_AMOUNT: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, allow_inf_nan=False)])


@dataclass(frozen=True)
class Level:
    """A limit for the measure in the column ``key``: its least value if ``at_least``, or else its greatest size.

    A goal ``is_bare`` if the user has not said which of the two it is.
    """

    key: str
    limit: float
    at_least: bool
    text: str
    is_bare: bool = False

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


@dataclass(frozen=True)
class PassLevels:
    """A file's levels by organ, as it names them, and the dose measures that those need.

    Margins and dose goals have the same form; ``kind`` says which these are. A level that is ``None`` waives the one
    that all organs have.
    """

    path: Path
    kind: str
    by_name: dict[str, dict[str, Level | None]]
    dose_measures: list[DoseMeasure]

    @classmethod
    def read(cls, path: Path, kind: str = PASS_LEVELS) -> "PassLevels":
        content, levels = read_yaml(path, yaml.BaseLoader), cls(path, kind, {}, [])
        example = f"Write one organ a line, as in '{_EXAMPLES[kind]}'."
        if not (content and isinstance(content, dict)):
            raise VoxmixError(f"{path}: holds no {kind}. {example}")
        for organ, entries in content.items():
            if not (entries and isinstance(entries, dict)):
                raise VoxmixError(f"{path}: '{organ}' is not followed by measures and their levels. {example}")
            if name_key(organ) in map(name_key, levels.by_name):
                raise VoxmixError(f"{path}: '{organ}' is given twice. Keep one.")
            levels.by_name[organ] = {}
            for name, text in entries.items():
                with blaming(f"{path}, {organ}"):
                    levels._add(organ, name, str(text))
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
            for level in (level for level in by_organ[organ] if level.is_bare and may_be_target(organ)):
                raise VoxmixError(f"{self.path}: for {organ}, {level.key} {_EITHER_WAY}")
            if self.kind == PASS_LEVELS and any(level.key.startswith("shared_") for level in by_organ[organ]):
                by_organ[organ].append(_MOST_OF_IT)
        if lacking := [organ for organ, levels in by_organ.items() if not levels]:
            notes.append(f"There are no {self.kind} for {some(lacking)}.")
        return by_organ, notes

    def _add(self, organ: str, name: str, text: str) -> None:
        """Read the level ``text`` of the measure ``name``."""
        if not text and name.strip().isdigit():
            raise VoxmixError(f"a number is cut in two by the comma before '{name}'. Use a decimal point.")
        key, title, unit = self._measure(name)
        if key in self.by_name[organ]:
            raise VoxmixError(f"{key} is given twice. Keep one.")
        if plain(text) in ("none", "null"):
            self.by_name[organ][key] = None
            return
        is_share, signed = key in METRICS and METRICS[key].kind == "overlap", "error" in key or key.startswith(DELTA)
        number = text.strip().casefold().removesuffix(unit.casefold()).removeprefix("±" * signed)
        at_least, unsigned = _direction(organ, key, number) if self.kind == GOALS else (is_share, number)
        is_bare = self.kind == GOALS and unsigned == number
        try:
            limit = (_FRACTION if is_share else _AMOUNT).validate_python(float(unsigned))
        except ValueError:
            wanted = "from 0 to 1, such as 0.8" if is_share else f"of {f'0 {unit}'.strip()} or more, such as 2.5"
            raise VoxmixError(f"the level of {name} is '{text}'. Give a number {wanted}.") from None
        if self.kind == MARGINS and is_share and limit >= 0.5:
            raise VoxmixError(f"the margin of {name} is {text}. Give the loss that you would accept, such as 0.02.")
        relation = "≥ " if at_least else "within ±" if signed else "≤ "
        self.by_name[organ][key] = Level(key, limit, at_least, f"{title} {relation}{limit:g} {unit}".strip(), is_bare)

    def _measure(self, name: str) -> tuple[str, str, str]:
        """Its column, title and unit."""
        if self.kind == GOALS:
            self.dose_measures.append(dose := dose_measure(name))
            return dose.key, dose.name, dose.unit
        if key := _JUDGED.get(plain(name)):
            return key, METRICS[key].title, METRICS[key].unit
        if plain(name).startswith(plain(DELTA)):
            self.dose_measures.append(dose := dose_measure(name.strip()[len(plain(DELTA)) :].lstrip("_- ")))
            return DELTA + dose.key, f"Δ{dose.name}", dose.unit
        try:
            meant = DELTA + dose_measure(name).key
        except VoxmixError:
            raise unknown("measure", name, _JUDGED.values()) from None
        raise VoxmixError(
            f"this file limits the difference from the reference's {name}. Write it as {meant}, or use --dose_goals."
        )


def _direction(organ: str, key: str, text: str) -> tuple[bool, str]:
    """Whether a goal is a lower limit, and its number. A bare one is an upper limit, unless it may be for coverage."""
    if signed := re.fullmatch(r"(?:(at least|≥|>=?)|at most|≤|<=?)(.*)", text):
        return bool(signed[1]), signed[2]
    if may_be_target(organ) or re.fullmatch(r"d(min|[6-9]\d(\.\d+)?|100)_gy", key):
        raise VoxmixError(f"{key} {_EITHER_WAY}")
    return False, text
