"""MONAI Bundles for 3D medical segmentation in which one component changes at a time."""

__version__ = "0.3.0"
