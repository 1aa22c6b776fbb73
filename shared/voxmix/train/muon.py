"""Muon (Jordan et al., 2024), at the step size of Liu et al. (arXiv:2502.16982), so that AdamW's rates carry over.

torch's own takes neither convolutions nor the parameters that are left to AdamW, and is slow on a CPU without bfloat16.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

#: A weight with fewer inputs or outputs than this, such as the first convolution's, is no matrix worth the name.
_FEWEST_CHANNELS = 8
#: The root mean square of a usual AdamW update.
_SIZE = 0.2


def orthogonalised(matrix: Tensor) -> Tensor:
    """``matrix`` with its singular values brought near 1, by five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Each weight matrix moves along its orthogonalised momentum, and so equally far in all its directions.

    The other parameters follow AdamW. It takes the arguments of AdamW or of SGD, so that it can stand in for either.
    """

    def __init__(
        self, params: Iterable[Any], momentum: float = 0.9, nesterov: bool = True, fused: bool = False, **adamw: Any
    ) -> None:
        # Not fused, or under mixed precision it would be left to this class to skip a step that overflows.
        defaults: dict[str, Any] = {"betas": (momentum, 0.99), "eps": 1e-7, "foreach": True}
        super().__init__(params, **defaults | adamw)
        self.nesterov = nesterov

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        taken = []
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1 and min(weight.shape[:2]) >= _FEWEST_CHANNELS:
                    self._move(weight, weight.grad, group)
                    taken.append((weight, weight.grad))
                    weight.grad = None
        super().step()
        for weight, gradient in taken:
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _move(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[weight], group["betas"][0]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))  # AdamW's loader wants a step
        mean = state["exp_avg"].lerp_(gradient, 1 - beta)
        direction = orthogonalised((gradient.lerp(mean, beta) if self.nesterov else mean).flatten(1))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(direction.reshape(weight.shape), alpha=-group["lr"] * _SIZE * max(direction.shape) ** 0.5)
