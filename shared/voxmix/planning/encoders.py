"""The plan and the encoder of a self-supervised run. Each encoder is a bundle's, built as that bundle builds it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from ..config.settings import ARCHITECTURE, Settings
from ..config.workflow import Config
from ..dataset.cases import DataSet
from ..dataset.survey import Survey
from ..errors import VoxmixError, unknown
from ..nets import MixerUNet, unet
from ..nets.published import SwinUNETR
from ..transforms.plan import Plan
from ..zoo import template
from ..zoo.networks import NETWORKS
from ..zoo.variants import VARIANTS
from .preprocessing import coarsen, make_plan, with_units
from .request import Request, read_request
from .unlabelled import FOREGROUND

ENCODERS = {name: network for name, network in NETWORKS.items() if network.target == "SwinUNETR"} | VARIANTS
#: A fitted spacing is coarse enough for a scan's foreground to be three times this many crops at most.
_CROPS = 8


def encoder_mixing(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The mixer, position and norm of the encoder ``name``, with those of ``given`` that are not null."""
    if name not in ENCODERS:
        raise unknown("encoder", name, ENCODERS)
    usual, changed = ENCODERS[name].mixing, {key: value for key, value in given.items() if value is not None}
    if foreign := changed.keys() - usual.keys():
        raise VoxmixError(f"the encoder {name} has no {min(foreign)} to set. Leave it out.")
    return usual | changed


def encoder_request(settings: Settings) -> Request:
    """What the encoder's own bundle would be asked for, at this run's preset, length and architecture."""
    encoder_mixing(settings.encoder, {})
    tree = template.train(ENCODERS[settings.encoder])
    sizes = {name: value for name, value in settings.values.items() if name in ARCHITECTURE}
    if foreign := [name for name in sizes.keys() - tree.keys() if sizes[name]]:
        raise VoxmixError(f"the encoder {settings.encoder} has no {min(foreign)} to set. Leave it out.")
    if isinstance(settings.ablate, list) or (settings.ablate and settings.encoder == "unet"):
        raise VoxmixError("in pretraining, ablate is True or False, and needs an encoder with a Transformer.")
    shared = [
        name for name in ("pretrained", "max_steps", "max_minutes", "spacing", "patch_size") if name in settings.given
    ]
    given = {name: value for name, value in settings.values.items() if name in tree and name in (*sizes, *shared)}
    return read_request(Config(tree).override(preset=settings.preset, **given))


def require_square(settings: Settings) -> None:
    for name in ("patch_size", "spacing"):
        triple = getattr(settings, name)
        if triple != "auto" and triple[1] != triple[2]:
            raise VoxmixError(f"{name} is {triple}, which would give a quarter turn away. Make its last two equal.")


def plan_for_scans(settings: Settings, dataset: DataSet, surveys: Sequence[Survey], order: list[int]) -> Plan:
    """The plan of unlabelled scans. Crops and voxels are square in the slice plane, in which views turn."""
    spacing = None if settings.spacing == "auto" else settings.spacing
    patch_size = None if settings.patch_size == "auto" else settings.patch_size
    plan = make_plan(
        surveys,
        FOREGROUND,
        dataset.description.channels,
        spacing=spacing,
        patch_size=patch_size or [1, 1, 1],
        mirror_axes=(),
        ct_window=None if settings.ct_window == "auto" else settings.ct_window,
        normalise="unit",
        order=order,
    )
    plan = with_units(plan, dataset.description, surveys, settings.suv_scale)
    sides = np.array([plan.spacing[0], *[max(plan.spacing[1:])] * 2])
    if patch_size:
        patch_size = [patch_size[0], *[min(patch_size[1:])] * 2]
    else:
        if not spacing:
            extent_mm = plan.ordered(np.median([survey.extent for survey in surveys], axis=0))
            sides = coarsen(sides, extent_mm, _CROPS * settings.patch_voxels)
        sizes_mm = [np.multiply(survey.shape, survey.spacing) for survey in surveys]
        small = plan.ordered(np.percentile(sizes_mm, 10, axis=0)) / sides
        fitting = np.minimum([small[0], *[small[1:].min()] * 2], settings.patch_voxels ** (1 / 3) + 0.5)
        patch_size = (np.maximum(fitting // 8, 2) * 8).astype(int).tolist()
    return replace(plan, spacing=[float(f"{side:.5g}") for side in sides], patch_size=patch_size, single_piece=[])


def build_encoder(
    name: str,
    architecture: Mapping[str, Any],
    in_channels: int,
    patch_size: Sequence[int],
    checkpointing: bool = False,
    **mixing: Any,
) -> nn.Module:
    """The whole network of the bundle ``name``. ``mixing`` may replace its mixer, position and norm."""
    mixing = encoder_mixing(name, mixing)
    arguments = {"in_channels": in_channels, "checkpointing": checkpointing, **architecture}
    if name in NETWORKS:
        return SwinUNETR(**arguments)
    return MixerUNet(**arguments, **mixing, patch_size=patch_size) if mixing else unet(**arguments)
