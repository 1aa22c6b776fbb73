"""From a scan on its own grid to the network's input on the plan's grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import VoxmixError
from .io import MAX_VOXELS
from .like_nnunet import exact_spacing, network_axes, prepared, target_spacing
from .plan import Plan
from .resample import apply_matrices, axis_matrices, resample_classes
from .scaling import scaled
from .volume import Box, Volume, bounding_box, reorient

#: The class number of a voxel that has the data set's ignore label. Organs stop short of it.
IGNORED = 255


@dataclass(frozen=True)
class Trace:
    """What preparing a scan did, so that a prediction can go back.

    Attributes:
        affine, header, scan_axes: the scan's own geometry.
        axes: the orientation in which the remaining fields are given.
        shape, spacing: the scan's, in that orientation.
        box: the part of it that was kept, which holds every non-zero voxel.
    """

    affine: np.ndarray
    header: Any = field(repr=False)
    scan_axes: str
    axes: str
    shape: Sequence[int]
    spacing: Sequence[float]
    box: Box

    @property
    def box_shape(self) -> list[int]:
        return [part.stop - part.start for part in self.box]


def prepare_image(scan: Volume, plan: Plan, name: object = "the scan") -> tuple[np.ndarray, Trace]:
    """Orient, crop, resample with cubic splines and normalise a (channels, x, y, z) scan. ``name`` is for errors."""
    if len(scan.array) != plan.in_channels:
        remedy = (
            "If it is a time series, split it into one 3D file for each time point."
            if plan.in_channels == 1
            else "Give one 4D file, or one file a channel ending in _0000, _0001 and so on."
        )
        raise VoxmixError(
            f"{name}: has {len(scan.array)} channel(s), but the model takes {plan.in_channels} "
            f"({', '.join(plan.channels)}). {remedy}"
        )
    axes = network_axes(scan.axes, plan.nnunet["transpose"]) if "transpose" in plan.nnunet else plan.axes
    turned = scan.oriented(axes)
    box = bounding_box(np.asarray(turned.array.any(axis=0))) or tuple(slice(0, side) for side in turned.shape)
    # Rounded, so that the noise of a float32 header cannot tip a size or a rule one way or the other.
    spacing = exact_spacing(scan, axes) if plan.nnunet else [float(f"{side:.5g}") for side in turned.spacing]
    trace = Trace(scan.affine, scan.header, scan.axes, axes, turned.shape, spacing, box)
    shape = _prepared_shape(trace, plan)
    if math.prod(shape) * plan.in_channels > MAX_VOXELS or max(shape) < 3:
        fault = "too few" if max(shape) < 3 else f"past the limit of {MAX_VOXELS:,}"
        raise VoxmixError(
            f"{name}: its spacing of {spacing} mm makes it {shape} voxels at the model's {list(plan.spacing)} mm, "
            f"which is {fault}. Check the units in its header, and --spacing if you gave it."
        )
    if plan.nnunet:
        return prepared(turned.array[:, *box], spacing, shape, plan, name), trace
    matrices = axis_matrices(trace.box_shape, shape, spacing, order=3, smooth=True)
    channels, scalings = [], plan.scaling or [""] * plan.in_channels
    for channel, window, scaling in zip(turned.array, plan.intensity, scalings, strict=True):
        if scaling:
            channels.append(apply_matrices(scaled(channel[box], scaling, name), matrices))
        elif plan.nonzero and not window:
            channels.append(apply_matrices(_standardised_inside(channel[box]), matrices))
        else:
            channels.append(_normalise(apply_matrices(channel[box], matrices), window))
    return np.stack(channels), trace


def _prepared_shape(trace: Trace, plan: Plan) -> list[int]:
    if plan.nnunet:
        sides = zip(trace.box_shape, trace.spacing, target_spacing(plan, trace.spacing), strict=True)
        return [max(1, round(own / new * n)) for n, own, new in sides]
    sides = zip(trace.box_shape, trace.spacing, plan.spacing, strict=True)
    shape = [max(1, round(n * own / new)) for n, own, new in sides]
    if plan.own_slices and trace.spacing[0] > plan.spacing[0] / 3:  # thinner ones would not look like those of training
        shape[0] = trace.box_shape[0]
    return shape


def prepare_label(
    label: Volume, plan: Plan, trace: Trace, shape: Sequence[int], ignore: int | None = None
) -> np.ndarray:
    """A label map on its scan's grid, as class numbers on the prepared grid of ``shape``."""
    matrices = axis_matrices(trace.box_shape, shape, trace.spacing, order=1)
    return resample_classes(label_classes(label, plan, trace, ignore), matrices)


def label_classes(label: Volume, plan: Plan, trace: Trace, ignore: int | None = None) -> np.ndarray:
    """The same, oriented and cropped but not yet resampled."""
    classes = np.zeros(max(int(label.array.max()), *plan.label_values, ignore or 0) + 1, np.uint8)
    classes[list(plan.label_values)] = range(1, plan.class_count)
    if ignore:
        classes[ignore] = IGNORED
    cropped = np.ascontiguousarray(reorient(label.array, trace.scan_axes, trace.axes)[trace.box])
    return classes[cropped]


def _normalise(channel: np.ndarray, window: Mapping[str, float]) -> np.ndarray:
    if window:
        return (np.clip(channel, window["low"], window["high"]) - window["mean"]) / window["std"]
    return (channel - float(channel.mean(dtype=np.float64))) / (float(channel.std(dtype=np.float64)) or 1.0)


def _standardised_inside(channel: np.ndarray) -> np.ndarray:
    """Before resampling, which would leave no exact zeros to tell the outside by."""
    inside = channel != 0
    if not inside.any():
        return channel
    values = channel[inside].astype(np.float64)
    return (channel - float(values.mean())) / (float(values.std()) or 1.0) * inside
