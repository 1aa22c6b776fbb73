"""What a run shows and records as it goes: a progress bar, TensorBoard scalars and one entry an epoch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ignite.engine import Events
from monai.engines import SupervisedTrainer

from .. import ranks
from ..console import progress
from .attached import attached
from .events import EventFile
from .monitor import PatchMonitor
from .schedule import Schedule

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
        latest = next((f", {title} {one[key]:.3f}" for one in self.entries[::-1] if key in one), "")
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
