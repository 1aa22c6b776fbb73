"""The optimiser of the bundles whose published recipe has SGD."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def sgd_or_adamw(
    params: Iterable[Tensor], momentum: float, optimiser: str = "sgd", nesterov: bool = True, **arguments: Any
) -> torch.optim.Optimizer:
    """SGD suits nnU-Net's long runs. AdamW gets further in a few thousand steps."""
    if optimiser == "sgd":
        return torch.optim.SGD(params, momentum=momentum, nesterov=nesterov, **arguments)
    own: dict[str, Any] = {"betas": (momentum, 0.99), "eps": 1e-7, "fused": True}
    return torch.optim.AdamW(params, **own | arguments)
