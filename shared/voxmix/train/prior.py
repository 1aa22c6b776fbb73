"""Starting a network from the guess that nearly every voxel is background."""

import torch
from torch import nn


def lean_to_background(network: nn.Module, classes: int, logit: float) -> None:
    """Set the output layers' biases to ``logit`` for the background and to zero for the organs.

    A network that starts from even odds spends its first few hundred steps on learning that organs are rare. The
    output layers are those that ``weight_roles`` calls heads, or else the last with one bias a class.
    """
    biases = {
        name: one for name, one in network.named_parameters() if name.endswith("bias") and one.shape == (classes,)
    }
    heads = network.weight_roles()["heads"] if hasattr(network, "weight_roles") else tuple(biases)[-1:]
    with torch.no_grad():
        for name, bias in biases.items():
            if name.startswith(heads):
                bias.zero_()[0] = logit
