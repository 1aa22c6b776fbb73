"""The forward pass of a training step."""

from typing import Any

import torch
from monai.inferers import SimpleInferer
from torch import Tensor

from ..nets.precision import has_bfloat16


class StepInferer(SimpleInferer):
    """With ``cpu_bfloat16``, a processor that has that type runs the layers in it. The weights stay in float32."""

    def __init__(self, cpu_bfloat16: bool = False) -> None:
        super().__init__()
        self.cpu_bfloat16 = cpu_bfloat16 and has_bfloat16()

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.cpu_bfloat16 and inputs.is_cpu):
            return network(inputs, *args, **kwargs)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = network(inputs, *args, **kwargs)
        return outputs.float() if isinstance(outputs, Tensor) else [head.float() for head in outputs]
