"""Clipping gradients, and stopping before a non-finite one reaches the weights."""

from monai.engines import IterationEvents, SupervisedTrainer
from torch.nn.utils import clip_grad_norm_

from .. import ranks
from ..errors import VoxmixError, some


class ClipGradients:
    """Clip the gradients' global L2 norm, and stop the run if it or the loss is not finite.

    Under mixed precision the scaler skips a step that overflowed, so only ``patience`` of them in a row stop the run.
    """

    def __init__(self, max_norm: float, patience: int = 25) -> None:
        self.max_norm, self.patience = max_norm, patience
        self._suspects: list[list[str]] = []

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self)

    def __call__(self, engine: SupervisedTrainer) -> None:
        step_in_epoch = (engine.state.iteration - 1) % engine.state.epoch_length + 1
        if step_in_epoch % engine.accumulation_steps and step_in_epoch != engine.state.epoch_length:
            return
        if engine.scaler is not None:
            engine.scaler.unscale_(engine.optimizer)
        norm = clip_grad_norm_(engine.network.parameters(), self.max_norm, foreach=True)
        (failed,) = ranks.largest(not (norm + engine.state.output["loss"].detach()).isfinite().all())
        self._suspects = [*self._suspects, engine.state.batch["case"]] if failed else []
        if len(self._suspects) >= (1 if engine.scaler is None else self.patience):
            cases = sorted({case for own in ranks.gather(self._suspects) for batch in own for case in batch})
            raise VoxmixError(
                f"the loss or its gradient is not finite at step {engine.state.iteration}, on the cases "
                f"{some(cases, 8)}. No weights were saved from it. Look at those cases, or lower --learning_rate."
            )
