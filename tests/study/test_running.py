"""Whole studies of tiny runs."""

import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from exports import write_scan
from helpers import BUNDLES, FIRST_HIPPOCAMPUS, blobs, make_dataset, record, rows, train
from studies import SMALL, plan, write
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.study import estimate
from voxmix.study.collect import collect
from voxmix.study.matrix import Matrix
from voxmix.study.runners import read_options
from voxmix.study.running import run_study
from voxmix.study.spec import read_study
from voxmix.util.files import read_json, write_json

OWN = """
import hashlib, os
from torch import nn

class Net(nn.Module):
    def __init__(self, in_channels, out_channels, log, width=4):
        super().__init__()
        self.log, self.body = log, nn.Sequential(nn.Conv3d(in_channels, width, 3, padding=1), nn.ReLU(),
                                                 nn.Conv3d(width, out_channels, 1))

    def forward(self, x):
        if self.log == "crash":
            os.kill(os.getpid(), 9)
        if self.training:
            with open(self.log, "a") as stream:
                print(hashlib.sha256(x.numpy().tobytes()).hexdigest(), file=stream)
        return self.body(x)

class Mixer(nn.Linear):
    def __init__(self, site):
        super().__init__(site.channels, site.channels)
"""


def own(log, **arguments):
    return {"network": {"_target_": "own_parts.Net", "log": str(log), **arguments}}


@pytest.fixture
def with_own_parts(tmp_path, monkeypatch):
    (tmp_path / "own_parts.py").write_text(OWN)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_parts", None)


@pytest.mark.slow
def test_own_arms_see_the_same_patches_and_a_crash_stops_no_other(sites, tmp_path, with_own_parts):
    arms = {"crash": own("crash"), "one": own(tmp_path / "one"), "wide": own(tmp_path / "wide", width=9)}
    arms["mixer"] = {"mixer": {"_target_": "own_parts.Mixer"}}
    pretraining = {"B": {"arms": ["mixer"]}}
    file = write(tmp_path, sites, arms=arms, baseline="one", scales=["A"], pretraining=pretraining, tubular=["Cube"])
    with pytest.raises(VoxmixError, match=r"1 of 6 runs failed.*crash at A, seed 0: its process was ended by SIGKILL"):
        run_study(file, out := tmp_path / "out")
    seen = (tmp_path / "one").read_text().split()
    assert len(set(seen)) == 3
    assert (tmp_path / "wide").read_text().split() == seen

    runs = {run["arm"]: run for run in rows(out / "runs.csv")}
    assert [run["status"] for run in runs.values()] == ["failed", *["done"] * 4]
    assert [len(record(out / runs[arm]["bundle"])["scan_hashes"]) for arm in ("mixer", "mixer from B")] == [3, 5]
    results = rows(out / "results.csv")
    assert list(results[0])[:7] == ["arm", "scale", "seed", "case", "organ", "dice", "hd95_mm"]
    assert {(row["case"], row["site"]) for row in results} == {("smith5", "C"), ("smith6", "C")}
    assert all(bool(row["length_error_mm"]) == (row["organ"] == "cube") for row in results)
    assert "SIGKILL" in (out / "report.html").read_text()
    assert not [path for path in out.glob("runs/*/model/**/*") if path.is_file() and b"smith" in path.read_bytes()]
    splits = [read_json(path) for path in out.glob("runs/*/*/splits_final.json")]
    assert {tuple(fold["val"]) for (fold,) in splits} == {("smith5", "smith6")}

    assert runs["mixer from B"]["bundle"].startswith("runs/mixer_from_B-3cases-seed0-")
    assert main(["pack", str(out / runs["mixer"]["bundle"]), str(tmp_path / "mixer.zip")]) == 0
    assert zipfile.ZipFile(tmp_path / "mixer.zip").read("mixer/own_parts.py").decode() == OWN

    # An edit to the user's own code trains its arms anew.
    (tmp_path / "own_parts.py").write_text(f"{OWN}\nCHANGED = True")
    assert not any(cell.task.trained for cell in Matrix(read_study(file), out / "runs").cells)


@pytest.mark.slow
def test_a_killed_study_resumes_to_the_same_results_and_then_runs_only_what_is_new(sites, tmp_path):
    settings = SMALL | {"max_steps": 40, "checkpoint_minutes": 0}
    file, killed, calm = write(tmp_path, sites, seeds=[0, 1], train=settings), tmp_path / "killed", tmp_path / "calm"
    study = subprocess.Popen([sys.executable, "-m", "voxmix", "study", file, killed], start_new_session=True)
    while not list(killed.glob("runs/*seed1*/model/checkpoints/last.pt")):
        assert study.poll() is None
        time.sleep(0.02)
    os.killpg(study.pid, signal.SIGKILL)
    study.wait()
    assert len(list(killed.glob("runs/*/*/result.json"))) == 1
    first = next(killed.glob("runs/*seed0*/model/models/model.pt"))
    written = first.stat().st_mtime_ns

    assert main(["study", str(file), str(killed)]) == 0
    run_study(file, calm, jobs=2)
    assert (killed / "results.csv").read_bytes() == (calm / "results.csv").read_bytes()
    assert len({row["dice"] for row in rows(calm / "results.csv")}) > 4
    assert first.stat().st_mtime_ns == written

    moved = shutil.copytree(sites, tmp_path / "moved")
    larger = write(tmp_path, moved, arms=["pool_max", "conv"], seeds=[2, 1, 0], train=settings | {"num_workers": 1})
    done = {(cell.arm, cell.seed) for cell in Matrix(read_study(larger), calm / "runs").cells if cell.task.done}
    assert done == {("conv", 0), ("conv", 1)}
    rescored = Matrix(read_study(larger, seeds=[0], train={"overlap": 0.5}), calm / "runs").cells[1].task
    assert (rescored.trained, rescored.done) == (True, False)


@pytest.mark.slow
def test_a_study_goes_on_elsewhere_from_its_json_files_alone(sites, tmp_path):
    file, whole, bare = write(tmp_path, sites, seeds=[0, 1]), tmp_path / "whole", tmp_path / "bare"
    run_study(file, whole)
    for path in whole.glob("runs/*seed0*/**/*.json"):
        if path.name in ("fingerprint.json", "progress.json", "training.json", "result.json"):
            (copy := bare / path.relative_to(whole)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    run_study(file, bare, dataset=shutil.copytree(sites, tmp_path / "moved"))
    assert (bare / "results.csv").read_bytes() == (whole / "results.csv").read_bytes()
    assert ["seed1" in str(path) for path in bare.glob("runs/*/model/models/model.pt")] == [True]
    assert [run.deleted for run in collect(Matrix(read_study(file), bare / "runs"), bare).runs] == [True, False]

    [result] = bare.glob("runs/*seed0*/*/result.json")
    write_json(result, read_json(result) | {"scoring": "0:by other code"})
    with pytest.raises(VoxmixError, match=r"1 run\(s\) have no weights left to test again"):
        run_study(file, bare)
    assert result.is_file()
    run_study(file, bare, retrain=True)
    assert len(list(bare.glob("runs/*/model/models/model.pt"))) == 2
    assert (bare / "results.csv").read_bytes() == (whole / "results.csv").read_bytes()


@pytest.mark.slow
def test_the_dry_run_measures_and_writes_nothing(sites, tmp_path, capsys):
    run_study(write(tmp_path, sites, scales=[2, "all"], seeds=[0, 1]), tmp_path / "out", dry_run=True)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["patients", "2", "5"] in lines
    (_, *cells), (_, _, gap, seconds, *_) = (line for line in lines if line[:1] == ["conv"])
    assert (cells, gap) == (["0/2", "0/2"], "+0.0%")
    assert float(seconds) > 0
    assert lines[-1][0] == "About"
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_dry_run_times_the_network_that_auto_chooses_for_the_whole_length(sites, tmp_path, monkeypatch):
    tried, measured = [], estimate._measured

    def keep_record(task, recipe):
        tried.append(record(task.model))
        return measured(task, recipe)

    def design(steps):
        return {"arms": ["unet"], "train": {"preset": "auto", "max_steps": steps, "max_epochs": 1000}}

    monkeypatch.setattr(estimate, "_measured", keep_record)
    monkeypatch.setattr(estimate, "TRIAL_STEPS", 2)
    run_study(write(tmp_path, sites, **design(20_000)), tmp_path / "out", dry_run=True)
    short, whole = (
        next(iter(plan(tmp_path, sites, **design(steps)).recipes.values())).blueprint().parameters
        for steps in (2, 20_000)
    )
    assert [(trial["steps"], trial["parameters"]) for trial in tried] == [(2, whole)] and whole > 2 * short


@pytest.mark.slow
def test_widths_are_solved_to_within_two_percent(sites, tmp_path, with_own_parts):
    arms = {"transformer": None, "conv_matched": None, "pool_max": {"match_parameters": True}, "conv": None}
    arms["own"] = own("unused", width=4) | {"match_parameters": True}
    matrix = plan(tmp_path, sites, arms=arms)
    sizes = {cell.arm: matrix.recipes[cell.task.home].blueprint().parameters for cell in matrix.cells}
    assert {arm for arm, size in sizes.items() if abs(size / sizes["transformer"] - 1) > 0.02} == {"conv"}


@pytest.mark.slow
def test_pretraining_is_shared_between_scales(sites, tmp_path):
    matrix = plan(tmp_path, sites, scales=["1 of A", "A"], seeds=[0, 1], pretraining={"B": None})
    assert len(matrix.tasks) == 2 * (2 + 1 + 2)
    assert len({(cell.seed, cell.task.needs) for cell in matrix.cells if cell.pretraining}) == 2


@pytest.mark.slow
def test_an_arm_keeps_its_own_settings_through_flags_and_pretraining(sites, tmp_path):
    arms = {
        "conv": None,
        "own": {"bundle": "conv", "width": 12, "learning_rate": 0.1},
        "lean": {"bundle": "conv", "checkpointing": True},
    }
    file = write(tmp_path, sites, arms=arms, pretraining={"B": {"tune": {"learning_rate": 0.5}}})
    matrix = Matrix(read_study(file, train={"width": 16}), tmp_path / "runs")
    assert len(matrix.tasks) == 9
    widths = [task.changes["width"] for _, task in matrix.tasks.values() if not task.test]
    assert widths == [16, 12, 16]
    assert [cell.task.changes["learning_rate"] for cell in matrix.cells if cell.pretraining] == [0.5, 0.1, 0.5]


@pytest.mark.slow
def test_a_bundle_cannot_bring_in_what_the_file_may_not(sites, tmp_path):
    config = shutil.copytree(BUNDLES / "conv", tmp_path / "mine") / "configs" / "train.json"
    first = FIRST_HIPPOCAMPUS.as_posix()
    config.write_text(config.read_text().replace('"pretrained": null', f'"pretrained": "{first}"'))
    with pytest.raises(VoxmixError, match="the arm mine: its bundle sets pretrained"):
        plan(tmp_path, sites, arms=["conv", "./mine"])
    with pytest.raises(VoxmixError, match="deep differs in depth from the pretrained conv"):
        plan(tmp_path, sites, arms={"deep": {"bundle": "conv", "depth": 3}}, pretraining={"H": {"bundle": first}})
    arms = {"conv": {}, "first": {"bundle": first, "retrain": True}}
    old = plan(tmp_path, sites, arms=arms, train=SMALL | {"search": "exhaustive"})
    assert ["search" in cell.task.changes for cell in old.cells] == [True, True]


def test_a_network_by_its_short_name_gets_its_channels_and_a_broken_module_is_named(sites, tmp_path, with_own_parts):
    matrix = plan(tmp_path, sites, arms={"net": {"network": {"_target_": "SegResNet"}}})
    assert matrix.cells[0].task.changes["network_def"]["out_channels"] == "$@plan.out_channels"
    (tmp_path / "own_parts.py").write_text("import nothing_of_this_name")
    with pytest.raises(VoxmixError, match=r"line 4: the arm net: .*nothing_of_this_name"):
        plan(tmp_path, sites, arms={"net": own("log")})


@pytest.mark.slow
def test_leaks_through_pretraining_stop_the_study(sites, tmp_path):
    other = make_dataset(tmp_path / "other", 2, first_seed=6)  # its smith0 is the test site's smith6
    bundle = train("conv", other, tmp_path / "bundle", fold="all")
    for source, message in [
        ({"data": "B+C"}, "has test cases: smith5, smith6"),
        ({"dataset": "other"}, "smith0 is a copy of the test case smith6"),
        ({"bundle": str(bundle)}, "a scan is a copy of the test case smith6"),
    ]:
        with pytest.raises(VoxmixError, match=rf"line \d+: the pretraining P .*{message}"):
            plan(tmp_path, sites, pretraining={"P": source})
    clean = make_dataset(tmp_path / "clean", 7, first_seed=50)  # the same file names, but other scans
    assert len(plan(tmp_path, sites, pretraining={"P": {"dataset": "clean"}}).tasks) == 3
    (clean / "cases.csv").write_text("case,patient\n" + "".join(f"smith{n},P{n}\n" for n in range(7)))
    named = shutil.copytree(sites, tmp_path / "named")
    (named / "cases.csv").write_text(
        "case,patient,site\n" + "".join(f"smith{n},p{n + 1},{'AAABBCC'[n]}\n" for n in range(7))
    )
    with pytest.raises(VoxmixError, match="smith6 is of the same patient as the test case smith5"):
        plan(tmp_path, named, pretraining={"P": {"dataset": "clean"}})


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"scales": [2, 6]}, "line 23: the scale 6 asks for 6 patients, but 5 are left"),
        ({"arms": {"x": {"network": {"_target_": "nowhere.Net"}}}}, "line 4: the arm x: .*'nowhere.Net' cannot be"),
        ({"tubular": ["rectum"]}, "unknown organ 'rectum'. Choose from: ball, cube"),
    ],
)
def test_refused_before_anything_is_written(sites, tmp_path, capsys, entries, message):
    with pytest.raises(VoxmixError, match=message):
        run_study(write(tmp_path, sites, **entries), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_results_is_left_alone(sites, tmp_path, capsys):
    (tmp_path / "results.csv").write_text("mine")
    assert main(["study", str(write(tmp_path, sites)), str(tmp_path)]) == 1
    assert "its results.csv would be replaced" in capsys.readouterr().err


def test_slurm_options_become_those_of_sbatch(sites, tmp_path):
    from submitit.slurm.slurm import _make_sbatch_string

    given = {"minutes": 90, "gpus": 0, "memory_gb": 32, "partition": "short", "setup": ["module load cuda"]}
    options = read_options(read_study(write(tmp_path, sites, slurm=given)).entries["slurm"])
    script = _make_sbatch_string("true", tmp_path, **options)
    assert all(line in script for line in ("--time=90", "--mem=32G", "--partition=short", "\nmodule load cuda\n"))
    assert "--gpus" not in script
    assert any(line.startswith("srun ") and "--cpus-per-task=8" in line for line in script.splitlines())


@pytest.mark.slow
def test_an_ablation_and_a_self_supervised_start_run_to_their_tables(sites, tmp_path):
    scans = make_dataset(tmp_path / "unlabelled", 2, first_seed=50) / "imagesTr"
    arms = ["transformer", {"bundle": "transformer", "ablate": True}]
    pretraining = {"U": {"method": "Self supervised", "dataset": str(scans), "arms": ["transformer"]}}
    assert main(["study", str(write(tmp_path, sites, arms=arms, pretraining=pretraining)), str(tmp_path / "out")]) == 0
    runs = {row["arm"]: record(tmp_path / "out" / row["bundle"]) for row in rows(tmp_path / "out" / "runs.csv")}
    whole, ablated, tuned = (runs[f"transformer{ending}"] for ending in ("", " ablated", " from U"))
    assert tuned["architecture"] == whole["architecture"]
    assert len(set(tuned["scan_hashes"]) - set(whole["scan_hashes"])) == 2
    [row] = [row for row in rows(tmp_path / "out" / "tables" / "ablation.csv") if row["ablated_arm"]]
    assert float(row["parameter_ratio"]) == pytest.approx(ablated["parameters"] / whole["parameters"], abs=1e-4)


@pytest.mark.slow
def test_self_supervision_is_under_the_same_leakage_check(sites, tmp_path):
    (tmp_path / "scans").mkdir()
    shutil.copy(sites / "imagesTr" / "smith6.nii.gz", tmp_path / "scans" / "anonymous.nii.gz")
    for source, message in (({"dataset": "scans"}, "copy of the test case smith6"), ({"data": "C"}, "has test cases")):
        with pytest.raises(VoxmixError, match=message):
            plan(tmp_path, sites, pretraining={"U": {"method": "self-supervised", **source}})
    matrix = plan(tmp_path, sites, scales=[1, 2], pretraining={"U": {"method": "self-supervised", "data": "all"}})
    [first] = [task for _, task in matrix.tasks.values() if not task.test]
    assert [item["case"] for item in first.training] == [f"smith{n}" for n in range(5)]
    assert (first.bundle, first.changes["encoder"]) == ("swin_unetr_pretrain", "conv")


@pytest.mark.slow
def test_another_dicom_series_of_a_test_patient_is_a_leak(tmp_path):
    for index in range(4):
        voxels = [blobs(seed)[0].round().astype(int) for seed in (index, index + 50)]
        scan = write_scan(tmp_path / "exports" / str(index), voxels[0], PatientID=f"Roe{index}")
        scan.draw({"ball": scan.box((6, 14), (2, 10), (5, 13))})
        write_scan(tmp_path / "archive" / str(index), voxels[1], PatientID=f"ROE{index}")
    (tmp_path / "organs.yaml").write_text("ball:")
    data, entries = tmp_path / "data", {"pretraining": {"U": {"method": "self-supervised", "dataset": "archive"}}}
    assert main(["import-dicom", str(tmp_path / "exports"), str(data), f"--organs={tmp_path / 'organs.yaml'}"]) == 0
    with pytest.raises(VoxmixError, match=r"leak: case_\w+ is of the same patient as the test case case_\w+\. Keep"):
        plan(tmp_path, data, test=0.25, **entries)
    (tmp_path / "data.identifiers.csv").unlink()
    assert "other scans of the test patients may be among them" in plan(tmp_path, data, test=0.25, **entries).notes[0]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"arms": ["conv", {"bundle": "pool_max", "ablate": True}]}, "no Transformer to ablate"),
        ({"arms": ["swin_unetr_pretrain"]}, "method: self-supervised"),
        ({"arms": ["cotr"], "pretraining": {"U": {"method": "self-supervised", "data": "A"}}}, "has no encoder"),
    ],
)
def test_what_cannot_be_ablated_or_pretrained_is_refused_before_any_run(sites, tmp_path, entries, message):
    with pytest.raises(VoxmixError, match=message):
        plan(tmp_path, sites, **entries)


def test_a_whole_arm_cannot_start_from_an_ablated_bundle(sites, tmp_path):
    train("transformer", make_dataset(tmp_path / "other", 2, first_seed=70), tmp_path / "cut", ablate=True, fold="all")
    with pytest.raises(VoxmixError, match="differs in ablate"):
        plan(tmp_path, sites, arms=["transformer"], pretraining={"P": {"bundle": "cut"}})


def test_an_arms_own_setting_without_effect_gets_a_warning_and_a_common_one_none(sites, tmp_path, capsys):
    fixed = {"optimizer": {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.1}}
    for own, common, count in ({}, {"weight_decay": 0.5}, 0), ({"weight_decay": 0.5}, {}, 1):
        plan(tmp_path, sites, arms=["conv", {"sgd": {"bundle": "conv", **fixed, **own}}], train=SMALL | common)
        assert capsys.readouterr().err.count("weight_decay will have no effect") == count
