"""Refusing a config whose ids or arguments are misspelt. MONAI would pass over them, or bury them in a traceback."""

import inspect
import pydoc
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from monai.bundle import DEFAULT_MLFLOW_SETTINGS, ComponentLocator, ConfigComponent

from ..errors import VoxmixError, some, unknown
from ..nets.hardware import usable_device
from ..util.console import say
from .settings import PRESET
from .tree import is_dynamic, main_ids, part, references, target, walk
from .workflow import Config

#: The ids that MONAI knows or adds, as with ``--tracking``.
FROM_MONAI = ("imports", "finalize", *DEFAULT_MLFLOW_SETTINGS["configs"])
#: By job, the ids that only Python reads and that a bundle of 0.5 lacks.
_LATER = {"inference": ["template"], "evaluation": ["dose_goals"]}


def check_config(config: Config, kind: str, may_be_unused: Collection[str] = (), runs_here: bool = True) -> None:
    """Refuse an id that the bundle did not come with and that nothing refers to, and a part that cannot be built.

    Ids that start with an underscore are free for the user. ``kind`` names the job in messages. Unless it
    ``runs_here``, its device may be another machine's.
    """
    valid = [*config.shipped, *FROM_MONAI, *_LATER.get(kind, ()), "checksums"]
    used = {"#".join(name.split("#")[:depth]) for name in references(config.tree) for depth in (1, 2)}
    for name in main_ids(config.tree):
        if not (name in valid or name in used or name.rpartition("#")[2].startswith("_")):
            if name in PRESET and kind == "training":
                bundle = config.folder.name if config.trained else config.tree["variant"]
                raise VoxmixError(f"{bundle} has no setting {name}, unlike other bundles. Leave it out.")
            raise unknown(f"{kind} setting", name, valid)
    _check_references(config)
    if "tracking_uri" in config.tree and "tracking_uri" not in used:
        say("warning: tracking_uri has no effect without --tracking mlflow.")
    unused = [name for name in unread_settings(config) if name in config.given and name not in may_be_unused]
    if unused and kind != "evaluation" and config.has_changed_parts:
        say(f"warning: {some(unused)} will have no effect, because an override has replaced the part that reads it.")
    _check_arguments(config.tree, "")
    if runs_here:
        usable_device(config.value("device"), for_training=kind == "training")


def _check_references(config: Config) -> None:
    for name in config.changed:
        for wanted in references(part(config.tree, name)):
            if wanted.partition("#")[0] not in config.tree:
                raise VoxmixError(f"{name} refers to @{wanted}, which the config does not have. Correct it, or add it.")


def unread_settings(config: Config) -> list[str]:
    """The settings that act only through the config, and that none of its parts refers to."""
    texts = " ".join(filter(is_dynamic, walk(config.parts)))
    read = set(re.findall(r"@(?:settings\.)?(\w+)", texts.replace("@settings.epochs", "@max_epochs")))
    if "@recipe.architecture" in texts:
        return []
    return [name for name in config.setting_names if name in PRESET and not (name in read or PRESET[name].in_code)]


def find_target(name: str, where: str) -> Callable[..., Any]:
    """What a ``_target_`` names, by its full path or by MONAI's short name."""
    try:
        path = name if "." in name else ConfigComponent({"_target_": name}, locator=_locator()).resolve_module_name()
        component = pydoc.locate(path)
    except pydoc.ErrorDuringImport as error:
        raise VoxmixError(f"{where}_target_: {error}. Mend that file.") from error
    if not callable(component):
        raise VoxmixError(
            f"{where}_target_: '{name}' cannot be imported. Check the spelling. Your own code must be installed, "
            "in the working directory, or under the bundle's scripts/."
        )
    return component


@cache
def _locator() -> ComponentLocator:
    return ComponentLocator()


def _check_arguments(node: Any, where: str) -> None:
    if (name := target(node)) and not is_dynamic(name) and not node.get("_disabled_"):
        parameters = inspect.signature(find_target(name, where)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for key in node:
                if key not in parameters and not key.startswith("_"):
                    raise unknown(f"argument of {where.rstrip('#')}", key, parameters)
    if isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            _check_arguments(child, f"{where}{key}#")
