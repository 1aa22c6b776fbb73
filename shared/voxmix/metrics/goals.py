"""Dose goals, and where a set of contours gives another answer to one than the reference does."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from .dvh import REFERENCE, OrganDose
from .pass_levels import Level

#: By whether the reference meets a goal, and whether the contour does.
OUTCOMES = {(True, True): "met", (False, False): "violated", (False, True): "hidden", (True, False): "false alarm"}
NOT_JUDGED = "not judged"


@dataclass(frozen=True)
class GoalCheck:
    """A goal's measure in one case's organ, as the ``reference`` has it and as the set has it."""

    set: str
    case: str
    organ: str
    goal: Level
    reference: float | None
    value: float | None

    @property
    def outcome(self) -> str:
        """``hidden`` is a violation in the reference that the contour does not show."""
        if self.reference is None or self.value is None:
            return NOT_JUDGED
        return OUTCOMES[self.goal.is_met(self.reference), self.goal.is_met(self.value)]

    @property
    def is_changed(self) -> bool:
        return self.outcome in ("hidden", "false alarm")


def check_goals(
    doses: Sequence[OrganDose], sets: Collection[str], goals: Mapping[str, Sequence[Level]]
) -> list[GoalCheck]:
    """Each goal of each organ that a reference has in a case with a dose, for each set."""
    values = {(row.set, row.case, row.organ): row.values for row in doses}
    return [
        GoalCheck(name, case, organ, goal, drawn[goal.key], values.get((name, case, organ), {}).get(goal.key))
        for name in sets
        for (role, case, organ), drawn in values.items()
        if role == REFERENCE
        for goal in goals.get(organ, ())
    ]
