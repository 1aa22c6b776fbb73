"""Scoring whole scans inside MONAI's evaluator."""

from collections.abc import Mapping, Sequence
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric
from monai.transforms import Transform

from .. import ranks
from ..data.cases import parse_not_contoured
from ..data.plan import Plan
from ..data.volume import Volume
from ..metrics.case import OrganScore, score_case
from ..metrics.regions import score_regions
from ..metrics.summary import mean_dice
from .preprocess import as_volume


class ScoreCased(Transform):
    """Add the ``scores`` of the mask ``pred`` against ``label``, in mm on the scan's own grid.

    A plan with regions is scored by those.
    """

    def __init__(self, plan: Plan, tolerance_mm: float = 2.0) -> None:
        self.labels, self.regions, self.tolerance_mm = plan.labels, plan.regions, tolerance_mm

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        pred, label = (Volume(one.array[0], one.affine) for one in map(as_volume, (data["pred"], data["label"])))
        undrawn = parse_not_contoured(data.get("columns", {}).get("not_contoured", ""), self.labels, data["case"])
        options: dict[str, Any] = {"tolerance_mm": self.tolerance_mm, "not_contoured": undrawn}
        if self.regions:
            scores = score_regions(data["case"], pred, label, self.regions, **options)
        else:
            scores = score_case(data["case"], pred, label, self.labels, **options)
        return {**data, "scores": scores}


class MeanCaseDice(Metric):
    """The mean over organs of the mean Dice over cases. Afterwards ``scores`` has every row, from all ranks."""

    scores: list[OrganScore]

    def reset(self) -> None:
        self.scores = []

    def iteration_completed(self, engine: Engine) -> None:
        self.update(engine.state.output)  # Ignite's own would refuse the empty list of a scan that was left out

    def update(self, output: Sequence[Mapping[str, Any]]) -> None:
        self.scores += [score for item in output for score in item["scores"]]

    def compute(self) -> float:
        rows = [score for own in ranks.gather(self.scores) for score in own]
        self.scores = sorted(rows, key=lambda score: (score.case, score.label))
        return mean_dice(self.scores)
