"""Starting a network from weights that were trained for other organs, channels or patch sizes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import VoxmixError, some
from ..nets.layers import Expand
from ..transforms.plan import Plan
from ..util.names import plain
from ..util.weights import load_tensors


@dataclass(frozen=True)
class Transfer:
    """The share of the network's parameters that was loaded, and the organs whose head rows came along."""

    share: float
    kept_organs: Sequence[str]
    new_organs: Sequence[str]

    def __str__(self) -> str:
        kept, new = some(self.kept_organs, 20) or "none", some(self.new_organs, 20) or "none"
        return f"Loaded {self.share:.1%} of the parameters. Organs carried over: {kept}. New: {new}."


def weight_roles(network: nn.Module) -> dict[str, tuple[str, ...]]:
    """A network that does not name its stem, encoder and heads is taken to be all encoder."""
    describe: Any = getattr(network, "weight_roles", None)
    return describe() if describe else {"stem": (), "encoder": ("",), "heads": ()}


def transfer_weights(network: nn.Module, weights: Mapping[str, Tensor], source: Plan, target: Plan) -> Transfer:
    """Load ``weights``, trained under the plan ``source``, into a network built for ``target``.

    Raises:
        VoxmixError: if any part of the encoder is missing, left over or of another shape. Nothing is loaded then.
    """
    weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    roles, state = weight_roles(network), network.state_dict()
    rows = _head_rows(source, target) if any(name.startswith(roles["heads"] or "") for name in weights) else {}
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}

    fitted, loaded = {}, 0
    for name, fresh in state.items():
        if (old := weights.get(name)) is None or old.ndim != fresh.ndim:
            continue
        share = 1.0
        if name.startswith(roles["heads"]):
            layer = network.get_submodule(name.rpartition(".")[0])
            transposed = isinstance(layer, Expand | nn.ConvTranspose2d | nn.ConvTranspose3d)
            old, share = (
                _move_rows(old, fresh, rows, int(transposed and fresh.ndim > 1)),
                len(rows) / target.out_channels,
            )
        elif name.startswith(roles["stem"]) and old.ndim >= 4:
            old = _adapt_stem(old, source.channels, target.channels)
        elif name.endswith("bias_table"):
            flat = getattr(network.get_submodule(name.rpartition(".")[0]), "flat", False)
            old = _resize_bias_table(old, len(fresh), 2 if flat else 3)
        elif name == "position.table":
            old = F.interpolate(old, fresh.shape[2:], mode="trilinear" if old.ndim == 5 else "bilinear")
        if old is not None and old.shape == fresh.shape:
            fitted[name], loaded = old, loaded + round(share * sizes.get(name, 0))

    if lacking := [name for name in state if name.startswith(roles["encoder"]) and name not in fitted]:
        raise VoxmixError(
            f"the pretrained weights lack part of this encoder, or differ in shape: {some(lacking, 3)}. "
            "Fine-tune the same variant at the same size."
        )
    if extra := [name for name in weights if name.startswith(roles["encoder"]) and name not in state]:
        raise VoxmixError(
            f"the pretrained encoder has parts that this one lacks: {some(extra, 3)}. "
            "Fine-tune the same variant, with the same depth and ablate."
        )
    if broken := [name for name, tensor in fitted.items() if not tensor.isfinite().all()]:
        raise VoxmixError(f"the pretrained weights are not finite in {some(broken, 3)}. Use other weights.")
    network.load_state_dict(fitted, strict=False)
    carried = {name: row in rows for row, name in enumerate(target.outputs) if row or target.regions}
    return Transfer(
        loaded / sum(sizes.values()),
        [name for name in carried if carried[name]],
        [name for name in carried if not carried[name]],
    )


def rescale_stem(network: nn.Module, weights: Mapping[str, Tensor], source: Plan, target: Plan) -> dict[str, Tensor]:
    """``weights``, with a first convolution that answers to each CT value under ``target`` as it did under ``source``.

    A stem without a bias loses the shift, as it would in the norm that follows it.
    """
    gain, shift = torch.ones(source.in_channels), torch.zeros(source.in_channels)
    channels = [channel for channel, window in enumerate(source.intensity) if window]
    for channel, now in zip(channels, filter(None, target.intensity), strict=False):
        then = source.intensity[channel]
        gain[channel], shift[channel] = now["std"] / then["std"], (now["mean"] - then["mean"]) / then["std"]
    rescaled = dict(weights)
    for name, kernel in weights.items():
        if name.startswith(weight_roles(network)["stem"]) and kernel.ndim == 5:
            rescaled[name] = kernel * gain.view(-1, 1, 1, 1)
            if (bias := name.removesuffix("weight") + "bias") in weights:
                rescaled[bias] = weights[bias] + kernel.sum((2, 3, 4)) @ shift
    return rescaled


def freeze_encoder(network: nn.Module, except_stem: bool = False) -> None:
    roles = weight_roles(network)
    if not roles["heads"]:
        raise VoxmixError("this network does not say where its encoder is. Give it a weight_roles method to freeze it.")
    for name, parameter in network.named_parameters():
        if name.startswith(roles["encoder"]):
            parameter.requires_grad_(except_stem and name.startswith(roles["stem"]))


def _head_rows(source: Plan, target: Plan) -> dict[int, int]:
    """For each output that both plans have, its old row by its new one. A class's row means nothing to a region."""
    if bool(source.regions) != bool(target.regions):
        return {}
    old = {plain(name): row for row, name in enumerate(source.outputs)}
    return {row: old[plain(name)] for row, name in enumerate(target.outputs) if plain(name) in old}


def _move_rows(old: Tensor, fresh: Tensor, rows: Mapping[int, int], dim: int) -> Tensor | None:
    old, moved = old.movedim(dim, 0), fresh.cpu().clone().movedim(dim, 0)
    if old.shape[1:] != moved.shape[1:]:
        return None
    moved[list(rows)] = old[list(rows.values())]
    return moved.movedim(0, dim)


def _adapt_stem(old: Tensor, source: Sequence[str], target: Sequence[str]) -> Tensor:
    """Channels move by name and new ones start silent. If no name matches, they go by position or share the sum."""
    free: list[str | None] = [plain(name) for name in source]
    new = torch.zeros(len(old), len(target), *old.shape[2:])
    for index, name in enumerate(map(plain, target)):
        if name in free:
            new[:, index] = old[:, free.index(name)]
            free[free.index(name)] = None
    if None in free:
        return new
    return old if len(source) == len(target) else new + old.sum(dim=1, keepdim=True) / len(target)


def _resize_bias_table(old: Tensor, rows: int, dims: int) -> Tensor | None:
    """Each offset keeps its bias, and offsets beyond the old window take the nearest one's."""
    before, after = round(len(old) ** (1 / dims)), round(rows ** (1 / dims))
    if before**dims != len(old):  # a table for slices does not fit a volume's windows, nor the other way round
        return None
    index = (torch.arange(after) + (before - after) // 2).clamp(0, before - 1)
    return old.view(*[before] * dims, -1)[torch.meshgrid([index] * dims, indexing="ij")].flatten(0, dims - 1)


_STEM, _TABLE = "swinViT.patch_embed.proj.weight", "swinViT.layers1.0.blocks.0.attn.relative_position_bias_table"
#: The encoder's entries. Whatever else such a file holds, such as the pretext tasks' heads, is not for this network.
_ENCODER = re.compile(r"(?:module\.)?(?:swinViT\.)?((?:patch_embed|layers\d+c?)\..+)")


def read_swin_encoder(path: Path, network: nn.Module) -> dict[str, Tensor]:
    """The file's encoder weights, under the names that they have in ``network``."""
    content, in_network = load_tensors(path), network.state_dict()
    if _STEM not in in_network:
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
    sizes, wanted = _sizes(weights), _sizes(in_network)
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
