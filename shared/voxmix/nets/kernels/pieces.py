"""When the CPU kernels apply, and how they work on a few tokens at a time without gradients.

TorchScript cannot compile the kernels. It skips a branch whose condition starts with ``not torch.jit.is_scripting()``,
so every caller asks that first.

Intermediate results of a few megabytes stay in the cache and reuse their memory. One of a hundred megabytes is fetched
from the operating system page by page, which can take longer than computing it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

VALUES_AT_ONCE = 1 << 19
LEAST_TOKENS = 1024  # a matrix product with fewer rows spends its time reading the weights

_DEVICES = ["cpu"]


@contextmanager
def meta_as_cpu() -> Iterator[None]:
    """Let meta tensors take the kernels too, so that a step without values makes the tensors that a CPU's would."""
    _DEVICES.append("meta")
    try:
        yield
    finally:
        _DEVICES.pop()


@torch.jit.unused
def eager_cpu(x: Tensor) -> bool:
    """Whether ``x`` is an ordinary 32-bit CPU tensor, with nothing tracing or transforming the operations."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and type(x) is Tensor
        and x.device.type in _DEVICES
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


@torch.jit.unused
def piecewise(module: Any, x: Tensor) -> bool:
    """Whether ``module`` may run its layers on pieces of ``x``: no gradient is wanted, and no hook awaits the whole."""
    return (
        eager_cpu(x)
        and not torch.is_grad_enabled()
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    )


def allocate(*shape: int) -> Tensor:
    """An empty tensor. NumPy asks Linux for huge pages, so a large one takes 512 times fewer page faults."""
    return torch.from_numpy(np.empty(shape, np.float32))


def slices_at_once(values_a_slice: int) -> int:
    return max(VALUES_AT_ONCE // values_a_slice, 1)


def tokens_at_once(channels: int) -> int:
    return max(VALUES_AT_ONCE // channels, LEAST_TOKENS)


def slab_ranges(batch: int, depth: int, slices: int) -> list[tuple[slice, int, int]]:
    """(samples, first slice, end) in memory order: several whole samples if they fit in ``slices``, else parts."""
    samples = max(slices // depth, 1)
    return [
        (slice(sample, sample + samples), start, min(start + slices, depth))
        for sample in range(0, batch, samples)
        for start in range(0, depth, slices)
    ]


def join(slabs: Iterable[Tensor], shape: Sequence[int]) -> Tensor:
    """Put together channels-last slabs that come in memory order, holding only one at a time."""
    result = allocate(*shape)
    rest = result.view(-1)
    for slab in slabs:
        if slab.shape == result.shape:
            return slab
        rest[: slab.numel()].view(slab.shape).copy_(slab)
        rest = rest[slab.numel() :]
    return result


def add_by_tokens(x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
    """``x + branch(x)`` for a branch that treats each token alone. It may overwrite ``x``."""
    x = x.contiguous()
    for tokens in x.view(-1, x.shape[-1]).split(tokens_at_once(x.shape[-1])):
        tokens += branch(tokens)
    return x


def by_windows(x: Tensor, order: Tensor, mix: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """Gather a few windows, mix them and scatter them back, which stands for rolling and partitioning the whole grid.

    ``order`` is (windows, tokens): each token's place in the flattened ``x``. ``mix`` is told which windows it has.
    """
    channels = x.shape[-1]
    tokens, result = x.reshape(-1, channels), allocate(*x.shape)
    step = max(tokens_at_once(channels) // order.shape[1], 1)
    for start in range(0, len(order), step):
        some = slice(start, start + step)
        places = order[some].flatten()
        mixed = mix(tokens.index_select(0, places).view(-1, order.shape[1], channels), some)
        result.view(-1, channels).index_copy_(0, places, mixed.view(-1, channels))
    return result


def maximum_slabs(x: Tensor) -> Iterator[Tensor]:
    return _combined(x, torch.maximum)


def mean_slabs(x: Tensor) -> Iterator[Tensor]:
    """Neighbours outside the grid count as zeros."""
    return (total.div_(27) for total in _combined(x, torch.add))


def _combined(x: Tensor, combine: Callable[..., Tensor]) -> Iterator[Tensor]:
    b, d, h, w, c = x.shape
    for samples, start, stop in slab_ranges(b, d, slices_at_once(h * w * c)):
        slab = _along(x[samples], 1, start, stop, combine)
        yield _along(_along(slab, 2, 0, h, combine), 3, 0, w, combine)


def _along(x: Tensor, axis: int, start: int, stop: int, combine: Callable[..., Tensor]) -> Tensor:
    result = x.narrow(axis, start, stop - start).clone()
    for offset in (-1, 1):
        first, end = max(start + offset, 0), min(stop + offset, x.shape[axis])
        part = result.narrow(axis, first - offset - start, end - first)
        combine(part, x.narrow(axis, first, end - first), out=part)
    return result
