"""Scoring the held-out scans whole, within a run's time limit."""

import time
from collections.abc import Sequence

import numpy as np

from ..dataset.survey import Survey
from ..errors import VoxmixError
from ..inference.evaluator import ScanEvaluator
from ..inference.scoring import MeanCaseDice
from ..inference.windows import SlidingWindows
from ..metrics.table import OrganScore, summary_table
from ..nets.cost import count_parameters
from ..transforms.plan import Plan
from ..util.console import say
from .schedule import Budget

#: The most of a time limit that the closing validation may take.
_SHARE = 0.06
#: A forward pass as a share of a training step, and the seconds that reading and scoring a small scan add.
_FORWARD_SHARE, _SCAN_SECONDS = 0.4, 0.06


class Validation:
    """The evaluator of a training run. ``surveys`` are those of the training cases, which stand in for its scans.

    Attributes:
        failure: what went wrong with a scan. It is not raised, so that it cannot cost the user the trained weights.
    """

    def __init__(
        self, evaluator: ScanEvaluator, metric: MeanCaseDice, budget: Budget, plan: Plan, surveys: Sequence[Survey]
    ) -> None:
        self.evaluator, self.metric, self.budget = evaluator, metric, budget
        self.cases = len(evaluator.data_loader.dataset)
        self.failure: VoxmixError | None = None
        self._writing_seconds = 5 + 4e-8 * count_parameters(evaluator.network)
        size_mm = np.median([np.multiply(one.shape, one.spacing) for one in surveys], axis=0)
        shape = np.rint(plan.ordered(size_mm) / plan.spacing).astype(int)
        self._passes = 1.0  # in training patches' worth
        if isinstance(windows := evaluator.inferer, SlidingWindows):
            self._passes = (
                windows.passes(shape) * np.prod(windows.sized_for(shape).patch_size) / np.prod(plan.patch_size)
            )

    def reserve(self, patch_seconds: float, trials: int = 0) -> float:
        """Seconds to leave for validating and for writing the bundle, if training on one patch takes this long.

        ``trials`` is the number of other scans that are predicted first.
        """
        scans = len(self.evaluator.data_loader) + trials
        scoring = scans * (_SCAN_SECONDS + self._passes * _FORWARD_SHARE * patch_seconds)
        return self._writing_seconds + min(scoring, _SHARE * self.budget.seconds)

    def keep_to_budget(self) -> None:
        self.evaluator.deadline = time.monotonic() + self.budget.left() - self._writing_seconds

    def cut_short(self) -> None:
        self.evaluator.deadline = 0

    def run(self) -> list[OrganScore]:
        self.keep_to_budget()
        self.metric.reset()
        try:
            self.evaluator.run()
        except VoxmixError as error:
            self.failure = error
        scores = self.metric.scores
        if (done := len({score.case for score in scores})) < self.cases and not self.failure:
            say(f"Time allowed validating {done} of {self.cases} held-out cases; 'voxmix evaluate' scores them all.")
        if scores:
            say(summary_table(scores))
        return scores
