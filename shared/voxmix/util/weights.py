"""Reading and writing tensors on disk. Reading never unpickles anything but tensors and plain values."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import VoxmixError, some
from .files import atomic


def save_tensors(path: Path, content: Mapping[str, Any]) -> None:
    with atomic(path, durable=True) as temporary, temporary.open("wb") as stream:
        try:
            torch.save(content, stream)
        except RuntimeError as error:  # torch's zip writer reports whatever interrupted a write in its own words
            raise error.__context__ or error from None


def load_tensors(path: Path, remedy: str = "Copy or download it again.") -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise VoxmixError(f"{path}: truncated, damaged, or holding more than tensors. {remedy}") from error
    if not isinstance(content, dict):
        raise VoxmixError(f"{path}: holds no dictionary of tensors. {remedy}")
    return content


def load_weights(network: torch.nn.Module, path: Path) -> None:
    """Load a state dict that must fit ``network`` exactly."""
    state, wanted = load_tensors(path), network.state_dict()
    shapes = {name: getattr(value, "shape", None) for name, value in state.items()}
    if faults := [name for name in {**wanted, **state} if name not in wanted or shapes.get(name) != wanted[name].shape]:
        raise VoxmixError(
            f"{path}: does not fit the config's network ({some(faults, 3)}). "
            "Use the configs that were written with these weights."
        )
    network.load_state_dict(state)
