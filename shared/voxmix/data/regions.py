"""Overlapping regions: sets of label values, each inside the one before, that a network predicts as one map each."""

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
    """For each region, the one label value that it has and the next lacks. It stands for the region in tables."""
    members = [*map(set, regions.values()), set()]
    return [min(outer - inner) for outer, inner in itertools.pairwise(members)]
