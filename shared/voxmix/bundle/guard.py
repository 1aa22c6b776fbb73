"""The checks that every config runs first: the package's version, and ids that nothing would read."""

import inspect
import pydoc
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from monai.bundle import ComponentLocator, ConfigComponent

from .. import __version__
from ..errors import VoxmixError, shorten_tracebacks, some, unknown
from ..store.departures import TRACKING_IDS
from ..util.console import say
from ..util.files import read_json
from .catalog import PACKAGE, blank_config
from .config import CONFIG_FORMAT, Config, RunConfig, current, is_dynamic, needed, references, walk
from .table import ADDED, ARCHITECTURE, SPECIAL, Table

_FROM_MONAI = ("imports", "finalize", *TRACKING_IDS)


def require(version: str, config_format: int) -> str:
    """Refuse to serve a bundle that a later voxmix wrote. The first copy that a process imports serves them all."""
    if getattr(sys.modules["__main__"].__spec__, "name", None) == "monai.bundle.__main__":
        shorten_tracebacks()  # the process is this one run's

    def release(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:2]]

    if config_format > CONFIG_FORMAT or release(version) > release(__version__):
        raise VoxmixError(
            f"this bundle needs voxmix {version} or later (config format {config_format}), but this process has "
            f"voxmix {__version__} from {PACKAGE}. Upgrade that, or run a packed bundle in a process of its own."
        )
    return __version__


def check_config(kind: str, settings: Table | None = None, expected: Collection[str] = ()) -> None:
    """Refuse an id that the shipped config of this ``kind`` lacks and that nothing refers to, such as a misspelt one.

    Ids that start with an underscore are free for the user. A setting without effect gets a warning, unless it is
    among the ``expected``.
    """
    settings = settings or current().get("settings")
    config = settings.config.written
    known = blank_config("transformer", "inference") if kind == "inference" else blank_config(config["variant"])
    overlay = blank_config("transformer", "evaluate") if kind == "evaluation" else {}
    valid, given = [*known, *(key for key in overlay if "#" not in key), *_FROM_MONAI], list(map(str, config))
    for section in known.keys() & {"train", "validate"}:
        valid += [f"{section}#{key}" for key in known[section]]
        given += [f"{section}#{key}" for key in config.get(section, ())]
    used = {"#".join(name.split("#")[:depth]) for name in references(config) for depth in (1, 2)}
    for key in given:
        if not (key in valid or key in used or key.rpartition("#")[2].startswith("_")):
            if key in (*ARCHITECTURE, *SPECIAL, "checkpointing") and kind == "training":
                raise VoxmixError(f"{config['variant']} has no setting {key}, unlike other bundles. Leave it out.")
            raise unknown(f"{kind} setting", key, valid)
    if "tracking_uri" in config and "tracking_uri" not in used:
        say("warning: tracking_uri has no effect without --tracking mlflow.")
    if kind != "evaluation":
        _check_use(settings, config, known, expected)
    _check_arguments(config, "", settings.config)
    device = settings.config.get("device")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise VoxmixError(
            f"the device '{device}' is not available. Use 'cpu', or 'cuda:0' if there is a GPU."
        ) from error


def _check_use(settings: Table, config: Config, shipped: Config, expected: Collection[str]) -> None:
    """A setting may have lost its place in the config: to an override, or because the bundle is older."""
    lost = settings_in_use(shipped) - settings_in_use(config) - {"search", "ablate"}  # code reads these two as well
    unused = [name for name, value in settings.given.items() if name in lost and value != ADDED.get(name)]
    stored = settings.config.folder / "configs" / ("train.json" if "train" in config else "inference.json")
    if older := [name for name in unused if name in ADDED and stored.is_file() and name not in read_json(stored)]:
        raise VoxmixError(f"this bundle is older than the setting {older[0]}. Leave it out, or train a new bundle.")
    if unused := [name for name in unused if name not in expected]:
        say(f"warning: {some(unused)} will have no effect, because an override has replaced the part that reads it.")


def settings_in_use(config: Config) -> set[str]:
    parts = needed(config, ["run"], stop=["settings"])
    texts = " ".join(filter(is_dynamic, walk(parts))).replace("@settings.epochs", "@max_epochs")
    return set(re.findall(r"@(?:settings\.|architecture\[')?(\w+)", texts))


def find_target(name: str, where: str, locator: ComponentLocator | None = None) -> Callable[..., Any]:
    """What a ``_target_`` names, by its full path or by MONAI's short name."""
    try:
        target = pydoc.locate(ConfigComponent({"_target_": name}, locator=locator).resolve_module_name())
    except pydoc.ErrorDuringImport as error:
        raise VoxmixError(f"{where}_target_: {error}. Mend that file.") from error
    if not callable(target):
        raise VoxmixError(
            f"{where}_target_: '{name}' cannot be imported. Check the spelling. Your own code must be installed, "
            "in the working directory, or under the bundle's scripts/."
        )
    return target


def _check_arguments(node: Any, where: str, config: RunConfig) -> None:
    """Name a misspelt component or argument in one line; MONAI would bury it in a long traceback."""
    if isinstance(node, Mapping) and isinstance(name := node.get("_target_"), str) and not node.get("_disabled_"):
        name = config.get(f"{where}_target_") if is_dynamic(name) else name
        parameters = inspect.signature(find_target(name, where, config.parser.locator)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in node:
                if key not in parameters and not key.startswith("_"):
                    raise unknown(f"argument of {where.rstrip('#')}", key, parameters)
    if isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            _check_arguments(child, f"{where}{key}#", config)
