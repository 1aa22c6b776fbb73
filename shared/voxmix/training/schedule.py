"""How far a run has come, in steps or in time, and the learning rate that follows from it."""

import inspect
import math
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import ParamScheduler
from monai.engines import SupervisedTrainer
from monai.handlers import LrScheduleHandler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import VoxmixError
from ..util import ranks


def handlers_of(engine: Engine, kind: Any) -> list[Any]:
    """The engine's handlers that are instances of ``kind``, whether they were attached whole or by a method."""
    functions = (inspect.unwrap(entry[0]) for entries in engine._event_handlers.values() for entry in entries)
    owners = (getattr(function, "__self__", function) for function in functions)
    return list({id(owner): owner for owner in owners if isinstance(owner, kind)}.values())


def attached(engine: Engine, name: str) -> Any:
    """One of our handlers. Each leaves itself on the engine's state, where the others find it.

    They cannot be ids of their own, because MONAI's checks want each entry of ``train#handlers`` to be a component.
    """
    if not hasattr(engine.state, name):
        raise VoxmixError(
            f"train#handlers lacks voxmix.parts.{name.capitalize()}, or has it too late. "
            "Keep the list as it is and add yours with '+train#handlers'."
        )
    return getattr(engine.state, name)


_COMMANDS = ("monai.bundle.__main__", "voxmix.__main__")


class Budget:
    """The time that a whole command may take. Without ``max_minutes`` it never runs out.

    Attributes:
        spent_before: seconds that earlier, interrupted attempts at this run have used.
    """

    _first = True

    def __init__(self, max_minutes: float | None = None) -> None:
        self.seconds = math.inf if max_minutes is None else 60 * max_minutes
        self.spent_before = 0.0
        self._start = time.monotonic()
        main = sys.modules["__main__"]
        if Budget._first and (getattr(main.__spec__, "name", None) in _COMMANDS or sys.argv[0].endswith("voxmix")):
            # Importing torch and MONAI came before any of our code, and kept one core busy throughout.
            self._start -= min(time.thread_time(), 30)
        Budget._first = False  # a later one is a fold's, which has its time to itself

    def spent(self) -> float:
        return self.spent_before + time.monotonic() - self._start

    def left(self) -> float:
        return self.seconds - self.spent()

    def check_preparation(self) -> None:
        """Stop if this attempt has too little time left to train in."""
        if self.left() + self.spent_before < 0.1 * self.seconds:
            raise VoxmixError(
                f"--max_minutes {self.seconds / 60:g} ran out while the data were being prepared. "
                "What is done is kept: run the command again, or allow more time."
            )


class Schedule:
    """Sets the learning rate before each step, and ends training when the steps or the time are used up.

    The rate is ``base × (1 − progress) ** power``, or half a ``cosine``, with a linear warm-up over the first
    ``warmup`` of the run. Each step also reseeds torch from its number, so a resumed run draws what an undisturbed
    one would. Where a stock scheduler or another handler sets the rate, this leaves it alone.

    Attributes:
        progress: the share of the run that is done, the same on all ranks.
        engines: those on which a stock scheduler may be: the trainer, and the evaluator once it is added.
        reserve: from the seconds that a step takes, those to leave for what follows training.
    """

    def __init__(
        self,
        budget: Budget,
        max_steps: int | None = None,
        power: float = 0.9,
        warmup: float = 0.0,
        per_epoch: bool = False,
        seed: int = 0,
        cosine: bool = False,
    ) -> None:
        self.budget, self.max_steps, self.seed = budget, max_steps, seed
        self.power, self.warmup, self.per_epoch, self.cosine = power, warmup, per_epoch, cosine
        self.progress, self.steps_left = 0.0, math.inf
        self.reserve: Callable[[float], float] = lambda step_seconds: 0.0
        self._by_time, self._handed_over = 0.0, False
        self._rates: list[float] = []

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.state.schedule, self.engines = self, [engine]
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_STARTED, self._before_step)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    @property
    def stock(self) -> list[Any]:
        """MONAI's and Ignite's schedulers on the engines."""
        return [
            handler for engine in self.engines for handler in handlers_of(engine, LrScheduleHandler | ParamScheduler)
        ]

    @property
    def sets_rate(self) -> bool:
        return not (self._handed_over or self.stock)

    def state_dict(self) -> dict[str, Any]:
        ours = {"progress": self.progress, "by_time": self._by_time, "spent": self.budget.spent()}
        stock = [_plain(getattr(handler, "lr_scheduler", handler).state_dict()) for handler in self.stock]
        return ours | {"handed_over": self._handed_over, "stock": stock}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress, self._by_time, self.budget.spent_before = state["progress"], state["by_time"], state["spent"]
        self._handed_over = state.get("handed_over", False)
        for handler, saved in zip(self.stock, state.get("stock", ()), strict=False):
            getattr(handler, "lr_scheduler", handler).load_state_dict(saved)

    def _catch_up(self, engine: SupervisedTrainer) -> None:
        """A checkpoint may have been written just before a stock scheduler's turn."""
        for handler in handlers_of(engine, LrScheduleHandler):
            due = engine.state.iteration // (engine.state.epoch_length if handler.epoch_level else 1)
            if not isinstance(handler.lr_scheduler, ReduceLROnPlateau) and handler.lr_scheduler.last_epoch < due:
                with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped in this process
                    handler(engine)

    def total_steps(self, engine: SupervisedTrainer) -> float:
        return min(self.max_steps or math.inf, engine.state.max_epochs * engine.state.epoch_length)

    def _start(self, engine: SupervisedTrainer) -> None:
        self._first_step, self._started = engine.state.iteration, time.monotonic()
        self._last, self._rates = self._started, []
        self._handed_over |= bool(self.stock)
        if self._first_step:
            self._catch_up(engine)

    def _before_step(self, engine: SupervisedTrainer) -> None:
        done, total = engine.state.iteration - 1, self.total_steps(engine)
        torch.manual_seed(hash((self.seed, done, ranks.rank())) % 2**63)
        groups = engine.optimizer.param_groups
        self._handed_over |= bool(self._rates) and self._rates != [group["lr"] for group in groups]
        if self._handed_over:
            return
        decayed = max((done - done % engine.state.epoch_length if self.per_epoch else done) / total, self._by_time)
        factor = (1 + math.cos(math.pi * min(decayed, 1))) / 2 if self.cosine else max(1 - decayed, 0) ** self.power
        if self.warmup:
            factor *= min(1.0, max((done + 1) / total, self._by_time, self.warmup / 100) / self.warmup)
        for group in groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        self._rates = [group["lr"] for group in groups]

    def _after_step(self, engine: SupervisedTrainer) -> None:
        now, steps_left = time.monotonic(), math.inf
        if math.isfinite(self.budget.seconds):
            step_seconds = (now - self._started) / (engine.state.iteration - self._first_step)
            left = self.budget.left() - self.reserve(step_seconds) - step_seconds
            by_time = 1.0 if left <= 0 else 1 - (1 - self._by_time) * left / (left + now - self._last)
            self._by_time, lacking = ranks.largest(by_time, -left / step_seconds)
            steps_left = -lacking
        self._last, self.steps_left = now, steps_left
        self.progress = max(engine.state.iteration / self.total_steps(engine), self._by_time)
        if self.progress >= 1 and engine.state.iteration < engine.state.max_epochs * engine.state.epoch_length:
            engine.terminate()


def _plain(state: Any) -> Any:
    """A scheduler's state without the functions in it. A checkpoint holds none, and the config builds them anew."""
    if isinstance(state, Counter):
        return state
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items() if not callable(value)}
    return list(map(_plain, state)) if isinstance(state, list) else state
