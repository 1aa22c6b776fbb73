"""Which axes each stage of a U-Net halves and convolves along, by the rule of nnU-Net v2."""

import math
from collections.abc import Sequence

Triples = list[list[int]]


def topology(spacing: Sequence[float], patch_size: Sequence[float], min_edge: int = 4) -> tuple[Triples, Triples]:
    """The strides and the kernels of each stage, the finest first. A patch of one slice keeps both flat.

    A stage halves the axes that have at least twice ``min_edge`` voxels left and less than twice the finest spacing
    among those. A coarse axis is not convolved along until the others have caught up with it, or at the last stage.

    >>> topology([3, 1, 1], [8, 16, 16])
    ([[1, 1, 1], [1, 2, 2], [2, 2, 2]], [[1, 3, 3], [3, 3, 3], [3, 3, 3]])
    """
    axes = range(1 if patch_size[0] == 1 else 0, 3)
    mm, sides = {axis: spacing[axis] for axis in axes}, list(patch_size)
    strides, kernels, convolved = [[1, 1, 1]], [], set[int]()
    while long := [axis for axis in axes if sides[axis] >= 2 * min_edge]:
        halved = [axis for axis in long if mm[axis] / min(mm[other] for other in long) < 2]
        if len(halved) == 1 and sides[halved[0]] < 3 * min_edge:
            break
        convolved |= {axis for axis in axes if mm[axis] / min(mm.values()) < 2}
        kernels.append([3 if axis in convolved else 1 for axis in range(3)])
        strides.append([2 if axis in halved else 1 for axis in range(3)])
        for axis in halved:
            mm[axis], sides[axis] = 2 * mm[axis], math.ceil(sides[axis] / 2)
    return strides, [*kernels, [3 if axis in axes else 1 for axis in range(3)]]


def total_stride(strides: Sequence[Sequence[int]]) -> list[int]:
    """What each side of a patch must be a multiple of."""
    return [math.prod(axis) for axis in zip(*strides, strict=True)]


def token_size(spacing: Sequence[float], patch_size: Sequence[int], long_from: float = math.inf) -> list[int]:
    """Two voxels, and one along a coarse axis. Twice that along a side of the patch that is ``long_from`` or more."""
    sides = zip(spacing, patch_size, strict=True)
    return [(1 if mm > 2.5 * min(spacing) or side == 1 else 2) << (side >= long_from) for mm, side in sides]
