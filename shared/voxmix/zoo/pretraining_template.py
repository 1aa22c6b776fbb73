"""The configs of ``swin_unetr_pretrain``. What it shares with the other bundles comes from their template."""

from typing import Any

from ..config.settings import ARCHITECTURE, MIXING, RUN
from ..config.trained import DATA_LISTS, plan_component
from ..config.tree import Tree
from . import template
from .components import ours, refs, stock, with_checksums
from .networks import NETWORKS, PRETRAINER, PRETRAINER_ABOUT, PRETRAINER_PLAN
from .prediction_template import evaluation_overlay, inference

_TUNED = NETWORKS["swin_unetr"]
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
_FOR_LABELS = ("freeze_encoder", "repair", "tolerance_mm", "splits", "memory_gb", "dry_run", "unlabelled")


def configs() -> dict[str, Tree]:
    architecture = {name: value for name, value in _TUNED.thesis.items() if name in ARCHITECTURE}
    untrained = {"architecture": architecture, "in_channels": 1, "patch_size": "@plan#patch_size"}
    network = _network("package", _PAPER["encoder"], _PAPER["skips"], **untrained)
    return {
        "train": _train(),
        # It describes the network for MONAI's tools. Running it says how to get a model that segments.
        "inference": inference(_TUNED, plan=plan_component(PRETRAINER_PLAN), network_def=network),
        "evaluate": evaluation_overlay("evaluate_encoder", {}),
        "multi_gpu_train": template.multi_gpu_train(),
    }


def _network(needs: str, name: str, skips: Any, **encoder: Any) -> Tree:
    about = "The encoder, with a head for each of the three tasks."
    built = ours("build_encoder", name=name, **encoder)
    return ours("PretextNetwork", about, needs, in_channels=encoder["in_channels"], skips=skips, encoder=built)


def _views(section: str, seed: Any) -> Tree:
    source = {"data": DATA_LISTS[section], "cache": "@cache", "transform": f"@{section}#preprocessing"}
    keys = ["image", "original", "turns", "cut"]
    return ours("PatchDataset", "", "recipe", **source, **refs("batch_size"), foreground_share=1, seed=seed, keys=keys)


def _train() -> Tree:
    section = template.train_section(_TUNED)
    clip, schedule, history, checkpoint, _ = section["handlers"]
    views = [
        ours("CropInsided", **refs("patch_size")),
        ours("TwoTurnedViewsd"),
        ours("CutOutd", share="@cutout", sides=[0.05, 0.25]),
    ]
    encoder = {"architecture": "$@recipe.architecture", "in_channels": "$@plan.in_channels"}
    encoder |= refs(*MIXING, "patch_size", "checkpointing")
    optimizer = {key: value for key, value in template.optimizer("AdamW").items() if key != "muon"}
    return with_checksums({
        "_desc_": f"{PRETRAINER}: {PRETRAINER_ABOUT}. What is null is as in the encoder's own bundle.",
        "variant": PRETRAINER,
        **dict.fromkeys([*MIXING, *ARCHITECTURE]),
        "network_def": _network("recipe", "@encoder", "@skips", **encoder),
        **_PAPER,
        "preset": "thesis",
        "presets": {"_desc_": template.ABOUT_PRESETS, "thesis": {}, "cpu": _CPU, "auto": _CPU},
        **template.run_settings(PRETRAINER, [name for name in RUN if name not in _FOR_LABELS]),
        "loss": ours(
            "PretextLoss", "The weighted sum of the tasks' losses.", "recipe",
            **refs("temperature"), inpainting=1, rotation=1, contrast=1,
        ),
        "optimizer": optimizer | {"_desc_": "torch.optim.AdamW with these arguments."},
        "train": section | {
            "preprocessing": stock("Compose", "Two turned views of a crop, with holes.", "recipe", transforms=views),
            "dataset": _views("train", "@seed"),
            "dataloader": ours("PatchLoader", dataset="@train#dataset", **refs("num_workers")),
            "inferer": stock("SimpleInferer"),
            "handlers": [
                clip,
                {key: value for key, value in schedule.items() if key not in ("power", "per_epoch")} | {"cosine": True},
                history | {"shown": ["val_rotation_accuracy", "held-out rotation accuracy"]},
                checkpoint | {"best": "val_inpainting", "lowest": True},
            ],
            "trainer": section["trainer"] | {"prepare_batch": ours("prepare_views", _mode_="callable")},
        },
        "validate": {"preprocessing": "@train#preprocessing", "dataset": _views("validate", 0)},
        "monitor": ours(
            "PretextMonitor", "", "recipe",
            **refs("network", "loss"), dataset="@validate#dataset", batches="@monitor_batches",
        ),
        **template.machinery({"family": "encoder", "organs": 1}),
    })  # fmt: skip
