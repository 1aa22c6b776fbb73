"""The preset ``auto``: a recipe chosen from the training cases, the device and the budget, with its reasons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..bundle.catalog import read_config
from ..config.settings import ARCHITECTURE
from ..dataset.cases import DataSet
from ..dataset.channels import SUV
from ..dataset.check import label_names
from ..dataset.description import scaling_of
from ..dataset.survey import Survey
from ..nets.hardware import has_bfloat16, has_compiler
from ..nets.unets.nnunet import token_size
from ..util.names import modality_of, plain
from .label_kinds import coarsest_spacing, possible_lesions
from .memory import is_short, memory_limit
from .nnunet_plan import plan_like_nnunet
from .preprocessing import axis_order, channel_names, channel_units, target_spacing, usual_sizes
from .request import Request, preset_values
from .short_plan import THICK, plan_short_run, thinnest_organ, turned_share

#: The short recipe's steps in a minute on a CPU, and how many times as much a GPU does. They are not measured on the
#: spot, so that the same command always chooses the same recipe.
_CPU_STEPS, _GPU_SPEED = 400, 60
#: The minutes from which a run on a CPU gains more from compiling than that takes: 3% of each step, for a minute.
_COMPILING_PAYS = 60
#: So many cases would include a turned one, if one scan in ten were.
_SHOWS_ORIENTATION = 40
#: A patch that is narrower than this has no room for a surface coil's steep gain, or for an object beside the organ.
#: It also shows too few landmarks to know the organ by under another contrast.
_WIDE_PATCH_MM = 64
#: A scan of more voxels than this repays the training of a locator.
_LARGE_SCAN = 3e6
_NNUNET_RUN: dict[str, Any] = {
    "max_epochs": 1000,
    "steps_per_epoch": 250,
    "foreground_share": 0.33,
    "augment": 1.0,
    "warp_prob": 0.2,
    "scale_range": [0.7, 1.4],
    "monitor_batches": 50,
    "locator_steps": 3000,
    "background_logit": 0,
}
_NNUNET_SGD = {"learning_rate": 1e-2, "momentum": 0.99, "weight_decay": 3e-5, "clip_norm": 12}
_NNUNET_SGD |= {"warmup": 0, "decay_per_epoch": True}
_FOR_LESIONS = "larger voxels could erase the smallest lesions of the training labels"
_PUBLISHED_RECIPE = "learning_rate weight_decay beta2 warmup decay_per_epoch clip_norm checkpointing"


@dataclass
class Choices:
    """The planner's value for each setting that it has decided, and its reason.

    Attributes:
        fits_memory: whether nnU-Net's planner has fitted the patch to the memory, for a network of its own.
    """

    values: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    fits_memory: bool = False


def choose(request: Request, dataset: DataSet, surveys: Sequence[Survey], device: torch.device) -> Choices:
    """Decide the request's undecided settings for these training cases, of which some must show an organ."""
    planner, settings = _Planner(request, dataset, surveys, device), request.settings
    memory_gb = memory_limit(settings, device)
    if memory_gb and not is_short(settings) and (planner.on_gpu or not settings.max_minutes):
        planner.plan_full_run(memory_gb)
    else:
        planner.plan_short_run()
    if SUV in channel_units(dataset.description, surveys) and not request.begun_earlier:
        planner.decide("the PET is in SUV, which means the same in every scan", suv_scale=True)
    if planner.on_gpu:
        planner.decide("so that eight cores can feed the GPU", num_workers=8, augment_on_device=True)
        if is_short(settings) and planner.takes_slices and request.has_todays_rules:
            planner.decide("workers augment a few slices sooner than a GPU can be told to", augment_on_device=False)
    if any(survey.ignored for survey in surveys) and request.has_todays_rules:
        planner.decide("some voxels have no label, so the network's own masks fill them in", fill_ignored=True)
    if not request.left_to_trial:
        planner.decide("mirror and largest_component are given, so nothing is left to try", set_aside=0)
    return planner.choices


def choose_as_trained(request: Request) -> Choices:
    """Without labelled cases to go by, a bundle is adapted with the recipe that it was trained with."""
    assert request.pretrained and request.settings.pretrained
    ran = read_config(request.settings.pretrained, "inference") | request.pretrained.identity
    values = {name: ran[name] for name in request.undecided & ran.keys() - {"max_epochs"}}
    return Choices(values, dict.fromkeys(values, "as the pretrained bundle was trained"))


class _Planner:
    def __init__(self, request: Request, dataset: DataSet, surveys: Sequence[Survey], device: torch.device) -> None:
        self.request, self.settings, self.dataset, self.surveys = request, request.settings, dataset, surveys
        self.family, self.on_gpu, self.choices = request.family, device.type == "cuda", Choices()
        self.thesis = preset_values(request.config, "thesis")
        self.is_users_network = "network_def#_target_" in request.config.changed
        self.multiple = request.multiple if request.multiple and self.family != "resenc" else [1, 1, 1]
        kept = request.pretrained.plan if self.settings.keep_plan and request.pretrained else {}
        geometry = {
            name: self.settings.values[name] for name in ("spacing", "patch_size") if name not in request.undecided
        }
        #: The spacing and the patch, where they are not the planner's to choose.
        self.fixed = geometry | {name: kept[name] for name in ("spacing", "patch_size") if kept}
        self.order = axis_order(surveys, request.begun_earlier)
        #: The largest voxel that erases no lesion.
        self.coarsest = [math.inf] * 3
        if dataset.cases[0].label.name and not request.begun_earlier:
            labels = label_names(dataset, surveys)
            self.coarsest = coarsest_spacing(labels, surveys, target_spacing(surveys))[self.order].tolist()

    def decide(self, reason: str, **values: Any) -> None:
        undecided = {name: value for name, value in values.items() if name in self.request.undecided}
        self.choices.values |= undecided
        self.choices.reasons |= dict.fromkeys(undecided, reason)

    def _is_set(self, *names: str) -> bool:
        """Whether the user or the config has taken any of these settings out of the planner's hands."""
        request = self.request
        return any(name in request.given or name in request.defaults.keys() - request.undecided for name in names)

    @property
    def _flat(self) -> bool | None:
        """Whether patches are one slice, unless that is left to the data."""
        if "patch_size" in self.fixed:
            return self.fixed["patch_size"][0] == 1
        if self.family == "published":
            return self.multiple[0] == 1
        if self.request.inherited:
            return self.request.pretrained.plan["patch_size"][0] == 1  # type: ignore[union-attr]
        return False if self.is_users_network else None

    @property
    def takes_slices(self) -> bool:
        """Whether the patch that has been given or chosen is one slice."""
        return (self.choices.values | self.fixed)["patch_size"][0] == 1

    def plan_short_run(self) -> None:
        settings, decide, start = self.settings, self.decide, self.request.defaults
        minutes = settings.max_minutes or settings.epochs * settings.steps_per_epoch / _CPU_STEPS
        minutes = min(minutes, (settings.max_steps or math.inf) / _CPU_STEPS)
        # Four times the work buys about 1.4 times the width, the patch and the steps.
        growth = float(np.clip((minutes * (_GPU_SPEED if self.on_gpu else 1) / 10) ** 0.25, 0.7, 3))
        budget = f"a run of about {minutes:.3g} minutes on a {'GPU' if self.on_gpu else 'CPU'}"
        patch = self._plan_short_geometry(growth**1.3, budget)
        is_thesis_variant = self.family in ("mixer", "unet")
        if is_thesis_variant:
            times = max(round(growth * 2) / 2, 1)
            names = [name for name in ("embed_width", "width") if name in start]
            widths = {name: np.multiply(start[name], times).astype(int).tolist() for name in names}
            decide(f"as wide as {budget} can train", **widths)
            side = math.sqrt(math.prod(patch)) if self.request.has_todays_rules else min(patch[1:])
            if self.family == "mixer" and patch[0] == 1 and side >= 64:
                self._plan_mixer_for_slices(widths["embed_width"])
        elif growth > 2:
            decide(f"{budget} can train the published size", **self._published_size)
        if growth > 1.25:
            decide("a longer run would learn its cases by heart", augment=1.0)
        optimiser = {name: start[name] for name in ("muon", "learning_rate", "weight_decay")}
        decide("it gets furthest in a few thousand steps", **optimiser)
        why = "this share of the patches is centred on an organ; the rest show the background"
        decide(why, foreground_share=0.5 if patch[0] == 1 else 0.75)
        channels = channel_names(self.surveys, self.dataset.description.channels)
        has_pet = "PET" in map(modality_of, channels) and not self.request.begun_earlier
        has_ct = "CT" in map(modality_of, channels) and self.request.has_todays_rules
        if not (has_pet or has_ct) and all(plain(name) != "ct" and not scaling_of(name) for name in channels):
            self._plan_for_other_scanners(patch)
        if self.is_users_network:
            return
        tree, is_compact = self.request.config.tree, settings.layout == "compact"
        if not self.on_gpu and (is_compact or tree.get("mixer") == "conv"):
            decide("where the processor has it, this network's steps are a third faster or more", cpu_bfloat16=True)
        # Compiling loses the kernels of nets/kernels, so in float32 it gains 0 to 8%, depending on the processor.
        in_bfloat16 = self.choices.values.get("cpu_bfloat16", settings.cpu_bfloat16) and has_bfloat16()
        if is_compact and in_bfloat16 and not self.on_gpu and minutes >= _COMPILING_PAYS and has_compiler():
            decide(f"{budget} repays the minute or two that it takes", compile=True)
        if is_compact:
            decide("this network takes any size, and one large window costs less than many", window_scale=3)

    def _plan_for_other_scanners(self, patch: Sequence[int]) -> None:
        """The values of CT and of PET have a meaning, which these augmentations would take away."""
        why = "the scans are neither CT nor PET, so their look depends on the scanner, the coil and the protocol"
        self.decide(why, shading=0.6)
        if not self.request.has_todays_rules:
            return
        spacing = self.fixed.get("spacing") or self.choices.values["spacing"]
        if np.multiply(patch, spacing)[1:].max() >= _WIDE_PATCH_MM:
            self.decide(why, shading=1.3, local_shading=True, scale_range=[0.65, 1.5], appearance=0.25)
            if self.dataset.cases[0].label.name and not self._may_have_lesions():
                self.decide("no label may be a lesion, so a round object is background", foreign_bodies=0.5)
        if patch[0] == 1 and len(self.surveys) < _SHOWS_ORIENTATION:
            self.decide("so few cases cannot show that the slices always lie the same way round", full_turn=0.3)

    def _may_have_lesions(self) -> bool:
        return bool(possible_lesions(label_names(self.dataset, self.surveys), self.surveys))

    def _plan_mixer_for_slices(self, width: int) -> None:
        """On a slice, the thesis's tokens of 4×4 pixels leave time for two blocks a stage, the second one shifted."""
        if not self._is_set("stages", "strides", "heads", "token_size"):
            widths = [width * halves // 2 for halves in (3, 4, 6)]
            stages = {"token_size": [1, 4, 4], "stages": 3, "embed_width": widths[0], "width": widths, "window": 6}
            self.decide("large tokens and three stages suit a slice", **stages)

    def _plan_short_geometry(self, size: float, budget: str) -> list[int]:
        """Returns the patch."""
        decide = self.decide
        drawn = [case for case, survey in zip(self.dataset.cases, self.surveys, strict=True) if survey.organs]
        thinnest = thinnest_organ(case.read_label() for case in drawn[:: math.ceil(len(drawn) / 8)] if case.label.name)
        options: dict[str, Any] = {"flat": self._flat, "spacing": self.fixed.get("spacing"), "multiple": self.multiple}
        options["steady"] = self.request.has_todays_rules
        plan = plan_short_run(self.surveys, thinnest, size, order=self.order, coarsest=self.coarsest, **options)
        patch = self.fixed.get("patch_size", plan.patch_size)
        size_mm, extent_mm = usual_sizes(self.surveys)
        organs = f"the thinnest organ is {thinnest:.0f} mm wide, and all organs span {extent_mm.max():.0f} mm"
        decide(f"the scans have {_sides(plan.native)} mm; {organs}", spacing=plan.spacing)
        if np.isclose(plan.spacing, self.coarsest, rtol=1e-4).any():
            decide(_FOR_LESIONS, spacing=plan.spacing)
        decide(f"what {budget} affords, shaped like the organs", patch_size=patch, batch_size=plan.batch_size, slices=1)
        if plan.spacing[0] >= THICK * max(plan.spacing[1:]):
            why = f"the slices are {plan.spacing[0] / max(plan.spacing[1:]):.1f} times as thick as the pixels"
            decide(why, in_plane=True, own_slices=patch[0] == 1)
        if (turned := turned_share(self.surveys, self.order)) > 0.05:
            decide(f"in {turned:.0%} of the cases the organs lie over 45° from the usual way", full_turn=0.3)
        if np.prod(size_mm) / np.prod(plan.spacing) < _LARGE_SCAN:
            decide("the scans are small enough to be searched whole", locator_steps=0)
        return patch

    def plan_full_run(self, memory_gb: float) -> None:
        decide, thesis, residual = self.decide, self.thesis, self.family == "resenc"
        classes = len({organ.value for survey in self.surveys for organ in survey.organs}) + 1
        plan = plan_like_nnunet(self.surveys, len(self.surveys[0].has_air), classes, memory_gb, residual, self.order)
        spacing, batch = self.fixed.get("spacing", plan.spacing), plan.batch_size
        patch = [max(round(side / step), 1) * step for side, step in zip(plan.patch_size, self.multiple, strict=True)]
        if self._flat:  # as many slices as the block had, in all
            patch, batch = [1, *patch[1:]], batch * min(plan.patch_size[0], 16)
        patch = self.fixed.get("patch_size", patch)
        planner = f"nnU-Net's {plan.planner}" if residual else "nnU-Net"
        planned = f"as {planner} plans {memory_gb:g} GB for scans of {_sides(plan.median_shape)} voxels"
        decide(planned, spacing=spacing, patch_size=patch, batch_size=batch, batch_dice=plan.batch_dice, slices=1)
        if "spacing" not in self.fixed and np.greater(spacing, np.multiply(self.coarsest, 1.001)).any():
            decide(_FOR_LESIONS, spacing=np.minimum(spacing, self.coarsest).round(4).tolist())
        decide("nnU-Net's length, sampling and augmentation", **_NNUNET_RUN, mirror_axes=thesis["mirror_axes"])
        if max(patch) > 3 * patch[0]:
            decide("the patch is over three times as wide as deep", in_plane=True, full_turn=1.0)
        if plan.nonzero:
            decide("margins of zeros are over a quarter of a scan", normalise="nonzero")
        decide("the published size", **self._published_size)
        decide("Muon has been tried in short runs only", muon=False)
        if self.family in ("unet", "resenc"):
            decide("nnU-Net's network and optimiser", **_NNUNET_SGD, layout="planned", stages="auto")
            is_changed = self.is_users_network or self._is_set("pretrained", "batch_size", "width", "depth", "stages")
            is_planned_layout = not self._is_set("layout") or self.settings.layout == "planned"
            self.choices.fits_memory = is_planned_layout and not is_changed
            if len(plan.strides) > 1 and not self.fixed and "stages" in self.request.undecided:
                decide(planned, strides=plan.strides, kernels=plan.kernels)
        elif self.family == "baseline":
            decide("its published recipe", **{name: thesis[name] for name in _PUBLISHED_RECIPE.split()})
        else:
            decide("AdamW at a rate that large networks bear", learning_rate=3e-4, warmup=0.02, beta2=0.999)
            tokens = token_size(spacing, patch, long_from=96)
            decide("twice as large along a long side of the patch", token_size=tokens)

    @property
    def _published_size(self) -> dict[str, Any]:
        fitted = ("stages", "token_size", "strides", "kernels", "layout", "ablate")
        return {name: self.thesis[name] for name in ARCHITECTURE if name in self.thesis and name not in fitted}


def _sides(triple: Sequence[float]) -> str:
    return "×".join(f"{side:.3g}" for side in triple)
