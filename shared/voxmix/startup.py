"""Importing MONAI in half the time, for a command that has the process to itself.

MONAI imports all its modules, and those import every optional library that is installed. Here MONAI and Ignite get
stand-ins for the slowest ones, which import the real thing when it is first used. No other code sees a stand-in.
"""

import builtins
import gc
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

DEFERRED = (
    "jsonschema",
    "matplotlib",
    "mlflow",
    "pandas",
    "requests",
    "scipy.optimize",
    "scipy.signal",
    "scipy.sparse",
    "scipy.spatial",
    "torch.distributed.optim",
    "torch.utils.tensorboard",
)
_OWNERS = ("monai.", "ignite.")
_import, _import_module = builtins.__import__, importlib.import_module


def import_monai() -> None:
    if "monai" in sys.modules:
        return
    builtins.__import__, importlib.import_module = _deferring(_import), _deferring(_import_module)
    gc.disable()  # it would go through all that has been imported again and again, and once more at the exit
    try:
        _import_module("monai.bundle")
    finally:
        builtins.__import__, importlib.import_module = _import, _import_module
        gc.freeze()
        gc.enable()


def _is_importing() -> bool:
    return builtins.__import__ is not _import


def _deferring(load: Callable[..., Any]) -> Callable[..., Any]:
    def deferring(name: str, *args: Any, **kwargs: Any) -> Any:
        if (
            _is_importing()
            and any(f"{name}.".startswith(f"{one}.") for one in DEFERRED)
            and sys._getframe(1).f_globals.get("__name__", "").startswith(_OWNERS)
            and importlib.util.find_spec(name.partition(".")[0])
        ):
            return _StandIn(name, lambda: load(name, *args, **kwargs))
        return load(name, *args, **kwargs)

    return deferring


class _StandIn:
    """For the ``module`` that ``fetch`` imports, or for a function or class of it."""

    def __init__(self, module: str, fetch: Callable[[], Any]) -> None:
        self.__module, self.__fetch = module, fetch

    def __getattr__(self, name: str) -> Any:
        if name == "__version__":
            return _import_module(self.__module.partition(".")[0]).__version__
        if _is_importing():
            return _StandIn(self.__module, lambda: getattr(self.__fetch(), name))
        return getattr(self.__real(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__real()(*args, **kwargs)

    def __instancecheck__(self, thing: Any) -> bool:
        return isinstance(thing, self.__real())

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (self.__real(),)

    def __real(self) -> Any:
        """All stand-ins of the library give way now, because an ``except`` clause takes none."""
        library = self.__module.partition(".")[0]
        for names in [vars(module) for name, module in sys.modules.items() if name.startswith(_OWNERS)]:
            for name, one in list(names.items()):
                if type(one) is _StandIn and one.__module.partition(".")[0] == library:
                    names[name] = one.__fetch()
        return self.__fetch()
