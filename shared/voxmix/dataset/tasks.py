"""The settings that Tang et al. used for BTCV and the ten Decathlon tasks, from their appendix.

The paper gives the augmentations' probabilities only. Their ranges are ours: ±30° about each axis, ±10% in scale and
±0.1 in shift, and for Task05 a stretch of ±30% in half of the patches. The paper calls label 2 of Task01 enhancing,
but in the Decathlon's files that is 3, so the names in ``dataset.json`` decide.
"""

import re
from typing import Any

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
    for own_number, name in enumerate(TASKS):
        own = (str(own_number or ""), name.rpartition("_")[2].lower())
        if (number or organ) and number in ("", own[0]) and organ in ("", own[1]):
            return name
    raise ValueError(f"one of {', '.join(TASKS)}")
