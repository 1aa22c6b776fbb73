"""Timing several contestants in one run, in turns, so that a busy machine slows them all alike."""

import resource
import statistics
import time
from collections.abc import Callable, Mapping


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def alternate(contestants: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Print each contestant's median seconds, and their ratio to the first one's."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, contestant in contestants.items():
            wall, cpu = time.perf_counter(), _cpu_seconds()
            contestant()
            times[name].append((time.perf_counter() - wall, _cpu_seconds() - cpu))
    medians = {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in times.items()}
    first_wall, first_cpu = next(iter(medians.values()))
    for name, (wall, cpu) in medians.items():
        print(f"{name:<24}{wall:7.2f} s wall ({wall / first_wall:5.2f}×) {cpu:7.2f} s CPU ({cpu / first_cpu:5.2f}×)")
