"""Making the handlers of MONAI's ``--tracking mlflow`` record one whole run: its settings, loss and Dice."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine, Events
from monai.handlers import MLFlowHandler

from .attached import handlers_of
from .history import History


@contextmanager
def tracked(trainer: Engine, others: Sequence[Engine], history: History, settings: Mapping[str, Any]) -> Iterator[None]:
    """Keep one MLflow run open for the block, and so for the validation that follows the last step."""
    if not (found := handlers_of(trainer, MLFlowHandler)):
        yield
        return
    first, rest = found[0], [handler for engine in others for handler in handlers_of(engine, MLFlowHandler)]
    # Without a name of its own, a handler joins any run of the experiment that has not finished.
    name = first.run_name or f"{settings['variant']}-{uuid.uuid4().hex[:8]}"
    for handler in (first, *rest):
        handler.run_name, handler.default_tracking_params = name, []
    for handler in rest:
        handler.global_epoch_transform = lambda _: trainer.state.iteration
    first.experiment_param = {**settings, **(first.experiment_param or {})}
    given = first.output_transform  # MONAI's default takes the output for a list of samples
    first.output_transform = lambda output: one[0] if isinstance(one := given(output), tuple) else one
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
