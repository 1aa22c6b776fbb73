"""Networks whose strides and kernels leave the slice axis alone."""

import pytest
import torch
from torch.nn import functional as F

from voxmix.errors import VoxmixError
from voxmix.nets import MixerUNet, Site, unet
from voxmix.nets.mixer.attention import WindowAttention

FLAT = {"strides": [[1, 1, 1], [1, 2, 2], [1, 2, 2]], "kernels": [[1, 3, 3]] * 3}
MIXED = {"strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]], "kernels": [[1, 3, 3], [3, 3, 3], [3, 3, 3]]}
KINDS = ["attention", "conv", "max_pool", "avg_pool", "compact"]


def build(kind, levels):
    torch.manual_seed(0)
    if kind == "compact":
        return unet(layout="compact", out_channels=3, width=4, **levels)
    size = {"embed_width": 8, "width": 8, "heads": 2, "stages": 3, "drop_path": 0, "patch_size": (4, 48, 48)}
    position = "relative" if kind == "attention" else "none"
    return MixerUNet(out_channels=3, mixer=kind, position=position, token_size=(1, 2, 2), **size, **levels)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_flat_network_gives_each_slice_what_it_gives_that_slice_alone(kind):
    network, image = build(kind, FLAT).eval(), torch.randn(2, 1, 3, 37, 42)
    alone = torch.cat([network(part) for part in image.split(1, dim=2)], dim=2)
    assert alone.shape == (2, 3, 3, 37, 42)
    with torch.no_grad():  # which takes other kernels
        torch.testing.assert_close(network(image), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_lower_stages_of_a_mixed_network_see_the_neighbouring_slices(kind):
    network, image = build(kind, MIXED).eval(), torch.randn(1, 1, 5, 24, 24, requires_grad=True)
    network(image)[:, :, 2].sum().backward()
    assert image.grad[:, :, 3].any()


@pytest.mark.slow
@pytest.mark.parametrize("levels", [FLAT, MIXED])
@pytest.mark.parametrize("kind", ["attention", "max_pool", "compact"])
def test_it_can_be_scripted(kind, levels):
    network, image = build(kind, levels).eval(), torch.randn(1, 1, 3, 21, 26)
    torch.testing.assert_close(torch.jit.script(network)(image), network(image), atol=1e-4, rtol=1e-4)


def test_each_head_has_the_size_of_its_stage():
    shapes = [tuple(one.shape[2:]) for one in build("conv", MIXED).train()(torch.randn(1, 1, 5, 21, 26))]
    assert shapes == [(5, 21, 26), (5, 11, 13)]


@pytest.mark.parametrize("shifted", [False, True])
def test_flat_attention_equals_masked_attention_over_the_whole_slice(shifted):
    torch.manual_seed(0)
    layer = WindowAttention(Site(6, 2, 4, shifted, relative_bias=True, flat=True))
    torch.nn.init.normal_(layer.bias_table)
    x = torch.randn(1, 2, 8, 12, 6)
    places = torch.cartesian_prod(torch.arange(8), torch.arange(12))
    window = (places + 2 * shifted) // 4
    together = (window[:, None] == window[None]).all(-1)
    offset = (places[:, None] - places[None] + 3).clamp(0, 6)
    bias = layer.bias_table[offset[..., 0] * 7 + offset[..., 1]].permute(2, 0, 1).masked_fill(~together, -torch.inf)
    q, k, v = layer.qkv(x[0].flatten(1, 2)).view(2, 96, 3, 2, 3).permute(2, 0, 3, 1, 4)
    expected = layer.proj(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))
    torch.testing.assert_close(layer(x), expected.view_as(x), atol=1e-5, rtol=1e-4)


def test_a_layout_and_strides_that_do_not_go_together_are_refused():
    with pytest.raises(VoxmixError, match="Set strides to 'auto' or a list"):
        unet(layout="compact")
