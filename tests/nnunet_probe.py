"""Small networks with fixed weights, and an input, that scripts/nnunet/parity.py also gives to nnU-Net's classes."""

import numpy as np
import torch

from voxmix.nets import PlannedUNet

_SHAPE = {
    "width": [3, 5, 6, 6],
    "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2], [1, 2, 1]],
    "kernels": [[1, 3, 3], [3, 3, 3], [3, 3, 3], [3, 3, 3]],
}
PROBES = [
    {**_SHAPE, "residual": False, "blocks": [2, 1, 3, 2], "decoder_blocks": [1, 2, 3]},
    {**_SHAPE, "residual": True, "blocks": [1, 3, 2, 2], "decoder_blocks": [2, 1, 1]},
]


def probe(arguments):
    network, random = PlannedUNet(in_channels=2, out_channels=3, **arguments), np.random.RandomState(0)
    state = sorted(network.state_dict().items())
    network.load_state_dict({name: torch.from_numpy(random.normal(0, 0.5, one.shape)) for name, one in state})
    return network, torch.from_numpy(random.normal(0, 1, (2, 2, 6, 24, 12))).float()
