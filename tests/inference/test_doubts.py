from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest

from helpers import ORIENTATIONS, blobs, make_plan, turned
from voxmix.dataset.survey import Organ
from voxmix.image.volume import Volume
from voxmix.review.plausibility import mask_warnings, scan_warnings, usual_faces

IMAGE, LABEL = blobs(0)
AFFINE = np.diag([1.5, 1.5, 2, 1])
PLAN = make_plan(intensity=[{"low": -240, "high": 240, "mean": 0, "std": 200}], single_piece=[1, 2])
TRAINING = {"spacing_range": [[2, 1.4, 1.4], [2.5, 1.5, 1.5]], "volume_range_ml": {"1": [1, 2], "2": [1.5, 1.6]}}


def warnings(image=IMAGE, label=LABEL, affine=AFFINE, plan=PLAN, modality=(), training=TRAINING):
    scan = Volume(image[None], affine)
    return scan_warnings(scan, plan, training, modality) + mask_warnings(Volume(label, affine), scan, plan, training)


def test_a_usual_scan_gets_none_in_any_axis_order():
    assert warnings(modality=["CT"]) == warnings(IMAGE.T, LABEL.T, AFFINE[:, [2, 1, 0, 3]]) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"modality": ["MR"]}, "is MR, but the model was trained on CT"),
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


def edges(label, axes="RAS", **training):
    stored = turned(nib.Nifti1Image(label, AFFINE), axes)
    found = warnings(np.full(stored.shape, -1.0), np.asarray(stored.dataobj), stored.affine, training=training)
    return [warning.partition(",")[0] for warning in found if "edge" in warning]


def test_a_scan_cut_through_an_organ_names_the_side_in_any_axis_order():
    for axes in ORIENTATIONS:
        assert edges(LABEL[:, 5:], axes) == ["ball reaches the edge of the scan (posterior)"]
    assert edges(LABEL[:, :, :10]) == [f"{name} reaches the edge of the scan (superior)" for name in ("ball", "cube")]


def test_an_edge_that_the_organ_reached_in_training_is_no_news():
    assert edges(LABEL[:, :, :10], faces_reached={"1": "SI", "2": "I"}) == [
        "cube reaches the edge of the scan (superior)"
    ]


def test_a_speck_at_the_edge_is_no_cut_organ():
    label = LABEL.copy()
    label[0, 0, 0] = 1
    assert edges(label) == []


def test_one_cut_training_scan_does_not_silence_the_warning():
    def case(*faces):
        return SimpleNamespace(organs=[Organ(at, 9, [0, 0, 0], 1, faces=cut) for at, cut in enumerate(faces, start=1)])

    assert usual_faces([case("I", "S"), case("IS", ""), case("", ""), case("I")]) == {"1": "I", "2": ""}
