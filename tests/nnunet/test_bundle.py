"""An imported model does what any trained bundle does."""

import shutil

import monai.bundle
import nibabel as nib
import numpy as np
import onnxruntime
import pytest
import torch

import voxmix
from exports import write_scan
from helpers import evaluate, load, predict, record, rows, weights
from studies import write
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.nnunet.importing import import_nnunet
from voxmix.study.running import run_study

PLAIN = "Dataset011_Plain"


@pytest.fixture(scope="module")
def unseen(stored, tmp_path_factory):
    """The test scans as a data set, with nnU-Net's own masks as their labels."""
    root = tmp_path_factory.mktemp("unseen")
    shutil.copytree(stored / "scans" / PLAIN, root / "imagesTr")
    shutil.copytree(stored / "cleaned" / PLAIN, root / "labelsTr")
    shutil.copy(stored / "raw" / PLAIN / "dataset.json", root)
    return root


def test_from_dicom_to_rtstruct_left_and_right_stay(stored, imported, tmp_path):
    """The patient lies prone, so the series' indices run the other way than the training files'."""
    image = nib.load(stored / "scans" / PLAIN / "test0_0000.nii.gz")
    write_scan(tmp_path / "ct", np.asarray(image.dataobj)[::-1, ::-1], "HFP", image.header.get_zooms())
    predict(imported, tmp_path / "ct", tmp_path / "contours", format="rtstruct")
    assert main(["convert", *(str(tmp_path / name) for name in ("contours", "ct", "masks")), "--format=nifti"]) == 0
    (path,) = (tmp_path / "masks").glob("*.nii.gz")
    assert np.mean(load(path)[::-1, ::-1] == load(stored / "cleaned" / PLAIN / "test0.nii.gz")) > 0.9998


def test_evaluation_leaves_out_the_training_scans_or_says_that_it_cannot(stored, imported, unseen, tmp_path, capsys):
    raw = stored / "raw" / PLAIN
    assert min(float(row["dice"]) for row in evaluate(imported, unseen, tmp_path / "new")) >= 0.995
    with pytest.raises(VoxmixError, match="trained on every patient"):
        evaluate(imported, raw, tmp_path / "none")
    assert len(record(imported / "fold_1")["scan_hashes"]) == 8  # nnU-Net validated it on the other two
    assert "without its training scans" not in capsys.readouterr().err
    import_nnunet(stored / "exported.zip", tmp_path / "blind", folds=["1"], axes="LPS")
    evaluate(tmp_path / "blind", unseen, tmp_path / "scores")
    assert "without its training scans" in (tmp_path / "scores" / "report.html").read_text()


def test_it_packs_and_runs_from_the_zip(stored, imported, tmp_path):
    assert main(["pack", str(imported), str(tmp_path / "model.zip")]) == 0
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    scan = stored / "scans" / PLAIN / "test1_0000.nii.gz"
    np.testing.assert_array_equal(*(voxmix.load(run).predict(scan).mask for run in (imported, tmp_path / "model")))
    assert not any(
        b"case" + bytes([digit]) in path.read_bytes() for path in imported.rglob("*.json") for digit in b"07"
    )


@pytest.mark.slow
def test_it_exports(stored, tmp_path):
    import_nnunet(stored / "results" / "Dataset012_ResEnc", run := tmp_path / "run", folds=["0"], axes="RIA")
    files = {"config_file": str(run / "configs/inference.json"), "meta_file": str(run / "configs/metadata.json")}
    files |= {"ckpt_file": str(run / "models" / "model.pt")}
    monai.bundle.ckpt_export("network_def", filepath=str(run / "model.ts"), **files)
    monai.bundle.onnx_export("network_def", filepath=str(run / "model.onnx"), **files)
    session = onnxruntime.InferenceSession(run / "model.onnx", providers=["CPUExecutionProvider"])
    with torch.no_grad():
        logits = voxmix.load(run).network(image := torch.randn(1, 2, *record(run)["plan"]["patch_size"]))
        np.testing.assert_allclose(torch.jit.load(run / "model.ts")(image), logits, atol=1e-3)
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: image.numpy()})[0], logits, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("keep_plan", [True, False])
def test_fine_tuning_starts_from_its_weights_and_its_left_and_right(stored, imported, tmp_path, capsys, keep_plan):
    settings = {"pretrained": imported, "keep_plan": keep_plan, "patch_size": [8, 16, 16], "learning_rate": 1e-6}
    run = voxmix.train("unet", stored / "raw" / PLAIN, tmp_path, preset="cpu", max_steps=1, **settings)
    assert "Loaded 100.0% of the parameters" in capsys.readouterr().err
    assert record(run)["plan"]["axes"] == "SPL" and weights(run).keys() == weights(imported).keys()
    ours = voxmix.load(run).predict(stored / "scans" / PLAIN / "test0_0000.nii.gz").mask
    theirs = load(stored / "cleaned" / PLAIN / "test0.nii.gz")
    assert np.mean((ours == theirs)[(ours > 0) | (theirs > 0)]) > 0.8


@pytest.mark.slow
def test_it_is_an_arm_of_a_study(stored, imported, unseen, tmp_path):
    entries = {"arms": {"nnunet": str(imported)}, "test": 0.34, "train": {}}
    run_study(write(tmp_path, unseen, **entries), tmp_path / "out")
    assert min(float(row["dice"]) for row in rows(tmp_path / "out" / "results.csv")) >= 0.995
    with pytest.raises(VoxmixError, match="trained bundle nnunet"):
        run_study(write(tmp_path, stored / "raw" / PLAIN, **entries), tmp_path / "leak")
