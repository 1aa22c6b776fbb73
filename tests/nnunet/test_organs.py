"""The settings ``organs`` and ``locator``."""

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from monai.data import MetaTensor

import voxmix
from exports import write_scan
from helpers import bundle_of_0_1, load, make_plan, predict, turned
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.inference.focus import Focus, narrowed
from voxmix.inference.search import Search
from voxmix.inference.windows import FOCUS, SlidingWindows
from voxmix.nnunet.importing import import_nnunet

PLAIN = "Dataset011_Plain"


def test_only_the_named_organs_are_written_and_a_change_of_them_is_noticed(stored, imported, tmp_path):
    scan = stored / "scans" / PLAIN / "test0_0000.nii.gz"
    both = load(predict(imported, scan, tmp_path) / "test0.nii.gz")
    assert main(["predict", str(imported), str(scan), str(tmp_path), "--organs", "LEFT"]) == 0
    np.testing.assert_array_equal(load(tmp_path / "test0.nii.gz"), both * (both == 2))
    result = voxmix.load(imported, organs=["left"]).predict(scan, probabilities=True)
    assert result.labels == {2: "left"} and not any("right" in text for text in result.warnings)
    assert np.mean((result.probabilities[1] > result.probabilities[0]) == (both == 2)) > 0.995
    with pytest.raises(VoxmixError, match=r"unknown organ 'lfet'\. Did you mean 'left'"):
        voxmix.load(imported, organs="right, lfet")


def test_a_bundle_from_before_the_setting_takes_it(tmp_path):
    old = bundle_of_0_1(tmp_path)
    write_scan(tmp_path / "scans")
    predict(old, tmp_path / "scans", tmp_path / "out", format="rtstruct", organs="posterior", mirror=False)
    (path,) = (tmp_path / "out").glob("*.dcm")
    assert [roi.ROIName for roi in pydicom.dcmread(path).StructureSetROISequence] == ["Posterior"]


def test_a_region_brings_its_labels():
    plan = make_plan(regions={"both": [1, 2], "cube": [2]})
    assert narrowed(plan, ["Both"]).labels == plan.labels and narrowed(plan, ["2"]).regions == {"cube": [2]}


def test_a_coarse_model_with_other_axes_spares_the_fine_one_its_windows(stored, imported, tmp_path):
    import_nnunet(stored / "results" / "Dataset013_Slices", tmp_path / "flat", axes="RAS")
    scan = turned(nib.load(stored / "scans" / PLAIN / "test0_0000.nii.gz"), "PSR")
    masks, windows = [], []
    for settings in ({}, {"locator": imported / "fold_1"}):
        model, seen = voxmix.load(imported, organs="left", **settings), []
        model.network.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(len(inputs[0])))
        wide = np.pad(scan.get_fdata(), [(40, 0), (0, 6), (0, 0)], constant_values=-90)
        masks.append(model.predict(wide, scan.affine).mask == 2)
        windows.append(sum(seen))
    assert windows[1] < windows[0] / 3 and 2 * np.sum(masks[0] & masks[1]) / np.sum(masks) > 0.9
    with pytest.raises(VoxmixError, match="takes rescale_to_0_1, not CT"):
        voxmix.load(imported, locator=tmp_path / "flat")
    with pytest.raises(VoxmixError, match="no organ called right, left"):
        voxmix.load(imported, locator="hippocampus")


@pytest.mark.parametrize("seen", [True, False])
def test_the_search_goes_on_where_the_coarse_model_saw_too_little(seen):
    image = torch.zeros(1, 1, 16, 16, 200)
    image[..., 4:9, 4:9, 20:70], image[..., 4:9, 4:9, 170:180] = 1, 2
    located = np.zeros((4, 4, 50), np.float16)
    located[1, 1, 6] = seen
    search = Search(make_plan(intensity=[{}]), "exhaustive")
    focus = Focus([1], [located[::-1, :, ::-1]], "IAL").turned("SAR")
    scores, findings = SlidingWindows([16, 16, 16], search=search).predict(
        MetaTensor(image, meta={FOCUS: focus}), lambda x: torch.cat([9.0 * (x == k) for k in range(3)], 1)
    )
    assert torch.equal(scores[0].argmax(0) == 1, image[0, 0] == 1)
    assert (findings["searched"][-1][2].stop < 150) == seen
