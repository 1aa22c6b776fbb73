"""Spacing, patch, topology and batch, as nnU-Net v2 plans its ``3d_fullres`` configuration."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..dataset.survey import Survey
from ..errors import VoxmixError
from ..nets.unets.nnunet import stage_blocks, stage_widths, topology, total_stride
from .preprocessing import axis_order, target_spacing

#: nnU-Net's measure of memory: how many values the feature maps of one patch may have per GB, at a batch of two.
_VALUES_PER_GB = {"plain": 560e6 / 8, "ResEnc M": 680e6 / 8, "ResEnc L": 2100e6 / 24}


@dataclass(frozen=True, kw_only=True)
class NNUNetPlan:
    """Triples follow the axes of the plan that :func:`make_plan` makes of the same cases.

    Attributes:
        planner: which of nnU-Net's planners it follows: ``plain``, ``ResEnc M`` or ``ResEnc L``.
        median_shape: of the scans, in voxels of ``spacing``, without their margins of zeros.
        batch_dice: whether the Dice loss pools the batch, as it does if nnU-Net would add a low-resolution stage.
        nonzero: whether the margins of zeros are over a quarter of the median scan, so that MRI is normalised without.
    """

    planner: str
    spacing: list[float]
    median_shape: list[float]
    patch_size: list[int]
    strides: list[list[int]]
    kernels: list[list[int]]
    batch_size: int
    batch_dice: bool
    nonzero: bool


def plan_like_nnunet(
    surveys: Sequence[Survey],
    channels: int,
    classes: int,
    memory_gb: float,
    residual: bool = False,
    axes: list[int] | None = None,
) -> NNUNetPlan:
    """What nnU-Net plans for these cases at a memory target. ``classes`` counts the background.

    With ``residual`` it follows the ResEnc M planner below 24 GB and the ResEnc L planner from there on. nnU-Net's
    measure of memory leaves the input out, so the number of ``channels`` changes nothing.
    """
    cropped = [replace(survey, shape=survey.nonzero_shape or survey.shape) for survey in surveys]
    spacing = _spacing(cropped)
    shape = np.median([np.round(np.divide(survey.spacing, spacing) * survey.shape) for survey in cropped], axis=0).clip(
        1
    )
    # nnU-Net puts the coarsest axis first however little coarser it is, and the order settles ties between axes.
    order = sorted(range(3), key=lambda axis: axis != spacing.argmax())
    back = [order.index(axis) for axis in axes or axis_order(surveys)]
    spacing, shape = spacing[order], shape[order]

    planner = "plain" if not residual else "ResEnc M" if memory_gb < 24 else "ResEnc L"
    allowed = _VALUES_PER_GB[planner] * memory_gb
    values = partial(feature_values, classes=classes, residual=residual)
    fit = partial(_fit, fits=lambda patch, strides: values(patch, strides) <= allowed)
    patch, strides, kernels = fit(spacing, shape)
    # A batch holds at most a twentieth of the data set, or all of it for ResEnc.
    most = round(shape.prod() * len(surveys) * (1 if residual else 0.05) / math.prod(patch))
    kept = np.median([math.prod(survey.nonzero_shape or survey.shape) / math.prod(survey.shape) for survey in surveys])
    return NNUNetPlan(
        planner=planner,
        spacing=spacing[back].tolist(),
        median_shape=shape[back].tolist(),
        patch_size=[patch[axis] for axis in back],
        strides=[[triple[axis] for axis in back] for triple in strides],
        kernels=[[triple[axis] for axis in back] for triple in kernels],
        batch_size=max(min(round(allowed / values(patch, strides) * 2), most), 2),
        batch_dice=_needs_low_resolution(spacing, shape, lambda *scan: fit(*scan)[0]),
        nonzero=bool(kept < 0.75),
    )


def feature_values(patch: Sequence[int], strides: list[list[int]], classes: int, residual: bool) -> int:
    """How many values the convolutions of :class:`PlannedUNet` give for one patch, with one head."""
    stages = len(strides)
    encoder, decoder = stage_blocks(stages, residual)
    total, voxels = classes * math.prod(patch), math.prod(patch)
    for stage, width in enumerate(stage_widths(stages)):
        voxels //= math.prod(strides[stage])
        maps = 2 * encoder[stage] + 1 if residual else encoder[stage]  # the one more is the stem, or the shortcut
        if stage < stages - 1:
            maps += 1 + decoder[-1 - stage]
        total += maps * width * voxels
    return total


def _spacing(surveys: Sequence[Survey]) -> np.ndarray:
    """The target spacing, in which the coarsest axis of the median scan stays the coarsest."""
    spacing, coarse = target_spacing(surveys), np.median([survey.spacing for survey in surveys], axis=0).argmax()
    if spacing[coarse] < spacing.max():
        spacing[coarse] = spacing.max() + 1e-5
    return spacing


def _fit(
    spacing: np.ndarray, shape: np.ndarray, fits: Callable[[list[int], list[list[int]]], bool]
) -> tuple[list[int], list[list[int]], list[list[int]]]:
    """From a cube in mm of 256³ voxels, shorten the side that covers most of the scan until the patch ``fits``."""
    mm = spacing.tolist()
    sides = np.minimum(np.round(256 * np.cbrt(spacing.prod()) / spacing), shape).tolist()
    while True:
        strides, kernels = topology(mm, sides)
        steps = total_stride(strides)
        patch = [math.ceil(side / step) * step for side, step in zip(sides, steps, strict=True)]
        if fits(patch, strides):
            return patch, strides, kernels
        if len(strides) < 3:
            raise VoxmixError("no patch of nnU-Net's fits into so little memory. Give a larger --memory_gb.")
        axis = max((2, 1, 0), key=lambda axis: (patch[axis] > 1) * patch[axis] / shape[axis])
        # A shorter side may be halved once less, and then it can shrink by a smaller step.
        sides = [*patch[:axis], patch[axis] - steps[axis], *patch[axis + 1 :]]
        sides[axis] = patch[axis] - total_stride(topology(mm, sides)[0])[axis]


def _needs_low_resolution(
    spacing: np.ndarray, shape: np.ndarray, patch_for: Callable[[np.ndarray, np.ndarray], list[int]]
) -> bool:
    """Whether a patch covers a quarter of the scan only once the scan has been resampled to half its voxels."""
    coarser, smaller = spacing.copy(), shape
    while math.prod(patch_for(coarser, smaller if smaller is shape else smaller.round())) < smaller.prod() / 4:
        fine = coarser.max() / coarser > 2
        coarser[fine if fine.any() else ...] *= 1.03
        smaller = spacing / coarser * shape
        if shape.prod() / smaller.prod() >= 2:
            return True
    return False
