import json
import shutil

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from helpers import BUNDLES, TINY, blobs, evaluate, load, make_dataset, make_plan, predict, record, save, train, turned
from layouts import write_layout
from voxmix.bundle.launch import open_config
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.inference.windows import SlidingWindows
from voxmix.planning.recipe import open_cases
from voxmix.planning.request import read_request


def dice(one, other):
    return 2 * np.sum(one & other) / (one.sum() + other.sum())


def test_a_moved_bundle_segments_a_new_scan_of_another_format_and_spacing(trained, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoints", "logs"))
    image, label = (array.repeat(2, axis=0) for array in blobs(99))
    source = nib.Nifti1Image(image, np.diag([0.75, 1.5, 2, 1]))
    nib.save(turned(source, "IPL"), tmp_path / "scan.nii")
    sitk.WriteImage(sitk.ReadImage(tmp_path / "scan.nii"), tmp_path / "new.nrrd")
    assert main(["predict", str(moved), str(tmp_path / "new.nrrd"), str(tmp_path / "out"), "--mirror", "false"]) == 0
    mask = turned(nib.load(tmp_path / "out" / "new.nii.gz"), "RAS")
    np.testing.assert_allclose(mask.affine, source.affine, atol=1e-5)
    assert min(dice(mask.get_fdata() == value, label == value) for value in (1, 2)) > 0.9


def test_the_bundle_holds_literal_values_and_no_names_or_paths(trained, data):
    config = json.loads((trained / "configs" / "inference.json").read_text())
    assert (config["plan"]["spacing"], config["network_def"]["out_channels"]) == ([2, 1.5, 1.5], 3)
    described = json.loads((trained / "configs" / "metadata.json").read_text())["network_data_format"]
    assert described["outputs"]["pred"]["channel_def"] == {"0": "background", "1": "ball", "2": "cube"}
    for path in filter(lambda path: path.is_file(), trained.rglob("*")):
        found = [
            word for word in ("smith", data.parent.name, trained.parent.name) if word.encode() in path.read_bytes()
        ]
        assert found == ["smith"] * (path == trained / "splits_final.json")


@pytest.mark.slow
def test_evaluation_leaves_out_training_patients_even_when_renamed(trained, data, tmp_path):
    held_out = {row["case"] for row in evaluate(trained, data, tmp_path / "a")}
    seen = next(f"smith{i}" for i in range(10) if f"smith{i}" not in held_out)
    other = make_dataset(tmp_path / "other", 2, first_seed=50)
    for folder in ("imagesTr", "labelsTr"):
        nib.save(turned(nib.load(data / folder / f"{seen}.nii.gz"), "LPS"), other / folder / "renamed.nii")
    (other / "cases.csv").write_text("case,patient\nrenamed,p\nsmith0,p\nsmith1,q\n")
    assert len(held_out) == 2
    assert {row["case"] for row in evaluate(trained, other, tmp_path / "b")} == {"smith1"}


@pytest.mark.slow
def test_evaluation_agrees_with_predict_then_score(trained, tmp_path):
    other = make_dataset(tmp_path / "other", 3, first_seed=50)
    evaluate(trained, other, tmp_path / "a")
    assert main(["score", str(predict(trained, other, tmp_path / "masks")), str(other), str(tmp_path / "b")]) == 0
    assert (tmp_path / "a" / "cases.csv").read_text() == (tmp_path / "b" / "cases.csv").read_text()


def test_evaluation_refuses_labels_that_mean_something_else(trained, tmp_path):
    swapped = make_dataset(tmp_path / "swapped", 1, labels=("cube", "ball"), first_seed=50)
    with pytest.raises(VoxmixError, match="1 is 'cube' here and 'ball' in the model"):
        evaluate(trained, swapped, tmp_path / "out")


@pytest.mark.slow
def test_fold_all_trains_on_everything(data, tmp_path):
    run = train("conv", data, tmp_path / "run", fold="all")
    assert (record(run)["data"]["cases"], record(run)["validation"]) == (10, {})
    with pytest.raises(VoxmixError, match="trained on every patient"):
        evaluate(run, data, tmp_path / "out")


def test_too_few_patients_for_a_fold(tmp_path):
    with pytest.raises(VoxmixError, match="pass --fold all"):
        train("conv", make_dataset(tmp_path / "data", 1), tmp_path / "run")


@pytest.mark.slow
def test_a_bundle_trains_in_place(data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(BUNDLES / "pool_max", tmp_path / "pool_max"))
    for _ in range(2):
        monai.bundle.run(config_file="configs/train.json", dataset_dir=str(data), output_dir=".", max_steps=2, **TINY)
    monai.bundle.run(config_file="configs/inference.json", dataset_dir=str(data), output_dir=str(tmp_path / "out"))
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 10


@pytest.mark.slow
def test_two_mri_channels_and_label_values_with_gaps(tmp_path):
    root = tmp_path / "data"
    for index in range(5):
        image, label = blobs(index)
        save(
            root / "imagesTr" / f"c{index}_0000.nii.gz",
            blobs(0)[1] * 0 + np.random.default_rng(index).random(image.shape),
        )
        save(root / "imagesTr" / f"c{index}_0001.nii.gz", (image + 1000) * (index + 1))
        save(root / "labelsTr" / f"c{index}.nii.gz", np.array([0, 4, 300], np.float32)[label])
    described = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "ball": 4, "cube": 300}}
    (root / "dataset.json").write_text(json.dumps(described))
    run = train("conv", root, tmp_path / "run", max_steps=150, fold="all")
    mask = load(predict(run, root, tmp_path / "out") / "c4.nii.gz")
    assert min(dice(mask == 4, label == 1), dice(mask == 300, label == 2)) > 0.8
    with pytest.raises(VoxmixError, match=r"has 1 channel\(s\), but the model takes 2 \(T2, ADC\)"):
        predict(run, root / "imagesTr" / "c4_0000.nii.gz", tmp_path / "other")


def test_evaluation_refuses_another_modality(trained, tmp_path):
    root = make_dataset(tmp_path / "mr", 1, first_seed=50)
    (root / "dataset.json").write_text((root / "dataset.json").read_text().replace("CT", "MRI"))
    with pytest.raises(VoxmixError, match="its channels are MRI, but the model takes CT"):
        evaluate(trained, root, tmp_path / "out")


def test_evaluation_refuses_channels_in_another_order_under_other_spellings(tmp_path):
    config = open_config("conv", "training", {"dataset_dir": write_layout(tmp_path, "brats_2023")})
    cases = open_cases(read_request(config))
    assert cases.require().description.channels == ("t2f", "t1n", "t1c", "t2w")
    cases.require_fit(cases.require(), make_plan(channels=["FLAIR", "T1w", "t1gd", "T2w"], intensity=[{}] * 4))
    for channels in (["T1", "T1ce", "T2", "FLAIR"], ["T1", "T1 after contrast", "T2", "FLAIR"]):
        with pytest.raises(VoxmixError, match="the same channels in the same order"):
            cases.require_fit(cases.require(), make_plan(channels=channels))


@pytest.mark.slow
def test_a_repair_and_a_data_list_stay_with_their_run(data, tmp_path):
    items = [{key: str(data / f"{key}sTr" / f"smith{i}.nii.gz") for key in ("image", "label")} for i in range(3)]
    run = train("conv", data, tmp_path, repair="copy_header", fold="all", mine=items, **{"train#dataset#data": "@mine"})
    config = (run / "configs" / "train.json").read_text()
    assert record(run)["data"]["cases"] == 3
    assert "smith" not in config and "copy_header" not in config


@pytest.mark.slow
def test_a_failed_validation_still_leaves_the_bundle(data, tmp_path, monkeypatch):
    monkeypatch.setattr(SlidingWindows, "predict", lambda *_, **__: np.empty(2**50))
    with pytest.raises(VoxmixError, match="the bundle is written, but in its validation 2 of 2 scans failed"):
        train("conv", data, tmp_path)
    assert (tmp_path / "models" / "model.pt").is_file()


@pytest.mark.slow
def test_whole_scan_validation_during_training_is_recorded(data, tmp_path):
    history = record(train("conv", data, tmp_path, max_steps=5, steps_per_epoch=1, val_interval=2))["history"]
    assert [entry["step"] for entry in history if "scan_dice" in entry] == [2, 4]
