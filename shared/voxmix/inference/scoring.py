"""Scoring whole scans inside MONAI's evaluator."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric
from monai.handlers import IgniteMetricHandler
from monai.transforms import Transform

from ..dataset.cases import parse_not_contoured
from ..image.volume import Volume
from ..metrics.case import score_case, score_regions, without_ignored
from ..metrics.table import OrganScore, mean_dice
from ..review.calibration import Sample, samples_of
from ..transforms.plan import Plan
from ..util import ranks
from .preprocess import as_volume


class ScoreCased(Transform):
    """Add the ``scores`` of the mask ``pred`` against ``label``, in mm on the scan's own grid.

    A plan with regions is scored by those. Voxels with the item's ``ignore_label`` are left out. The item also
    gets the ``samples`` that confidence is calibrated on.
    """

    def __init__(self, plan: Plan, tolerance_mm: float = 2.0) -> None:
        self.labels, self.regions, self.tolerance_mm = plan.labels, plan.regions, tolerance_mm

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        pred, label = (Volume(one.array[0], one.affine) for one in map(as_volume, (data["pred"], data["label"])))
        whole, (pred, label) = pred, without_ignored(pred, label, data.get("ignore_label"))
        undrawn = parse_not_contoured(data.get("columns", {}).get("not_contoured", ""), self.labels, data["case"])
        options: dict[str, Any] = {"tolerance_mm": self.tolerance_mm, "not_contoured": undrawn}
        if self.regions:
            scores = score_regions(data["case"], pred, label, self.regions, **options)
        else:
            scores = score_case(data["case"], pred, label, self.labels, **options)
        data = {**data, "scores": scores}
        return data | {"samples": samples_of(whole, data)}


class MeanCaseDice(Metric):
    """The mean over organs of the mean Dice over cases. Afterwards ``scores`` and ``samples`` are all ranks'."""

    scores: list[OrganScore]
    samples: list[Sample]

    def reset(self) -> None:
        self.scores, self.samples = [], []

    def iteration_completed(self, engine: Engine) -> None:
        self.update(engine.state.output)  # Ignite's own would refuse the empty list of a scan that was left out

    def update(self, output: Sequence[Mapping[str, Any]]) -> None:
        self.scores += [score for item in output for score in item.get("scores", ())]
        self.samples += [sample for item in output for sample in item.get("samples", ())]

    def compute(self) -> float:
        rows = [score for of_rank in ranks.gather(self.scores) for score in of_rank]
        self.scores = sorted(rows, key=lambda score: score.case)
        self.samples = sorted(sample for of_rank in ranks.gather(self.samples) for sample in of_rank)
        return mean_dice(self.scores)


def for_scans(metric: Metric) -> Metric:
    return _OnClasses(metric) if isinstance(metric, IgniteMetricHandler) else metric


class _OnClasses(Metric):
    """One of MONAI's metrics, given ``pred`` and ``label`` as it expects them: one channel a class."""

    def __init__(self, metric: IgniteMetricHandler) -> None:
        self.metric = metric
        super().__init__()

    def attach(self, engine: Engine, name: str) -> None:
        super().attach(engine, name)
        self.metric._engine, self.metric._name = engine, name  # where it leaves each case's value

    def reset(self) -> None:
        self.metric.reset()
        self._scans = 0

    def iteration_completed(self, engine: Engine) -> None:
        self.update(engine.state.output)

    def update(self, output: Sequence[Mapping[str, Any]]) -> None:
        for item in output:
            values = torch.tensor([0, *item["plan"].label_values]).view(-1, 1, 1, 1)
            maps = {key: item[key].as_subclass(torch.Tensor) for key in ("pred", "label")}
            ignored = maps["label"].long() == item["ignore_label"] if item.get("ignore_label") else None
            maps = {key: (one.long() == values).float() if len(one) == 1 else one for key, one in maps.items()}
            maps = {key: one if ignored is None else one * ~ignored for key, one in maps.items()}
            batch = [{**item, **maps}]
            chosen = self.metric._output_transform(batch)
            self.metric.update(([maps["pred"]], [maps["label"]]) if chosen is batch else chosen)
            self._scans += 1

    def compute(self) -> Any:
        return self.metric.compute() if sum(ranks.gather(self._scans)) else math.nan
