"""Saving a run by the clock and on a signal to stop, taking it up again, and saying why a machine failed it."""

import errno
import math
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointLoader
from torch import nn

from ..errors import Stopped, VoxmixError, out_of_memory
from ..transforms.patches import PatchLoader
from ..util import ranks
from ..util.weights import load_tensors, save_tensors
from .history import History
from .schedule import Schedule, attached, handlers_of

CHECKPOINT_FORMAT = 2
LAST, BEST = "last.pt", "best.pt"
#: Slurm's warning of the time limit, as submitit asks for it. Windows has no such signal.
_TIME_LIMIT = getattr(signal, "SIGUSR2", None)


def read_checkpoint(path: Path) -> dict[str, Any]:
    state = load_tensors(path, "Restore it from a backup, or pass --overwrite True to start again.")
    if state.get("format") not in range(1, CHECKPOINT_FORMAT + 1):
        raise VoxmixError(
            f"{path}: has the format {state.get('format')}, not 1 to {CHECKPOINT_FORMAT}. Upgrade voxmix."
        )
    return state


class Checkpoint:
    """Keeps ``last.pt``, all that a run needs to go on, and ``best.pt``, the weights with the best held-out Dice.

    It acts only inside :meth:`active`, so a program that drives the trainer itself gets no files from it.
    ``best`` may name another entry of the history than the Dice, and ``lowest`` says that less of it is better.

    Attributes:
        hurry: called on a signal, to cut short whatever stands between now and the end of the next step.
        parts: whatever else has a state to save, by name.
    """

    def __init__(
        self, network: nn.Module, folder: str | Path, minutes: float, best: str = "val_dice", lowest: bool = False
    ) -> None:
        self.network, self.folder, self.seconds = network, Path(folder), 60 * minutes
        self.best, self._sign = best, -1 if lowest else 1
        self._identity: Mapping[str, Any] | None = None
        self._scaler_state: dict[str, Any] | None = None
        self.hurry: Callable[[], None] = lambda: None
        self.parts: dict[str, Any] = {}
        self._best, self.signalled = -math.inf, 0

    def attach(self, engine: SupervisedTrainer) -> None:
        self.schedule: Schedule = attached(engine, "schedule")
        self.history: History = attached(engine, "history")
        self._engine, engine.state.checkpoint = engine, self
        engine.data_loader = PatchLoader.around(engine.data_loader)  # so that it can start at any step
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.save_if_due)

    def restore(self, state: Mapping[str, Any]) -> None:
        engine = self._engine
        self.network.load_state_dict(state["network"])
        if handlers_of(engine, CheckpointLoader):  # it is about to load the weights that the run began with
            engine.add_event_handler(Events.STARTED, lambda: self.network.load_state_dict(state["network"]))
        engine.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state["schedule"])
        self.history.load_state_dict(state["history"])
        self._scaler_state = state["scaler"]
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        engine.state.iteration, engine.state.epoch = state["step"], state["step"] // engine.state.epoch_length
        if ranks.rank() == 0 and (self.folder / BEST).is_file():
            self._best = read_checkpoint(self.folder / BEST)["score"]

    @contextmanager
    def active(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Save while the block runs. ``identity`` is stored along, to tell later whether it is the same run.

        An earlier handler of the time limit's signal, such as the one that queues the job again, runs after saving.
        """
        self._identity = identity
        listening = threading.current_thread() is threading.main_thread()
        signals = filter(None, (signal.SIGTERM, signal.SIGINT, _TIME_LIMIT)) if listening else ()
        previous = {number: signal.signal(number, self._on_signal) for number in signals}
        try:
            yield
        finally:
            self._identity = None
            for number, handler in previous.items():
                signal.signal(number, handler)
            if self.signalled == _TIME_LIMIT and callable(previous[_TIME_LIMIT]):
                signal.raise_signal(self.signalled)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signalled = number
        self.hurry()

    def _start(self, engine: SupervisedTrainer) -> None:
        self._saved_at = time.monotonic()
        if engine.scaler is not None and self._scaler_state:  # MONAI makes a new scaler for every run
            engine.scaler.load_state_dict(self._scaler_state)

    def save_if_due(self, engine: SupervisedTrainer) -> None:
        """After a signal, this also stops the run."""
        if self._identity is None:
            return
        step = engine.state.iteration
        (signalled,) = ranks.largest(self.signalled)
        if ranks.rank() == 0:
            entry = self.history.entries[-1] if self.history.entries else {}
            if entry.get("step") == step and self._sign * entry.get(self.best, math.nan) > self._best:
                self._best = self._sign * entry[self.best]
                self._save(BEST, score=self._best)
            if signalled or self.schedule.progress >= 1 or time.monotonic() - self._saved_at >= self.seconds:
                self._save(
                    LAST,
                    identity=self._identity,
                    optimizer=engine.optimizer.state_dict(),
                    scaler=engine.scaler and engine.scaler.state_dict(),
                    schedule=self.schedule.state_dict(),
                    history=self.history.state_dict(),
                    **{name: part.state_dict() for name, part in self.parts.items()},
                )
                self._saved_at = time.monotonic()
        if signalled:
            ranks.gather(None)  # no rank leaves before the first has saved
            name = signal.Signals(int(signalled)).name
            raise Stopped(f"stopped by {name} and saved at step {step}. Run the same command to go on.")

    def _save(self, name: str, **content: Any) -> None:
        weights, step = self.network.state_dict(), self._engine.state.iteration
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise VoxmixError(
                f"the weights are not finite after step {step}, and were not saved. Lower --learning_rate."
            )
        save_tensors(self.folder / name, {"format": CHECKPOINT_FORMAT, "step": step, "network": weights, **content})


@contextmanager
def _late_signal() -> Iterator[None]:
    """A dying worker breaks its connection first. Torch raises the error that names the cause once it has gone."""
    try:
        yield
    except (EOFError, ConnectionError):
        time.sleep(2)
        raise


@contextmanager
def plain_failures(out: Path) -> Iterator[None]:
    """Say in one line that the disk is full, the memory is full or a loader worker has died."""
    again = "The last checkpoint is intact, and the same command goes on from it."
    try:
        with _late_signal():
            yield
    except torch.OutOfMemoryError as error:
        raise VoxmixError("the GPU ran out of memory. Lower --batch_size or --patch_size.") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise VoxmixError(f"{out}: the disk is full. Free some space. {again}") from error
    except (RuntimeError, MemoryError) as error:
        if out_of_memory(error):
            raise VoxmixError(
                "a training step does not fit in the memory. Lower --batch_size or --patch_size."
            ) from error
        if not re.search(r"^DataLoader worker|in DataLoader worker.*(shared memory|No space)", str(error), re.DOTALL):
            raise
        cause = "a loader worker died, most often for lack of memory or shared memory. Lower --num_workers."
        raise VoxmixError(f"{cause} {again}") from error
