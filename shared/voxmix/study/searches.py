"""What a study chooses on patients who are set aside from training: the length of its runs, and each arm's rate."""

import itertools
from collections.abc import Mapping

from .analysis.outcome import RateTrial
from .analysis.results import LEARNT_DICE
from .task import Task

#: The share of a scale's patients on which the lengths and the rates are scored.
SET_ASIDE = 0.2
#: An arm, a scale and a fold.
Place = tuple[str, str, str]


class RateSearch:
    """Every place tries the same rates, for the study's own length of training."""

    def __init__(self) -> None:
        self.tasks: dict[Place, dict[float, Task]] = {}

    def add(self, place: Place, rate: float, task: Task) -> None:
        self.tasks.setdefault(place, {})[rate] = task

    def chosen(self) -> dict[Place, float]:
        """The best rate wherever all have been tried. A run that failed, as one at too high a rate may, has lost."""
        found = {}
        for place, tasks in self.tasks.items():
            scores = {rate: dice for rate, task in tasks.items() if (dice := task.dice) is not None}
            if scores and all(task.done or task.error for task in tasks.values()):
                found[place] = max(scores, key=scores.__getitem__)
        return found

    def trials(self) -> list[RateTrial]:
        best = self.chosen()
        return [
            RateTrial(
                arm=arm,
                scale=scale,
                fold=fold,
                rate=rate,
                dice=task.dice,
                chosen=best.get((arm, scale, fold)) == rate,
                error=task.error,
            )
            for (arm, scale, fold), tasks in self.tasks.items()
            for rate, task in tasks.items()
        ]


class Pilot:
    """One arm's ``tasks`` by their steps, each twice as long as the one before. They run only as far as is needed."""

    def __init__(self, tasks: Mapping[int, Task], least_gain: float) -> None:
        self.tasks, self.least_gain = tasks, least_gain

    def due(self) -> list[int]:
        """The lengths up to the first doubling that has gained too little, or whose gain is not known yet."""
        for short, long in itertools.pairwise(self.tasks):
            if self._is_enough(short, long) is not False:
                return [steps for steps in self.tasks if steps <= long]
        return list(self.tasks)

    def chosen(self) -> int | None:
        """The length beyond which doubling gains too little, or else the longest. ``None`` while runs are missing."""
        short, long = self.due()[-2:]
        return {None: None, True: short, False: long}[self._is_enough(short, long)]

    def scores(self) -> dict[int, float]:
        return {steps: dice for steps in self.due() if (dice := self.tasks[steps].dice) is not None}

    def _is_enough(self, short: int, long: int) -> bool | None:
        before, after = self.tasks[short].dice, self.tasks[long].dice
        if before is None or after is None:
            return None
        return before >= LEARNT_DICE and after - before < self.least_gain
