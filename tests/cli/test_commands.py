import shutil
from itertools import product

import pytest

from helpers import BUNDLES, python, record, rows
from voxmix.cli import COMMANDS, main


def test_help_imports_neither_torch_nor_monai():
    result = python("-X", "importtime", "-m", "voxmix", "--help")
    assert all(command in result.stdout for command in COMMANDS)
    assert " torch" not in result.stderr and " monai" not in result.stderr


def test_list_gives_size_cost_and_weights(trained, capsys):
    assert main(["list", "conv", str(trained)]) == 0
    _, conv, own = map(str.split, capsys.readouterr().out.splitlines())
    assert conv[:4] == ["conv", "134,515,594", "508.5", "no"]
    assert (own[1], own[3]) == (f"{record(trained)['parameters']:,}", "yes")


@pytest.mark.slow
def test_train_takes_overrides_and_an_overlay(data, tmp_path):
    (tmp_path / "own.yaml").write_text("\ufeff# mine\r\nlearning_rate: 1e-3\r\nseed: 5\r\n")
    words = [
        "--preset",
        "cpu",
        "--max-steps=2",
        "--patch_size",
        "16,16,24",
        "--config",
        tmp_path / "own.yaml",
        "--seed",
        7,
    ]
    assert main(["train", "conv", *map(str, [data, tmp_path / "run", *words])]) == 0
    found = record(tmp_path / "run")
    assert (found["steps"], found["plan"]["patch_size"]) == (2, [16, 16, 24])
    assert (found["identity"]["learning_rate"], found["identity"]["seed"]) == (1e-3, 7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "transfomer", "a", "b"], "Did you mean 'transformer'"),
        (["train", "conv", "a", "b", "--max_step", "3"], "Did you mean 'max_steps'"),
        (["train", "conv", "a", "b", "--max_steps"], "max_steps is True"),
        (["train", "conv", "a", "b", "--trian#dataset", "3"], "no place for 'trian#dataset'"),
        (["train", "conv", "a", "b"], "a: no such folder"),
        (["predict", "conv", "a", "b"], "has no trained weights"),
    ],
)
def test_errors_are_one_line(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.slow
def test_the_demo_runs_to_its_report(tmp_path):
    assert main(["demo", str(tmp_path), "--cases", "3", "--max_steps", "2"]) == 0
    assert {row["case"] for row in rows(tmp_path / "scores" / "cases.csv")} == {"C_001", "C_002", "C_003"}
    assert all("synthetic" in (tmp_path / part / "report.html").read_text() for part in ("scores", "study"))
    runs = rows(tmp_path / "study" / "runs.csv")
    assert {run["status"] for run in runs} == {"done"}
    assert {(run["arm"], run["seed"]) for run in runs} >= {*product(("conv", "pool_max"), "012")}


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ("loss#loss: {_target_: DiceFocalLos}", "loss#loss#_target_: 'DiceFocalLos' cannot be imported"),
        ("loss#loss: {_target_: DiceLoss, to_onehot: true}", "Did you mean 'to_onehot_y'"),
        ("optimizer#lr: '@lr'", "refers to @lr, which the config does not have"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("keep_plan: yes", "needs a plan to keep"),
    ],
)
def test_a_slip_in_an_overlay_is_a_short_error(overlay, message, data, tmp_path, capsys):
    (tmp_path / "own.yaml").write_text(f"preset: cpu\nmax_steps: 1\n{overlay}")
    assert main(["train", "conv", str(data), str(tmp_path / "run"), "--config", str(tmp_path / "own.yaml")]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["configs/inference.json", "models/training.json", "models/model.pt"])
def test_a_damaged_bundle_is_named_by_every_command(name, trained, data, tmp_path, capsys):
    bundle = shutil.copytree(trained, tmp_path / "bundle")
    (bundle / name).write_bytes((bundle / name).read_bytes()[:300])
    for command, *paths in (
        ["predict", data, tmp_path / "a"],
        ["evaluate", data, tmp_path / "b"],
        ["pack", tmp_path / "c.zip"],
    ):
        assert main([command, *map(str, [bundle, *paths])]) == 1
        assert f"error: {bundle / name}" in capsys.readouterr().err


def test_evaluation_refuses_another_fold(trained, data, tmp_path, capsys):
    assert main(["evaluate", str(trained), str(data), str(tmp_path), "--fold", "1"]) == 1
    assert "held out fold 0" in capsys.readouterr().err


@pytest.mark.slow
def test_a_mixer_under_scripts_travels_with_the_bundle(data, tmp_path):
    source = shutil.copytree(BUNDLES / "pool_avg", tmp_path / "source")
    (source / "scripts").mkdir()
    (source / "scripts" / "mine.py").write_text("import torch\ndef mixer(site): return torch.nn.Tanh()\n")
    (tmp_path / "own.yaml").write_text(
        "mixer: {_target_: scripts.mine.mixer, _mode_: callable}\npreset: cpu\nmax_steps: 1"
    )
    training = python("-m", "voxmix", "train", source, data, "run", "--config", "own.yaml", cwd=tmp_path)
    assert training.returncode == 0, training.stderr
    shutil.rmtree(source)
    assert python("-m", "voxmix", "predict", "run", data, "masks", cwd=tmp_path).returncode == 0
    assert len(list((tmp_path / "masks").glob("*.nii.gz"))) == 10
