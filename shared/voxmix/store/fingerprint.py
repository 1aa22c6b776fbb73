"""What makes two runs, or two predictions, the same. Resuming, a study's reuse and a mask's stamp all go by this."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..bundle.catalog import WEIGHTS, blank_config, find_trained
from ..bundle.config import RunConfig, as_json, needed, part, references
from ..bundle.table import ADDED, ARCHITECTURE, MIXING, SETTINGS, Affects, Table, affecting
from ..dataset.cases import Case
from ..dataset.survey import Survey
from ..errors import some
from ..transforms.plan import Plan
from ..util.files import digest, file_digest
from .departures import DEPARTURE, departures, same_config, without_observers
from .legacy import EARLIER_PLAN, as_recorded, earlier_plan
from .own_code import code_hashes

__all__ = ["blank_config", "differences", "fingerprint", "run_identity", "same_config"]

CODE, CONFIG, KEPT = "the code", "the config", "kept despite"
#: Ids that count by their values, or that say only where a run takes place.
_NOT_BY_TEXT = {"settings", "preset", "presets", "stored_plan", "trained", "package", "cases", "scans", "bundle_root"}
_NOT_BY_TEXT |= {"device", "parallel_network", "locator_path"}
_NOT_BY_TEXT |= {"train#dataset#data", "validate#dataset#data", "dataset#data"}
_ACTIONS = ("run", "initialize", "imports")
#: The cases count by their voxels, however those were read.
_NOT_IN_TRAINING: tuple[str, ...] = ("infer", "metrics", "scoring", "dicom", "data.io", "bundle.unlabelled")


def fingerprint(settings: Table, what: Affects = Affects.WEIGHTS) -> dict[str, Any]:
    """All but the data that decides the weights, or the masks: settings by value, the config and the code by hash."""
    config, written = settings.config, without_observers(settings.config.written)
    found = {name: settings.values[name] for name in affecting(what) if name in settings.values}
    found |= {name: written[name] for name in ("variant", *MIXING) if name in written}
    if source := found.pop("pretrained", None):
        found["the pretrained weights"] = file_digest(source if source.is_file() else source / WEIGHTS)
    if "locator" in found:
        coarse = find_trained(found.pop("locator"))
        found["the locator"] = [file_digest(coarse / name) for name in (WEIGHTS, "configs/inference.json")]
    stop = {*_NOT_BY_TEXT, *settings.names}
    if what is Affects.WEIGHTS:
        parts, besides = needed(written, ["train#trainer", "network", *_ACTIONS], {*stop, "validate"}), _NOT_IN_TRAINING
    else:
        parts, besides = needed(written, ["evaluator", "validate#evaluator", "imports"], stop), ()
    found[CONFIG] = {name: digest(_resolved(config, name, node))[:12] for name, node in sorted(parts.items())}
    # MONAI runs an import wherever it stands, whether anything refers to it or not.
    loose = [node for node in written.values() if isinstance(node, str) or isinstance(part(node, "0"), str)]
    found[CODE] = code_hashes([parts, loose], besides)
    return json.loads(json.dumps(found, sort_keys=True, default=str))


def run_identity(
    settings: Table, architecture: Mapping[str, Any], plan: Plan, cases: Sequence[Case], surveys: Sequence[Survey]
) -> dict[str, Any]:
    """A training's fingerprint with its data, its fitted architecture, and the ids that are not as shipped."""
    identity = {name: value for name, value in fingerprint(settings).items() if name not in ARCHITECTURE}
    undrawn = [case.not_contoured(plan.labels) for case in cases]
    identity["the training cases"] = digest([(one.scan_hash, one.label_hash) for one in surveys], undrawn)
    identity["the voxel sizes"] = digest([[round(side, 3) for side in one.spacing] for one in surveys])
    identity["the plan"] = digest(plan.to_dict())
    identity |= earlier_plan(plan, surveys)
    return json.loads(json.dumps(identity | dict(architecture) | departures(settings), sort_keys=True, default=str))


def in_request(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The settings and data that differ, with both values unless they are hashes."""
    now, found = now if CODE in before else as_recorded(now, before), []
    for name in {**before, **now}:
        old, new = (side.get(name, ADDED.get(name)) for side in (before, now))
        if old != new and name not in (CODE, CONFIG, KEPT, EARLIER_PLAN) and not name.startswith(DEPARTURE):
            found.append(name if name.startswith("the ") else f"{name} ({old} then, {new} now)")
    return found


def in_code(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The ids and modules that differ. Whether that changes a number, only the user can say."""
    if CODE not in before:
        return [name for name in changed(before, now) if name.startswith(DEPARTURE)]
    ids, modules = (changed(before[key], now[key]) for key in (CONFIG, CODE))
    return [DEPARTURE + name for name in ids] + [f"{CODE} of {some(modules)}"] * bool(modules)


def changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return ", ".join([*in_request(before, now), *in_code(before, now)])


def while_training(identity: Mapping[str, Any]) -> dict[str, Any]:
    """``identity`` without the settings that act only at the end."""
    return {name: value for name, value in identity.items() if not (name in SETTINGS and SETTINGS[name].at_end)}


def _resolved(config: RunConfig, name: str, node: Any) -> Any:
    """``node`` with what its text leaves open: the value of an expression that stands alone, and a file's content."""
    if isinstance(node, dict):
        keys = [key for key in node if key not in ("_requires_", "_desc_")]
        return {str(key): _resolved(config, f"{name}#{key}", node[key]) for key in keys}
    if isinstance(node, list):
        return [_resolved(config, f"{name}#{at}", one) for at, one in enumerate(node) if one is not None]
    if not isinstance(node, str):
        return node
    alone = node.startswith("$") and name.partition("#")[0] not in _ACTIONS and {*references(node)} <= {"bundle_root"}
    value = config.get(name) if alone else node
    if isinstance(value, str | Path) and os.path.isfile(value) and Path(value).suffix:  # noqa: PTH113  # takes any text
        return file_digest(Path(value))
    return [node.replace("::", "#"), None if references(node) else as_json(value)]
