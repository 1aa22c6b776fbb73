import math

import pytest
import torch
from monai.networks.nets import DynUNet

from voxmix.errors import VoxmixError
from voxmix.nets import MIXERS, BaselineUNet, MixerUNet, Site
from voxmix.nets.layers import DropPath, Expand
from voxmix.nets.mixer.attention import WindowAttention, relative_index
from voxmix.nets.mixer.blocks import ReferenceSinusoid, SinusoidPosition

SMALL = {"embed_width": 8, "width": 8, "heads": 2}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(17, 30, 45), (4, 64, 64), (1, 1, 1)])
@pytest.mark.parametrize("kind", [*MIXERS, "learned", "sinusoid", "unet"])
def test_a_network_takes_an_input_of_any_size(kind, shape):
    option = {"mixer" if kind in MIXERS else "position": kind}
    network = BaselineUNet(width=2) if kind == "unet" else MixerUNet(**SMALL, **option)
    image = torch.randn(2, 1, *shape)
    assert network.eval()(image).shape == (2, 5, *shape)
    full, half, *_ = network.train()(image)
    assert full.shape[2:] == shape
    assert half.shape[3:] == tuple(math.ceil(side / 2) for side in shape[1:])


@pytest.mark.parametrize("window", [2, 4, 8])
def test_each_offset_has_its_own_row_of_the_bias_table(window):
    index = relative_index(window)
    position = torch.cartesian_prod(*[torch.arange(window)] * 3)
    pairs = torch.cat([index.reshape(-1, 1), (position[:, None] - position[None]).reshape(-1, 3)], dim=1)
    assert len(index.unique()) == len(pairs.unique(dim=0)) == (2 * window - 1) ** 3


def test_a_smaller_window_uses_the_middle_of_the_table():
    large, small = (WindowAttention(Site(8, 2, window, relative_bias=True)) for window in (4, 2))
    torch.nn.init.normal_(large.bias_table)
    middle = large.bias_table.view(7, 7, 7, 2)[2:5, 2:5, 2:5].reshape(27, 2)
    small.load_state_dict(large.state_dict() | {"bias_table": middle})
    tokens = torch.randn(1, 2, 4, 6, 8)
    torch.testing.assert_close(large(tokens), small(tokens))


def test_samples_of_a_batch_do_not_mix():
    network, images = MixerUNet(**SMALL, stages=2).eval(), torch.randn(3, 1, 16, 32, 48)
    torch.testing.assert_close(network(images)[1:2], network(images[1:2]), atol=1e-4, rtol=0)


def test_sinusoid_follows_the_thesis_formula():
    encoding = SinusoidPosition()(torch.zeros(1, 5, 6, 7, 192))[0]
    position = (4, 2, 5)
    for axis in range(3):
        for i in (0, 7, 31):
            angle = position[axis] / 10000 ** (i / 32)
            pair = encoding[position][64 * axis + 2 * i :][:2]
            assert pair.tolist() == pytest.approx([math.sin(angle), math.cos(angle)], abs=1e-5)
    assert len(encoding.flatten(0, 2).unique(dim=0)) == 5 * 6 * 7


def test_reference_sinusoid_repeats_the_reference_fault():
    encoding = ReferenceSinusoid()(torch.zeros(1, 2, 2, 32, 192))[0]
    assert encoding[1, 0, 6, 50].item() == pytest.approx(math.sin(50 / 10000 ** (3 / 32)), abs=1e-4)
    assert encoding[0, 1, 7, 50].item() == pytest.approx(math.cos(50 / 10000 ** (3 / 32)), abs=1e-4)


def test_drop_path_rates_are_the_thesis_s():
    with torch.device("meta"):
        rates = [module.rate for module in MixerUNet().modules() if isinstance(module, DropPath)]
    assert rates == pytest.approx([0.2 * i / 7 for i in range(8)] + [0, 0.04, 0.08, 0.12, 0.16, 0.2])


def test_drop_path_drops_whole_samples_and_keeps_the_mean():
    torch.manual_seed(0)
    result = DropPath(0.25)(torch.ones(4000, 2, 1, 1, 2)).flatten(1)
    assert (result == result[:, :1]).all()
    assert (result == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert result.mean() == pytest.approx(1, abs=0.03)


def test_expand_is_a_transposed_convolution():
    layer, tokens = Expand(6, 5, (2, 4, 4)), torch.randn(2, 3, 2, 4, 6)
    expected = torch.nn.functional.conv_transpose3d(tokens.movedim(-1, 1), layer.weight, layer.bias, (2, 4, 4))
    torch.testing.assert_close(layer(tokens).movedim(-1, 1), expected)


def test_baseline_computes_what_dynunet_does():
    strides = [1, (1, 2, 2), 2, 2]
    ours = BaselineUNet(width=4, stages=4).eval()
    theirs = DynUNet(3, 1, 5, [(1, 3, 3), 3, 3, 3], strides, strides[1:], filters=[4, 8, 16, 32]).eval()
    parts = [theirs.input_block, *theirs.downsamples, theirs.bottleneck, *theirs.upsamples, theirs.output_block]
    for part, own in zip(parts, [*ours.encoder, *ours.decoder, ours.heads[0]], strict=True):
        part.load_state_dict(own.state_dict())
    image = torch.randn(1, 1, 8, 16, 24)
    torch.testing.assert_close(ours(image), theirs(image))


def test_a_mixer_can_be_the_user_s_own_class():
    class Gain(torch.nn.Linear):
        def __init__(self, site):
            super().__init__(site.channels, site.channels)

    assert sum(isinstance(module, Gain) for module in MixerUNet(**SMALL, mixer=Gain).modules()) == 14


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"mixer": "atention"}, "Did you mean 'attention'"),
        ({"position": "rope"}, "Choose from"),
        ({"norm": "batch"}, "True or False"),
        ({"heads": 3}, "3 heads"),
        ({"width": [8, 16]}, "4 stages"),
    ],
)
def test_bad_arguments_are_named(fault, message):
    with pytest.raises(VoxmixError, match=message):
        MixerUNet(**SMALL | fault)


def test_the_text_false_switches_the_norms_off():
    assert not any(isinstance(module, torch.nn.LayerNorm) for module in MixerUNet(**SMALL, norm="false").modules())
