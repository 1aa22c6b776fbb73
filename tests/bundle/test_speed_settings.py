"""The locator in a real bundle, the settings that 0.1 lacked, and the memory that many classes take."""

import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from helpers import (
    TINY,
    blobs,
    bundle_of_0_1,
    load,
    make_plan,
    predict,
    record,
    same_weights,
    save,
    train,
    weights,
)
from voxmix.bundle.launch import open_workflow
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.image.io import PROBABILITIES
from voxmix.image.volume import Volume
from voxmix.inference.postprocess import restore_mask
from voxmix.transforms.prepare import prepare_image

NARROW = {"embed_width": 4, "width": 4, "stages": 2, "depth": 1}


def wide_scan(seed):
    """The blobs, somewhere in a much larger body."""
    random = np.random.default_rng(seed)
    image, label = random.normal(0, 15, (56, 56, 40)).astype(np.float32), np.zeros((56, 56, 40), np.uint8)
    box = tuple(slice(at, at + side) for at, side in zip(random.integers(0, [37, 34, 22]), (19, 22, 18), strict=True))
    image[box], label[box] = (array[1:] for array in blobs(seed))
    image[0] = -1000
    return image, label


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_trained_locator_saves_passes_and_travels_with_its_bundle(tmp_path, device):
    for seed in range(6):
        for part, array in zip(("images", "labels"), wide_scan(seed), strict=True):
            save(tmp_path / "data" / part / f"{seed}.nii.gz", array)
    organs = {"largest_component": "1=True,2=True"}  # labels without names might be lesions
    run = train(
        "conv", tmp_path / "data", tmp_path / "run", max_steps=150, fold="all", stages=2, device=device, **organs
    )
    assert main(["pack", str(run), str(tmp_path / "m.zip")]) == 0
    assert "m/models/locator.pt" in zipfile.ZipFile(tmp_path / "m.zip").namelist()

    image, label = wide_scan(9)
    scan, passes, dice = save(tmp_path / "scans" / "new.nii.gz", image), {}, {}
    for mode in (None, "exhaustive"):
        changes = {"dataset_dir": scan, "output_dir": tmp_path / "out", "device": device} | (
            {"search": mode} if mode else {}
        )
        workflow = open_workflow(run, "inference", changes)
        counted = passes[mode] = []
        network = workflow.get("network")
        network.register_forward_pre_hook(lambda _, given, counted=counted: counted.append(len(given[0])))
        workflow.get("run")
        mask = load(tmp_path / "out" / "new.nii.gz")
        dice[mode] = [2 * ((mask == n) & (label == n)).sum() / ((mask == n).sum() + (label == n).sum()) for n in (1, 2)]
    assert min(dice[None]) > 0.7
    # Exhaustively the model may take the slab of air for the dark cube, so only a loss is a fault.
    assert min(np.subtract(dice[None], dice["exhaustive"])) > -0.03
    assert 0 < sum(passes[None]) < sum(passes["exhaustive"]) / 2


def test_the_background_logit_and_the_ct_window_arrive(data, tmp_path):
    run = train("conv", data, tmp_path, max_steps=1, learning_rate=1e-9, ct_window="-100,300", **NARROW)
    assert weights(run)["heads.0.bias"].tolist() == pytest.approx([4, 0, 0], abs=1e-6)
    assert record(run)["plan"]["intensity"] == [{"low": -100, "high": 300, "mean": 100, "std": 100}]


@pytest.mark.slow
def test_checkpointing_reaches_the_network_and_changes_no_weight(data, tmp_path):
    runs = [train("conv", data, tmp_path / str(on), checkpointing=on, **NARROW) for on in (False, True)]
    assert same_weights(*runs)
    settings = {"checkpointing": "true", "dataset_dir": data, "output_dir": tmp_path / "unused"}
    workflow = open_workflow("conv", "training", TINY | NARROW | settings)
    workflow.get("recipe")
    assert workflow.get("network_def#checkpointing") is True


def test_a_checkpoint_of_0_1_resumes(data, tmp_path, capsys):
    shutil.copytree(Path(__file__).with_name("stored_0_1"), tmp_path / "checkpoints")
    assert record(train("conv", data, tmp_path, max_steps=4, **NARROW))["steps"] == 4
    assert "Resuming from step 2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_bundle_of_0_1_takes_the_fast_search(tmp_path):
    old = bundle_of_0_1(tmp_path)
    scan = save(tmp_path / "a.nii", blobs(0)[0][1:] + 300, np.eye(4))

    def probabilities(name, **settings):
        return load(predict(old, scan, tmp_path / name, probabilities=True, **settings) / f"a{PROBABILITIES}")

    fast = probabilities("fast", search="fast")
    # One window covers this scan, so the fast search saves just the mirrored passes.
    assert np.array_equal(fast, probabilities("plain", mirror=False))
    assert not np.array_equal(fast, probabilities("mirrored"))


def test_forty_classes_never_exist_at_full_size():
    scan = Volume(np.ones((1, 192, 192, 192), np.float32), np.eye(4))
    image, trace = prepare_image(scan, make_plan(spacing=[6, 6, 6], axes="RAS"))
    classes = np.arange(32 * 32).reshape(32, 32, 1) // 4 % 40 + np.zeros(image.shape[1:], int)
    probabilities = np.moveaxis(np.eye(40, dtype=np.float32)[classes], -1, 0)
    tracemalloc.start()
    mask, _ = restore_mask(probabilities, trace, range(1, 40))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(mask.array[3::6, 3::6, 3::6], classes)
    assert peak < 6 * scan.array.nbytes


def test_a_failure_in_the_background_names_its_case_and_stops_no_other(trained, data, tmp_path):
    (tmp_path / "smith3.nii.gz").mkdir()
    with pytest.raises(VoxmixError, match=r"1 of 10 scans failed.*smith3.nii.gz: cannot be written"):
        predict(trained, data, tmp_path, overwrite=True)
    assert sum(path.is_file() for path in tmp_path.glob("*.nii.gz")) == 9
