import json

import numpy as np
import pytest
import torch
from monai.losses import DiceLoss
from torch.nn import functional as F

from helpers import evaluate, load, make_plan, predict, record, requested, rows, save
from voxmix.bundle.launch import open_workflow, run_bundle
from voxmix.cli import main
from voxmix.config.settings import read_settings
from voxmix.errors import VoxmixError
from voxmix.image.volume import Volume
from voxmix.nets.outputs import class_scores
from voxmix.training.losses import PartialLabels, RegionDiceCrossEntropy
from voxmix.transforms.prepare import prepare_image

# The paper's appendix: channels, organs, spacing (slice axis first) and the CT window. None is left to the plan.
PAPER = {
    "BTCV": (["CT"], 13, [2, 1.5, 1.5], None),
    "Task01": (["FLAIR", "T1w", "t1gd", "T2w"], 3, None, None),
    "Task02": (["MRI"], 1, [1] * 3, None),
    "Task03": (["CT"], 2, [1] * 3, [-21, 189]),
    "Task04": (["MRI"], 2, [0.2] * 3, None),
    "Task05": (["T2", "ADC"], 2, [0.5] * 3, None),
    "Task06": (["CT"], 1, [1] * 3, [-1000, 1000]),
    "Task07": (["CT"], 2, None, [-87, 199]),
    "Task08": (["CT"], 2, None, [0, 230]),
    "Task09": (["CT"], 1, [1] * 3, [-125, 275]),
    "Task10": (["CT"], 1, None, [-57, 175]),
}
ONE_STEP = {"patch_size": [32, 32, 32], "max_steps": 1, "augment": 3, "fold": "all"}
BRAIN = ["edema", "non-enhancing tumor", "enhancing tumour"]


def shells(root, task, count=2):
    """Nested balls, the highest label innermost, each brighter than the one round it."""
    channels, organs, spacing, _ = PAPER[task]
    affine = np.diag([*np.multiply((spacing or [1.3] * 3)[::-1], 1.25), 1])
    for index in range(count):
        random = np.random.default_rng(index)
        distance = np.linalg.norm(np.indices((22, 24, 20)).T - 10 - random.uniform(-1, 1, 3), axis=-1).T
        label = np.ceil(organs * (1 - distance / 9)).clip(0).astype(np.uint8)
        image = np.stack([50 + 40.0 * label + random.normal(0, 3, label.shape) for _ in channels], axis=-1)
        image[:2] = -1000 if channels == ["CT"] else 0
        save(root / "imagesTr" / f"s{index}.nii.gz", image.squeeze().astype(np.float32), affine)
        save(root / "labelsTr" / f"s{index}.nii.gz", label, affine)
    names = BRAIN if task == "Task01" else [f"shell{n}" for n in range(organs)]
    described = {"modality": dict(enumerate(channels)), "labels": dict(enumerate(["background", *names]))}
    (root / "dataset.json").write_text(json.dumps(described))
    return root


@pytest.mark.slow
@pytest.mark.parametrize("task", PAPER)
def test_every_task_trains_and_predicts(task, tmp_path):
    channels, organs, spacing, window = PAPER[task]
    data, run = shells(tmp_path / "data", task), tmp_path / "run"
    run_bundle("training", "swin_unetr", data, run, preset="cpu", task=task, **ONE_STEP)
    plan = record(run)["plan"]
    assert plan["spacing"] == pytest.approx(spacing or [1.625] * 3)
    assert (plan["channels"], len(plan["label_values"])) == (channels, organs)
    assert plan.get("nonzero", False) == (channels != ["CT"])
    if channels == ["CT"]:
        [found] = plan["intensity"]
        assert window in (None, [found["low"], found["high"]])
        assert [(found[end] - found["mean"]) / found["std"] for end in ("low", "high")] == [0, 1]
    masks = predict(run, data / "imagesTr" / "s0.nii.gz", tmp_path / "masks", mirror=False)
    assert load(masks / "s0.nii.gz").shape == (22, 24, 20)


@pytest.mark.slow
def test_overlapping_regions_are_learnt_predicted_and_scored(tmp_path):
    data, run = shells(tmp_path / "data", "Task01", 5), tmp_path / "run"
    small = {"_target_": "torch.nn.Conv3d", "in_channels": 4, "out_channels": "$@plan.out_channels", "kernel_size": 1}
    fast = {"network_def": small, "learning_rate": 0.5, "max_steps": 100, "patch_size": [16, 16, 16], "augment": 0}
    run_bundle("training", "swin_unetr", data, run, preset="cpu", task=1, **fast)
    regions = {"whole tumour": [1, 2, 3], "tumour core": [2, 3], "enhancing tumour": [3]}
    assert record(run)["plan"]["regions"] == regions
    assert record(run)["history"][0]["val_dice"] > 0.8
    scores = evaluate(run, data, tmp_path / "scores")
    name = f"{scores[0]['case']}.nii.gz"
    found, drawn = load(predict(run, data, tmp_path / "masks") / name), load(data / "labelsTr" / name)
    for row, (region, values) in zip(scores, regions.items(), strict=True):
        ours, theirs = np.isin(found, values), np.isin(drawn, values)
        assert row["organ"] == region
        assert float(row["dice"]) == pytest.approx(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()), abs=1e-5)
        assert float(row["dice"]) > 0.9
    assert main(["score", str(tmp_path / "masks" / name), str(data), str(tmp_path / "again"), "--task", "task01"]) == 0
    assert rows(tmp_path / "again" / "cases.csv") == scores


def test_the_mask_is_the_innermost_region_above_a_half():
    chances = torch.tensor([[0.4, 0.1, 0.1], [0.6, 0.3, 0.1], [0.9, 0.55, 0.45], [0.7, 0.6, 0.51]])
    assert class_scores(chances.logit(), [[1, 2, 3], [2, 3], [2]]).argmax(1).tolist() == [0, 1, 3, 2]


def test_the_region_loss_is_monai_s_dice_plus_binary_cross_entropy():
    logits, label = torch.randn(2, 2, 4, 5, 6, requires_grad=True), torch.randint(3, (2, 1, 4, 5, 6))
    truth, loss = torch.cat([label > 0, label == 2], dim=1).float(), RegionDiceCrossEntropy([[1, 2], [2]])
    expected = DiceLoss(sigmoid=True, batch=True)(logits, truth) - 1 + F.binary_cross_entropy_with_logits(logits, truth)
    torch.testing.assert_close(loss(logits, label), expected)
    loss(logits, PartialLabels(label, torch.tensor([[True, False, True], [True] * 3]))).backward()
    assert logits.grad.flatten(2).any(2).tolist() == [[False, True], [True, True]]


def test_mri_is_standardised_over_the_voxels_that_are_not_zero():
    scan = np.random.default_rng(0).normal(300, 40, (1, 8, 8, 8)).astype(np.float32)
    scan[0, 2:6, 2:6] = 0
    plan = make_plan(channels=["MR"], intensity=[{}], axes="RAS", spacing=[1, 1, 1], nonzero=True)
    image = prepare_image(Volume(scan, np.eye(4)), plan)[0]
    assert np.abs(image[scan == 0]).max() < 1e-6
    assert (image[scan != 0].mean(), image[scan != 0].std()) == pytest.approx((0, 1), abs=1e-5)


def test_a_task_comes_before_the_preset_and_after_the_user():
    presets = ("thesis", "cpu", "auto")
    lung = requested("swin_unetr", preset="thesis", task="lung", flip_prob=0)
    assert (lung.patch_size, lung.foreground_share, lung.rotate_prob, lung.flip_prob) == ([96] * 3, 2 / 3, 0.3, 0)
    assert [requested("swin_unetr", preset=one, task=1).patch_size for one in presets] == [[128] * 3, "auto", "auto"]
    assert [requested("swin_unetr", preset=one, task=4).spacing for one in presets] == [[0.2] * 3, "auto", "auto"]
    assert {read_settings({"task": one}).task for one in ("BraTS", "brain", "Task01_BrainTumour/")} == {
        "Task01_BrainTumour"
    }
    for unknown in ("Task11", "1.0", -1, True):
        with pytest.raises(VoxmixError, match="one of BTCV, Task01_BrainTumour"):
            read_settings({"task": unknown})


@pytest.mark.slow
@pytest.mark.parametrize(("task", "share"), [("lung", 2 / 3), ("liver", 1 / 2)])
def test_the_share_of_patches_on_an_organ_is_the_task_s(task, share, data):
    workflow = open_workflow("swin_unetr", "training", {"preset": "cpu", "dataset_dir": data, "task": task})
    workflow.get("recipe")
    patches = workflow.get("train#dataset")
    patches.transform, patches.keys = (lambda case: case), ["foreground"]
    assert np.mean([patches[number]["foreground"].item() for number in range(120)]) == pytest.approx(share, abs=0.01)
