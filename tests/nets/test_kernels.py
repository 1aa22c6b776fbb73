import copy

import pytest
import torch
from torch.nn import functional as F

from voxmix.nets import MIXERS, MixerUNet, Site
from voxmix.nets.kernels import attention, convolution, pieces
from voxmix.nets.kernels import convolution as winograd
from voxmix.nets.kernels.convolution import convolve_for_training
from voxmix.nets.kernels.pieces import maximum_slabs, mean_slabs
from voxmix.nets.layers import Conv, Expand
from voxmix.nets.mixer.attention import WindowAttention, shift_mask
from voxmix.nets.unets.compact import CompactUNet

SMALL = {"embed_width": 8, "width": 8, "heads": 2, "stages": 2}


@pytest.fixture
def small_pieces(monkeypatch):
    """Make small inputs split as full-size ones do."""
    monkeypatch.setattr(pieces, "VALUES_AT_ONCE", 700)
    monkeypatch.setattr(pieces, "LEAST_TOKENS", 130)
    monkeypatch.setattr(winograd, "TILES_AT_ONCE", 8)
    monkeypatch.setattr(convolution, "WINOGRAD_CHANNELS", 4)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_near(found, expected, share=2e-5):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= share * expected.abs().max()


def assert_same_with_gradients(found, expected, inputs):
    assert_near(found, expected)
    direction = torch.randn_like(expected)
    for pair in zip(*(torch.autograd.grad(result, inputs, direction) for result in (found, expected)), strict=True):
        assert_near(*pair)


def plain_convolution(x, weight, bias):
    return F.conv3d(x.movedim(-1, 1), weight, bias, padding=1).movedim(1, -1)


@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1, 1, 1, 3), (2, 3, 1, 5, 7), (2, 1, 4, 3, 16), (3, 7, 9, 2, 17)],  # few tokens
        *[(2, 8, 11, 6, 32), (3, 7, 9, 6, 33), (1, 5, 1, 200, 81)],  # Winograd's form
        (2, 5, 6, 7, 3),
    ],
)
def test_convolution_and_its_gradients(shape):
    inputs = leaves(shape, (5, shape[-1], 3, 3, 3), (5,))
    assert_same_with_gradients(convolve_for_training(*inputs), plain_convolution(*inputs), inputs)


def test_the_compact_unet_has_the_gradients_of_torchs_own_layers():
    torch.manual_seed(0)
    network = CompactUNet(width=[32, 40], strides=[[1, 1, 1], [2, 2, 2]], kernels=[[3, 3, 3]] * 2)
    exact, image = copy.deepcopy(network).double(), torch.randn(2, 1, 10, 8, 8)  # the kernels take only 32 bits
    network(image).square().sum().backward()
    exact(image.double()).square().sum().backward()
    for found, expected in zip(network.parameters(), exact.parameters(), strict=True):
        assert_near(found.grad, expected.grad, 1e-3)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("deep", [1, 3])
def test_the_channels_stay_last_in_memory_after_the_first_convolution(channels, deep):
    image, kernels = torch.randn(2, channels, 8, 32, 32), [[deep, 3, 3]] * 2
    unet = CompactUNet(in_channels=channels, strides=[[1, 1, 1], [1, 2, 2]], kernels=kernels)
    assert all(level.is_contiguous() for level in unet.encode(image))
    assert Conv(channels, 8, kernels[0], padding=(deep // 2, 1, 1))(image.movedim(1, -1)).is_contiguous()


@pytest.mark.parametrize(
    ("windows", "tokens", "heads", "width"), [(1, 8, 1, 1), (1, 36, 3, 12), (4, 8, 1, 1), (7, 27, 3, 5), (5, 64, 2, 16)]
)
@pytest.mark.parametrize("masked", [True, False])
def test_attention_and_its_gradients(windows, tokens, heads, width, masked, monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 3 * tokens**2)
    qkv, bias = leaves((windows, tokens, 3, heads, width), (heads, tokens, tokens))
    mask = -100.0 * (torch.rand(windows, tokens, tokens) < 0.3)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    expected = F.scaled_dot_product_attention(q, k, v, bias + masked * mask[:, None]).transpose(1, 2)
    found = attention.biased_attention(qkv, bias, mask if masked else None)
    assert_same_with_gradients(found, expected, [qkv, bias])


@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 3), (2, 8, 4, 8, 5), (2, 13, 6, 7, 4), (1, 5, 1, 50, 9)])
def test_winograd_on_all_three_axes(shape, small_pieces):
    inputs = leaves(shape, (6, shape[-1], 3, 3, 3), (6,))
    with torch.no_grad():
        expected = plain_convolution(*inputs)
        assert_near(pieces.join(winograd.winograd_slabs(*inputs), expected.shape), expected)


@pytest.mark.parametrize("shape", [(1, 2, 2, 3, 6), (5, 2, 5, 4, 6), (2, 23, 9, 11, 1), (2, 23, 9, 11, 7)])
@pytest.mark.parametrize(("taps", "stride", "pad"), [(3, 1, 1), (3, 2, 1), (3, (1, 2, 2), 1), (2, 2, 0), (1, 1, 0)])
def test_convolution_in_slabs(shape, taps, stride, pad, small_pieces):
    layer, x = Conv(shape[-1], 5, taps, stride, pad), torch.randn(shape)
    with torch.no_grad():
        assert_near(layer(x), F.conv3d(x.movedim(-1, 1), layer.weight, layer.bias, stride, pad).movedim(1, -1))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 2), (7, 2, 1, 9, 6), (2, 7, 5, 6, 8), (2, 3, 11, 10, 8)])
def test_pooling(shape, small_pieces):
    x = torch.randn(shape) - 3  # negative, so that padding with zeros would show in the maximum
    first = x.movedim(-1, 1)
    assert torch.equal(pieces.join(maximum_slabs(x), shape), F.max_pool3d(first, 3, 1, 1).movedim(1, -1))
    mean = F.avg_pool3d(F.pad(first, [1] * 6), 3, 1).movedim(1, -1)
    assert_near(pieces.join(mean_slabs(x), shape), mean)


@pytest.mark.parametrize("grid", [(1, 2, 1), (3, 4, 5)])
def test_expand_with_fewer_and_more_tokens_than_channels(grid):
    layer, (x,) = Expand(9, 5, (1, 2, 4)), leaves((2, *grid, 9))
    expected = F.conv_transpose3d(x.movedim(-1, 1), layer.weight, layer.bias, (1, 2, 4)).movedim(1, -1)
    assert_same_with_gradients(layer(x), expected, [x, *layer.parameters()])


@pytest.mark.parametrize("grid", [(1, 1, 1), (3, 7, 4), (5, 9, 12), (8, 8, 12)])
@pytest.mark.parametrize("biased", [True, False])
def test_attention_by_windows(grid, biased, small_pieces):
    layer, x = WindowAttention(Site(6, 2, shifted=True, relative_bias=biased)), torch.randn(3, *grid, 6)
    with torch.no_grad():
        assert_near(layer(x), layer.double()(x.double()))  # the kernels take only 32 bits


@pytest.mark.slow
@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_whole_pass_matches_the_plain_form_after_the_weights_change(mixer, norm, small_pieces):
    torch.manual_seed(0)
    network, image = MixerUNet(**SMALL, mixer=mixer, norm=norm).eval(), torch.randn(2, 1, 19, 41, 30)
    before = image.clone()
    with torch.inference_mode():
        network(image)
    for parameter in network.parameters():
        parameter.data.mul_(1.1)
    with torch.no_grad():
        assert_near(network(image), network.double()(image.double()), 2e-4)
    assert torch.equal(image, before)


@pytest.mark.parametrize("name", ["embed.conv2", "encoder.0.blocks.1.mixer.proj", "encoder.0.blocks.1.mlp"])
def test_a_hook_is_called_once_with_every_token(name, small_pieces):
    network, seen = MixerUNet(**SMALL).eval(), []
    network.get_submodule(name).register_forward_hook(lambda layer, inputs, result: seen.append(result[..., 0].numel()))
    with torch.no_grad():
        network(torch.randn(1, 1, 16, 32, 32))
    assert seen == [16**3 if name.startswith("embed") else 8**3]


def test_a_layer_swapped_into_the_embedding_sees_the_whole_grid(small_pieces):
    network, x = MixerUNet(**SMALL), torch.randn(1, 16, 32, 32, 1)
    network.embed.act1 = torch.nn.Softmax(dim=1)
    with torch.no_grad():
        assert_near(network.embed(x), network.double().embed(x.double()))


@pytest.mark.parametrize("flat", [True, False])
def test_tokens_that_the_shift_wrapped_round_get_no_weight_at_all(flat):
    """A subnormal weight changes no result, but slows every product that it enters."""
    mask = shift_mask([1 if flat else 8, 8, 8], 4, 2, torch.device("cpu"), flat)
    scores = 10 * torch.randn(mask.shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal((scores + mask).softmax(-1), scores.masked_fill(mask != 0, -torch.inf).softmax(-1))
