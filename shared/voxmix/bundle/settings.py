"""A run's settings: those that its config gives, over those of its task, its pretrained bundle and its preset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..dataset.tasks import TASKS
from ..errors import VoxmixError, unknown
from ..store.record import Record, read_record
from .catalog import WEIGHTS, find_trained
from .config import RunConfig, as_json, from_preset, is_dynamic, part, references, walk
from .readers import path
from .table import (
    ADDED,
    ARCHITECTURE,
    INHERITED,
    PREDICTION,
    PRESET,
    RECIPE,
    RUN,
    SETTINGS,
    SINCE_0_2,
    SPECIAL,
    Setting,
    Table,
    read_settings,
)

__all__ = ["ADDED", "ARCHITECTURE", "INHERITED", "PREDICTION", "PRESET", "RECIPE", "RUN", "SETTINGS", "SINCE_0_2"]
__all__ += ["SPECIAL", "Setting", "Settings"]
_FIRST_ARCHITECTURE = {name: ADDED[name] for name in ("strides", "kernels", "layout")}


class Settings(Table):
    """The checked settings, as attributes. As a config's ``settings``, it takes them from that config's top level.

    A ``task``'s values come before the preset's. But where the patch is fitted to the data, so is the spacing: the
    task's would leave a small patch a few millimetres. With ``pretrained``, the architecture's defaults are that
    bundle's instead.
    """

    def __init__(
        self,
        bundle_root: str | Path = ".",
        preset: str | None = None,
        presets: Mapping[str, Mapping[str, Any]] | None = None,
        **given: Any,
    ) -> None:
        self.bundle_root, self.preset, self.next_round = path(bundle_root), str(preset).strip().lower(), False
        if presets and self.preset not in presets:
            raise unknown("preset", preset, presets)
        self.chosen, self.reasons, self.measured = {}, {}, False
        self.preset_values = read_settings(presets[self.preset]) if presets else {}
        if (config := RunConfig.find()) and config.building == "settings":
            self.config = config
            self.bundle_root = config.folder if self.bundle_root == Path() else self.bundle_root
            self._take_from_config(given)
        else:
            self._take(given)

    @property
    def pretraining(self) -> Record | None:
        """The record of ``pretrained``, if that is a bundle."""
        return read_record(self.pretrained) if self.pretrained and self.pretrained.is_dir() else None

    def _take(self, given: Mapping[str, Any]) -> None:
        self.given, defaults = read_settings(given), dict(self.preset_values)
        if task := self.given.get("task"):
            fitted = (defaults | self.given).get("patch_size") == "auto"
            defaults |= read_settings(TASKS[task]) | ({"patch_size": "auto", "spacing": "auto"} if fitted else {})
        self.chosen = {name: value for name, value in self.chosen.items() if self.given.get(name, "auto") == "auto"}
        self.given = {name: value for name, value in self.given.items() if name not in self.chosen}
        defaults |= self.chosen
        if "pretrained" in self.given and not _is_weights(self.given["pretrained"]):
            self.given["pretrained"] = find_trained(self.given["pretrained"])
            inherited = _FIRST_ARCHITECTURE | read_record(self.given["pretrained"]).architecture
            defaults |= {name: inherited[name] for name in defaults.keys() & inherited.keys() - {"drop_path"}}
        if self.given.keys() & {"width", "pretrained"} and "parameter_ratio" in defaults:
            defaults["parameter_ratio"] = 0
        self.values = defaults | self.given

    def _take_from_config(self, passed: Mapping[str, Any]) -> None:
        """Settings that are expressions come second, so that they can refer to the others."""
        written, forced = self.config.written, self._round_of_monai_label()
        # A name that only other bundles have is free for the user's own id, if something refers to it.
        foreign = (
            set() if "encoder" in self.preset_values else {*ARCHITECTURE, *SPECIAL} - {*self.preset_values, "task"}
        )
        foreign &= set(references(written)) - passed.keys()
        names = self.names = [name for name in SETTINGS if name in written and name not in foreign]
        given = {name: written[name] for name in names if written[name] != from_preset(name) and name not in passed}
        later = [name for name, value in given.items() if any(map(is_dynamic, walk(value)))]
        self._take({name: value for name, value in given.items() if name not in later} | dict(passed) | forced)
        if later:
            self._publish([name for name in names if name not in later], settings=self)
            self._take(given | {name: self.config.get(name) for name in later} | dict(passed) | forced)
        self._publish(names)
        if self.preset == "auto" and self.fold != "each" and not (written["trained"] and self.keep_plan):
            self._fit_to_data()

    def _fit_to_data(self) -> None:
        """The config's cases and device need the settings, so they get them as they are until now."""
        from ..planning.auto import choose

        self._publish(self.names, settings=self)
        if not (choices := choose(self)):
            return
        self.preset_values |= choices.start
        self.chosen, self.reasons, self.measured = read_settings(choices.values), choices.reasons, choices.measured
        self._take(self.given)
        self._publish(self.names)

    def _publish(self, names: list[str], **more: Any) -> None:
        """``@name`` then gives the checked value. Paths stay the text that they were, which configs append to."""
        plain = {name: as_json(self.values.get(name)) for name in names}
        unset = {name: None for name in names if name not in self.values}
        self.config.publish({name: value for name, value in plain.items() if value is not None} | unset | more)

    def _round_of_monai_label(self) -> dict[str, Any]:
        """MONAI Label gives a data list, a handler that loads the served weights, and no ``output_dir``."""
        written, models = self.config.written, (self.bundle_root / WEIGHTS).parent.resolve()
        files = [part(handler, "load_path") for handler in part(written, "train#handlers") or ()]
        own = [path(file) for file in files if isinstance(file, str) and path(file).resolve().parent == models]
        if not (own and written.get("trained")):
            return {}
        if own[0].name != WEIGHTS.name:
            raise VoxmixError(f"{own[0]}: does not hold the network's weights. Choose {WEIGHTS.name}.")
        start = {"pretrained": self.bundle_root.absolute(), "keep_plan": True}
        self.next_round = written["output_dir"] == f"runs/{written['variant']}" and not written["dataset_dir"]
        return start | ({"output_dir": self.bundle_root, "overwrite": True} if self.next_round else {})


def _is_weights(source: Path) -> bool:
    named_so = source.suffix.lower() in (".pt", ".pth", ".ckpt") and not source.is_dir()
    if named_so and not source.is_file():
        raise VoxmixError(f"{source}: no such file. Check the path.")
    return named_so
