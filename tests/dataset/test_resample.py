import numpy as np
import pytest
from scipy import ndimage

from voxmix.image.resample import apply_matrices, axis_matrices, resample_classes


def zoom(array, shape, order):
    return ndimage.zoom(array, np.divide(shape, array.shape), order=order, mode="nearest", grid_mode=True)


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("seed", range(8))
def test_images_agree_with_scipy(seed, order):
    random = np.random.default_rng(seed)
    array, shape = random.normal(size=random.integers(4, 14, 3)), random.integers(3, 20, 3)
    result = apply_matrices(array, axis_matrices(array.shape, shape, (1, 1, 1), order))
    np.testing.assert_allclose(result, zoom(array, shape, order), atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_labels_agree_with_interpolating_every_mask(seed):
    random = np.random.default_rng(seed)
    classes = np.zeros((12, 13, 14), np.uint8)
    classes[2:9, :8, 5:] = random.choice([0, 1, 3], (7, 8, 9))
    shape = random.integers(8, 30, 3)
    shares = np.stack([zoom((classes == index).astype(float), shape, 1) for index in range(4)])
    clear = np.diff(np.sort(shares, axis=0)[-2:], axis=0)[0] > 1e-4
    result = resample_classes(classes, axis_matrices(classes.shape, shape, (1, 1, 1), 1))
    np.testing.assert_array_equal(result[clear], shares.argmax(0)[clear])


def test_thick_slices_are_not_blended():
    slices = np.arange(4.0)[:, None, None] * np.ones((4, 3, 3))
    result = apply_matrices(slices, axis_matrices(slices.shape, (8, 3, 3), (5, 1, 1), 3))
    assert result[:, 0, 0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
