"""Removing modules from any network by name."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import VoxmixError, some, unknown


class Removed(nn.Module):
    """Stands where a module was, and hands on the first of its arguments."""

    def forward(self, x: Tensor, *others: Any, **named: Any) -> Tensor:
        return x


def remove_modules(network: nn.Module, names: Sequence[str], shape: Sequence[int] | None = None) -> nn.Module:
    """Replace each named module of ``network`` by :class:`Removed`, in place. Of a list, each entry is replaced.

    A ``*`` in a name stands for any text within one of its parts. With the ``shape`` of an input, a trial pass shows
    first that each of those modules runs, and returns a tensor shaped like its first argument.

    Raises:
        VoxmixError: if a name matches nothing or the trial fails. Nothing is removed then.
    """
    modules = {name: module for name, module in network.named_modules(remove_duplicate=False) if name}
    chosen: dict[str, nn.Module] = {}
    for pattern in names:
        matches = [name for name in modules if fnmatchcase(name, pattern) and name.count(".") == pattern.count(".")]
        if not matches:
            raise unknown("module to ablate", pattern, modules)
        for name in matches:
            chosen |= _callable(name, modules[name])
    if shape:
        _try(network, chosen, shape)
    gone = set(chosen.values())
    places = [name for name, module in modules.items() if module in gone]
    for name in places[::-1]:  # the inner ones first
        network.set_submodule(name, Removed())
    try:
        if shape:
            _try(network, {}, shape)
    except (AttributeError, TypeError) as error:
        for name in places:
            network.set_submodule(name, modules[name])
        raise VoxmixError(
            f"ablate: the network looks inside {some(chosen, 3)} ({error}). Name the module that holds them."
        ) from None
    return network


def transformer_modules(network: nn.Module) -> list[str]:
    """The outermost modules that look like a Transformer's blocks, with ``*`` for their numbers."""
    names: list[str] = []
    for name, module in network.named_modules():
        kind, parts = type(module).__name__, " ".join(type(part).__name__ for part in module.children())
        block = re.search(r"Transformer\w*(Block|Layer)|^Transformer(En|De)coder$|Attention", kind) or (
            kind.endswith(("Block", "Layer")) and "Attention" in parts
        )
        if name and block and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    return list(dict.fromkeys(re.sub(r"\d+", "*", name) for name in names))


def _callable(name: str, module: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(module, nn.ModuleList | nn.ModuleDict):
        return {name: module}
    layers: dict[str, nn.Module] = {}
    for key, child in module.named_children():
        layers |= _callable(f"{name}.{key}", child)
    return layers


def _try(network: nn.Module, chosen: dict[str, nn.Module], shape: Sequence[int]) -> None:
    keeps: dict[nn.Module, bool] = {}

    def note(module: nn.Module, given: tuple[Any, ...], result: Any) -> None:
        shapes = [value.shape for value in (*given[:1], result) if isinstance(value, Tensor)]
        keeps[module] = keeps.get(module, True) and len(shapes) == 2 and shapes[0] == shapes[1]

    hooks, training = [module.register_forward_hook(note) for module in chosen.values()], network.training
    try:
        with torch.no_grad():
            network.eval()(next(network.parameters()).new_zeros(*shape))
    finally:
        network.train(training)
        for hook in hooks:
            hook.remove()
    if idle := [name for name, module in chosen.items() if module not in keeps]:
        raise VoxmixError(f"ablate: the network does not call {some(idle, 3)} when it predicts. Name modules it calls.")
    if changing := [name for name, module in chosen.items() if not keeps[module]]:
        raise VoxmixError(
            f"ablate: {some(changing, 3)} cannot be removed, for what comes out is not one tensor shaped like what "
            "goes in. Name whole residual blocks."
        )
