"""The scores of one case, organ by organ, in millimetres on the scan's own grid."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

from ..data.volume import Box, Volume, bounding_box
from ..errors import VoxmixError
from .surface import added_path, surface_dice, surface_distances

Status = Literal["ok", "missed", "invented", "absent", "not_contoured"]


@dataclass(frozen=True, kw_only=True)
class OrganScore:
    """One organ of one case. The fields are the columns of ``cases.csv``, in order; ``None`` is a blank cell.

    Attributes:
        hd95_mm: the larger of the two one-way 95th percentiles of the surface distances.
        hd95_pooled_mm: the 95th percentile of both directions' distances taken together.
        volume_error_percent: prediction minus reference, over the reference; blank if that is empty.
        status: ``missed`` if only the reference has the organ and ``invented`` if only the prediction has it.
            ``absent`` (from both) and ``not_contoured`` rows have no measures and stay out of every mean.
        added_path_mm: the length of the reference's axial outlines beyond the tolerance of the prediction's.
        centroid_shift_mm: the distance between the two centres of mass.
        tolerance_mm: this organ's tolerance, for surface Dice and added path length.
    """

    case: str
    label: int
    organ: str
    dice: float | None = None
    hd95_mm: float | None = None
    surface_dice: float | None = None
    hd95_pooled_mm: float | None = None
    mean_distance_mm: float | None = None
    reference_ml: float | None = None
    prediction_ml: float | None = None
    volume_error_ml: float | None = None
    volume_error_percent: float | None = None
    status: Status = "ok"
    added_path_mm: float | None = None
    centroid_shift_mm: float | None = None
    tolerance_mm: float | None = None

    @property
    def scored(self) -> bool:
        return self.status not in ("absent", "not_contoured")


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


def score_case(
    case: str,
    prediction: Volume,
    reference: Volume,
    labels: Mapping[int, str],
    *,
    tolerance_mm: float = 2.0,
    not_contoured: Collection[int] = (),
    organ_tolerances: Mapping[int, float] | None = None,
) -> list[OrganScore]:
    """Score each of ``labels`` on two 3D label maps that share a grid.

    A missed or invented organ scores 0 for both Dice measures and the scan's diagonal for every distance.
    ``organ_tolerances`` replace ``tolerance_mm`` for some label values.
    """
    tolerances = organ_tolerances or {}
    for tolerance in (tolerance_mm, *tolerances.values()):
        check_tolerance(tolerance)
    if prediction.array.ndim != 3 or prediction.array.shape != reference.array.shape:
        raise ValueError(f"expected two 3D maps of one shape, got {prediction.array.shape} and {reference.array.shape}")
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
            box = _union(boxes)
            predicted, drawn = (np.ascontiguousarray(side.array[box] == label) for side in (prediction, reference))
            status: Status = "ok" if len(boxes) == 2 else "missed" if label in found[1] else "invented"
            tolerance = float(tolerances.get(label, tolerance_mm))
            measures = _agreement(predicted, drawn, reference, tolerance) if status == "ok" else _penalty(reference)
            measures |= {
                "added_path_mm": _added_path(predicted, drawn, reference, tolerance),
                "tolerance_mm": tolerance,
            }
            volumes = _volumes(predicted, drawn, reference)
            scores.append(OrganScore(case=case, label=label, organ=organ, status=status, **measures, **volumes))
    return scores


def _union(boxes: list[Box]) -> Box:
    return tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides)) for sides in zip(*boxes, strict=True)
    )


def _agreement(predicted: np.ndarray, drawn: np.ndarray, grid: Volume, tolerance_mm: float) -> dict[str, float]:
    one_way = surface_distances(predicted, drawn, grid.spacing)
    pooled = np.concatenate(one_way)
    return {
        "dice": float(
            2 * np.count_nonzero(predicted & drawn) / (np.count_nonzero(predicted) + np.count_nonzero(drawn))
        ),
        "surface_dice": surface_dice(predicted, drawn, grid.spacing, tolerance_mm),
        "hd95_mm": max(float(np.percentile(distances, 95)) for distances in one_way),
        "hd95_pooled_mm": float(np.percentile(pooled, 95)),
        "mean_distance_mm": float(pooled.mean()),
        "centroid_shift_mm": float(np.linalg.norm(grid.affine[:3, :3] @ (_centroid(predicted) - _centroid(drawn)))),
    }


def _centroid(mask: np.ndarray) -> np.ndarray:
    face = mask.view(np.uint8).sum(axis=0, dtype=np.uint32)
    profiles = ([np.count_nonzero(plane) for plane in mask], face.sum(axis=1), face.sum(axis=0))
    return np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])


def _added_path(predicted: np.ndarray, drawn: np.ndarray, grid: Volume, tolerance_mm: float) -> float:
    """In the slices that are nearest to axial, whatever the file's axis order."""
    across = next(axis for axis, direction in enumerate(grid.axes) if direction in "SI")
    order = [across, *(axis for axis in range(3) if axis != across)]
    predicted, drawn = (np.ascontiguousarray(mask.transpose(order)) for mask in (predicted, drawn))
    return added_path(predicted, drawn, tuple(grid.spacing[axis] for axis in order), tolerance_mm)


def _penalty(grid: Volume) -> dict[str, float]:
    diagonal = float(np.linalg.norm(np.multiply(grid.shape, grid.spacing)))
    distances = dict.fromkeys(("hd95_mm", "hd95_pooled_mm", "mean_distance_mm", "centroid_shift_mm"), diagonal)
    return {"dice": 0.0, "surface_dice": 0.0, **distances}


def _volumes(predicted: np.ndarray, drawn: np.ndarray, grid: Volume) -> dict[str, float | None]:
    ours, theirs = int(np.count_nonzero(predicted)), int(np.count_nonzero(drawn))
    return {
        "reference_ml": theirs * grid.voxel_ml,
        "prediction_ml": ours * grid.voxel_ml,
        "volume_error_ml": (ours - theirs) * grid.voxel_ml,
        "volume_error_percent": 100 * (ours - theirs) / theirs if theirs else None,
    }
