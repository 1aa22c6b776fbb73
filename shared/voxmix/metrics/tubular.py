"""Scores for an organ such as the rectum, whose ends are a convention: its width and its length, each by itself."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ..data.volume import Volume, bounding_box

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
    predicted, drawn = predicted[box], drawn[box]
    ours, theirs = predicted.any(axis=(1, 2)), drawn.any(axis=(1, 2))
    spacing, shared = reference.spacing, ours & theirs
    dice, hd95 = 0.0, float(np.linalg.norm(np.multiply(reference.shape, spacing)))
    if shared.any():
        dice = float(2 * (predicted & drawn).sum() / (predicted[shared].sum() + drawn[shared].sum()))
        walls = [_wall(mask, shared) * spacing for mask in (predicted, drawn)]
        hd95 = max(float(np.percentile(KDTree(to).query(source)[0], 95)) for source, to in (walls, walls[::-1]))
    return {"shared_dice": dice, "shared_hd95_mm": hd95, "length_error_mm": int((ours ^ theirs).sum()) * spacing[0]}


def _wall(mask: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """The indices of the surface voxels in the shared slices. Other slices count as full, so a cut makes no face."""
    filled = np.pad(mask | ~shared[:, None, None], ((0, 0), (1, 1), (1, 1)))
    inner = ndimage.binary_erosion(filled, border_value=1)[:, 1:-1, 1:-1]
    return np.argwhere(mask & ~inner & shared[:, None, None])
