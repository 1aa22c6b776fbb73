import pytest
import torch

from voxmix.errors import VoxmixError
from voxmix.nets import PlannedUNet
from voxmix.nets.unets.nnunet import topology
from voxmix.training.transfer import freeze_encoder

STRIDES, KERNELS = topology([3, 1, 1], [16, 32, 32])
both = pytest.mark.parametrize("residual", [False, True])


def small(**changes):
    torch.manual_seed(0)
    arguments = {"in_channels": 2, "out_channels": 3, "width": 2, "strides": STRIDES, "kernels": KERNELS}
    return PlannedUNet(**arguments | changes)


def test_a_slice_stays_flat_whatever_its_spacing():
    assert topology([0.1, 1, 1], [1, 16, 16]) == ([[1, 1, 1], [1, 2, 2], [1, 2, 2]], [[1, 3, 3]] * 3)


@pytest.mark.slow
@both
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 19, 9)])
def test_any_size_works_also_in_torchscript(residual, shape):
    network, image = small(residual=residual), torch.randn(1, 2, *shape)
    halved = (shape[0], *((side + 1) // 2 for side in shape[1:]))
    assert [head.shape[2:] for head in network(image)] == [shape, halved]
    assert [level.shape[-1] for level in network.encode(image)] == network.encoder_widths
    assert torch.allclose(torch.jit.script(network.eval())(image), network(image), atol=1e-5)


@both
@pytest.mark.parametrize("frozen", [False, True])
def test_every_trainable_parameter_gets_the_same_gradient_with_checkpointing(residual, frozen):
    gradients = []
    for checkpointing in (False, True):
        network = small(residual=residual, checkpointing=checkpointing)
        if frozen:
            freeze_encoder(network)
        sum(head.square().mean() for head in network(torch.randn(2, 2, 8, 16, 16))).backward()
        gradients.append(torch.cat([one.grad.flatten() for one in network.parameters() if one.requires_grad]))
    assert torch.allclose(*gradients, atol=1e-6)


@pytest.mark.parametrize(
    "fault",
    [
        {"strides": STRIDES[1:]},
        {"kernels": KERNELS[1:]},
        {"kernels": [[2, 3, 3]] * 4},
        {"width": [2]},
        {"blocks": [0] * 4},
    ],
)
def test_stages_that_do_not_fit_together_are_refused(fault):
    with pytest.raises(VoxmixError, match=f"cannot have (the )?{next(iter(fault))}"):
        small(**fault)
