"""What makes two runs, or two predictions, the same. Resuming, a study's reuse and a mask's stamp all go by this."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import NUMERICS
from ..config.settings import ARCHITECTURE, MIXING, Affects, Settings, affecting
from ..config.tree import as_json, needed, part, references
from ..config.workflow import Config
from ..dataset.cases import Case
from ..dataset.survey import Survey
from ..errors import some
from ..transforms.plan import Plan
from ..util.files import digest, file_digest
from .catalog import WEIGHTS, find_trained
from .own_code import code_hashes

#: The keys of a fingerprint for the user's modules, for voxmix's own code, and before each changed id.
CODE, OUR_CODE, PART = "the code", "the numerics of voxmix", "the config's "
#: Under this key a run lists the changes of code or config that the user has carried it across.
KEPT = "kept despite"
#: Ids that count by their values, or that say only where a run takes place.
_NOT_BY_TEXT = {"workflow", "recipe", "settings", "package", "cases", "scans", "bundle_root", "variant", *MIXING}
_NOT_BY_TEXT |= {"device", "parallel_network", "trained_locator", "folds"}
_STEPS = ("run", "initialize", "imports")


def fingerprint(config: Config, settings: Settings, what: Affects = Affects.WEIGHTS) -> dict[str, Any]:
    """All but the data that decides the weights, or the masks.

    Settings count by value, and the user's changes to the config and own code by hash. The rest is voxmix's, and
    counts by its ``NUMERICS``.
    """
    tree, values = config.tree, settings.values
    facts = {name: values[name] for name in affecting(what) if name in values}
    facts |= {name: tree[name] for name in ("variant", *MIXING) if name in tree}
    if source := facts.pop("pretrained", None):
        facts["the pretrained weights"] = file_digest(source if source.is_file() else source / WEIGHTS)
    facts.pop("unlabelled", None)  # data count by their content
    if "locator" in facts:
        coarse = find_trained(facts.pop("locator"))
        facts["the locator"] = [file_digest(coarse / name) for name in (WEIGHTS, "configs/inference.json")]
    stop = {*_NOT_BY_TEXT, *config.setting_names}
    if what is Affects.WEIGHTS:
        parts = needed(tree, ["train#trainer", "planner", *_STEPS], {*stop, "validate"})
    else:
        parts = needed(tree, ["evaluator", "validate#evaluator", "imports"], stop)
    for name in parts.keys() & config.changed:
        facts[PART + name] = digest(_resolved(config, name, parts[name]))[:12]
    mixer = needed(tree, ["mixer"], stop - {"mixer"})
    # MONAI runs an import wherever it stands, whether anything refers to it or not.
    loose = [node for node in tree.values() if isinstance(node, str) or isinstance(part(node, "0"), str)]
    facts |= {CODE: code_hashes([parts, mixer, loose]), OUR_CODE: NUMERICS}
    return _as_stored(facts)


def run_identity(
    config: Config,
    settings: Settings,
    architecture: Mapping[str, Any],
    plan: Plan,
    cases: Sequence[Case],
    surveys: Sequence[Survey],
    unlabelled: Collection[str] = (),
) -> dict[str, Any]:
    """A training's fingerprint with its data, plan and fitted architecture. ``unlabelled`` are scans' hashes."""
    identity = {name: value for name, value in fingerprint(config, settings).items() if name not in ARCHITECTURE}
    undrawn = [case.not_contoured(plan.labels) for case in cases]
    identity["the training cases"] = digest([(survey.scan_hash, survey.label_hash) for survey in surveys], undrawn)
    if unlabelled:
        identity["the unlabelled scans"] = digest(sorted(unlabelled))
    identity["the voxel sizes"] = digest([[round(side, 3) for side in survey.spacing] for survey in surveys])
    identity["the plan"] = digest(replace(plan, organs=()).to_dict())  # they change no weight
    return _as_stored(identity | dict(architecture))


def in_request(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The settings and data that differ, with both values unless they are hashes."""
    names = [name for name in changed(before, now) if name not in (CODE, OUR_CODE, KEPT) and not name.startswith(PART)]
    return [
        name if name.startswith("the ") else f"{name} ({before.get(name)} then, {now.get(name)} now)" for name in names
    ]


def in_code(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The ids and the code that differ. Whether that changes a number, only the user can say."""
    modules = changed(before[CODE], now[CODE])
    names = [name for name in changed(before, now) if name.startswith(PART) or name == OUR_CODE]
    return names + [f"{CODE} of {some(modules)}"] * bool(modules)


def changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def changed_parts(identity: Mapping[str, Any]) -> list[str]:
    """The ids that the user had changed in a run's config."""
    return [name.removeprefix(PART) for name in identity if name.startswith(PART)]


def _as_stored(facts: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(facts, sort_keys=True, default=str))


def _resolved(config: Config, name: str, node: Any) -> Any:
    """``node`` with what its text leaves open: the value of an expression that stands alone, and a file's content."""
    if isinstance(node, dict):
        return {key: _resolved(config, name, child) for key, child in node.items() if key != "_requires_"}
    if isinstance(node, list):
        return [_resolved(config, name, child) for child in node]
    if not isinstance(node, str):
        return node
    stands_alone = node.startswith("$") and name not in _STEPS and {*references(node)} <= {"bundle_root"}
    value = config.override(_expression=node).value("_expression") if stands_alone else node
    if isinstance(value, str | Path) and os.path.isfile(value) and Path(value).suffix:  # noqa: PTH113  # takes any text
        return file_digest(Path(value))
    return [node.replace("::", "#"), None if references(node) else as_json(value)]
