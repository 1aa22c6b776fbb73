"""The scores of one case, organ by organ, in millimetres on the scan's own grid."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from scipy import ndimage

from ..data.volume import Box, Volume, bounding_box, union
from ..errors import VoxmixError
from .measures import Pair
from .table import METRICS, OrganScore, Status


def check_tolerance(tolerance_mm: float) -> None:
    if not 0 <= tolerance_mm < math.inf:
        raise VoxmixError(f"tolerance_mm is {tolerance_mm}. Give a finite distance of 0 mm or more, such as 2.")


def organ_boxes(mask: np.ndarray) -> dict[int, Box]:
    """The bounding box of each label value in ``mask``, without the background."""
    if (outer := bounding_box(mask)) is None:
        return {}
    return {
        value: tuple(slice(at.start + side.start, at.start + side.stop) for at, side in zip(outer, box, strict=True))
        for value, box in enumerate(ndimage.find_objects(mask[outer].astype(np.uint16, order="C")), start=1)
        if box
    }


def without_ignored(prediction: Volume, reference: Volume, ignore: int | None) -> tuple[Volume, Volume]:
    """Two label maps on one grid, both with background wherever the reference has the value ``ignore``."""
    if not ignore:
        return prediction, reference
    known = reference.array != ignore
    return replace(prediction, array=prediction.array * known), replace(reference, array=reference.array * known)


def score_case(
    case: str,
    prediction: Volume,
    reference: Volume,
    labels: Mapping[int, str],
    *,
    tolerance_mm: float = 2.0,
    not_contoured: Collection[int] = (),
    organ_tolerances: Mapping[int, float] | None = None,
    diagonal_mm: float | None = None,
) -> list[OrganScore]:
    """Score each of ``labels`` on two 3D label maps that share a grid.

    A missed or invented organ scores 0 for both Dice measures and the scan's diagonal for every distance.
    ``organ_tolerances`` replace ``tolerance_mm`` for some label values. Give ``diagonal_mm`` if the maps are not
    of the scan's size.
    """
    tolerances = organ_tolerances or {}
    for tolerance in (tolerance_mm, *tolerances.values()):
        check_tolerance(tolerance)
    if prediction.array.ndim != 3 or prediction.array.shape != reference.array.shape:
        raise ValueError(f"expected two 3D maps of one shape, got {prediction.array.shape} and {reference.array.shape}")
    diagonal_mm = diagonal_mm or float(np.linalg.norm(np.multiply(reference.shape, reference.spacing)))
    found = organ_boxes(prediction.array), organ_boxes(reference.array)
    scores = []
    for value, organ in labels.items():
        label = int(value)
        boxes = [side[label] for side in found if label in side]
        if label in not_contoured:
            scores.append(OrganScore(case=case, label=label, organ=organ, status="not_contoured"))
        elif not boxes:
            scores.append(OrganScore(case=case, label=label, organ=organ, status="absent"))
        else:
            box = union(boxes)
            predicted, drawn = (np.ascontiguousarray(side.array[box] == label) for side in (prediction, reference))
            status: Status = "ok" if len(boxes) == 2 else "missed" if label in found[1] else "invented"
            tolerance = float(tolerances.get(label, tolerance_mm))
            measures = _measure(Pair(predicted, drawn, reference, tolerance, diagonal_mm), status == "ok")
            scores.append(
                OrganScore(case=case, label=label, organ=organ, status=status, tolerance_mm=tolerance, **measures)
            )
    return scores


def _measure(pair: Pair, both: bool) -> dict[str, float | None]:
    worst = {} if both else {"overlap": 0.0, "distance": pair.diagonal_mm}
    return {key: worst[one.kind] if one.kind in worst else one.compute(pair) for key, one in METRICS.items()}
