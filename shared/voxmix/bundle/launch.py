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

from ..config.settings import SETTINGS, is_null
from ..config.tree import copied
from ..config.workflow import Config, Workflow
from ..errors import VoxmixError, out_of_memory, root_cause, some, unknown, user_error
from ..migrate.configs import respelt
from ..util.files import read_json, read_yaml
from .catalog import find_bundle, read_config

_STEMS = {"training": ["train"], "inference": ["inference"], "evaluation": ["train", "evaluate"]}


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
    config = open_config(bundle, kind, overrides | {"dataset_dir": dataset_dir, "output_dir": output_dir}, overlays)
    with plain_errors([*map(str, overlays), *(key for key in overrides if key not in (*SETTINGS, "preset"))]):
        runner = _monai_workflow(config)
        runner.initialize()
        # This sets the id "workflow" in MONAI's parser, so the adapter need not search the call stack.
        Workflow(runner.parser, config)
        runner.run()
        runner.finalize()


def open_config(
    bundle: str | Path, kind: str, overrides: Mapping[str, Any] | None = None, overlays: Sequence[Path] = ()
) -> Config:
    """The config of a bundle's ``training``, ``inference`` or ``evaluation``. A null leaves a setting as it is."""
    root = find_bundle(bundle).absolute()
    overrides = dict(overrides or {})
    tracking = overrides.pop("tracking", None)
    changes = [(key, node, f"{overlay}: ") for overlay in overlays for key, node in _read_overlay(overlay).items()]
    changes += [(key, node, "") for key, node in overrides.items()]
    parser = ConfigParser({})
    for stem in _STEMS[kind]:
        for key, node in read_config(root, stem).items():
            merge_kv(parser, key, node)
    changes = [
        change for change in changes if not (change[0] in SETTINGS and change[0] in parser and is_null(change[1]))
    ]
    for key, node, source in changes:
        try:
            merge_kv(parser, key, respelt(node))
        except (KeyError, IndexError, ValueError) as error:
            raise VoxmixError(f"{source}the config has no place for '{key}'. Check each part of that id.") from error
    parser["bundle_root"] = root
    if tracking is not None:
        _track(parser, tracking)
    _find_own_code(root)
    with plain_errors([key for key, *_ in changes]):
        parser.resolve_macro_and_relative_ids()
    return Config.of(parser, root, frozenset(key for key, *_ in changes))


def open_workflow(
    bundle: str | Path, kind: str, overrides: Mapping[str, Any], overlays: Sequence[Path] = ()
) -> Workflow:
    """The workflow of :func:`open_config`, with the process's logging set up as the bundle says."""
    config = open_config(bundle, kind, overrides, overlays)
    _monai_workflow(config)
    return config.start()


def _monai_workflow(config: Config) -> ConfigWorkflow:
    """MONAI's runner, which also applies the bundle's ``logging.conf``. It holds ``config``, not the stored file."""
    runner = ConfigWorkflow(str(config.folder / "configs" / "train.json"))
    runner.parser.set({"_meta_": runner.parser["_meta_"], **copied(config.tree)})
    return runner


@contextmanager
def plain_errors(changes: Sequence[str] = ()) -> Iterator[None]:
    """Raise a user's error without MONAI's wrapping. Any other points to the config's ``changes``, if any."""
    try:
        yield
    except Exception as error:
        if known := user_error(error):
            raise known from known.__cause__
        if out_of_memory(error):
            raise VoxmixError("the network does not fit in the memory. Lower its width or --patch_size.") from error
        if not changes:
            raise
        cause = root_cause(error) if isinstance(error, RuntimeError) else error  # MONAI wraps in RuntimeError
        raise VoxmixError(
            f"the config failed with {type(cause).__name__}: {cause}\nCheck {some(changes)}. "
            "'python -m monai.bundle run' shows the whole traceback."
        ) from error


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
