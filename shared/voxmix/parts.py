"""The names that a config's ``_target_`` may use, besides the networks of ``voxmix.nets``.

Stored bundles name them, so a name never leaves this table, wherever its code moves. Each is imported on first use,
so that prediction does not import training.
"""

import importlib
from typing import Any

_NAMES_BY_MODULE = {
    "config.adapter": "find_workflow",
    "transforms.plan": "Plan",
    "transforms.patches": "PatchDataset PatchLoader",
    "transforms.warp": "SamplePatchd",
    "transforms.augment": "RandBlurd RandContrastd RandLowResolutiond RandGammad RandMirrord RandShadingd "
    "RandAppearanced RandForeignBodyd",
    "planning.recipe": "bind_recipe",
    "planning.encoders": "build_encoder",
    "nets.pretext": "PretextNetwork",
    "training.run": "train",
    "training.initial_weights": "start_network",
    "training.losses": "DeepSupervision DiceCrossEntropy for_any_batch prepare_batch",
    "training.step": "make_optimizer StepInferer ClipGradients",
    "training.schedule": "Budget Schedule",
    "training.history": "History PatchMonitor",
    "training.checkpoint": "Checkpoint",
    "training.pretraining": "CropInsided TwoTurnedViewsd CutOutd prepare_views PretextLoss PretextMonitor "
    "evaluate_encoder",
    "inference.predictor": "Predictor bind_settings",
    "inference.preprocess": "LoadImageAsScand LoadLabeld ToPlanGridd",
    "inference.windows": "SlidingWindows",
    "inference.search": "Search",
    "inference.runtime": "Runtime",
    "inference.ensemble": "Focusd AverageEnsembled",
    "inference.cropping": "CropToOrgansd",
    "inference.focus": "OnlyOrgansd",
    "inference.postprocess": "ToScanGridd KeepLargestd SaveImageAsMaskd",
    "inference.evaluator": "ScanLoader ScanEvaluator CheckpointLoader ScoreCased MeanCaseDice",
    "inference.folder": "Scans predict",
    "inference.evaluation": "evaluate",
    "util.ranks": "join_ranks distribute leave_ranks",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'voxmix.parts' has no attribute '{name}'")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __package__), name)
