"""The preprocessing plan: how scans become the network's input."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ..dataset.channels import MOST_SUV, SUV
from ..dataset.description import Regions
from ..dataset.survey import AXES
from ..image.volume import axis_indices
from ..util.names import plain

#: Fields that most plans do not use.
_OPTIONAL: tuple[str, ...] = (
    "own_slices",
    "nonzero",
    "regions",
    "scaling",
    "region_order",
    "nnunet",
    "logits",
    "clean_up",
)
_OPTIONAL += ("units", "series", "grid", "organs", "first_part")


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
        organs: the label values that are known to be organs of one piece, listed together where they form one body.
        nonzero: whether a channel that is standardised by itself leaves its zeros out of that, and as they are.
        regions: if the network predicts overlapping regions in place of classes, the label values of each.
        own_slices: whether each scan keeps its slices, which suits a 2D network. ``spacing`` then has the usual step.
        scaling: if any channel is scaled as ``SUV`` or in one of nnU-Net's other ways, each channel's way or ``""``.
        region_order: if the regions are a data set's own, its ``regions_class_order``.
        nnunet: if scans are prepared as nnU-Net does, its rules: for each channel whether it is ``masked``, the
            splines' ``order`` and ``order_z``, and ``separate_z``. With ``zoom``, a voxel size along R, A and S, a
            scan is first resampled to that as TotalSegmentator does. With ``transpose``, which only voxmix 0.4 wrote,
            the axis order of training is unknown and no scan can be prepared.
        first_part: if the model is merged from parts, how many of the labels its own network gives.
        logits: whether windows, folds and the way back work on logits, as nnU-Net's do.
        clean_up: nnU-Net's post-processing: in turn, the label values that together keep only their largest piece.
        units, series, grid: the channels' units, and which DICOM series they are, as in the data set's description.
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
    organs: Sequence[Sequence[int]] = ()
    nonzero: bool = False
    regions: Regions = field(default_factory=dict)
    own_slices: bool = False
    scaling: Sequence[str] = ()
    region_order: Sequence[int] = ()
    nnunet: Mapping[str, Any] = field(default_factory=dict)
    first_part: int = 0
    logits: bool = False
    clean_up: Sequence[Sequence[int]] = ()
    units: Sequence[str] = ()
    series: Sequence[str] = ()
    grid: int = 0

    @property
    def labels(self) -> dict[int, str]:
        return dict(zip(self.label_values, self.label_names, strict=True))

    @property
    def in_channels(self) -> int:
        return len(self.channels)

    @property
    def inputs(self) -> list[str]:
        """The channels' names, with the unit of those in SUV."""
        units = self.units or [""] * self.in_channels
        return [
            f"{name} (SUV)" if unit == SUV != name else name for name, unit in zip(self.channels, units, strict=True)
        ]

    @property
    def takes_suv(self) -> list[bool]:
        """For each channel, whether PET is to reach it as SUV.

        Without ``units``, a fixed window or a name may show it. PET that is standardised scan by scan stays as it is.
        """
        if self.units:
            return [unit == SUV for unit in self.units]
        channels = zip(self.channels, self.intensity, self.scaling or [""] * self.in_channels, strict=True)
        return [
            0 <= window["low"] <= window["high"] <= MOST_SUV if window else way == "noNorm" and "suv" in plain(name)
            for name, window, way in channels
        ]

    @property
    def class_count(self) -> int:
        return len(self.label_values) + 1

    @property
    def outputs(self) -> list[str]:
        """The name of each of the network's maps."""
        return list(self.regions) or ["background", *self.label_names[: self.first_part or None]]

    @property
    def out_channels(self) -> int:
        return len(self.outputs)

    @property
    def region_classes(self) -> list[list[int]]:
        """Each region's class numbers. Those of ``region_order`` come first, so that they win a tie."""
        return [
            self.classes(sorted(values, key=lambda value: value not in self.region_order))
            for values in self.regions.values()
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
        """As configs and records hold it: without the optional fields that it does not use."""
        used = {name: value for name, value in asdict(self).items() if value or name not in _OPTIONAL}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in used.items()}
