"""MONAI Bundles for 3D medical segmentation in which one component changes at a time."""

import importlib
from typing import TYPE_CHECKING, Any

from . import moved  # noqa: F401

if TYPE_CHECKING:
    from .api import Model, Prediction, load, score

__all__ = ["Model", "Prediction", "load", "score", "train"]
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    """The interface is imported on first use, because torch and MONAI take seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'voxmix' has no attribute '{name}'")
    return (
        importlib.import_module(".train", __name__)
        if name == "train"
        else getattr(importlib.import_module(".api", __name__), name)
    )
