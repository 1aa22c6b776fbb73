"""Autocast, the compiler and CUDA. What a CPU can show runs there too."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from voxmix.inference.predictor import Predictor
from voxmix.nets import MIXERS, BaselineUNet, MixerUNet
from voxmix.nets.unets.compact import CompactUNet


def build(kind, device, **options):
    torch.manual_seed(0)
    if kind == "unet":
        network = BaselineUNet(width=4, stages=3, **options)
    else:
        network = MixerUNet(mixer=kind, embed_width=12, width=12, heads=2, stages=2, depth=2, drop_path=0, **options)
    return network.to(device), torch.randn(2, 1, 12, 24, 24).to(device)


def logits_and_gradient(network, image, dtype=None):
    network.zero_grad()
    with torch.autocast(image.device.type, dtype, enabled=dtype is not None):
        outputs = network(image)
    (1024 * sum(logits.float().square().mean() for logits in outputs)).backward()  # scaled, as float16 needs
    return outputs[0].float().cpu(), torch.cat([parameter.grad.flatten() for parameter in network.parameters()]).cpu()


def assert_within(share, found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < share * other.norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*MIXERS, "unet"])
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (None, torch.bfloat16, torch.float16)),
    ],
)
def test_results_stay_near_those_of_a_cpu_in_32_bits(kind, device, dtype):
    found = logits_and_gradient(*build(kind, device, checkpointing=True), dtype)
    assert_within(0.15, found, logits_and_gradient(*build(kind, "cpu")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "device", "backend"),
    [
        ("attention", "cpu", "eager"),
        *(pytest.param(kind, "cuda", "inductor", marks=pytest.mark.gpu) for kind in MIXERS),
    ],
)
def test_the_compiler_takes_the_network_as_one_graph(kind, device, backend, monkeypatch):
    # Rounding of TF32's size changes which neighbour is the maximum, and with that up to 2% of the gradient.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    network, image = build(kind, device, checkpointing=device == "cuda")
    compiled = torch.compile(network, fullgraph=True, backend=backend)
    assert_within(0.01, logits_and_gradient(compiled, image), logits_and_gradient(network, image))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("position", ["relative", "none"])
@pytest.mark.parametrize("width", [64, 44, 90])  # the heads of transformer, transformer_s and transformer_l
def test_attention_is_fused_on_cuda(width, position, dtype):
    network = MixerUNet(position=position, embed_width=16, width=width, heads=2, stages=2, drop_path=0).cuda()
    image = torch.randn(2, 1, 16, 32, 32, device="cuda")
    with sdpa_kernel(SDPBackend.MATH):
        expected = logits_and_gradient(network, image)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):  # raises if neither applies
        assert_within(0.15, logits_and_gradient(network, image, dtype), expected)


@pytest.mark.slow
def test_a_compiled_predictor_gives_the_compiler_no_size_that_varies(monkeypatch):
    """Inductor fails on the remainders with which such a size is padded."""
    inputs = []

    def backend(graph, examples):
        inputs.append({type(example) for example in examples})
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    network = CompactUNet(width=2, strides=[[1, 1, 1], [1, 2, 2]], kernels=[[1, 3, 3]] * 2)
    predictor = Predictor(network, dict, lambda image, network: network(image), dict, compile=True)
    for side in (9, 13):
        assert predictor({"image": torch.randn(1, 1, side, side)})["pred"].shape == (5, 1, side, side)
    assert len(inputs) == 2 and torch.SymInt not in set.union(*inputs)
