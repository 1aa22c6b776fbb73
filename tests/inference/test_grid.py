import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

from helpers import ORIENTATIONS, make_plan, turned
from voxmix.image.volume import Volume
from voxmix.inference.postprocess import KeepLargestd, SaveImageAsMaskd, ToScanGridd, restore_mask
from voxmix.inference.preprocess import LoadImageAsScand, ToPlanGridd, as_tensor
from voxmix.inference.windows import SlidingWindows
from voxmix.transforms.prepare import prepare_image


def through_a_threshold(path, plan, out):
    item = ToPlanGridd(plan)(LoadImageAsScand()({"image": path}))
    item["pred"] = SlidingWindows([8, 8, 8])(item["image"][None], lambda x: torch.cat([1.5 - x, x - 1.5], 1))[0]
    return nib.load(SaveImageAsMaskd(out)(ToScanGridd(plan)(item))["pred_path"])


@pytest.mark.slow
@pytest.mark.parametrize("finer", [1, 3])
def test_the_mask_is_on_the_scan_s_grid_in_all_48_orders(tmp_path, finer):
    shape = np.zeros((11, 13, 17), np.uint8)
    shape[2:9, 2:5, 3:7] = shape[2:5, 2:11, 3:7] = 1
    affine = np.array([[0.9984, 0, 0, -100.3], [0, 1.2, 0, 7], [0, 0, 2.5, 33], [0, 0, 0, 1]])
    plan = make_plan(label_values=[7], label_names=["L"], spacing=np.array([2.5, 1.2, 0.9984]) / finer)
    for axes in ORIENTATIONS:
        nib.save(turned(nib.Nifti1Image(shape + 1, affine), axes), tmp_path / "scan.nii")
        scan, mask = nib.load(tmp_path / "scan.nii"), through_a_threshold(tmp_path / "scan.nii", plan, tmp_path / "out")
        np.testing.assert_array_equal(mask.affine, scan.affine)
        np.testing.assert_array_equal(mask.dataobj, 7 * (scan.get_fdata() - 1))
        assert mask.get_data_dtype() == np.uint8


def test_a_skewed_header_is_written_back_as_it_was(tmp_path):
    affine = np.diag([1.5, 1.5, 2, 1])
    affine[0, 1] = 1e-3
    scan = nib.Nifti1Image(np.arange(512, dtype=np.float32).reshape(8, 8, 8), None)
    scan.header.set_sform(affine, code=1)
    nib.save(scan, tmp_path / "scan.nii")
    mask = through_a_threshold(tmp_path / "scan.nii", make_plan(label_values=[1], label_names=["a"]), tmp_path / "out")
    np.testing.assert_array_equal(mask.header.get_sform(), scan.header.get_sform())
    assert (mask.header["sform_code"], mask.header["qform_code"]) == (1, 0)


@pytest.mark.parametrize("seed", range(10))
def test_going_back_equals_resampling_every_class_in_full(seed):
    random = np.random.default_rng(seed)
    scan = np.pad(np.ones(random.integers(10, 20, 3), np.float32), [(2, 0), (0, 3), (1, 1)])
    affine = np.diag([*random.uniform(1, 2.5, 3), 1])
    image, trace = prepare_image(Volume(scan[None], affine), make_plan(axes="RAS", spacing=random.uniform(1, 2.5, 3)))
    probabilities = random.uniform(size=(3, *image.shape[1:])).astype(np.float32)
    probabilities[0, :2] = probabilities[0, :, -2:] = 2
    factors = np.divide(trace.box_shape, image.shape[1:])
    full = np.stack(
        [ndimage.zoom(channel, factors, order=1, mode="nearest", grid_mode=True) for channel in probabilities]
    )
    expected = np.pad(np.array([0, 4, 300])[full.argmax(0)], [(2, 0), (0, 3), (1, 1)])
    np.testing.assert_array_equal(restore_mask(probabilities, trace, [4, 300])[0].array, expected)


@pytest.mark.parametrize(("organs", "left"), [(False, [9, 9]), (True, [8, 8]), ("auto", [8, 9])])
def test_only_the_largest_piece_is_kept(organs, left):
    mask = np.zeros((1, 12, 12, 12), np.uint8)
    for value, row in ((1, 0), (2, 6)):
        mask[0, row : row + 2, :2, :2] = mask[0, row, 8, 8] = value
    result = KeepLargestd(make_plan(single_piece=[1]), organs)({"pred": as_tensor(Volume(mask, np.eye(4)))})
    assert np.bincount(result["pred"].numpy().ravel())[1:].tolist() == left
