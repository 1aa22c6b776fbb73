"""Fitting the patch to the network that takes it, and to the memory that a step may use."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from ..config.settings import Settings
from ..errors import VoxmixError
from ..nets.hardware import has_bfloat16
from ..nets.memory import step_memory
from ..nets.outputs import finest
from ..transforms.plan import Plan
from ..util import ranks

#: Builds the config's network for a plan.
NetworkFor = Callable[[Plan], nn.Module]
#: The most that is planned for unasked: that of nnU-Net's ResEnc L.
_MOST_GB = 24
#: The share of the limit that tensors may take. CUDA's context, cuDNN and the allocator need the rest.
_USABLE = 0.85
#: From this budget on, a GPU gets the full recipe.
_LONG_MINUTES, _LONG_STEPS = 120, 25_000


def is_short(settings: Settings) -> bool:
    return (settings.max_minutes or math.inf) < _LONG_MINUTES or (settings.max_steps or math.inf) < _LONG_STEPS


def memory_limit(settings: Settings, device: torch.device) -> float | None:
    """The GB that a step may take, if there is a limit."""
    if settings.memory_gb or device.type != "cuda":
        return settings.memory_gb
    return gpu_memory_gb(device)


def gpu_memory_gb(device: torch.device, runs: int = 1) -> float:
    """The GB that each of ``runs`` plans for on a GPU that they share."""
    return min(round(round(torch.cuda.get_device_properties(device).total_memory / 2**30) / runs, 1), _MOST_GB)


def device_planned_for(settings: Settings, device: torch.device) -> str:
    """``cuda`` also where a machine without one is given a GPU's memory and the full recipe's length."""
    as_if = settings.memory_gb and not (settings.max_minutes or is_short(settings))
    return "cuda" if device.type == "cuda" or as_if else "cpu"


def memory_of(network: nn.Module, plan: Plan, batch: int, settings: Settings, device_type: str) -> int | None:
    """The bytes of one rank's step, unless the network's steps depend on the values that pass through it."""
    shape = [math.ceil(batch / ranks.count()), plan.in_channels, *plan.patch_size]
    states = 1 if settings.muon or "beta2" not in settings.values else 2
    try:
        return step_memory(network, shape, device_type, settings.amp, states, settings.cpu_bfloat16 and has_bfloat16())
    except RuntimeError:
        return None


def fit_to_network(plan: Plan, network_for: NetworkFor) -> Plan:
    """``plan``, with a patch that another library's network takes: many need sides in multiples of 16 or 32."""
    for multiple in (1, 16, 32, 64):
        sides = [max(round(side / multiple), 1) * multiple for side in plan.patch_size]
        trial = replace(plan, patch_size=[1, *sides[1:]] if plan.patch_size[0] == 1 else sides)  # a slice stays one
        with suppress(Exception), torch.device("meta"):  # whatever else is wrong, the preflight will say
            logits = finest(network_for(trial).eval()(torch.empty(1, plan.in_channels, *trial.patch_size)))
            if list(logits.shape[2:]) == trial.patch_size:
                return trial
    return plan


def fit_to_memory(
    plan: Plan, network_for: NetworkFor, settings: Settings, device: torch.device, multiple: Sequence[int]
) -> Plan:
    """``plan``, with the longest sides of its patch cut until a step fits."""
    if not (limit := memory_limit(settings, device)):
        return plan
    steps, batch = [max(step, 16) for step in multiple], settings.batch_size * settings.slices
    while True:
        with torch.device("meta"):
            network = network_for(plan)
        needed = memory_of(network, plan, batch, settings, device_planned_for(settings, device)) or 0
        if (excess := needed / (_USABLE * limit * 2**30)) <= 1:
            return plan
        patch = list(plan.patch_size)
        while math.prod(patch) * excess > math.prod(plan.patch_size):
            if not (long := [axis for axis in range(3) if patch[axis] >= 2 * steps[axis]]):
                break
            axis = max(long, key=lambda axis: patch[axis] * plan.spacing[axis])
            patch[axis] -= steps[axis]
        if patch == list(plan.patch_size):
            raise VoxmixError(
                f"a step needs {needed / 2**30:.1f} GB even with patches of {patch}, and the limit is {limit:g} GB. "
                "Lower batch_size or width, or pass --checkpointing True."
            )
        plan = replace(plan, patch_size=patch)
