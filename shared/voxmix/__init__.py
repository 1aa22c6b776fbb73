"""MONAI Bundles for 3D medical segmentation in which one component changes at a time."""

from . import moved  # noqa: F401

__version__ = "0.3.0"
