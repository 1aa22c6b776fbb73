"""The scores of one case for overlapping regions, each the union of some label values."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ..data.regions import Regions, own_values
from ..data.volume import Volume
from .case import OrganScore, score_case


def score_regions(
    case: str,
    prediction: Volume,
    reference: Volume,
    regions: Regions,
    *,
    tolerance_mm: float = 2.0,
    not_contoured: Collection[int] = (),
    organ_tolerances: Mapping[int, float] | None = None,
    diagonal_mm: float | None = None,
) -> list[OrganScore]:
    """Score each of ``regions`` as one organ, on two 3D label maps that share a grid.

    A region's entry of ``own_values`` is its ``label``, and its key in ``organ_tolerances``. A region counts as not
    contoured if any of its label values is in ``not_contoured``.
    """
    scores = []
    for label, (name, members) in zip(own_values(regions), regions.items(), strict=True):
        predicted, drawn = (
            Volume(np.isin(side.array, members).view(np.uint8), side.affine) for side in (prediction, reference)
        )
        [score] = score_case(
            case,
            predicted,
            drawn,
            {1: name},
            tolerance_mm=(organ_tolerances or {}).get(label, tolerance_mm),
            not_contoured=[1] if any(value in not_contoured for value in members) else [],
            diagonal_mm=diagonal_mm,
        )
        scores.append(replace(score, label=label))
    return scores
