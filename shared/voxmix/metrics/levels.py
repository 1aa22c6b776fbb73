"""Pass levels: what an organ's contour has to reach, and whether it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

#: By case and organ, the measures of one set of contours. A blank is ``None`` or left out.
Measured = Mapping[tuple[str, str], Mapping[str, float | None]]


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
    """Judge the set ``name`` by each organ's ``levels``. A missed or false-positive organ fails them all."""
    checks = []
    for (case, organ), values in measured.items():
        both = bool(values["reference_ml"] and values["prediction_ml"])
        for level in levels.get(organ, ()):
            value = values.get(level.key)
            passed = both and (None if value is None else level.is_met(value))
            checks.append(Check(name, case, organ, level, value, passed))
    return checks


def contour_results(checks: Sequence[Check]) -> dict[tuple[str, str, str], bool | None]:
    """By set, case and organ: ``False`` if a level is failed, ``True`` if all are met, and otherwise ``None``."""
    found: dict[tuple[str, str, str], set[bool | None]] = {}
    for check in checks:
        found.setdefault((check.set, check.case, check.organ), set()).add(check.passed)
    return {key: False if False in own else None if None in own else True for key, own in found.items()}
