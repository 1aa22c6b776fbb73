"""Pairing by identity: contours with contours, with their series and with their dose. An equal grid pairs nothing."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

Left = TypeVar("Left", bound=Hashable)
Right = TypeVar("Right", bound=Hashable)


def namesakes(left: Mapping[Left, Iterable[str]], right: Mapping[Right, Iterable[str]]) -> dict[Left, list[Right]]:
    """For each of ``left``, those of ``right`` that share a name or a UID with it, in any letter case."""
    by_name: dict[str, list[Right]] = defaultdict(list)
    for thing, names in right.items():
        for name in filter(None, names):
            by_name[name.casefold()].append(thing)
    return {
        thing: list(dict.fromkeys(other for name in names for other in by_name.get(name.casefold(), ())))
        for thing, names in left.items()
    }
