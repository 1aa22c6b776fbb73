"""From a network as it was built to one that is ready to train: ablated, leaning to the background, pretrained."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ..console import say
from ..data.plan import Plan
from ..errors import VoxmixError
from ..nets.ablation import remove_modules, transformer_modules
from ..train.swin_weights import read_swin_encoder
from ..train.transfer import freeze_encoder, transfer_weights
from ..weights import load_tensors
from . import live
from .catalog import WEIGHTS
from .identity import same_config
from .networks import SEGMENTERS
from .record import Record, read_record
from .settings import Settings

MIXING = ("mixer", "position", "norm")


def ablated(network: nn.Module, ablate: bool | list[str] | None, plan: Plan) -> nn.Module:
    """``network`` without the modules that ``ablate`` names. If that is true, the network must have been built so."""
    if ablate is True and not getattr(network, "ablated", False):
        if names := transformer_modules(network):
            raise VoxmixError(
                "ablate does not know what to remove from this network. Name the modules, as in "
                f"--ablate '{','.join(names[:8])}'."
            )
        raise VoxmixError("this network has no Transformer to ablate. Leave ablate out, or name the modules to remove.")
    if isinstance(ablate, list):
        remove_modules(network, ablate, (1, plan.in_channels, *plan.patch_size))
    return network


def lineage(variant: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The variant and its mixing. For self-supervised pretraining they are the encoder's, unless ``given``."""
    mixing = {name: given[name] for name in MIXING if given.get(name) is not None}
    return {"variant": variant, **(SEGMENTERS[variant].mixing if variant in SEGMENTERS else {}), **mixing}


def lineage_of(record: Record) -> dict[str, Any]:
    return lineage(record.identity.get("encoder", record.variant), record.identity)


def load_pretrained(network: nn.Module, settings: Settings, plan: Plan, variant: str) -> None:
    """Load ``settings.pretrained``: a trained bundle, a self-supervised one, or a file with Swin UNETR's encoder."""
    source: Path = settings.pretrained
    if source.is_file():
        weights = read_swin_encoder(source, network)
        channels = [""] * weights["swinViT.patch_embed.proj.weight"].shape[1]
        then = replace(plan, channels=channels)
        say(f"note: {source} does not say which scans it has seen. See to it that you do not test on them.")
    else:
        old = read_record(source)
        _require_kin(source, lineage_of(old), lineage(variant, live.config()))
        weights, then = load_tensors(source / WEIGHTS), Plan(**old.plan)
        if old.self_supervised:  # the tasks' heads stay behind
            weights = {
                name.removeprefix("encoder."): one for name, one in weights.items() if name.startswith("encoder.")
            }
    try:
        say(f"{source}: {transfer_weights(network, weights, then, plan)}")
    except VoxmixError as error:
        raise VoxmixError(f"{source}: {error}") from None
    if settings.freeze_encoder:  # a frozen stem could never learn a new channel
        freeze_encoder(network, except_stem=plan.in_channels > then.in_channels)


def _require_kin(source: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if (old := then["variant"]) != now["variant"]:
        raise VoxmixError(f"{source}: is the variant {old}, not {now['variant']}. Train {old} from it.")
    for name in MIXING:
        if not same_config(then.get(name), now.get(name)):
            raise VoxmixError(f"{source}: was trained with {name} {then.get(name)}. Give this run the same {name}.")
