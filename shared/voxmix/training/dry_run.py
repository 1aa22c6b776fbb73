"""What ``--dry_run`` prints: the recipe with its reasons, and the memory and time that it will take."""

import itertools
import math
import textwrap
import time
from typing import Any

import torch
from monai.engines import SupervisedTrainer
from torch import nn

from ..config.settings import PRESET
from ..dataset.survey import sided_axes
from ..errors import some
from ..image.pieces import DIRECTIONS
from ..inference.focus import stated_organs
from ..nets.cost import count_parameters
from ..nets.published import MedNeXt, ResEnc, SegResNet
from ..planning.memory import device_planned_for, memory_of
from ..planning.recipe import Recipe
from ..transforms.plan import Plan

#: On a CPU, a larger step is timed on a part of one patch.
_MOST_TIMED_VOXELS = 300_000


def describe_run(recipe: Recipe, network: nn.Module, trainer: SupervisedTrainer) -> str:
    settings, plan, reasons = recipe.settings, recipe.plan, _reasons(recipe)
    values = recipe.values | {"mirror_axes": list(plan.mirror_axes), "parameter_ratio": settings.parameter_ratio}
    lines = [f"Preset {settings.preset}, for {len(recipe.surveys)} training cases:"]
    for reason in dict.fromkeys(reasons.values()):
        chosen = "; ".join(f"{name} {_shown(values[name])}" for name in reasons if reasons[name] == reason)
        lines += [*textwrap.wrap(chosen, 110, initial_indent="  ", subsequent_indent="  "), f"      {reason}"]
    lines += [f"  {_geometry(plan)}", *(f"  {line}" for line in _clean_up(recipe))]

    device, batch = trainer.state.device, trainer.data_loader.dataset.patches_per_step
    kind = device_planned_for(settings, device)
    memory = memory_of(network, plan, batch, settings, kind)
    where = "a GPU" if kind == "cuda" else "the CPU"
    needs = f"{memory / 2**30:.2f} GB on {where}" if memory else "an amount of memory that cannot be estimated"
    seconds = _step_seconds(network, plan, batch, trainer)
    steps = min(settings.max_steps or math.inf, settings.epochs * settings.steps_per_epoch)
    if settings.max_minutes:
        steps = min(steps, 0.9 * 60 * settings.max_minutes / seconds)
    minutes = steps * seconds / 60
    duration = f"{math.ceil(minutes)} minute(s)" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    return "\n".join([
        *lines,
        f"{count_parameters(network):,} parameters. A step needs {needs}, and takes {seconds:.2g} s here on {device}.",
        f"That makes {steps:,.0f} steps in {duration}, besides preparing the cases and cutting the patches.",
    ])  # fmt: skip


def _geometry(plan: Plan) -> str:
    sides = zip(plan.axes, plan.patch_size, plan.spacing, strict=True)
    axes = [f"{DIRECTIONS[axis]} {count} × {mm:.3g} mm" for axis, count, mm in sides]
    return f"The patch by axis, in the order shown above: {', '.join(axes)}"


def _clean_up(recipe: Recipe) -> list[str]:
    """Which labels lose their stray pieces, and which keep every sizeable piece that the network is sure of."""
    plan, choice = recipe.plan, recipe.settings.largest_component
    if isinstance(choice, bool) or recipe.request.family == "encoder":
        return []
    stated, organs = stated_organs(plan, choice), {value for body in plan.organs for value in body}
    whole = [name for value, name in plan.labels.items() if stated.get(value, value in organs)]
    kinds = {
        "Organs of one piece, whose stray pieces are removed": whole,
        "Labels that may come in pieces, whose confident pieces stay": [
            name for name in plan.label_names if name not in whole
        ],
    }
    return [f"{kind}: {some(names, 12)}" for kind, names in kinds.items() if names]


def _reasons(recipe: Recipe) -> dict[str, str]:
    """Why each setting that is worth showing has its value."""
    settings, plan, reasons = recipe.settings, recipe.plan, dict(recipe.reasons)
    if "patch_size" in reasons and list(plan.patch_size) != settings.patch_size:
        reasons["patch_size"] = "the nearest to the planned one that this network takes within the memory"
    if recipe.request.pretrained:
        kept = {*recipe.request.inherited, *(("spacing", "patch_size") if settings.keep_plan else ())}
        reasons |= {name: "the pretrained bundle's" for name in recipe.values if name in kept}
    reasons |= {name: "given" for name in PRESET if name in settings.given}
    for name, value in recipe.architecture.items():
        reasons.setdefault(
            name, "the preset's" if settings.values[name] == value else "to suit the spacing and the patch"
        )
    for name in ("spacing", "patch_size", "batch_size", "learning_rate"):
        reasons.setdefault(name, "fitted to the organs" if settings.values[name] == "auto" else "the preset's")
    reasons["mirror_axes"] = "; ".join(sided_axes(plan.labels, recipe.surveys).values()) or "no label names a direction"
    if settings.set_aside:
        reasons["set_aside"] = "mirror and largest_component are tried on this share of the patients, if two or more"
    return reasons


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        nested = any(isinstance(entry, list | tuple) for entry in value)
        return (" " if nested else ",").join(map(_shown, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _step_seconds(network: nn.Module, plan: Plan, batch: int, trainer: SupervisedTrainer) -> float:
    """The quickest of a few steps on noise."""
    device, count, sides = trainer.state.device, batch, list(plan.patch_size)
    if device.type == "cpu" and count * math.prod(sides) > _MOST_TIMED_VOXELS:
        count = 1
        one_size = type(network).__module__.startswith(("voxmix.nets.published", "monai"))  # some of them have
        if not one_size or isinstance(network, ResEnc | MedNeXt | SegResNet):
            sides = [
                min(side, max(64, step)) for side, step in zip(sides, getattr(network, "multiple", sides), strict=True)
            ]
    image = torch.randn(count, plan.in_channels, *sides, device=device)
    label = torch.randint(plan.class_count, (count, 1, *sides), device=device)
    times: list[float] = []
    for _ in itertools.takewhile(lambda _: len(times) < 2 or sum(times) < 3, range(6)):
        started = time.perf_counter()
        with torch.autocast("cuda", enabled=trainer.amp, **trainer.amp_kwargs):
            loss = trainer.loss_function(trainer.inferer(image, network.train()), label)
        loss.backward()
        loss.item()  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times) * batch * math.prod(plan.patch_size) / (count * math.prod(sides))
