"""Where a run's config departs from the one that its variant ships with."""

import json
from collections.abc import Mapping
from typing import Any

from monai.bundle import DEFAULT_MLFLOW_SETTINGS

from ..bundle.catalog import blank_config
from ..bundle.config import Config, part
from ..bundle.table import MIXING, Table
from ..util.files import digest
from .legacy import as_first_released, with_requires

DEPARTURE = "the config's "
#: What MONAI's ``--tracking`` puts at a config's top level.
TRACKING_IDS = tuple(DEFAULT_MLFLOW_SETTINGS["configs"])
_OBSERVERS = ("MLFlow", "TensorBoard", "ClearML", "StatsHandler", "LogfileHandler", "MetricsSaver", "CheckpointSaver")
_NOT_COMPARED = {"bundle_root", "device", "preset", "presets", "stored_plan", "trained", "package", "validate", "run"}
_NOT_COMPARED |= {"training", "initialize", "finalize", "parallel_network", "locator_path", "settings", "training_run"}


def same_config(one: Any, other: Any) -> bool:
    """Whether two parts of a config say the same, whichever release spelt them."""
    parts = (as_first_released(with_requires(part, everywhere=True)) for part in (one, other))
    return len({json.dumps(part, sort_keys=True, default=str).replace("#", "::") for part in parts}) == 1


def without_observers(config: Config) -> Config:
    """``config`` with ``None`` for each handler that only watches, so that the others keep their ids."""
    for name in ("handlers", "train#handlers", "validate#handlers"):
        for at, handler in enumerate(handlers := part(config, name) or []):
            if any(kind in str(part(handler, "_target_")) for kind in _OBSERVERS):
                handlers[at] = None
    return config


def departures(settings: Table) -> dict[str, str]:
    """A hash for each top-level id that differs, apart from settings, data lists and validation."""
    config = without_observers(settings.config.written)
    blank = blank_config(config["variant"])
    config["train"]["dataset"]["data"] = blank["train"]["dataset"]["data"]
    if isinstance(handlers := config["train"].get("handlers"), list):
        config["train"]["handlers"] = list(filter(None, handlers))
    names = config.keys() - {*_NOT_COMPARED, *TRACKING_IDS, "variant", *MIXING, *settings.names}
    own = {name: config[name] for name in names if not same_config(config[name], blank.get(name))}
    return {DEPARTURE + name: digest(as_first_released(with_requires(node))) for name, node in own.items()}


def departed(identity: Mapping[str, Any]) -> list[str]:
    return [name.removeprefix(DEPARTURE) for name in identity if name.startswith(DEPARTURE)]
