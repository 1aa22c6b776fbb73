"""From a scan on its own grid to the network's input on the plan's grid, in voxmix's way or in nnU-Net's.

nnU-Net's way, for imported models, normalises before it resamples, never blurs, and keeps the spline within the range
of the values. TotalSegmentator's models get a scan that has been zoomed before all that.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import ndimage

from ..dataset.description import scaled
from ..errors import VoxmixError
from ..image.formats import MAX_VOXELS
from ..image.resample import ANISOTROPY_LIMIT, apply_matrices, axis_matrices, resample_classes, spline_matrix
from ..image.volume import Box, Volume, axis_indices, bounding_box, nonzero_box, reorient
from .plan import Plan

#: The class number of a voxel that has the data set's ignore label. Organs stop short of it.
IGNORED = 255
#: TotalSegmentator drops the fractions of a zoomed scan. They are kept in one whose values span less than this.
_LEAST_RANGE = 100


@dataclass(frozen=True)
class Trace:
    """What preparing a scan did, so that a prediction can go back.

    Attributes:
        affine, header, scan_axes: the scan's own geometry.
        axes: the orientation in which the remaining fields are given.
        shape, spacing: the scan's, in that orientation.
        box: the part of it that was kept, which holds every non-zero voxel of the scan or of its crop.
        zoomed: if the scan was zoomed first, what was then done to the zoomed one.
        nearest: for each axis and each plane of ``box``, the nearest plane in the box of ``zoomed``.
    """

    affine: np.ndarray
    header: Any = field(repr=False)
    scan_axes: str
    axes: str
    shape: Sequence[int]
    spacing: Sequence[float]
    box: Box
    zoomed: "Trace | None" = None
    nearest: Sequence[np.ndarray] = field(default=(), repr=False)

    @property
    def box_shape(self) -> list[int]:
        return [part.stop - part.start for part in self.box]


def require_axes(plan: Plan, bundle: object = "BUNDLE") -> None:
    if "transpose" in plan.nnunet:
        raise VoxmixError(
            "the model was imported without the axis order of its training scans, so left and right could be "
            f"exchanged. Add that once: 'voxmix upgrade {bundle} --training_scans SCAN', or with '--axes LPS'."
        )


def prepare_image(
    scan: Volume, plan: Plan, name: object = "the scan", crop: np.ndarray | None = None
) -> tuple[np.ndarray, Trace]:
    """Orient, crop, resample with cubic splines and normalise a (channels, x, y, z) scan. ``name`` is for errors.

    ``crop`` marks the only box of the scan that the network is to see.
    """
    require_axes(plan)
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
    axes, turned = plan.axes, scan.oriented(plan.axes)
    inside = None if crop is None else reorient(crop, scan.axes, axes)
    if "zoom" in plan.nnunet:  # margins of zeros are cut off after zooming
        box = (inside is not None and bounding_box(inside)) or tuple(slice(0, side) for side in turned.shape)
    else:
        box = nonzero_box(turned.array if inside is None else turned.array * inside)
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
    if "zoom" in plan.nnunet:
        return _prepared_as_totalsegmentator(turned.array[:, *box], trace, plan, name)
    if plan.nnunet:
        return _prepared_as_nnunet(turned.array[:, *box], spacing, shape, plan, name), trace
    matrices = axis_matrices(trace.box_shape, shape, spacing, order=3, smooth=True)
    channels, scalings = [], plan.scaling or [""] * plan.in_channels
    for channel, window, scaling in zip(turned.array, plan.intensity, scalings, strict=True):
        if scaling:
            channels.append(apply_matrices(scaled(channel[box], scaling, name), matrices))
        elif plan.nonzero and not window:
            channels.append(apply_matrices(_standardised_inside(channel[box]), matrices))
        else:
            channels.append(_standardised(apply_matrices(channel[box], matrices), window))
    return np.stack(channels), trace


def _prepared_shape(trace: Trace, plan: Plan) -> list[int]:
    if plan.nnunet:
        sides = zip(trace.box_shape, trace.spacing, target_spacing(plan, trace.spacing), strict=True)
        return [max(1, round(mm / new * n)) for n, mm, new in sides]
    sides = zip(trace.box_shape, trace.spacing, prepared_spacing(plan, trace.spacing), strict=True)
    return [max(1, round(n * mm / new)) for n, mm, new in sides]


def prepared_spacing(plan: Plan, spacing: Sequence[float]) -> list[float]:
    """That of a scan with this ``spacing``, in the plan's axes. Its own slices stay, unless they are much thinner."""
    keeps_slices = plan.own_slices and spacing[0] > plan.spacing[0] / 3
    return [spacing[0] if keeps_slices else plan.spacing[0], *plan.spacing[1:]]


def prepare_label(
    label: Volume, plan: Plan, trace: Trace, shape: Sequence[int], ignore: int | None = None
) -> np.ndarray:
    """A label map on its scan's grid, as class numbers on the prepared grid of ``shape``."""
    matrices = axis_matrices(trace.box_shape, shape, trace.spacing, order=1)
    return resample_classes(label_classes(label, plan, trace, ignore), matrices)


def label_classes(label: Volume, plan: Plan, trace: Trace, ignore: int | None = None) -> np.ndarray:
    """A label map as class numbers, oriented and cropped but not yet resampled."""
    classes = np.zeros(max(int(label.array.max()), *plan.label_values, ignore or 0) + 1, np.uint8)
    classes[list(plan.label_values)] = range(1, plan.class_count)
    if ignore:
        classes[ignore] = IGNORED
    cropped = np.ascontiguousarray(reorient(label.array, trace.scan_axes, trace.axes)[trace.box])
    return classes[cropped]


def _standardised(channel: np.ndarray, window: Mapping[str, float]) -> np.ndarray:
    if window:
        return (np.clip(channel, window["low"], window["high"]) - window["mean"]) / window["std"]
    return (channel - float(channel.mean(dtype=np.float64))) / (float(channel.std(dtype=np.float64)) or 1.0)


def _standardised_inside(channel: np.ndarray) -> np.ndarray:
    """Standardise the non-zero voxels. That comes before resampling, which would leave no exact zeros."""
    inside = channel != 0
    if not inside.any():
        return channel
    values = channel[inside].astype(np.float64)
    return (channel - float(values.mean())) / (float(values.std()) or 1.0) * inside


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
    thick = [sizes for sizes in (before, after) if max(sizes) / min(sizes) > ANISOTROPY_LIMIT]
    spacing = before if forced else thick[0] if thick and forced is None else ()
    coarsest = [axis for axis, side in enumerate(spacing) if side == max(spacing)]
    return coarsest[0] if len(coarsest) == 1 else None


def matrices_between(
    source: Sequence[int], target: Sequence[int], order: int, apart: int | None, order_apart: int
) -> list[np.ndarray]:
    """For each axis, the (target, source) weights. The places are rounded as nnU-Net's, which settles ties."""
    matrices = [np.eye(old, dtype=np.float32) for old in source]
    for axis, (old, new) in enumerate(zip(source, target, strict=True)):
        if old != new:
            places = old / new * (np.arange(new) + 0.5) - 0.5
            matrices[axis] = spline_matrix(matrices[axis], places, order_apart if axis == apart else order)
    return matrices


def _prepared_as_totalsegmentator(
    cropped: np.ndarray, trace: Trace, plan: Plan, name: object
) -> tuple[np.ndarray, Trace]:
    """Zoom linearly, keeping the centres of the corner voxels in place, and go on as nnU-Net does."""
    rules = dict(plan.nnunet)
    voxel, array = rules.pop("zoom"), reorient(cropped, trace.axes, "RAS")
    factors = np.take(trace.spacing, axis_indices("RAS", trace.axes)) / voxel
    if (factors != 1).any():
        factors = np.maximum(factors, 1 / np.array(array.shape[1:]))  # a single slice stays one
        array = np.stack([_zoomed(channel, factors) for channel in array])
    image, zoomed = prepare_image(Volume(array, np.diag([*voxel, 1])), replace(plan, nnunet=rules), name)
    box, nearest = [], []
    for part, kept, side in zip(trace.box, zoomed.box, zoomed.shape, strict=True):
        planes = ndimage.zoom(np.arange(side), (part.stop - part.start) / side, order=0, mode="nearest")
        start, stop = np.searchsorted(planes, [kept.start, kept.stop]).tolist()
        box.append(slice(part.start + start, part.start + stop))
        nearest.append(planes[start:stop] - kept.start)
    return image, replace(trace, box=tuple(box), zoomed=zoomed, nearest=nearest)


def _zoomed(channel: np.ndarray, factors: np.ndarray) -> np.ndarray:
    values = ndimage.zoom(channel, factors, np.float64, order=1, mode="nearest")
    return (np.trunc(values) if np.ptp(values) >= _LEAST_RANGE else values).astype(np.float32)


def _prepared_as_nnunet(
    cropped: np.ndarray, spacing: Sequence[float], shape: Sequence[int], plan: Plan, name: object
) -> np.ndarray:
    """An oriented and cropped (channels, d, h, w) scan as the network's input of ``shape``."""
    rules = plan.nnunet
    apart = slice_axis(spacing, target_spacing(plan, spacing), rules["separate_z"])
    matrices = matrices_between(cropped.shape[1:], shape, rules["order"], apart, rules["order_z"])
    inside = _filled(np.asarray(cropped.any(axis=0))) if any(rules["masked"]) else None
    channels = []
    scalings = plan.scaling or [""] * len(cropped)
    for channel, window, scaling, masked in zip(cropped, plan.intensity, scalings, rules["masked"], strict=True):
        values = np.array(channel, np.float32, order="C")
        values = scaled(values, scaling, name) if scaling else _normalised(values, window, inside if masked else None)
        channels.append(values if list(values.shape) == list(shape) else _resampled(values, matrices, apart))
    return channels[0][None] if len(channels) == 1 else np.stack(channels)


def _normalised(values: np.ndarray, window: Mapping[str, Any], inside: np.ndarray | None) -> np.ndarray:
    """As nnU-Net does it, in place. With ``inside``, only those voxels count, and the others become 0."""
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
    first = [np.eye(matrix.shape[1]) if axis == apart else matrix for axis, matrix in enumerate(matrices)]
    second = [matrix if axis == apart else np.eye(len(matrix)) for axis, matrix in enumerate(matrices)]
    values = apply_matrices(values, first)
    return apply_matrices(values.clip(low, high, out=values), second)


def _filled(mask: np.ndarray) -> np.ndarray:
    """As ``ndimage.binary_fill_holes``, in one pass."""
    pieces = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return pieces[1:-1, 1:-1, 1:-1] != pieces[0, 0, 0]
