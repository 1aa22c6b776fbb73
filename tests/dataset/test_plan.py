import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import blobs, load, make_dataset, record, save, train
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.split import assign_folds
from voxmix.dataset.survey import Surveyor, sided_axes
from voxmix.planning.preprocessing import make_plan, target_spacing


def surveyed(root):
    cases = find_cases(root).cases
    return cases, Surveyor().all(cases)


def test_repeat_scans_and_copies_share_a_fold(tmp_path):
    root = make_dataset(tmp_path, 6)
    for folder in ("imagesTr", "labelsTr"):
        save(root / folder / "copy.nii", load(root / folder / "smith0.nii.gz"))
    (root / "cases.csv").write_text("case,patient\ncopy,other\n" + "".join(f"smith{i},P{i // 2}\n" for i in range(6)))
    cases, surveys = surveyed(root)
    folds = assign_folds(cases, [survey.scan_hash for survey in surveys])
    assert folds["copy"] == folds["smith0"] == folds["smith1"]
    assert (folds["smith2"], folds["smith4"]) == (folds["smith3"], folds["smith5"])
    assert len(set(folds.values())) == 3


@pytest.mark.slow
def test_held_out_cases_do_not_touch_the_plan(data, trained, tmp_path):
    root = shutil.copytree(data, tmp_path / "data")
    cases, surveys = surveyed(root)
    for name, fold in assign_folds(cases, [survey.scan_hash for survey in surveys]).items():
        if fold == 0:
            save(root / "imagesTr" / f"{name}.nii.gz", load(root / "imagesTr" / f"{name}.nii.gz") * 3)
    assert record(train("conv", root, tmp_path / "run"))["plan"] == record(trained)["plan"]


def test_folds_are_even_within_each_site(tmp_path):
    root = make_dataset(tmp_path, 10)
    (root / "cases.csv").write_text("case,site\n" + "".join(f"smith{i},{'AB'[i % 2]}\n" for i in range(10)))
    cases = find_cases(root).cases
    folds = assign_folds(cases, [case.name for case in cases])
    assert sorted(folds[f"smith{i}"] for i in range(0, 10, 2)) == [0, 1, 2, 3, 4]


def test_ct_statistics_come_from_inside_the_organs(data):
    inside = np.concatenate([image[label > 0] for image, label in map(blobs, range(10))])
    (window,) = make_plan(surveyed(data)[1], {1: "ball", 2: "cube"}).intensity
    expected = [*np.percentile(inside, [0.5, 99.5]), inside.mean(), inside.std()]
    assert [window[key] for key in ("low", "high", "mean", "std")] == pytest.approx(expected, abs=5)


def test_thick_slices_take_the_tenth_percentile():
    def cases(shape):
        return [SimpleNamespace(spacing=(side, 1, 1), shape=shape) for side in np.linspace(3, 5, 11)]

    assert target_spacing(cases((30, 512, 512))) == pytest.approx([3.2, 1, 1])
    assert target_spacing(cases((300, 512, 512))) == pytest.approx([4, 1, 1])


def test_the_coarsest_axis_comes_first(tmp_path):
    for folder, array in zip(("images", "labels"), blobs(0), strict=True):
        save(tmp_path / folder / "sagittal.nii", array, np.diag([4, 1, 1, 1]))
    plan = make_plan(surveyed(tmp_path)[1], {1: "ball", 2: "cube"}, mirror_axes=["left-right"])
    assert (plan.axes, plan.spacing, plan.mirror_dims) == ("RSA", [4, 1, 1], [0])


@pytest.mark.parametrize(
    "name",
    ["parotid_left", "Femur_Head_L", "RightLung", "Lt kidney", "LParotid", "Hüfte rechts", "femore sx", "leftlung"],
)
def test_names_with_a_side(name):
    assert list(sided_axes({1: name}, [])) == ["left-right"]


def test_names_without_a_side():
    assert sided_axes(dict(enumerate(["rectum", "liver", "Bladder", "spinal_cord", "label_1", "prostate"])), []) == {}


def test_an_unnamed_pair_is_recognised_in_real_scans(shared):
    surveys = Surveyor().all(find_cases(shared / "data" / "head_neck_ct").cases[:6])
    found = sided_axes({value: f"label_{value}" for value in range(1, 6)}, surveys)
    assert found == {"left-right": "'label_3' and 'label_4' lie side by side like a left and a right"}
