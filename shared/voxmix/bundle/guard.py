"""The checks that every config runs first: the package's version, and ids that nothing would read."""

import inspect
import json
import pydoc
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.bundle import DEFAULT_MLFLOW_SETTINGS, ComponentLocator, ConfigComponent

from .. import __version__
from ..errors import VoxmixError, shorten_tracebacks, unknown
from ..generate import template
from ..settings.variants import VARIANTS
from ..store.catalog import PACKAGE
from . import live
from .identity import blank_config
from .settings import ADDED, ARCHITECTURE, SPECIAL, Settings

_FROM_MONAI = ("imports", "save_execute_config", *DEFAULT_MLFLOW_SETTINGS["configs"])


def require(version: str, config_format: int) -> str:
    """Refuse to serve a bundle that a later voxmix wrote. The first copy that a process imports serves them all."""
    shorten_tracebacks()

    def release(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:2]]

    if config_format > template.CONFIG_FORMAT or release(version) > release(__version__):
        raise VoxmixError(
            f"this bundle needs voxmix {version} or later (config format {config_format}), but this process has "
            f"voxmix {__version__} from {PACKAGE}. Upgrade that, or run a packed bundle in a process of its own."
        )
    return __version__


def check_config(kind: str) -> None:
    """Refuse an id that the template of this ``kind`` lacks and that nothing refers to, such as a misspelt override.

    Ids that start with an underscore are free for the user.
    """
    config = live.config()
    known = template.inference(VARIANTS["transformer"]) if kind == "inference" else blank_config(config["variant"])
    overlay = template.evaluate() if kind == "evaluation" else {}
    valid = [*known, *(key for key in overlay if "#" not in key), "finalize", *_FROM_MONAI]
    given = list(map(str, config))
    for section in known.keys() & {"train", "validate"}:
        valid += [f"{section}#{key}" for key in known[section]]
        given += [f"{section}#{key}" for key in config.get(section, ())]
    text = json.dumps(config, default=str).replace("::", "#")
    for key in given:
        if not (key in valid or key.rpartition("#")[2].startswith("_") or re.search(rf"@{re.escape(key)}\b", text)):
            if key in (*ARCHITECTURE, *SPECIAL, "checkpointing") and kind == "training":
                raise VoxmixError(f"{config['variant']} has no setting {key}, unlike other bundles. Leave it out.")
            raise unknown(f"{kind} setting", key, valid)
    for key, then in ADDED.items():
        own: dict[str, Any] = {key: config.get(key)}
        if f'"@{key}"' not in text and Settings(**own).values.get(key, then) != then:
            raise VoxmixError(f"this bundle is older than the setting {key}. Leave it out, or train a new bundle.")
    _check_arguments(config, "")
    device = live.parser().get_parsed_content("device")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise VoxmixError(
            f"the device '{device}' is not available. Use 'cpu', or 'cuda:0' if there is a GPU."
        ) from error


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


def _check_arguments(node: Any, where: str) -> None:
    """Name a misspelt component or argument in one line; MONAI would bury it in a long traceback."""
    if isinstance(node, Mapping) and isinstance(name := node.get("_target_"), str) and not node.get("_disabled_"):
        parameters = inspect.signature(find_target(name, where, live.parser().locator)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in node:
                if key not in parameters and not key.startswith("_"):
                    raise unknown(f"argument of {where.rstrip('#')}", key, parameters)
    if isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            _check_arguments(child, f"{where}{key}#")
