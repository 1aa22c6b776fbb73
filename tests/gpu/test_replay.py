"""A step that is replayed from CUDA graphs against one whose kernels are launched one by one."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn

from helpers import NARROW, record, stopped_at_first_checkpoint, train
from voxmix.bundle.launch import open_workflow
from voxmix.nets.outputs import heads
from voxmix.training.replay import ReplayedFunction, ReplayedNetwork
from voxmix.training.step import orthogonalised
from voxmix.zoo.networks import SEGMENTERS

pytestmark = pytest.mark.gpu


@pytest.fixture
def replays():
    replay = torch.cuda.CUDAGraph.replay
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as spy:
        yield spy


def passes(call, image, seed, amp=False):
    torch.manual_seed(seed)
    with torch.autocast("cuda", enabled=amp):
        logits = heads(call(image))
    (1024 * sum((head.float() - 1).square().mean() for head in logits)).backward()
    return logits[0].detach().float()


def gradient(network):
    return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.grad is not None])


def assert_near(found, expected, share=1e-2):
    assert (found - expected).norm() <= share * expected.norm()


@pytest.mark.parametrize("name", SEGMENTERS)
def test_replayed_passes_follow_the_image_the_weights_and_the_seed(name, data, replays, capsys):
    workflow = open_workflow(name, "training", {"preset": "cpu", "dataset_dir": data})
    plan, plain = workflow.get("plan"), workflow.get("network_def").cuda()
    replayed = ReplayedNetwork(twin := copy.deepcopy(plain))
    for step in range(5):
        image = torch.randn(2, 1, *plan.patch_size, device="cuda")
        assert_near(passes(replayed, image, step, amp=True), passes(plain, image, step, amp=True))
        assert_near(gradient(twin), gradient(plain))
        for network in (plain, twin):
            network.zero_grad()
            with torch.no_grad():
                torch._foreach_mul_([*network.parameters()], 0.9)
    torch.testing.assert_close(twin.state_dict(), plain.state_dict(), rtol=1e-2, atol=1e-3)
    assert "warning" not in capsys.readouterr().err and replays.call_count == 2 * 3


def small(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), *more, nn.Linear(4, 2)).cuda()


CHANGES = {
    "frozen": lambda network: network[0].requires_grad_(False),
    "evaluating": lambda network: network[1].eval(),
    "hooked": lambda network: network[0].register_forward_hook(lambda layer, given, output: output.square()),
    "accumulating": lambda network: None,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_recording_takes_effect(change, replays):
    plain, replayed = small(), ReplayedNetwork(twin := small())
    for step, image in enumerate(torch.randn(6, 8, 4, device="cuda")):
        for network in (plain, twin):
            if step == 4:
                CHANGES[change](network)
            if step < 4 or change != "accumulating":
                network.zero_grad()
        torch.testing.assert_close(passes(replayed, image, step), passes(plain, image, step))
        torch.testing.assert_close(gradient(twin), gradient(plain))
    assert replays.call_count == 2 * 2


def test_a_network_that_cannot_be_recorded_trains_as_it_is(capsys):
    class Reading(nn.Module):
        def forward(self, x):
            return x / x.max().item()

    plain, replayed = small(Reading()), ReplayedNetwork(twin := small(Reading()))
    for step, image in enumerate(torch.randn(5, 8, 4, device="cuda")):
        torch.testing.assert_close(passes(replayed, image, step), passes(plain, image, step))
        torch.testing.assert_close(gradient(twin), gradient(plain))
        plain.zero_grad(), twin.zero_grad()
    assert capsys.readouterr().err.count("without a CUDA graph") == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_muon_s_replayed_iteration_follows_its_matrices(replays):
    replayed = ReplayedFunction(orthogonalised)
    for shapes in [[(16, 72), (72, 16), (32, 32)]] * 5 + [[(8, 9)]]:
        matrices = [torch.randn(shape, device="cuda") for shape in shapes]
        torch.testing.assert_close(replayed(matrices), orthogonalised(matrices))
    assert replays.call_count == 3


def test_a_replayed_run_resumes_and_learns_as_a_plain_one(data, tmp_path, replays):
    settings = NARROW | {"max_steps": 40, "steps_per_epoch": 10, "amp": False, "muon": True, "checkpoint_minutes": 0}
    plain = train("conv", data, tmp_path / "plain", checkpointing=True, **settings)
    assert not replays.called
    with stopped_at_first_checkpoint():
        train("conv", data, tmp_path / "replayed", **settings)
    replayed = train("conv", data, tmp_path / "replayed", **settings)
    assert replays.call_count == 3 * (40 - 1 - 2)
    for found, expected in zip(record(replayed)["history"], record(plain)["history"], strict=True):
        assert found == pytest.approx(expected, abs=0.02)
