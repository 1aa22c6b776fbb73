import nibabel as nib
import numpy as np
import pytest
import torch

import voxmix
from helpers import NARROW, ORIENTATIONS, TINY, blobs, load, predict, python, same_weights, save, train, turned
from voxmix.cli import main
from voxmix.errors import VoxmixError

AFFINE = np.array([[1.2, 0, 0, -9], [0, 1.7, 0, 30], [0, 0, 2.2, 4], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def model(trained):
    return voxmix.load(trained)


def test_importing_voxmix_imports_no_library():
    loaded = python("-c", "import sys, voxmix; print(*sys.modules)").stdout.split()
    assert "voxmix" in loaded
    assert not {"numpy", "torch", "monai"} & {*loaded}


@pytest.mark.slow
def test_an_array_in_any_axis_order_gives_the_command_s_mask(model, trained, tmp_path):
    path = save(tmp_path / "scan.nii.gz", blobs(70)[0], AFFINE)
    mask = nib.load(predict(trained, path, tmp_path / "out") / "scan.nii.gz")
    assert set(np.unique(mask.dataobj)) == {0, 1, 2}
    for axes in ORIENTATIONS:
        scan = turned(nib.load(path), axes)
        np.testing.assert_array_equal(model.predict(scan.get_fdata(), scan.affine).mask, turned(mask, axes).dataobj)
    np.testing.assert_array_equal(model.predict(str(path)).mask, mask.dataobj)
    for form in (blobs(70)[0][None], blobs(70)[0][..., None], torch.from_numpy(blobs(70)[0])):
        np.testing.assert_array_equal(model.predict(form, AFFINE).mask, mask.dataobj)


@pytest.mark.slow
def test_probabilities_lie_on_the_scan_s_grid_in_python_and_on_disk(model, trained, tmp_path, capsys):
    scan = turned(nib.Nifti1Image(blobs(71)[0], AFFINE), "ILP")
    found = model.predict(scan.get_fdata(), scan.affine, probabilities=True)
    assert (found.probabilities.shape, found.labels) == ((3, *scan.shape), {1: "ball", 2: "cube"})
    np.testing.assert_allclose(found.probabilities.sum(0), 1, atol=1e-4)
    assert (found.probabilities.argmax(0) == found.mask).mean() > 0.999
    assert model.predict(scan.get_fdata(), scan.affine).probabilities is None

    nib.save(scan, tmp_path / "jones.nii")
    command = ["predict", str(trained), str(tmp_path / "jones.nii"), str(tmp_path / "out")]
    assert main(command) == main([*command, "--probabilities"]) == 0
    stored = nib.load(tmp_path / "out" / "jones.probabilities.nii.gz")
    np.testing.assert_allclose(np.moveaxis(stored.get_fdata(), -1, 0), found.probabilities, atol=1e-5)
    np.testing.assert_allclose(stored.affine, scan.affine, atol=1e-5)
    np.testing.assert_array_equal(load(tmp_path / "out" / "jones.nii.gz"), found.mask)
    assert "up-to-date" not in capsys.readouterr().err
    assert main([*command, "--probabilities"]) == 0
    assert "up-to-date" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("scan", "affine", "cause"),
    [
        (blobs(0)[0], None, "Give its affine"),
        (blobs(0)[0], np.zeros((4, 4)), "not that of a 3D grid"),
        (blobs(0)[0][0], AFFINE, "three spatial axes"),
        (np.stack([blobs(0)[0]] * 2), AFFINE, "1 channel"),
        (np.full((9, 9, 9), np.nan), AFFINE, "NaN"),
        ("missing.nii.gz", None, "missing.nii.gz"),
    ],
)
def test_a_bad_scan_is_refused_with_its_cause(model, scan, affine, cause):
    with pytest.raises(VoxmixError, match=cause):
        model.predict(scan, affine)


def test_load_takes_the_settings_of_prediction_and_no_others(trained):
    scan = blobs(3)[0]
    plain, other = (voxmix.load(trained, **given).predict(scan, AFFINE, True) for given in ({}, {"mirror": False}))
    assert 1e-4 < np.abs(plain.probabilities - other.probabilities).max() < 0.9
    with pytest.raises(VoxmixError, match="Did you mean 'mirror'"):
        voxmix.load(trained, miror=False)
    with pytest.raises(VoxmixError, match="no trained weights"):
        voxmix.load("conv")


def test_two_arrays_are_scored_in_millimetres():
    reference = np.zeros((20, 20, 20), np.uint8)
    reference[5:15, 5:15, 5:15] = 3
    prediction = np.roll(reference, 2, axis=2)
    (row,) = voxmix.score(prediction, reference, spacing=[1, 1, 2.5], labels={3: "liver"})
    assert (row.organ, row.dice, row.hd95_mm) == ("liver", pytest.approx(0.8), pytest.approx(5))
    assert voxmix.score(prediction, reference, np.diag([1, 1, 2.5, 1]))[0].hd95_mm == row.hd95_mm
    for wrong, cause in [((prediction, reference), "voxel size"), ((prediction / 2, reference, AFFINE), "label map")]:
        with pytest.raises(VoxmixError, match=cause):
            voxmix.score(*wrong)


@pytest.mark.slow
def test_training_from_python_is_the_command_s(data, tmp_path):
    run = voxmix.train("conv", str(data), str(tmp_path / "python"), max_steps=3, **TINY | NARROW)
    assert same_weights(run, train("conv", data, tmp_path / "command", **NARROW))
