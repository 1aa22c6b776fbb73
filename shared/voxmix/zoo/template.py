"""The one template from which every bundle's configs are generated."""

import math
from collections.abc import Iterable
from typing import Any

from ..bundle.config import (
    CONFIG_FORMAT,
    PLAN,
    Config,
    from_preset,
    needs_package,
    or_muon,
    package,
    plan_component,
    without_modules,
)
from ..bundle.table import ARCHITECTURE, INHERITED, OUTPUT, PRESET, RUN
from ..nets.unets.topology import topology
from .networks import UNTRAINED_PLAN, Baseline, Network, untrained_plan
from .variants import Variant

__all__ = ["CONFIG_FORMAT", "PLAN", "UNTRAINED_PLAN", "without_modules"]

_AMP = "$@settings.amp and torch.device(@device).type == 'cuda'"
_AMP_KWARGS = {"dtype": "$getattr(torch, @settings.amp_dtype)"}
_REGIONS = {"regions": "$@plan.region_classes"}
_LOCATOR = "$@settings.bundle_root / 'models' / 'locator.pt'"
_WEIGHTS = "$@settings.bundle_root / 'models' / 'model.pt'"


def ours(path: str, /, **arguments: Any) -> Config:
    """A component of this package. It needs ``package``, unless it refers to an id that does."""
    first = {"_requires_": "@package"} if needs_package(arguments) else {}
    return {"_target_": f"voxmix.{path}", **first, **arguments}


def refs(*names: str) -> Config:
    return {name: f"@{name}" for name in names}


def from_settings(*names: str) -> Config:
    return {name: f"$@settings.{name}" for name in names}


def compose(*transforms: Config | str) -> Config:
    return {"_target_": "Compose", "transforms": list(transforms)}


def _start() -> Config:
    return {
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "initialize": ["$import os", "$import sys", "$sys.path.insert(0, os.path.abspath(str(@bundle_root)))"],
        "package": package(),
    }


def settings_section(
    name: str, run: Iterable[str], preset: Iterable[str], presets: Config, default: str = "thesis"
) -> Config:
    """The ids that a user gives on the command line, and the presets behind them."""
    return {
        "bundle_root": ".",
        **{key: RUN[key].default for key in run},
        "output_dir": f"runs/{name}",
        "preset": default,
        **{key: from_preset(key) for key in preset},
        "presets": presets,
        "settings": ours("bundle.settings.Settings", **refs("bundle_root", "preset", "presets")),
    }


def _network(variant: Variant, architecture: Config, plan: Config) -> Config:
    channels = {"in_channels": plan["in_channels"], "out_channels": plan["out_channels"]}
    patch, ablate = {"patch_size": plan["patch_size"]}, {"ablate": "$@settings.ablate is True"}
    if isinstance(variant, Network):
        patch, ablate = patch if variant.positional else {}, ablate if variant.removed else {}
        return ours(f"nets.published.{variant.target}", **channels, **patch, **architecture, **ablate)
    if variant.mixer is None:
        return ours("nets.unet", **channels, **architecture)
    return ours("nets.MixerUNet", **channels, **patch, **architecture, **ablate)


def _architecture(variant: Variant) -> list[str]:
    """The settings that go to the network as they are."""
    own = variant.presets["thesis"].keys() - {"parameter_ratio", "ablate"}
    return [name for name in ARCHITECTURE if name in own]


def _has_tasks(variant: Variant) -> bool:
    return "normalise" in variant.presets["thesis"]


def _losses(variant: Variant) -> Config:
    weights = [4 / 7, 2 / 7] if variant.mixer else [8 / 15, 4 / 15, 2 / 15, 1 / 15]
    weights = list(variant.weights) if isinstance(variant, Network) else weights
    if not _has_tasks(variant):
        return {
            "loss": ours(
                "training.losses.DeepSupervision",
                loss=ours("training.losses.DiceCrossEntropy", smooth=1e-5, **_REGIONS),
                weights=weights,
            )
        }
    return {
        "class_loss": ours("training.losses.DiceCrossEntropy", smooth=1e-5, **from_settings("batch_dice")),
        "region_loss": ours(
            "training.losses.RegionDiceCrossEntropy", **_REGIONS, smooth=1e-5, **from_settings("batch_dice")
        ),
        "loss": ours(
            "training.losses.DeepSupervision", loss="$@region_loss if @plan.regions else @class_loss", weights=weights
        ),
    }


def _inferer(variant: Variant) -> Config:
    mirror = "$@plan.mirror_dims if @settings.mirror else []"
    search = ours("inference.search.Search", plan="@plan", mode="$@settings.search", path="@locator_path")
    windows = {"patch_size": "$@plan.patch_size", **from_settings("overlap", "window_scale"), "mirror_dims": mirror}
    return ours("inference.windows.SlidingWindows", **windows, search=search, **_REGIONS)


def _to_mask() -> list[Config]:
    return [
        ours("inference.postprocess.ToScanGridd", plan="@plan"),
        ours("inference.postprocess.KeepLargestd", plan="@plan", organs="$@settings.largest_component"),
    ]


def _optimizer(variant: Variant) -> Config:
    common = {"params": "$@network.parameters()", "lr": "$@settings.learning_rate", **from_settings("weight_decay")}
    if "beta2" not in variant.presets["thesis"]:
        return {"_target_": or_muon("SGD"), **common, **from_settings("momentum"), "nesterov": True}
    betas = "$(@settings.momentum, @settings.beta2)"
    return {"_target_": or_muon("AdamW"), **common, "betas": betas, "eps": 1e-7, "fused": True}


def _augmentation() -> Config:
    def chance(probability: float | str) -> str:
        return f"${probability} * @settings.augment"

    return compose(
        ours(
            "transforms.augment.SamplePatchd",
            patch_size="$@plan.patch_size",
            spacing="$@plan.spacing",
            rotate_prob=chance("@settings.warp_prob"),
            degrees=30,
            scale_prob=chance("@settings.warp_prob"),
            scale="$@settings.scale_range",
            order="$@settings.warp_order",
            **from_settings("in_plane", "full_turn"),
        ),
        {"_target_": "RandGaussianNoised", "keys": "image", "prob": chance(0.1), "std": 0.1},
        ours("transforms.augment.RandBlurd", prob=chance(0.1), limits=[0.5, 1.0]),
        {"_target_": "RandScaleIntensityd", "keys": "image", "prob": chance(0.15), "factors": 0.25},
        ours("transforms.augment.RandContrastd", prob=chance(0.15), limits=[0.75, 1.25]),
        ours("transforms.augment.RandLowResolutiond", prob=chance(0.125), limits=[0.5, 1.0]),
        ours("transforms.augment.RandGammad", prob=chance(0.1), limits=[0.7, 1.5], negate=True),
        ours("transforms.augment.RandGammad", prob=chance(0.3), limits=[0.7, 1.5]),
        ours("transforms.augment.RandMirrord", dims="$@plan.mirror_dims", prob=0.5),
        _shading(),
    )


def _shading() -> Config:
    return ours(
        "transforms.augment.RandShadingd", _disabled_="$not @settings.shading", prob=0.5, strength="$@settings.shading"
    )


def _task_augmentation() -> Config:
    def chance(name: str) -> str:
        return f"$min(@settings.{name}_prob * @settings.augment, 1)"

    plan = {"patch_size": "$@plan.patch_size", "spacing": "$@plan.spacing"}
    return compose(
        ours(
            "transforms.augment.SamplePatchd",
            **plan,
            rotate_prob=chance("rotate"),
            order="$@settings.warp_order",
            **from_settings("in_plane", "full_turn"),
        ),
        {
            "_target_": "RandAffined",
            "_disabled_": "$not @settings.affine_prob",
            "keys": ["image", "label"],
            "mode": ["bilinear", "nearest"],
            "padding_mode": "zeros",
            "prob": chance("affine"),
            "rotate_range": [math.pi, 0, 0],
            "scale_range": [0, 0.3, 0.3],
        },
        {"_target_": "RandScaleIntensityd", "keys": "image", "prob": chance("scale_intensity"), "factors": 0.1},
        {"_target_": "RandShiftIntensityd", "keys": "image", "prob": chance("shift_intensity"), "offsets": 0.1},
        ours("transforms.augment.RandMirrord", dims="$@plan.mirror_dims", prob="$@settings.flip_prob"),
        _shading(),
    )


def _patches(variant: Variant, data: str, transform: str | Config, **arguments: Any) -> Config:
    shared = from_settings("batch_size", "foreground_share")
    if "slices" in variant.presets["thesis"]:
        shared["batch_size"] += " * @settings.slices"
    if _has_tasks(variant):  # a batch of two cannot hold a task's 2:1
        shared["exact_share"] = "$bool(@settings.task)"
    return ours(
        "transforms.patches.PatchDataset", data=data, cache="@cache", transform=transform, **shared, **arguments
    )


def _train_section(variant: Variant) -> Config:
    validation = {
        "_target_": "ValidationHandler",
        "_disabled_": "$not @settings.val_interval",
        "validator": "@validate#evaluator",
        "interval": "$@settings.val_interval",
    }
    return {
        "preprocessing": _task_augmentation() if _has_tasks(variant) else _augmentation(),
        "dataset": _patches(variant, "$@cases.training", "@train#preprocessing", **from_settings("seed")),
        "dataloader": ours(
            "transforms.patches.PatchLoader",
            dataset="@train#dataset",
            **from_settings("num_workers"),
            device="$@device if @settings.augment_on_device else None",
        ),
        "inferer": ours("training.step.StepInferer", **from_settings("cpu_bfloat16")),
        "handlers": [
            ours("training.step.ClipGradients", max_norm="$@settings.clip_norm"),
            ours(
                "training.schedule.Schedule",
                budget="@budget",
                **from_settings("max_steps", "warmup", "seed"),
                power=0.9,
                per_epoch="$@settings.decay_per_epoch",
            ),
            ours("training.history.History", monitor="@monitor", log_dir="$@settings.output_dir / 'logs'"),
            ours(
                "training.checkpoint.Checkpoint",
                network="@network",
                folder="$@settings.output_dir / 'checkpoints'",
                minutes="$@settings.checkpoint_minutes",
            ),
            validation,
        ],
        "trainer": {
            "_target_": "SupervisedTrainer",
            "device": "@device",
            "max_epochs": "$@settings.epochs",
            "epoch_length": "$@settings.steps_per_epoch",
            "train_data_loader": "@train#dataloader",
            "prepare_batch": ours("training.losses.prepare_batch", _mode_="callable"),
            "network": "@parallel_network",
            "optimizer": "@optimizer",
            "loss_function": "@loss",
            "inferer": "@train#inferer",
            "train_handlers": "@train#handlers",
            "amp": _AMP,
            "amp_kwargs": _AMP_KWARGS,
            "non_blocking": True,
            "optim_set_to_none": True,
            "decollate": False,
        },
    }


def _scoring() -> Config:
    return ours("inference.scoring.ScoreCased", plan="@plan", **from_settings("tolerance_mm"))


def _evaluator(prefix: str, **arguments: Any) -> Config:
    return ours(
        "inference.evaluator.ScanEvaluator",
        device="@device",
        val_data_loader=f"@{prefix}dataloader",
        network="@network",
        inferer=f"@{prefix}inferer",
        postprocessing=f"@{prefix}postprocessing",
        val_handlers=f"@{prefix}handlers",
        amp=_AMP,
        amp_kwargs=_AMP_KWARGS,
        **arguments,
    )


def _validate_section(variant: Variant) -> Config:
    return {
        "preprocessing": compose(
            ours("inference.preprocess.LoadImageAsScand"),
            ours("inference.preprocess.LoadLabeld", **from_settings("repair")),
            ours("inference.preprocess.ToPlanGridd", plan="@plan"),
        ),
        "dataset": {"_target_": "Dataset", "data": "$@cases.held_out", "transform": "@validate#preprocessing"},
        "dataloader": ours("inference.evaluator.ScanLoader", dataset="@validate#dataset"),
        "inferer": _inferer(variant),
        "postprocessing": compose(*_to_mask(), _scoring()),
        "key_metric": {"val_mean_dice": ours("inference.scoring.MeanCaseDice")},
        "handlers": [],
        "evaluator": _evaluator("validate#", key_val_metric="@validate#key_metric", description="validating"),
    }


def train(variant: Variant) -> Config:
    mixing = refs(*variant.mixing)
    preset = [name for name in PRESET if name in variant.presets["thesis"] or (name == "task" and _has_tasks(variant))]
    network = _network(
        variant,
        mixing | {name: f"$@architecture['{name}']" for name in _architecture(variant)},
        {name: f"$@plan.{name}" for name in ("in_channels", "out_channels", "patch_size")},
    ) | from_settings(*{"checkpointing"} & {*preset})
    default = "auto" if isinstance(variant, Baseline) else "thesis"
    plain_patch = ours("transforms.augment.SamplePatchd", patch_size="$@plan.patch_size", spacing="$@plan.spacing")
    return {
        "variant": variant.name,
        **variant.mixing,
        "network_def": network,
        **_losses(variant),
        "optimizer": _optimizer(variant),
        **settings_section(variant.name, RUN, preset, variant.presets, default),
        "train": _train_section(variant),
        "validate": _validate_section(variant),
        "trained": False,
        "stored_plan": plan_component(untrained_plan(variant)),
        **_start(),
        "budget": ours("training.schedule.Budget", **from_settings("max_minutes")),
        "cases": ours("planning.cohort.Cohort", **refs("settings")),
        "plan": ours(
            "planning.fitting.choose_plan",
            **refs("settings", "cases", "trained"),
            data="@train#dataset#data",
            stored="@stored_plan",
            **({"multiple": list(variant.multiple)} if isinstance(variant, Network) else {}),
        ),
        "cache": ours("transforms.cache.Cache", folder="$@cases.cache_dir", plan="@plan", surveyor="$@cases.surveyor"),
        "architecture": ours("planning.fitting.fit_architecture", **refs("settings", "plan"), **mixing),
        "network": ours(
            "planning.fitting.start_network", network="@network_def", **refs("device", "settings", "plan", "variant")
        ),
        "parallel_network": "@network",
        "locator_path": None,
        "monitor": ours(
            "training.history.PatchMonitor",
            **refs("network", "loss"),
            dataset=_patches(variant, "@validate#dataset#data", plain_patch, seed=0),
            batches="$@settings.monitor_batches",
            **(_REGIONS if _has_tasks(variant) else {}),
        ),
        "training_run": ours(
            "training.run.TrainingRun",
            **refs("settings", "cases", "plan", "architecture", "network"),
            trainer="@train#trainer",
            evaluator="@validate#evaluator",
        ),
        "run": [
            ours("training.run.check_run", **refs("settings", "cases", "budget")),
            ours("training.initial_weights.seed_weights", **refs("settings")),
            "$@training_run()",
        ],
        "training": "%run",
    }


def evaluate() -> Config:
    save = ours("inference.postprocess.SaveImageAsMaskd", output_dir="$@evaluation_run.masks")
    return {
        "output_dir": "evaluation",
        "keep_plan": True,
        "runtime": "torch",
        "precision": "float32",
        "locator_path": _LOCATOR,
        "evaluation_run": ours("inference.evaluation.Evaluation", **refs("settings", "cases", "trained")),
        "validate#dataset#data": "$@evaluation_run.unseen",
        "validate#postprocessing": compose(*_to_mask(), _scoring(), save),
        "validate#handlers": [ours("inference.evaluator.CheckpointLoader", network="@network", path=_WEIGHTS)],
        "run": [
            "$@evaluation_run.require()",
            "$@validate#evaluator.run()",
            "$@evaluation_run.report(@validate#dataset#data, @validate#evaluator.case_scores)",
        ],
        "evaluation": "%run",
    }


def multi_gpu_train() -> Config:
    return {
        "device": ours("util.ranks.join"),
        "parallel_network": ours("util.ranks.distribute", network="@network"),
        "finalize": [ours("util.ranks.leave")],
    }


def inference(variant: Variant) -> Config:
    thesis = variant.presets["thesis"]
    settings = {"dataset_dir": None, "output_dir": "predictions", "overwrite": False}
    settings |= {name: row.default for name, row in OUTPUT.items()}
    settings |= {name: thesis[name] for name in (*INHERITED, "compile", "ablate")}
    stored = untrained_plan(variant)
    if thesis.get("strides") == "auto":
        strides, kernels = topology(stored["spacing"], stored["patch_size"])
        thesis |= {"stages": len(strides), "strides": strides, "kernels": kernels}
    plan = {"in_channels": 1, "out_channels": len(stored["label_values"]) + 1, **stored}
    return {
        "bundle_root": ".",
        **settings,
        "displayable_configs": {"model_filename": ["model.pt"]},  # or MONAI Label would offer the locator as a model
        "trained": False,
        "plan": plan_component(stored),
        "network_def": _network(variant, variant.mixing | {n: thesis[n] for n in _architecture(variant)}, plan),
        **_start(),
        "settings": ours("bundle.settings.Settings", **refs("bundle_root")),
        "network": "$@network_def.to(@device)",
        "locator_path": _LOCATOR,
        "scans": ours("inference.folder.Scans", **refs("settings", "plan", "trained")),
        "preprocessing": compose(
            ours("inference.preprocess.LoadImageAsScand"), ours("inference.preprocess.ToPlanGridd", plan="@plan")
        ),
        "dataset": {"_target_": "Dataset", "data": "$@scans.pending", "transform": "@preprocessing"},
        "dataloader": ours("inference.evaluator.ScanLoader", dataset="@dataset"),
        "inferer": _inferer(variant),
        "other_members": ours("inference.ensemble.AverageEnsembled", **refs("settings", "plan", "device")),
        "postprocessing": compose(
            "@other_members", *_to_mask(), ours("inference.postprocess.SaveImageAsMaskd", **from_settings("output_dir"))
        ),
        "handlers": [ours("inference.evaluator.CheckpointLoader", network="@network", path=_WEIGHTS)],
        "evaluator": _evaluator(""),
        "run": [
            "$@scans.require()",
            "$@other_members.members",
            "$@settings.compile and @network.compile()",
            "$@evaluator.run()",
            "$@scans.report()",
        ],
        "inference": "%run",
    }
