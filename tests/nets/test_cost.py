import pytest
import torch
import torch.nn.functional as F
from torch import nn

from voxmix.nets import cost


class Attention(nn.Module):
    def __init__(self, biased):
        super().__init__()
        self.biased = biased

    def forward(self, x):
        keys = x[:, :, :5]
        return F.scaled_dot_product_attention(x, keys, keys, x.new_zeros(x.shape[2], 5) if self.biased else None)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_attention_costs_two_matrix_products(device, biased):
    assert cost.count_flops(Attention(biased), (2, 3, 7, 8), device) == 2 * 2 * (2 * 3) * 7 * 5 * 8


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_torchs_own_transformer_layer_is_counted(device):
    tokens, width, hidden = 7, 8, 32
    layer = nn.TransformerEncoderLayer(width, 2, hidden, batch_first=True, device=device)
    multiply_adds = 4 * tokens * width**2 + 2 * tokens**2 * width + 2 * tokens * width * hidden
    assert cost.count_flops(layer, (1, tokens, width), device) == 2 * multiply_adds


@pytest.mark.parametrize(
    ("durations", "median"), [([90, 1, 7, 2], 2), ([90, 30], 30), ([90, *[0.25] * 8], 0.25), ([90, *[0] * 25], 0)]
)
def test_the_time_is_the_median_after_a_warm_up_and_slow_passes_are_few(monkeypatch, durations, median):
    passes = []
    network = nn.Identity()
    network.register_forward_hook(lambda module, *_: passes.append(module.training or torch.is_grad_enabled()))
    monkeypatch.setattr(cost, "perf_counter", lambda: sum(durations[: len(passes)]))
    assert cost.time_forward(network, (1, 2), torch.device("cpu")) == median
    assert passes == [False] * len(durations)
