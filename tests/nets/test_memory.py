import itertools

import pytest
import torch
from monai.networks.nets import SegResNet
from torch import nn
from torch.profiler import ProfilerActivity, profile

from voxmix.nets import BaselineUNet, MixerUNet
from voxmix.nets.memory import step_memory
from voxmix.training.losses import DeepSupervision, DiceCrossEntropy

SHAPE = (2, 1, 16, 32, 32)
SMALL = {"embed_width": 32, "width": 32, "heads": 2, "stages": 2, "depth": 1}
NETWORKS = {
    "conv": lambda: MixerUNet(mixer="conv", **SMALL),
    "attention": lambda: MixerUNet(mixer="attention", **SMALL),
    "checkpointed": lambda: MixerUNet(mixer="attention", checkpointing=True, **SMALL),
    "unet": lambda: BaselineUNet(width=16, stages=3),
    "foreign": lambda: SegResNet(init_filters=16, blocks_down=(1, 1), blocks_up=(1,), out_channels=14),
}


def allocated(network):
    """The peak of a real step, from the allocator's own records."""
    loss = DeepSupervision(DiceCrossEntropy(), [1.0])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as records:
        image, label = torch.randn(SHAPE), torch.zeros(SHAPE, dtype=torch.uint8)
        outputs = network(image)
        loss(outputs, label).backward()
    events = [event for event in records.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes)) + 3 * sum(weight.nbytes for weight in network.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_the_estimate_is_near_a_real_step(name):
    network = NETWORKS[name]()
    assert step_memory(network, SHAPE, "cpu") == pytest.approx(allocated(network), rel=0.15)


def test_the_network_and_the_random_state_are_left_alone():
    network = nn.Sequential(nn.Conv3d(1, 4, 1), nn.BatchNorm3d(4), nn.Dropout()).eval()
    state = torch.get_rng_state()
    assert step_memory(network, (64, 1, 1024, 1024, 1024), "cuda") > 2**40
    assert not network.training and network[0].weight.grad is None and network[1].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())


def test_only_trained_weights_have_gradients_and_optimiser_state():
    network = nn.Sequential(nn.Conv3d(1, 2, 1), nn.Conv3d(2, 2, 1))
    network.register_parameter("large", nn.Parameter(torch.empty(10**6, device="meta")))
    assert step_memory(network, (1, 1, 1, 1, 1), "cpu", optimizer_states=1) == pytest.approx(8e6, rel=1e-3)
    network.large.requires_grad = False
    assert step_memory(network, (1, 1, 1, 1, 1), "cpu") == pytest.approx(4e6, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["checkpointed", "unet"])
def test_mixed_precision_saves_memory_on_a_gpu_alone(name):
    with torch.device("meta"):
        network = NETWORKS[name]()
    gpu, cpu = ([step_memory(network, SHAPE, kind, amp) for amp in (False, True)] for kind in ("cuda", "cpu"))
    assert 0.5 * gpu[0] < gpu[1] < gpu[0] and cpu[0] == cpu[1]
