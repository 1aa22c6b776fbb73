"""Compiling a network for its training steps. Whole scans come in many shapes, so they stay with the plain network."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from monai.engines import SupervisedTrainer
from torch import nn

from ..errors import out_of_memory, root_cause
from ..util.console import say


@contextmanager
def compiled(network: nn.Module, trainer: SupervisedTrainer) -> Iterator[None]:
    """Within the block, the network trains through ``torch.compile``. If that fails, it trains as it is."""
    plain, fast = network.forward, torch.compile(network.forward, dynamic=False)

    def forward(*inputs: Any) -> Any:
        return (fast if network.training and torch.is_grad_enabled() else plain)(*inputs)

    say("Compiling the network, which takes a minute or two the first time")
    started, vars(network)["forward"] = time.monotonic(), forward
    try:
        try:
            _rehearse(network, trainer)
            say(f"Compiled in {time.monotonic() - started:.0f} s")
        except Exception as error:
            if out_of_memory(error):
                raise
            fast, cause = plain, str(root_cause(error)).strip().partition("\n")[0]
            say(f"warning: the network trains without torch.compile, which failed: {cause}")
        yield
    finally:
        del network.forward


def _rehearse(network: nn.Module, trainer: SupervisedTrainer) -> None:
    """Take a batch forwards and backwards, and leave no trace. The schedule then sees steps of the usual length."""
    weights = copy.deepcopy(network.state_dict())
    image, target = trainer.prepare_batch(next(trainer.data_loader), trainer.state.device)
    try:
        with torch.autocast("cuda", enabled=trainer.amp, **trainer.amp_kwargs):
            loss = trainer.loss_function(trainer.inferer(image, network.train()), target)
        trained = [weight for weight in network.parameters() if weight.requires_grad]
        torch.autograd.grad(loss, trained, allow_unused=True)
    finally:
        network.load_state_dict(weights)
        trainer.data_loader.restart(trainer.state.iteration)
