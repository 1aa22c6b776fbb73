"""What voxmix 0.3.0 stored. ``write_fixtures.py`` made the archive with that release."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import voxmix
from helpers import NARROW, evaluate, load, make_dataset, predict, record, rows, train, weights
from voxmix.bundle.card import model_card
from voxmix.bundle.record import read_record
from voxmix.cli import main
from voxmix.errors import VoxmixError


@pytest.fixture
def old(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("stored_0_3.tar.xz"), tmp_path)
    make_dataset(tmp_path / "data", 6)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("own_mixer", None)


@pytest.mark.slow
def test_a_trained_bundle_and_its_zip_give_the_same_masks(old):
    zipfile.ZipFile(old / "packed.zip").extractall(old)
    for name in ("trained", "packed"):
        masks = predict(old / name, old / "data", old / f"from_{name}")
        stored = list((old / "masks").glob("*.nii.gz"))
        assert len(stored) == 6
        for path in stored:
            np.testing.assert_array_equal(load(masks / path.name), load(path))
    found = voxmix.load(old / "trained").predict(old / "data" / "imagesTr" / "smith0.nii.gz", probabilities=True)
    np.testing.assert_array_equal(found.mask, load(old / "masks" / "smith0.nii.gz"))
    assert main(["predict", str(old / "trained"), str(old / "data"), str(old / "masks"), "--probabilities"]) == 0
    assert len(list((old / "masks").glob("*.probabilities.nii.gz"))) == 6


@pytest.mark.slow
def test_a_trained_bundle_is_known_as_finished_evaluates_and_trains_again(old, capsys):
    train("conv", old / "data", old / "trained", max_steps=150, **NARROW | {"embed_width": 8, "width": 8})
    assert "already finished" in capsys.readouterr().err
    scores = {row["organ"]: float(row["dice"]) for row in evaluate(old / "trained", old / "data", old / "scores")}
    assert scores.keys() == record(old / "trained")["validation"].keys()
    assert "| Architecture | embed_width 8" in model_card(read_record(old / "trained"))
    again = train(old / "trained", old / "data", old / "again", pretrained=old / "trained", embed_width=8)
    assert "with its own" not in (again / "docs" / "README.md").read_text()
    assert voxmix.load(again).predict(old / "data" / "imagesTr" / "smith0.nii.gz").mask.any()
    assert record(train(again, old / "data", old / "third", embed_width=8))["steps"] == 3


@pytest.mark.slow
def test_an_interrupted_run_resumes(old, capsys):
    train("conv", old / "data", old / "interrupted", max_steps=4, **NARROW)
    assert "Resuming from step 1" in capsys.readouterr().err
    torch.testing.assert_close(weights(old / "interrupted"), weights(old / "undisturbed"), atol=2e-3, rtol=0)
    with pytest.raises(VoxmixError, match="differs in the config's loss"):
        train("conv", old / "data", old / "interrupted_own_loss", max_steps=4, **NARROW)
    train("conv", old / "data", old / "interrupted_own_loss", max_steps=4, **NARROW, **{"loss#weights": [1, 1]})
    assert "Resuming from step 1" in capsys.readouterr().err


@pytest.mark.slow
def test_a_split_in_the_data_set_changes_no_stored_run(old, capsys):
    (old / "data" / "splits_final.json").write_text('[{"train": ["smith0"], "val": ["smith1"]}]')
    train("conv", old / "data", old / "interrupted", max_steps=4, **NARROW)
    said = capsys.readouterr().err
    assert "Resuming from step 1" in said
    assert "splits_final.json is NOT used" in said
    models = {path: path.stat().st_mtime_ns for path in old.glob("study/**/model.pt")}
    assert main(["study", str(old / "study.yaml"), str(old / "study")]) == 0
    assert {path: path.stat().st_mtime_ns for path in old.glob("study/**/model.pt")} == models
    assert "does not use splits_final.json" in (old / "study" / "report.html").read_text()


@pytest.mark.slow
def test_a_study_gives_the_same_report_and_trains_nothing(old):
    tables = [old / "study" / "results.csv", old / "study" / "comparisons.csv", *old.glob("study/tables/*.csv")]
    before, models = list(map(rows, tables)), {path: path.stat().st_mtime_ns for path in old.glob("study/**/model.pt")}
    for _ in range(2):
        assert main(["study", str(old / "study.yaml"), str(old / "study")]) == 0
        assert {path: path.stat().st_mtime_ns for path in old.glob("study/**/model.pt")} == models
        for path, then in zip(tables, before, strict=True):
            # The fairness table now writes a component as a call, and the tests over seeds are now paired.
            kept = [
                key
                for key in then[0]
                if not re.search("(?i)seeds|ci_|interval|p_equiv|detect|verdict|reason|floor", key)
            ]
            if path.stem != "fairness":
                now, then = ([[row[key] for key in kept] for row in side] for side in (rows(path), then))
                assert now == then, path.name
        assert "8 run(s) were trained by voxmix 0.3 or earlier" in (old / "study" / "report.html").read_text()


@pytest.mark.slow
def test_an_encoder_is_fine_tuned(old):
    run = train("conv", old / "data", old / "tuned", pretrained=old / "encoder", embed_width=4, freeze_encoder=True)
    encoder = {key.removeprefix("encoder."): one for key, one in weights(old / "encoder").items()}
    assert sum(torch.equal(one, weights(run)[key]) for key, one in encoder.items() if key in weights(run)) > 10


def test_an_import_is_checked_and_repeated_without_a_change(old):
    files = {path: path.read_bytes() for path in (old / "imported").glob("*Tr/*")}
    table = rows(old / "imported" / "cases.csv")
    assert main(["check", str(old / "imported")]) == 0
    assert main(["import-dicom", str(old / "exports"), str(old / "imported"), f"--organs={old / 'organs.yaml'}"]) == 0
    assert len(files) == 4
    assert {path: path.read_bytes() for path in (old / "imported").glob("*Tr/*")} == files
    assert rows(old / "imported" / "cases.csv") == table
