"""The configs that take a scan to its mask: ``inference.json``, ``evaluate.json``, and validation in training."""

from typing import Any

from ..config.settings import ARCHITECTURE, DEFAULTS, INHERITED, OUTPUT
from ..config.trained import DATA_LISTS, plan_component
from ..config.tree import Tree, checksums
from ..nets.unets.nnunet import topology
from .components import REGIONS, network_def, ours, refs, start, stock, with_checksums
from .networks import untrained_plan
from .variants import Variant

_LOAD, _TO_PLAN = ours("LoadImageAsScand", **refs("plan", "settings")), ours("ToPlanGridd", **refs("plan"))
_TO_MASK = [ours("ToScanGridd", **refs("plan")), ours("KeepLargestd", **refs("plan"), organs="@largest_component")]
_SCORE = ours("ScoreCased", **refs("plan", "tolerance_mm"))
_ENSEMBLE = ours("AverageEnsembled", **refs("settings", "plan", "device", "folds"))
_RUNTIME = ours(
    "Runtime", "", "settings", name="@runtime", **refs("precision", "device"), cache_dir="$@settings.cache_dir"
)
_LOCATOR = "$@settings.bundle_root / 'models' / 'locator.pt'"
_LOAD_WEIGHTS = ours("CheckpointLoader", **refs("network"), path="$@settings.bundle_root / 'models' / 'model.pt'")


def _prediction(prefix: str, needs: str, data: str, before: list[Tree], after: list[Tree], runtime: Any) -> Tree:
    """The ids that take a scan to its mask. ``before`` and ``after`` are the transforms round the network."""
    return {
        "preprocessing": stock("Compose", "From a scan's files to the plan's grid.", needs, transforms=before),
        "dataset": stock("Dataset", data=data, transform=f"@{prefix}preprocessing"),
        "dataloader": ours("ScanLoader", dataset=f"@{prefix}dataset"),
        "inferer": ours(
            "SlidingWindows",
            "Covers the part of the scan that the search chooses with windows, and blends their probabilities.",
            needs,
            patch_size="@patch_size" if prefix else "@plan#patch_size",
            **refs("overlap", "window_scale"),
            mirror_dims="$@plan.mirror_dims if @mirror else []",
            regions=REGIONS,
            painted="$@plan.painted",
            search=ours("Search", **refs("plan"), mode="@search", locator="@trained_locator"),
            runtime=runtime,
        ),
        "postprocessing": _postprocessing(needs, after),
        "predictor": ours(
            "Predictor",
            "",
            needs,
            **refs("network", "device", "amp", "amp_dtype"),
            **{name: f"@{prefix}{name}" for name in ("preprocessing", "inferer", "postprocessing")},
        ),
    }


def _postprocessing(needs: str, steps: list[Tree]) -> Tree:
    return stock("Compose", "From probabilities to a mask on the scan's own grid.", needs, transforms=steps)


def _evaluator(prefix: str, **arguments: Any) -> Tree:
    parts = {"predictor": "predictor", "val_data_loader": "dataloader", "val_handlers": "handlers"}
    return ours("ScanEvaluator", **{key: f"@{prefix}{name}" for key, name in parts.items()}, **arguments)


def validate_section() -> Tree:
    before = [_LOAD, ours("LoadLabeld", **refs("repair")), _TO_PLAN]
    return {
        "_desc_": "Scores the held-out scans whole. A trained bundle predicts by its inference.json.",
        **_prediction("validate#", "recipe", DATA_LISTS["validate"], before, [*_TO_MASK, _SCORE], "@validate#runtime"),
        "runtime": None,
        "key_metric": {"val_mean_dice": ours("MeanCaseDice", "", "package")},
        "handlers": [],
        "evaluator": _evaluator("validate#", key_val_metric="@validate#key_metric", description="validating"),
    }


def evaluation_overlay(job: str, tree: Tree) -> Tree:
    """``evaluate.json``, which is laid over ``train.json``."""
    run = [ours(job, "", "package", **refs("workflow"))]
    tree = {"output_dir": "evaluation", "keep_plan": True, "validate#dataset#data": "$@recipe.unseen", **tree}
    tree |= {"run": run, "evaluation": "%run"}
    return tree | {"+checksums": checksums(tree, [name for name in tree if "#" not in name])}


def evaluate() -> Tree:
    save = ours("SaveImageAsMaskd", output_dir="$@settings.output_dir / 'predictions'")
    return evaluation_overlay("evaluate", {
        "runtime": "torch",
        "precision": "float32",
        "compile": False,  # whatever training chose
        "dose": None,
        "dose_is": None,
        "dose_measures": [],
        "dose_goals": None,
        "pass_levels": None,
        "folds": {},
        "trained_locator": _LOCATOR,
        "validate#runtime": _RUNTIME,
        "validate#predictor#compile": "@compile",
        "validate#postprocessing": _postprocessing("recipe", [_ENSEMBLE, *_TO_MASK, _SCORE, save]),
        "validate#handlers": [_LOAD_WEIGHTS],
    })  # fmt: skip


def inference(variant: Variant, **replaced: Any) -> Tree:
    thesis, plan = variant.presets["thesis"], untrained_plan(variant)
    architecture = {name: thesis[name] for name in ARCHITECTURE if name in thesis}
    if architecture.get("strides") == "auto":
        strides, kernels = topology(plan["spacing"], plan["patch_size"])
        architecture |= {"stages": len(strides), "strides": strides, "kernels": kernels}
    shape = {"in_channels": 1, "out_channels": len(variant.organs) + 1, "patch_size": "@plan#patch_size"}
    before = [_LOAD, _TO_PLAN, ours("Focusd", **refs("settings", "plan", "device"))]
    after = [_ENSEMBLE, *_TO_MASK, ours("OnlyOrgansd", **refs("plan", "organs"))]
    after.append(ours("SaveImageAsMaskd", output_dir="$@settings.output_dir"))
    prediction = _prediction("", "settings", "$@scans.pending", before, after, _RUNTIME)
    prediction["predictor"] |= refs("compile")
    return with_checksums({
        "bundle_root": ".",
        "dataset_dir": None,
        "output_dir": "predictions",
        "overwrite": False,
        "repair": None,
        **{name: thesis[name] for name in (*INHERITED, "compile")},
        **{name: DEFAULTS[name] for name in OUTPUT},
        "trained": False,
        "plan": plan_component(plan),
        "network_def": network_def(variant, "package", shape, variant.mixing | architecture, False),
        "network": "$@network_def.to(@device)",
        "folds": {},
        "trained_locator": _LOCATOR,
        **prediction,
        "handlers": [_LOAD_WEIGHTS],
        "evaluator": _evaluator(""),
        "displayable_configs": {"model_filename": ["model.pt"]},  # or MONAI Label would offer the locator as a model
        **start(),
        "settings": ours("bind_settings", "Checks the settings above.", "package", **refs("workflow")),
        "scans": ours("Scans", **refs("settings", "plan"), config="$@workflow.config"),
        "run": [ours("predict", "", "package", **refs("workflow"))],
        "inference": "%run",
        **replaced,
    })  # fmt: skip
