"""The encoders that self-supervision can train: each is that of a bundle, built as that bundle builds it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..bundle.settings import Settings
from ..bundle.table import ARCHITECTURE
from ..errors import VoxmixError, unknown
from ..nets import MixerUNet, unet
from ..nets.published import SwinUNETR
from ..transforms.plan import Plan
from ..zoo.networks import NETWORKS
from ..zoo.variants import VARIANTS
from .fitting import fit_architecture

ENCODERS = {name: network for name, network in NETWORKS.items() if network.target == "SwinUNETR"} | VARIANTS


def _mixing(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    if name not in ENCODERS:
        raise unknown("encoder", name, ENCODERS)
    own, changed = ENCODERS[name].mixing, {key: value for key, value in given.items() if value is not None}
    if foreign := changed.keys() - own.keys():
        raise VoxmixError(f"the encoder {name} has no {min(foreign)} to set. Leave it out.")
    return own | changed


def fit_encoder(settings: Settings, plan: Plan, **mixing: Any) -> dict[str, Any]:
    """The architecture that the bundle ``settings.encoder`` has at this preset, with the settings given here."""
    mixing = _mixing(settings.encoder, mixing)
    presets = ENCODERS[settings.encoder].presets
    given = {name: value for name, value in settings.values.items() if name in ARCHITECTURE}
    if foreign := [name for name in given.keys() - presets["thesis"].keys() if given[name]]:
        raise VoxmixError(f"the encoder {settings.encoder} has no {min(foreign)} to set. Leave it out.")
    if isinstance(ablate := given.get("ablate"), list) or (ablate and settings.encoder == "unet"):
        raise VoxmixError("in pretraining, ablate is True or False, and needs an encoder with a Transformer.")
    given = {name: value for name, value in given.items() if name in presets["thesis"]}
    own = Settings(preset=settings.preset, presets=presets, pretrained=settings.pretrained, **given)
    return fit_architecture(own, plan, **mixing)


def build_encoder(
    name: str,
    architecture: Mapping[str, Any],
    in_channels: int,
    patch_size: Sequence[int],
    checkpointing: bool = False,
    **mixing: Any,
) -> nn.Module:
    """The whole network of the bundle ``name``. ``mixing`` may replace its mixer, position and norm."""
    mixing = _mixing(name, mixing)
    arguments = {"in_channels": in_channels, "checkpointing": checkpointing, **architecture}
    if name in NETWORKS:
        return SwinUNETR(**arguments)
    return MixerUNet(**arguments, **mixing, patch_size=patch_size) if mixing else unet(**arguments)
