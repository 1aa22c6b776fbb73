"""RTSTRUCT and SEG files in scoring: two sides to compare, or one side's structures in which to measure a dose."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..dataset.description import Description
from ..dataset.layouts import Layout as References
from ..dataset.layouts import labels_by_case, scans_by_case
from ..dataset.scans import holds_images, is_dicom
from ..dicom.export import Export, LabelFile
from ..dicom.files import case_name, dicom_files, file_code, named, report_unread
from ..dicom.identifiers import read_inputs
from ..dicom.matching import match_organs, overlap_notes, place_organs, structures_on
from ..dicom.organs import Organ, draft_organs, read_organs
from ..dicom.series import Series
from ..dicom.slabs import contour_shape
from ..dicom.structures import Region, Structure, label_map
from ..errors import VoxmixError, some, unknown
from ..image.dose import Shape
from ..image.io import geometry_warnings, on_grid, read_image, read_mask
from ..image.volume import Volume
from ..metrics.case import score_case, without_ignored
from ..util.console import progress, say
from ..util.files import entries
from ..util.names import plain
from .extras import Extras, Options
from .labels import case_column, label_values, not_contoured, tolerances_by_value
from .pairing import is_dicom_side, unpredicted_notes
from .scored import CaseFiles, Scored, Shapes, box_shape, mask_shapes

#: One side of one case: a label map, or the DICOM files that are drawn on its series.
Source = Path | list[LabelFile]


@dataclass(frozen=True)
class _Case:
    """A case on its grid. A side is a label map, or the regions of its organs, which may overlap.

    ``structures`` are those that gave the regions, by the side's role.
    """

    grid: Volume
    prediction: Volume | dict[int, Region]
    reference: Volume | dict[int, Region]
    notes: list[str]
    structures: dict[str, dict[int, Structure]]

    def maps(self) -> tuple[Volume, Volume]:
        prediction, reference = (
            side if isinstance(side, Volume) else label_map(side, self.grid)
            for side in (self.prediction, self.reference)
        )
        return prediction, reference


class Comparison:
    """Two sides, paired by the series that they are drawn on. Building it reads headers and writes the identifiers."""

    def __init__(
        self,
        predictions: Path,
        references: References,
        labels: Description,
        out: Path,
        options: Options,
        extras: Extras,
    ) -> None:
        self.references, self.options, self.extras, self.ignore = references, options, extras, labels.ignore
        self.left_out = False
        masks, images = references.masks, options.images or references.images
        sides = ((predictions, masks), (masks, predictions))
        files = [set(dicom_files(side, skip=other)) if is_dicom_side(side, other) else set() for side, other in sides]
        for side, other in dict.fromkeys(itertools.compress(sides, files)):
            report_unread(side, skip=other)
        if images and not images.exists():
            raise VoxmixError("--images: no such file or folder. Check the path.")
        scans = _scan_files(images, predictions, masks)
        self.export = read_inputs(files[0] | files[1], scans, out, phase=options.phase, dose=options.dose)
        self.series = {series.case: series for series in self.export.series.values()}
        self.scans = scans_by_case(images) if images and holds_images(images) else {}
        predicted, drawn = (
            _by_case(self.export, paths, role) if paths else labels_by_case(side, skip=other)
            for paths, (side, other), role in zip(files, sides, ("predictions", "references"), strict=True)
        )
        self.pairs, self.unpredicted = _pair(predicted, drawn, predictions.is_file(), masks.is_file())
        if not options.prediction_organs:  # with that file, one structure set may rightly hold both sides
            self.pairs = {case: _apart(*pair) for case, pair in self.pairs.items()}
        self.organs = self._organs(labels.labels, options.organs)
        self.names = {organ.value: organ.name for organ in self.organs}
        listed = read_organs(options.prediction_organs) if options.prediction_organs else []
        self.prediction_organs = {organ.value: organ for organ in _renumbered(listed, self.names)}

    def measure(self) -> Scored:
        tolerances = tolerances_by_value(self.options.organ_tolerances, self.names)
        score = partial(score_case, tolerance_mm=self.options.tolerance_mm, organ_tolerances=tolerances)
        sources = {case: self._files(case) for case in self.pairs}
        self.extras.pair(sources)
        structures: dict[str, dict[str, set[str]]] = {"prediction": {}, "reference": {}}
        listed = not_contoured(self.references.table, sources, self.names)
        scores, notes = [], unpredicted_notes(self.unpredicted, len(self.pairs))
        for name in progress(self.pairs, "scoring"):
            case = self._read(name)
            notes += [f"{name}: {note}" for note in case.notes]
            for role, chosen in case.structures.items():
                for value, structure in chosen.items():
                    structures[role].setdefault(self.names[value], set()).add(structure.name)
            undrawn = listed.get(name, ()) if isinstance(case.reference, Volume) else self.names.keys() - case.reference
            if isinstance(case.prediction, Volume) or isinstance(case.reference, Volume):
                ignore = self.ignore if isinstance(case.reference, Volume) else None
                scores += score(name, *without_ignored(*case.maps(), ignore), self.names, not_contoured=undrawn)
                continue
            for value, organ in self.names.items():  # each organ whole, however others overlap it
                alone = ({value: side[value]} if value in side else {} for side in (case.prediction, case.reference))
                prediction, reference = (label_map(regions, case.grid) for regions in alone)
                scores += score(name, prediction, reference, {value: organ}, not_contoured=undrawn)
        if not any(row.scored for row in scores):
            if self.left_out:
                raise VoxmixError("both sides are the very same structures. Name the others in --prediction_organs.")
            raise VoxmixError(f"the references have none of {some(self.names.values())}. Give their names in --organs.")
        if self.export.doses and not self.extras.doses:
            notes.append(f"{len(self.export.doses)} RT Dose file(s) are not used. Add --dose to compare doses too.")
        patients = {case: series.patient for case in sources if (series := self._series(case))}
        patients |= case_column(self.references.table, sources, "patient")
        return Scored(scores, sources, notes, patients=patients, structures=structures, private=self.export.private)

    def _files(self, case: str) -> CaseFiles:
        contours = [file for side in self.pairs[case] if not isinstance(side, Path) for file in side]
        load, shapes = partial(self._picture, case), partial(self._shapes, case)
        return CaseFiles(Path(case), Path(case), load=load, contours=contours, shapes=shapes)

    def _shapes(self, case: str) -> Shapes:
        """An RTSTRUCT's organs are taken whole and from their contours, as a planning system takes them."""
        read = self._read(case)
        if isinstance(read.reference, Volume) and self.ignore:
            prediction, reference = without_ignored(*read.maps(), self.ignore)
            return mask_shapes(prediction), mask_shapes(reference)

        def side(role: str, organs: Volume | dict[int, Region]) -> dict[int, Shape]:
            if isinstance(organs, Volume):
                return mask_shapes(organs)
            shapes = {value: _shape(structure, read.grid)[0] for value, structure in read.structures[role].items()}
            return {value: shape for value, shape in shapes.items() if shape}

        return side("prediction", read.prediction), side("reference", read.reference)

    def _organs(self, names: Mapping[int, str], organs_file: Path | None) -> list[Organ]:
        if organs_file:
            given = _renumbered(read_organs(organs_file), names) if names else read_organs(organs_file)
            values = {organ.value for organ in given}
            return given + [Organ(value, name) for value, name in names.items() if value not in values]
        if names:
            return [Organ(value, name) for value, name in names.items()]
        if any(isinstance(side, Path) for pair in self.pairs.values() for side in pair):
            raise VoxmixError(
                "the label maps' values have no names to match structures with. Pass --labels or --organs."
            )
        structures = sorted({name for _, reference in self.pairs.values() for name in _names(reference)})
        if not (draft := draft_organs(structures)):
            raise VoxmixError(f"no reference structure has a standard name. Pass --organs for {some(structures, 20)}.")
        return [Organ(value, name) for value, name in enumerate(draft, start=1)]

    def _read(self, case: str) -> _Case:
        try:
            return self._on_grid(case)
        except VoxmixError as error:
            raise VoxmixError(f"{case}: {error}") from None

    def _on_grid(self, case: str) -> _Case:
        prediction, reference = self.pairs[case]
        series, repair = self._series(case), self.options.repair
        names = self.names | ({self.ignore: "ignore"} if self.ignore else {})
        maps = {side: read_mask(side, names) for side in (prediction, reference) if isinstance(side, Path)}
        if series:
            grid, frame, notes = series.grid, series.slices[0].frame, series.notes
        elif maps:
            grid, frame, notes = next(iter(maps.values())).oriented("LPS"), "", []
        else:
            raise _no_series(reference if isinstance(reference, Path) else reference[0].path)

        chosen: dict[str, dict[int, Structure]] = {}

        def side(source: Source, organs: Sequence[Organ], role: str) -> Volume | dict[int, Region]:
            if isinstance(source, Path):
                label_values(maps[source], source, names, self.references.description or Path("the list of organs"))
                if repair and not maps[source].is_box_of(grid):
                    notes.append(f"the {role} lay on another grid and was repaired by {repair}.")
                return on_grid(maps[source], grid, source, Path("its series"), repair)
            structures, remarks = structures_on(series, source)
            regions, said = place_organs(match_organs(structures, organs), grid, frame, chosen.setdefault(role, {}))
            said += remarks
            if maps:
                said += overlap_notes(regions, label_map(regions, grid), organs)
            notes.extend(f"in the {role}, {note}" for note in said)
            unmatched = [name for name in _names(source) if not any(organ.matches(name) for organ in organs)]
            if unmatched and (lacking := [organ.name for organ in organs if organ.value not in regions]):
                notes.append(f"the {role} has no {some(lacking)}. Its other structures are {some(unmatched, 10)}.")
            return regions

        organs = self._matching_organs(_names(prediction))
        predicted, drawn = side(prediction, organs, "prediction"), side(reference, self.organs, "reference")
        if isinstance(predicted, dict) and isinstance(drawn, dict):
            omitted = self.names.keys() - self.prediction_organs.keys() if self.prediction_organs else set()
            shared = _matched(prediction, organs, omitted) & _matched(reference, self.organs, omitted)
            same = [
                value
                for value in sorted({value for value, *_ in shared} & predicted.keys() & drawn.keys())
                if predicted[value].same_voxels(drawn[value])
            ]
            if same:
                notes.append(self._both_sides(same, predicted, drawn, chosen["prediction"]))
        return _Case(grid, predicted, drawn, notes + geometry_warnings(grid), chosen)

    def _both_sides(self, values: Sequence[int], *sides: dict[int, Any]) -> str:
        """Warn of structures that are on both sides. With ``--prediction_organs``, take them out of ``sides`` too."""
        organs = some(self.names[value] for value in values)
        if not self.prediction_organs:
            return f"for {organs}, both sides are the very same structure. Check --prediction_organs."
        for side, value in itertools.product(sides, values):
            del side[value]
        self.left_out = True
        return f"NOT scored, both sides being the very same structure: {organs}. Add to --prediction_organs."

    def _matching_organs(self, structures: Sequence[str]) -> list[Organ]:
        """The names to match a prediction by: its own organs file, else the references', else the standard ones."""
        return [
            self.prediction_organs.get(organ.value)
            or (organ if any(map(organ.matches, structures)) else replace(organ, patterns=()))
            for organ in self.organs
        ]

    def _series(self, case: str) -> Series | None:
        files = next(side for side in self.pairs[case] if not isinstance(side, Path))
        return self.series.get(self.export.case_of(files[0]))

    def _picture(self, case: str) -> tuple[Volume, Volume, Volume | None]:
        read, series, files = self._read(case), self._series(case), self.scans.get(case.casefold())
        scan = None
        try:
            if series:
                scan = series.read()
            elif files:
                image = read_image(files[:1])
                scan = on_grid(Volume(image.array[0], image.affine), read.grid, files[0], Path("its contours"))
        except VoxmixError as error:
            say(f"warning: drawing a case without its scan. {error}")
        return *read.maps(), scan


class StructureSets:
    """The label files at or under ``source`` by case. Building it reads headers and writes the identifiers."""

    def __init__(self, source: Path, out: Path, options: Options) -> None:
        self.organs = read_organs(options.organs) if options.organs else []
        report_unread(source, skip=out)
        paths = set(dicom_files(source, skip=out))
        scans = _scan_files(options.images, source)
        self.export = read_inputs(paths, scans, out, phase=options.phase, dose=options.dose)
        self.series = {series.case: series for series in self.export.series.values()}
        self.cases: dict[str, list[LabelFile]] = defaultdict(list)
        for file in self.export.labels_among(paths):
            case = self.export.identifiers[file.path][0] or case_name(min(file.frames or {file_code(file.path)}))
            self.cases[case].append(file)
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
        if self.organs:
            matches = match_organs(structures, self.organs)
            wanted = [(organ.name, structure) for organ in matches for structure in matches[organ]]
        else:
            wanted = [(structure.name, structure) for structure in structures]
        by_name: dict[str, list[tuple[Structure, Shape]]] = defaultdict(list)
        empty = []
        for name, structure in wanted:
            shape, said = _shape(structure, grid, structures)
            notes += said
            if shape:
                by_name[name].append((structure, shape))
            elif not said:
                empty.append(structure.name)
        if empty:
            notes.append(f"{len(empty)} structure(s) are empty or only points, and are left out: {some(empty, 10)}.")
        if lacking := [organ.name for organ in self.organs if organ.name not in by_name]:
            notes.append(
                f"has no {some(lacking)}. Its structures are {some((structure.name for structure in structures), 20)}."
            )
        shapes: dict[str, Shape] = {}
        for name, namesakes in by_name.items():
            if len(namesakes) > 1:
                which = some(f"'{structure.name}' in {named(structure.path)}" for structure, _ in namesakes)
                notes.append(f"{name} is there {len(namesakes)} times, and is numbered in this order: {which}.")
            for number, (_, shape) in enumerate(namesakes, start=1):
                shapes[f"{name} ({number})" if len(namesakes) > 1 else name] = shape
        return shapes, notes


def _scan_files(images: Path | None, *sources: Path) -> Iterable[Path]:
    """The DICOM files under ``images``. Without that, those beside each source that is a single file."""
    if images:
        return dicom_files(images)
    return [path for source in sources if source.is_file() for path in entries(source.parent) if is_dicom(path)]


def _no_series(path: Path) -> VoxmixError:
    return VoxmixError(f"{named(path)}: the series that it was drawn on is missing. Give it with --images.")


def _shape(
    structure: Structure, grid: Volume | None, others: Sequence[Structure] = ()
) -> tuple[Shape | None, list[str]]:
    """An RTSTRUCT's structure by its contours, which need no scan, or a SEG's by its voxels on ``grid``."""
    if structure.contours:
        return contour_shape(structure, grid, [other for other in others if other.path == structure.path])
    if grid is None:
        raise _no_series(structure.path)
    region, notes = structure.place(grid)
    return box_shape(region.mask, region.box, grid) if region else None, notes


def _names(source: Source) -> list[str]:
    return [] if isinstance(source, Path) else [name for file in source for name in file.names]


def _matched(source: Source, organs: Sequence[Organ], omitted: Collection[int]) -> set[tuple[int, object, str]]:
    """Each organ's structures, as (label value, file, name).

    For the organs ``omitted`` from ``--prediction_organs``, files with the same structure names count as one file.
    """
    return {
        (organ.value, frozenset(file.names) if organ.value in omitted else file.path, name)
        for file in ([] if isinstance(source, Path) else source)
        for name in file.names
        for organ in organs
        if organ.matches(name)
    }


def _by_case(export: Export, paths: set[Path], role: str) -> dict[str, list[LabelFile]]:
    cases = defaultdict(list)
    for file in export.labels_among(paths):
        cases[export.case_of(file)].append(file)
    if not cases:
        raise VoxmixError(f"the {role} are DICOM, but none is an RTSTRUCT or a SEG. Give the structure sets.")
    return dict(cases)


def _pair(
    predicted: Mapping[str, Source], drawn: Mapping[str, Source], one_prediction: bool, one_reference: bool
) -> tuple[dict[str, tuple[Source, Source]], list[str]]:
    """The two sides by case, and the references without a prediction. A single label map pairs whatever its name."""
    if len(predicted) == len(drawn) == 1:
        ((predicted_name, prediction),), ((name, reference),) = predicted.items(), drawn.items()
        if one_prediction and isinstance(prediction, Path):
            return {name: (prediction, reference)}, []
        if one_reference and isinstance(reference, Path):
            return {predicted_name: (prediction, reference)}, []
    unpaired = {name.casefold(): source for name, source in predicted.items()}
    pairs = {case: (unpaired.pop(case.casefold()), drawn[case]) for case in drawn if case.casefold() in unpaired}
    if unpaired:
        files = (source.name if isinstance(source, Path) else named(source[0].path) for source in unpaired.values())
        raise VoxmixError(
            f"{some(files)}: no reference is drawn on the same series. Add it, or move the prediction away. "
            "A label map must be named by its series' code, which the table of identifiers gives."
        )
    return pairs, [case for case in drawn if case not in pairs]


def _apart(prediction: Source, reference: Source) -> tuple[Source, Source]:
    """Take the other side's files out of a side that has all of them and more, as a whole export does."""
    if isinstance(prediction, Path) or isinstance(reference, Path):
        return prediction, reference
    if set(prediction) < set(reference):
        return prediction, [file for file in reference if file not in prediction]
    if set(reference) < set(prediction):
        return [file for file in prediction if file not in reference], reference
    return prediction, reference


def _renumbered(organs: Sequence[Organ], names: Mapping[int, str]) -> list[Organ]:
    """``organs`` with the label values of ``names``."""
    values = {plain(name): value for value, name in names.items()}
    for organ in organs:
        if plain(organ.name) not in values:
            raise unknown("organ in the organs file", organ.name, names.values())
    return [replace(organ, value=values[plain(organ.name)]) for organ in organs]
