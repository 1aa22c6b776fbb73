"""Scores for an organ such as the rectum, whose ends are a convention: its width and its length, each by itself."""

import numpy as np

from ..data.volume import Volume, bounding_box
from .measures import Pair, shared_dice, shared_hd95

#: Each score's name, and the metric whose unit and margin it shares.
SHARED_SLICES = {
    "shared_dice": ("Dice on shared slices", "dice"),
    "shared_hd95_mm": ("HD95 on shared slices", "hd95_mm"),
    "length_error_mm": ("length error", "hd95_mm"),
}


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
    diagonal = float(np.linalg.norm(np.multiply(reference.shape, reference.spacing)))
    pair = Pair(predicted[box], drawn[box], reference, 0, diagonal)
    length = int(np.logical_xor(*pair.slices).sum()) * reference.spacing[0]
    return {"shared_dice": shared_dice(pair), "shared_hd95_mm": shared_hd95(pair), "length_error_mm": length}
