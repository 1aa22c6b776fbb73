import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy import stats

from exports import SECRETS, write_scan
from helpers import rows, save
from voxmix.cli import main
from voxmix.stats.between_sets import compare_sets


def bars(shift=0):
    array = np.zeros((30, 8, 8), np.uint8)
    array[2 + shift : 18 + shift, 1:4, 2:6], array[2:18, 4:7, 2:6] = 1, 2
    return array


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Nine cases of eight patients. ``far`` is further off than ``near`` in the liver alone."""
    monkeypatch.chdir(tmp_path)
    for case in range(9):
        for name, shift in (("data/labels", 0), ("near", 1), ("far", 2 + case)):
            save(tmp_path / name / f"c{case}.nii", bars(shift), np.eye(4))
        save(tmp_path / "dose" / f"c{case}.nii", np.indices((30, 8, 8), np.float32)[0], np.eye(4))
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "spleen": 2}}))
    (tmp_path / "data" / "cases.csv").write_text("case,patient\nc0,p\nc1,P\n")
    return tmp_path


@pytest.mark.slow
def test_two_sets_are_tested_over_patients_with_dose_and_pass_levels(folder, capsys):
    (folder / "levels.yaml").write_text("all: {dice: 0.75}\nliver: {delta_dmean_gy: 3}\nspleen: {dice: none}")
    (folder / "dose" / "c8.nii").unlink()
    words = ["near=near", "<i>far=far", "--dose", "dose", "--pass_levels", "levels.yaml"]
    assert main(["compare", "data", "out", *words]) == 0
    tests = {(row["metric"], row["organ"]): row for row in rows(folder / "out" / "comparisons.csv")}
    differences = np.array([1.5, *range(3, 10)]) / -16
    liver = tests["dice", "liver"]
    assert [liver[key] for key in ("set", "baseline", "n", "verdict")] == ["<i>far", "near", "8", "worse"]
    p = stats.wilcoxon(differences).pvalue
    assert [float(liver[key]) for key in ("difference", "p", "p_holm")] == pytest.approx([differences.mean(), p, 2 * p])
    assert [tests[key, "liver"]["verdict"] for key in ("hd95_mm", "delta_dmean_gy")] == ["worse", "worse"]
    assert tests["dice", "spleen"]["verdict"] == "not shown"
    shifts = [row for row in rows(folder / "out" / "dose_differences.csv") if row["organ"] == "liver"]
    assert [float(row["delta_dmean_gy"]) for row in shifts] == [1] * 8 + list(range(2, 10))
    said = capsys.readouterr()
    assert "8 of 8 contours meet all their pass levels. 1 more" in said.out and "2 of 9 contours meet" in said.out
    assert "no pass levels for spleen" in said.err and "NOT in the dose tables: c8" in said.err
    page = (folder / "out" / "report.html").read_text()
    assert "near is better than &lt;i&gt;far in Dice for liver" in page and "<i>" not in page
    assert "voxmix compare data out near=near" in page
    assert len(list((folder / "out" / "pictures").iterdir())) == 6


@pytest.mark.slow
def test_margins_and_dose_goals_give_decisions(folder, capsys):
    """The dose rises by 1 Gy a voxel, so the cord's largest is 17 Gy plus its shift."""
    (folder / "data" / "dataset.json").write_text(json.dumps({"labels": {"1": "spinal_cord", "2": "<b>ptv"}}))
    (folder / "margins.yaml").write_text("SpinalCord: {dice: 0.01}\nall: {volume_error_ml: 1}")
    (folder / "goals.yaml").write_text("SpinalCord: {dmax_gy: 20, Dmin: at least 3 Gy}")
    words = "old=near same=near new=far --margins margins.yaml --dose dose --dose_goals goals.yaml"
    assert main(["compare", "data", "out", *words.split()]) == 0
    (same, new) = (row for row in rows(folder / "out" / "margins.csv") if row["metric"] == "dice")
    assert (same["verdict"], new["verdict"], new["n"], new["beyond"]) == ("no worse", "worse", "8", "8")
    assert float(new["mean_loss"]) == pytest.approx(np.mean([1.5, *range(3, 10)]) / 16)
    goals = [row for row in rows(folder / "out" / "goals.csv") if row["set"] == "new"]
    assert [row["outcome"] for row in goals if row["metric"] == "dmax_gy"] == ["met"] * 2 + ["false alarm"] * 7
    assert {row["outcome"] for row in goals if row["metric"] == "dmin_gy"} == {"hidden"}
    said, page = capsys.readouterr().out, (folder / "out" / "report.html").read_text()
    for text in (said, page):
        assert "same is no worse than old" in text and "new is WORSE than old by more than the margin, in Dice" in text
        assert "of new change the answer to 16 of 18 dose goals: 9 hidden violations and 7 false alarms" in text
    assert "spinal_cord, D0.03cc" in said and "<b>ptv" not in page
    assert re.search(r"Serial organ.*?Cases\s*<th>D0.03cc", page)
    tested = [row["organ"] for row in rows(folder / "out" / "comparisons.csv") if "0.03cc" in row["metric"]]
    assert tested == ["spinal_cord"] * 3
    assert main(["compare", "data", "out", "a=near", "b=far"]) == 0 and not (folder / "out" / "margins.csv").exists()


@pytest.mark.slow
def test_sets_are_summed_up_on_the_cases_that_all_have(folder, capsys):
    for case in range(1, 9):
        (folder / "far" / f"c{case}.nii").unlink()
    assert main(["compare", "data", "out", "near=near", "far=far"]) == 0
    assert {row["n"] for row in rows(folder / "out" / "summary.csv")} == {"1"}
    assert len(rows(folder / "out" / "cases.csv")) == 20
    said = capsys.readouterr()
    assert "8 case(s) are not in every set" in said.err and "With 1 patient, no test" in said.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a=near", "use 'voxmix score'"),
        ("a=near a=far", "given twice"),
        ("a=near A=far", "two sets are called"),
        ("a=near Reference=far", "cannot be a set's name"),
        ("a=near b=gone", "b: gone: no such file"),
        ("a=near b=far --prediction_organs c=x.yaml", "unknown set"),
        ("a=near b=far --dose_measures D2cc", "Give it with --dose"),
        ("a=near b=far --dose data/cases.csv", "neither an RTDOSE nor a dose image"),
    ],
)
def test_a_bad_request_is_refused_before_any_output(folder, capsys, words, message):
    assert main(["compare", "data", "out", *words.split()]) == 1
    assert message in capsys.readouterr().err and not (folder / "out").exists()


@pytest.mark.parametrize("name", ["dose.csv", "pictures/worst.png"])
def test_a_file_of_the_user_s_is_never_replaced(folder, capsys, name):
    (path := folder / "out" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    assert main(["compare", "data", "out", "a=near", "b=far"]) == 1
    assert path.read_text() == "mine" and "would be overwritten" in capsys.readouterr().err


@pytest.mark.slow
def test_sets_in_one_rtstruct_and_a_mask_share_a_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scan = write_scan(tmp_path / "Müller", spacing=(2, 2, 3))
    slices = {"Retto": (1, 3), "Rectum_DL": (1, 5), "Rectum_MBS": (0, 3)}
    scan.draw({name: scan.box((1, 5), (1, 5), own) for name, own in slices.items()})
    mask = np.zeros(scan.array.shape, np.uint8)
    mask[1:5, 3:7, 1:3] = 1
    save(tmp_path / "mask.nii", mask, np.diag([-1, -1, 1, 1]) @ scan.matrix)
    for name, pattern in (("organs", "Retto"), ("dl", "'*_DL'"), ("mbs", "'*_MBS'")):
        (tmp_path / f"{name}.yaml").write_text(f"rectum: {pattern}")
    words = "dl=Müller mbs=Müller ours=mask.nii --organs organs.yaml --prediction_organs dl=dl.yaml mbs=mbs.yaml"
    assert main(["compare", "Müller", "out", *words.split()]) == 0
    keys = ("shared_dice", "cranial_error_mm", "caudal_error_mm")
    found = {row["set"]: [float(row[key]) for key in keys] for row in rows(tmp_path / "out" / "cases.csv")}
    assert found == {"dl": [1, 6, 0], "mbs": [1, 0, 3], "ours": [0.5, 0, 0]}
    page, said = (tmp_path / "out" / "report.html").read_text(), capsys.readouterr().err
    assert all(name in page for name in (*slices, "label value 1")) and not any(secret in page for secret in SECRETS)
    assert said.count("go by codes") == 1


def test_sets_that_differ_by_chance_are_rarely_called_better():
    random, winners = np.random.default_rng(0), 0
    keys = [(str(case), organ) for case in range(12) for organ in "abcd"]
    for _ in range(60):
        sets = {name: {key: {"dice": random.normal(0.8, 0.03)} for key in keys} for name in "xyz"}
        winners += any(one.verdict in ("better", "worse") for one in compare_sets(sets, {}) if one.organ != "mean")
    assert winners <= 6  # 3 are expected at the most, and without the correction about 25


@pytest.mark.slow
def test_evaluation_takes_a_dose(trained, data, tmp_path):
    for path in (data / "labelsTr").iterdir():
        label = nib.load(path)
        save(tmp_path / "$dose#1" / path.name, np.indices(label.shape, np.float32)[0], label.affine)
    (tmp_path / "goals.yaml").write_text("all: {dmax_gy: 99}")
    config = shutil.copytree(trained, tmp_path / "bundle") / "configs" / "evaluate.json"
    config.write_text(re.sub('"dose_goals": [^,]*,', "", config.read_text()))  # as in a bundle of 0.5
    words = [
        tmp_path / "bundle",
        data,
        tmp_path / "out",
        "--dose",
        tmp_path / "$dose#1",
        "--dose_goals",
        tmp_path / "goals.yaml",
    ]
    assert main(["evaluate", *map(str, words)]) == 0
    assert {row["outcome"] for row in rows(tmp_path / "out" / "goals.csv")} == {"met"}
    found = rows(tmp_path / "out" / "dose.csv")
    assert {row["set"] for row in found} == {"reference", "prediction"}
    for row in found:
        folder = data / "labelsTr" if row["set"] == "reference" else tmp_path / "out" / "predictions"
        mask = nib.load(folder / f"{row['case']}.nii.gz").get_fdata() == 1 + (row["organ"] == "cube")
        assert float(row["dmean_gy"]) == pytest.approx(np.argwhere(mask)[:, 0].mean(), 1e-5)
