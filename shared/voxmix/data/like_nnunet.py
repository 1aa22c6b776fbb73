"""Normalising and resampling a scan as nnU-Net v2 does, for the models that it trained.

It normalises before it resamples, never blurs, and keeps the spline within the range of the values.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from .plan import Plan
from .resample import ANISOTROPY_LIMIT, apply_matrices, spline_matrix
from .scaling import scaled
from .volume import Volume, axis_indices


def network_axes(stored: str, transpose: Sequence[int]) -> str:
    """The directions of nnU-Net's array for a file with the axes ``stored``. Its readers reverse them."""
    return "".join(stored[::-1][axis] for axis in transpose)


def exact_spacing(scan: Volume, axes: str) -> list[float]:
    """The voxel size along ``axes`` as nnU-Net reads it, to the last bit: that decides a size of 52.5 voxels."""
    sides = np.array([f"{side:.7g}" for side in scan.spacing], np.float32)
    if scan.header is not None and np.allclose(stated := scan.header["pixdim"][1:4], sides, rtol=1e-5):
        sides = stated
    return [float(sides[axis]) for axis in axis_indices(axes, scan.axes)]


def target_spacing(plan: Plan, spacing: Sequence[float]) -> list[float]:
    return [spacing[0] if plan.own_slices else plan.spacing[0], *plan.spacing[1:]]


def slice_axis(before: Sequence[float], after: Sequence[float], forced: bool | None) -> int | None:
    """The axis that is resampled apart from the others, going from one voxel size to another."""
    thick = [one for one in (before, after) if max(one) / min(one) > ANISOTROPY_LIMIT]
    spacing = before if forced else thick[0] if thick and forced is None else ()
    coarsest = [axis for axis, side in enumerate(spacing) if side == max(spacing)]
    return coarsest[0] if len(coarsest) == 1 else None


def matrices_between(
    source: Sequence[int], target: Sequence[int], order: int, apart: int | None, order_apart: int
) -> list[np.ndarray]:
    """For each axis, the (target, source) weights. The places are rounded as nnU-Net's, which settles ties."""
    return [
        spline_matrix(np.eye(old, dtype=np.float32), old / new * (np.arange(new) + 0.5) - 0.5, own)
        if old != new
        else np.eye(old, dtype=np.float32)
        for axis, (old, new) in enumerate(zip(source, target, strict=True))
        for own in [order_apart if axis == apart else order]
    ]


def prepared(
    cropped: np.ndarray, spacing: Sequence[float], shape: Sequence[int], plan: Plan, name: object
) -> np.ndarray:
    """An oriented and cropped (channels, d, h, w) scan as the network's input of ``shape``."""
    rules = plan.nnunet
    apart = slice_axis(spacing, target_spacing(plan, spacing), rules["separate_z"])
    matrices = matrices_between(cropped.shape[1:], shape, rules["order"], apart, rules["order_z"])
    inside = _filled(np.asarray(cropped.any(axis=0))) if any(rules["masked"]) else None
    channels = []
    for channel, window, scaling, masked in zip(
        cropped, plan.intensity, plan.scaling or [""] * len(cropped), rules["masked"], strict=True
    ):
        values = np.array(channel, np.float32, order="C")
        values = scaled(values, scaling, name) if scaling else _normalised(values, window, inside if masked else None)
        channels.append(values if list(values.shape) == list(shape) else _resampled(values, matrices, apart))
    return channels[0][None] if len(channels) == 1 else np.stack(channels)


def _normalised(values: np.ndarray, window: Mapping[str, Any], inside: np.ndarray | None) -> np.ndarray:
    """In place."""
    if window:
        values.clip(window["low"], window["high"], out=values)
        mean, std = window["mean"], window["std"]
    else:
        sample = values if inside is None else values[inside]
        mean, std = float(sample.mean()), float(sample.std())
    values -= mean
    values /= max(std, 1e-8)
    return values if inside is None else np.multiply(values, inside, out=values)


def _resampled(values: np.ndarray, matrices: Sequence[np.ndarray], apart: int | None) -> np.ndarray:
    within = tuple(axis for axis in range(3) if axis != apart)
    low, high = values.min(within, keepdims=True), values.max(within, keepdims=True)
    values = apply_matrices(values, [one if at in within else np.eye(one.shape[1]) for at, one in enumerate(matrices)])
    values.clip(low, high, out=values)
    return apply_matrices(values, [np.eye(len(one)) if at in within else one for at, one in enumerate(matrices)])


def _filled(mask: np.ndarray) -> np.ndarray:
    """As ``ndimage.binary_fill_holes``, in one pass."""
    pieces = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return pieces[1:-1, 1:-1, 1:-1] != pieces[0, 0, 0]
