"""When the kernels apply.

TorchScript cannot compile the kernels. It skips a branch whose condition starts with ``not torch.jit.is_scripting()``,
so every caller asks that first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_DEVICES = ["cpu"]


@contextmanager
def meta_as_cpu() -> Iterator[None]:
    """Let meta tensors take the kernels too, so that a step without values makes the tensors that a CPU's would."""
    _DEVICES.append("meta")
    try:
        yield
    finally:
        _DEVICES.pop()


@torch.jit.unused
def eager_cpu(x: Tensor) -> bool:
    """Whether ``x`` is an ordinary 32-bit CPU tensor, with nothing tracing or transforming the operations."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and type(x) is Tensor
        and x.device.type in _DEVICES
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


@torch.jit.unused
def piecewise(module: Any, x: Tensor) -> bool:
    """Whether ``module`` may run its layers on pieces of ``x``: no gradient is wanted, and no hook awaits the whole."""
    return (
        eager_cpu(x)
        and not torch.is_grad_enabled()
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    )
