"""What a run shows and records as it goes: a progress bar, held-out patches' scores, TensorBoard and MLflow."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer
from monai.handlers import MLFlowHandler
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn

from ..nets.outputs import finest
from ..transforms.patches import PatchDataset, PatchLoader
from ..util import ranks
from ..util.console import progress
from .losses import Target, annotated, for_any_batch, region_target, split_target
from .schedule import Schedule, attached, handlers_of


class EventFile:
    """A new event file. TensorBoard hides whatever earlier files hold from ``first_step`` on, as a crash leaves.

    ``SummaryWriter`` writes from a thread, where a full disk ends in a traceback that no caller can catch, and it puts
    the machine's name in the file's.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"events.out.tfevents.{time.time_ns()}.voxmix"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def _write(self, **fields: object) -> None:
        with self.path.open("ab") as stream:
            RecordWriter(stream).write(Event(wall_time=time.time(), **fields).SerializeToString())


class PatchMonitor:
    """The loss and the organs' mean Dice on the same ``batches`` of unaugmented patches every time."""

    def __init__(
        self,
        network: nn.Module,
        dataset: PatchDataset,
        loss: Callable[[Tensor, Target], Tensor],
        batches: int,
    ) -> None:
        self.network, self.dataset, self.loss = network, dataset, for_any_batch(loss)
        self.regions = dataset.cache.plan.region_classes
        self.batches = batches if len(dataset) else 0

    @torch.no_grad()
    def __call__(self, engine: SupervisedTrainer) -> dict[str, float]:
        if not self.batches:
            return {}
        self.network.eval()
        losses, counts = [], []
        for _, batch in zip(range(self.batches), PatchLoader(self.dataset), strict=False):
            image, target = engine.prepare_batch(batch, engine.state.device)
            with torch.autocast("cuda", enabled=engine.amp, **engine.amp_kwargs):
                outputs = self.network(image)
                losses.append(self.loss(outputs, target))
            predicted, truth, contoured = self._masks(finest(outputs), target)
            if (known := annotated(target)) is not None:
                predicted = predicted & known
            counts.append(
                (torch.stack([2 * (predicted & truth).sum(2), predicted.sum(2) + truth.sum(2)]) * contoured).sum(1)
            )
        overlap, size = ranks.total(torch.stack(counts).sum(0))
        loss = ranks.total(torch.stack(losses).mean()) / ranks.count()
        return {"val_loss": loss.item(), "val_dice": (overlap / size).nanmean().nan_to_num().item()}

    def _masks(self, logits: Tensor, target: Target) -> tuple[Tensor, Tensor, Tensor]:
        """Each organ's or region's predicted and true mask, flattened, and whether it was contoured."""
        if self.regions:
            truth, contoured = region_target(target, self.regions)
            return logits.flatten(2) > 0, truth.flatten(2), contoured
        label, contoured = split_target(target, logits)
        organs = torch.arange(1, logits.shape[1], device=label.device)[:, None]
        return logits.max(1, keepdim=True).indices.flatten(2) == organs, label.flatten(2) == organs, contoured[:, 1:]


_BAR = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed} gone, {remaining} left{postfix}"


class History:
    """After each epoch and after the last step, records the mean training loss and what ``monitor`` measures.

    A loss with ``parts`` has their means recorded too. ``shown`` is the entry that the bar shows, and its name there.

    Attributes:
        entries: ``step``, ``loss``, ``learning_rate`` and, with held-out cases, ``val_loss`` and ``val_dice``.
        listeners: called on the first rank after each new entry.
    """

    def __init__(
        self, monitor: PatchMonitor, log_dir: str | Path, shown: Sequence[str] = ("val_dice", "held-out Dice")
    ) -> None:
        self.monitor, self.log_dir, self.shown = monitor, log_dir, shown
        self.entries: list[dict[str, float]] = []
        self.listeners: list[Callable[[], None]] = []
        self._losses: list[float] = []
        self._parts: dict[str, float] = {}
        self._events: EventFile | None = None
        self._bar: Any = None

    def attach(self, engine: SupervisedTrainer) -> None:
        self.schedule: Schedule = attached(engine, "schedule")
        engine.state.history = self
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        engine.add_event_handler(Events.COMPLETED, self.close)

    def state_dict(self) -> dict[str, Any]:
        return {"entries": self.entries, "losses": self._losses, "parts": self._parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.entries, self._losses = state["entries"], state["losses"]
        self._parts = state.get("parts", {})

    def add(self, name: str, value: float) -> None:
        """Add a measurement to the latest entry."""
        self.entries[-1][name] = value
        if self._events is not None:
            self._events.add(int(self.entries[-1]["step"]), {name: value})

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _after_step(self, engine: SupervisedTrainer) -> None:
        step, done = engine.state.iteration, min(self.schedule.progress, 1.0)
        self._losses.append(engine.state.output["loss"].item())
        loss = sum(self._losses) / len(self._losses)
        for name, part in getattr(engine.loss_function, "parts", {}).items():
            self._parts[name] = self._parts.get(name, 0.0) + float(part)
        epoch_over = step % engine.state.epoch_length == 0
        if epoch_over or done == 1:
            entry = {"step": step, "loss": loss, "learning_rate": engine.optimizer.param_groups[0]["lr"]}
            entry |= {name: total / len(self._losses) for name, total in self._parts.items()}
            if epoch_over and self.schedule.steps_left > self.monitor.batches / 2:
                entry |= self.monitor(engine)
            self._losses, self._parts = [], {}
            self._record(entry)

        if self._bar is None:
            self._bar = progress(None, "training", total=1.0, initial=done, bar_format=_BAR, smoothing=0, miniters=0)
        key, title = self.shown
        latest = next((f", {title} {entry[key]:.3f}" for entry in self.entries[::-1] if key in entry), "")
        self._bar.set_postfix_str(f"step {step}, loss {loss:.3f}{latest}", refresh=False)
        self._bar.update(done - self._bar.n)

    def _record(self, entry: dict[str, float]) -> None:
        self.entries.append(entry)
        if ranks.rank() > 0:
            return
        step = int(entry["step"])
        self._events = self._events or EventFile(Path(self.log_dir), step)
        self._events.add(step, {name: value for name, value in entry.items() if name != "step"})
        for listener in self.listeners:
            listener()


@contextmanager
def tracked(trainer: Engine, others: Sequence[Engine], history: History, settings: Mapping[str, Any]) -> Iterator[None]:
    """Keep one MLflow run open for the block, and so for the validation that follows the last step."""
    if not (on_trainer := handlers_of(trainer, MLFlowHandler)):
        yield
        return
    first, rest = on_trainer[0], [handler for engine in others for handler in handlers_of(engine, MLFlowHandler)]
    # Without a name of its own, a handler joins any run of the experiment that has not finished.
    name = first.run_name or f"{settings['variant']}-{uuid.uuid4().hex[:8]}"
    for handler in (first, *rest):
        handler.run_name, handler.default_tracking_params = name, []
    for handler in rest:
        handler.global_epoch_transform = lambda _: trainer.state.iteration
    first.experiment_param = {**settings, **(first.experiment_param or {})}
    given = first.output_transform  # MONAI's default takes the output for a list of samples
    first.output_transform = lambda output: loss[0] if isinstance(loss := given(output), tuple) else loss
    if trainer.has_event_handler(first.close, Events.COMPLETED):
        trainer.remove_event_handler(first.close, Events.COMPLETED)

    def log_epoch() -> None:
        entry = dict(history.entries[-1])
        first._log_metrics(entry, int(entry.pop("step")))

    history.listeners.append(log_epoch)
    try:
        yield
    except BaseException:
        first.run_finish_status = "FAILED"
        raise
    finally:
        first.close()
