"""MONAI's evaluator over whole scans, one at a time, where a bad scan does not stop the others."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.engines import IterationEvents, SupervisedEvaluator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..dataset.cases import item_images, item_name
from ..errors import VoxmixError, root_cause, user_error
from ..review.agreement import agreed_in
from ..util import ranks
from ..util.console import progress, say
from ..util.weights import load_weights
from .focus import aim
from .postprocess import SaveImageAsMaskd, sparing
from .saving import OneBehind, one_ahead
from .scoring import MeanCaseDice, for_scans
from .search import located_by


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
    """Takes a :class:`ScanLoader` and otherwise the arguments of ``SupervisedEvaluator``.

    A scan that fails is reported at once, and :meth:`run` raises after the others are done.

    Attributes:
        deadline: the ``time.monotonic()`` after which the remaining scans are left out.
        case_scores: every case's scores, whichever metrics are given. It stays empty if no transform scores the cases.
        when_done: called with each failed case's message, once the last mask is written and before any error is raised.
    """

    def __init__(self, val_data_loader: ScanLoader, description: str = "predicting", **arguments: Any) -> None:
        if isinstance(val_data_loader, DataLoader):
            say("note: whole scans differ in size, so their DataLoader's batches and workers are not used.")
            val_data_loader = ScanLoader(val_data_loader.dataset)
        self._metrics: dict[str, Any] = {}
        for kind in ("key_val_metric", "additional_metrics"):
            if arguments.get(kind):
                arguments[kind] = {name: for_scans(metric) for name, metric in arguments[kind].items()}
                self._metrics |= arguments[kind]
        self._postprocessing = arguments.get("postprocessing")
        super().__init__(val_data_loader=val_data_loader, prepare_batch=self._prepare, decollate=False, **arguments)
        ours = [metric for metric in self._metrics.values() if isinstance(metric, MeanCaseDice)]
        self.case_scores = ours[0] if ours else MeanCaseDice()
        if self._metrics and not ours:
            self.case_scores.attach(self, "mean_case_dice")
        self.description, self.deadline = description, math.inf
        self.when_done: Callable[[dict[str, str]], None] = lambda failures: None
        self.add_event_handler(IterationEvents.FORWARD_COMPLETED, _unbatch)
        last = getattr(arguments.get("postprocessing"), "transforms", [None])[-1:]
        # A user's later transform or handler may want the file at once.
        unwatched = all(isinstance(handler, CheckpointLoader) for handler in arguments.get("val_handlers") or ())
        self._savers = [one for one in last if unwatched and isinstance(one, SaveImageAsMaskd)]

    def run(self, global_epoch: int = 1) -> None:
        self._failures: list[tuple[str, str]] = []
        self.state.epoch_length = len(self.data_loader)
        if not self.state.epoch_length:
            return
        self._bar = progress(None, self.description, total=self.state.epoch_length, unit="scan")
        with self._bar, self.network.register_forward_pre_hook(self._check_time), self._writing_behind():
            super().run(global_epoch)
        self.when_done(dict(failures := [one for own in ranks.gather(self._failures) for one in own]))
        if failures:
            total = len(self.data_loader.dataset)
            raise VoxmixError(
                f"{len(failures)} of {total} scans failed; the rest are done. The first: {failures[0][1]}"
            )

    @property
    def transforms(self) -> Sequence[Any]:
        """The steps of the postprocessing."""
        return getattr(self._postprocessing, "transforms", ())

    @property
    def other_metrics(self) -> dict[str, float]:
        """The latest value of each metric that is one number, and not ours."""
        found = {
            name: self.state.metrics.get(name) for name, one in self._metrics.items() if one is not self.case_scores
        }
        return {name: value for name, value in found.items() if isinstance(value, float) and math.isfinite(value)}

    def rehearse(self) -> None:
        """Take the first scan through the inferer, the transforms and the metrics, but past no handler."""
        if len(self.data_loader.dataset):
            item, outputs = self.data_loader.dataset[0], {}

            def once(windows: Tensor) -> Tensor:  # the first windows stand in for the others
                if windows.shape not in outputs:
                    outputs[windows.shape] = self.network(windows)
                return outputs[windows.shape]

            with self.mode(self.network), torch.autocast("cuda", enabled=self.amp, **self.amp_kwargs):
                image, _, _, options = self._prepare([item], self.state.device)
                item = {**item, "pred": self.inferer(image, once, **options)[0]}
            self.state.output = [self._postprocessing(item) if self._postprocessing else item]
            for metric in self._metrics.values():
                metric.reset()
                metric.iteration_completed(self)
                metric.reset()

    def _prepare(
        self, batch: Sequence[Mapping[str, Any]], device: torch.device, non_blocking: bool = False
    ) -> tuple[Tensor, None, tuple[()], dict[str, bool]]:
        """The image, no target, and the inferer's further arguments."""
        image = batch[0]["image"].as_subclass(Tensor)[None].to(device, non_blocking=non_blocking)
        aim(self.inferer, batch[0])
        return image, None, (), sparing(self.inferer, self._postprocessing, batch[0])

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
        if time.monotonic() > self.deadline:
            raise _OutOfTime

    def _iteration(self, engine: SupervisedEvaluator, batchdata: Batch) -> list[dict[str, Any]]:
        try:
            if isinstance(batchdata, VoxmixError):
                raise batchdata
            return super()._iteration(engine, batchdata) if batchdata else []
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


def _unbatch(engine: SupervisedEvaluator) -> None:
    for_metrics = {key: engine.state.batch[0].get(key) for key in ("label", "plan", "ignore_label")}
    found = located_by(engine.inferer) | agreed_in(engine.inferer)
    engine.state.output = [{"pred": engine.state.output["pred"][0], **for_metrics, **found}]


def _case_of(item: Mapping[str, Any]) -> str:
    """An item of a user's own data list may be too faulty to have a name."""
    with suppress(VoxmixError, KeyError, TypeError):
        return str(item.get("case") or item_name(item))
    return "a scan"


def _as_user_error(error: BaseException, item: Mapping[str, Any]) -> VoxmixError:
    """What is wrong with the scan ``item``. Any other error is a fault of ours, and goes on up."""
    if found := user_error(error):
        return found
    cause = root_cause(error)
    if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(cause):
        name = (item.get("paths") or item_images(item))[0]
        return VoxmixError(f"{name}: too large for the memory. Crop it, or use a machine with more.")
    raise error
