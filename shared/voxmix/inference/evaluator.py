"""MONAI's evaluator over whole scans, one at a time, where a bad scan does not stop the others."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.engines import IterationEvents, SupervisedEvaluator
from torch import nn
from torch.utils.data import DataLoader

from ..dataset.cases import item_images, item_name
from ..errors import VoxmixError, out_of_memory, user_error
from ..util import ranks
from ..util.console import progress, say
from ..util.weights import load_weights
from .postprocess import SaveImageAsMaskd
from .predictor import Predictor
from .saving import OneBehind, one_ahead
from .scoring import MeanCaseDice, for_scans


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
