"""The scores of one case, in millimetres on the scan's own grid."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..errors import VoxmixError
from ..image.structures import Voxels, by_value
from ..image.volume import Volume, union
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


def score_structures(
    case: str,
    predicted: Mapping[int, Voxels],
    drawn: Mapping[int, Voxels],
    grid: Volume,
    labels: Mapping[int, str],
    *,
    tolerance_mm: float = 2.0,
    not_contoured: Collection[int] = (),
    organ_tolerances: Mapping[int, float] | None = None,
    diagonal_mm: float | None = None,
) -> list[OrganScore]:
    """Score each of ``labels`` whole, however others overlap it. Both sides have their voxels on ``grid``.

    A missed or invented organ scores 0 for both Dice measures and the scan's diagonal for every distance.
    ``organ_tolerances`` replace ``tolerance_mm`` for some label values. Give ``diagonal_mm`` if the grid is not
    of the scan's size.
    """
    tolerances = organ_tolerances or {}
    for tolerance in (tolerance_mm, *tolerances.values()):
        check_tolerance(tolerance)
    scores = []
    for value, organ in labels.items():
        label = int(value)
        boxes = [side[label].box for side in (predicted, drawn) if label in side]
        if label in not_contoured:
            scores.append(OrganScore(case=case, label=label, organ=organ, status="not_contoured"))
        elif not boxes:
            scores.append(OrganScore(case=case, label=label, organ=organ, status="absent"))
        else:
            masks = _in_one_box(predicted.get(label), drawn.get(label))
            status: Status = "ok" if len(boxes) == 2 else "missed" if label in drawn else "invented"
            tolerance = float(tolerances.get(label, tolerance_mm))
            measures = _measure(Pair(*masks, grid, tolerance, diagonal_mm or diagonal(grid)), status == "ok")
            scores.append(
                OrganScore(case=case, label=label, organ=organ, status=status, tolerance_mm=tolerance, **measures)
            )
    return scores


def score_case(
    case: str, prediction: Volume, reference: Volume, labels: Mapping[int, str], **options: Any
) -> list[OrganScore]:
    """:func:`score_structures` for two 3D label maps that share a grid and a numbering."""
    if prediction.array.ndim != 3 or prediction.array.shape != reference.array.shape:
        raise ValueError(f"expected two 3D maps of one shape, got {prediction.array.shape} and {reference.array.shape}")
    return score_structures(case, by_value(prediction.array), by_value(reference.array), reference, labels, **options)


def _in_one_box(predicted: Voxels | None, drawn: Voxels | None) -> tuple[np.ndarray, np.ndarray]:
    box = union([side.box for side in (predicted, drawn) if side])
    empty = np.zeros([side.stop - side.start for side in box], bool)
    return predicted.within(box) if predicted else empty, drawn.within(box) if drawn else empty


def _measure(pair: Pair, both: bool) -> dict[str, float | None]:
    worst = {} if both else {"overlap": 0.0, "distance": pair.diagonal_mm}
    return {
        key: worst[metric.kind] if metric.kind in worst else metric.compute(pair) for key, metric in METRICS.items()
    }


def score_shared_slices(
    predicted: Voxels | None, drawn: Voxels | None, grid: Volume, diagonal_mm: float
) -> dict[str, float | None]:
    """Score an organ on the axial slices in which both sides have it.

    Returns:
        ``shared_dice`` and ``shared_hd95_mm`` on those slices, or 0 and the scan's diagonal if there is none; and
        ``length_error_mm``, the thickness of all slices in which only one side has it, so that a surplus at one end
        does not cancel a lack at the other. All are ``None`` if neither side has the organ.
    """
    if not (predicted or drawn):
        return dict.fromkeys(SHARED_SLICES)
    pair = Pair(*_in_one_box(predicted, drawn), grid, 0, diagonal_mm)
    length = int(np.logical_xor(*pair.slices).sum()) * pair.axial[2][0]
    return {"shared_dice": shared_dice(pair), "shared_hd95_mm": shared_hd95(pair), "length_error_mm": length}
