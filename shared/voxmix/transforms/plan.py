"""The plan: how scans become the network's input. It is made from the training cases alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ..dataset.description import Regions, scaling_of
from ..dataset.survey import AXES, Survey, sided_axes
from ..image.volume import axis_indices
from ..util.names import plain

_LATER = ("own_slices", "nonzero", "regions", "scaling", "region_order", "nnunet", "logits", "clean_up")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Triples follow ``axes``. Every field is a plain JSON value, so a trained bundle's configs hold the plan itself.

    Attributes:
        label_values, label_names: the organs, in class order. Class 0 is the background and is not listed.
        channels: the name of each input channel.
        intensity: for each channel, ``low``, ``high``, ``mean`` and ``std`` if it is CT, or nothing if each scan is
            standardised by itself.
        axes: the direction in which each index grows, the coarsest axis first.
        spacing: the voxel size in mm.
        patch_size: the size of training patches and of inference windows, in voxels.
        mirror_axes: the anatomical axes along which training mirrors, and so inference may.
        single_piece: the label values that are one connected piece in nearly every training case.
        nonzero: whether a channel that is standardised by itself leaves its zeros out of that, and as they are.
        regions: if the network predicts overlapping regions in place of classes, the label values of each.
        own_slices: whether each scan keeps its slices, which suits a 2D network. ``spacing`` then has the usual step.
        scaling: if any channel is scaled in one of nnU-Net's other ways, that way for each channel, or ``""``.
        region_order: if the regions are a data set's own, its ``regions_class_order``.
        nnunet: if scans are prepared as nnU-Net does, its rules: for each channel whether it is ``masked``, the
            splines' ``order`` and ``order_z``, and ``separate_z``. With ``transpose``, the axis order of training is
            unknown, so each scan is taken as it is stored, and ``axes`` are those of an RAS file.
        logits: whether windows, folds and the way back work on logits, as nnU-Net's do.
        clean_up: nnU-Net's post-processing: in turn, the label values that together keep only their largest piece.
    """

    label_values: Sequence[int]
    label_names: Sequence[str]
    channels: Sequence[str]
    intensity: Sequence[Mapping[str, float]]
    axes: str
    spacing: Sequence[float]
    patch_size: Sequence[int]
    mirror_axes: Sequence[str] = ()
    single_piece: Sequence[int] = ()
    nonzero: bool = False
    regions: Regions = field(default_factory=dict)
    own_slices: bool = False
    scaling: Sequence[str] = ()
    region_order: Sequence[int] = ()
    nnunet: Mapping[str, Any] = field(default_factory=dict)
    logits: bool = False
    clean_up: Sequence[Sequence[int]] = ()

    @property
    def labels(self) -> dict[int, str]:
        return dict(zip(self.label_values, self.label_names, strict=True))

    @property
    def in_channels(self) -> int:
        return len(self.channels)

    @property
    def class_count(self) -> int:
        return len(self.label_values) + 1

    @property
    def outputs(self) -> list[str]:
        """The name of each of the network's maps."""
        return list(self.regions) or ["background", *self.label_names]

    @property
    def out_channels(self) -> int:
        return len(self.outputs)

    @property
    def region_classes(self) -> list[list[int]]:
        """Each region's class numbers. Those of ``region_order`` come first, so that they win a tie."""
        return [
            self.classes(sorted(own, key=lambda one: one not in self.region_order)) for own in self.regions.values()
        ]

    @property
    def painted(self) -> list[int] | None:
        """If the plan works on ``logits``, the class that each region paints; there are none without regions."""
        return self.classes(self.region_order) if self.logits else None

    @property
    def mirror_dims(self) -> list[int]:
        """``mirror_axes`` as spatial indices."""
        return sorted(axis_indices("".join(AXES[name] for name in self.mirror_axes), self.axes))

    def ordered(self, triple: np.ndarray) -> np.ndarray:
        """A triple along S, A and R, in the order of ``axes``."""
        return triple[axis_indices(self.axes)]

    def classes(self, values: Sequence[int]) -> list[int]:
        return [list(self.label_values).index(value) + 1 for value in values]

    def facing(self, axes: str) -> "Plan":
        """The same plan with the directions of ``axes``, and in their order if the first axis stays first."""
        order = axis_indices(axes, self.axes)
        if order[0]:
            return replace(self, axes="".join(axes[axis] for axis in axis_indices(self.axes, axes)))
        spacing, patch_size = [self.spacing[at] for at in order], [self.patch_size[at] for at in order]
        return replace(self, axes=axes, spacing=spacing, patch_size=patch_size)

    def to_dict(self) -> dict[str, Any]:
        """Without the unused fields that voxmix 0.2 lacked, so that its runs are known by the same hashes."""
        used = {name: value for name, value in asdict(self).items() if value or name not in _LATER}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in used.items()}


def make_plan(
    surveys: Sequence[Survey],
    labels: Mapping[int, str],
    channels: Sequence[str] = (),
    *,
    spacing: Sequence[float] | None = None,
    patch_size: Sequence[int] | None = None,
    patch_voxels: int = 64 * 128 * 128,
    mirror_axes: Sequence[str] = tuple(AXES),
    ct_window: Sequence[float] | None = None,
    normalise: str = "standard",
    multiple: Sequence[int] | None = None,
) -> Plan:
    """Plan for the surveyed cases. ``channels`` are guessed if empty: CT is what contains air.

    Without ``patch_size``, a patch of at most ``patch_voxels`` is fitted to the organs and, unless ``spacing`` is
    given, the spacing is made coarser until that patch shows enough of them. CT is clipped to ``ct_window``, or else
    to the range of the organs. ``normalise`` may be ``unit``, which maps that window to 0..1, or ``nonzero``.
    A fitted patch's sides are multiples of ``multiple``; if that starts with 1, the patch is a slice.
    """
    native, order = target_spacing(surveys), axis_order(surveys)
    target = native[order] if spacing is None else np.array(spacing, dtype=float)
    if patch_size is None:
        size_mm, extent_mm = (one[order] for one in usual_sizes(surveys))
        if spacing is None:
            target = coarsen(target, extent_mm, patch_voxels)
        # A patch larger than the box round the organs costs steps and adds only background.
        voxels = min(patch_voxels, max(math.prod(extent_mm / target), patch_voxels * 0.4))
        if multiple and multiple[0] == 1:
            patch_size = [1, *fit_patch((size_mm / target)[1:], (extent_mm / target)[1:], voxels / 12, multiple[1])]
        else:
            fitted = fit_patch(size_mm / target, extent_mm / target, voxels)
            steps = zip(fitted, multiple or (1, 1, 1), strict=True)
            patch_size = [max(round(side / step), 1) * step for side, step in steps]

    channels = channel_names(surveys, channels)
    sided = sided_axes(labels, surveys)
    windows = [_ct_window(surveys, at, ct_window) if plain(name) == "ct" else {} for at, name in enumerate(channels)]
    if normalise == "unit":
        windows = [one and one | {"mean": one["low"], "std": one["high"] - one["low"]} for one in windows]
    scaling = list(map(scaling_of, channels))
    return Plan(
        label_values=list(labels),
        label_names=list(labels.values()),
        channels=list(channels),
        intensity=windows,
        axes="".join("SAR"[axis] for axis in order),
        spacing=[float(f"{side:.5g}") for side in target],
        patch_size=list(patch_size),
        mirror_axes=[axis for axis in mirror_axes if axis not in sided],
        single_piece=[value for value in labels if _single_piece(surveys, value)],
        nonzero=normalise == "nonzero",
        scaling=scaling if any(scaling) else (),
    )


def channel_names(surveys: Sequence[Survey], declared: Sequence[str]) -> Sequence[str]:
    return declared or ["CT" if share > 0.5 else "MR" for share in np.mean([one.has_air for one in surveys], axis=0)]


def target_spacing(surveys: Sequence[Survey]) -> np.ndarray:
    """nnU-Net's rule: the median, but the 10th percentile along an axis that is much coarser and shorter."""
    spacings = np.array([one.spacing for one in surveys])
    spacing, shape = np.median(spacings, axis=0), np.median([one.shape for one in surveys], axis=0)
    coarse = int(spacing.argmax())
    if spacing[coarse] > 3 * np.delete(spacing, coarse).max() and 3 * shape[coarse] < np.delete(shape, coarse).min():
        spacing[coarse] = np.percentile(spacings[:, coarse], 10)
    return spacing


def axis_order(surveys: Sequence[Survey]) -> list[int]:
    """The plan's axes as indices into S, A and R. An axis that is clearly coarser than S comes first."""
    native = target_spacing(surveys)
    first = int(native.argmax()) if native[0] < native.max() / 1.5 else 0
    return [first, *(axis for axis in range(3) if axis != first)]


def usual_sizes(surveys: Sequence[Survey]) -> tuple[np.ndarray, np.ndarray]:
    """The median scan, and the median box round all organs, in mm."""
    size_mm = np.median([np.multiply(one.shape, one.spacing) for one in surveys], axis=0)
    return size_mm, np.median([one.extent for one in surveys if one.organs] or [size_mm.tolist()], axis=0)


def coarsen(spacing: np.ndarray, extent_mm: np.ndarray, patch_voxels: int) -> np.ndarray:
    """Raise the finest sides of ``spacing`` until the box round all organs is no more than three patches' worth."""
    floor = spacing.min()
    while np.prod(extent_mm / np.maximum(spacing, floor)) > 3 * patch_voxels:
        floor *= 1.05
    return np.maximum(spacing, floor)


def fit_patch(size: np.ndarray, extent: np.ndarray, patch_voxels: float, step: int = 8) -> list[int]:
    """From the median scan, shorten whichever side most exceeds the organs until the patch is small enough."""
    patch = np.maximum(np.ceil(size / step).astype(int) * step, 2 * step)
    while math.prod(patch.tolist()) > patch_voxels and patch.max() > 2 * step:
        patch[np.where(patch > 2 * step, patch / np.sqrt(extent), 0).argmax()] -= step
    return patch.tolist()


def _ct_window(surveys: Sequence[Survey], channel: int, given: Sequence[float] | None) -> dict[str, float]:
    sample = np.concatenate([one.sample[channel] for one in surveys], dtype=np.float64)
    low, high = given or np.percentile(sample, [0.5, 99.5])
    if low == high:  # organs of one flat value: clipping to it would blank the scan
        return {}
    mean, std = ((low + high) / 2, (high - low) / 4) if given else (sample.mean(), sample.std())
    statistics = {"low": low, "high": high, "mean": mean, "std": std}
    return {name: float(f"{value:.6g}") for name, value in statistics.items()}


def _single_piece(surveys: Sequence[Survey], value: int) -> bool:
    if any(one.ignored for one in surveys):  # another piece may lie where nobody looked
        return False
    organs = [organ for one in surveys for organ in one.organs if organ.value == value]
    return bool(organs) and bool(np.mean([one.pieces == 1 and one.largest_piece >= 0.95 for one in organs]) >= 0.95)
