"""The template of every bundle's configs: training is here, and prediction comes from ``prediction_template``."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..config.settings import ARCHITECTURE, DEFAULTS, PRESET, RUN
from ..config.trained import DATA_LISTS, differences
from ..config.tree import Tree
from .components import REGIONS, network_def, ours, refs, start, stock, with_checksums
from .networks import Baseline, Network
from .prediction_template import evaluate, inference, validate_section
from .variants import Variant, short_run

#: Settings that the planner decides even where its short run has the thesis's value.
_PLANNED = {"max_epochs", "batch_size", "spacing", "own_slices", "in_plane", "full_turn", "shading", "batch_dice"}
_PLANNED |= {"warmup", "cpu_bfloat16", "augment_on_device", "slices", "mirror", "suv_scale", "fill_ignored", "compile"}
_PLANNED |= {"local_shading", "appearance", "foreign_bodies"}
#: Settings in which all of the planner's recipes differ from the thesis's in the same way.
_NOT_PLANNED = ("patch_voxels", "warp_order")
#: MedNeXt's authors raise AdamW's eps, because a smaller one can give NaN in float16.
_PUBLISHED_OPTIMIZERS = {"mednext": {"eps": "$1e-7 if @muon else 1e-4"}}
_HOW_TO_EDIT = "Edit any value here, or give it as a flag. 'presets' may replace the values that you leave as they are."
ABOUT_PRESETS = (
    "Where each preset differs from the values above. A value that you edit above, or give as a flag, wins over them. "
    "'auto' is decided from the data."
)


def configs(variant: Variant) -> dict[str, Tree]:
    return {
        "train": train(variant),
        "inference": inference(variant),
        "evaluate": evaluate(),
        "multi_gpu_train": multi_gpu_train(),
    }


def train(variant: Variant) -> Tree:
    thesis, cpu = variant.presets["thesis"], variant.presets["cpu"]
    presets = {"thesis": {}, "cpu": differences(cpu, thesis), "auto": _auto_preset(variant)}
    architecture = [name for name in ARCHITECTURE if name in thesis]
    shape = {"in_channels": "$@plan.in_channels", "out_channels": "$@plan.out_channels", "patch_size": "@patch_size"}
    network = network_def(variant, "recipe", shape, refs(*variant.mixing, *architecture), "$@ablate is True")
    planner = {"family": variant.family, "organs": len(variant.organs)}
    plain_patch = ours("SamplePatchd", **refs("patch_size", "spacing"))
    return with_checksums({
        "_desc_": f"{variant.name}: {variant.change}. {_HOW_TO_EDIT}",
        "variant": variant.name,
        **variant.mixing,
        **{name: thesis[name] for name in architecture},
        "network_def": network | refs(*{"checkpointing"} & thesis.keys()),
        **{name: thesis[name] for name in PRESET if name in thesis and name not in architecture},
        "preset": "auto" if isinstance(variant, Baseline) else "thesis",
        "presets": {"_desc_": ABOUT_PRESETS, **presets},
        **run_settings(variant.name, RUN),
        "loss": _loss(variant),
        "optimizer": optimizer("AdamW" if "beta2" in thesis else "SGD") | _PUBLISHED_OPTIMIZERS.get(variant.name, {}),
        "train": train_section(variant),
        "validate": validate_section(),
        "monitor": ours(
            "PatchMonitor",
            "Scores a few held-out patches after each epoch, for the learning curve.",
            "recipe",
            **refs("network", "loss"),
            batches="@monitor_batches",
            dataset=_patches(variant, "@validate#dataset#data", plain_patch, seed=0),
        ),
        "trained_locator": None,
        **machinery(planner | ({"multiple": list(variant.multiple)} if isinstance(variant, Network) else {})),
    })  # fmt: skip


def _auto_preset(variant: Variant) -> Tree:
    thesis = variant.presets["thesis"]
    short = differences(short_run(variant.family, variant.presets["cpu"]), thesis)
    planned = {*short, *_PLANNED} - {*_NOT_PLANNED}
    planned |= {"normalise"} if "task" not in thesis else set()
    planned |= {"mixer": {"window"}, "unet": {"window_scale"}}.get(variant.family, set())
    return {name: "auto" if name in planned else short[name] for name in thesis if name in {*planned, *short}}


def run_settings(name: str, settings: Iterable[str]) -> Tree:
    return {"bundle_root": ".", **{key: DEFAULTS[key] for key in settings}, "output_dir": f"runs/{name}"}


def machinery(planner: Mapping[str, Any]) -> Tree:
    """The ids at the end of ``train.json``, which few users change."""
    about_planner = "The kind of network, how many organs it is built for without data, and what its sides divide by."
    about_recipe = "Applies the preset and decides each 'auto'. From here on, @name gives the value that will run."
    about_network = "The network on its device, with its starting weights."
    return {
        "trained": False,
        "stored_plan": None,
        "planner": {"_desc_": about_planner, **planner},
        **start(),
        "recipe": ours("bind_recipe", about_recipe, "package", **refs("workflow")),
        "settings": "$@recipe.settings",
        "plan": "$@recipe.plan",
        "cases": "$@recipe.cases",
        "cache": "$@recipe.cache",
        "budget": ours("Budget", "", "recipe", **refs("max_minutes")),
        "network": ours("start_network", about_network, "recipe", **refs("recipe", "device"), network="@network_def"),
        "parallel_network": "@network",
        "run": [ours("train", "", "package", **refs("workflow"))],
        "training": "%run",
    }


def _loss(variant: Variant) -> Tree:
    weights = [4 / 7, 2 / 7] if variant.mixer else [8 / 15, 4 / 15, 2 / 15, 1 / 15]
    return ours(
        "DeepSupervision",
        "The inner loss on each of the network's heads, by these weights. One of MONAI's can take its place.",
        "recipe",
        loss=ours("DiceCrossEntropy", smooth=1e-5, regions=REGIONS, **refs("batch_dice")),
        weights=list(variant.weights) if isinstance(variant, Network) else weights,
    )


def optimizer(kind: str) -> Tree:
    arguments: Tree = {"momentum": "@momentum", "nesterov": True}
    if kind == "AdamW":
        arguments = {"betas": ["@momentum", "@beta2"], "eps": 1e-7, "fused": True}
    about = f"torch.optim.{kind} with these arguments, or Muon if that setting is on."
    common = {"params": "$@network.parameters()", "lr": "@learning_rate", **refs("weight_decay")}
    return ours("make_optimizer", about, "recipe", kind=kind, **refs("muon"), **common, **arguments)


def _augmentation() -> list[Tree]:
    def chance(probability: float | str) -> str:
        return f"${probability} * @augment"

    return [
        _sample_patch(
            rotate_prob=chance("@warp_prob"), degrees=30, scale_prob=chance("@warp_prob"), scale="@scale_range"
        ),
        stock("RandGaussianNoised", keys="image", prob=chance(0.1), std=0.1),
        ours("RandBlurd", prob=chance(0.1), limits=[0.5, 1.0]),
        stock("RandScaleIntensityd", keys="image", prob=chance(0.15), factors=0.25),
        ours("RandContrastd", prob=chance(0.15), limits=[0.75, 1.25]),
        ours("RandLowResolutiond", prob=chance(0.125), limits=[0.5, 1.0]),
        ours("RandGammad", prob=chance(0.1), limits=[0.7, 1.5], negate=True),
        ours("RandGammad", prob=chance(0.3), limits=[0.7, 1.5]),
        ours("RandMirrord", dims="$@plan.mirror_dims", prob=0.5),
    ]


def _task_augmentation() -> list[Tree]:
    def chance(name: str) -> str:
        return f"$min(@{name}_prob * @augment, 1)"

    return [
        _sample_patch(rotate_prob=chance("rotate")),
        stock(
            "RandAffined",
            _disabled_="$not @affine_prob",
            keys=["image", "label"],
            mode=["bilinear", "nearest"],
            padding_mode="zeros",
            prob=chance("affine"),
            rotate_range=[math.pi, 0, 0],
            scale_range=[0, 0.3, 0.3],
        ),
        stock("RandScaleIntensityd", keys="image", prob=chance("scale_intensity"), factors=0.1),
        stock("RandShiftIntensityd", keys="image", prob=chance("shift_intensity"), offsets=0.1),
        ours("RandMirrord", dims="$@plan.mirror_dims", prob="@flip_prob"),
    ]


def _sample_patch(**warp: Any) -> Tree:
    options = {"order": "@warp_order", **refs("in_plane", "full_turn")}
    return ours("SamplePatchd", **refs("patch_size", "spacing"), **warp, **options)


def _patches(variant: Variant, data: str, transform: str | Tree, **arguments: Any) -> Tree:
    thesis, sampling = variant.presets["thesis"], refs("batch_size", "foreground_share")
    if "slices" in thesis:
        sampling["batch_size"] = "$@batch_size * @slices"
    if "task" in thesis:  # a batch of two cannot hold a task's 2:1
        sampling["exact_share"] = "$bool(@task)"
    return ours("PatchDataset", "", "recipe", data=data, **refs("cache"), **sampling, **arguments, transform=transform)


def train_section(variant: Variant) -> Tree:
    steps = _task_augmentation() if "task" in variant.presets["thesis"] else _augmentation()
    steps.append(ours("RandForeignBodyd", _disabled_="$not @foreign_bodies", prob="@foreign_bodies"))
    steps.append(ours("RandAppearanced", _disabled_="$not @appearance", prob="@appearance", **refs("in_plane")))
    steps.append(
        ours("RandShadingd", _disabled_="$not @shading", prob=0.5, strength="@shading", local="@local_shading")
    )
    schedule = {**refs("budget", "max_steps", "warmup", "seed"), "power": 0.9, "per_epoch": "@decay_per_epoch"}
    validation = {"_disabled_": "$not @val_interval", "validator": "@validate#evaluator", "interval": "@val_interval"}
    checkpoints = {"folder": "$@settings.output_dir / 'checkpoints'", "minutes": "@checkpoint_minutes"}
    about = "Cuts a patch from a prepared case and augments it. MONAI's dictionary transforms fit in."
    return {
        "preprocessing": stock("Compose", about, "recipe", transforms=steps),
        "dataset": _patches(variant, DATA_LISTS["train"], "@train#preprocessing", **refs("seed")),
        "dataloader": ours(
            "PatchLoader",
            dataset="@train#dataset",
            **refs("num_workers"),
            device="$@device if @augment_on_device else None",
        ),
        "inferer": ours("StepInferer", "", "recipe", **refs("cpu_bfloat16")),
        "handlers": [
            ours("ClipGradients", "", "recipe", max_norm="@clip_norm"),
            ours("Schedule", **schedule),
            ours("History", **refs("monitor"), log_dir="$@settings.output_dir / 'logs'"),
            ours("Checkpoint", **refs("network"), **checkpoints),
            stock("ValidationHandler", **validation),
        ],
        "trainer": stock(
            "SupervisedTrainer",
            "MONAI's trainer. The handlers clip the gradients, set the rate, keep the history and save checkpoints.",
            "recipe",
            **refs("device"),
            max_epochs="$@settings.epochs",
            epoch_length="@steps_per_epoch",
            train_data_loader="@train#dataloader",
            network="@parallel_network",
            optimizer="@optimizer",
            inferer="@train#inferer",
            train_handlers="@train#handlers",
            amp="$@amp and torch.device(@device).type == 'cuda'",
            non_blocking=True,
            optim_set_to_none=True,
            decollate=False,
            amp_kwargs={"dtype": "$getattr(torch, @amp_dtype)"},
            prepare_batch=ours("prepare_batch", _mode_="callable"),
            loss_function=ours("for_any_batch", **refs("loss")),
        ),
    }


def multi_gpu_train() -> Tree:
    return {
        "device": ours("join_ranks", "", "package"),
        "parallel_network": ours("distribute", **refs("network")),
        "finalize": [ours("leave_ranks", "", "package")],
    }
