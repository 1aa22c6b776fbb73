import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow, run

from helpers import blobs, load, make_dataset, predict, save, train
from voxmix.cli import main
from voxmix.dataset.layouts import find_scans
from voxmix.errors import VoxmixError, user_error
from voxmix.inference.windows import SlidingWindows


def times(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.nii.gz")}


@pytest.mark.slow
def test_one_bad_scan_is_reported_and_a_rerun_does_only_what_is_missing(trained, tmp_path, capsys):
    scans, out = make_dataset(tmp_path / "data", 4) / "imagesTr", tmp_path / "out"
    (scans / "smith1.nii.gz").write_bytes(b"junk")
    command = ["predict", str(trained), str(scans), str(out)]
    assert main(command) == 1
    assert "1 of 4 scans failed" in capsys.readouterr().err
    first = times(out)
    assert sorted(first) == ["smith0.nii.gz", "smith2.nii.gz", "smith3.nii.gz"]

    save(scans / "smith1.nii.gz", blobs(1)[0])
    save(scans / "smith2.nii.gz", blobs(77)[0])
    assert main(command) == 0
    second = times(out)
    assert sorted(name for name in second if second[name] != first.get(name)) == ["smith1.nii.gz", "smith2.nii.gz"]
    assert main(command) == 0 and times(out) == second
    assert main([*command, "--overlap", "0.25"]) == 0
    assert all(times(out)[name] != second[name] for name in second)


def test_scans_and_labels_are_never_overwritten(trained, tmp_path):
    root = make_dataset(tmp_path, 1)
    with pytest.raises(VoxmixError, match="holds the scans"):
        predict(trained, root / "imagesTr", root / "imagesTr", overwrite=True)
    with pytest.raises(VoxmixError, match="is not a mask from voxmix"):
        predict(trained, root / "imagesTr", root / "labelsTr")
    np.testing.assert_array_equal(load(root / "labelsTr" / "smith0.nii.gz"), blobs(0)[1])


@pytest.mark.parametrize(
    ("names", "channels", "cases"),
    [
        (["a_0000", "b_0000"], 1, {"a": 1, "b": 1}),
        (["scan_0000", "scan_0001", "scan_2024"], 1, {"scan_0000": 1, "scan_0001": 1, "scan_2024": 1}),
        (["a_0000", "a_0001", "b", "c_2024"], 2, {"a": 2, "b": 1, "c_2024": 1}),
    ],
)
def test_files_with_channel_suffixes_are_grouped_into_cases(tmp_path, names, channels, cases):
    for name in names:
        (tmp_path / f"{name}.nii").touch()
    assert {case: len(paths) for case, paths in find_scans(tmp_path, channels).items()} == cases


def test_weights_that_hold_a_pickled_object_are_not_loaded(trained, data, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    bundle = shutil.copytree(trained, tmp_path / "bundle")
    torch.save({"weight": Payload()}, bundle / "models" / "model.pt")
    with pytest.raises(VoxmixError, match=r"model.pt: truncated, damaged, or holding more than tensors"):
        predict(bundle, data, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def probabilities(bundle, scan):
    flow = ConfigWorkflow(str(bundle / "configs" / "inference.json"), workflow_type="infer", bundle_root=str(bundle))
    flow.initialize()
    flow.network_def.load_state_dict(torch.load(bundle / "models" / "model.pt", weights_only=True))
    with torch.no_grad():
        return flow.inferer(flow.preprocessing({"image": scan})["image"][None], flow.network_def.eval())[0].numpy()


@pytest.mark.slow
def test_an_ensemble_averages_probabilities(trained, data, tmp_path):
    other, scan = train("pool_avg", data, tmp_path / "other", fold=1, max_steps=10), data / "imagesTr" / "smith0.nii.gz"
    words = [trained, scan, tmp_path / "out", "--ensemble", other, "--largest_component", "False"]
    assert main(["predict", *map(str, words)]) == 0
    ours, theirs = probabilities(trained, scan), probabilities(other, scan)
    np.testing.assert_array_equal(load(tmp_path / "out" / scan.name), (ours + theirs).argmax(0).T)
    assert ((ours + theirs).argmax(0) != ours.argmax(0)).any()


@pytest.mark.slow
def test_an_ensemble_may_mix_spacings_but_not_organs(trained, data, tmp_path):
    coarse = train("conv", data, tmp_path / "coarse", spacing=[2.4, 2, 2], max_steps=60)
    mask = load(predict(trained, data, tmp_path / "out", ensemble=[coarse, coarse]) / "smith0.nii.gz")
    assert np.mean(mask == blobs(0)[1]) > 0.97
    renamed = train("conv", make_dataset(tmp_path / "data", 5, labels=("cube", "ball")), tmp_path / "renamed")
    with pytest.raises(VoxmixError, match="has other organs"):
        predict(trained, data, tmp_path / "out", ensemble=[renamed])


def test_an_edited_mask_is_never_replaced_unasked(trained, data, tmp_path):
    scan = data / "imagesTr" / "smith0.nii.gz"
    mask = nib.load(predict(trained, scan, tmp_path) / scan.name)
    nib.save(nib.Nifti1Image(blobs(0)[1] % 2, mask.affine, mask.header), tmp_path / scan.name)
    predict(trained, scan, tmp_path)
    with pytest.raises(VoxmixError, match="has been edited"):
        predict(trained, scan, tmp_path, overlap=0.25)
    assert load(tmp_path / scan.name).max() == 1


def test_a_scan_that_is_not_in_hounsfield_units_gets_a_warning(trained, tmp_path, capsys):
    predict(trained, save(tmp_path / "offset.nii", blobs(0)[0] + 1024), tmp_path / "out")
    assert "offset.nii: has no negative value" in capsys.readouterr().err


def test_a_scan_too_large_for_the_memory_does_not_stop_the_others(trained, tmp_path, monkeypatch):
    scans, windows = make_dataset(tmp_path / "data", 2) / "imagesTr", SlidingWindows.predict
    save(scans / "large.nii", blobs(0, (40, 40, 40))[0])
    monkeypatch.setattr(
        SlidingWindows, "predict", lambda *a: torch.empty(2**50) if a[1].shape[-1] == 40 else windows(*a)
    )
    with pytest.raises(VoxmixError, match=r"1 of 3 scans failed.*large.nii: too large"):
        predict(trained, scans, tmp_path / "out")
    assert len(times(tmp_path / "out")) == 2


@pytest.mark.slow
def test_one_run_s_config_does_not_take_another_s_weights(trained, data, tmp_path):
    other = train("conv", data, tmp_path / "other", seed=1)
    with pytest.raises(RuntimeError) as caught:
        run(config_file=str(trained / "configs" / "inference.json"), bundle_root=str(other), dataset_dir=str(data))
    assert "is another run" in str(user_error(caught.value))
