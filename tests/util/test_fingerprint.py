"""What counts as the same run, when it is resumed, repeated, predicted with, or met again by a study."""

import json
import shutil

import pytest
import yaml

import voxmix
from helpers import BUNDLES, NARROW, predict, record, rows, same_weights, stopped_at_first_checkpoint, train
from voxmix.bundle import fingerprint
from voxmix.bundle.launch import open_config
from voxmix.errors import VoxmixError
from voxmix.migrate.runs import migrate_fingerprint
from voxmix.planning.request import read_request
from voxmix.study import matrix
from voxmix.study.matrix import Matrix
from voxmix.study.running import run_study
from voxmix.study.spec import read_study

MIXER = """
from torch import nn
import {helper}

class Mixer(nn.Linear):
    def __init__(self, site):
        super().__init__(site.channels, site.channels, bias={helper}.BIAS)
"""
LOSS = "import voxmix.parts as t\ndef make():\n    return t.DeepSupervision(t.DiceCrossEntropy({}), [1])"
QUICK = {"checkpoint_minutes": 0, "fold": "all", **NARROW}


@pytest.fixture
def new_numerics(monkeypatch):
    """Makes this voxmix a release that computes other numbers."""

    def upgrade():
        for module in (fingerprint, matrix):
            monkeypatch.setattr(module, "NUMERICS", voxmix.NUMERICS + 1)

    return upgrade


def edit(bundle, old, new):
    text = (path := bundle / "configs" / "train.json").read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def interrupted(bundle, data, out, **settings):
    with stopped_at_first_checkpoint():
        train(bundle, data, out, **QUICK | settings)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("named", ["the numerics of voxmix", "the config's train#preprocessing"])
def test_an_upgrade_or_an_edit_stops_a_resume_until_the_user_keeps_the_run(data, tmp_path, new_numerics, named):
    bundle = shutil.copytree(BUNDLES / "conv", tmp_path / "mine")
    run = interrupted(bundle, data, tmp_path / "run")
    new_numerics() if "numerics" in named else edit(bundle, '"factors": 0.25', '"factors": 0.3')
    with pytest.raises(VoxmixError, match=f"unfinished run that differs in {named}.*--keep_old"):
        train(bundle, data, run, **QUICK)
    train(bundle, data, run, keep_old=True, **QUICK)
    assert record(run)["identity"]["kept despite"] == [named]
    assert "Resumed after a change in" in (run / "docs" / "README.md").read_text()


@pytest.mark.slow
def test_descriptions_workers_and_another_copy_of_the_bundle_are_no_change(data, tmp_path):
    run = interrupted("conv", data, tmp_path / "run")
    bundle = shutil.copytree(BUNDLES / "conv", tmp_path / "mine")
    edit(bundle, "Cuts a patch", "In my words, it cuts a patch")
    train(bundle, data, run, num_workers=1, **QUICK)
    assert same_weights(run, train("conv", data, tmp_path / "undisturbed", **QUICK))


@pytest.mark.slow
def test_keeping_a_run_does_not_cover_other_settings(data, tmp_path):
    run = interrupted("conv", data, tmp_path / "run")
    with pytest.raises(VoxmixError, match=r"amp_dtype \(float16 then, bfloat16 now\)"):
        train("conv", data, run, keep_old=True, amp_dtype="bfloat16", **QUICK)


@pytest.mark.slow
def test_a_bundle_s_own_script_counts_for_a_resume_a_finished_run_and_a_mask(data, tmp_path, capsys):
    bundle = shutil.copytree(BUNDLES / "transformer", tmp_path / "mine")
    (bundle / "scripts").mkdir()
    (bundle / "scripts" / "mine.py").write_text(MIXER.format(helper="scripts.helper"))
    (bundle / "scripts" / "helper.py").write_text("BIAS = True")
    own = {"mixer": {"_target_": "scripts.mine.Mixer", "_mode_": "callable"}, "position": "none"}
    stopped, done = (
        interrupted(bundle, data, tmp_path / "stopped", **own),
        train(bundle, data, tmp_path / "done", **QUICK, **own),
    )
    (bundle / "scripts" / "helper.py").write_text("BIAS = False")
    for run in (stopped, done):
        with pytest.raises(VoxmixError, match=r"differs in the code of scripts\.helper"):
            train(bundle, data, run, **QUICK, **own)

    def skipped():
        predict(done, data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks")
        return "up-to-date" in capsys.readouterr().err

    assert [skipped(), skipped()] == [False, True]
    (done / "scripts" / "helper.py").write_text("BIAS = bool(1)")
    assert [skipped(), skipped()] == [False, True]


@pytest.mark.slow
def test_an_expression_counts_by_its_value_and_a_file_by_its_content(data, tmp_path, monkeypatch, own_code):
    own_code("weighted", LOSS.format("").replace("make()", "make(path)"))
    (table := tmp_path / "weights.txt").write_text("1")
    monkeypatch.setenv("RATE", "0.01")
    own = {"optimizer#lr": "$float(os.environ['RATE'])", "loss": {"_target_": "weighted.make", "path": str(table)}}
    run = interrupted("conv", data, tmp_path / "run", **own)
    monkeypatch.setenv("RATE", "0.02")
    table.write_text("2")
    with pytest.raises(VoxmixError, match="differs in the config's loss, the config's optimizer"):
        train("conv", data, run, **QUICK, **own)


@pytest.mark.slow
def test_keep_best_is_refused_on_a_finished_run_and_taken_on_a_resume(data, tmp_path):
    settings = NARROW | {"steps_per_epoch": 1, "checkpoint_minutes": 0}
    done = train("conv", data, tmp_path / "done", **settings)
    with pytest.raises(VoxmixError, match=r"keep \(last then, best now\)"):
        train("conv", data, done, keep="best", **settings)
    stopped = interrupted("conv", data, tmp_path / "stopped", fold=0)
    assert record(train("conv", data, stopped, keep="best", **QUICK | {"fold": 0}))["data"]["kept"] == "best"


def study(folder, data, arms, **settings):
    common = {"preset": "cpu", "patch_size": [16, 16, 16], "max_steps": 2, "mirror": False, **NARROW, **settings}
    content = {"dataset": str(data), "test": 0.2, "arms": arms, "seeds": [0], "metrics": ["dice"], "train": common}
    (folder / "study.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return folder / "study.yaml"


def trained_arms(file, **flags):
    return [
        cell.arm for cell in Matrix(read_study(file), file.parent / "out" / "runs", **flags).cells if cell.task.trained
    ]


@pytest.mark.slow
def test_a_study_trains_anew_the_arms_whose_own_code_has_changed(data, tmp_path, own_code, capsys):
    own_code("mine", MIXER.format(helper="my_helper"))
    own_code("my_helper", "BIAS = True")
    own_code("myloss", LOSS.format(""))
    arms = {"conv": None, "mine": {"mixer": {"_target_": "mine.Mixer"}}}
    arms["loss"] = {"bundle": "conv", "imports": ["$import myloss"], "loss": "$myloss.make()"}
    file = study(tmp_path, data, arms)
    for name in ("mine", "my_helper", "myloss"):
        shutil.copy(tmp_path / "code" / f"{name}.py", tmp_path)  # where the study's workers look
    run_study(file, tmp_path / "out")
    own_code("my_helper", "BIAS = True  # only a comment")
    assert trained_arms(file) == ["conv", "mine", "loss"]
    own_code("my_helper", "BIAS = False")
    assert trained_arms(file) == ["conv", "loss"]
    assert "after a change in the code of my_helper" in capsys.readouterr().err
    own_code("myloss", LOSS.format("1.0"))
    assert trained_arms(file) == ["conv"]
    own_code("my_helper", "BIAS = True")
    assert trained_arms(file) == ["conv", "mine"]


@pytest.mark.slow
def test_after_an_upgrade_a_study_asks_and_its_report_says_what_was_kept(data, tmp_path, new_numerics, monkeypatch):
    file, out = study(tmp_path, data, ["conv"]), tmp_path / "out"
    run_study(file, out)
    (weights,) = out.glob("runs/*/model/models/model.pt")
    written, scores = weights.stat().st_mtime_ns, rows(out / "results.csv")

    new_numerics()
    with pytest.raises(VoxmixError, match=r"1 run.*the numerics of voxmix.*--keep_old.*--retrain"):
        run_study(file, out)
    assert trained_arms(file, retrain=True) == []
    for flags in ({"keep_old": True}, {}):  # the decision lasts
        run_study(file, out, **flags)
        assert (
            "kept at the user&#39;s wish after a change in the numerics of voxmix" in (out / "report.html").read_text()
        )
    assert (weights.stat().st_mtime_ns, rows(out / "results.csv")) == (written, scores)

    later = shutil.copytree(BUNDLES / "conv", tmp_path / "later" / "conv")
    edit(later, '"learning_rate": 0.003', '"learning_rate": 0.004')
    monkeypatch.setattr("voxmix.bundle.catalog.shipped", lambda: {"conv": later})
    assert trained_arms(file, keep_old=True) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"train#dataset#batch_size": 4},
        {"train#trainer#epoch_length": 1, "train#trainer#max_epochs": 1},
        {"train#handlers#1#max_steps": 1},
        {"train#dataloader": {"_target_": "DataLoader", "dataset": "@train#dataset", "batch_size": 3}},
    ],
)
def test_an_arm_cannot_get_more_or_fewer_patches_by_another_name(data, tmp_path, change):
    with pytest.raises(VoxmixError, match=r"other would take \d steps of \d patches.*baseline 2 of 2"):
        trained_arms(study(tmp_path, data, {"conv": None, "other": {"bundle": "conv", **change}}))


@pytest.mark.slow
def test_the_fairness_table_shows_what_was_built(data, tmp_path):
    (data := shutil.copytree(data, tmp_path / "data")).joinpath("cases.csv").write_text(
        "case,patient,birth\n" + "".join(f"smith{n},Jones{n},1950-01-0{n}\n" for n in range(10))
    )
    noise = {"_target_": "RandShiftIntensityd", "keys": "image", "offsets": 0.5}
    arms = {"conv": None, "noisy": {"bundle": "conv", "+train#preprocessing#transforms": [noise]}}
    arms["unet"] = {"stages": 3}
    arms["unmirrored"] = {"bundle": "conv", "train#preprocessing#transforms#8#prob": 0}
    arms["rate"] = {"bundle": "conv", "optimizer#lr": 0.5}
    run_study(study(tmp_path, data, arms), tmp_path / "out")
    table = {
        row["Arm"]: json.dumps(row, ensure_ascii=False) for row in rows(tmp_path / "out" / "tables" / "fairness.csv")
    }
    assert "transforms: none → [RandShiftIntensityd(keys=image, offsets=0.5)]" in table["noisy"]
    assert "prob=0.5)] → [RandMirrord(" in table["unmirrored"]
    assert "optimiser: AdamW → SGD" in table["unet"]
    assert '"learning_rate: 0.003 → 0.5"' in table["rate"]
    assert "Not the same patches" in (page := (tmp_path / "out" / "report.html").read_text())
    assert "noisy and unmirrored differ from conv in transforms" in page
    orders = "".join(path.read_text() for path in tmp_path.glob("out/runs/*/*/task.json"))
    assert "smith" in orders and "Jones" not in orders and "1950-" not in orders


def test_a_run_that_was_stored_before_a_setting_existed_counts_as_having_its_default():
    config = open_config("conv", "training")
    now = fingerprint.fingerprint(config, read_request(config).settings)
    stored = {name: value for name, value in now.items() if name != "shading"}
    assert fingerprint.in_request(migrate_fingerprint(stored, now), now) == []
    other = now | {"shading": 0.5}
    assert fingerprint.in_request(migrate_fingerprint(stored, other), other) == ["shading (0.0 then, 0.5 now)"]
