"""The networks. Nothing here knows of files."""

from .ablation import remove_modules
from .layers import Site
from .mixer.mixers import MIXERS
from .mixer.network import MixerUNet
from .mixer.reference import import_reference_weights
from .unets import unet
from .unets.nnunet import BaselineUNet, PlannedUNet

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
