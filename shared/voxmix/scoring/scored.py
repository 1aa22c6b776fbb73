"""A case's prediction and reference on one grid, and their scores. Every caller scores through :class:`CasePair`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..dataset.cases import Case
from ..dataset.description import Description
from ..dataset.matching import IGNORE, Matches, PlacedOrgans, place_organs
from ..errors import VoxmixError, some
from ..image.grids import stack_of_slices, union_grid
from ..image.io import read_grid, stem
from ..image.structures import ContourSet, Voxels, united
from ..image.volume import SHEAR_LIMIT_DEGREES, Volume
from ..metrics.case import diagonal, score_structures
from ..metrics.table import OrganScore
from ..util.names import plain
from ..util.standard_names import organ_key
from .contours import Contours, no_series
from .organs import Organs


@dataclass(frozen=True)
class Placed:
    """A prediction's and a reference's organs on one grid.

    Attributes:
        labels: the organs' names by value.
        diagonal_mm: the scan's diagonal or, without a scan on this grid, that of the box round both files.
        not_contoured: the organs that a DICOM reference lacks.
        unscored: for the ``"prediction"`` and the ``"reference"``, the structures that are none of the organs.
        partly_ignored: the organs of which the prediction reaches into voxels that nobody has annotated.
    """

    grid: Volume
    labels: Mapping[int, str]
    prediction: PlacedOrgans
    reference: PlacedOrgans
    diagonal_mm: float
    not_contoured: Collection[int]
    notes: Sequence[str]
    unscored: Mapping[str, Sequence[str]]
    partly_ignored: Collection[int]

    def scores(self, case: str, not_contoured: Collection[int] = (), **options: Any) -> list[OrganScore]:
        """``options`` are the tolerances of :func:`score_structures`."""
        sides, undrawn = (self.prediction.voxels, self.reference.voxels), {*not_contoured, *self.not_contoured}
        options |= {"not_contoured": undrawn, "diagonal_mm": self.diagonal_mm}
        return score_structures(case, *sides, self.grid, self.labels, **options)


@dataclass(frozen=True, eq=False)
class CasePair:
    """A case's prediction and its reference, each in any format."""

    prediction: Contours
    reference: Contours
    organs: Organs
    repair: str | None = None

    @classmethod
    def of_case(cls, prediction: Contours | Path, case: Case, described: Description, repair: str | None) -> "CasePair":
        """A prediction for a case of a data set. A mask without a description of its own has the data set's values."""
        described = replace(described, ignore=case.ignore)
        prediction = Contours.of_mask(prediction, described) if isinstance(prediction, Path) else prediction
        return cls(prediction, Contours.of_mask(case.label, described, case.images), Organs(described), repair)

    @property
    def names(self) -> list[str]:
        """What the case may be called apart from its reference's name: its scan's name, or its series' code."""
        scans = (stem(path) or "" for path in self.reference.scan[:1])
        return [*self.reference.aliases, *self.prediction.aliases, *scans]

    @lru_cache(maxsize=4)  # noqa: B019  # one patient's sets are then read once for scores, doses and pictures
    def read(self) -> Placed:
        sides = self.prediction, self.reference
        grid, diagonal_mm, sets, notes = self._on_one_grid(*map(self.organs.open, sides))
        placed, unscored, labels = [], {}, dict(self.organs.rows)
        for role, contours, read in zip(("prediction", "reference"), sides, sets, strict=True):
            matches = self.organs.match(contours, read.structures, role == "prediction")
            placed.append(self._place(matches, grid, contours))
            labels |= {organ.value: organ.name for organ in matches}
            notes += [f"in the {role}, {note}" for note in (*read.notes, *placed[-1].notes)]
            matched = {structure.name for structures in matches.values() for structure in structures}
            names = contours.mask_names() if contours.is_folder else [structure.name for structure in read.structures]
            others = [name for name in names if name not in matched and plain(name) != IGNORE]
            others = [] if self.organs.described.regions and matched else others  # they are parts of the regions
            unscored[role] = others
            is_named = contours.files or not any(structure.value for structure in read.structures)
            if is_named and names and (lacking := [organ.name for organ in matches if not matches[organ]]):
                more = f" Its other structures are {some(others, 10)}." if others else ""
                notes.append(f"the {role} has no {some(lacking)}.{more}")
        whole = placed[0].voxels
        if ignored := _all_voxels(sets[1], grid, IGNORE):
            notes.append("voxels with the ignore label are left out of the scores.")
            placed = [_without(side, ignored) for side in placed]
        left = placed[0].voxels
        cut = [value for value in whole if value not in left or left[value].count < whole[value].count]
        if grid.shear_degrees > SHEAR_LIMIT_DEGREES:
            notes.append(
                f"its axes are sheared by over {SHEAR_LIMIT_DEGREES}°, so surface Dice's areas are approximate."
            )
        notes += self._leave_out_shared(*placed)
        undrawn = labels.keys() - placed[1].structures if self.reference.files else set()
        return Placed(grid, labels, placed[0], placed[1], diagonal_mm, undrawn, notes, unscored, cut)

    def _place(self, matches: Matches, grid: Volume, contours: Contours) -> PlacedOrgans:
        """DICOM contours without their series go on the other side's grid, which must have the series' slices."""
        if not contours.files or self.reference.series or self.prediction.series:
            return place_organs(matches, grid, contours.frame)
        try:
            placed = place_organs(matches, grid)
        except VoxmixError as error:
            raise VoxmixError(f"{error} Or give its series with --images.") from None
        steps = [np.diff(np.flatnonzero(voxels.mask.any(axis=(0, 1)))) for voxels in placed.voxels.values()]
        if min((step for of_organ in steps for step in of_organ), default=1) > 1:
            raise VoxmixError(
                f"{contours}: is drawn on thicker slices than the mask has. Give its series with --images."
            )
        return placed

    def _on_one_grid(
        self, prediction: ContourSet, reference: ContourSet
    ) -> tuple[Volume, float, list[ContourSet], list[str]]:
        """The series' grid or the reference's, its diagonal, both sets fitted to it, and warnings."""
        series, sets = self.reference.series or self.prediction.series, [prediction, reference]
        grids = [read.grid for read in sets if read.grid]
        if series and (len(grids) < 2 or any(stack_of_slices(series.grid, grid) for grid in grids)):
            grid, diagonal_mm, notes = series.grid, diagonal(series.grid), list(series.notes)
        elif len(grids) == 2:
            return self._two_masks(prediction, reference, series.grid if series else _scan_grid(self.reference.scan))
        elif grids:  # DICOM contours without their series, which may reach past a cropped mask
            scan, notes = _scan_grid(self.reference.scan), []
            is_on_scan = scan and grids[0].is_box_of(scan)
            grid = scan.oriented("LPS") if scan and is_on_scan else grids[0].oriented("LPS").unbounded()
            diagonal_mm = diagonal(grid if is_on_scan else grids[0])
        else:
            raise no_series(self.reference)
        for role, read in zip(("prediction", "reference"), sets, strict=True):
            if self.repair and read.grid and not read.grid.is_box_of(grid):
                notes.append(f"the {role} lay on another grid and was repaired by {self.repair}.")
        return grid, diagonal_mm, [read.fitted_to(grid, "its series", self.repair) for read in sets], notes

    def _two_masks(
        self, prediction: ContourSet, reference: ContourSet, scan: Volume | None
    ) -> tuple[Volume, float, list[ContourSet], list[str]]:
        """Extend the reference's grid over both. Either may be cropped or padded; anything more needs the repair."""
        ours, theirs, notes = prediction.grid, reference.grid, []
        assert ours and theirs
        if scan and self.repair and not theirs.is_box_of(scan) and ours.is_box_of(scan):  # as training repairs it
            fitted = [prediction, reference.fitted_to(scan, "its scan", self.repair)]
            return scan, diagonal(scan), fitted, [f"the reference was put on its scan's grid by {self.repair}."]
        scan = scan if scan and theirs.is_box_of(scan) else None
        # Two boxes of one size in different places are a wrong header, unless something shows that both were cropped.
        is_anchored = bool(scan and ours.is_box_of(scan))
        is_free = ours.is_box_of(theirs) or (
            ours.offset_in(theirs) is not None and (is_anchored or (_is_tight(prediction) and _is_tight(reference)))
        )
        grid = union_grid(theirs, [ours], prediction.source) if is_free or self.repair == "resample" else theirs
        if not is_free:
            prediction = prediction.fitted_to(grid, reference.source, self.repair)
            notes.append(f"the prediction lay on another grid and was repaired by {self.repair}.")
        elif not is_anchored and all(sorted(side.shape) != sorted(grid.shape) for side in (ours, theirs)):
            notes.append("the two masks cover different boxes, and are taken for crops of one scan.")
        return grid, diagonal(scan or (grid if is_free else theirs)), [prediction, reference], notes

    def _leave_out_shared(self, prediction: PlacedOrgans, reference: PlacedOrgans) -> list[str]:
        """Warn of a DICOM structure that is on both sides. With ``--prediction_organs``, take it out of both too."""
        listed, same = {organ_key(organ.name) for organ in self.organs.predicted_patterns}, []
        for value, ours in prediction.structures.items():
            theirs = reference.structures.get(value)
            if ours.is_dicom and theirs and theirs.is_dicom and ours.name == theirs.name:
                is_omitted = listed and organ_key(self.organs.rows[value]) not in listed
                is_copy = is_omitted and prediction.voxels[value].same_as(reference.voxels[value])
                same += [value] if ours.source == theirs.source or is_copy else []
        names = some(self.organs.rows[value] for value in same)
        if not same:
            return []
        if not listed:
            return [f"for {names}, both sides are the very same structure. Check --prediction_organs."]
        for side in (prediction, reference):
            for value in same:
                del side.voxels[value], side.structures[value]
        return [f"NOT scored, both sides being the very same structure: {names}. Add to --prediction_organs."]


def _scan_grid(images: Sequence[Path]) -> Volume | None:
    """The grid of a case's scan. The scores do not need it, so a damaged scan is left for its picture to report."""
    with suppress(VoxmixError):
        header = read_grid(images[0]) if images else None
        return header and header.window((0, 0, 0), header.shape)
    return None


def _all_voxels(contours: ContourSet, grid: Volume, name: str = "") -> Voxels | None:
    placed = (part.place(grid)[0] for part in contours.structures if not name or plain(part.name) == name)
    return united([voxels for voxels in placed if voxels])


def _is_tight(mask: ContourSet) -> bool:
    assert mask.grid
    voxels = _all_voxels(mask, mask.grid)
    return voxels is None or voxels.box == tuple(slice(0, side) for side in mask.grid.shape)


def _without(side: PlacedOrgans, ignored: Voxels) -> PlacedOrgans:
    """What is left has no outlines any more."""
    voxels = {value: left for value in side.voxels if (left := side.voxels[value].without(ignored))}
    return PlacedOrgans(voxels, {value: replace(side.structures[value], outlines=None) for value in voxels})


@dataclass(frozen=True)
class Scored:
    """One set of predictions, with its scores and the files of each case.

    Attributes:
        notes: the warnings for the top of the report.
        patients: the patient of each case for which that is known.
        structures: for the ``"prediction"`` and the ``"reference"``, the names of each organ's DICOM structures.
        without_reference: each case and organ that is predicted although nobody drew it in the reference.
        trained_on: the cases on whose scans the predicting model was trained.
        private: what identifies the patients of DICOM files, and must stay out of the report.
    """

    scores: Sequence[OrganScore]
    pairs: Mapping[str, CasePair]
    notes: Sequence[str] = ()
    patients: Mapping[str, str] = field(default_factory=dict)
    structures: Mapping[str, Mapping[str, Collection[str]]] = field(default_factory=dict)
    without_reference: Collection[tuple[str, str]] = ()
    trained_on: Collection[str] = ()
    private: Collection[str] = ()
