"""MONAI's own parts in place of ours."""

import json
import sys

import monai.bundle
import pytest
import torch
from monai.losses import DiceCELoss

from helpers import (
    BUNDLES,
    NARROW,
    TINY,
    evaluate,
    flags,
    load,
    make_dataset,
    predict,
    record,
    same_weights,
    save,
    stopped_at_first_checkpoint,
    train,
)
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.training.losses import PartialLabels, for_any_batch

STEP = {"_target_": "torch.optim.lr_scheduler.StepLR", "optimizer": "@optimizer", "step_size": 1, "gamma": 0.5}
FOCAL = {"_target_": "DiceFocalLoss", "to_onehot_y": True, "softmax": True}
CHANNELS = {"in_channels": "$@plan.in_channels", "out_channels": "$@plan.out_channels"}
SPY = """
import torch
from torch import nn

seen = []

class Net(nn.Conv3d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3, padding=1)

    def forward(self, image):
        if self.training:
            seen.append(image.detach().as_subclass(torch.Tensor).clone())
        logits = super().forward(image)
        return [logits, logits[..., ::2, ::2, ::2]]
"""


def card(run):
    return (run / "docs" / "README.md").read_text()


@pytest.fixture
def spy(own_code):
    """A network that returns a list also when it predicts, and keeps its training batches."""
    own_code("spy", SPY)
    return {"network_def": {"_target_": "spy.Net", **CHANNELS}}


@pytest.mark.slow
def test_a_stock_scheduler_sets_the_rate_and_resumes(data, tmp_path):
    settings = NARROW | {"steps_per_epoch": 2, "max_steps": 8, "checkpoint_minutes": 0, "fold": "all"}
    settings["+train#handlers"] = [{"_target_": "LrScheduleHandler", "lr_scheduler": STEP, "print_lr": False}]
    run = train("conv", data, tmp_path / "run", **settings)
    assert [entry["learning_rate"] for entry in record(run)["history"]] == pytest.approx(
        [3e-3 / 2**n for n in range(4)]
    )
    assert "StepLR(" in card(run)
    for _ in range(4):
        with stopped_at_first_checkpoint():
            train("conv", data, tmp_path / "stopped", **settings)
    assert same_weights(run, train("conv", data, tmp_path / "stopped", **settings))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["loss", "loss#loss"])
def test_a_stock_loss_trains_on_partly_contoured_cases(tmp_path, where):
    data = make_dataset(tmp_path / "data", 5)
    (data / "cases.csv").write_text(
        "case,not_contoured\n" + "".join(f"smith{n},{'cube' * (n % 2)}\n" for n in range(5))
    )
    for n in (1, 3):
        path = data / "labelsTr" / f"smith{n}.nii.gz"
        save(path, load(path) % 2)
    run = train("conv", data, tmp_path / "run", steps_per_epoch=3, **NARROW, **{where: FOCAL})
    assert record(run)["history"][0]["val_loss"] > 0
    assert "DiceFocalLoss(" in card(run)


def test_a_stock_loss_does_not_punish_finding_an_undrawn_organ():
    truth = torch.arange(3).repeat(9).view(1, 1, 3, 3, 3)
    logits = 30.0 * torch.nn.functional.one_hot(truth[:, 0]).movedim(-1, 1)
    loss = for_any_batch(DiceCELoss(to_onehot_y=True, softmax=True))
    assert loss(logits, truth % 2) > 0.3
    assert loss(logits, PartialLabels(truth % 2, torch.tensor([[True, True, False]]))) == pytest.approx(0, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crop", "batch"),
    [
        ({"_target_": "RandCropByPosNegLabeld", "label_key": "label", "spatial_size": [16] * 3, "num_samples": 2}, 4),
        ({"_target_": "RandSpatialCropd", "roi_size": "$@plan.patch_size"}, 2),
    ],
)
def test_a_stock_crop_gives_fresh_and_repeatable_patches(data, tmp_path, spy, crop, batch):
    for name in ("one", "two"):
        run = train(
            "conv",
            data,
            tmp_path / name,
            **spy,
            **{"train#preprocessing#transforms#0": crop | {"keys": ["image", "label"]}},
        )
    seen = torch.stack(sys.modules["spy"].seen)
    assert seen.shape == (6, batch, 1, 16, 16, 16)
    assert torch.equal(seen[:3], seen[3:])
    assert len(seen[:3].flatten(0, 1).unique(dim=0)) == 3 * batch
    assert f"batch_size {batch}" in card(run)


@pytest.mark.slow
def test_a_stock_loader_gives_the_same_stream_as_ours(data, tmp_path):
    loader = {"_target_": "DataLoader", "dataset": "@train#dataset", "batch_size": 3, "shuffle": True}
    settings = NARROW | {"steps_per_epoch": 2, "max_steps": 5}
    stock = train("conv", data, tmp_path / "stock", **settings, **{"train#dataloader": loader})
    assert same_weights(stock, train("conv", data, tmp_path / "ours", batch_size=3, **settings))


@pytest.mark.slow
def test_a_stock_key_metric_agrees_with_our_dice(trained, data, tmp_path, capsys):
    dice = {"_target_": "MeanDice", "include_background": False}
    dice["output_transform"] = "$monai.handlers.from_engine(['pred', 'label'])"
    change = {"validate#key_metric": {"stock": dice}}
    run = train("conv", data, tmp_path / "run", pretrained=trained, **change)
    ours = sum(organ["dice"] for organ in record(run)["validation"].values()) / 2
    assert 0.5 < ours == pytest.approx(record(run)["data"]["metrics"]["stock"], abs=1e-3)
    assert len(evaluate(run, data, tmp_path / "scores")) == 4
    assert f"stock: {ours:.2f}"[:-1] in capsys.readouterr().err


@pytest.mark.slow
def test_a_setting_s_id_gives_its_value(data, tmp_path):
    own = {"optimizer": {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": "@learning_rate"}}
    assert record(train("conv", data, tmp_path / "preset", **NARROW, **own))["built"]["learning_rate"] == 3e-3
    given = train("conv", data, tmp_path / "given", learning_rate="1e-2", weight_decay="$@learning_rate / 10", **NARROW)
    assert [record(given)["built"][name] for name in ("learning_rate", "weight_decay")] == [1e-2, 1e-3]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["monai", "voxmix"])
def test_mlflow_gets_the_settings_the_loss_and_the_dice(data, tmp_path, monkeypatch, command):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    uri, run = f"sqlite:///{tmp_path / 'runs.db'}", tmp_path / "run"
    settings = TINY | NARROW | {"max_steps": 4, "steps_per_epoch": 2, "tracking": "mlflow", "tracking_uri": uri}
    if command == "monai":
        config = str(BUNDLES / "conv" / "configs" / "train.json")
        monai.bundle.run(config_file=config, dataset_dir=str(data), output_dir=str(run), **settings)
    else:
        assert main(["train", "conv", str(data), str(run), *flags(**settings)]) == 0
    client = mlflow.MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name("monai_experiment").experiment_id])
    assert (found.info.status, found.data.params["learning_rate"], found.data.params["mixer"]) == (
        "FINISHED",
        "0.003",
        "conv",
    )
    losses = [one.value for one in client.get_metric_history(found.info.run_id, "train_loss")]
    assert sum(losses[2:]) / 2 == pytest.approx(record(run)["history"][1]["loss"], abs=1e-5)
    dice = sum(organ["dice"] for organ in record(run)["validation"].values()) / 2
    assert found.data.metrics["val_mean_dice"] == pytest.approx(dice, abs=1e-3)
    assert "sqlite" not in (run / "configs" / "train.json").read_text()
    assert same_weights(run, train("conv", data, tmp_path / "plain", max_steps=4, steps_per_epoch=2, **NARROW))


@pytest.mark.slow
def test_a_network_that_always_returns_a_list_trains_validates_and_predicts(data, tmp_path, spy):
    run = train("conv", data, tmp_path / "run", steps_per_epoch=3, **spy)
    assert record(run)["data"]["validated"] == 2
    assert load(predict(run, data, tmp_path / "masks") / "smith0.nii.gz").shape == (20, 22, 18)
    assert "| Network | Net(in_channels=1, out_channels=3) |" in card(run)
    assert "embed_width" not in card(run)


@pytest.mark.slow
def test_the_automatic_patch_suits_a_network_that_needs_multiples_of_16(data, tmp_path):
    network = {"_target_": "MedNeXt", "init_filters": 4, "blocks_down": [1] * 4, "blocks_up": [1] * 4, **CHANNELS}
    settings = {"network_def": network | {"kernel_size": 3}, "max_steps": 1, "fold": "all", "patch_size": "auto"}
    patch = record(train("conv", data, tmp_path / "run", **settings))["plan"]["patch_size"]
    assert [side % 16 for side in patch] == [0, 0, 0]
    with pytest.raises(VoxmixError, match=r"on a patch of 24×24×24, the network fails(?s:.*)--patch_size"):
        train("conv", data, tmp_path / "given", **settings | {"patch_size": [24] * 3})


@pytest.mark.slow
def test_the_card_gives_the_rate_that_ran_and_an_idle_setting_is_named(data, tmp_path, capsys):
    run = train("conv", data, tmp_path / "run", learning_rate=0.1, **NARROW, **{"optimizer#lr": 0.25})
    assert "learning_rate 0.25" in card(run)
    assert "warning: learning_rate will have no effect" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"train#dataset": {"_target_": "CacheDataset", "data": "$@cases.training"}}, "cannot be a CacheDataset"),
        ({"network_def#out_channels": 7}, "gives 7 maps"),
        ({"loss": {"_target_": "DiceLoss"}}, "to_onehot_y"),
        ({"loss": FOCAL | {"reduction": "none", "_target_": "DiceLoss"}}, "reduction"),
        ({"validate#inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 16]}}, "the validation fails"),
    ],
)
def test_an_override_that_cannot_work_is_refused_before_the_first_step(data, tmp_path, change, reason):
    with pytest.raises(VoxmixError, match=reason):
        train("conv", data, tmp_path, checkpoint_minutes=0, background_logit=0, **NARROW, **change)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_building_a_config_changes_no_global_state():
    before = sys.excepthook
    parser = monai.bundle.ConfigParser(json.loads((BUNDLES / "conv" / "configs" / "train.json").read_text()))
    parser.update({"preset": "cpu"})
    parser.get_parsed_content("train#trainer")
    assert sys.excepthook is before
    assert sys.excepthook.__module__ != "voxmix.errors"
