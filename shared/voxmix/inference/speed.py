"""Giving a config's inferer the runtime and the precision that the settings ask for."""

from typing import Any

import torch

from ..bundle.settings import Settings
from ..errors import VoxmixError
from ..transforms.cache import default_cache_dir
from .runtime import PLAIN, Runtime
from .windows import SlidingWindows


def runtime_of(settings: Settings) -> Runtime:
    """Unless they are set, prediction is as fast as it can be, and scores are the same on every machine."""
    name, precision = PLAIN if "validate" in settings.config.written else ("auto", "auto")
    cache = (settings.cache_dir or default_cache_dir()) / "compiled"
    return Runtime(settings.runtime or name, settings.precision or precision, cache)


def add_runtime(inferer: Any, settings: Settings) -> None:
    """No config names the runtime, so that the bundles of every release get it alike."""
    runtime = runtime_of(settings)
    runtime.require(torch.device(settings.config.get("device")))
    if isinstance(inferer, SlidingWindows):
        inferer.runtime = runtime
    elif runtime.name == "openvino" or runtime.precision == "bfloat16":
        raise VoxmixError("runtime and precision need voxmix's sliding windows, not the config's. Leave them out.")
