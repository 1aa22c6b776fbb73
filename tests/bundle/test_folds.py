"""A user's own split, and ``--fold each`` with the ensemble that it leaves."""

import json
import shutil
import statistics
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest

import voxmix
from helpers import (
    NARROW,
    blobs,
    evaluate,
    load,
    make_dataset,
    predict,
    record,
    rows,
    same_weights,
    save,
    stopped_at_first_checkpoint,
    train,
)
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.training import cross_validation
from voxmix.training import tune_postprocessing as set_aside
from voxmix.training.schedule import Budget

pytestmark = pytest.mark.slow
SPLITS = "splits_final.json"


def fold(train, val):
    return {"train": [f"smith{n}" for n in train], "val": [f"smith{n}" for n in val]}


HALVES = [fold([2, 3], [0, 1]), fold([0, 1], [2, 3])]


def with_split(root, folds, count=4):
    (make_dataset(root, count) / SPLITS).write_text(json.dumps(folds))
    return root


def written(run):
    return json.loads((run / SPLITS).read_text())


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def test_a_given_split_is_trained_and_evaluated_on_and_what_it_leaves_out_is_named(tmp_path, capsys):
    folds = [fold([0], [1])] * 6 + [fold([1, 3], [2])]
    data = with_split(tmp_path / "data", folds)
    run = train("conv", data, tmp_path / "run", splits=SPLITS, fold=6, **NARROW)
    said = capsys.readouterr().err
    assert "leaves out 1 case(s), which will not be used: smith0" in said
    assert "NOT used" not in said
    assert written(run) == folds
    assert "1 cases (fold 6 of a given split)" in (run / "docs" / "README.md").read_text()
    assert {row["case"] for row in evaluate(run, data, tmp_path / "a")} == {"smith0", "smith2"}
    assert {row["case"] for row in evaluate(run, data, tmp_path / "b", splits=SPLITS)} == {"smith2"}
    with pytest.raises(VoxmixError, match=r"from 0 to 6, .* has 7 fold"):
        train("conv", data, tmp_path / "other", splits=SPLITS, fold=7)


def test_folds_in_the_data_set_are_mentioned_and_a_run_s_own_split_repeats_it(tmp_path, capsys):
    data = with_split(tmp_path / "data", [fold([0], [9])])
    (data / "cases.csv").write_text("case,Fold\n" + "".join(f"smith{n},{n // 2}\n" for n in range(4)))
    assert main(["check", str(data)]) == 0
    said = capsys.readouterr().out
    assert "lacks: smith9" in said
    assert "cases.csv has 2 fold(s)" in said
    run = train("conv", data, tmp_path / "run", fold=2, **NARROW)
    said = capsys.readouterr().err
    assert f"{data / SPLITS} is NOT used" in said
    assert f"the fold column of {data / 'cases.csv'} is NOT used" in said
    assert same_weights(run, train("conv", data, tmp_path / "again", fold=2, splits=run / SPLITS, **NARROW))
    assert written(train("conv", data, tmp_path / "by_column", splits=data / "cases.csv", **NARROW)) == HALVES


def test_a_run_replaces_no_split_of_the_user_s(tmp_path):
    data, mine = make_dataset(tmp_path / "data", 4), tmp_path / "run" / SPLITS
    mine.parent.mkdir()
    mine.write_text(text := json.dumps(HALVES))
    with pytest.raises(VoxmixError, match=f"has a {SPLITS} of its own"):
        train("conv", data, mine.parent)
    with pytest.raises(VoxmixError, match="Give one of the two"):
        train("conv", data, mine.parent, splits=mine, **{"train#dataset#data": "$@cases.training[:1]"})
    train("conv", data, mine.parent, splits=mine, fold="all", **NARROW)
    assert mine.read_text() == text
    with pytest.raises(VoxmixError, match="holds the run of a single fold"):
        train("conv", data, mine.parent, splits=mine, fold="each", **NARROW)


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    """The two folds' scans have other voxel sizes, so that their plans differ."""
    root = with_split(tmp_path_factory.mktemp("halves") / "data", HALVES)
    for number in (2, 3):
        for folder, array in zip(("imagesTr", "labelsTr"), blobs(number), strict=True):
            save(root / folder / f"smith{number}.nii.gz", array, np.diag([1.8, 1.8, 2.4, 1]))
    return root


CROSSED = {"splits": SPLITS, "fold": "each", "max_steps": 40, "learning_rate": 0.02, **NARROW, "embed_width": 8}


@pytest.fixture(scope="module")
def ensemble(halves):
    return train("conv", halves, halves.parent / "run", **CROSSED)


def test_each_case_is_scored_by_the_fold_that_held_it_out(ensemble, halves):
    assert record(ensemble / "fold_0")["plan"]["spacing"] != record(ensemble / "fold_1")["plan"]["spacing"]
    expected = {}
    for number, split in enumerate(HALVES):
        model = voxmix.load(ensemble / f"fold_{number}")
        for case in split["val"]:
            mask = model.predict(halves / "imagesTr" / f"{case}.nii.gz").mask
            label = load(halves / "labelsTr" / f"{case}.nii.gz")
            expected |= {(case, name): dice(mask == value, label == value) for value, name in model.labels.items()}
    found = {(row["case"], row["organ"]): float(row["dice"]) for row in rows(ensemble / "scores" / "cases.csv")}
    assert found == pytest.approx(expected)
    assert max(found.values()) > 0.5
    by_fold = {(row["fold"], row["organ"]): float(row["dice"]) for row in rows(ensemble / "scores" / "folds.csv")}
    assert by_fold["1", "cube"] == pytest.approx((expected["smith2", "cube"] + expected["smith3", "cube"]) / 2)
    card = (ensemble / "docs" / "README.md").read_text()
    assert f"cross-validated mean Dice is {statistics.fmean(expected.values()):.3f}" in card
    assert f"| 1 | 2 | 2 | {(by_fold['1', 'ball'] + by_fold['1', 'cube']) / 2:.3f} |" in card
    assert written(ensemble) == HALVES
    own = [record(ensemble / f"fold_{number}")["data"]["calibration"]["cases"] for number in range(2)]
    assert record(ensemble)["data"]["calibration"]["cases"] == sum(own) > max(own)


def test_the_ensemble_predicts_and_evaluates_as_the_mean_of_its_folds(ensemble, halves, tmp_path):
    new = make_dataset(tmp_path / "new", 1, first_seed=50)
    scan = nib.load(new / "imagesTr" / "smith0.nii.gz")

    def probabilities(bundle, **settings):
        return voxmix.load(bundle, **settings).predict(scan.get_fdata(), scan.affine, True).probabilities

    first, second, both = map(probabilities, (ensemble / "fold_0", ensemble / "fold_1", ensemble))
    assert np.abs(both - (first + second) / 2).mean() < np.abs(both - first).mean() / 2  # it is resampled once more
    np.testing.assert_array_equal(both, probabilities(ensemble / "fold_0", ensemble=ensemble / "fold_1"))
    for bundle, other in ((ensemble, ensemble / "fold_0"), (ensemble / "fold_0", ensemble)):
        np.testing.assert_allclose(probabilities(bundle, ensemble=other), (2 * both + first) / 3, atol=1e-5)

    mask = load(predict(ensemble, new, tmp_path / "masks") / "smith0.nii.gz")
    np.testing.assert_array_equal(mask, voxmix.load(ensemble).predict(scan.get_fdata(), scan.affine).mask)
    assert (mask != voxmix.load(ensemble / "fold_0").predict(scan.get_fdata(), scan.affine).mask).any()
    evaluate(ensemble, new, tmp_path / "scores")
    np.testing.assert_array_equal(load(tmp_path / "scores" / "predictions" / "smith0.nii.gz"), mask)
    with pytest.raises(VoxmixError, match=r"trained on every patient here.* cross-validated scores"):
        evaluate(ensemble, halves, tmp_path / "seen")


def test_the_zip_has_every_fold_and_no_name(ensemble, halves, tmp_path):
    assert main(["pack", str(ensemble), str(tmp_path / "both.zip")]) == 0
    with zipfile.ZipFile(tmp_path / "both.zip") as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
        archive.extractall(tmp_path)
    assert not [word for word in ("smith", str(halves.parent)) if word.encode() in everything]
    assert main(["predict", str(tmp_path / "both"), str(halves), str(tmp_path / "theirs")]) == 0
    for path in predict(ensemble, halves, tmp_path / "ours").glob("*.nii.gz"):
        np.testing.assert_array_equal(load(tmp_path / "theirs" / path.name), load(path))
    shutil.copy(ensemble / "models" / "model.pt", tmp_path / "both" / "fold_1" / "models")
    with pytest.raises(VoxmixError, match="is not the fold that this ensemble was made of"):
        voxmix.load(tmp_path / "both")


def test_repeating_a_finished_cross_validation_keeps_the_site_s_calibration(ensemble, halves, tmp_path):
    out = shutil.copytree(ensemble, tmp_path / "run")
    assert main(["calibrate", str(out), str(make_dataset(tmp_path / "site", 1, first_seed=50))]) == 0
    calibrated, export = record(out), out / "models" / "model.ts"
    export.write_text("an export")
    stale = shutil.copy(
        out / "scores" / "predictions" / "smith0.nii.gz", out / "scores" / "predictions" / "gone.nii.gz"
    )
    train("conv", halves, out, **CROSSED)
    assert record(out) == calibrated != record(ensemble) and export.exists() and not stale.exists()


def test_one_fold_of_an_ensemble_s_recipe_is_a_plain_bundle(ensemble, halves, tmp_path):
    run = train(ensemble, halves, tmp_path / "run", **CROSSED | {"fold": 1})
    assert same_weights(run, ensemble / "fold_1")
    assert voxmix.load(run).predict(halves / "imagesTr" / "smith0.nii.gz").mask.any()


def test_the_folds_resume_and_a_finished_one_is_neither_trained_nor_scored_again(halves, tmp_path, capsys, monkeypatch):
    out, quick = tmp_path / "run", CROSSED | {"max_steps": 2, "checkpoint_minutes": 0, "overwrite": True}
    run = cross_validation.CrossValidation._run

    def stop_in_the_second(self, number, **changes):
        if number == 0:
            return run(self, number, **changes)
        with stopped_at_first_checkpoint():
            run(self, number, **changes)
        raise VoxmixError("interrupted")

    with monkeypatch.context() as patch, pytest.raises(VoxmixError, match="interrupted"):
        patch.setattr(cross_validation.CrossValidation, "_run", stop_in_the_second)
        train("conv", halves, out, **quick)
    with pytest.raises(VoxmixError, match="its training has not finished"):
        voxmix.load(out)
    train("conv", halves, out, **quick)
    said = capsys.readouterr().err
    assert "fold_0: this run has already finished" in said
    assert "Resuming from step 1" in said
    assert same_weights(out / "fold_1", train("conv", halves, tmp_path / "alone", **quick | {"fold": 1}))
    scores = rows(out / "scores" / "cases.csv")
    train("conv", halves, out, **quick | {"overwrite": False})
    assert "Scoring" not in capsys.readouterr().err
    assert rows(out / "scores" / "cases.csv") == scores
    with pytest.raises(VoxmixError, match=r"fold_0: holds a finished run that differs in seed"):
        train("conv", halves, out, **quick | {"overwrite": False, "seed": 1})


def test_the_ensemble_takes_the_clean_up_and_mirroring_that_did_best_over_all_folds(tmp_path, monkeypatch, capsys):
    def scores(item, predictors):
        dice = [0.5, 0.6, 0.4] if not (tmp_path / "run" / "fold_1").exists() else [0.5, 0.1, 0.9]
        return {
            choice: ([one], [])
            for choice, one in zip([(True, "auto"), (True, False), (False, "doubtful")], dice, strict=True)
        }

    monkeypatch.setattr(set_aside, "_predict_each_way", scores)
    monkeypatch.setattr(set_aside, "mean_dice", statistics.fmean)
    data = with_split(tmp_path / "data", [fold([0, 1, 2, 3], [4]), fold([1, 2, 3, 4], [0])], 5)
    run = train("conv", data, tmp_path / "run", **CROSSED | {"max_steps": 1, "set_aside": 0.5})
    for bundle, expected in ((run / "fold_0", [True, False]), (run, [False, "doubtful"])):
        stored = json.loads((bundle / "configs" / "inference.json").read_text())
        assert [stored["mirror"], stored["largest_component"]] == expected
    assert "4 of all folds' training cases" in (card := (run / "docs" / "README.md").read_text())
    assert "Dice. mirror False, largest_component doubtful: 0.650" in card
    assert evaluate(run, make_dataset(tmp_path / "new", 1, first_seed=50), tmp_path / "scores")
    assert "differs from prediction" not in capsys.readouterr().err


def test_a_case_that_two_folds_hold_out_has_a_score_from_each(tmp_path):
    data = with_split(tmp_path / "data", [fold([0], [2]), fold([1], [2])], 3)
    run = train("conv", data, tmp_path / "run", **CROSSED | {"max_steps": 1})
    assert {row["case"] for row in rows(run / "scores" / "cases.csv")} == {"smith2 (fold 0)", "smith2 (fold 1)"}
    assert {row["case"] for row in evaluate(run, data, tmp_path / "scores")} == {"smith2"}


def test_only_the_command_s_own_budget_pays_for_the_imports(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["voxmix"])
    monkeypatch.setattr(Budget, "_first", True)
    monkeypatch.setattr("time.thread_time", lambda: 20)
    monkeypatch.setattr("time.monotonic", lambda: 100)
    assert [Budget(1).left(), Budget(1).left()] == [40, 60]
