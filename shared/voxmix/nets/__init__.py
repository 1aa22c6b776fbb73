"""The networks. Nothing here knows of files."""

from .ablation import remove_modules
from .baseline import BaselineUNet
from .layouts import unet
from .mixer_unet import MixerUNet
from .mixers import MIXERS, Site
from .planned import PlannedUNet
from .reference import import_reference_weights

__all__ = [
    "MIXERS",
    "BaselineUNet",
    "MixerUNet",
    "PlannedUNet",
    "Site",
    "import_reference_weights",
    "remove_modules",
    "unet",
]
