"""Keeping a step within the memory that it may take."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ..bundle.table import Table
from ..errors import VoxmixError
from ..nets.hardware import has_bfloat16
from ..nets.memory import step_memory
from ..transforms.plan import Plan
from ..util import ranks

#: The most that is planned for unasked: that of nnU-Net's ResEnc L.
_MOST_GB = 24
#: The share of the limit that tensors may take. CUDA's context, cuDNN and the allocator need the rest.
_USABLE = 0.85
#: From this budget on, a GPU gets the full recipe.
_LONG_MINUTES, _LONG_STEPS = 120, 25_000


def is_short(settings: Table) -> bool:
    return (settings.max_minutes or math.inf) < _LONG_MINUTES or (settings.max_steps or math.inf) < _LONG_STEPS


def memory_limit(settings: Table, device: torch.device) -> float | None:
    """The GB that a step may take, if there is a limit."""
    if settings.memory_gb or device.type != "cuda":
        return settings.memory_gb
    return min(round(torch.cuda.get_device_properties(device).total_memory / 2**30), _MOST_GB)


def device_planned_for(settings: Table, device: torch.device) -> str:
    """``cuda`` also where a machine without one is given a GPU's memory and the full recipe's length."""
    as_if = settings.memory_gb and not (settings.max_minutes or is_short(settings))
    return "cuda" if device.type == "cuda" or as_if else "cpu"


def memory_of(network: nn.Module, plan: Plan, batch: int, settings: Table, device_type: str) -> int | None:
    """The bytes of one rank's step, unless the network's steps depend on the values that pass through it."""
    shape = [math.ceil(batch / ranks.count()), plan.in_channels, *plan.patch_size]
    states = 1 if settings.muon or not settings.beta2 else 2
    try:
        return step_memory(network, shape, device_type, settings.amp, states, settings.cpu_bfloat16 and has_bfloat16())
    except RuntimeError:
        return None


def fit_to_memory(settings: Table, plan: Plan, multiple: Sequence[int]) -> Plan:
    """``plan``, with the longest sides of its patch cut until a step of the config's network fits."""
    config = settings.config
    device = torch.device(config.get("device"))
    if not (limit := memory_limit(settings, device)):
        return plan
    steps = [max(step, 16) for step in multiple]
    while True:
        with torch.device("meta"):
            network = config.sibling({"settings": settings, "cases": config.get("cases"), "plan": plan}).get(
                "network_def"
            )
        batch = settings.batch_size * (settings.slices or 1)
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
