"""The parts of a training step: the forward pass, clipping the gradients, and the optimiser."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from monai.engines import IterationEvents, SupervisedTrainer
from monai.inferers import SimpleInferer
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from ..errors import VoxmixError, some
from ..nets.hardware import has_bfloat16, trains_in_bfloat16
from ..util import ranks

#: A weight with fewer inputs or outputs than this, such as the first convolution's, is no matrix worth the name.
_FEWEST_CHANNELS = 8
#: The root mean square of a usual AdamW update.
_SIZE = 0.2


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Each matrix with its singular values brought near 1, by five Newton-Schulz steps.

    The steps work on the small Gram matrices, all of one size together, and their product meets a matrix once. A GPU
    may multiply in TF32, whose errors would grow too large in five steps, so there the Gram matrices are made twice.
    """
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    wide = [matrix / (matrix.norm() + 1e-7) for matrix in wide]
    for size in {len(matrix) for matrix in wide}:
        places = [place for place, matrix in enumerate(wide) if len(matrix) == size]
        for steps in (5,) if wide[0].is_cpu else (2, 3):
            products = _newton_schulz(torch.stack([wide[place] @ wide[place].T for place in places]), steps)
            for place, product in zip(places, products, strict=True):
                wide[place] = product @ wide[place]
    return [new if new.shape == old.shape else new.T for old, new in zip(matrices, wide, strict=True)]


def _newton_schulz(grams: Tensor, steps: int) -> Tensor:
    """What ``steps`` of the iteration multiply the matrices with these ``grams`` by."""
    factors = torch.baddbmm(grams, grams, grams, beta=-4.775, alpha=2.0315)
    factors.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factors if steps == 1 else _newton_schulz(factors @ grams @ factors, steps - 1) @ factors


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024), at the step size of Liu et al. (arXiv:2502.16982), so that AdamW's rates carry over.

    Each weight matrix moves along its orthogonalised momentum, and so equally far in all its directions. The other
    parameters follow AdamW. It takes the arguments of AdamW or of SGD, so that it can stand in for either. torch's own
    takes neither convolutions nor the parameters that are left to AdamW, and is slow on a CPU without bfloat16.
    """

    def __init__(
        self, params: Iterable[Any], momentum: float = 0.9, nesterov: bool = True, fused: bool = False, **adamw: Any
    ) -> None:
        # Not fused, or under mixed precision it would be left to this class to skip a step that overflows.
        defaults: dict[str, Any] = {"betas": (momentum, 0.99), "eps": 1e-7, "foreach": True}
        super().__init__(params, **defaults | adamw)
        self.nesterov = nesterov
        self.orthogonalised: Callable[[Sequence[Tensor]], list[Tensor]] = orthogonalised

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        taken = []
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None and _is_matrix(weight)]
            if weights:
                self._move(weights, group)
            taken += [(weight, weight.grad) for weight in weights]
        for weight, _ in taken:
            weight.grad = None
        super().step()
        for weight, gradient in taken:
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _move(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:  # AdamW's loader wants a step
                self.state[weight].update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        beta, gradients = group["betas"][0], [weight.grad for weight in weights]
        means = [self.state[weight]["exp_avg"] for weight in weights]
        torch._foreach_lerp_(means, gradients, 1 - beta)
        momenta = torch._foreach_lerp(gradients, means, beta) if self.nesterov else means
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        directions = self.orthogonalised([matrix.flatten(1) for matrix in momenta])
        for weight, direction in zip(weights, directions, strict=True):
            weight.add_(direction.reshape(weight.shape), alpha=-group["lr"] * _SIZE * max(direction.shape) ** 0.5)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= _FEWEST_CHANNELS


def make_optimizer(kind: str, params: Iterable[Any], muon: bool = False, **arguments: Any) -> torch.optim.Optimizer:
    """``torch.optim.<kind>`` with these arguments, or :class:`Muon` in its place."""
    if kind not in ("AdamW", "SGD"):
        raise VoxmixError(
            f"optimizer#kind is {kind!r}. Write AdamW or SGD, or give another optimiser its own _target_."
        )
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])
    return (Muon if muon else getattr(torch.optim, kind))(params, **arguments)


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
            cases = sorted({case for of_rank in ranks.gather(suspects) for names in of_rank.values() for case in names})
            raise VoxmixError(
                f"the loss or its gradient is not finite at step {engine.state.iteration}, on the cases "
                f"{some(cases, 8)}. No weights were saved from it. Look at those cases, or lower --learning_rate."
            )


class StepInferer(SimpleInferer):
    """With ``cpu_bfloat16``, a processor that has that type runs the layers in it. The weights stay in float32.

    Attributes:
        replayed: what stands in for the network while a run on a GPU replays its passes.
    """

    def __init__(self, cpu_bfloat16: bool = False) -> None:
        super().__init__()
        self.cpu_bfloat16 = cpu_bfloat16 and has_bfloat16()
        self.replayed: Callable[[Tensor], Any] | None = None
        self._safe: dict[torch.Size, bool] = {}

    def _in_bfloat16(self, inputs: Tensor, network: nn.Module) -> bool:
        if not (self.cpu_bfloat16 and inputs.is_cpu):
            return False
        if inputs.shape not in self._safe:
            self._safe[inputs.shape] = trains_in_bfloat16(network, inputs[:1])
        return self._safe[inputs.shape]

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        if self.replayed and not (args or kwargs):
            return self.replayed(inputs)
        if not self._in_bfloat16(inputs, network):
            return network(inputs, *args, **kwargs)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = network(inputs, *args, **kwargs)
        return outputs.float() if isinstance(outputs, Tensor) else [head.float() for head in outputs]
