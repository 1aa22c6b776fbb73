"""Starting a network from the guess that nearly every voxel is background."""

import torch
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Linear)


def output_biases(network: nn.Module, classes: int) -> list[Tensor]:
    """The biases of the layers that ``weight_roles`` calls heads, or else of all with one output a class."""
    biases: list[Tensor | None]
    if roles := getattr(network, "weight_roles", None):
        heads = roles()["heads"]
        biases = [one for name, one in network.named_parameters() if name.startswith(heads) and name.endswith("bias")]
    else:
        biases = [layer.bias for layer in network.modules() if isinstance(layer, _CONVOLUTIONS)]
    return [bias for bias in biases if bias is not None and bias.shape == (classes,)]


def lean_to_background(network: nn.Module, classes: int, logit: float, regions: bool = False) -> None:
    """Set the output biases to ``logit`` for the background and to zero for the organs; for ``regions``, to minus it.

    A network that starts from even odds spends its first few hundred steps on learning that organs are rare.
    """
    with torch.no_grad():
        for bias in output_biases(network, classes):
            if regions:
                bias.fill_(-logit)
            else:
                bias.zero_()[0] = logit
