from functools import partial

import pytest
import torch

from voxmix.errors import VoxmixError
from voxmix.nets import MIXERS, BaselineUNet, MixerUNet

SMALL = {"embed_width": 8, "width": 8, "heads": 2, "stages": 2, "drop_path": 0.5}
NETWORKS = {
    **{mixer: partial(MixerUNet, mixer=mixer, **SMALL) for mixer in MIXERS},
    "unet": partial(BaselineUNet, width=2, stages=3),
}


def step(build):
    """The gradients, the number of values kept for the backward pass, and the next random number."""
    torch.manual_seed(0)
    network, kept = build(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        outputs = network(torch.randn(3, 1, 12, 24, 24))
    sum(logits.square().mean() for logits in outputs).backward()
    return {name: parameter.grad for name, parameter in network.named_parameters()}, sum(kept), torch.rand(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_checkpointing_keeps_less_and_gives_the_same_gradients(name):
    expected, kept_without, next_without = step(NETWORKS[name])
    found, kept, next_with = step(partial(NETWORKS[name], checkpointing=True))
    torch.testing.assert_close(found, expected)
    assert kept < kept_without / 2
    assert next_with == next_without


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "unet"])
def test_a_network_with_checkpointing_can_be_scripted(name):
    network, image = NETWORKS[name](checkpointing=True).eval(), torch.randn(1, 1, 8, 16, 24)
    torch.testing.assert_close(torch.jit.script(network)(image), network(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["attention", "unet"])
def test_checkpointing_may_be_given_as_text(name):
    assert step(partial(NETWORKS[name], checkpointing="false"))[1] == step(NETWORKS[name])[1]
    with pytest.raises(VoxmixError, match="checkpointing is 'often'"):
        NETWORKS[name](checkpointing="often")
