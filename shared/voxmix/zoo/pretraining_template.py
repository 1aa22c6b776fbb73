"""The configs of ``swin_unetr_pretrain``. What it shares with the other bundles comes from their template."""

from typing import Any

from ..bundle.config import Config, plan_component
from ..bundle.table import ARCHITECTURE, MIXING, RUN
from ..training.pretext import VIEW_KEYS
from . import template
from .networks import NETWORKS, PRETRAINER, PRETRAINER_ABOUT, PRETRAINER_PLAN
from .template import compose, from_settings, ours, refs

NAME, ABOUT, UNTRAINED_PLAN = PRETRAINER, PRETRAINER_ABOUT, PRETRAINER_PLAN
_TUNED = NETWORKS["swin_unetr"]
_PLAN = plan_component(UNTRAINED_PLAN)

_PAPER: dict[str, Any] = {
    "encoder": "swin_unetr", "cutout": 0.3, "temperature": 0.5, "skips": False,
    "max_epochs": 180, "steps_per_epoch": 250, "batch_size": 4,
    "learning_rate": 4e-4, "weight_decay": 0.1, "momentum": 0.9, "beta2": 0.999, "warmup": 0.0111, "clip_norm": 1.0,
    "amp": True, "amp_dtype": "float16", "compile": False, "checkpointing": False,
    "spacing": "auto", "patch_size": [96, 96, 96], "patch_voxels": 96**3, "ct_window": [-1000, 1000],
    "monitor_batches": 50, "num_workers": 8,
}  # fmt: skip
_CPU = {
    "skips": True, "max_epochs": 15, "steps_per_epoch": 100, "learning_rate": 2e-3, "beta2": 0.95, "warmup": 0.03,
    "patch_size": "auto", "patch_voxels": 32**3, "monitor_batches": 16, "num_workers": 0,
}  # fmt: skip
PRESETS = {"thesis": _PAPER, "cpu": _PAPER | _CPU}


def _network(values: Config, **encoder: Any) -> Config:
    built = ours("planning.encoders.build_encoder", name=values["encoder"], **encoder)
    return ours("nets.pretext.PretextNetwork", encoder=built, in_channels=encoder["in_channels"], skips=values["skips"])


def _views(data: str, transform: str, seed: Any) -> Config:
    return ours(
        "transforms.patches.PatchDataset",
        data=data,
        cache="@cache",
        transform=transform,
        **from_settings("batch_size"),
        foreground_share=1,
        seed=seed,
        keys=list(VIEW_KEYS),
    )


def train() -> Config:
    base = template.train(_TUNED)
    for_labels = ("freeze_encoder", "repair", "tolerance_mm", "splits", "memory_gb", "dry_run")
    run = [name for name in RUN if name not in for_labels]
    clip, schedule, history, checkpoint, _ = base["train"]["handlers"]
    prepare = ours("training.pretext.prepare_views", _mode_="callable")
    return {
        "variant": NAME,
        **dict.fromkeys(MIXING),
        "network_def": _network(
            from_settings("encoder", "skips"),
            **refs("architecture", *MIXING),
            in_channels="$@plan.in_channels",
            patch_size="$@plan.patch_size",
            **from_settings("checkpointing"),
        ),
        "loss": ours("training.pretext.PretextLoss", **from_settings("temperature"), inpainting=1, rotation=1, contrast=1),
        "optimizer": base["optimizer"],
        **template.settings_section(NAME, run, [*_PAPER, *ARCHITECTURE], PRESETS),
        "trained": False,
        "stored_plan": _PLAN,
        **{name: base[name] for name in ("device", "initialize", "package")},
        "budget": base["budget"],
        "cases": ours("planning.unlabelled.UnlabelledCohort", **refs("settings")),
        "plan": ours(
            "training.pretraining.choose_plan",
            **refs("settings", "cases", "trained"),
            data="@train#dataset#data",
            stored="@stored_plan",
        ),
        "cache": base["cache"],
        "architecture": ours("planning.encoders.fit_encoder", **refs("settings", "plan", *MIXING)),
        "network": ours(
            "training.pretraining.start_network", network="@network_def", **refs("device", "settings", "plan")
        ),
        "parallel_network": "@network",
        "monitor": ours(
            "training.pretext.PretextMonitor",
            **refs("network", "loss"),
            dataset="@validate#dataset",
            batches="$@settings.monitor_batches",
        ),
        "train": base["train"] | {
            "preprocessing": compose(
                ours("training.pretext.CropInsided", patch_size="$@plan.patch_size"),
                ours("training.pretext.TwoTurnedViewsd"),
                ours("training.pretext.CutOutd", share="$@settings.cutout", sides=[0.05, 0.25]),
            ),
            "dataset": _views("$@cases.training", "@train#preprocessing", "$@settings.seed"),
            "handlers": [
                clip,
                {key: value for key, value in schedule.items() if key not in ("power", "per_epoch")} | {"cosine": True},
                history | {"shown": ["val_rotation_accuracy", "held-out rotation accuracy"]},
                checkpoint | {"best": "val_inpainting", "lowest": True},
            ],
            "trainer": base["train"]["trainer"] | {"prepare_batch": prepare},
        },
        "validate": {
            "preprocessing": "@train#preprocessing",
            "dataset": _views("$@cases.held_out", "@validate#preprocessing", 0),
        },
        "training_run": ours(
            "training.pretraining.PretrainingRun",
            **refs("settings", "cases", "plan", "architecture", "network"),
            trainer="@train#trainer",
        ),
        "run": base["run"],
        "training": "%run",
    }  # fmt: skip


def evaluate() -> Config:
    return {
        "output_dir": "evaluation",
        "keep_plan": True,
        "evaluation_run": ours("training.pretraining.PretextEvaluation", **refs("settings", "cases", "trained")),
        "validate#dataset#data": "$@evaluation_run.unseen",
        "run": ["$@evaluation_run.require(@plan)", "$@evaluation_run(@monitor, @device)"],
        "evaluation": "%run",
    }


def inference() -> Config:
    """It describes the network for MONAI's tools. Running it says how to get a model that segments."""
    architecture = {name: value for name, value in _TUNED.thesis.items() if name in ARCHITECTURE}
    config = template.inference(_TUNED)
    return config | {
        "plan": _PLAN,
        "network_def": _network(_PAPER, architecture=architecture, in_channels=1, patch_size=_PAPER["patch_size"]),
        "run": [ours("training.pretraining.refuse_prediction", **refs("settings", "trained"))],
    }
