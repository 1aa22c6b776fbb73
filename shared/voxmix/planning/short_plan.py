"""Spacing, patch and batch for a run of minutes, in which every voxel of a step has to pay its way."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np
from scipy import ndimage

from ..dataset.survey import Survey
from ..image.volume import Volume
from ..nets.unets.nnunet import topology, total_stride
from .preprocessing import axis_order, coarsen, fit_patch, target_spacing, usual_sizes

#: What a step takes in a run of ten minutes on a CPU: patches of one slice, or of several.
SLICE_PIXELS, SLICE_BATCH = 96 * 96, 8
BLOCK_VOXELS, BLOCK_BATCH = 32 * 48 * 32, 2
#: Slices this many times thicker than the pixels are taken one at a time.
THICK = 3
#: The share of a slice's patch that the organs span, and a voxel's side as a share of the thinnest organ's width.
_SPAN, _FINENESS = 0.65, 0.075
#: Voxels that are larger by less than the first factor would blur the labels and show little more. Up to the second,
#: they grow by a part of it, so that the spacing does not jump.
_HARDLY, _CLEARLY = 1.25, 1.6


@dataclass(frozen=True)
class ShortPlan:
    """Triples follow the plan's axes. ``native`` is the spacing that nnU-Net would take."""

    native: list[float]
    spacing: list[float]
    patch_size: list[int]
    batch_size: int


def plan_short_run(
    surveys: Sequence[Survey],
    thinnest_mm: float,
    size: float = 1.0,
    *,
    flat: bool | None = None,
    spacing: Sequence[float] | None = None,
    multiple: Sequence[int] = (1, 1, 1),
    order: list[int] | None = None,
    coarsest: Sequence[float] = (math.inf,) * 3,
    steady: bool = True,
) -> ShortPlan:
    """``size`` multiplies the voxels of a patch. ``flat`` asks for patches of one slice, or forbids them.

    A spacing that is not given is nowhere larger than ``coarsest``. Before voxmix 0.6, plans were not ``steady``.
    """
    order = order or axis_order(surveys)
    native = target_spacing(surveys)[order]
    size_mm, extent_mm = (sizes[order] for sizes in usual_sizes(surveys))
    finest = np.maximum(native, _FINENESS * thinnest_mm / size**0.25)
    in_slice = np.maximum(finest[1:], extent_mm[1:].max() / _SPAN / math.sqrt(SLICE_PIXELS * size))
    usual_step = np.median([survey.spacing[order[0]] for survey in surveys])
    in_slice = np.minimum(in_slice, coarsest[1:])
    is_thick = usual_step >= THICK * in_slice.max()  # then each scan keeps its own slices
    sliced = np.array(spacing or [usual_step if is_thick else min(usual_step, coarsest[0]), *in_slice])
    single = size_mm[0] < 4 * sliced[0]  # a block of so few slices would be nearly all padding
    if (single or sliced[0] >= THICK * sliced[1:].max()) if flat is None else flat:
        step = max(16, *multiple)
        sides = fit_patch((size_mm / sliced)[1:], (extent_mm / sliced)[1:], SLICE_PIXELS * size, step)
        return ShortPlan(native.tolist(), _rounded(sliced), [1, *sides], SLICE_BATCH)
    target = np.array(spacing) if spacing else coarsen(finest, extent_mm, round(BLOCK_VOXELS * size))
    if not spacing:
        factor = (target / native).max()
        share = np.interp(factor, [_HARDLY, _CLEARLY], [0, 1]) if steady else float(factor >= _HARDLY)
        target = np.minimum((1 - share) * native + share * target, coarsest)
    # A side is not made a step longer for the sake of a few voxels.
    patch = fit_patch(size_mm / target - 3, extent_mm / target, BLOCK_VOXELS * size)
    mm = target.tolist()
    strides = topology(mm, patch, min_edge=2)[0][: steady_stages(patch)] if steady else topology(mm, patch)[0]
    steps = np.lcm(total_stride(strides[:5]), multiple)
    patch = (np.maximum(np.round(patch / steps), 1) * steps).astype(int).tolist()
    return ShortPlan(native.tolist(), _rounded(target), patch, BLOCK_BATCH)


def steady_stages(patch_size: Sequence[int]) -> int:
    """As many stages as bring the patch's mean side nearest to 4.

    The budget sets a patch's voxels, and the cases only its shape. So other cases seldom get another network.

    >>> steady_stages([32, 32, 40]), steady_stages([16, 48, 56]), steady_stages([1, 64, 80])
    (4, 4, 5)
    """
    return 1 + round(math.log2(max(geometric_mean([side for side in patch_size if side > 1] or [1]), 4) / 4))


def thinnest_organ(labels: Iterable[Volume]) -> float:
    """The width in mm of the thinnest organ: nine times its volume over its voxels' outer faces, a ball's diameter.

    Each organ counts by its median over the label maps.
    """
    widths: dict[int, list[float]] = {}
    for label in labels:
        for value, box in enumerate(ndimage.find_objects(label.array), start=1):
            if box:
                mask = np.pad(label.array[box] == value, 1)
                faces = sum(np.diff(mask, axis=axis).sum() / side for axis, side in enumerate(label.spacing))
                widths.setdefault(value, []).append(9 * mask.sum() / faces)
    return float(min(map(np.median, widths.values()), default=0))


def turned_share(surveys: Sequence[Survey], order: list[int] | None = None) -> float:
    """The share of cases whose organs lie over 45° from the usual way round, within the slices."""
    in_plane = (order or axis_order(surveys))[1:]
    centres = [
        {organ.value: complex(*np.take(organ.centre, in_plane)) for organ in survey.organs} for survey in surveys
    ]
    values = sorted({value for case in centres for value in case})
    pairs = [
        np.array([case[value] - case[other] for case in centres if value in case and other in case])
        for index, value in enumerate(values)
        for other in values[:index]
    ]
    widest = max((pair for pair in pairs if len(pair) > 1), key=lambda pair: np.median(abs(pair)), default=None)
    if widest is None:
        return 0.0
    return float(np.mean(abs(np.angle(widest * np.conj(widest.mean()))) > math.pi / 4))


def _rounded(spacing: np.ndarray) -> list[float]:
    return [float(f"{side:.5g}") for side in spacing]
