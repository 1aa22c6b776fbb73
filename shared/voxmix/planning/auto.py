"""The preset ``auto``: a recipe chosen from the training cases, the device and the budget, with its reasons."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..bundle.catalog import blank_config
from ..bundle.config import part
from ..bundle.settings import Settings
from ..bundle.table import ARCHITECTURE
from ..dataset.cases import DataSet
from ..dataset.description import scaling_of
from ..dataset.survey import Survey
from ..nets.unets.topology import token_size
from ..transforms.plan import channel_names, usual_sizes
from ..util.names import plain
from ..zoo.networks import SEGMENTERS, Baseline, Network
from ..zoo.variants import Variant
from .cohort import Cohort
from .memory import is_short, memory_limit
from .nnunet_plan import plan_like_nnunet
from .short_plan import THICK, plan_short_run, thinnest_organ, turned_share

#: The short recipe's steps in a minute on a CPU, and how many times as much a GPU does. They are not measured on the
#: spot, so that the same command always chooses the same recipe.
_CPU_STEPS, _GPU_SPEED = 400, 60
#: A scan of more voxels than this repays the training of a locator.
_LARGE_SCAN = 3e6


@dataclass
class Choices:
    """``values`` for the settings that the bundle has, over those of ``start``.

    ``measured`` says that nnU-Net's planner has fitted the patch to the memory, for a network of its own.
    """

    start: Mapping[str, Any]
    values: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    measured: bool = False

    def add(self, reason: str, **values: Any) -> None:
        own = {name: value for name, value in values.items() if name in self.start}
        self.values |= own
        self.reasons |= dict.fromkeys(own, reason)


def choose(settings: Settings) -> Choices | None:
    """Nothing if there are no labelled training cases, which the run then reports."""
    config = settings.config
    budget, cases = config.get("budget"), config.get("cases")
    cases.use_cache()
    cases.surveyor.tick = budget.check_preparation
    if not (data := config.get("train#dataset#data")):
        return None
    chooser = _Chooser(settings, cases, cases.dataset_of(data), torch.device(config.get("device")))
    return chooser.choose() if any(one.organs for one in chooser.surveys) else None


class _Chooser:
    def __init__(self, settings: Settings, cases: Cohort, dataset: DataSet, device: torch.device) -> None:
        written = settings.config.written
        self.settings, self.dataset, self.surveyor = settings, dataset, cases.surveyor
        self.surveys: Sequence[Survey] = cases.surveyor.all(dataset.cases)
        self.variant: Variant = SEGMENTERS[written["variant"]]
        self.gpu, self.memory_gb = device.type != "cpu", memory_limit(settings, device)
        # A trained bundle's preset holds what was chosen for its own data.
        self.choices = Choices(self.variant.presets["auto"] if written["trained"] else settings.preset_values)
        shipped, target = blank_config(written["variant"]), "network_def#_target_"
        self.own_network = part(written, target) != part(shipped, target)
        self.residual = isinstance(self.variant, Baseline) and self.variant.residual
        self.multiple = self.variant.multiple if isinstance(self.variant, Network) and not self.residual else (1, 1, 1)
        self.any_window = not (self.own_network or isinstance(self.variant, Network))
        self.any_window &= written.get("position", "none") in ("none", "relative")
        self.any_window &= settings.layout in (None, "compact")  # an instance norm's statistics depend on the window
        kept = settings.pretraining.plan if settings.keep_plan and settings.pretraining else {}
        self.fixed = {name: kept.get(name) or settings.given.get(name, "auto") for name in ("spacing", "patch_size")}
        self.fixed = {name: value for name, value in self.fixed.items() if value != "auto"}

    def choose(self) -> Choices:
        settings = self.settings
        if self.memory_gb and not is_short(settings) and (self.gpu or not settings.max_minutes):
            self._full_run(self.memory_gb)
        else:
            self._short_run()
        if self.gpu:
            self.choices.add("so that eight cores can feed the GPU", num_workers=8, augment_on_device=True)
        if settings.given.keys() >= {"mirror", "largest_component"}:
            self.choices.add("mirror and largest_component are given, so nothing is left to try", set_aside=0)
        return self.choices

    @property
    def _flat(self) -> bool | None:
        """Whether patches are one slice, unless that is left to the data."""
        if "patch_size" in self.fixed:
            return self.fixed["patch_size"][0] == 1
        if isinstance(self.variant, Network) and not isinstance(self.variant, Baseline):
            return self.multiple[0] == 1
        if record := self.settings.pretraining:
            return record.plan["patch_size"][0] == 1
        return False if self.own_network else None

    def _short_run(self) -> None:
        settings, add = self.settings, self.choices.add
        minutes = settings.max_minutes or settings.epochs * settings.steps_per_epoch / _CPU_STEPS
        minutes = min(minutes, (settings.max_steps or math.inf) / _CPU_STEPS)
        # Four times the work buys about 1.4 times the width, the patch and the steps.
        growth = float(np.clip((minutes * (_GPU_SPEED if self.gpu else 1) / 10) ** 0.25, 0.7, 3))
        budget = f"a run of about {minutes:.3g} minutes on a {'GPU' if self.gpu else 'CPU'}"
        self._short_geometry(growth**1.3, budget)
        start = self.choices.start
        if not isinstance(self.variant, Network):
            times = max(round(growth * 2) / 2, 1)
            widths = {name: np.multiply(start[name], times).astype(int).tolist() for name in start.keys() & _WIDTHS}
            add(f"as wide as {budget} can train", **widths)
            if self.variant.mixer:
                self._slice_mixer(widths["embed_width"])
        elif growth > 2:
            add(f"{budget} can train the published size", **self._published)
        if growth > 1.25:
            add("a longer run would learn its cases by heart", augment=1.0)
        add("it gets furthest in a few thousand steps", **{name: start.get(name) for name in _OPTIMISER})
        share = 0.5 if self.choices.values["patch_size"][0] == 1 else 0.75
        add("these show an organ, and the rest teach what is none", foreground_share=share)
        if all(
            plain(name) != "ct" and not scaling_of(name)
            for name in channel_names(self.surveys, self.dataset.description.channels)
        ):
            add("the scans are not CT, so their brightness depends on the coil", shading=0.6)
        if not (self.gpu or self.own_network) and (settings.layout == "compact" or self.variant.mixer == "conv"):
            add("where the processor has it, this network's steps are a third faster or more", cpu_bfloat16=True)
        if self.any_window:
            add("this network takes any size, and one large window costs less than many", window_scale=3)

    def _slice_mixer(self, width: int) -> None:
        """On a slice, the thesis's tokens of 4×4 pixels leave time for two blocks a stage, the second one shifted."""
        patch, shape = self.choices.values["patch_size"], {"stages", "strides", "heads", "token_size"}
        if patch[0] == 1 and min(patch[1:]) >= 64 and not self.settings.given.keys() & shape:
            widths = [width * halves // 2 for halves in (3, 4, 6)]
            stages = {"token_size": [1, 4, 4], "stages": 3, "embed_width": widths[0], "width": widths, "window": 6}
            self.choices.add("large tokens and three stages suit a slice", **stages)

    def _short_geometry(self, size: float, budget: str) -> None:
        add, cases = self.choices.add, self.dataset.cases
        drawn = [case for case, survey in zip(cases, self.surveys, strict=True) if survey.organs]
        thinnest = thinnest_organ(case.read_label() for case in drawn[:: math.ceil(len(drawn) / 8)])
        options: dict[str, Any] = {"flat": self._flat, "spacing": self.fixed.get("spacing"), "multiple": self.multiple}
        plan = plan_short_run(self.surveys, thinnest, size, **options)
        patch = self.fixed.get("patch_size", plan.patch_size)
        size_mm, extent_mm = usual_sizes(self.surveys)
        add(
            f"the scans have {_sides(plan.native)} mm; the thinnest organ is {thinnest:.0f} mm wide, and all organs "
            f"span {extent_mm.max():.0f} mm",
            spacing=plan.spacing,
        )
        add(f"what {budget} affords, shaped like the organs", patch_size=patch, batch_size=plan.batch_size, slices=1)
        thick = plan.spacing[0] >= THICK * max(plan.spacing[1:])
        if thick:
            why = f"the slices are {plan.spacing[0] / max(plan.spacing[1:]):.1f} times as thick as the pixels"
            add(why, in_plane=True, own_slices=patch[0] == 1)
        if (turned := turned_share(self.surveys)) > 0.05:
            add(f"in {turned:.0%} of the cases the organs lie over 45° from the usual way", full_turn=0.3)
        if np.prod(size_mm) / np.prod(plan.spacing) < _LARGE_SCAN:
            add("the scans are small enough to be searched whole", locator_steps=0)

    def _full_run(self, memory_gb: float) -> None:
        add, thesis = self.choices.add, self.variant.presets["thesis"]
        classes = len({organ.value for one in self.surveys for organ in one.organs}) + 1
        plan = plan_like_nnunet(self.surveys, len(self.surveys[0].has_air), classes, memory_gb, self.residual)
        spacing, patch, batch = self.fixed.get("spacing", plan.spacing), plan.patch_size, plan.batch_size
        slices = min(patch[0], 16)
        patch = [max(round(side / step), 1) * step for side, step in zip(patch, self.multiple, strict=True)]
        if self._flat:  # as many slices as the block had, in all
            patch, batch = [1, *patch[1:]], batch * slices
        patch = self.fixed.get("patch_size", patch)
        planner = f"nnU-Net's {plan.planner}" if self.residual else "nnU-Net"
        planned = f"as {planner} plans {memory_gb:g} GB for scans of {_sides(plan.median_shape)} voxels"
        add(planned, spacing=spacing, patch_size=patch, batch_size=batch, batch_dice=plan.batch_dice, slices=1)
        add("nnU-Net's length, sampling and augmentation", **_NNUNET, mirror_axes=thesis["mirror_axes"])
        if max(patch) > 3 * patch[0]:
            add("the patch is over three times as wide as deep", in_plane=True, full_turn=1.0)
        if plan.nonzero and "normalise" not in thesis:  # where it is, the task or the user decides
            add("margins of zeros are over a quarter of a scan", normalise="nonzero")
        add("the published size", **self._published)
        add("Muon has been tried in short runs only", muon=False)
        if "beta2" not in thesis:
            add("nnU-Net's network and optimiser", **_NNUNET_SGD, layout="planned", stages="auto")
            given = self.settings.given
            changed = self.own_network or given.keys() & {"pretrained", "batch_size", "width", "depth", "stages"}
            self.choices.measured = not changed and given.get("layout", "planned") == "planned"
            if len(plan.strides) > 1 and not (self.fixed or given.get("stages", "auto") != "auto"):
                add(planned, strides=plan.strides, kernels=plan.kernels)
        elif isinstance(self.variant, Baseline):
            add("its published recipe", **{name: thesis[name] for name in _PUBLISHED_RECIPE})
        else:
            add("AdamW at a rate that large networks bear", learning_rate=3e-4, warmup=0.02, beta2=0.999)
            add("twice as large along a long side of the patch", token_size=token_size(spacing, patch, long_from=96))

    @property
    def _published(self) -> dict[str, Any]:
        fitted = ("stages", "token_size", "strides", "kernels", "layout", "ablate")
        thesis = self.variant.presets["thesis"]
        return {name: thesis[name] for name in ARCHITECTURE if name in thesis and name not in fitted}


_WIDTHS = {"width", "embed_width"}
_OPTIMISER = ("muon", "learning_rate", "weight_decay")
_PUBLISHED_RECIPE = (
    "learning_rate",
    "weight_decay",
    "beta2",
    "warmup",
    "decay_per_epoch",
    "clip_norm",
    "checkpointing",
)
_NNUNET: dict[str, Any] = {
    "max_epochs": 1000,
    "steps_per_epoch": 250,
    "foreground_share": 0.33,
    "augment": 1.0,
    "warp_prob": 0.2,
}
_NNUNET |= {"scale_range": [0.7, 1.4], "monitor_batches": 50, "locator_steps": 3000, "background_logit": 0}
_NNUNET_SGD = {"learning_rate": 1e-2, "momentum": 0.99, "weight_decay": 3e-5, "clip_norm": 12}
_NNUNET_SGD |= {"warmup": 0, "decay_per_epoch": True}


def _sides(triple: Sequence[float]) -> str:
    return "×".join(f"{side:.3g}" for side in triple)
