"""What a config asks for: its values, under its preset's, its task's, its pretrained bundle's and the user's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..bundle.catalog import WEIGHTS, find_trained
from ..bundle.record import Record, read_record
from ..config.readers import path
from ..config.settings import ARCHITECTURE, DEFAULTS, PRESET, SETTINGS, Settings, is_null, read_settings
from ..config.trained import DATA_LISTS
from ..config.tree import is_dynamic, part, walk
from ..config.workflow import Config, as_ids
from ..dataset.tasks import TASKS
from ..errors import VoxmixError, unknown
from ..zoo.variants import FAMILIES, short_run


@dataclass(frozen=True)
class Request:
    """A config's settings before any case has been read.

    Attributes:
        defaults, given: the values of the config with its preset applied, and those that the user has set.
        undecided: the settings that are left to the planner. ``defaults`` has the values that it starts from.
        next_round: whether the run goes on from its own bundle's weights, in that bundle, as MONAI Label asks.
        begun_earlier: whether voxmix 0.4 or earlier began the run, so that it keeps that release's rules of planning.
        begun_by_0_5: the same for voxmix 0.5.
        planned_on: the cases that the recipe, geometry and mirroring are fitted to, if they are not the training cases.
        unlabelled_cases: the only ones of ``unlabelled`` to learn from, if a study has chosen them.
    """

    config: Config
    preset: str
    defaults: Mapping[str, Any]
    given: Mapping[str, Any]
    undecided: frozenset[str] = frozenset()
    next_round: bool = False
    begun_earlier: bool = False
    begun_by_0_5: bool = False
    planned_on: Sequence[Mapping[str, Any]] = ()
    unlabelled_cases: Sequence[Mapping[str, Any]] = ()

    @property
    def has_todays_rules(self) -> bool:
        return not (self.begun_earlier or self.begun_by_0_5)

    @property
    def family(self) -> str:
        """A key of ``FAMILIES``, or ``encoder`` for self-supervised pretraining."""
        return self.config.tree["planner"]["family"]

    @property
    def multiple(self) -> list[int] | None:
        """What the sides of the network's input must divide by, if that is fixed."""
        return self.config.tree["planner"].get("multiple")

    @cached_property
    def pretrained(self) -> Record | None:
        """The record of ``pretrained``, if that is a bundle."""
        source = self.given.get("pretrained")
        return read_record(source) if source and source.is_dir() else None

    @property
    def inherited(self) -> dict[str, Any]:
        """The architecture that comes with the pretrained weights.

        Under ``auto``, a self-supervised encoder brings none. It must fit the network that the data call for, or the
        run could not be compared with one from random weights.
        """
        record = self.pretrained
        if not record or (record.self_supervised and self.undecided):
            return {}
        architecture = {name: DEFAULTS[name] for name in ("strides", "kernels", "layout")} | record.architecture
        return {name: architecture[name] for name in architecture if name in self.defaults and name != "drop_path"}

    @property
    def adapts(self) -> bool:
        """Whether a model that already segments these organs is to learn from unlabelled scans."""
        return bool(self.pretrained and self.settings.unlabelled and self.settings.keep_plan)

    @property
    def left_to_trial(self) -> list[str]:
        """Those of the settings of prediction that are tried on the patients who are set aside."""
        names = [name for name in ("mirror", "largest_component") if name not in self.given]
        planned = self.config.tree["presets"]["auto"] if self.preset == "auto" else dict.fromkeys(names, "auto")
        return [name for name in names if planned.get(name) == "auto"]

    @cached_property
    def settings(self) -> Settings:
        return self.settings_with({})

    def settings_with(self, chosen: Mapping[str, Any]) -> Settings:
        """The settings, with the planner's choices for the undecided ones."""
        values = dict(self.defaults)
        if task := self.given.get("task"):
            # Where the patch is fitted to the data, so is the spacing: the task's would leave it a few millimetres.
            is_fitted = self.given.get("patch_size", values["patch_size"]) == "auto"
            values |= TASKS[task] | ({"patch_size": "auto", "spacing": "auto"} if is_fitted else {})
        values |= {**chosen, **self.inherited}
        if "parameter_ratio" in values and ("width" in self.given or "width" in self.inherited):
            values["parameter_ratio"] = 0
        given = {name: value for name, value in self.given.items() if name not in chosen}
        context = {"bundle_root": self.config.bundle_root, "preset": self.preset, "given": frozenset(given)}
        return read_settings(values | given, **context)


def read_request(config: Config) -> Request:
    """Check a config's settings, and sort them into those given, those of its preset and those left to the planner."""
    preset = str(config.value("preset")).strip().lower()
    if preset not in config.tree["presets"] or preset == "_desc_":
        raise unknown("preset", config.value("preset"), [name for name in config.tree["presets"] if name != "_desc_"])
    forced, next_round = _round_of_monai_label(config)
    written = {name: config.tree[name] for name in config.setting_names if name in config.given} | forced
    defaults = preset_values(config, preset)
    undecided: set[str] = set()
    if _repeats_its_training(config, written):
        ran = preset_values(config, None)
        defaults |= {name: ran[name] for name in ran if defaults.get(name) == "auto" or name in ARCHITECTURE}
    elif preset == "auto" and part(config.tree, "planner#family") in FAMILIES:
        undecided = {name for name, value in (defaults | written).items() if name in PRESET and value == "auto"}
        start = short_run(config.tree["planner"]["family"], preset_values(config, "cpu"))
        defaults |= {name: start[name] for name in start if defaults.get(name) == "auto" or name in undecided}
        written = {name: value for name, value in written.items() if name not in undecided or _is_read(name, "auto")}

    def request(given: Mapping[str, Any]) -> Request:
        checked = read_settings(given).values
        if "pretrained" in checked and not _is_weights_file(checked["pretrained"]):
            checked["pretrained"] = find_trained(checked["pretrained"])
        return Request(config, preset, defaults, checked, frozenset(undecided), next_round)

    # Settings that are expressions come second, so that they can refer to the others.
    later = [name for name, node in written.items() if any(map(is_dynamic, walk(node)))]
    first = request({name: node for name, node in written.items() if name not in later})
    known = {name: value for name, value in as_ids(first.settings.values).items() if name not in later}
    known["settings"] = first.settings
    return request(written | {name: config.value(name, known) for name in later}) if later else first


def preset_values(config: Config, preset: str | None) -> dict[str, Any]:
    """The config's values with the differences of ``preset``, if it has that, and without regard to what is given."""
    values = {name: config.tree[name] for name in config.setting_names}
    for name, node in values.items():
        if name not in config.given:
            values[name] = config.value(name)
        elif name not in PRESET or node == "auto" or any(map(is_dynamic, walk(node))):
            values[name] = DEFAULTS[name]  # the user's value has taken the place of the config's
    for name in config.tree["presets"].get(preset, {}).keys() - {"_desc_"}:
        if name not in values:
            raise unknown(f"setting of the preset {preset}", name, values)
        values[name] = config.value(f"presets#{preset}#{name}")
    is_pretraining = part(config.tree, "planner#family") == "encoder"  # whose architecture is null unless it is given
    for name, value in values.items():
        if is_null(value) and DEFAULTS[name] is not None and not (is_pretraining and name in ARCHITECTURE):
            raise VoxmixError(f"the setting {name} is null. Give it a value, or leave it out.")
    undecided = {name: value for name, value in values.items() if value == "auto" and preset == "auto"}
    return read_settings({name: values[name] for name in values if name not in undecided}).values | undecided


def _repeats_its_training(config: Config, given: Mapping[str, Any]) -> bool:
    """Whether a trained bundle is built as it was trained: at its own preset, with its own plan or without data."""
    has_data = "dataset_dir" in given or part(config.tree, "train#dataset#data") != DATA_LISTS["train"]
    keeps_plan = read_settings({"keep_plan": config.value("keep_plan")}).keep_plan or given.get("keep_plan") is True
    return config.trained and "preset" not in config.changed and (keeps_plan or not has_data)


def _is_read(name: str, value: Any) -> bool:
    try:
        SETTINGS[name].read(value)
    except ValueError:
        return False
    return True


def _round_of_monai_label(config: Config) -> tuple[dict[str, Any], bool]:
    """The settings that a round in MONAI Label implies, and whether it replaces the bundle's own weights.

    MONAI Label gives a data list, a handler that loads the served weights, and no ``output_dir``.
    """
    root = config.bundle_root
    files = [part(handler, "load_path") for handler in part(config.tree, "train#handlers") or ()]
    served = [path(file) for file in files if isinstance(file, str)]
    served = [file for file in served if file.resolve().parent == (root / WEIGHTS).parent.resolve()]
    if not (served and config.trained):
        return {}, False
    if served[0].name != WEIGHTS.name:
        raise VoxmixError(f"{served[0]}: does not hold the network's weights. Choose {WEIGHTS.name}.")
    in_place = not config.given & {"output_dir", "dataset_dir"}
    implied = {"pretrained": root.absolute(), "keep_plan": True}
    return implied | ({"output_dir": root, "overwrite": True} if in_place else {}), in_place


def _is_weights_file(source: Path) -> bool:
    named_so = source.suffix.lower() in (".pt", ".pth", ".ckpt") and not source.is_dir()
    if named_so and not source.is_file():
        raise VoxmixError(f"{source}: no such file. Check the path.")
    return named_so
