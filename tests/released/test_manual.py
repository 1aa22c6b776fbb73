"""The YAML and Python examples of the manual of voxmix 0.4.0, which ``manual_0_4.json`` holds word for word, run."""

import json
import re
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import voxmix
from exports import write_scan
from helpers import ROOT, TINY, blobs, flags, load, make_dataset, record, rows, save, weights
from voxmix.bundle.catalog import read_config
from voxmix.cli import main
from voxmix.study.matrix import Matrix
from voxmix.study.runners import read_options
from voxmix.study.spec import read_study
from voxmix.study.worker import work

STORED = json.loads(Path(__file__).with_name("manual_0_4.json").read_text())
#: Each example that runs here, by its page and its first words.
EXAMPLES = {
    "first_study": ("README.md", "dataset: DATA"),
    "mixer": ("docs/architecture.md", "# mine.py"),
    "mixer_arm": ("docs/architecture.md", "  - depthwise:"),
    "overlay": ("docs/configs.md", "learning_rate: 1e-3"),
    "organs": ("docs/dicom.md", "prostate:"),
    "python": ("docs/python.md", "import nibabel"),
    "pass_levels": ("docs/scores.md", "all:"),
    "self_supervised": ("docs/self-supervision.md", "pretraining:"),
    "scales": ("docs/studies.md", "# scales.yaml"),
    "arms": ("docs/studies.md", "arms:"),
    "pretraining": ("docs/studies.md", "pretraining:"),
    "slurm": ("docs/studies.md", "slurm:"),
}
#: The examples, of that manual or of today's, that cannot run, and why.
EXCLUDED = {
    ("docs/architecture.md", "noise_std"): "adding a setting: it is a line to put in voxmix's own source",
    ("docs/architecture.md", "jaccard:"): "adding a metric: it is a line to put in voxmix's own source",
}
#: Examples that only today's manual has, by page and first words, and the test that runs each.
COVERED = {
    ("docs/dicom.md", "label:"): "tests/dicom/test_template.py::test_the_manual_s_template",
    ("docs/python.md", "import nibabel"): "tests/released/test_manual.py::test_the_python_example",
    ("docs/scores.md", "all:"): (
        "tests/scoring/test_right_values.py::test_the_manual_s_levels_fail_a_single_slice_and_an_island"
    ),
}
#: What a study file needs besides an example that is only a part of one.
HEAD = "dataset: DATA\ntest: C\nseeds: [0]\ntrain: {preset: cpu, patch_size: [16, 16, 16], embed_width: 8, stages: 2}\n"
SITES = "A" * 10 + "BBCC"


def example(name):
    page, start = EXAMPLES[name]
    (text,) = (block["text"] for block in STORED if block["page"] == page and block["text"].startswith(start))
    return text


def is_listed(page, text, places):
    return any(page == listed and text.startswith(start) for listed, start in places)


def command(*words):
    assert main(list(map(str, words))) == 0


@pytest.fixture(scope="module")
def clinics(tmp_path_factory):
    """Other patients than those of the fixture ``trained``."""
    data = make_dataset(tmp_path_factory.mktemp("clinics"), len(SITES), first_seed=200)
    (data / "cases.csv").write_text("case,site\n" + "".join(f"smith{at},{site}\n" for at, site in enumerate(SITES)))
    return data


@pytest.fixture
def workplace(clinics, tmp_path, monkeypatch):
    """A working directory that holds DATA."""
    shutil.copytree(clinics, tmp_path / "DATA")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def planned(text):
    Path("study.yaml").write_text(text)
    return Matrix(read_study(Path("study.yaml").absolute()), Path("OUT", "runs"))


def run_briefly(matrix, arm):
    """Do the first run of an arm, after its pretraining if it has any, for two steps each. Returns its bundle."""
    last = next(cell.task for cell in matrix.cells if cell.arm == arm)
    for task in [*(task for _, task in matrix.tasks.values() if task.home == last.needs), last]:
        short = task if task.given else replace(task, changes={**task.changes, "max_steps": 2}, steps=2)
        short.write()
        work(short.orders)
        assert not short.error
        assert short.done
    assert last.dice is not None
    return last.model


def test_every_stored_example_runs_here_or_is_excluded():
    source = Path(__file__).read_text()
    assert [name for name in EXAMPLES if f'example("{name}")' not in source] == []
    places = [*EXAMPLES.values(), *EXCLUDED]
    assert [block for block in STORED if not is_listed(block["page"], block["text"], places)] == []
    assert len(STORED) == len(places)


def test_every_example_of_todays_manual_is_covered():
    stored, uncovered = {block["text"] for block in STORED}, []
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("bundles/*/docs/README.md")]:
        page = path.relative_to(ROOT).as_posix()
        for text in re.findall(r"(?ms)^ *```(?:ya?ml|py|python)\n(.*?)^ *```", path.read_text()):
            if text not in stored and not is_listed(page, text, [*EXCLUDED, *COVERED]):
                uncovered.append((page, text))
    assert uncovered == []
    for file, _, test in (name.partition("::") for name in COVERED.values()):
        assert f"def {test}(" in (ROOT / file).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("manual", ["0.4", "today"])
def test_the_python_example(workplace, monkeypatch, capsys, manual):
    todays = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text())[0]
    monkeypatch.setattr(voxmix, "train", partial(voxmix.train, max_steps=2, width=4, stages=2))
    for name, array in zip(("scan", "reference"), blobs(0), strict=True):
        save(Path(f"{name}.nii.gz"), array)
    exec(todays if manual == "today" else example("python"), names := {"__name__": "__main__"})
    printed = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [words[0] for words in printed] == ["ball", "cube"]
    assert all(0 <= float(words[1]) <= 1 for words in printed)
    # The attributes in the tables below the example.
    model = voxmix.load(names["run"], device="cpu")
    assert model.labels == {1: "ball", 2: "cube"}
    assert model.network.state_dict().keys() == weights(names["run"]).keys()
    for name in ("mask", "probabilities", "labels", "affine", "warnings", "confidence", "review"):
        assert hasattr(names["result"], name)


@pytest.mark.slow
def test_the_overlay(workplace):
    Path("mine.yaml").write_text(example("overlay"))
    short = flags(preset="cpu", patch_size=TINY["patch_size"], max_steps=2, monitor_batches=1)
    command("train", "unet", "DATA", "RUN", "--config", "mine.yaml", *short)
    config = read_config(Path("RUN"), "train")
    assert config["learning_rate"] == 1e-3
    assert config["loss"]["loss"]["_target_"] == "DiceFocalLoss"
    assert config["train"]["preprocessing"]["transforms"][-1]["_target_"] == "RandBiasFieldd"
    assert type(voxmix.load("RUN").network).__name__ == "SegResNet"


def test_the_organs_file(tmp_path):
    scan = write_scan(tmp_path / "exports", blobs(0)[0].round().astype(int))
    columns = {"PROS": (1, 5), "Retto_1": (7, 11), "Bladder": (13, 17)}
    scan.draw({name: scan.box(span, (2, 10), (5, 13)) for name, span in columns.items()})
    (tmp_path / "organs.yaml").write_text(example("organs"))
    command("import-dicom", tmp_path / "exports", tmp_path / "data", "--organs", tmp_path / "organs.yaml")
    (label,) = map(load, tmp_path.glob("data/labelsTr/*.nii.gz"))
    assert np.bincount(label.ravel())[1:].tolist() == [4 * 8 * 8] * 3


def test_the_pass_levels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    label = load(make_dataset(Path("DATA"), 2, ("bladder", "rectum")) / "labelsTr" / "smith1.nii.gz")
    shutil.copytree("DATA/labelsTr", "masks")
    save(Path("masks", "smith1.nii.gz"), np.roll(label, 4, axis=0))
    for case in ("smith0", "smith1"):
        save(Path("doses", f"{case}.nii.gz"), np.indices(label.shape, np.float32)[0])
    Path("levels.yaml").write_text(example("pass_levels"))
    command("score", "masks", "DATA", "OUT", "--dose", "doses", "--pass_levels", "levels.yaml")
    judged = [row for row in rows(Path("OUT", "passes.csv")) if row["case"] == "smith1"]
    assert {(row["organ"], row["metric"]): row["passed"] for row in judged} == {
        ("bladder", "dice"): "no",
        ("bladder", "hd95_mm"): "yes",
        ("rectum", "dice"): "no",
        ("rectum", "shared_hd95_mm"): "yes",
        ("rectum", "delta_dmean_gy"): "no",
        ("rectum", "covered_share"): "no",  # comes with every level on shared slices
    }


@pytest.mark.slow
def test_the_first_study(workplace):
    matrix = planned(example("first_study"))
    assert len(matrix.cells) == 3 * 5
    assert {cell.task.steps for cell in matrix.cells} == {1000}
    assert record(run_briefly(matrix, "conv_matched"))["variant"] == "conv_matched"


@pytest.mark.slow
def test_the_study_of_scales(workplace):
    matrix = planned(example("scales"))
    assert len(matrix.cells) == 3 * 2 * 5  # further seeds are added later
    assert {cell.patients for cell in matrix.cells if cell.scale == "10"} == {10}
    assert record(run_briefly(matrix, "pool_max"))["data"]["cases"] == 10


@pytest.mark.slow
def test_the_arms(workplace, trained):
    shutil.copytree("DATA/labelsTr", "nnunet_masks")
    shutil.copytree(trained, "runs/old")
    matrix = planned(HEAD + example("arms"))
    runs = {cell.arm: run_briefly(matrix, cell.arm) for cell in matrix.cells}
    assert list(runs) == ["transformer", "small_windows", "mine", "nnunet", "last_year"]
    assert read_config(runs["small_windows"], "inference")["network_def"]["window"] == 2
    assert type(voxmix.load(runs["mine"]).network).__name__ == "SegResNet"
    dice = {cell.arm: cell.task.dice for cell in matrix.cells}
    assert dice["nnunet"] == 1
    assert dice["last_year"] > 0.5


@pytest.mark.slow
def test_the_mixer_and_its_arm(workplace):
    Path("mine.py").write_text(example("mixer"))
    matrix = planned(
        HEAD.replace("embed_width: 8", "embed_width: 32") + "arms:\n  - transformer\n" + example("mixer_arm")
    )
    layers = voxmix.load(run_briefly(matrix, "depthwise")).network.modules()
    assert "Depthwise" in {type(layer).__name__ for layer in layers}


@pytest.mark.slow
def test_the_pretraining(workplace):
    matrix = planned(HEAD + "arms: [conv]\nscales: [10, all]\n" + example("pretraining"))
    assert [cell.scale for cell in matrix.cells if cell.pretraining] == ["10"]
    assert 2000 in {task.steps for _, task in matrix.tasks.values()}
    assert read_config(run_briefly(matrix, "conv from B"), "train")["learning_rate"] == 1e-3


@pytest.mark.slow
def test_the_self_supervised_pretraining(workplace):
    for index in range(3):
        save(Path("SCANS", f"scan{index}.nii.gz"), blobs(300 + index)[0])
    matrix = planned(HEAD + "arms: [conv]\n" + example("self_supervised"))
    assert 2000 in {task.steps for _, task in matrix.tasks.values()}
    run_briefly(matrix, "conv from unlabelled")


def test_the_slurm_options(workplace):
    """No job is submitted here."""
    matrix = planned(HEAD + "arms: [conv]\n" + example("slurm"))
    options = read_options(matrix.study.entries["slurm"])
    names = ("partition", "time", "gpus_per_node", "cpus_per_task", "mem", "setup")
    assert [options[name] for name in names] == ["gpu", 1440, 1, 8, "48G", ["module load cuda"]]
