"""The ways of scaling a channel that nnU-Net's ``channel_names`` can ask for, besides CT and the z-score."""

import numpy as np

from ..errors import VoxmixError
from .names import plain

#: The least and greatest value that each way takes. The cache and a GPU hold scans as float16.
_RANGES = {"noNorm": (-65504, 65504), "rescale_to_0_1": (-np.inf, np.inf), "rgb_to_0_1": (0, 255)}


def scaling_of(channel: str) -> str:
    """The way that a channel's name asks for, in nnU-Net's spelling; empty for any other name."""
    return next((name for name in _RANGES if plain(name) == plain(channel)), "")


def scaled(channel: np.ndarray, scaling: str, name: object) -> np.ndarray:
    """One channel before resampling, which would move its extremes. ``name`` is the scan's, for errors."""
    low, high, (least, greatest) = float(channel.min()), float(channel.max()), _RANGES[scaling]
    if low < least or high > greatest:
        raise VoxmixError(
            f"{name}: has values from {low:g} to {high:g}, but a channel called {scaling} takes {least} to {greatest}. "
            "Scale the scan, or train with another channel name in dataset.json."
        )
    if scaling == "rescale_to_0_1":
        return (channel - low) / (high - low or 1.0)
    return channel / 255 if scaling == "rgb_to_0_1" else channel
