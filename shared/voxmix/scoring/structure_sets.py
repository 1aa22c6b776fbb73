"""The structures of RTSTRUCT and SEG files, as shapes in which to measure a dose."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..dataset.scans import is_dicom
from ..dicom.export import LabelFile, read_files
from ..dicom.files import case_name, dicom_files, file_code, named, report_unread
from ..dicom.identifiers import link_results
from ..dicom.matching import match_organs, structures_on
from ..dicom.organs import read_organs
from ..dicom.slabs import contour_shape
from ..dicom.structures import Structure
from ..errors import VoxmixError, some
from ..image.dose import Shape
from ..image.volume import Volume
from ..util.files import entries
from .scored import box_shape


def structure_shape(
    structure: Structure, grid: Volume | None, others: Sequence[Structure] = ()
) -> tuple[Shape | None, list[str]]:
    """An RTSTRUCT's structure by its contours, which need no scan, or a SEG's by its voxels on ``grid``."""
    if structure.contours:
        return contour_shape(structure, grid, [one for one in others if one.path == structure.path])
    if grid is None:
        raise VoxmixError(
            f"{named(structure.path)}: the series that it was drawn on is missing. Give it with --images."
        )
    region, notes = structure.place(grid)
    return box_shape(region.mask, region.box, grid) if region else None, notes


class StructureSets:
    """The label files at or under ``source`` by case. Building it reads headers and writes the identifiers."""

    def __init__(
        self, source: Path, images: Path | None, organs: Path | None, phase: str | None, dose: Path, out: Path
    ) -> None:
        self.organs = read_organs(organs) if organs else []
        report_unread(source, skip=out)
        own = set(dicom_files(source, skip=out))
        beside = filter(is_dicom, entries(source.parent) if source.is_file() else ())
        self.export = export = read_files({*own, *(dicom_files(images) if images else beside)}, phase=phase, dose=dose)
        link_results(out, export)
        for path, fault in export.faults.items():
            if path in own and not export.identifiers[path][0]:  # it is no slice of a series, so it may hold contours
                raise VoxmixError(fault)
        self.series = {series.case: series for series in export.series.values()}
        self.cases: dict[str, list[LabelFile]] = defaultdict(list)
        for file in export.labels:
            if own & {file.path, *export.copies.get(file.path, ())}:
                self.cases[
                    export.identifiers[file.path][0] or case_name(min(file.frames or {file_code(file.path)}))
                ] += [file]
        if not self.cases:
            raise VoxmixError("STRUCTURES is DICOM, but holds no RTSTRUCT or SEG. Give the dose first, then those.")

    def shapes(self, case: str) -> tuple[dict[str, Shape], list[str]]:
        """The case's structures by name, or its organs if there is an organs file; and warnings."""
        series, grid = self.series.get(case), None
        structures, notes = structures_on(series, self.cases[case])
        try:
            grid = series.grid if series else None
        except VoxmixError as error:
            notes.append(f"the slices are taken from the contours, because the series cannot be used. {error}")
        wanted = [(organ.name, one) for organ, own in match_organs(structures, self.organs).items() for one in own]
        found: dict[str, list[tuple[Structure, Shape]]] = defaultdict(list)
        empty = []
        for name, structure in wanted if self.organs else [(one.name, one) for one in structures]:
            shape, said = structure_shape(structure, grid, structures)
            notes += said
            if shape:
                found[name].append((structure, shape))
            elif not said:
                empty.append(structure.name)
        if empty:
            notes.append(f"{len(empty)} structure(s) are empty or only points, and are left out: {some(empty, 10)}.")
        if lacking := [organ.name for organ in self.organs if organ.name not in found]:
            notes.append(f"has no {some(lacking)}. Its structures are {some((one.name for one in structures), 20)}.")
        shapes: dict[str, Shape] = {}
        for name, own in found.items():
            if len(own) > 1:
                which = some(f"'{structure.name}' in {named(structure.path)}" for structure, _ in own)
                notes.append(f"{name} is there {len(own)} times, and is numbered in this order: {which}.")
            shapes |= {f"{name} ({at})" if own[1:] else name: shape for at, (_, shape) in enumerate(own, start=1)}
        return shapes, notes
