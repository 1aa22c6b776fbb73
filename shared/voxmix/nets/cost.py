"""Counting parameters and arithmetic without allocating a network, and solving widths for a parameter count."""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def count_flops(network: nn.Module, shape: Sequence[int]) -> int:
    """Floating-point operations of one forward pass in convolutions and matrix products; a multiply-add is two.

    Build the network under ``torch.device("meta")``, where the pass costs nothing.
    """
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network.eval()(torch.empty(*shape, device="meta"))
    return counter.get_total_flops()


def solve_widths(parameters: Callable[[list[int]], int], target: int, multiples: Sequence[int]) -> list[int]:
    """Stage widths whose network comes nearest to ``target`` parameters.

    The widths double from the nearest first one. The last stage, which holds the most parameters, then makes up the
    rest. Each width is a multiple of its stage's entry in ``multiples``.
    """

    def nearest(widths: Callable[[int], list[int]]) -> list[int]:
        limit = 1
        while parameters(widths(limit)) < target:
            limit *= 2
        above = bisect.bisect_left(range(limit), target, lo=limit // 2 + 1, key=lambda n: parameters(widths(n)))
        return min(
            map(widths, {max(above - 1, 1), min(above, limit)}), key=lambda found: abs(parameters(found) - target)
        )

    doubling = nearest(lambda n: [-(-(n * multiples[0] << i) // step) * step for i, step in enumerate(multiples)])
    return nearest(lambda n: [*doubling[:-1], n * multiples[-1]])
