"""Which pieces of an organ the clean-up keeps, and what it says of the others."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

import voxmix
from helpers import NARROW, blobs, load, make_plan, predict, record, save, train, turned
from voxmix.bundle.fingerprint import CODE, OUR_CODE, in_request
from voxmix.dataset.cases import Case
from voxmix.dataset.survey import Surveyor
from voxmix.image.pieces import find_pieces
from voxmix.image.volume import Volume
from voxmix.inference.postprocess import KeepLargestd, ToScanGridd
from voxmix.inference.preprocess import ToPlanGridd, as_tensor
from voxmix.migrate.runs import earlier_plans, migrate_fingerprint
from voxmix.util.files import digest

#: As 0.3 planned a tumour with a small satellite.
PLAN = make_plan(label_names=["tumour", "nodes"], spacing=[2, 2, 2], axes="RAS", single_piece=[1])
AFFINE = np.diag([2.0, 2, 2, 1])
PIECES = {
    "tumour": np.s_[2:17, 2:17, 2:17],
    "satellite": np.s_[19:22, 2:5, 2:5],  # 0.216 ml
    "second": np.s_[2:15, 2:15, 30:43],  # 17.576 ml
    "speck": np.s_[22:, 22:, 22:24],  # 0.064 ml
}


def test_pieces_are_scipy_s_with_its_numbers():
    random = np.random.default_rng(0)
    for share in [0, 1, *random.random(200) ** 3]:
        mask = (random.random(random.integers(1, 12, 3)) < share).transpose(random.permutation(3))
        pieces, sizes = find_pieces(mask)
        np.testing.assert_array_equal(pieces, expected := ndimage.label(mask, np.ones((3, 3, 3)))[0])
        np.testing.assert_array_equal(sizes, np.bincount(expected[mask], minlength=1))


def cleaned(chances, organs="auto", axes="RAS", **more):
    """The pieces that are left, and the warnings, where the network gives each piece its chance."""
    tumour = np.zeros((24, 24, 48), np.float32)
    for name, box in PIECES.items():
        tumour[box] = chances.get(name, 0.99)
    scan = turned(nib.Nifti1Image(np.ones_like(tumour), AFFINE), axes)
    item = ToPlanGridd(PLAN)({"image": as_tensor(Volume(-np.asarray(scan.dataobj)[None], scan.affine))})
    item["pred"] = torch.from_numpy(np.stack([1 - tumour, tumour, 0 * tumour]))
    item = KeepLargestd(PLAN, organs)(ToScanGridd(PLAN)(item | more))
    mask = turned(nib.Nifti1Image(item["pred"].numpy()[0], scan.affine), "RAS").get_fdata()
    left = [name for name, box in PIECES.items() if mask[box].all()]
    assert mask.sum() == sum(mask[PIECES[name]].size for name in left)
    return left, " ".join(item["warnings"])


@pytest.mark.parametrize("axes", ["RAS", "ILA"])
@pytest.mark.parametrize(
    ("chances", "organs", "left", "removed"),
    [
        ({}, "auto", ["tumour", "satellite", "second"], "0.064 ml of tumour (1 piece)"),
        ({"second": 0.7}, "auto", ["tumour", "satellite"], "17.64 ml of tumour (2 pieces)"),
        ({"tumour": 0.6, "satellite": 0.6}, "auto", ["tumour", "second"], "0.28 ml of tumour (2 pieces)"),
        ({}, True, ["tumour"], "17.86 ml of tumour (3 pieces)"),
    ],
)
def test_sure_pieces_stay_and_the_volume_of_the_rest_is_given(chances, organs, left, removed, axes, capsys):
    found, warning = cleaned(chances, organs, axes)
    assert found == left
    assert f"the clean-up removed {removed}" in warning
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(("plan_axes", "axes"), [("RAS", "RAS"), ("RAS", "ILA"), ("SAR", "LPS"), ("ASR", "PIR")])
@pytest.mark.parametrize(
    ("chances", "left"),
    [
        ({"large": 0.99, "smaller": 0.98}, ["large", "smaller"]),
        ({"large": 0.99, "smaller": 0.9}, ["large"]),
        ({"large": 0.85, "smaller": 0.99}, ["smaller"]),
        ({"large": 0.7, "tiny": 0.999}, ["large"]),
    ],
)
def test_of_an_organ_s_large_pieces_the_surer_stays(chances, left, plan_axes, axes):
    pieces = {"large": np.s_[2:14, 2:14, 3:15], "smaller": np.s_[18:28, 20:30, 6:16], "tiny": np.s_[20:24, 4:8, 8:12]}
    plan, organ = replace(PLAN, axes=plan_axes, organs=[[1]]), np.zeros((32, 36, 20), np.float32)
    for name, chance in chances.items():
        organ[pieces[name]] = chance
    scan, seen = (turned(nib.Nifti1Image(organ, AFFINE), order) for order in (axes, plan_axes))
    item = ToPlanGridd(plan)({"image": as_tensor(Volume(-np.ones((1, *scan.shape), np.float32), scan.affine))})
    seen = np.asarray(seen.dataobj)
    item["pred"] = torch.from_numpy(np.stack([1 - seen, seen, 0 * seen]))
    item = KeepLargestd(plan, "auto")(ToScanGridd(plan)(item))
    mask = turned(nib.Nifti1Image(item["pred"].numpy()[0], scan.affine), "RAS").get_fdata()
    assert [name for name in chances if mask[pieces[name]].any()] == left


def test_nothing_is_said_where_nothing_is_removed():
    assert cleaned({"speck": 0}) == (["tumour", "satellite", "second"], "")
    assert cleaned({"second": 0.6}, organs=False) == (list(PIECES), "")


@pytest.mark.parametrize("axes", ["RAS", "ILA"])
@pytest.mark.parametrize(("organ", "left"), [(0, ["tumour", "second"]), (1, ["tumour"])])
def test_a_doubtful_piece_stays_if_the_locator_is_sure_of_its_organ_there(organ, left, axes):
    cells = np.zeros((2, 6, 6, 12), bool)
    cells[organ, 1, 1, 9] = True
    assert cleaned({"second": 0.6, "satellite": 0.6}, axes=axes, sure_cells=cells)[0] == left


def test_without_probabilities_every_sizeable_piece_stays():
    mask = np.zeros((1, 24, 24, 48), np.uint8)
    for box in PIECES.values():
        mask[0][box] = 1
    result = KeepLargestd(PLAN, "auto")({"pred": as_tensor(Volume(mask, AFFINE))})
    mask[0][PIECES["speck"]] = 0
    np.testing.assert_array_equal(result["pred"], mask)


def write_cases(root, other, count=1):
    """Cases of a tumour with one other piece, and of nodes that lie at the scan's upper end."""
    label = np.zeros((24, 24, 48), np.uint8)
    label[PIECES["tumour"]] = label[PIECES[other]] = 1
    label[4:9, 4:9, 44:] = 2
    for index in range(count):
        save(root / "images" / f"c{index}.nii", label * np.float32(100) - index - 1, AFFINE)
        save(root / "labels" / f"c{index}.nii", label, AFFINE)
    return Case.from_item({"image": root / "images" / "c0.nii", "label": root / "labels" / "c0.nii"})


@pytest.mark.slow
@pytest.mark.parametrize(("other", "single"), [("satellite", [2]), ("speck", [1, 2])])
def test_an_organ_with_a_satellite_in_training_is_not_cleaned(tmp_path, other, single):
    write_cases(tmp_path / "data", other, 2)
    found = record(train("conv", tmp_path / "data", tmp_path / "run", fold="all", max_steps=1, **NARROW))
    assert found["plan"]["single_piece"] == single
    assert found["data"]["faces_reached"]["2"] == "S"


def test_a_run_that_0_3_planned_without_its_satellite_is_the_same_run(tmp_path):
    surveys, plan = [Surveyor()(write_cases(tmp_path, "satellite"))], replace(PLAN, single_piece=[2])
    now = {"the plan": digest(plan.to_dict()), CODE: {}, OUR_CODE: 1}

    def differences(then):
        stored = {"the plan": digest(then.to_dict())}
        return in_request(migrate_fingerprint(stored, now, earlier_plans(plan, surveys)), now)

    before = replace(plan, single_piece=[1, 2])
    assert differences(before) == []
    assert differences(replace(before, spacing=[1, 1, 1])) == ["the plan"]


@pytest.mark.slow
def test_a_trained_bundle_keeps_a_second_ball_and_reports_a_cut(trained, tmp_path, capsys):
    image, label = (np.concatenate(pair, axis=2) for pair in zip(blobs(20), blobs(21), strict=True))
    assert record(trained)["plan"]["single_piece"] == [1, 2]
    scan = save(tmp_path / "two.nii.gz", image)
    mask = load(predict(trained, scan, tmp_path / "out") / scan.name)
    assert min(np.mean(mask[..., half][label[..., half] == 1] == 1) for half in (np.s_[:18], np.s_[18:])) > 0.8
    assert "ball reaches" not in capsys.readouterr().err

    largest = voxmix.load(trained, largest_component=True).predict(scan)
    everything = voxmix.load(trained, largest_component=False).predict(scan)
    lost = np.sum(everything.mask == 1) - np.sum(largest.mask == 1)
    assert any(f"removed {lost * 0.0045:.4g} ml of ball" in warning for warning in largest.warnings)

    predict(trained, save(tmp_path / "cut.nii.gz", image[..., :28]), tmp_path / "out")
    assert "ball reaches the edge of the scan (superior)" in capsys.readouterr().err
