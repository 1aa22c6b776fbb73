import numpy as np
import pytest

from helpers import blobs, make_plan
from voxmix.data.volume import Volume
from voxmix.infer.plausibility import mask_warnings, scan_warnings

IMAGE, LABEL = blobs(0)
AFFINE = np.diag([1.5, 1.5, 2, 1])
PLAN = make_plan(intensity=[{"low": -240, "high": 240, "mean": 0, "std": 200}], single_piece=[1, 2])
TRAINING = {"spacing_range": [[2, 1.4, 1.4], [2.5, 1.5, 1.5]], "volume_range_ml": {"1": [1, 2], "2": [1.5, 1.6]}}


def warnings(image=IMAGE, label=LABEL, affine=AFFINE, plan=PLAN, modality=None, training=TRAINING):
    scan = Volume(image[None], affine)
    return scan_warnings(scan, plan, training, modality) + mask_warnings(Volume(label, affine), scan, plan, training)


def test_a_usual_scan_gets_none_in_any_axis_order():
    assert warnings(modality="CT") == warnings(IMAGE.T, LABEL.T, AFFINE[:, [2, 1, 0, 3]]) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"modality": "MR"}, "is MR, but the model was trained on CT"),
        ({"plan": make_plan(channels=["T2"], intensity=[{}])}, "values of air in a CT"),
        ({"affine": np.diag([1.5, 3, 1, 1])}, "voxels of 1×3×1.5 mm are outside the training range"),
        ({"image": IMAGE + 100}, "organs' voxels are outside the training range of -240 to 240 HU"),
        ({"label": LABEL % 2}, "cube was not found"),
        ({"label": LABEL * (np.arange(18) != 9), "training": {}, "plan": make_plan(single_piece=[2])}, "cube is in 2"),
        ({"label": np.where((LABEL == 2) & (np.arange(18) > 9), 0, LABEL)}, "outside the training range of 1.5 to 1.6"),
    ],
)
def test_each_doubt_is_the_only_one(change, expected):
    (warning,) = warnings(**change)
    assert expected in warning
