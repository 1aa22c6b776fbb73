"""Importing weights that are stored under the key names of the thesis's code."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ...errors import VoxmixError, some
from .blocks import SinusoidPosition
from .network import MixerUNet

_EMBEDDING = {
    "proj1.conv1": "conv1", "proj1.norm1": "norm1", "proj1.conv2": "conv2", "proj1.norm2": "norm2",
    "proj2.conv1": "conv3", "proj2.norm1": "norm3", "proj2.conv2": "conv4", "norm": "norm4",
}  # fmt: skip
_IN_BLOCK = {
    "norm1": "norm",
    "norm2": "mlp.norm",
    "attn.relative_position_bias_table": "mixer.bias_table",
    "attn": "mixer",
    "operation_block": "mixer",
}


def import_reference_weights(network: MixerUNet, weights: Mapping[str, Any]) -> None:
    """Load a reference state dict, or a checkpoint that holds one, into a network of the same variant.

    The layers that the reference builds but never uses are dropped. Max and average pooling have the same keys, and
    head counts may not show in the weights, so the caller must build the right network.

    Raises:
        VoxmixError: if any other key is missing, unexpected or of another shape.
    """
    stages, heads = len(network.encoder), len(network.heads)
    unused = re.compile(
        rf"relative_position_index|sinusoid_pos_embed|p_enc_3d|layers\.{stages - 1}\.downsample|final\.[{heads}-9]"
    )
    state = weights.get("state_dict", weights)
    if isinstance(network.position, SinusoidPosition):
        raise VoxmixError("the reference's sinusoid is not a 3D one. Build with position='reference_sinusoid'.")
    renamed = {
        _rename(key.removeprefix("module."), stages): torch.as_tensor(value)
        for key, value in state.items()
        if not unused.search(key)
    }
    wanted = network.state_dict()
    faults = {
        "missing": wanted.keys() - renamed.keys(),
        "unexpected": renamed.keys() - wanted.keys(),
        "of another shape": {key for key in wanted.keys() & renamed.keys() if wanted[key].shape != renamed[key].shape},
    }
    if report := "; ".join(f"{kind}: {some(sorted(keys), 3)}" for kind, keys in faults.items() if keys):
        raise VoxmixError(f"the weights do not fit this network ({report}). Build the variant that they came from.")
    network.load_state_dict(renamed)


def _rename(key: str, stages: int) -> str:
    # The reference calls its encoder "model_down" and its decoder "encoder", and numbers the decoder from the finest.
    rules: dict[str, Any] = {
        r"^encoder\.layers\.(\d+)": lambda m: f"decoder.{stages - 2 - int(m[1])}",
        r"^model_down\.patch_embed\.(.+)(?=\.\w+$)": lambda m: f"embed.{_EMBEDDING.get(m[1], m[1])}",
        r"^model_down\.absolute_pos_embed": "position.table",
        r"^model_down\.reduce": "reduce",
        r"^model_down\.layers\.(\d+)\.downsample": lambda m: f"encoder.{int(m[1]) + 1}.down",
        r"^model_down\.layers": "encoder",
        r"^model_down\.norm(\d+)": r"encoder.\1.skip_norm",
        r"^final\.(\d+)\.up": r"heads.\1",
        r"\.down\.reduction": ".down.conv",
        r"\.Upsample\.up": ".up.conv",
        r"\.Upsample": ".up",
        rf"(\.blocks\.\d+\.)({'|'.join(map(re.escape, _IN_BLOCK))})": lambda m: m[1] + _IN_BLOCK[m[2]],
    }
    for pattern, replacement in rules.items():
        key = re.sub(pattern, replacement, key)
    return key
