"""Running a bundle's own configs from Python, as ``python -m monai.bundle run`` does."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import merge_kv

from ..errors import VoxmixError, root_cause, some, user_error
from ..files import read_json, read_yaml
from ..store.catalog import find_bundle
from .settings import SETTINGS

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
    try:
        workflow.initialize()
        workflow.run()
        workflow.finalize()
    except Exception as error:
        if found := user_error(error):
            raise found from found.__cause__
        if changes := [*map(str, overlays), *(key for key in overrides if key not in (*SETTINGS, "preset"))]:
            cause = root_cause(error) if isinstance(error, RuntimeError) else error  # MONAI wraps in RuntimeError
            raise VoxmixError(
                f"the config failed with {type(cause).__name__}: {cause}\nCheck {some(changes)}. "
                "'python -m monai.bundle run' shows the whole traceback."
            ) from error
        raise


def open_workflow(
    kind: str, bundle: str | Path, overlays: Sequence[Path], overrides: Mapping[str, Any]
) -> ConfigWorkflow:
    """The workflow that :func:`run_bundle` runs, not yet initialised."""
    root = find_bundle(bundle)
    files = [str(root / "configs" / f"{name}.json") for name in _CONFIGS[kind]]
    workflow = ConfigWorkflow(files, workflow_type="infer" if kind == "inference" else "train")
    for overlay in overlays:
        for key, value in _read_overlay(overlay).items():
            _override(workflow.parser, key, value, f"{overlay}: ")
    for key, value in {**overrides, "bundle_root": root.absolute()}.items():
        _override(workflow.parser, key, value, "")
    if str(Path.cwd()) not in sys.path:  # as with "python -m", a config may name modules in the working directory
        sys.path.append(str(Path.cwd()))
    return workflow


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
