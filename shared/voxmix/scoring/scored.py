"""One set of predictions with its scores, and each case's prediction and reference on one grid."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..dataset.description import Regions, own_values
from ..errors import VoxmixError
from ..image.dose import Shape, voxel_samples
from ..image.io import on_grid, read_grid, read_image, read_mask, union_grid
from ..image.volume import Volume, bounding_box, union
from ..metrics.case import diagonal, organ_boxes, without_ignored
from ..metrics.table import OrganScore
from ..report.overlay import Members, View
from ..util.console import say

if TYPE_CHECKING:
    from ..dicom.export import LabelFile

#: The prediction's organs and the reference's, by label value.
Shapes = tuple[dict[int, Shape], dict[int, Shape]]


@dataclass(frozen=True)
class Placed:
    """A prediction and its reference on one grid.

    Attributes:
        diagonal_mm: the scan's diagonal or, without a scan on this grid, that of the box round both files.
        repaired: whether the prediction needed the repair.
        staggered: whether each file reaches past the other, with no scan to show that both are parts of it.
    """

    prediction: Volume
    reference: Volume
    diagonal_mm: float
    repaired: bool
    staggered: bool


def scan_grid(images: Sequence[Path]) -> Volume | None:
    """The grid of a case's scan. The scores do not need it, so a damaged scan is left for its picture to report."""
    with suppress(VoxmixError):
        return read_grid(images[0]) if images else None
    return None


def place(
    prediction: Volume, reference: Volume, scan: Volume | None, paths: tuple[Path, Path], repair: str | None
) -> Placed:
    """Extend the reference's grid over both. Either may be cropped or padded; anything more needs the ``repair``."""
    scan = scan if scan and reference.is_box_of(scan) else None
    sides = (prediction, reference)
    # Two boxes of one size in different places are a wrong header, unless something shows that both were cropped.
    anchored = bool(scan and prediction.is_box_of(scan))
    free = prediction.is_box_of(reference) or (
        prediction.offset_in(reference) is not None and (anchored or all(map(_is_tight, sides)))
    )
    grid = reference
    if free or repair == "resample":
        grid = union_grid(reference, [prediction], paths[0])
    staggered = free and not anchored and all(sorted(side.shape) != sorted(grid.shape) for side in sides)
    predicted = prediction.boxed(grid) if free else on_grid(prediction, grid, *paths, repair)
    whole = scan or (grid if free else reference)
    return Placed(predicted, reference.boxed(grid), diagonal(whole), not free, staggered)


def _is_tight(mask: Volume) -> bool:
    return bounding_box(mask.array) in (None, tuple(slice(0, side) for side in mask.shape))


@dataclass(frozen=True)
class CaseFiles:
    """Where a case's label maps are, and its scan (one file, or one a channel) if there is one.

    Attributes:
        load: gives the prediction, the reference and any scan on one grid, where the files are not plain label maps.
        organs: the label values for masks that come with names.
        ignore: the reference's value for voxels that nobody has annotated.
        contours: the case's RTSTRUCT and SEG files.
        shapes: gives both sides' organs for measuring a dose, where there are such files.
    """

    prediction: Path
    reference: Path
    images: tuple[Path, ...] = ()
    load: Callable[[], tuple[Volume, Volume, Volume | None]] | None = None
    organs: Mapping[int, str] = field(default_factory=dict)
    ignore: int | None = None
    contours: Sequence["LabelFile"] = ()
    shapes: Callable[[], Shapes] | None = None

    def read(self) -> tuple[Volume, Volume]:
        """The prediction and the reference, each on its own grid."""
        return read_mask(self.prediction, self.organs), read_mask(self.reference, self.organs)

    def place(self, prediction: Volume, reference: Volume, repair: str | None) -> Placed:
        return place(prediction, reference, scan_grid(self.images), (self.prediction, self.reference), repair)


@dataclass(frozen=True)
class Scored:
    """One set of predictions, with its scores and the files of each case.

    Attributes:
        notes: the warnings for the top of the report.
        patients: the patient of each case for which that is known.
        structures: for the ``"prediction"`` and the ``"reference"``, the names of each organ's DICOM structures.
        private: what identifies the patients of DICOM files, and must stay out of the report.
    """

    scores: Sequence[OrganScore]
    sources: Mapping[str, CaseFiles]
    notes: Sequence[str] = ()
    repair: str | None = None
    regions: Regions | None = None
    patients: Mapping[str, str] = field(default_factory=dict)
    structures: Mapping[str, Mapping[str, Collection[str]]] = field(default_factory=dict)
    private: Collection[str] = ()

    @property
    def members(self) -> Members:
        return region_members(self.regions)

    def shapes(self, case: str) -> Shapes:
        files = self.sources[case]
        if files.shapes:
            return files.shapes()
        placed = files.place(*files.read(), self.repair)
        prediction, reference = without_ignored(placed.prediction, placed.reference, files.ignore)
        return mask_shapes(prediction, self.members), mask_shapes(reference, self.members)

    def view(self, case: str) -> View:
        """A case as it is drawn. The scan is only a backdrop, so a fault in it costs a warning and not the report."""
        files = self.sources[case]
        if files.load:
            return View(*files.load())
        prediction, reference = files.read()
        if files.images:
            try:
                scan = read_image(files.images[:1])
                image = Volume(scan.array[0], scan.affine)
                drawn = on_grid(reference, image, files.reference, files.images[0], self.repair)
                return View(on_grid(prediction, image, files.prediction, files.images[0], self.repair), drawn, image)
            except VoxmixError as error:
                say(f"warning: drawing a case without its scan. {error}")
        placed = files.place(prediction, reference, self.repair)
        return View(placed.prediction, placed.reference, None, fault=bool(files.images))


def region_members(regions: Regions | None) -> Members:
    return dict(zip(own_values(regions), regions.values(), strict=True)) if regions else {}


def mask_shapes(mask: Volume, members: Members | None = None) -> dict[int, Shape]:
    """The organs of a label map or, with ``members``, its regions."""
    boxes, shapes = organ_boxes(mask.array), {}
    for label, values in (members or {value: [value] for value in boxes}).items():
        if present := [boxes[value] for value in values if value in boxes]:
            box = union(present)
            shapes[label] = box_shape(np.isin(mask.array[box], list(values), kind="sort"), box, mask)
    return shapes


def box_shape(inside: np.ndarray, box: Sequence[slice], grid: Volume) -> Shape:
    """The true voxels of a mask that fills the part ``box`` of ``grid``."""
    return partial(voxel_samples, Volume(inside, grid.window([side.start for side in box], inside.shape).affine))
