"""MONAI's evaluator over whole scans, one at a time, and its metrics. A bad scan does not stop the others."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.data import Dataset
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.handlers import IgniteMetricHandler
from monai.transforms import Transform
from torch import nn
from torch.utils.data import DataLoader

from ..dataset.cases import item_images, item_name, parse_not_contoured
from ..dataset.description import Description
from ..errors import VoxmixError, out_of_memory, user_error
from ..image.structures import ContourSet
from ..image.volume import Volume
from ..metrics.table import OrganScore, mean_dice
from ..review.calibration import Sample, samples_of
from ..scoring.contours import Contours
from ..scoring.organs import Organs
from ..scoring.scored import CasePair
from ..transforms.plan import Plan
from ..util import ranks
from ..util.console import progress, say
from ..util.weights import load_weights
from .postprocess import SaveImageAsMaskd
from .predictor import Predictor
from .preprocess import as_volume
from .saving import OneBehind, one_ahead


class ScansFailed(VoxmixError):
    """Some scans have failed, and the rest are done. ``failures`` has each failed case's message."""

    def __init__(self, failures: Sequence[tuple[str, str]], total: int) -> None:
        super().__init__(f"{len(failures)} of {total} scans failed; the rest are done. The first: {failures[0][1]}")
        self.failures = dict(failures)


class _Unread(VoxmixError):
    """The error that reading ``item`` gave."""

    def __init__(self, error: VoxmixError, item: Mapping[str, Any]) -> None:
        super().__init__(str(error))
        self.item = item


Batch = Sequence[Mapping[str, Any]] | VoxmixError


class ScanLoader:
    """This rank's share of a data set, each item as a list of one, or as the error that reading it gave.

    The next item is read while the present one is in use.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / ranks.count())

    def __iter__(self) -> Iterator[Batch]:
        return one_ahead(self._load, range(ranks.rank(), len(self) * ranks.count(), ranks.count()))

    def _load(self, index: int) -> Batch:
        try:
            return [self.dataset[index]] if index < len(self.dataset) else []
        except Exception as error:
            return _Unread(_as_user_error(error, item := self.dataset.data[index]), item)


class _OutOfTime(Exception):
    pass


class ScanEvaluator(SupervisedEvaluator):
    """Takes the scans of a :class:`ScanLoader` through a :class:`Predictor`.

    Its handlers and metrics are those of ``SupervisedEvaluator``. A scan that fails is reported at once, and
    :meth:`run` raises :class:`ScansFailed` after the others are done.

    Attributes:
        deadline: the ``time.monotonic()`` after which the remaining scans are left out, if there is one.
        case_scores: every case's scores, whichever metrics are given. It stays empty if no transform scores the cases.
    """

    def __init__(
        self, predictor: Predictor, val_data_loader: ScanLoader, description: str = "predicting", **arguments: Any
    ) -> None:
        if isinstance(val_data_loader, DataLoader):
            say("note: whole scans differ in size, so their DataLoader's batches and workers are not used.")
            val_data_loader = ScanLoader(val_data_loader.dataset)
        self.predictor, self.description = predictor, description
        self.deadline: float | None = None
        self._metrics: dict[str, Any] = {}
        for kind in ("key_val_metric", "additional_metrics"):
            if arguments.get(kind):
                arguments[kind] = {name: for_scans(metric) for name, metric in arguments[kind].items()}
                self._metrics |= arguments[kind]
        parts = {"device": predictor.device, "network": predictor.network, "inferer": predictor.inferer}
        super().__init__(val_data_loader=val_data_loader, decollate=False, **parts, **arguments)
        ours = [metric for metric in self._metrics.values() if isinstance(metric, MeanCaseDice)]
        self.case_scores = ours[0] if ours else MeanCaseDice()
        if self._metrics and not ours:
            self.case_scores.attach(self, "mean_case_dice")
        # A user's later transform or handler may want the file at once.
        unwatched = all(isinstance(handler, CheckpointLoader) for handler in arguments.get("val_handlers") or ())
        self._savers = [step for step in predictor.steps[-1:] if unwatched and isinstance(step, SaveImageAsMaskd)]

    def run(self, global_epoch: int = 1) -> None:
        self._failures: list[tuple[str, str]] = []
        self.state.epoch_length = len(self.data_loader)
        if not self.state.epoch_length:
            return
        self._bar = progress(None, self.description, total=self.state.epoch_length, unit="scan")
        timed = nullcontext() if self.deadline is None else self.network.register_forward_pre_hook(self._check_time)
        with self._bar, timed, self._writing_behind():
            super().run(global_epoch)
        if failures := [failure for of_rank in ranks.gather(self._failures) for failure in of_rank]:
            raise ScansFailed(failures, len(self.data_loader.dataset))

    @property
    def other_metrics(self) -> dict[str, float]:
        """The latest value of each metric that is one number, and not ours."""
        names = [name for name, metric in self._metrics.items() if metric is not self.case_scores]
        values = {name: self.state.metrics.get(name) for name in names}
        return {name: value for name, value in values.items() if isinstance(value, float) and math.isfinite(value)}

    def try_metrics(self, item: Mapping[str, Any]) -> None:
        """Take a finished item through the metrics, but past no handler."""
        self.state.output = [item]
        for metric in self._metrics.values():
            metric.reset()
            metric.iteration_completed(self)
            metric.reset()

    @contextmanager
    def _writing_behind(self) -> Iterator[None]:
        writer = OneBehind(self._fail)
        for saver in self._savers:
            saver.writer = writer
        try:
            yield
        finally:
            for saver in self._savers:
                saver.writer = None
            writer.finish()

    def _fail(self, error: BaseException, item: Mapping[str, Any]) -> None:
        message = str(_as_user_error(error, item))
        self._failures.append((_case_of(item), message))
        say(f"failed: {message}")

    def _check_time(self, *_: object) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise _OutOfTime

    def _iteration(self, engine: SupervisedEvaluator, batchdata: Batch) -> list[dict[str, Any]]:
        try:
            if isinstance(batchdata, VoxmixError):
                raise batchdata
            if not batchdata:
                return []
            self.state.output = [self.predictor.infer(batchdata[0])]
            self.fire_event(IterationEvents.FORWARD_COMPLETED)
            self.state.output = [self.predictor.finish(self.state.output[0])]
            self.fire_event(IterationEvents.MODEL_COMPLETED)
            return self.state.output
        except _OutOfTime:
            self.terminate_epoch()
        except Exception as error:
            self._fail(error, getattr(batchdata, "item", {}) if isinstance(batchdata, VoxmixError) else batchdata[0])
        finally:
            self._bar.update()
        return []


class CheckpointLoader:
    """Load a state dict when the engine starts. ``MonaiAlgo`` switches this handler off, by its name."""

    def __init__(self, network: nn.Module, path: str | Path) -> None:
        self.network, self.path = network, Path(path)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, lambda: load_weights(self.network, self.path))


def _case_of(item: Mapping[str, Any]) -> str:
    """An item of a user's own data list may be too faulty to have a name."""
    with suppress(VoxmixError, KeyError, TypeError):
        return str(item.get("case") or item_name(item))
    return "a scan"


def _as_user_error(error: BaseException, item: Mapping[str, Any]) -> VoxmixError:
    """What is wrong with the scan ``item``. Any other error is a fault of ours, and goes on up."""
    if known := user_error(error):
        return known
    if out_of_memory(error):
        name = (item.get("paths") or item_images(item))[0]
        return VoxmixError(f"{name}: too large for the memory. Crop it, or use a machine with more.")
    raise error


class ScoreCased(Transform):
    """Add the ``scores`` of the mask ``pred`` against ``label``, in mm on the scan's own grid.

    A plan with regions is scored by those. Voxels with the item's ``ignore_label`` are left out. The item also
    gets the ``samples`` that confidence is calibrated on.
    """

    def __init__(self, plan: Plan, tolerance_mm: float = 2.0) -> None:
        self.described, self.tolerance_mm = Description(plan.labels, regions=plan.regions), tolerance_mm

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        pred, label = (Volume(mask.array[0], mask.affine) for mask in map(as_volume, (data["pred"], data["label"])))
        described = replace(self.described, ignore=data.get("ignore_label"))
        if data.get("named_organs"):  # they may overlap, which the label map that training uses has lost
            reference = Contours.of_mask(data["label_path"], described, data["paths"])
        else:
            reference = Contours.in_memory(ContourSet.of_label_map(label, "the label"))
        organs, cell = Organs(described), data.get("columns", {}).get("not_contoured", "")
        prediction = Contours.in_memory(ContourSet.of_label_map(pred, "the mask"))
        pair = CasePair(prediction, reference, organs, data.get("repair"))
        undrawn = organs.rows_with(parse_not_contoured(cell, described.labels, data["case"]))
        scores = pair.read().scores(data["case"], undrawn, tolerance_mm=self.tolerance_mm)
        data = {**data, "scores": scores}
        return data | {"samples": samples_of(pred, data)}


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
            maps = {key: (mask.long() == values).float() if len(mask) == 1 else mask for key, mask in maps.items()}
            maps = {key: mask if ignored is None else mask * ~ignored for key, mask in maps.items()}
            batch = [{**item, **maps}]
            chosen = self.metric._output_transform(batch)
            self.metric.update(([maps["pred"]], [maps["label"]]) if chosen is batch else chosen)
            self._scans += 1

    def compute(self) -> Any:
        return self.metric.compute() if sum(ranks.gather(self._scans)) else math.nan
