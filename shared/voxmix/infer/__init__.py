"""From a scan to a mask on that scan's grid."""

from .evaluator import CheckpointLoader, ScanEvaluator, ScanLoader
from .postprocess import KeepLargestd, SaveImageAsMaskd, ToScanGridd
from .preprocess import LoadImageAsScand, LoadLabeld, ToPlanGridd
from .scoring import MeanCaseDice, ScoreCased
from .search import Search
from .windows import SlidingWindows

__all__ = [
    "CheckpointLoader",
    "KeepLargestd",
    "LoadImageAsScand",
    "LoadLabeld",
    "MeanCaseDice",
    "SaveImageAsMaskd",
    "ScanEvaluator",
    "ScanLoader",
    "ScoreCased",
    "Search",
    "SlidingWindows",
    "ToPlanGridd",
    "ToScanGridd",
]
