"""The search of each arm's learning rate, on patients set aside from its training cases."""

from ..report.study.outcome import RateTrial
from .task import Task

#: The share of a scale's patients on which the rates are scored.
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
