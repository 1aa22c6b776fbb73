import pytest
import torch
from monai.networks import nets
from monai.networks.nets.mednext import create_mednext

from voxmix.errors import VoxmixError
from voxmix.nets.published import MedNeXt, SegResNet

both = pytest.mark.parametrize("kind", [MedNeXt, SegResNet])


def shapes(network):
    return {name: weight.shape for name, weight in network.state_dict().items()}


@pytest.mark.parametrize(("size", "depth"), [("S", 2), ("M", 4), ("L", 8)])
def test_mednexts_depths_are_monais_sizes(size, depth):
    with torch.device("meta"):
        assert shapes(MedNeXt(depth=depth)) == shapes(create_mednext(size, out_channels=4, deep_supervision=True))


@pytest.mark.slow
@both
@pytest.mark.parametrize("patch", [(16, 16, 32), (1, 32, 32)])
def test_each_head_equals_monais(kind, patch):
    torch.manual_seed(0)
    dims, image = 2 if patch[0] == 1 else 3, torch.randn(2, 1, *patch)
    if kind is MedNeXt:
        ours = MedNeXt(patch_size=patch, width=2, depth=2)
        theirs = nets.MedNeXt(dims, 2, 1, 4, kernel_size=3, deep_supervision=True, use_residual_connection=True)
    else:
        ours = SegResNet(patch_size=patch, width=2)
        theirs = nets.SegResNetDS(dims, 2, 1, 4, norm="instance", blocks_down=(1, 2, 2, 4, 4), dsdepth=4)
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        expected = theirs(image.squeeze(2))[:4]
        for found, head in zip([*ours(image), ours.eval()(image)], [*expected, expected[0]], strict=True):
            assert torch.allclose(found.squeeze(2), head, atol=1e-5)


@pytest.mark.slow
@both
@pytest.mark.parametrize("patch", [(16, 16, 16), (1, 16, 16)])
def test_a_small_input_trains_every_parameter_alike_with_checkpointing(kind, patch):
    gradients = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        network = kind(in_channels=2, patch_size=patch, width=2, depth=1, checkpointing=checkpointing)
        heads = network(torch.randn(1, 2, 3, 9, 11))
        assert heads[0].shape == (1, 4, 3, 9, 11)
        sum(head.square().mean() for head in heads).backward()
        gradients.append(torch.cat([one.grad.flatten() for one in network.parameters() if one.requires_grad]))
    assert torch.allclose(*gradients, atol=1e-5)


def test_mednext_names_its_depths():
    with pytest.raises(VoxmixError, match="Give 2, 4 or 8"):
        MedNeXt(depth=3)
