import json
import shutil

import numpy as np
import pytest
import torch

import voxmix
from helpers import BUNDLES, blobs, make_dataset, predict, record, rows, save
from voxmix.cli import main


def noisy(seed, sd):
    return blobs(seed)[0] + np.random.default_rng(0).normal(0, sd, blobs(seed)[0].shape).astype(np.float32)


def test_the_review_orders_cases_by_doubt_and_outlasts_the_run(trained, tmp_path, capsys):
    scans, out = tmp_path / "scans", tmp_path / "out"
    save(scans / "clear.nii", blobs(20)[0])
    save(scans / "=<i>noisy.nii", noisy(21, 120))
    (scans / "broken.nii").write_bytes(b"junk")
    assert main(["predict", str(trained), str(scans), str(out)]) == 1
    first, page = rows(out / "review.csv"), (out / "review.html").read_text(encoding="utf-8")
    assert list(first[0])[:4] == ["case", "label", "organ", "confidence"]
    assert [row["case"] for row in first] == ["'=<i>noisy"] * 2 + ["clear"] * 2
    assert {(row["basis"], row["calibrated"]) for row in first} == {("mirroring", "True")}
    assert "broken.nii: truncated" in page and "<i>noisy" not in page and page.count("<image ") == 6
    result = voxmix.load(trained).predict(scans / "clear.nii")
    assert {int(row["label"]): float(row["confidence"]) for row in first[2:]} == pytest.approx(
        result.confidence, abs=1e-4
    )
    assert abs(result.confidence[1] - voxmix.score(result.mask, blobs(20)[1], result.affine)[0].dice) < 0.05

    (out / "review.csv").write_text("my notes")
    predict(trained, save(tmp_path / "offset.nii", blobs(22)[0] + 1024), out)
    predict(trained, tmp_path / "offset.nii", out)
    assert "1 of 1 scans already" in capsys.readouterr().err
    later = rows(out / "review.csv")
    assert [row for row in later if row["case"] != "offset"] == first
    assert all("has no negative value" in row["warnings"] for row in later if row["case"] == "offset")
    assert [path.read_text() for path in out.glob("review.edited*")] == ["my notes"]

    (out / "clear.nii.gz").unlink()
    (out / "review" / "offset.json").write_text("[")
    predict(trained, tmp_path / "offset.nii", out)
    lost, *rest = rows(out / "review.csv")
    assert (lost["case"], lost["confidence"], rest) == ("offset", "", first[:2]) and "was lost" in lost["warnings"]


def test_an_ensemble_s_agreement_is_the_dice_between_its_members(trained, tmp_path):
    other = shutil.copytree(trained, tmp_path / "other")
    weights = torch.load(other / "models" / "model.pt", weights_only=True)
    torch.save(
        {name: value * 0.9 if value.is_floating_point() else value for name, value in weights.items()},
        other / "models" / "model.pt",
    )
    scan, plain = save(tmp_path / "a.nii", noisy(21, 120)), {"largest_component": False, "mirror": False}
    first, second = (voxmix.load(bundle, **plain).predict(scan) for bundle in (trained, other))
    both = voxmix.load(trained, ensemble=[other], **plain).predict(scan).review
    between = [score.dice for score in voxmix.score(first.mask, second.mask, first.affine)]
    assert [organ.agreement for organ in both] == pytest.approx(between) and min(between) < 1
    assert (both[0].basis, first.review[0].basis) == ("ensemble", "probabilities")


def test_a_folder_with_a_review_can_be_scored(trained, tmp_path, capsys):
    new = make_dataset(tmp_path / "new", 4, first_seed=20)
    assert main(["score", str(predict(trained, new, tmp_path / "out")), str(new), str(tmp_path / "scores")]) == 0
    assert len(rows(tmp_path / "scores" / "cases.csv")) == 8 and "not read" not in capsys.readouterr().err


def test_a_bundle_without_calibration_says_so_and_can_be_given_one(trained, data, tmp_path):
    bundle, facts = shutil.copytree(trained, tmp_path / "bundle"), record(trained)
    learnt = facts["data"].pop("calibration")
    assert learnt["cases"] == facts["data"]["held_out"]
    (bundle / "models" / "training.json").write_text(json.dumps(facts))
    scan, out = make_dataset(tmp_path / "new", 1, first_seed=20), tmp_path / "out"
    before = rows(predict(bundle, scan, out) / "review.csv")
    assert "not calibrated" in (out / "review.html").read_text(encoding="utf-8")
    assert main(["calibrate", str(bundle), str(data)]) == 0
    assert record(bundle) == record(trained)
    after = rows(predict(bundle, scan, out) / "review.csv")
    assert [row["calibrated"] for row in (*before, *after)] == ["False", "False", "True", "True"]
    assert after[0]["predicted"] == before[0]["predicted"] and after[0]["confidence"] != before[0]["confidence"]


def test_the_shipped_bundle_is_calibrated():
    facts = record(BUNDLES / "hippocampus")["data"]
    assert facts["calibration"]["cases"] >= facts["validated"] and facts["calibration"]["organs"].keys() == {"1", "2"}
