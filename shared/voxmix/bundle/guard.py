"""The check that every config runs first. Configs of all releases name it by this path, so it stays here."""

import re
import sys

from .. import __version__
from ..config.trained import CONFIG_FORMAT
from ..errors import VoxmixError, shorten_tracebacks
from .catalog import PACKAGE


def require(version: str, config_format: int) -> str:
    """Refuse a config that is too new or too old for this voxmix. The first copy that a process imports serves all."""
    if getattr(sys.modules["__main__"].__spec__, "name", None) == "monai.bundle.__main__":
        shorten_tracebacks()  # the process is this one run's

    def release(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:2]]

    if config_format > CONFIG_FORMAT or release(version) > release(__version__):
        raise VoxmixError(
            f"this bundle needs voxmix {version} or later (config format {config_format}), but this process has "
            f"voxmix {__version__} from {PACKAGE}. Upgrade that, or run a packed bundle in a process of its own."
        )
    if config_format < CONFIG_FORMAT:
        raise VoxmixError(
            f"this bundle has the configs of voxmix {version}, which MONAI cannot run with voxmix {__version__}. "
            "Run 'voxmix upgrade BUNDLE' once. voxmix's own commands take the bundle as it is."
        )
    return __version__
