"""How our handlers find one another: each leaves itself on the engine's state.

They cannot be top-level ids that the list refers to, because MONAI's checks want each entry of ``train#handlers``
to be a component.
"""

import inspect
from typing import Any

from ignite.engine import Engine

from ..errors import VoxmixError


def handlers_of(engine: Engine, kind: Any) -> list[Any]:
    """The engine's handlers that are instances of ``kind``, whether they were attached whole or by a method."""
    functions = (inspect.unwrap(entry[0]) for entries in engine._event_handlers.values() for entry in entries)
    owners = (getattr(function, "__self__", function) for function in functions)
    return list({id(owner): owner for owner in owners if isinstance(owner, kind)}.values())


def attached(engine: Engine, name: str) -> Any:
    if not hasattr(engine.state, name):
        raise VoxmixError(
            f"train#handlers lacks voxmix.train.{name.capitalize()}, or has it too late. "
            "Keep the list as it is and add yours with '+train#handlers'."
        )
    return getattr(engine.state, name)
