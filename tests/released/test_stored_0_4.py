"""What voxmix 0.4.0 stored. ``write_fixtures_0_4.py`` made the archive with that release."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import voxmix
from helpers import ROOT, load, make_dataset, record, rows, train, weights
from voxmix.cli import main

pytestmark = pytest.mark.slow

NARROW = {"embed_width": 4, "width": 4, "stages": 2, "depth": 1}
SMALL = NARROW | {"embed_width": 8, "width": 8, "max_steps": 150, "learning_rate": 0.01}
UNET = {"preset": "auto", "width": 4, "stages": 2, "cpu_bfloat16": False}
TRAINED = ["mixer", "unet", "ensemble", "nnunet", "own"]
FLOAT32 = {"precision": "float32", "runtime": "torch"}
#: How many voxels of a mask another processor's rounding may change.
STRAY_VOXELS = 3


@pytest.fixture
def old(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("stored_0_4.tar.xz"), tmp_path)
    make_dataset(tmp_path / "data", 6)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("own_mixer", "scripts", "scripts.mine"):
        sys.modules.pop(name, None)


def command(*words, **flags):
    assert main([*map(str, words), *(f"--{name}={value}" for name, value in flags.items())]) == 0


def data_of(old, name):
    """The data set that a stored bundle was trained on, and the scans that its stored masks are of."""
    if name != "nnunet":
        return old / "data", old / "data" / "imagesTr"
    shutil.unpack_archive(ROOT / "tests" / "nnunet" / "stored.tar.xz", old / "theirs")
    return old / "theirs" / "raw" / "Dataset011_Plain", old / "theirs" / "scans" / "Dataset011_Plain"


def assert_same_mask(found, stored):
    assert found.shape == stored.shape
    assert np.count_nonzero(found != stored) <= STRAY_VOXELS


def assert_same_weights(run, stored, allowed=2e-5):
    """Compares the mean difference, because AdamW turns the rounding of a gradient near zero into a whole step."""
    now, then = weights(run), torch.load(stored, weights_only=True)
    assert now.keys() == then.keys()
    assert torch.cat([(now[name] - then[name]).abs().flatten() for name in then]).mean() < allowed


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("model.pt")}


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_bundle_gives_the_same_masks(old, name):
    _, scans = data_of(old, name)
    command("predict", old / name, scans, old / "found", **FLOAT32)
    model = voxmix.load(old / name, **FLOAT32)
    for scan, path in zip(sorted(scans.iterdir()), sorted((old / "masks" / name).iterdir()), strict=True):
        stored = load(path)
        assert {1, 2} <= {*np.unique(stored)}
        assert_same_mask(load(old / "found" / path.name), stored)
        assert_same_mask(model.predict(scan).mask, stored)


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_bundle_evaluates(old, name):
    unseen = make_dataset(old / "unseen", 2, record(old / name)["plan"]["label_names"], first_seed=100)
    command("evaluate", old / name, unseen, old / "scores")
    dice = [float(row["dice"]) for row in rows(old / "scores" / "cases.csv")]
    assert len(dice) == 4
    assert name == "nnunet" or min(dice) > 0.5  # nnU-Net's model knows other scans


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_bundle_trains_again(old, name):
    data, scans = data_of(old, name)
    again = voxmix.train(old / name, data, old / "again", max_steps=2)
    assert record(again)["steps"] == 2
    assert record(again)["parameters"] == record(old / name)["parameters"]
    assert voxmix.load(again).predict(scan := min(scans.iterdir())).mask.shape == load(scan).shape


def test_a_finished_run_is_not_repeated(old):
    before = written(old)
    del before[old / "ensemble" / "models" / "model.pt"]  # a copy of fold 0's, which may be made again
    train("transformer", old / "data", old / "mixer", **SMALL)
    voxmix.train("unet", old / "data", old / "unet", max_steps=100, **UNET)
    train("conv", old / "data", old / "ensemble", fold="each", splits=str(old / "splits.json"), **SMALL)
    assert written(old).items() >= before.items()


def test_own_parts_take_effect_when_a_bundle_trains_again(old):
    assert_same_weights(train(old / "own", old / "data", old / "again"), old / "weights" / "own.pt")


def test_edits_of_inference_json_take_effect(old):
    """The edits raise the overlap to 0.8, and swap the two organs."""
    scan, label = (old / "data" / folder / "smith0.nii.gz" for folder in ("imagesTr", "labelsTr"))
    edited, same, usual = (
        voxmix.load(old / "own", **FLOAT32, **more).predict(scan, probabilities=True)
        for more in ({}, {"overlap": 0.8}, {"overlap": 0.5})
    )
    np.testing.assert_array_equal(edited.probabilities, same.probabilities)
    assert np.abs(edited.probabilities - usual.probabilities).max() > 1e-3
    assert np.mean(edited.mask[load(label) == 1] == 2) > 0.5


def test_edits_of_an_untrained_copy_take_effect(old):
    """The edits are its name, ``learning_rate``, the preset's ``batch_size``, and a transform's probability."""
    run = train(old / "edited", old / "data", old / "run", **NARROW)
    assert record(run)["variant"] == "my_conv"
    # Its steps are seven times the usual size. Without the transform's edit, the difference is 2e-2.
    assert_same_weights(run, old / "weights" / "edited.pt", allowed=1e-4)


def test_an_interrupted_run_resumes(old, capsys):
    run = train("conv", old / "data", old / "interrupted_conv", max_steps=4, **NARROW)
    assert "Resuming from step 1" in capsys.readouterr().err
    assert_same_weights(run, old / "weights" / "interrupted_conv.pt")


def test_an_interrupted_run_under_auto_resumes(old, capsys):
    run = voxmix.train("unet", old / "data", old / "interrupted_unet", max_steps=4, **UNET)
    assert "Resuming from step 1" in capsys.readouterr().err
    assert_same_weights(run, old / "weights" / "interrupted_unet.pt")


def test_a_study_gives_the_same_tables_and_trains_nothing(old):
    tables = [old / "study" / "results.csv", old / "study" / "comparisons.csv", *old.glob("study/tables/*.csv")]
    before, models = {path: rows(path) for path in tables}, written(old / "study")
    assert models
    for _ in range(2):
        for path in tables:
            path.unlink()
        command("study", old / "study.yaml", old / "study")
        assert written(old / "study") == models
        for path, then in before.items():
            now = [{key: row[key] for key in then[0]} for row in rows(path)]  # later releases add columns
            assert cells(now, float) == cells(then, roughly), path.name

    with (old / "study.yaml").open("a") as file:
        file.write("\nmetrics: [dice, lesions_missed]\n")
    command("study", old / "study.yaml", old / "study")
    assert written(old / "study") == models
    assert all(row["lesions_missed"] for row in rows(tables[0]) if row["dice"])


def roughly(text):
    return pytest.approx(float(text), rel=1e-6, nan_ok=True)


def cells(table, number):
    def value(text):
        try:
            return number(text)
        except ValueError:
            return text

    return [{key: value(text) for key, text in row.items()} for row in table]


def test_an_encoder_is_fine_tuned(old):
    run = train("conv", old / "data", old / "tuned", pretrained=old / "encoder", embed_width=4, freeze_encoder=True)
    encoder, tuned = {key.removeprefix("encoder."): one for key, one in weights(old / "encoder").items()}, weights(run)
    assert sum(torch.equal(one, tuned[key]) for key, one in encoder.items() if key in tuned) > 10
