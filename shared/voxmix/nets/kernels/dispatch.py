"""When the kernels apply."""

import torch
from torch import Tensor


def eager_cpu(x: Tensor) -> bool:
    """Whether ``x`` is being computed on a CPU in 32 bits, with nothing recording or transforming the operations.

    TorchScript cannot compile this or the kernels. It skips whatever stands under ``if not torch.jit.is_scripting()``.
    """
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and x.device.type == "cpu"
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )
