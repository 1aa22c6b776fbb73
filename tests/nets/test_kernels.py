import pytest
import torch
from torch.nn import functional as F

from voxmix.nets.kernels import attention
from voxmix.nets.kernels.convolution import convolve


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= 2e-5 * expected.abs().max()


def assert_same_with_gradients(found, expected, inputs):
    assert_near(found, expected)
    direction = torch.randn_like(expected)
    for pair in zip(*(torch.autograd.grad(result, inputs, direction) for result in (found, expected)), strict=True):
        assert_near(*pair)


def plain_convolution(x, weight, bias):
    return F.conv3d(x.movedim(-1, 1), weight, bias, padding=1).movedim(1, -1)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1, 3), (2, 3, 1, 5, 7), (2, 1, 4, 3, 16), (2, 8, 5, 6, 16), (3, 7, 9, 4, 17), (1, 5, 1, 50, 16)]
)
def test_convolution_and_its_gradients(shape):
    inputs = leaves(shape, (5, shape[-1], 3, 3, 3), (5,))
    assert_same_with_gradients(convolve(*inputs), plain_convolution(*inputs), inputs)


@pytest.mark.parametrize(("windows", "tokens", "heads", "width"), [(1, 8, 1, 1), (7, 27, 3, 5), (5, 64, 2, 16)])
@pytest.mark.parametrize("masked", [True, False])
def test_attention_and_its_gradients(windows, tokens, heads, width, masked, monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 3 * tokens**2)
    qkv, bias = leaves((windows, tokens, 3, heads, width), (heads, tokens, tokens))
    mask = -100.0 * (torch.rand(windows, tokens, tokens) < 0.3)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    expected = F.scaled_dot_product_attention(q, k, v, bias + masked * mask[:, None]).transpose(1, 2)
    found = attention.biased_attention(qkv, bias, mask if masked else None)
    assert_same_with_gradients(found, expected, [qkv, bias])
