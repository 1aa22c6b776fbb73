"""The running average of a network's weights. In mid-run it predicts better than the weights of any one step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from ignite.engine import Engine
from torch import Tensor, nn

#: The average reaches back over about one in so many of the steps so far.
_RECENT = 8


class Teacher:
    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.weights = [weight.detach().clone() for weight in network.parameters()]

    @torch.no_grad()
    def update(self, trainer: Engine) -> None:
        """Call this after each step."""
        share = _RECENT / (trainer.state.iteration + _RECENT - 1)
        torch._foreach_lerp_(self.weights, [*self.network.parameters()], share)

    def load(self, weights: Sequence[Tensor]) -> None:
        _copy(weights, self.weights)

    @contextmanager
    def in_network(self) -> Iterator[None]:
        """Within the block the network has the average. Then it gets its own weights and statistics back."""
        own = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        _copy(self.weights, [*self.network.parameters()])
        try:
            yield
        finally:
            self.network.load_state_dict(own)


@torch.no_grad()
def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
