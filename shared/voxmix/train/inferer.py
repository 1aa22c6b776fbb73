"""The forward pass of a training step."""

from typing import Any

import torch
from monai.inferers import SimpleInferer
from torch import Tensor, nn

from ..nets.precision import has_bfloat16, trains_in_bfloat16


class StepInferer(SimpleInferer):
    """With ``cpu_bfloat16``, a processor that has that type runs the layers in it. The weights stay in float32."""

    def __init__(self, cpu_bfloat16: bool = False) -> None:
        super().__init__()
        self.cpu_bfloat16 = cpu_bfloat16 and has_bfloat16()
        self._safe: dict[torch.Size, bool] = {}

    def _in_bfloat16(self, inputs: Tensor, network: nn.Module) -> bool:
        if not (self.cpu_bfloat16 and inputs.is_cpu):
            return False
        if inputs.shape not in self._safe:
            self._safe[inputs.shape] = trains_in_bfloat16(network, inputs[:1])
        return self._safe[inputs.shape]

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._in_bfloat16(inputs, network):
            return network(inputs, *args, **kwargs)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = network(inputs, *args, **kwargs)
        return outputs.float() if isinstance(outputs, Tensor) else [head.float() for head in outputs]
