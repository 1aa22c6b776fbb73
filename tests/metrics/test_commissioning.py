import nibabel as nib
import numpy as np
import pytest

from helpers import ORIENTATIONS, turned
from voxmix.image.volume import Volume
from voxmix.metrics.case import score_case

AFFINE = np.diag([1.0, 2, 3, 1])


def block(columns=(2, 12), slices=(1, 5)):
    array = np.zeros((24, 12, 8), np.uint8)
    array[slice(*columns), 2:8, slice(*slices)] = 1
    return array


def score(prediction, reference, affine=AFFINE, **options):
    return score_case("case", Volume(prediction, affine), Volume(reference, affine), {1: "organ"}, **options)[0]


def test_added_path_is_the_outline_that_has_to_be_drawn():
    outline = 2 * 9 + 2 * 5 * 2 + 4 * np.hypot(0.5, 1)  # a 10×6 rectangle whose corners are cut
    assert score(block(), block()).added_path_mm == 0
    assert score(block(slices=(1, 4)), block(), tolerance_mm=9).added_path_mm == pytest.approx(outline)
    assert score(block(), block(slices=(1, 4))).added_path_mm == 0
    assert score(0 * block(), block()).added_path_mm == pytest.approx(4 * outline)
    assert score(block(), 0 * block()).added_path_mm == 0
    assert score(block((2, 17)), block(), tolerance_mm=0).added_path_mm == pytest.approx(4 * 5 * 2)  # one short side
    assert score(block((2, 17)), block(), tolerance_mm=0, organ_tolerances={1: 5}).added_path_mm == 0


@pytest.mark.parametrize("axes", ["RAS", "IPL", "AIR"])
def test_another_convention_for_the_ends_shows_as_length_errors_alone(axes):
    longer, drawn = (Volume(block(slices=slices), AFFINE).oriented(axes) for slices in ((0, 4), (2, 5)))
    found = score(longer.array, drawn.array, drawn.affine)
    assert (found.shared_dice, found.shared_hd95_mm, found.cranial_error_mm, found.caudal_error_mm) == (1, 0, -3, 6)
    assert found.dice == pytest.approx(4 / 7)


def test_a_mistake_stays_on_the_shared_slices():
    found = score(block((2, 17), (0, 8)), block())
    assert (found.shared_dice, found.shared_hd95_mm) == (0.8, 5)
    apart, missed = score(block(slices=(6, 8)), block()), score(0 * block(), block())
    assert (apart.shared_dice, apart.shared_hd95_mm, apart.cranial_error_mm) == (0, missed.hd95_mm, 9)
    assert (missed.shared_dice, missed.cranial_error_mm, missed.caudal_error_mm) == (0, None, None)


@pytest.mark.parametrize("seed", range(6))
def test_neither_measure_depends_on_the_axis_order(seed):
    random = np.random.default_rng(seed)
    masks = [(random.random((9, 8, 7)) < share).astype(np.uint8) for share in (0.03, 0.3)]
    images = [turned(nib.Nifti1Image(mask, AFFINE), ORIENTATIONS[9 * seed]) for mask in masks]
    found = score(*(np.asarray(image.dataobj) for image in images), images[0].affine)
    assert found.added_path_mm == pytest.approx(score(*masks).added_path_mm) and found.added_path_mm > 0
    one, other = (np.argwhere(mask).mean(axis=0) * [1, 2, 3] for mask in masks)
    assert found.centroid_shift_mm == pytest.approx(np.linalg.norm(one - other))
