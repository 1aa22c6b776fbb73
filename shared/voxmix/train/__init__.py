"""Losses, and the handlers that turn MONAI's trainer into a scheduled, watched and resumable run."""

from .checkpoint import Checkpoint
from .gradients import ClipGradients
from .history import History
from .loss import DeepSupervision, DiceCrossEntropy, RegionDiceCrossEntropy, prepare_batch
from .monitor import PatchMonitor
from .schedule import Budget, Schedule

__all__ = [
    "Budget",
    "Checkpoint",
    "ClipGradients",
    "DeepSupervision",
    "DiceCrossEntropy",
    "History",
    "PatchMonitor",
    "RegionDiceCrossEntropy",
    "Schedule",
    "prepare_batch",
]
