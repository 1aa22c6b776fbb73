"""Reaching the workflow whose config is being evaluated.

MONAI hands a config's components only their own arguments. Catching a misspelt override, and writing a trained
bundle with the user's overrides in it, both need the whole config, which is found on the call stack.
"""

import copy
import inspect
from pathlib import Path
from typing import Any

from ..errors import VoxmixError


def _caller(class_name: str) -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if any(kind.__name__ == class_name for kind in type(owner).__mro__):
            return owner
        frame = frame.f_back
    return None


def parser() -> Any:
    """The ``ConfigParser`` that is resolving the current expression."""
    if (found := _caller("ConfigParser")) is None:
        raise VoxmixError("this step runs only from a bundle's config. Use 'monai.bundle.run' or 'voxmix'.")
    return found


def config() -> dict[str, Any]:
    """A copy of the config as written, with overlays and overrides applied and without the metadata."""
    return _copy({key: value for key, value in parser().get().items() if key != "_meta_"})


def own_folder() -> Path:
    """The bundle whose ``configs/`` the running config file is in, or else the working directory."""
    workflow = _caller("ConfigWorkflow")
    folder = Path(workflow.config_root_path).absolute() if workflow else Path()
    return folder.parent if folder.name == "configs" else Path()


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list | tuple) else copy.copy(value)
