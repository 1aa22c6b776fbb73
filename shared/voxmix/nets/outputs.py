"""The forms in which networks return their logits."""

from collections.abc import Sequence

from torch import Tensor

Outputs = Tensor | Sequence[Tensor]


def heads(outputs: Outputs) -> Sequence[Tensor]:
    """Each head's logits, the finest first. MONAI's DynUNet stacks them along a second axis; nnU-Net's give a list."""
    if isinstance(outputs, Tensor):
        return outputs.unbind(1) if outputs.ndim == 6 else [outputs]
    return outputs


def finest(outputs: Outputs) -> Tensor:
    return heads(outputs)[0]
