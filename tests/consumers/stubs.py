"""Makes MONAI Deploy and MONAI Label importable from where scripts/setup put them."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

FOLDER = Path(sys.prefix, "consumers")
#: Holoscan and Triton's client need CUDA, and no torchvision matches torch's CPU build.
STUBBED = ("holoscan", "tritonclient", "torchvision")


class Anything:
    def __init__(self, *arguments, **options):
        pass


class Stub(ModuleType):
    __path__, __all__ = (), ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (Anything,), {}) if name[0].isupper() else MagicMock())
        return getattr(self, name)


class Finder:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self) if name.partition(".")[0] in STUBBED else None

    def create_module(self, spec):
        return Stub(spec.name)

    def exec_module(self, module):
        pass


def install():
    import monai  # first, so that it takes no stub for the real thing

    monai.__path__.append(str(FOLDER / "monai"))
    sys.path.append(str(FOLDER))
    sys.meta_path.append(Finder())
