"""The fingerprints of runs, and the names of studies' runs, as voxmix 0.1 to 0.4 recorded them.

Those releases compute the numbers of ``NUMERICS`` 1. They hashed their own modules and configs, which have since been
rewritten, so such hashes are dropped. Whatever else they did not record is taken to be as it is now.
"""

import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..config.settings import DEFAULTS, PRESET
from ..config.tree import target, walk
from ..dataset.survey import Survey
from ..transforms.plan import Plan
from ..util.files import digest
from .configs import BEFORE_THE_SETTING

_CODE, _OUR_CODE, _PART = "the code", "the numerics of voxmix", "the config's "
#: What releases before 0.4 left out of a run's identity, or had in it only from 0.2 on.
_UNRECORDED = ("keep", "the voxel sizes", "amp_dtype", "locator_steps", "ct_window", "background_logit")
#: Those releases chose other values for these on PET, which they planned as MRI, and on small lesions.
_PLANNED_OTHERWISE = ("suv_scale", "shading", "spacing", "patch_size")


def migrate_fingerprint(before: Mapping[str, Any], now: Mapping[str, Any], plans: Sequence[str] = ()) -> dict[str, Any]:
    """``before`` in a form that can be compared with ``now``. ``plans`` are other hashes of today's plan.

    A setting that was added after ``before`` was stored counts with the value that does what voxmix did then.
    """
    migrated = dict(before)
    for name in now.keys() - before.keys():
        if name in _UNRECORDED and _CODE not in before:
            migrated[name] = now[name]
        elif name in DEFAULTS:
            migrated[name] = BEFORE_THE_SETTING.get(name, DEFAULTS[name])
    if _OUR_CODE in before:
        return migrated
    if before.get("the plan") in plans:
        migrated["the plan"] = now["the plan"]
    own_code = {name: code for name, code in before.get(_CODE, now[_CODE]).items() if name.split(".")[0] != "voxmix"}
    # Except in swin_unetr, batch_dice never reached the loss: such a run pooled the batch although it was told not to.
    ignored_batch_dice = before.get("batch_dice") is False and "flip_prob" not in before
    migrated |= {_CODE: own_code, _OUR_CODE: 0 if ignored_batch_dice else 1}
    if "the plan" not in before and any(migrated.get(name) != now.get(name) for name in _PLANNED_OTHERWISE):
        # A study's folder is named after what the user gave, so the planner has changed. The user decides what follows.
        migrated |= {name: now[name] for name in now.keys() & PRESET.keys()} | {_OUR_CODE: 0}
    for name in ("the config", "the plan of 0.3"):
        migrated.pop(name, None)
    return _with_parts(migrated, now, is_run="the plan" in before)


def _with_parts(before: dict[str, Any], now: Mapping[str, Any], is_run: bool) -> dict[str, Any]:
    """A run recorded which top-level ids the user had changed. A study has them in its folders' names instead."""
    then = {name for name in before if name.startswith(_PART)}
    today = {name: value for name, value in now.items() if name.startswith(_PART)}
    same = {name: value for name, value in today.items() if name.partition("#")[0] in then or not is_run}
    gone = {name for name in then - {name.partition("#")[0] for name in today} if not name.startswith(f"{_PART}_")}
    return {name: value for name, value in before.items() if name not in then or name in gone} | same


def earlier_plans(plan: Plan, surveys: Sequence[Survey]) -> list[str]:
    """The hash of ``plan`` as releases before 0.4 made it. They took an organ with a small satellite for one piece."""
    organs = [organ for survey in surveys for organ in survey.organs]
    is_whole = {
        value: [organ.largest_piece >= 0.95 for organ in organs if organ.value == value] for value in plan.labels
    }
    single = [value for value, cases in is_whole.items() if cases and np.mean(cases) >= 0.95]
    return [digest(replace(plan, single_piece=single, organs=()).to_dict())]


def files_in_old_run_name(configs: object) -> list[Path]:
    """The user's files whose hashes 0.3 put in a run's name: each module or whole package that a ``_target_`` names."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    packages = {target(node).partition(".")[0] for node in walk(configs)} - {"voxmix", "monai", "torch", "ignite"}
    files = []
    for module in filter(None, map(sys.modules.get, sorted(packages))):
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or libraries[0]]
        for place in map(Path, places):
            if not any(map(place.is_relative_to, libraries)):
                files += sorted(place.rglob("*.py")) if place.is_dir() else [place]
    return files


def migrate_scoring(before: str | None, now: str) -> str | None:
    """The key under which a study's run was tested. Today's begin with ``NUMERICS`` and a colon."""
    return now if before and ":" not in before and now.startswith("1:") else before
