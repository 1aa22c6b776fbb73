"""Clipping gradients, and stopping before a non-finite one reaches the weights."""

from monai.engines import IterationEvents, SupervisedTrainer
from torch.nn.utils import clip_grad_norm_

from .. import ranks
from ..errors import VoxmixError, some


class ClipGradients:
    """Clip the gradients' global L2 norm, and stop the run if it or the loss is not finite.

    Under mixed precision the scaler skips such a step. There the run stops at ``patience`` overflowing gradients in a
    row, or at the third non-finite loss in a thousand steps.
    """

    def __init__(self, max_norm: float, patience: int = 25) -> None:
        self.max_norm, self.patience = max_norm, patience
        self._bad_losses: dict[int, list[str]] = {}
        self._bad_norms: dict[int, list[str]] = {}

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self)

    def __call__(self, engine: SupervisedTrainer) -> None:
        step_in_epoch = (engine.state.iteration - 1) % engine.state.epoch_length + 1
        if step_in_epoch % engine.accumulation_steps and step_in_epoch != engine.state.epoch_length:
            return
        if engine.scaler is not None:
            engine.scaler.unscale_(engine.optimizer)
        norm = clip_grad_norm_(engine.network.parameters(), self.max_norm)
        bad_loss, bad_norm = ranks.largest(not engine.state.output["loss"].isfinite(), not norm.isfinite())
        step, amp = engine.state.iteration, engine.scaler is not None
        batch = {step: engine.state.batch["case"]}
        self._bad_norms = self._bad_norms | batch if bad_norm else {}
        if bad_loss:
            self._bad_losses = {old: cases for old, cases in self._bad_losses.items() if old > step - 1000} | batch
        if len(self._bad_losses) >= (3 if amp else 1) or len(self._bad_norms) >= (self.patience if amp else 1):
            suspects = self._bad_losses if bad_loss else self._bad_norms
            cases = sorted({case for own in ranks.gather(suspects) for names in own.values() for case in names})
            raise VoxmixError(
                f"the loss or its gradient is not finite at step {engine.state.iteration}, on the cases "
                f"{some(cases, 8)}. No weights were saved from it. Look at those cases, or lower --learning_rate."
            )
