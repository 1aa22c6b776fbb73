"""The one template from which every bundle's configs are generated."""

from typing import Any

from .. import __version__
from .settings import ARCHITECTURE, INHERITED, PRESET, RUN
from .variants import Variant

CONFIG_FORMAT = 1
PLAN = "voxmix.data.plan.Plan"
#: What an untrained bundle's network is built for. The thesis's own spacing and intensities are unpublished.
UNTRAINED_PLAN: dict[str, Any] = {
    "label_values": [1, 2, 3, 4],
    "label_names": ["prostate", "bladder", "rectum", "seminal_vesicles"],
    "channels": ["CT"],
    "intensity": [{}],
    "axes": "SAR",
    "spacing": [3.0, 1.0, 1.0],
    "patch_size": [64, 128, 128],
    "mirror_axes": [],
    "single_piece": [],
}

Config = dict[str, Any]

_AMP = "$@settings.amp and torch.device(@device).type == 'cuda'"
_AMP_KWARGS = {"dtype": "$getattr(torch, @settings.amp_dtype)"}
_LOCATOR = "$@settings.bundle_root / 'models' / 'locator.pt'"
_WEIGHTS = "$@settings.bundle_root / 'models' / 'model.pt'"


def _ours(path: str, /, **arguments: Any) -> Config:
    """A component of this package. ``package`` must come first, since it makes a packed bundle's copy importable."""
    return {"_target_": f"voxmix.{path}", "_requires_": "@package", **arguments}


def _refs(*names: str) -> Config:
    return {name: f"@{name}" for name in names}


def _settings(*names: str) -> Config:
    return {name: f"$@settings.{name}" for name in names}


def _compose(*transforms: Config | str) -> Config:
    return {"_target_": "Compose", "transforms": list(transforms)}


def package() -> Config:
    return {
        "_target_": "voxmix.bundle.guard.require",
        "_requires_": "@initialize",
        "version": __version__,
        "config_format": CONFIG_FORMAT,
    }


def _start() -> Config:
    return {
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "initialize": ["$import os", "$import sys", "$sys.path.insert(0, os.path.abspath(str(@bundle_root)))"],
        "package": package(),
    }


def _network(variant: Variant, architecture: Config, plan: Config) -> Config:
    channels = {"in_channels": plan["in_channels"], "out_channels": plan["out_channels"]}
    if variant.mixer is None:
        return _ours("nets.BaselineUNet", **channels, **architecture)
    return _ours("nets.MixerUNet", **channels, patch_size=plan["patch_size"], **architecture)


def _architecture(variant: Variant) -> list[str]:
    return [name for name in ARCHITECTURE if name in variant.presets["thesis"] and name != "parameter_ratio"]


def _inferer() -> Config:
    mirror = "$@plan.mirror_dims if @settings.mirror else []"
    search = _ours("infer.Search", plan="@plan", mode="$@settings.search", path="@locator_path")
    windows = {"patch_size": "$@plan.patch_size", **_settings("overlap"), "mirror_dims": mirror}
    return _ours("infer.SlidingWindows", **windows, search=search)


def _to_mask() -> list[Config]:
    return [
        _ours("infer.ToScanGridd", plan="@plan"),
        _ours("infer.KeepLargestd", plan="@plan", organs="$@settings.largest_component"),
    ]


def _optimizer(variant: Variant) -> Config:
    common = {"params": "$@network.parameters()", "lr": "$@settings.learning_rate", **_settings("weight_decay")}
    if variant.mixer is None:
        return {"_target_": "torch.optim.SGD", **common, **_settings("momentum"), "nesterov": True}
    betas = "$(@settings.momentum, @settings.beta2)"
    return {"_target_": "torch.optim.AdamW", **common, "betas": betas, "eps": 1e-7, "fused": True}


def _augmentation() -> Config:
    def chance(probability: float) -> str:
        return f"${probability} * @settings.augment"

    return _compose(
        _ours(
            "data.sampling.SamplePatchd",
            patch_size="$@plan.patch_size",
            spacing="$@plan.spacing",
            rotate_prob=chance(0.2),
            degrees=30,
            scale_prob=chance(0.2),
            scale=[0.7, 1.4],
            order="$@settings.warp_order",
        ),
        {"_target_": "RandGaussianNoised", "keys": "image", "prob": chance(0.1), "std": 0.1},
        _ours("data.augment.RandBlurd", prob=chance(0.1), limits=[0.5, 1.0]),
        {"_target_": "RandScaleIntensityd", "keys": "image", "prob": chance(0.15), "factors": 0.25},
        _ours("data.augment.RandContrastd", prob=chance(0.15), limits=[0.75, 1.25]),
        _ours("data.augment.RandLowResolutiond", prob=chance(0.125), limits=[0.5, 1.0]),
        _ours("data.augment.RandGammad", prob=chance(0.1), limits=[0.7, 1.5], negate=True),
        _ours("data.augment.RandGammad", prob=chance(0.3), limits=[0.7, 1.5]),
        _ours("data.augment.RandMirrord", dims="$@plan.mirror_dims", prob=0.5),
    )


def _patches(data: str, transform: str | Config, **arguments: Any) -> Config:
    shared = _settings("batch_size", "foreground_share")
    return _ours("data.patches.PatchDataset", data=data, cache="@cache", transform=transform, **shared, **arguments)


def _train_section() -> Config:
    validation = {
        "_target_": "ValidationHandler",
        "_disabled_": "$not @settings.val_interval",
        "validator": "@validate#evaluator",
        "interval": "$@settings.val_interval",
    }
    return {
        "preprocessing": _augmentation(),
        "dataset": _patches("$@cases.training", "@train#preprocessing", **_settings("seed")),
        "dataloader": _ours("data.patches.PatchLoader", dataset="@train#dataset", **_settings("num_workers")),
        "inferer": {"_target_": "SimpleInferer"},
        "handlers": [
            _ours("train.ClipGradients", max_norm="$@settings.clip_norm"),
            _ours(
                "train.Schedule",
                budget="@budget",
                **_settings("max_steps", "warmup", "seed"),
                power=0.9,
                per_epoch="$@settings.decay_per_epoch",
            ),
            _ours("train.History", monitor="@monitor", log_dir="$@settings.output_dir / 'logs'"),
            _ours(
                "train.Checkpoint",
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
            "prepare_batch": _ours("train.prepare_batch", _mode_="callable"),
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
    return _ours("infer.ScoreCased", plan="@plan", **_settings("tolerance_mm"))


def _evaluator(prefix: str, **arguments: Any) -> Config:
    return _ours(
        "infer.ScanEvaluator",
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


def _validate_section() -> Config:
    return {
        "preprocessing": _compose(
            _ours("infer.LoadImageAsScand"),
            _ours("infer.LoadLabeld", **_settings("repair")),
            _ours("infer.ToPlanGridd", plan="@plan"),
        ),
        "dataset": {"_target_": "Dataset", "data": "$@cases.held_out", "transform": "@validate#preprocessing"},
        "dataloader": _ours("infer.ScanLoader", dataset="@validate#dataset"),
        "inferer": _inferer(),
        "postprocessing": _compose(*_to_mask(), _scoring()),
        "key_metric": {"val_mean_dice": _ours("infer.MeanCaseDice")},
        "handlers": [],
        "evaluator": _evaluator("validate#", key_val_metric="@validate#key_metric", description="validating"),
    }


def train(variant: Variant) -> Config:
    mixing = _refs(*variant.mixing)
    run = dict.fromkeys(RUN) | {"output_dir": f"runs/{variant.name}", "fold": 0, "seed": 0, "keep": "last"}
    run |= {"freeze_encoder": False, "keep_plan": False, "overwrite": False, "checkpoint_minutes": 5, "tolerance_mm": 2}
    preset = dict.fromkeys(name for name in PRESET if name in variant.presets["thesis"])
    network = _network(
        variant,
        mixing | {name: f"$@architecture['{name}']" for name in _architecture(variant)},
        {name: f"$@plan.{name}" for name in ("in_channels", "out_channels", "patch_size")},
    ) | _settings("checkpointing")
    plain_patch = _ours("data.sampling.SamplePatchd", patch_size="$@plan.patch_size", spacing="$@plan.spacing")
    return {
        "bundle_root": ".",
        "variant": variant.name,
        **variant.mixing,
        **run,
        "preset": "thesis",
        **preset,
        "presets": variant.presets,
        "trained": False,
        "stored_plan": {"_target_": PLAN, "_requires_": "@package", **UNTRAINED_PLAN},
        **_start(),
        "settings": _ours("bundle.settings.Settings", **_refs("bundle_root", "preset", "presets", *run, *preset)),
        "budget": _ours("train.Budget", **_settings("max_minutes")),
        "cases": _ours("bundle.cohort.Cohort", **_refs("settings")),
        "plan": _ours(
            "bundle.fitting.choose_plan",
            **_refs("settings", "cases", "trained"),
            data="@train#dataset#data",
            stored="@stored_plan",
        ),
        "cache": _ours("data.cache.Cache", folder="$@cases.cache_dir", plan="@plan", surveyor="$@cases.surveyor"),
        "architecture": _ours("bundle.fitting.fit_architecture", **_refs("settings", "plan"), **mixing),
        "network_def": network,
        "network": _ours(
            "bundle.fitting.start_network", network="@network_def", **_refs("device", "settings", "plan", "variant")
        ),
        "parallel_network": "@network",
        "locator_path": None,
        "loss": _ours(
            "train.DeepSupervision",
            loss=_ours("train.DiceCrossEntropy", smooth=1e-5),
            weights=[4 / 7, 2 / 7] if variant.mixer else [8 / 15, 4 / 15, 2 / 15, 1 / 15],
        ),
        "optimizer": _optimizer(variant),
        "monitor": _ours(
            "train.PatchMonitor",
            **_refs("network", "loss"),
            dataset=_patches("@validate#dataset#data", plain_patch, seed=0),
            batches="$@settings.monitor_batches",
        ),
        "train": _train_section(),
        "validate": _validate_section(),
        "training_run": _ours(
            "bundle.training.TrainingRun",
            **_refs("settings", "cases", "plan", "architecture", "network"),
            trainer="@train#trainer",
            evaluator="@validate#evaluator",
            metric="@validate#key_metric#val_mean_dice",
        ),
        "run": [
            _ours("bundle.training.check_run", **_refs("settings", "cases", "budget")),
            "$torch.manual_seed(@settings.seed)",
            "$@training_run()",
        ],
        "training": "%run",
    }


def evaluate() -> Config:
    save = _ours("infer.SaveImageAsMaskd", output_dir="$@evaluation_run.masks")
    return {
        "output_dir": "evaluation",
        "keep_plan": True,
        "locator_path": _LOCATOR,
        "evaluation_run": _ours("bundle.evaluation.Evaluation", **_refs("settings", "cases", "trained")),
        "validate#dataset#data": "$@evaluation_run.unseen",
        "validate#postprocessing": _compose(*_to_mask(), _scoring(), save),
        "validate#handlers": [_ours("infer.CheckpointLoader", network="@network", path=_WEIGHTS)],
        "run": [
            "$@evaluation_run.require()",
            "$@validate#evaluator.run()",
            "$@evaluation_run.report(@validate#dataset#data, @validate#key_metric#val_mean_dice)",
        ],
        "evaluation": "%run",
    }


def multi_gpu_train() -> Config:
    return {
        "device": _ours("ranks.join"),
        "parallel_network": _ours("ranks.distribute", network="@network"),
        "finalize": [_ours("ranks.leave")],
    }


def inference(variant: Variant) -> Config:
    thesis = variant.presets["thesis"]
    settings = {"dataset_dir": None, "output_dir": "predictions", "overwrite": False, "ensemble": None}
    settings |= {"format": "nifti"}
    settings |= {name: thesis[name] for name in (*INHERITED, "compile")}
    plan = {"in_channels": 1, "out_channels": len(UNTRAINED_PLAN["label_values"]) + 1, **UNTRAINED_PLAN}
    return {
        "bundle_root": ".",
        **settings,
        "trained": False,
        "plan": {"_target_": PLAN, "_requires_": "@package", **UNTRAINED_PLAN},
        "network_def": _network(variant, variant.mixing | {n: thesis[n] for n in _architecture(variant)}, plan),
        **_start(),
        "settings": _ours("bundle.settings.Settings", **_refs("bundle_root", *settings)),
        "network": "$@network_def.to(@device)",
        "locator_path": _LOCATOR,
        "scans": _ours("bundle.prediction.Scans", **_refs("settings", "plan", "trained")),
        "preprocessing": _compose(_ours("infer.LoadImageAsScand"), _ours("infer.ToPlanGridd", plan="@plan")),
        "dataset": {"_target_": "Dataset", "data": "$@scans.pending", "transform": "@preprocessing"},
        "dataloader": _ours("infer.ScanLoader", dataset="@dataset"),
        "inferer": _inferer(),
        "other_members": _ours("bundle.ensemble.AverageEnsembled", **_refs("settings", "plan", "device")),
        "postprocessing": _compose(
            "@other_members", *_to_mask(), _ours("infer.SaveImageAsMaskd", **_settings("output_dir"))
        ),
        "handlers": [_ours("infer.CheckpointLoader", network="@network", path=_WEIGHTS)],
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
