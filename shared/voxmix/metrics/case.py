"""The scores of one case, by organ or by region, in millimetres on the scan's own grid."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from scipy import ndimage

from ..dataset.description import Regions, own_values
from ..errors import VoxmixError
from ..image.volume import Box, Volume, bounding_box, union
from .measures import Pair, shared_dice, shared_hd95
from .table import METRICS, OrganScore, Status

#: The scores of :func:`score_shared_slices`: each one's name, and the metric whose unit and margin it shares.
SHARED_SLICES = {
    "shared_dice": ("Dice on shared slices", "dice"),
    "shared_hd95_mm": ("HD95 on shared slices", "hd95_mm"),
    "length_error_mm": ("length error", "hd95_mm"),
}


def check_tolerance(tolerance_mm: float) -> None:
    if not 0 <= tolerance_mm < math.inf:
        raise VoxmixError(f"tolerance_mm is {tolerance_mm}. Give a finite distance of 0 mm or more, such as 2.")


def diagonal(grid: Volume) -> float:
    """The length of a grid's diagonal in mm, which stands for the distance to an organ that is not there."""
    return float(np.linalg.norm(np.multiply(grid.shape, grid.spacing)))


def organ_boxes(mask: np.ndarray) -> dict[int, Box]:
    """The bounding box of each label value in ``mask``, without the background."""
    if (outer := bounding_box(mask)) is None:
        return {}
    return {
        value: tuple(
            slice(whole.start + side.start, whole.start + side.stop) for whole, side in zip(outer, box, strict=True)
        )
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
    diagonal_mm = diagonal_mm or diagonal(reference)
    sides = organ_boxes(prediction.array), organ_boxes(reference.array)
    scores = []
    for value, organ in labels.items():
        label = int(value)
        boxes = [side[label] for side in sides if label in side]
        if label in not_contoured:
            scores.append(OrganScore(case=case, label=label, organ=organ, status="not_contoured"))
        elif not boxes:
            scores.append(OrganScore(case=case, label=label, organ=organ, status="absent"))
        else:
            box = union(boxes)
            predicted, drawn = (np.ascontiguousarray(side.array[box] == label) for side in (prediction, reference))
            status: Status = "ok" if len(boxes) == 2 else "missed" if label in sides[1] else "invented"
            tolerance = float(tolerances.get(label, tolerance_mm))
            measures = _measure(Pair(predicted, drawn, reference, tolerance, diagonal_mm), status == "ok")
            scores.append(
                OrganScore(case=case, label=label, organ=organ, status=status, tolerance_mm=tolerance, **measures)
            )
    return scores


def _measure(pair: Pair, both: bool) -> dict[str, float | None]:
    worst = {} if both else {"overlap": 0.0, "distance": pair.diagonal_mm}
    return {
        key: worst[metric.kind] if metric.kind in worst else metric.compute(pair) for key, metric in METRICS.items()
    }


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


def score_shared_slices(prediction: Volume, reference: Volume, label: int) -> dict[str, float | None]:
    """Score ``label`` on the axial slices in which both label maps have it. The maps are 3D and share a grid.

    Returns:
        ``shared_dice`` and ``shared_hd95_mm`` on those slices, or 0 and the scan's diagonal if there is none; and
        ``length_error_mm``, the thickness of all slices in which only one map has it, so that a surplus at one end
        does not cancel a lack at the other. All are ``None`` if neither map has the label.
    """
    prediction, reference = prediction.oriented("SAR"), reference.oriented("SAR")
    if prediction.array.ndim != 3 or prediction.array.shape != reference.array.shape:
        raise ValueError(f"expected two 3D maps of one shape, got {prediction.array.shape} and {reference.array.shape}")
    predicted, drawn = prediction.array == label, reference.array == label
    if (box := bounding_box(predicted | drawn)) is None:
        return dict.fromkeys(SHARED_SLICES)
    pair = Pair(predicted[box], drawn[box], reference, 0, diagonal(reference))
    length = int(np.logical_xor(*pair.slices).sum()) * reference.spacing[0]
    return {"shared_dice": shared_dice(pair), "shared_hd95_mm": shared_hd95(pair), "length_error_mm": length}
