"""What makes two runs the same run, so that one may resume the other."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..data.cases import Case
from ..data.plan import Plan
from ..data.survey import Survey
from ..files import digest, file_digest
from ..generate import pretraining_template, template
from ..settings.networks import SEGMENTERS
from ..store.catalog import WEIGHTS
from . import live
from .settings import ADDED, ARCHITECTURE, PREDICTION, SETTINGS, SINCE_0_2, SPECIAL, Settings

#: Settings and ids that leave the weights as they are, and so may change when a run is resumed.
_FREE_SETTINGS = {"dataset_dir", "output_dir", "cache_dir", "checkpoint_minutes", "overwrite", "num_workers"}
_FREE_SETTINGS |= {"keep", "val_interval", "tolerance_mm", "checkpointing", *PREDICTION}
_FREE_SETTINGS |= {"compile", "amp_dtype", "locator_steps", "ct_window"}  # the plan holds the window
#: Settings and arguments that an earlier voxmix lacked. Its bundles' configs are the same without them.
_ADDED = {*ADDED, "amp_kwargs"}
_FREE_IDS = {"bundle_root", "device", "preset", "presets", "stored_plan", "trained", "package", "validate"}
_FREE_IDS |= {"run", "training", "initialize", "finalize", "run_name", "parallel_network", "locator_path"}
_VARIANT_IDS = ("variant", "mixer", "position", "norm")


def blank_config(variant: str) -> dict[str, Any]:
    """The ``train.json`` that a variant ships with. A user's own variant is measured against ``transformer``."""
    if variant == pretraining_template.NAME:
        return pretraining_template.train()
    return template.train(SEGMENTERS.get(variant, SEGMENTERS["transformer"]))


def same_config(one: Any, other: Any) -> bool:
    """Whether two parts of a config are equal, given that MONAI's parser rewrites ``#`` to ``::``."""
    parts = map(_as_first_released, (one, other))
    return len({json.dumps(part, sort_keys=True, default=str).replace("#", "::") for part in parts}) == 1


def _as_first_released(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {key: _as_first_released(value) for key, value in part.items() if not _is_added(key, value)}
    return part


def _is_added(key: str, value: Any) -> bool:
    """Whether this is one of the template's later references, and not a user's own argument of the same name."""
    text = json.dumps(value, default=str)
    return key in _ADDED and (value == f"@{key}" or "@settings." in text)


def run_identity(
    settings: Settings, architecture: Mapping[str, Any], plan: Plan, cases: Sequence[Case], surveys: Sequence[Survey]
) -> dict[str, Any]:
    """What decides the weights: the settings by value; the data and the user's changes to the config by hash."""
    config = live.config()
    identity = {name: value for name, value in settings.values.items() if name not in {*_FREE_SETTINGS, *ARCHITECTURE}}
    identity |= {**architecture, **{name: config[name] for name in _VARIANT_IDS if name in config}}
    if source := identity.pop("pretrained", None):
        identity["the pretrained weights"] = file_digest(source if source.is_file() else source / WEIGHTS)
    undrawn = [case.not_contoured(plan.labels) for case in cases]
    identity["the training cases"] = digest([(one.scan_hash, one.label_hash) for one in surveys], undrawn)
    identity["the plan"] = digest(plan.to_dict())

    blank = blank_config(config["variant"])
    config["train"]["dataset"]["data"] = blank["train"]["dataset"]["data"]
    users = SPECIAL.keys() - blank.keys()  # another bundle's settings, such as encoder, are free names here
    for key in config.keys() - {*_FREE_IDS, *_VARIANT_IDS, *(SETTINGS.keys() - users)}:
        if not same_config(config[key], blank.get(key)):
            identity[f"the config's {key}"] = digest(_as_first_released(config[key]))
    return json.loads(json.dumps(identity, sort_keys=True, default=str))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """The entries that differ, with both values unless they are hashes."""
    names = [name for name in {**before, **now} if name in before or name not in SINCE_0_2]
    changed = [name for name in names if before.get(name) != now.get(name)]
    return ", ".join(
        name if name.startswith("the ") else f"{name} ({before.get(name)} then, {now.get(name)} now)"
        for name in changed
    )
