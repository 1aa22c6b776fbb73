import numpy as np
import pytest

from voxmix.image.structures import by_value
from voxmix.image.volume import Volume
from voxmix.metrics import case

AFFINE = np.diag([1.0, 1.5, 3.0, 1.0])


def score_shared_slices(prediction, reference, label):
    sides = (by_value(side.array).get(label) for side in (prediction, reference))
    return case.score_shared_slices(*sides, reference, case.diagonal(reference))


def tube(slices, across=slice(4, 24), axes="RAS"):
    array = np.zeros((30, 30, 20), np.uint8)
    array[across, 4:24, slices] = 3
    return Volume(array, AFFINE).oriented(axes)


@pytest.mark.parametrize("axes", ["RAS", "SPL", "AIR"])
def test_a_shift_along_the_tube_is_a_length_error_alone(axes):
    scores = score_shared_slices(tube(slice(5, 15), axes=axes), tube(slice(2, 12), axes=axes), 3)
    assert scores == {"shared_dice": 1, "shared_hd95_mm": 0, "length_error_mm": 18}


def test_a_gap_is_a_length_error():
    scores = score_shared_slices(tube([2, 3, 6, 7]), tube(slice(2, 8)), 3)
    assert scores == {"shared_dice": 1, "shared_hd95_mm": 0, "length_error_mm": 6}


def test_cut_faces_neither_add_errors_nor_dilute_them():
    # With the faces as surface, every voxel of one slice would be on it, and the narrow side would be 0 mm away.
    narrow, wide = np.zeros((2, 30, 30, 20), np.uint8)
    narrow[4:24, 4:24, 5], wide[3:24, 4:24, 2:12] = 3, 3
    scores = score_shared_slices(Volume(narrow, AFFINE), Volume(wide, AFFINE), 3)
    assert scores == pytest.approx({"shared_dice": 40 / 41, "shared_hd95_mm": 1, "length_error_mm": 27})


@pytest.mark.parametrize(("slices", "length"), [(slice(10, 12), 18), (slice(0, 0), 12)])
def test_no_shared_slice_scores_the_worst(slices, length):
    expected = {"shared_dice": 0, "shared_hd95_mm": np.linalg.norm([30, 45, 60]), "length_error_mm": length}
    assert score_shared_slices(tube(slices), tube(slice(2, 6)), 3) == pytest.approx(expected)
    assert score_shared_slices(tube(slice(2, 6)), tube(slices), 3) == pytest.approx(expected)


def test_an_absent_organ_has_no_score():
    assert set(score_shared_slices(tube([2]), tube([2]), 1).values()) == {None}
