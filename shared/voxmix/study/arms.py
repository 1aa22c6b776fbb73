"""A study's arms: each a bundle and the changes to its config, or a folder of masks."""

import json
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..bundle.catalog import WEIGHTS, find_bundle, shipped, train_config
from ..config.readers import flag, word
from ..config.settings import MIXING, PREDICTION, SETTINGS
from ..errors import VoxmixError
from ..zoo.networks import PRETRAINER
from .entries import Entry, Flag, Section

#: Settings that a study does not take, and why.
REFUSED = {name: row.not_in_study for name, row in SETTINGS.items() if row.not_in_study}
REFUSED |= {"device": "each run gets its own. Pass --devices", "bundle_root": "the study sets it"}
#: Settings that must be the same in every arm.
COMMON = ("preset", *(name for name, row in SETTINGS.items() if row.equal))
_IDS = ("preset", *MIXING, "network", "network_def", "loss", "optimizer", "imports")
_CHANGES = [name for name in (*_IDS, *SETTINGS) if name not in REFUSED]
#: The keys under which an arm may group its settings.
_GROUPS = ("train", "overrides")


@dataclass(frozen=True)
class Arm:
    """``changes`` are its own overrides; ``bundle`` is a shipped bundle's name or an absolute folder.

    An arm that the study does not train has ``given``: its trained bundle or, without a ``bundle``, its masks.
    ``unlabelled`` is a folder of scans to learn from as well, or ``{data: …}`` for patients of the study's own.
    """

    name: str
    bundle: str
    changes: Mapping[str, Any]
    match: bool
    entry: Entry
    given: Path | None = None
    unlabelled: Entry | None = None

    def ablates(self, other: "Arm") -> bool:
        """Whether this is ``other`` but for the ablation. Matching their parameters gives them other widths."""
        ours, theirs = ({**arm.changes, "ablate": None} for arm in (self, other))
        differ = self.changes.get("ablate") and not other.changes.get("ablate")
        return bool(differ) and not (self.match or other.match) and (self.bundle, ours) == (other.bundle, theirs)

    def blamed(self) -> AbstractContextManager[None]:
        return self.entry.blamed(f"the arm {self.name}")


class _ArmKeys(Section):
    name: Entry | None = None
    bundle: Entry | None = None
    match_parameters: Flag = False
    predictions: Entry | None = None
    retrain: Flag = False
    unlabelled: Entry | None = None


def read_changes(entry: Entry | None, folder: Path, *, common: bool = True) -> dict[str, Any]:
    """Checked overrides of a bundle's config. Paths are taken from ``folder``."""
    return dict(_change(key, value, folder, common) for key, value in (entry.pairs() if entry else ()))


def _change(key: Entry, entry: Entry, folder: Path, common: bool, also: Iterable[str] = ()) -> tuple[str, Any]:
    """One override's id and value. ``also`` are the other keys that may stand beside it, for "Did you mean"."""
    name = key.text().replace("::", "#")
    if "#" in name or name.startswith("_"):
        if "#dataset#data" in name or name in ("train#dataset", "validate#dataset"):
            raise key.error(f"a study cannot take {name}: it chooses the cases itself. Use 'scales' and 'test'.")
        if name.lstrip("+").startswith("validate#postprocessing"):
            raise key.error(f"a study cannot take {name}: all arms are scored alike. Use largest_component.")
        return name, _json(entry)
    if (plain := name.casefold().replace("-", "_").replace(" ", "_")) in REFUSED:
        raise key.error(f"a study cannot take {plain}: {REFUSED[plain]}.")
    name = key.choice("setting", [*also, *_CHANGES])
    if name in COMMON and not common:
        raise key.error(f"{name} must be the same in every arm, or the comparison is unfair. Put it under 'train'.")
    if name in SETTINGS:
        value = None if entry.is_blank else entry.read(name, SETTINGS[name].read)
        return name, str((folder / value).absolute()) if isinstance(value, Path) else value
    if name == "preset":
        return name, entry.read(name, word("thesis", "cpu", "auto"))
    value = entry.read(name, flag) if name == "norm" else _json(entry)
    if name == "mixer" and isinstance(value, dict):
        value.setdefault("_mode_", "callable")
    return "network_def" if name == "network" else name, value


def _json(entry: Entry) -> Any:
    try:
        return json.loads(json.dumps(entry.value()))
    except TypeError:
        raise entry.error("holds a date or another value that a config cannot take. Quote it.") from None


def read_arms(entry: Entry, folder: Path, match: bool) -> dict[str, Arm]:
    """Arms as a list or a mapping. ``match`` is the default of each one's ``match_parameters``."""
    listed: list[tuple[Entry | None, Entry]] = []
    for item in [entry] if entry.is_mapping else entry.items():
        keys = [key.text().casefold() for key, _ in item.pairs()] if item.is_mapping else []
        named = item is entry or (len(keys) == 1 and keys[0] not in (*_ArmKeys.model_fields, *_GROUPS))
        listed += item.pairs() if named else [(None, item)]
    arms: dict[str, Arm] = {}
    for name, body in listed:
        arm = _arm(name, body, folder, match)
        if arm.name.casefold() in map(str.casefold, arms):
            raise arm.entry.error(f"two arms are called '{arm.name}'. Give each its own name.")
        arms[arm.name] = arm
    if not arms:
        raise entry.error("there are no arms. Name at least one bundle.")
    return arms


def _arm(name: Entry | None, body: Entry, folder: Path, match: bool) -> Arm:
    fields: dict[str, Entry] = {} if body.is_mapping or body.is_blank else {"bundle": body}
    changes: dict[str, Any] = {}
    for key, entry in body.pairs() if body.is_mapping else ():
        field = key.text().casefold().replace("-", "_").replace("unlabeled", "unlabelled")
        if field in _GROUPS:
            changes |= read_changes(entry, folder, common=False)
        elif field in _ArmKeys.model_fields:
            fields[field] = entry
        else:
            changes.update([_change(key, entry, folder, False, _ArmKeys.model_fields)])
    keys = _ArmKeys.model_validate({"match_parameters": Entry.given(match, "")} | fields)
    name = keys.name or name
    if keys.predictions:
        masks = keys.predictions.path(folder).absolute()
        if other := [*changes, *fields.keys() - {"name", "predictions"}]:
            raise body.error(f"these masks are scored as they are, so {other[0]} has no effect. Remove it.")
        if not masks.is_dir():
            raise keys.predictions.error(f"{masks} is not a folder. Give a path from this file's folder.")
        return Arm(name.text() if name else masks.name, "", {}, False, name or body, masks)

    source = keys.bundle or name
    if source is None:
        raise body.error("this arm has no name. Add 'name:' or 'bundle:'.")
    names_no_bundle = not keys.bundle and source.text().lower() not in shipped()
    if names_no_bundle and changes.keys() & {"mixer", "network_def"}:
        bundle = "transformer"
        if changes.get("mixer", "attention") != "attention":
            changes.setdefault("position", "none")
    else:
        bundle = _bundle(source, folder)
    title = Path(bundle).name
    if name and (keys.bundle or (names_no_bundle and bundle in shipped())):
        title = name.text()
    if train_config(bundle).get("variant") == PRETRAINER:
        raise source.error(f"{title} does not segment. Under 'pretraining', write 'method: self-supervised'.")
    if changes.get("ablate") and name is None:
        title += " ablated"
    if keys.retrain or not (find_bundle(bundle) / WEIGHTS).is_file():
        return Arm(title, bundle, changes, keys.match_parameters, name or body, unlabelled=keys.unlabelled)
    if other := [*changes.keys() - PREDICTION.keys(), *fields.keys() & {"match_parameters", "unlabelled"}]:
        raise body.error(
            f"{title} is trained, and is used as it is, so {min(other)} has no effect. Remove that, or add "
            "'retrain: true' to train its recipe from random weights."
        )
    return Arm(title, bundle, changes, False, name or body, find_bundle(bundle).absolute())


def _bundle(entry: Entry, folder: Path) -> str:
    path = entry.path(folder)
    if not (path / "configs").is_dir() and len(Path(entry.text()).parts) == 1:
        return entry.choice("arm", shipped())
    try:
        return str(find_bundle(path).resolve())
    except VoxmixError as error:
        raise entry.error(str(error)) from None
