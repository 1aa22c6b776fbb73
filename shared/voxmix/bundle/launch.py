"""Running a bundle's own configs from Python, as ``python -m monai.bundle run`` does."""

import copy
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle import DEFAULT_MLFLOW_SETTINGS, ConfigParser, ConfigWorkflow
from monai.bundle.utils import merge_kv

from ..errors import VoxmixError, out_of_memory, root_cause, some, unknown, user_error
from ..util.files import read_json, read_yaml
from .catalog import find_bundle
from .config import RunConfig
from .table import SETTINGS

_CONFIGS = {"training": ["train"], "inference": ["inference"], "evaluation": ["train", "evaluate"]}


def run_bundle(
    kind: str,
    bundle: str | Path,
    dataset_dir: Path,
    output_dir: Path,
    /,
    overlays: Sequence[Path] = (),
    **overrides: Any,
) -> None:
    """Run ``training``, ``inference`` or ``evaluation`` of a bundle, given by name or folder.

    ``overlays`` are JSON or YAML files that are laid over its config, and ``overrides`` go over those.

    Raises:
        VoxmixError: for bad settings or data, without MONAI's wrapping.
    """
    folders = {"dataset_dir": dataset_dir, "output_dir": output_dir}
    workflow = open_workflow(kind, bundle, overlays, overrides | folders)
    with plain_errors([*map(str, overlays), *(key for key in overrides if key not in (*SETTINGS, "preset"))]):
        workflow.initialize()
        workflow.run()
        workflow.finalize()


def open_workflow(
    kind: str, bundle: str | Path, overlays: Sequence[Path], overrides: Mapping[str, Any]
) -> ConfigWorkflow:
    """The workflow that :func:`run_bundle` runs, not yet initialised."""
    root, overrides = find_bundle(bundle), dict(overrides)
    files, tracking = _files(root, kind), overrides.pop("tracking", None)
    workflow = ConfigWorkflow(files, workflow_type="infer" if kind == "inference" else "train")
    for overlay in overlays:
        for key, value in _read_overlay(overlay).items():
            _override(workflow.parser, key, value, f"{overlay}: ")
    for key, value in {**overrides, "bundle_root": root.absolute()}.items():
        _override(workflow.parser, key, value, "")
    if tracking is not None:
        _track(workflow.parser, tracking)
    _find_own_code(root)
    return workflow


def open_config(root: Path, kind: str, overrides: Mapping[str, Any]) -> RunConfig:
    """A bundle's config alone, to build parts of. Unlike a workflow, it leaves the process's logging as it is."""
    parser = ConfigParser()
    parser.read_config(_files(root, kind))
    for key, value in {**overrides, "bundle_root": root.absolute()}.items():
        _override(parser, key, value, "")
    _find_own_code(root)
    return RunConfig(parser, root.absolute())


@contextmanager
def plain_errors(changes: Sequence[str] = ()) -> Iterator[None]:
    """Raise a user's error without MONAI's wrapping. Any other points to the config's ``changes``, if any."""
    try:
        yield
    except Exception as error:
        if found := user_error(error):
            raise found from found.__cause__
        if out_of_memory(error):
            raise VoxmixError("the network does not fit in the memory. Lower its width or --patch_size.") from error
        if not changes:
            raise
        cause = root_cause(error) if isinstance(error, RuntimeError) else error  # MONAI wraps in RuntimeError
        raise VoxmixError(
            f"the config failed with {type(cause).__name__}: {cause}\nCheck {some(changes)}. "
            "'python -m monai.bundle run' shows the whole traceback."
        ) from error


def _files(root: Path, kind: str) -> list[str]:
    return [str(root / "configs" / f"{name}.json") for name in _CONFIGS[kind]]


def _find_own_code(root: Path) -> None:
    if str(Path.cwd()) not in sys.path:  # as with "python -m", a config may name modules in the working directory
        sys.path.append(str(Path.cwd()))
    if (root / "scripts").is_dir():  # every bundle's own code has this one name
        for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
            del sys.modules[name]
        importlib.invalidate_caches()


def _track(parser: ConfigParser, tracking: Any) -> None:
    if tracking != "mlflow":
        raise unknown("tracking", tracking, ["mlflow"])
    if not importlib.util.find_spec("mlflow"):
        raise VoxmixError("--tracking mlflow needs MLflow. Install 'voxmix[mlflow]'.")
    settings = copy.deepcopy(DEFAULT_MLFLOW_SETTINGS)
    settings["configs"]["save_execute_config"] = False  # MONAI would write the config, paths and all, into the bundle
    ConfigWorkflow.patch_bundle_tracking(parser, settings)


def _read_overlay(path: Path) -> dict[str, Any]:
    content = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
    if not isinstance(content, dict):
        raise VoxmixError(f"{path}: holds no settings. Write one 'name: value' a line.")
    return {str(key): value for key, value in content.items()}


def _override(parser: ConfigParser, key: str, value: Any, source: str) -> None:
    try:
        merge_kv(parser, key, value)
    except (KeyError, IndexError, ValueError) as error:
        raise VoxmixError(f"{source}the config has no place for '{key}'. Check each part of that id.") from error
