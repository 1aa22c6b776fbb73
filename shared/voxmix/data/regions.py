"""Overlapping regions: sets of label values that a network predicts as one map each."""

import itertools
import re
from collections.abc import Mapping, Sequence

from ..errors import VoxmixError, some
from .tasks import REGIONS

Regions = Mapping[str, Sequence[int]]


def task_regions(task: str | None, labels: Mapping[int, str]) -> dict[str, list[int]]:
    """The regions of a task for data with these ``labels``; none for most tasks.

    The paper takes label 2 for the enhancing tumour, but in the Decathlon's files that is 3, and BraTS numbers the
    oedema otherwise too. So where the labels' names tell which is which, they decide.
    """
    if task not in REGIONS:
        return {}
    whole, core, enhancing = REGIONS[task]
    if sorted(labels) != REGIONS[task][whole]:
        found = some(f"{value} ({name})" for value, name in labels.items())
        raise VoxmixError(f"{task} needs the label values 1, 2 and 3, but these data have {found}. Check --task.")

    def named(pattern: str) -> list[int]:
        return [value for value, name in labels.items() if re.fullmatch(pattern, re.sub(r"[\W_]", "", name.lower()))]

    regions = {name: list(values) for name, values in REGIONS[task].items()}
    if oedema := named(r".*o?edema.*|ed"):
        regions[core] = [value for value in regions[whole] if value not in oedema]
    if inner := named(r"(gd|contrast)?enhancing(tumou?r)?(core)?|et"):
        regions[enhancing] = inner
    nested = all(set(inside) < set(outside) for outside, inside in itertools.pairwise(regions.values()))
    if not nested or [len(values) for values in regions.values()] != [3, 2, 1]:
        raise VoxmixError(
            f"the labels {some(labels.values())} do not tell {task}'s regions apart. "
            "In dataset.json, call one 'edema' and one 'enhancing tumour'."
        )
    return regions


def own_values(regions: Regions) -> list[int]:
    """The number that stands for each region in tables: a label value that it has and the later regions lack.

    If one has no such value, the regions are counted from 1.
    """
    members = list(map(set, regions.values()))
    own = [one.difference(*members[at + 1 :]) for at, one in enumerate(members)]
    return list(map(min, own)) if all(own) else list(range(1, len(members) + 1))


def value_names(regions: Regions) -> dict[int, str]:
    """Name each label value after the smallest region that has it, without passing a part off as the whole."""
    values = sorted({value for members in regions.values() for value in members})
    by_size = sorted(regions, key=lambda name: len(regions[name]))
    homes = {value: next(name for name in by_size if value in regions[name]) for value in values}
    names = {}
    for value, home in homes.items():
        alone = list(homes.values()).count(home) == 1
        names[value] = home if len(regions[home]) == 1 else f"rest of {home}" if alone else f"part {value} of {home}"
    return names


def joined(regions: Regions) -> dict[str, set[int]]:
    """The label values of each group of regions that overlap, under the name of its largest."""
    groups: dict[str, set[int]] = {}
    for name in sorted(regions, key=lambda name: -len(regions[name])):
        first, *others = [*(other for other in groups if groups[other] & {*regions[name]}), name]
        groups[name] = set(regions[name])
        groups[first].update(*map(groups.pop, others))
    return groups
