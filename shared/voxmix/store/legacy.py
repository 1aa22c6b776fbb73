"""How voxmix 0.1 to 0.3 spelt configs and recorded runs, so that theirs can be compared with today's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..bundle.config import from_preset, needs_package, or_muon
from ..bundle.table import ADDED, SETTINGS, SINCE_0_2
from ..dataset.survey import Survey
from ..transforms.plan import Plan
from ..util.files import digest

_PLAN, EARLIER_PLAN = "the plan", "the plan of 0.3"
#: What those releases left out of a run's identity, or had in it only from 0.2 on.
_UNRECORDED = {"keep", "the voxel sizes", *SINCE_0_2}
_THOSE = ("0.2", "0.3")
#: Today's text, and what those releases had in its place.
_RESPELT = {
    "$@settings.warp_prob * @settings.augment": "$0.2 * @settings.augment",
    **{from_preset(name): row.since[1] for name, row in SETTINGS.items() if row.since and row.since[0] not in _THOSE},
    "voxmix.nets.unet": "voxmix.nets.BaselineUNet",
    **{or_muon(name): f"torch.optim.{name}" for name in ("SGD", "AdamW")},
}
_GAINED_REGIONS = ("voxmix.training.losses.DiceCrossEntropy", "voxmix.inference.windows.SlidingWindows")


def earlier_plan(plan: Plan, surveys: Sequence[Survey]) -> dict[str, str]:
    """The hash of ``plan`` as those releases made it, if it is another. They took a small satellite for no piece.

    No weight depends on that, so a run that has either hash is the same run.
    """
    shares = {
        value: [organ.largest_piece >= 0.95 for one in surveys for organ in one.organs if organ.value == value]
        for value in plan.label_values
    }
    single = [value for value, own in shares.items() if own and np.mean(own) >= 0.95]
    if single == list(plan.single_piece):
        return {}
    return {EARLIER_PLAN: digest(replace(plan, single_piece=single).to_dict())}


def as_recorded(now: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """Today's identity, as far as the release that wrote ``before`` would have recorded it."""
    if EARLIER_PLAN in now and now[EARLIER_PLAN] == before.get(_PLAN):
        now = {**now, _PLAN: before[_PLAN]}
    return {name: value for name, value in now.items() if name in before or name not in _UNRECORDED}


def as_first_released(part: Any) -> Any:
    """Without the references to later settings that the template has gained. A user's own argument stays."""
    if isinstance(part, list):
        return [as_first_released(one) for one in part if _entry(one, "_disabled_") != "$not @settings.shading"]
    if (
        _entry(part, "cpu_bfloat16") == "$@settings.cpu_bfloat16"
        and part.get("_target_") == "voxmix.training.step.StepInferer"
    ):
        return {"_target_": "SimpleInferer"}
    if not isinstance(part, Mapping):
        return _RESPELT.get(part, part) if isinstance(part, str) else part

    def is_added(key: str, value: Any) -> bool:
        if key == "regions" and part.get("_target_") in _GAINED_REGIONS:
            return bool(value == "$@plan.region_classes")
        if key == "painted":
            return bool(value == "$@plan.painted")
        if key == "device":
            return bool(value == "$@device if @settings.augment_on_device else None")
        derived = any(source in json.dumps(value, default=str) for source in ("@settings.", "@architecture["))
        return key in {*ADDED, "amp_kwargs"} and (derived or value == f"@{key}")

    return {key: as_first_released(value) for key, value in part.items() if not is_added(key, value)}


def _entry(part: Any, key: str) -> Any:
    return part.get(key) if isinstance(part, Mapping) else None


def with_requires(part: Any, everywhere: bool = False) -> Any:
    """With the ``_requires_`` that today's template leaves out where a reference implies it."""
    if isinstance(part, list):
        return [with_requires(one, everywhere) for one in part]
    if not isinstance(part, Mapping):
        return part
    implied = str(part.get("_target_")).startswith("voxmix.") and (everywhere or not needs_package(part))
    inside = {key: with_requires(one, everywhere) for key, one in part.items()}
    return {"_requires_": "@package", **inside} if implied else inside
