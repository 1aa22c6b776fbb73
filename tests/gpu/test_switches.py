"""What matters on a GPU or a cluster, and can be seen without one."""

import os
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine
from monai.engines import IterationEvents
from torch.backends import cuda, cudnn

from voxmix.nets.cost import time_forward
from voxmix.nets.memory import step_memory
from voxmix.nets.published.parts import InstanceNorm
from voxmix.study import worker as train_and_test
from voxmix.study.task import read_stored
from voxmix.transforms.patches import PatchDataset, PatchLoader


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("variables", "workers"), [({}, 6), ({"LOCAL_WORLD_SIZE": "2"}, 3), ({"VOXMIX_CORES": "2"}, 2)]
)
def test_workers_keep_to_their_share_of_the_allowed_cores(monkeypatch, variables, workers):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert PatchLoader(PatchDataset([], None, [], 1, 0, 0), num_workers=8)._loader(iter([])).num_workers == workers


def test_the_step_time_of_a_study_includes_rare_waits_but_not_the_start(monkeypatch, tmp_path):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(train_and_test, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def step(engine, seconds):
        clock.now += seconds
        engine.fire_event(IterationEvents.MODEL_COMPLETED)

    engine, task = Engine(step), SimpleNamespace(steps=7, progress=tmp_path / "progress.json")
    engine.register_events(*IterationEvents)
    train_and_test._Meter(task).attach(engine)
    engine.run([100, 20, 50, 1, 1, 9, 1])
    assert read_stored(task.progress)["step_seconds"] == 3


def test_timings_give_tf32_to_no_network_and_leave_the_switches_as_they_were():
    def switches():
        return cudnn.benchmark, cudnn.allow_tf32, cuda.matmul.allow_tf32

    network, seen, before = torch.nn.Identity(), set(), switches()
    network.register_forward_hook(lambda *_: seen.add(switches()))
    time_forward(network, [1], torch.device("cpu"))
    assert seen == {(True, False, False)} and switches() == before


def test_instance_norm_stays_in_16_bits_like_that_of_torch():
    x = torch.randn(2, 4, 4, 4, 4).bfloat16()
    torch.testing.assert_close(InstanceNorm(4, affine=True)(x).float(), InstanceNorm(4)(x.float()), atol=0.02, rtol=0)
    ours, theirs = (
        step_memory(
            torch.nn.Sequential(torch.nn.Conv3d(1, 32, 1), norm, torch.nn.Conv3d(32, 2, 1)), [2, 1, 64, 64, 64], "cuda"
        )
        for norm in (InstanceNorm(32), torch.nn.InstanceNorm3d(32))
    )
    assert ours == theirs
