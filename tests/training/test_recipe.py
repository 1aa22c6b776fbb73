import resource

import pytest
import torch
from monai.bundle import ConfigWorkflow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import BUNDLES, TINY, flags, python, record, train
from voxmix.errors import VoxmixError
from voxmix.training import schedule


def workflow(name, **settings):
    flow = ConfigWorkflow(str(BUNDLES / name / "configs" / "train.json"), **settings)
    flow.initialize()
    return flow


def test_the_default_is_the_published_recipe():
    flow = workflow("transformer", embed_width=12, width=12)
    trainer, steps = flow.trainer, flow.train_preprocessing.transforms
    group = trainer.optimizer.param_groups[0]
    assert isinstance(trainer.optimizer, torch.optim.AdamW)
    assert (group["lr"], group["betas"], group["eps"], group["weight_decay"]) == (1e-5, (0.9, 0.999), 1e-7, 3e-5)
    assert (trainer.state.max_epochs, trainer.state.epoch_length, flow.train_dataset.batch_size) == (500, 250, 4)
    assert flow.train_handlers[0].max_norm == 12
    assert (steps[0].rotate_prob, steps[0].degrees, steps[0].scale_prob, steps[0].order) == (0.2, 30, 0.2, 3)
    assert [step.prob for step in steps[1:]] == [0.1, 0.1, 0.15, 0.15, 0.125, 0.1, 0.3, 0.5]


def test_the_baseline_has_its_own_optimiser():
    optimizer = workflow("unet", width=2).trainer.optimizer
    assert isinstance(optimizer, torch.optim.SGD)
    assert [optimizer.defaults[key] for key in ("lr", "momentum", "nesterov")] == [1e-2, 0.99, True]


@pytest.mark.slow
def test_the_rate_falls_polynomially_once_an_epoch(data, tmp_path):
    settings = {"max_steps": None, "max_epochs": 4, "steps_per_epoch": 2, "warmup": 0, "decay_per_epoch": True}
    history = record(train("conv", data, tmp_path, learning_rate=0.01, **settings))["history"]
    assert [entry["step"] for entry in history] == [2, 4, 6, 8]
    assert [entry["learning_rate"] for entry in history] == pytest.approx([0.01 * (1 - e / 4) ** 0.9 for e in range(4)])


def test_gradients_are_clipped(data, tmp_path):
    trainer = workflow(
        "conv", dataset_dir=str(data), output_dir=str(tmp_path), max_steps=1, clip_norm=1e-3, **TINY
    ).trainer
    trainer.run()
    norm = torch.cat([parameter.grad.flatten() for parameter in trainer.network.parameters()]).norm()
    assert norm.item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.slow
def test_a_time_limit_ends_the_run_with_the_rate_run_down(data, tmp_path, monkeypatch):
    class Clock:  # every look at it takes a second
        now = 0

        def monotonic(self):
            self.now += 1
            return self.now

        def thread_time(self):
            return 0

    monkeypatch.setattr(schedule, "time", Clock())
    result = record(train("conv", data, tmp_path, max_steps=None, max_minutes=3, learning_rate=0.01))
    assert result["steps"] > 20
    assert 2.7 < result["minutes"] <= 3
    assert result["history"][-1]["learning_rate"] < 0.001


def test_a_non_finite_loss_stops_the_run_and_names_the_cases(data, tmp_path):
    with pytest.raises(VoxmixError, match=r"not finite at step \d+, on the cases smith\d"):
        train("conv", data, tmp_path, learning_rate=1e6, max_steps=200, warmup=0, steps_per_epoch=200)
    assert not list(tmp_path.rglob("*.pt"))


def test_tensorboard_holds_the_learning_curve(trained):
    scalars = EventAccumulator(str(trained / "logs")).Reload().Scalars("val_dice")
    history = record(trained)["history"]
    assert [event.step for event in scalars] == [entry["step"] for entry in history]
    assert [event.value for event in scalars] == pytest.approx([entry["val_dice"] for entry in history])
    assert history[-1]["val_dice"] > 0.9
    assert (trained / "docs" / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_full_size_transformer_takes_a_step_on_a_real_pelvis(shared, tmp_path):
    for folder, name in (("images", "cropped_image"), ("labels", "cropped_label")):
        (tmp_path / "data" / folder).mkdir(parents=True)
        (tmp_path / "data" / folder / "pelvis.nii.gz").symlink_to(shared / "data" / "pelvis_ct" / f"{name}.nii.gz")
    settings = {"fold": "all", "batch_size": 1, "max_steps": 1, "num_workers": 0}
    flow = workflow("transformer", dataset_dir=str(tmp_path / "data"), output_dir=str(tmp_path / "run"), **settings)
    before = flow.network_def.embed.conv1.weight.clone()
    flow.trainer.run()
    assert flow.trainer.state.output["image"].shape == (1, 1, 64, 128, 128)
    # AdamW's first step moves every weight by the learning rate.
    assert (flow.network_def.embed.conv1.weight - before).abs().median().item() == pytest.approx(1e-5, rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"amp_dtype": "bfloat16"}, {"compile": True}, {"checkpointing": True}])
def test_mixed_precision_learns(data, tmp_path, settings):
    result = record(train("transformer", data, tmp_path, max_steps=300, device="cuda:0", amp=True, **settings))
    assert "CPU" not in result["hardware"]
    assert min(organ["dice"] for organ in result["validation"].values()) > 0.85


@pytest.mark.slow
def test_a_patch_too_large_for_the_memory_gives_one_line(data, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)

    settings = flags(preset="cpu", patch_size=[1024] * 3, max_steps=1)
    done = python("-m", "voxmix", "train", "conv", data, tmp_path, *settings, preexec_fn=limit)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].endswith("Lower --batch_size or --patch_size.")
    assert "Traceback" not in done.stderr
