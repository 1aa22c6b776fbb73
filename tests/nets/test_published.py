import itertools
import math

import numpy as np
import pytest
import torch
from monai.networks import nets

from helpers import blobs
from voxmix.nets import published
from voxmix.nets.cost import count_parameters
from voxmix.nets.published.cotr import DeformableAttention
from voxmix.nets.published.parts import InstanceNorm
from voxmix.training.initial_weights import lean_to_background
from voxmix.training.losses import DeepSupervision, DiceCrossEntropy
from voxmix.zoo.networks import NETWORKS

TINY = {
    "unetr": {"width": 4, "embed_width": 16, "heads": 2, "patch_size": (16, 16, 16)},
    "transbts": {"width": 4, "embed_width": 16, "heads": 2, "depth": 1, "patch_size": (16, 16, 16)},
    "swin_unetr_small": {"width": 12, "heads": 1, "window": 2},
    "cotr": {"width": 6, "depth": 1},
    "nnformer": {"width": 12, "heads": 1, "drop_path": 0},
    "transunet": {"width": 8, "embed_width": 16, "heads": 2, "depth": 1, "patch_size": (1, 32, 32)},
    "transfuse": {"width": 16, "embed_width": 32, "heads": 2, "depth": 1, "patch_size": (1, 32, 32)},
    "utnet": {"width": 4, "heads": 1},
}
sixteen = pytest.mark.parametrize(("name", "ablate"), list(itertools.product(TINY, [False, True])))


def build(name, **arguments):
    torch.manual_seed(0)
    return getattr(published, NETWORKS[name].target)(**arguments)


def loss_of(name):
    return DeepSupervision(DiceCrossEntropy(), NETWORKS[name].weights)


@pytest.mark.parametrize(
    ("name", "whole", "ablated"),
    [("cotr", 41_865_424, 32_548_432), ("nnformer", 37_602_838, None), ("swin_unetr_small", 15_703_054, 14_320_924)],
)
def test_counts_equal_those_of_the_reference_definitions(name, whole, ablated):
    size = {"width": 24} if name == "swin_unetr_small" else {}
    with torch.device("meta"):
        assert count_parameters(build(name, out_channels=4, **size)) == whole
        assert ablated is None or count_parameters(build(name, out_channels=4, ablate=True, **size)) == ablated


@pytest.mark.slow
@sixteen
def test_every_parameter_gets_a_gradient_at_any_size_and_channel_count(name, ablate):
    shape = (2, 35, 40) if NETWORKS[name].multiple[0] == 1 else (33, 34, 35) if name == "nnformer" else (17, 20, 35)
    network = build(name, in_channels=2, out_channels=5, ablate=ablate, **TINY[name])
    image = torch.randn(1, 2, *shape)
    loss_of(name)(network(image), torch.randint(5, (1, 1, *shape))).backward()
    assert [key for key, value in network.named_parameters() if value.grad is None or not value.grad.any()] == []
    with torch.no_grad():
        first, second = network.eval()(image), network(image)
    assert first.shape == (1, 5, *shape)
    assert torch.equal(first, second)  # no dropout is left on
    assert first.min() < 0  # logits, not a softmax


@pytest.mark.slow
@sixteen
def test_it_overfits_a_phantom(name, ablate):
    image, label = (torch.from_numpy(one) for one in blobs(0))
    if NETWORKS[name].multiple[0] == 1:
        image, label = image[8:12], label[8:12]
    else:
        image, label = image[2:18, 3:19, 1:17], label[2:18, 3:19, 1:17]
    image, label = image[None, None] / 100, label[None, None]
    if name in ("transbts", "cotr", "unetr"):  # for a single sample torch takes a slower convolution
        image, label = image.expand(2, -1, -1, -1, -1), label.expand(2, -1, -1, -1, -1)
    network = build(name, out_channels=3, ablate=ablate, **TINY[name])
    lean_to_background(network, 3, 1)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-2, (0.8, 0.95), fused=True)
    for step in range(1, 201):
        optimizer.zero_grad()
        loss_of(name)(network.train()(image), label).backward()
        optimizer.step()
        if step % 5 == 0:
            with torch.no_grad():
                found = network.eval()(image).argmax(1, keepdim=True)
            dice = [2 * ((found == n) & (label == n)).sum() / ((found == n).sum() + (label == n).sum()) for n in (1, 2)]
            if min(dice) > 0.9:
                break
    assert min(dice) > 0.9


def trilinear(volume, point):
    """The value of a (d, h, w, channels) volume between its voxels' centres, with zeros outside."""
    total = np.zeros(volume.shape[-1])
    for corner in itertools.product(*((math.floor(at), math.floor(at) + 1) for at in point)):
        if all(0 <= index < side for index, side in zip(corner, volume.shape, strict=False)):
            total += volume[corner] * np.prod(1 - np.abs(np.subtract(point, corner)))
    return total


def test_deformable_attention_equals_a_direct_loop():
    torch.manual_seed(0)
    grids, heads, points, width = [(2, 3, 4), (1, 2, 3)], 2, 3, 6
    attention = DeformableAttention(width, heads, len(grids), points).double()
    for layer in (attention.offsets, attention.weights):
        layer.reset_parameters()
    queries, tokens = torch.randn(2, 2, 30, width, dtype=torch.float64)
    places = [(np.array(voxel) + 0.5) / grid for grid in grids for voxel in np.ndindex(grid)]
    with torch.no_grad():
        mixed = torch.zeros(2, 30, heads, width // heads, dtype=torch.float64)
        for sample, (token, place), head in itertools.product(range(2), enumerate(places), range(heads)):
            values = attention.values(tokens[sample]).view(30, heads, -1)[:, head].numpy()
            levels = values[:24].reshape(*grids[0], -1), values[24:].reshape(*grids[1], -1)
            offsets = attention.offsets(queries[sample, token]).view(heads, 2, points, 3)[head].numpy()
            weights = attention.weights(queries[sample, token]).view(heads, -1)[head].softmax(0).view(2, points)
            for level, point in itertools.product(range(2), range(points)):
                found = trilinear(levels[level], place * grids[level] - 0.5 + offsets[level, point])
                mixed[sample, token, head] += weights[level, point] * torch.from_numpy(found)
        torch.testing.assert_close(
            attention(queries, tokens, grids), attention.proj(mixed.flatten(2)), atol=1e-6, rtol=0
        )


def test_without_offsets_every_token_samples_its_own_voxel():
    attention, tokens = DeformableAttention(6, 2, levels=1), torch.randn(1, 60, 6)
    with torch.no_grad():
        for parameter in attention.offsets.parameters():
            parameter.zero_()
        torch.testing.assert_close(attention(tokens, tokens, [(3, 4, 5)]), attention.proj(attention.values(tokens)))


@pytest.mark.slow
def test_swin_unetr_is_monai_s_under_the_same_names():
    ours = published.SwinUNETR(out_channels=3, width=12, window=2).eval()
    stock = nets.SwinUNETR(1, 3, feature_size=12, window_size=2).eval()
    stock.load_state_dict(ours.state_dict())
    image = torch.randn(1, 1, 64, 64, 64)
    with torch.no_grad():
        torch.testing.assert_close(ours(image), stock(image), atol=1e-3, rtol=0)


def test_unetr_is_wired_as_monai_s():
    ours = published.UNETR(out_channels=3, patch_size=(32, 48, 16), width=4, embed_width=16, heads=2).eval()
    stock = nets.UNETR(1, 3, (32, 48, 16), 4, 16, 64, 2).eval()
    embedding = stock.vit.patch_embedding
    embedding.patch_embeddings, stock.vit.blocks, stock.vit.norm = ours.tokens, ours.transformer, ours.norm
    embedding.position_embeddings.data = ours.position.table.data.flatten(2).transpose(1, 2)
    stock.encoder1, stock.encoder2, stock.encoder3, stock.encoder4 = ours.encoder
    stock.decoder5, stock.decoder4, stock.decoder3, stock.decoder2, stock.out = *ours.decoder, ours.head
    image = torch.randn(1, 1, 32, 48, 16)
    with torch.no_grad():
        torch.testing.assert_close(ours(image), stock(image), atol=1e-4, rtol=0)


def test_instance_norm_is_torch_s_except_on_a_map_too_small_for_it():
    x = torch.randn(2, 5, 2, 2, 2)
    torch.testing.assert_close(InstanceNorm(5)(x), torch.nn.InstanceNorm3d(5)(x))
    torch.testing.assert_close(InstanceNorm(5)(x[..., :1, :1, :1]).flatten(1), torch.layer_norm(x[..., 0, 0, 0], [5]))


@pytest.mark.parametrize("name", ["transunet", "transfuse", "utnet"])
def test_a_2d_network_takes_each_slice_by_itself(name):
    network, volume = build(name, out_channels=3, **TINY[name]).eval(), torch.randn(2, 1, 3, 32, 20)
    with torch.no_grad():
        torch.testing.assert_close(network(volume)[1, :, 2], network(volume[1:, :, 2])[0], atol=1e-4, rtol=0)
