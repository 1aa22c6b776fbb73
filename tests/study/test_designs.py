"""Folds, seeds until decided, the search of the rate, and arms that are not trained."""

import json
import shutil
from functools import partial

import nibabel
import numpy as np
import pytest
import torch

from exports import write_scan
from helpers import TINY, make_dataset, record, rows, save, train
from studies import SMALL, plan, write
from voxmix.bundle.launch import open_workflow
from voxmix.cli import main
from voxmix.config.settings import Settings
from voxmix.errors import VoxmixError
from voxmix.nets.unets.compact import Conv3d
from voxmix.study import runners as slurm
from voxmix.study.running import outlook, run_study
from voxmix.study.worker import work
from voxmix.training.initial_weights import build_seeded
from voxmix.training.run import build_task, prepare_recipe

SGD = {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.01}


def names(items):
    return sorted(int(item["case"].removeprefix("smith")) for item in items)


def test_arms_start_the_layers_that_they_share_from_the_same_weights(data, tmp_path):
    def first_weights(bundle, **settings):
        small = {"preset": "cpu", "patch_size": TINY["patch_size"], "dataset_dir": data, "output_dir": tmp_path}
        workflow = open_workflow(bundle, "training", small | settings)
        return build_task(workflow, prepare_recipe(workflow)).network.state_dict()

    def equal(ours, theirs):
        drawn = [name for name in ours.keys() & theirs.keys() if ours[name].ndim > 1]
        return np.mean([torch.equal(ours[name], theirs[name]) for name in drawn])

    base = first_weights("transformer", weights_seed=0)
    assert equal(base, first_weights("pool_max", weights_seed=0)) > 0.8
    assert equal(base, first_weights("posenc_none", weights_seed=0)) == 1
    assert equal(first_weights("transformer"), first_weights("posenc_none")) < 0.3
    assert equal(base, first_weights("transformer", weights_seed=1)) == 0
    assert equal(base, first_weights("transformer", weights_seed=0, seed=1)) == 0
    assert not torch.equal(*(base[f"encoder.0.blocks.{at}.mlp.fc1.weight"] for at in (0, 1)))


def test_a_quicker_convolution_starts_from_the_weights_of_torch_s_own():
    settings = Settings(weights_seed=0)
    ours, plain = (build_seeded(settings, partial(kind, 2, 3, 3)) for kind in (Conv3d, torch.nn.Conv3d))
    assert torch.equal(ours.weight, plain.weight)


def test_under_auto_matched_arms_keep_the_baseline_s_proportions_and_precision(sites, tmp_path):
    settings = {"preset": "auto", "max_steps": 2, "patch_size": [1, 64, 64]}
    arms = ["transformer", "conv_matched", "pool_max"]
    matrix = plan(tmp_path, sites, arms=arms, match_parameters=True, train=settings)
    built = [matrix.recipes[cell.task.home].blueprint() for cell in matrix.cells]
    widths = np.array([blueprint.recipe.architecture["width"] for blueprint in built])
    assert np.ptp(widths / widths[0], axis=1).max() < 0.15
    assert [one.parameters for one in built] == pytest.approx([built[0].parameters] * 3, rel=0.02)
    assert not any(one.settings.cpu_bfloat16 for one in built)


def test_a_labs_own_folds_each_get_a_seed(sites, tmp_path):
    folds = [([0, 1, 2], [3, 4]), ([3, 4, 5, 6], [0, 1])]
    content = [
        {side: [f"Smith{n}" for n in part] for side, part in zip(("train", "val"), fold, strict=True)} for fold in folds
    ]
    (tmp_path / "splits_final.json").write_text(json.dumps(content))
    matrix = plan(tmp_path, sites, test=None, folds="splits_final.json", arms=["conv", "pool_max"])
    assert [(names(cell.task.training), names(cell.task.test)) for cell in matrix.cells[::2]] == folds
    seeds = [cell.task.changes["seed"] for cell in matrix.cells]
    assert seeds[0] == seeds[1] == 0 != seeds[2] == seeds[3]

    content[0]["train"].append("smith3")
    (tmp_path / "splits_final.json").write_text(json.dumps(content))
    with pytest.raises(VoxmixError, match=r"line \d+: folds: .*smith3 is on both sides"):
        plan(tmp_path, sites, test=None, folds="splits_final.json")


def test_a_design_without_a_chance_says_so_before_training(sites, tmp_path):
    said = " ".join(outlook(plan(tmp_path, sites, arms=["conv", "pool_max"])))
    assert "with 2 test patients, no arm can be shown to be better" in said
    assert "one seed without folds can reach no verdict" in said
    [said] = outlook(plan(tmp_path, sites, arms=["conv", "pool_max"], test=None, folds=5))
    assert said.startswith("With 5 runs of each arm, a verdict needs a difference of about 1.7 times")


@pytest.mark.slow
def test_only_open_comparisons_get_more_seeds_on_slurm_too(sites, tmp_path, capsys, monkeypatch):
    def submit(_, task, after):
        work(task.orders)
        return "1"

    monkeypatch.setattr(slurm.Slurm, "_submit", submit)
    monkeypatch.setattr(slurm, "_queue", set)
    monkeypatch.setattr(slurm, "SLURM_POLL_SECONDS", 0)
    monkeypatch.setattr(slurm.shutil, "which", str)
    arms = {
        "conv": None,
        "other": {"bundle": "conv", "weights_seed": 1},
        "aside": {"bundle": "conv", "weights_seed": 2},
    }
    settings = SMALL | {"max_steps": 30, "learning_rate": 0.02}
    entries = {"seeds": {"max": 4}, "primary": [["other", "conv"]], "margins": {"dice": 1e-6}}
    file = write(tmp_path, sites, arms=arms, train=settings, **entries)
    run_study(file, out := tmp_path / "out", slurm=True)
    seeds = [(run["arm"], run["seed"]) for run in rows(out / "runs.csv")]
    assert seeds == [(arm, seed) for arm, own in zip(arms, ("0123", "0123", "012"), strict=True) for seed in own]
    assert "To settle other against conv" in capsys.readouterr().out
    run_study(file, out)
    assert "11 runs, of which 11 are done" in capsys.readouterr().err


@pytest.mark.slow
def test_the_rate_is_chosen_on_training_patients(sites, tmp_path):
    settings = SMALL | {"max_steps": 30}
    file = write(tmp_path, sites, learning_rates=[1e-9, 0.02], train=settings)
    run_study(file, out := tmp_path / "out", report_only=True)
    assert [run["status"] for run in rows(out / "runs.csv")] == ["pending"]
    run_study(file, out)
    [run], [tried] = rows(out / "runs.csv"), rows(out / "tables/learning_rates.csv")
    assert record(out / run["bundle"])["identity"]["learning_rate"] == 0.02
    assert tried["0.02"].endswith("(chosen)") and run["patients"] == "5"
    for path in (trials := list(out.glob("runs/*-rate*/test-*/splits_final.json"))):
        [fold] = json.loads(path.read_text())
        assert len(fold["val"]) == 1 and sorted(fold["train"] + fold["val"]) == [f"smith{n}" for n in range(5)]
    assert len(trials) == 2


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"train": SMALL | {"optimizer#lr": 0.01}}, "the optimiser of conv has a rate of its own"),
        ({"arms": {"sgd": {"bundle": "conv", "optimizer": SGD}}}, "the optimiser of sgd has a rate of its own"),
        ({"arms": {"fast": {"bundle": "conv", "learning_rate": 0.1}}}, "fast sets its own rate"),
        ({"pretraining": {"B": {"tune": {"learning_rate": 0.1}}}}, "the pretraining B sets a rate under 'tune'"),
    ],
)
def test_a_search_that_would_not_reach_the_optimiser_is_refused(sites, tmp_path, entries, message):
    with pytest.raises(VoxmixError, match=message):
        plan(tmp_path, sites, learning_rates=[0.001, 0.01], **entries)


@pytest.mark.slow
def test_masks_and_a_trained_bundle_are_scored_as_they_are(sites, tmp_path):
    bundle = train(
        "conv",
        make_dataset(tmp_path / "other", 2, first_seed=40),
        tmp_path / "old",
        fold="all",
        max_steps=20,
        learning_rate=0.02,
    )
    assert main(["predict", str(bundle), str(sites), str(tmp_path / "masks")]) == 0
    assert main(["score", str(tmp_path / "masks"), str(sites), str(tmp_path / "scores")]) == 0
    (tmp_path / "swapped").mkdir()  # the references, numbered the other way round
    for path in sites.glob("labelsTr/*"):
        image = nibabel.load(path)
        values = np.array([0, 2, 1], "u1")[np.asarray(image.dataobj).astype(int)]
        nibabel.save(
            nibabel.Nifti1Image(values, image.affine),
            tmp_path / "swapped" / path.name.upper().replace(".NII.GZ", ".nii"),
        )
    (tmp_path / "swapped/dataset.json").write_text('{"labels": {"background": 0, "Cube": 1, "Ball": 2}}')
    arms = {"old": "./old", "masks": {"predictions": "masks"}, "perfect": {"predictions": "swapped"}, "conv": None}
    run_study(write(tmp_path, sites, arms=arms, tubular=["cube"], scales=[2, "all"]), out := tmp_path / "out")

    dice = {
        arm: {(r["case"], r["organ"]): r["dice"] for r in rows(out / "results.csv") if r["arm"] == arm} for arm in arms
    }
    scored = {(row["case"], row["organ"]): row["dice"] for row in rows(tmp_path / "scores/cases.csv")}
    assert dice["old"] == dice["masks"] == {key: scored[key] for key in dice["conv"]}
    assert any(0 < float(value) < 1 for value in dice["old"].values())
    assert set(map(float, dice["perfect"].values())) == {1}
    assert len(list(out.glob("runs/*/model"))) == 2
    assert "Not trained by this study: old, masks and perfect" in (out / "report.html").read_text()


def test_what_cannot_stand_as_an_arm_is_refused(sites, tmp_path):
    shutil.copytree(sites / "labelsTr", tmp_path / "masks", ignore=shutil.ignore_patterns("smith6*"))
    train("conv", sites, tmp_path / "seen", fold="all")
    for arm, message in [
        ({"predictions": "masks"}, r"has no mask for 1 test case\(s\): smith6"),
        ({"predictions": "nowhere"}, "nowhere is not a folder"),
        ({"predictions": "masks", "width": 8}, "width has no effect"),
        ("./seen", "would leak: a scan is a copy of the test case"),
        ({"bundle": "./seen", "learning_rate": 0.1}, "learning_rate has no effect.*retrain: true"),
    ]:
        with pytest.raises(VoxmixError, match=rf"line \d+: .*{message}"):
            plan(tmp_path, sites, arms={"x": arm})


@pytest.mark.slow
def test_a_study_compares_regions_and_takes_contours_in_any_format(sites, tmp_path):
    data = shutil.copytree(sites, tmp_path / "data")
    described = {"modality": {"0": "CT"}, "labels": {"both": [1, 2], "cube": 2}, "regions_class_order": [1, 2]}
    (data / "dataset.json").write_text(json.dumps(described))
    for case in ("smith5", "smith6"):
        label = nibabel.load(data / "labelsTr" / f"{case}.nii.gz")
        voxels = np.asarray(label.dataobj)
        for name, mask in (("Both", voxels > 0), ("CUBE", voxels == 2)):
            save(tmp_path / "masks" / case / f"{name}.nii.gz", mask.astype(np.uint8), label.affine)
        scan = write_scan(tmp_path / "ct" / case, voxels.astype(int), "HFP", (1.5, 1.5, 2), PatientID=case)
        scan.matrix = np.diag([-1, -1, 1, 1]) @ label.affine
        squares = [(name, np.argwhere(mask)) for name, mask in (("both", voxels > 0), ("cube", voxels == 2))]
        drawn = {name: [scan.box((x, x + 1), (y, y + 1), (z, z + 1))[0] for x, y, z in at] for name, at in squares}
        (tmp_path / "dicom").mkdir(exist_ok=True)
        scan.draw(drawn).rename(tmp_path / "dicom" / f"{case}.dcm")
    arms = ["conv", {"masks": {"predictions": "masks"}}, {"dicom": {"predictions": "dicom"}}]
    run_study(write(tmp_path, data, arms=arms, tubular=["both"]), tmp_path / "out")
    results = rows(tmp_path / "out" / "results.csv")
    assert [row["organ"] for row in results] == ["both", "cube"] * 6
    assert {(row["dice"], row["length_error_mm"]) for row in results[4:]} == {("1.0", "0.0"), ("1.0", "")}
    whole = np.count_nonzero(voxels) * 0.0045
    assert [float(row["reference_ml"]) for row in results[2::4]] == pytest.approx([whole] * 3)
    assert "so it is not drawn" not in (tmp_path / "out" / "report.html").read_text()
