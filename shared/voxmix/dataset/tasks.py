"""The settings that Tang et al. used for BTCV and the ten Decathlon tasks, from their appendix.

The paper gives the augmentations' probabilities only. Their ranges are ours: ±30° about each axis, ±10% in scale and
±0.1 in shift, and for Task05 a stretch of ±30% in half of the patches.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from ..errors import VoxmixError, some

_CHANCES = ("flip_prob", "rotate_prob", "scale_intensity_prob", "shift_intensity_prob")


def _row(
    normalise: str, chances: tuple[float, float, float, float], spacing: Any = None, **more: Any
) -> dict[str, Any]:
    """A setting for which the paper gives no value is left out. An augmentation that it does not name is off."""
    sides = {} if spacing is None else {"spacing": spacing if isinstance(spacing, list) else [spacing] * 3}
    return {"normalise": normalise, **sides, **more, **dict(zip(_CHANCES, chances, strict=True))}


#: Each task's defaults, under the names of the bundles' settings. Triples have the slice axis first.
TASKS: dict[str, dict[str, Any]] = {
    "BTCV": _row("unit", (0.1, 0.1, 0, 0.5), [2, 1.5, 1.5]),
    "Task01_BrainTumour": _row("nonzero", (0.5, 0, 0.1, 0.1), patch_size=[128, 128, 128]),
    "Task02_Heart": _row("nonzero", (0.5, 0.1, 0.2, 0.5), 1, foreground_share=2 / 3),
    "Task03_Liver": _row("unit", (0.2, 0.2, 0.1, 0.1), 1, ct_window=[-21, 189], foreground_share=0.5),
    "Task04_Hippocampus": _row("nonzero", (0.1, 0.1, 0.1, 0.1), 0.2),
    "Task05_Prostate": _row("nonzero", (0.5, 0.5, 0.5, 0.5), 0.5, affine_prob=0.5),
    "Task06_Lung": _row("unit", (0.5, 0.3, 0.1, 0.1), 1, ct_window=[-1000, 1000], foreground_share=2 / 3),
    "Task07_Pancreas": _row("unit", (0.5, 0.25, 0.5, 0), ct_window=[-87, 199], foreground_share=0.5),
    "Task08_HepaticVessel": _row("unit", (0.5, 0.25, 0.5, 0), ct_window=[0, 230], foreground_share=0.5),
    "Task09_Spleen": _row("unit", (0.15, 0, 0.1, 0.1), 1, ct_window=[-125, 275]),
    "Task10_Colon": _row("unit", (0.5, 0.25, 0.5, 0), ct_window=[-57, 175], foreground_share=0.5),
}
#: The overlapping regions that a task predicts, each inside the one before, as label values.
REGIONS = {"Task01_BrainTumour": {"whole tumour": [1, 2, 3], "tumour core": [2, 3], "enhancing tumour": [2]}}


def read_task(value: Any) -> str:
    """A key of ``TASKS``, from its name, its number or its organ: ``Task04_Hippocampus``, ``task4``, ``hippocampus``.

    Raises:
        ValueError: with a phrase that says what is accepted.
    """
    given = re.sub(r"[\s_/]|(?<=\w)-", "", str(value)).lower().replace("tumor", "tumour")
    given = re.sub(r"(brain|brats)$", "braintumour", given)
    number, organ = re.fullmatch(r"(?:task(?=\d))?0*(\d*)(.*)", given).groups()  # type: ignore[union-attr]
    for index, name in enumerate(TASKS):
        number_fits = number in ("", str(index or ""))
        if (number or organ) and number_fits and organ in ("", name.rpartition("_")[2].lower()):
            return name
    raise ValueError(f"one of {', '.join(TASKS)}")


def task_regions(task: str | None, labels: Mapping[int, str]) -> dict[str, list[int]]:
    """The regions of a task for data with these ``labels``; none for most tasks.

    The paper takes label 2 for the enhancing tumour, but in the Decathlon's files that is 3, and BraTS numbers the
    oedema otherwise too. So where the labels' names tell which is which, they decide.
    """
    if task not in REGIONS:
        return {}
    whole, core, enhancing = REGIONS[task]
    if sorted(labels) != REGIONS[task][whole]:
        listed = some(f"{value} ({name})" for value, name in labels.items())
        raise VoxmixError(f"{task} needs the label values 1, 2 and 3, but these data have {listed}. Check --task.")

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
