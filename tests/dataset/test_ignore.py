"""nnU-Net's ignore label: whatever lies under it changes nothing."""

import json
import re

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss, DiceLoss
from torch.nn import functional as F

from helpers import NARROW, blobs, evaluate, load, predict, record, rows, save, train
from voxmix.cli import main
from voxmix.dataset.check import check_dataset
from voxmix.dataset.description import read_description
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Surveyor
from voxmix.errors import VoxmixError
from voxmix.planning.preprocessing import make_plan
from voxmix.training.losses import (
    DeepSupervision,
    DiceCrossEntropy,
    RegionDiceCrossEntropy,
    for_any_batch,
    prepare_batch,
)
from voxmix.transforms.cache import Cache
from voxmix.transforms.prepare import IGNORED

LABELS = {"background": 0, "ball": 1, "cube": 2, "ignore": 3}


def write(root, count, fill=3):
    """Nobody has looked at the upper half of a scan, which holds half of each organ."""
    for index in range(count):
        image, label = blobs(index)
        label[:, :, 9:] = fill
        save(root / "imagesTr" / f"p{index}_0000.nii.gz", image)
        save(root / "labelsTr" / f"p{index}.nii.gz", label)
    (root / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": LABELS}))
    return root


def dice(found, drawn):
    return 2 * (found & drawn).sum() / (found.sum() + drawn.sum())


@pytest.mark.parametrize("labels", [{"a": 1, "Ignore": 9}, {"9": "ignore", "1": "a"}, {"ignore": ["9"], "a": 1}])
def test_it_is_no_organ(tmp_path, labels):
    (path := tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert (read_description(path).labels, read_description(path).ignore) == ({1: "a"}, 9)


@pytest.mark.parametrize(("value", "cause"), [(1, "both an organ and"), ([2, 3], "one value"), (-1, "one value")])
def test_it_needs_one_value_of_its_own(tmp_path, value, cause):
    (path := tmp_path / "dataset.json").write_text(json.dumps({"labels": {"a": 1, "ignore": value}}))
    with pytest.raises(VoxmixError, match=f"dataset.json: .*{cause}"):
        read_description(path)


def test_the_plan_and_the_organ_voxels_are_those_of_a_label_without_it(tmp_path):
    found, surveyor = [], Surveyor(folder=tmp_path / "cache")
    for fill in (3, 0):
        dataset = find_cases(write(tmp_path / str(fill), 2, fill))
        plan = make_plan(surveyor.all(dataset.cases), dataset.description.labels, ["CT"])
        (cache := Cache(tmp_path / "cache", plan, surveyor)).fill(dataset.cases)
        said = [(one.grade, one.message[:31]) for one in check_dataset(dataset, surveyor)]
        found.append((plan.to_dict(), cache.entry(dataset.cases[0]).open(), said))
    (plan, arrays, said), (plain_plan, plain_arrays, plain_said) = found
    assert plan == plain_plan | {"single_piece": []} and plain_plan["single_piece"] == [1, 2]
    assert np.array_equal(arrays["positions"], plain_arrays["positions"])
    assert (arrays["label"][9:] == IGNORED).all() and np.array_equal(arrays["label"][:9], plain_arrays["label"][:9])
    assert (said, plain_said) == ([("note", "50% of the voxels of 2 case(s) ")], [])


def test_a_mask_may_be_called_ignore(tmp_path):
    label = load(path := write(tmp_path, 1) / "labelsTr" / "p0.nii.gz")
    path.unlink()
    for name in ("ball", "cube", "ignore"):
        save(tmp_path / "labelsTr" / "p0" / f"{name}.nii.gz", (label == LABELS[name]).astype(np.uint8))
    dataset = find_cases(tmp_path)
    assert np.array_equal(dataset.cases[0].read_label().array, label) and list(dataset.description.labels) == [1, 2]
    assert [finding.grade for finding in check_dataset(dataset, Surveyor())] == ["note"]


@pytest.fixture
def batch():
    torch.manual_seed(0)
    label = torch.randint(0, 3, (2, 1, 4, 6, 8), dtype=torch.uint8)
    label[..., 4:] = IGNORED
    target = prepare_batch({"image": label, "label": label, "contoured": torch.ones(2, 3, dtype=torch.bool)}, "cpu")[1]
    return torch.randn(2, 3, 4, 6, 8, requires_grad=True), target


def test_the_losses_are_monai_s_on_the_annotated_half(batch):
    (logits, target), half = batch, batch[1].label[..., :4]
    theirs = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    torch.testing.assert_close(DiceCrossEntropy()(logits, target), theirs(logits[..., :4], half) - 1)
    maps, truth = logits[:, :2, ..., :4], torch.cat([half > 0, half == 2], 1).float()
    expected = F.binary_cross_entropy_with_logits(maps, truth) + DiceLoss(sigmoid=True, batch=True)(maps, truth) - 1
    torch.testing.assert_close(RegionDiceCrossEntropy([[1, 2], [2]])(logits[:, :2], target), expected)


@pytest.mark.parametrize("loss", [DiceCrossEntropy(), DiceCELoss(to_onehot_y=True, softmax=True)])
def test_no_head_gets_a_gradient_there_from_any_loss(batch, loss):
    outputs = [batch[0], torch.randn(2, 3, 2, 3, 4, requires_grad=True)]
    for_any_batch(DeepSupervision(loss, [1, 0.5]))(outputs, batch[1]).backward()
    for gradient in (output.grad for output in outputs):
        known, ignored = gradient.chunk(2, dim=-1)
        assert known.all() and not ignored.any()


def test_a_batch_that_is_all_ignored_teaches_nothing(batch):
    batch[1].label.fill_(IGNORED)
    (loss := DiceCrossEntropy()(*batch)).backward()
    assert loss.isfinite() and not batch[0].grad.any()


def test_score_leaves_it_out_of_both_sides(tmp_path, capsys):
    data, found = write(tmp_path / "data", 1), np.roll(blobs(0)[1], 1, axis=0)
    found[:3, :3, 12:] = 1
    save(tmp_path / "pred" / "p0.nii.gz", found)
    assert main(["score", str(tmp_path / "pred"), str(data), str(tmp_path / "out")]) == 0
    table = rows(tmp_path / "out" / "cases.csv")
    expected = [dice(found[:, :, :9] == value, blobs(0)[1][:, :, :9] == value) for value in (1, 2)]
    assert [float(row["dice"]) for row in table] == pytest.approx(expected, abs=1e-5)
    assert [float(row["hd95_mm"]) for row in table] == [1.5, 1.5]
    assert "ignore label" in capsys.readouterr().err


@pytest.mark.slow
def test_organs_are_found_where_nobody_drew_them(tmp_path, capsys):
    data, small = write(tmp_path / "data", 5), {"_target_": "torch.nn.Conv3d", "in_channels": 1, "kernel_size": 1}
    # This network sees one voxel, so it would be torn if half of each organ were taught as background.
    own = {"network_def": small | {"out_channels": "$@plan.out_channels"}, "learning_rate": 0.5, "augment": 0}
    bundle = train("conv", data, tmp_path / "run", max_steps=100, **own)
    assert record(bundle)["plan"]["label_values"] == [1, 2] and record(bundle)["data"]["volume_range_ml"] == {}
    assert "| Ignore label |" in (bundle / "docs" / "README.md").read_text()
    stock = {"validate#key_metric": {"stock": {"_target_": "MeanDice", "include_background": False}}}
    scores = evaluate(bundle, data, tmp_path / "scores", **stock)
    said = re.search(r"^stock: (.*)", capsys.readouterr().err, re.M)[1]
    assert float(said) == pytest.approx(np.mean([float(row["dice"]) for row in scores]), abs=1e-3)
    mask = tmp_path / "scores" / "predictions" / f"{scores[0]['case']}.nii.gz"
    found, truth = load(predict(bundle, data, tmp_path / "masks") / mask.name), blobs(int(mask.name[1]))[1]
    assert dice(found == 1, truth == 1) > 0.98
    assert float(scores[0]["dice"]) == pytest.approx(dice(found[:, :, :9] == 1, truth[:, :, :9] == 1), abs=1e-5)
    assert record(bundle)["validation"]["ball"]["dice"] == pytest.approx(float(scores[0]["dice"]), abs=1e-4)
    assert main(["score", str(mask), str(data), str(tmp_path / "again")]) == 0
    assert rows(tmp_path / "again" / "cases.csv") == scores

    items = [{"image": str(data / "imagesTr" / "p0_0000.nii.gz"), "label": str(data / "labelsTr" / "p0.nii.gz")}]
    with pytest.raises(VoxmixError, match='"ignore_label": 3'):
        train("conv", data, tmp_path / "listed", **{"train#dataset#data": items})


@pytest.mark.slow
def test_the_reports_of_a_study_and_of_all_folds_say_so(tmp_path):
    data, small = write(tmp_path / "data", 5), {"preset": "cpu", "patch_size": [16] * 3, "max_steps": 1, **NARROW}
    content = {"dataset": str(data), "test": 0.4, "arms": ["conv"], "seeds": [0], "metrics": ["dice"], "train": small}
    (file := tmp_path / "study.json").write_text(json.dumps(content))
    assert main(["study", str(file), str(tmp_path / "study")]) == 0
    assert "2 case(s) have voxels with the ignore label" in (tmp_path / "study" / "report.html").read_text()
    (page,) = train("conv", data, tmp_path / "folds", fold="each", **small).glob("*/report.html")
    assert "5 case(s) have voxels with the ignore label" in page.read_text()
