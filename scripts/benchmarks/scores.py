"""Dice, HD95 and surface Dice of every organ of two label maps: voxmix against stock MONAI, which must agree.

Both start from the label maps in memory. voxmix also computes its other measures in that time.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from contest import alternate
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice

from voxmix.dataset.description import default_names
from voxmix.image.io import read_mask
from voxmix.image.volume import Volume, organ_boxes
from voxmix.metrics.case import score_case

TOLERANCE_MM = 2.0


def ours(prediction: Volume, reference: Volume, labels: dict[int, str]) -> np.ndarray:
    rows = score_case("case", prediction, reference, labels, tolerance_mm=TOLERANCE_MM)
    return np.array([(row.dice, row.hd95_mm, row.surface_dice) for row in rows])


def stock(prediction: Volume, reference: Volume, labels: dict[int, str]) -> np.ndarray:
    """With contiguous boolean one-hot maps, which spare it a conversion."""
    arrays = (np.ascontiguousarray(volume.array) for volume in (prediction, reference))
    masks = [torch.from_numpy(np.stack([array == value for value in labels]))[None] for array in arrays]
    options = {"include_background": True, "spacing": reference.spacing}
    measures = (
        compute_dice(*masks),
        compute_hausdorff_distance(*masks, percentile=95, **options),
        compute_surface_dice(*masks, [TOLERANCE_MM] * len(labels), use_subvoxels=True, **options),
    )
    return torch.cat(measures).numpy().T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prediction", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    pair = read_mask(arguments.prediction), read_mask(arguments.reference)
    organs = default_names(organ_boxes(pair[1].array))
    found, expected = ours(*pair, organs), stock(*pair, organs)  # which also warms both up
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    print(f"{len(organs)} organs; the values differ by at most {np.abs(found - expected).max():.1e}")
    alternate({"voxmix": lambda: ours(*pair, organs), "MONAI": lambda: stock(*pair, organs)}, arguments.rounds)
