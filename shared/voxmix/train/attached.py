"""How our handlers find one another: each leaves itself on the engine's state.

They cannot be top-level ids that the list refers to, because MONAI's checks want each entry of ``train#handlers``
to be a component.
"""

from typing import Any

from ignite.engine import Engine

from ..errors import VoxmixError


def attached(engine: Engine, name: str) -> Any:
    if not hasattr(engine.state, name):
        raise VoxmixError(
            f"train#handlers lacks voxmix.train.{name.capitalize()}, or has it too late. "
            "Keep the list as it is and add yours with '+train#handlers'."
        )
    return getattr(engine.state, name)
