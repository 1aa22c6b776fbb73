"""Finding the workflow when MONAI, MONAI Deploy or MONAI Label runs a config. voxmix's own commands pass theirs.

MONAI hands a component only its arguments, and keeps no record of which ids were overridden. Both are on the call
stack, and this is the only code that looks there.
"""

import inspect
import sys
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from ..errors import VoxmixError
from .workflow import Config, Workflow


def find_workflow() -> Workflow:
    """The workflow of the parser that is building this component."""
    callers: dict[str, Any] = {}  # the nearest object of each class whose method is running
    overridden: frozenset[str] | None = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "monai.bundle.scripts" and "args_file" in frame.f_code.co_varnames:
            overridden = _overridden_by_script(frame.f_locals)
        if "self" in frame.f_code.co_varnames:
            owner = frame.f_locals.get("self")
            callers = {kind.__name__: owner for kind in type(owner).__mro__} | callers
    if "ConfigParser" not in callers:
        raise VoxmixError("this step runs only from a bundle's config. Use 'monai.bundle.run' or 'voxmix'.")
    if client := callers.get("MonaiAlgo"):
        overridden = frozenset({*client.train_kwargs, *client.eval_kwargs})
    parser, folder = callers["ConfigParser"], _folder(callers)
    if str(folder.absolute()) not in sys.path:  # for the bundle's own code, since monai.bundle.load sets no bundle_root
        sys.path.append(str(folder.absolute()))
    return Workflow(parser, Config.of(parser, folder, overridden))


def _overridden_by_script(variables: dict[str, Any]) -> frozenset[str]:
    """The ids in the flags of ``python -m monai.bundle``, in its file of arguments, and in each overlay."""
    arguments = dict(ConfigParser.load_config_files(variables["args_file"] or {}))
    arguments |= variables.get("override") or variables.get("kwargs") or {}
    files = ensure_tuple(variables.get("config_file") or arguments.get("config_file"))
    return frozenset({*arguments, *(name for file in files[1:] for name in ConfigParser.load_config_file(file))})


def _folder(callers: dict[str, Any]) -> Path:
    if workflow := callers.get("ConfigWorkflow"):
        configs = Path(workflow.config_root_path).absolute()
        if workflow.parser is callers["ConfigParser"] and configs.name == "configs":
            return configs.parent
    if operator := callers.get("MonaiBundleInferenceOperator"):  # MONAI Deploy sets no bundle_root
        given = Path(operator.bundle_path)
        return given if given.is_dir() else given.absolute().parent.parent
    return Path()
