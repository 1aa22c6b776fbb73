import json

import numpy as np
import pytest
import torch

from helpers import BUNDLES, ROOT, load, make_dataset, predict, record, save, weights
from voxmix.bundle.launch import run_bundle
from voxmix.bundle.listing import bundle_cost
from voxmix.cli import main

each = pytest.mark.parametrize("name", ["resenc", "mednext", "segresnet"])


def test_resenc_has_the_size_of_nnunets_for_a_patch_of_128():
    theirs = json.loads((ROOT / "tests/training/nnunet_parity.json").read_text())["brain"]["plans"][1]
    assert (theirs["residual"], theirs["patch_size"]) == (True, [128] * 3)
    assert bundle_cost(BUNDLES / "resenc")[0] == theirs["parameters"]


@pytest.mark.slow
@each
@pytest.mark.parametrize("recipe", [{"preset": "cpu"}, {"patch_size": [1, 32, 32]}], ids=["cpu", "slices"])
def test_it_trains_predicts_and_carries_its_organs_over(name, recipe, data, tmp_path):
    settings = {"max_steps": 1, "fold": "all", "locator_steps": 0}
    run_bundle("training", name, data, run := tmp_path / "run", **recipe, **settings)
    assert record(run)["preset"] == recipe.get("preset", "auto")
    masks = predict(run, data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks")
    assert load(masks / "smith0.nii.gz").shape == (20, 22, 18)

    other = make_dataset(tmp_path / "other", 2, labels=("cube", "orb"))
    settings |= {"pretrained": run, "learning_rate": 1e-9, "preset": record(run)["preset"]}
    run_bundle("training", name, other, tmp_path / "tuned", **settings)
    assert (record(tmp_path / "tuned")["plan"]["patch_size"][0] == 1) == ("patch_size" in recipe)
    head = {"resenc": "heads.0", "mednext": "out_0.conv_out", "segresnet": "up_layers.3.head"}[name] + ".weight"
    before, after = (weights(one)[head].movedim(int(name == "mednext"), 0) for one in (run, tmp_path / "tuned"))
    assert torch.allclose(after[1], before[2], atol=1e-6)


@each
def test_it_has_nothing_to_ablate(name, data, tmp_path, capsys):
    assert main(["train", name, str(data), str(tmp_path / "run"), "--preset", "cpu", "--ablate"]) == 1
    assert "no Transformer to ablate" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "memory_gb", "said"),
    [
        ("resenc", 8, ["ResEnc M plans 8 GB", "momentum 0.99", "depth 6"]),
        ("resenc", 24, ["ResEnc L plans 24 GB"]),
        ("mednext", 8, ["learning_rate 0.001;", "checkpointing True", "depth 8"]),
        ("segresnet", 8, ["learning_rate 0.0002;", "depth 4"]),
    ],
)
def test_a_gpus_memory_brings_the_published_size_and_optimiser(name, memory_gb, said, data, tmp_path, capsys):
    assert main(["train", name, str(data), str(tmp_path / "run"), "--memory_gb", str(memory_gb), "--dry_run"]) == 0
    printed = " ".join("".join(capsys.readouterr()).split())
    assert [text for text in ["width 32", *said] if text not in printed] == []


@pytest.mark.slow
def test_mri_inside_wide_margins_of_zeros_is_normalised_without_them(tmp_path):
    data = make_dataset(tmp_path / "data", 2)
    for path in data.glob("*Tr/*.nii.gz"):
        save(path, np.pad(load(path), 4))
    (data / "dataset.json").write_text(json.dumps({"modality": {"0": "MR"}, "labels": {"1": "ball", "2": "cube"}}))
    settings = {"preset": "auto", "memory_gb": 8, "fold": "all", "width": 2, "locator_steps": 0}
    run_bundle("training", "unet", data, tmp_path / "run", max_epochs=1, steps_per_epoch=1, **settings)
    assert record(tmp_path / "run")["plan"]["nonzero"] is True
