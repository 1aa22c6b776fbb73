"""The three forms of the bundle ``unet``."""

from typing import Any

from torch import nn

from ...errors import VoxmixError
from .compact import CompactUNet
from .nnunet import BaselineUNet, PlannedUNet


def unet(*, layout: str = "thesis", strides: Any = "fixed", kernels: Any = "fixed", **arguments: Any) -> nn.Module:
    """The ``thesis``'s baseline, which has a topology of its own, or a ``planned`` or ``compact`` U-Net."""
    if (layout == "thesis") != (strides == "fixed"):
        wanted = "'fixed'" if layout == "thesis" else "'auto' or a list"
        raise VoxmixError(
            f"the U-Net's layout is {layout}, but its strides are {strides}. "
            f"Set strides to {wanted}, and kernels likewise."
        )
    if layout == "thesis":
        return BaselineUNet(**arguments)
    arguments = {name: value for name, value in arguments.items() if name not in ("stages", "token_size")}
    return (PlannedUNet if layout == "planned" else CompactUNet)(strides=strides, kernels=kernels, **arguments)
