"""Reading Swin UNETR's encoder from a file in the layout that MONAI's ``SwinUNETR.load_from`` expects."""

import re
from pathlib import Path

from torch import Tensor, nn

from ..errors import VoxmixError
from ..weights import load_tensors

_STEM, _TABLE = "swinViT.patch_embed.proj.weight", "swinViT.layers1.0.blocks.0.attn.relative_position_bias_table"
#: The encoder's entries. Whatever else such a file holds, such as the pretext tasks' heads, is not for this network.
_ENCODER = re.compile(r"(?:module\.)?(?:swinViT\.)?((?:patch_embed|layers\d+c?)\..+)")


def read_swin_encoder(path: Path, network: nn.Module) -> dict[str, Tensor]:
    """The file's encoder weights, under the names that they have in ``network``."""
    content, own = load_tensors(path), network.state_dict()
    if _STEM not in own:
        raise VoxmixError(f"{path}: only Swin UNETR starts from a file of weights. Give a trained bundle's folder.")
    state = content["state_dict"] if isinstance(content.get("state_dict"), dict) else content
    weights = {
        "swinViT." + found[1].replace("mlp.fc", "mlp.linear"): tensor
        for name, tensor in state.items()
        if (found := _ENCODER.fullmatch(str(name))) and isinstance(tensor, Tensor)
    }
    if _STEM not in weights or weights[_STEM].ndim != 5:
        raise VoxmixError(
            f"{path}: holds no 3D Swin encoder, whose 'state_dict' would have module.patch_embed.proj.weight. "
            "Give such a file, or a trained bundle's folder."
        )
    sizes, wanted = _sizes(weights), _sizes(own)
    if other := {name: size for name, size in sizes.items() if wanted.get(name, size) != size}:
        flags = " ".join(f"--{name} {size}" for name, size in other.items())
        raise VoxmixError(f"{path}: its encoder has another size than this network's. Pass {flags}.")
    return weights


def _sizes(weights: dict[str, Tensor]) -> dict[str, int]:
    sizes = {"width": len(weights[_STEM])}
    if _TABLE in weights and weights[_TABLE].ndim == 2:
        rows, heads = weights[_TABLE].shape
        sizes |= {"heads": heads, "window": (round(rows ** (1 / 3)) + 1) // 2}
    return sizes
