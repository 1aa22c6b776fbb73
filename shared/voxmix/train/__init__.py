"""Losses, and the handlers that turn MONAI's trainer into a scheduled, watched and resumable run."""

import importlib
import sys
from types import ModuleType
from typing import Any

from .checkpoint import Checkpoint
from .gradients import ClipGradients
from .history import History
from .inferer import StepInferer
from .loss import DeepSupervision, DiceCrossEntropy, RegionDiceCrossEntropy, prepare_batch
from .monitor import PatchMonitor
from .muon import Muon
from .schedule import Budget, Schedule

__all__ = [
    "Budget",
    "Checkpoint",
    "ClipGradients",
    "DeepSupervision",
    "DiceCrossEntropy",
    "History",
    "Muon",
    "PatchMonitor",
    "RegionDiceCrossEntropy",
    "Schedule",
    "StepInferer",
    "prepare_batch",
]


class _Callable(ModuleType):
    """``voxmix.train`` is both this package and the function that trains a bundle."""

    def __call__(self, *arguments: Any, **settings: Any) -> Any:
        return importlib.import_module("..api", __name__).train(*arguments, **settings)


sys.modules[__name__].__class__ = _Callable
