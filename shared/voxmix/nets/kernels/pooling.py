"""Pooling over 3×3×3 neighbours one axis after another: 6 operations a value instead of 26. No gradients."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .pieces import slab_ranges, slices_at_once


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
