"""MONAI Bundles for 3D medical segmentation in which one component changes at a time."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Model, Prediction, load, score, train

__all__ = ["Model", "Prediction", "load", "score", "train"]
__version__ = "0.6.0"
#: Raise this with every change that gives other weights, masks or scores. It stops runs from being resumed or reused,
#: and outdates masks and cached cases. The golden run in ``tests/released`` fails until it has been raised.
NUMERICS = 1


def __getattr__(name: str) -> Any:
    """The interface is imported on first use, because torch and MONAI take seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'voxmix' has no attribute '{name}'")
    return getattr(importlib.import_module(".api", __name__), name)
