"""A network's parameters, arithmetic and time, and solving widths for a parameter count."""

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from .hardware import tuned


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def count_flops(network: nn.Module, shape: Sequence[int], device: str = "meta") -> int:
    """Floating-point operations of one forward pass in convolutions and matrix products; a multiply-add is two.

    Build the network under ``torch.device("meta")``, where the pass costs nothing, or name the ``device`` it is on.
    """
    fused = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}  # torch counts it as 0
    # Under a device context, torch's Transformer layers also avoid their fused forms, which have no count either.
    with torch.device(device), FlopCounterMode(display=False, custom_mapping=fused) as counter, torch.no_grad():
        network.eval()(torch.zeros(*shape))
    return counter.get_total_flops()


def _attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def time_forward(network: nn.Module, shape: Sequence[int], device: torch.device) -> float:
    """The median wall seconds of one forward pass in eval mode without gradients. The network moves to ``device``.

    After one pass to warm up, up to 25 are timed: as many as fill 2 s, and three unless they have taken 20 s.
    """
    network, patch = network.to(device).eval(), torch.randn(*shape, device=device)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return perf_counter()

    seconds: list[float] = []
    with torch.no_grad(), tuned(tf32=False):
        network(patch)
        while len(seconds) < 25 and sum(seconds) < (20 if len(seconds) < 3 else 2):
            start = now()
            network(patch)
            seconds.append(now() - start)
    return statistics.median(seconds)


def solve_widths(
    parameters: Callable[[list[int]], int], target: int, multiples: Sequence[int], like: Sequence[int] = ()
) -> list[int]:
    """Stage widths whose network comes nearest to ``target`` parameters.

    The widths double from the nearest first one, or keep the proportions of ``like``. The last stage, which holds the
    most parameters, then makes up the rest. Each width is a multiple of its stage's entry in ``multiples``.
    """

    def nearest(widths: Callable[[int], list[int]]) -> list[int]:
        limit = 1
        while parameters(widths(limit)) < target:
            limit *= 2
        above = bisect.bisect_left(range(limit), target, lo=limit // 2 + 1, key=lambda n: parameters(widths(n)))
        candidates = map(widths, {max(above - 1, 1), min(above, limit)})
        return min(candidates, key=lambda candidate: abs(parameters(candidate) - target))

    shape = like or [1 << stage for stage in range(len(multiples))]
    stages = list(zip(shape, multiples, strict=True))
    rough = nearest(lambda n: [-(-n * multiples[0] * share // (shape[0] * step)) * step for share, step in stages])
    return nearest(lambda n: [*rough[:-1], n * multiples[-1]])
