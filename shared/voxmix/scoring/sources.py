"""Opening a path as contours by case, from label maps, folders of masks, Slicer's files, RTSTRUCT or SEG."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..dataset.cases import file_key, parse_not_contoured, take_row
from ..dataset.description import Description, read_case_table
from ..dataset.layouts import Layout, labels_by_case, open_dataset, scans_by_case
from ..dataset.scans import holds_images, is_dicom, passed_over
from ..dicom.files import case_name, dicom_files, file_code, named, report_unread, require_libraries
from ..errors import VoxmixError, some
from ..image.grids import stack_of_slices
from ..image.io import mask_files, read_contours, read_grid, stem
from ..image.stamp import TRAINED_ON, is_of_training_scan
from ..image.structures import ContourSet
from ..metrics.table import is_score_table
from ..util.console import say
from ..util.files import entries, walk
from .options import Options
from .pairing import namesakes

if TYPE_CHECKING:
    from ..dicom.export import Export, LabelFile
    from ..dicom.series import Series


@dataclass(frozen=True, eq=False, repr=False)
class Contours:
    """One case's contours in any format: whose they are, and how to read them.

    Attributes:
        read: gives the structures. A folder of masks leaves out those whose names its argument rejects.
        mask: its label map or its folder of masks.
        files: its RTSTRUCT and SEG files.
        described: what its own ``dataset.json`` says of its label values.
        series: the DICOM series that it is drawn on, if that is at hand.
        scan: the files of its scan, if that is no DICOM series.
        aliases: the case's other names: that of its scan, and its series' code.
        frames, patient: the UIDs of its frames of reference, and its patient's ID, as far as they are known.
    """

    read: Callable[[Callable[[str], bool]], ContourSet]
    mask: Path | None = None
    files: Sequence["LabelFile"] = ()
    described: Description = field(default_factory=Description)
    series: "Series | None" = None
    scan: tuple[Path, ...] = ()
    aliases: tuple[str, ...] = ()
    frames: frozenset[str] = frozenset()
    patient: str = ""

    @classmethod
    def of_mask(cls, path: Path, described: Description, scan: Sequence[Path] = ()) -> "Contours":
        return cls(partial(read_contours, path), path, described=described, scan=tuple(scan))

    @classmethod
    def in_memory(cls, contours: ContourSet) -> "Contours":
        return cls(lambda _: contours)

    @property
    def frame(self) -> str:
        """The frame of reference of its series, if that is at hand."""
        return self.series.images[0].frame if self.series and self.series.images else ""

    @property
    def is_of_training_scan(self) -> bool:
        """Whether voxmix predicted it with a model that was trained on this very scan."""
        return is_of_training_scan(self.mask) if self.mask else any(TRAINED_ON in file.stamp for file in self.files)

    @property
    def is_folder(self) -> bool:
        return bool(self.mask and self.mask.is_dir())

    def mask_names(self) -> list[str]:
        """The names of a folder's masks."""
        return list(mask_files(self.mask)) if self.mask else []

    def __str__(self) -> str:
        return self.mask.name if self.mask else named(self.files[0].path)


@dataclass(frozen=True)
class Source:
    """The contours at or under a path.

    Attributes:
        is_single: whether the user has pointed at one case: a single mask, or a folder with one mask per organ.
        faults: why other files or cases are not among the ``cases``.
        notes: warnings for a report. They have no paths, which may name patients.
    """

    path: Path
    layout: Layout
    cases: dict[str, Contours]
    is_single: bool = False
    faults: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def is_dicom(self) -> bool:
        return not any(contours.mask for contours in self.cases.values())

    def column(self, name: str) -> dict[str, str]:
        """The cells that are filled in one column of the data set's ``cases.csv``, by case."""
        path = self.layout.table
        table = read_case_table(path) if path and not is_score_table(path) else {}
        rows = {case: take_row(table, case, contours.scan) or {} for case, contours in self.cases.items()}
        return {case: row[name] for case, row in rows.items() if row.get(name)}

    def not_contoured(self, labels: Mapping[int, str], cases: Collection[str]) -> dict[str, tuple[int, ...]]:
        cells = {case: cell for case, cell in self.column("not_contoured").items() if case in cases}
        table = self.layout.table
        return {case: parse_not_contoured(cell, labels, f"{table}, case '{case}'") for case, cell in cells.items()}


def open_sources(
    paths: Sequence[Path],
    options: Options,
    out: Path | None,
    *,
    skip: Path | None = None,
    doses: Collection[Path] = (),
    cases: Collection[str] = (),
    organs: Collection[str] = (),
) -> tuple[list[Source], "Export | None"]:
    """Open the references or the only set of contours, and after it any predictions. Only headers are read.

    Args:
        out: the folder for the results, beside which the identifiers of DICOM files are written.
        skip, doses: a folder and dose images that may lie among the contours.
        cases, organs: names that tell a case's folder and an organ's mask from a case's label map.
    """
    if options.images and not options.images.exists():
        raise VoxmixError("the path of the scans: no such file or folder. Check it.")
    for path in (path for path in paths if not path.exists()):
        raise VoxmixError(f"{path}: no such file or folder. Check the path.")
    layouts = list(map(open_dataset, paths))
    skips = [layout.masks for layout in reversed(layouts)] if paths[1:] else [skip]
    not_masks = set(map(Path.resolve, doses))
    drawn = [_dicom_side(layout.masks, other, not_masks) for layout, other in zip(layouts, skips, strict=True)]
    images = options.images or layouts[0].images
    export = _read_export(layouts, drawn, images, skips, options)
    if export and out:
        from ..dicom.identifiers import link_results

        link_results(out, export)
    files = [export.labels_among(side) if export else [] for side in drawn]
    if export and any(drawn):
        choices = (options.structure_set, options.prediction_structure_set)
        files = _apart(files) if not (options.prediction_organs or any(choices)) else files
        dicom = [
            _dicom_source(path, layout, export, side, labels, choice, options) if side else None
            for path, layout, side, labels, choice in zip(paths, layouts, drawn, files, choices, strict=False)
        ]
    else:
        dicom = [None] * len(paths)
    names = _series_names(export, paths) if export else {}
    known = {*cases, *(name for aliases in names.values() for name in aliases)}
    known |= {case for source in dicom if source for case in source.cases}
    organs = [*organs, *options.described(layouts[0]).mask_names.values()]
    sources: list[Source] = []
    for index, (path, layout, other) in enumerate(zip(paths, layouts, skips, strict=True)):
        if (source := dicom[index]) is None:
            # The predictions keep a description of their own, since it may number the organs otherwise.
            is_like_references = layout.description and layout.described() == layouts[0].described()
            described = options.described(layout) if not index or is_like_references else layout.described()
            known |= _folders_named_alike(layout.masks, other) if paths[1:] and other else set()
            source = _mask_source(path, layout, described, other, known, organs)
            source = _on_series(_without_doses(source, not_masks), names, export)
            known |= source.cases.keys()
            organs += [name for case in source.cases.values() if case.is_folder for name in case.mask_names()]
        sources.append(source)
    if images and not (export and export.series) and (options.images or holds_images(images)):
        sources[0] = _with_scans(sources[0], images)
    return sources, export


def _folders_named_alike(side: Path, other: Path) -> set[str]:
    """The subfolders of one side that have the name of a file or a folder of the other. Each is a case."""
    theirs = {(stem(path) or path.name).casefold() for path in entries(other)}
    return {path.name for path in entries(side) if path.is_dir() and path.name.casefold() in theirs}


def _dicom_side(source: Path, skip: Path | None, not_masks: Collection[Path]) -> set[Path]:
    """The DICOM files of a side that has no mask."""
    images = [path for path in walk(source, skip=skip) if stem(path)]
    if any(path.resolve() not in not_masks for path in images):
        return set()
    if not (files := set(dicom_files(source, skip=skip))) and images:
        raise VoxmixError(f"{source}: holds no RTSTRUCT, SEG or label map apart from DOSE. Check both paths.")
    return files


def _read_export(
    layouts: Sequence[Layout],
    drawn: Sequence[set[Path]],
    images: Path | None,
    skips: Sequence[Path | None],
    options: Options,
) -> "Export | None":
    """The headers of the DICOM contours and of the series in ``images``, or else beside a single file of contours."""
    files = set().union(*drawn)
    for layout, side, skip in zip(layouts, drawn, skips, strict=True):
        if side:
            report_unread(layout.masks, skip=skip)
        if not images and any(drawn) and layout.masks.is_file():
            files.update(filter(is_dicom, entries(layout.masks.parent)))
    if images and (any(drawn) or options.images):
        files.update(dicom_files(images, skip=None if drawn[1:] else skips[0]))
    if not files:
        return None
    require_libraries()
    from ..dicom.export import read_files

    return read_files(files, phase=options.phase, dose=options.dose)


def _apart(sides: list[list["LabelFile"]]) -> list[list["LabelFile"]]:
    """Take one side's files out of the other if that has all of them and more, as a whole export does."""
    parts = list(map(set, sides))
    return [
        [file for file in side if not any(file in part and part < whole for part in parts)]
        for side, whole in zip(sides, parts, strict=True)
    ]


def _dicom_source(
    path: Path,
    layout: Layout,
    export: "Export",
    paths: set[Path],
    files: Sequence["LabelFile"],
    choice: str | None,
    options: Options,
) -> Source:
    from ..dicom.structure_sets import choose_files, open_structure_sets

    by_case, faults = defaultdict(list), export.faults_among(paths)
    if not (files or faults):
        raise VoxmixError("the contours are DICOM, but none is an RTSTRUCT or a SEG. Give the structure sets.")
    for file in files:
        by_case[export.identifiers[file.path][0] or case_name(min(file.frames or {file_code(file.path)}))].append(file)
    all_series, cases = {series.case: series for series in export.series.values()}, {}

    def read(series: "Series | None", chosen: Sequence["LabelFile"], _: object) -> ContourSet:
        return open_structure_sets(series, chosen, options.ignore_frame)

    for case, of_case in by_case.items():
        try:
            chosen, series = choose_files(of_case, choice), all_series.get(case)
        except VoxmixError as error:
            faults.append(f"{case}: {error}")
            continue
        contours = Contours(partial(read, series, chosen), files=chosen, series=series, patient=chosen[0].patient)
        frames = {frame for file in chosen for frame in file.frames} | ({contours.frame} - {""})
        cases[case] = replace(contours, frames=frozenset(frames))
    return Source(path, layout, cases, faults=faults)


def _mask_source(
    path: Path,
    layout: Layout,
    described: Description,
    skip: Path | None,
    cases: Collection[str],
    organs: Collection[str],
) -> Source:
    masks = labels_by_case(layout.masks, skip=skip, cases=cases, organs=[*organs, *described.mask_names.values()])
    scan_names: dict[str, list[str]] = defaultdict(list)
    for image, label in layout.listed_pairs():
        scan_names[file_key(label)] += [file_key(image), file_key(image).removesuffix("_0000")]
    by_case = {
        case: replace(Contours.of_mask(mask, described), aliases=tuple(scan_names.get(case.casefold(), ())[:2]))
        for case, mask in masks.items()
    }
    skipped = passed_over(layout.masks, filter(stem, walk(layout.masks, skip=skip)), skip=skip, reads_dicom=True)
    for sentence in skipped:
        say(f"WARNING: {sentence}")
    notes = ["Some files among the masks were not read. The terminal names them."] if skipped else []
    is_single = len(masks) == 1 and (layout.masks.is_file() or path.resolve().name in masks or path in masks.values())
    return Source(path, layout, by_case, is_single, notes=notes)


def _without_doses(source: Source, doses: Collection[Path]) -> Source:
    """Dose images may lie among the label maps, or among the masks of one case."""
    cases, names = {}, {(dose.parent, stem(dose)) for dose in doses}
    for case, contours in source.cases.items():
        if (mask := Path(contours.mask or "").resolve()) not in doses:
            cases[case] = replace(contours, read=partial(_read_all_but, mask, names, contours)) if doses else contours
    return replace(source, cases=cases)


def _read_all_but(
    folder: Path, others: Collection[tuple[Path, str | None]], contours: Contours, is_wanted: Callable[[str], bool]
) -> ContourSet:
    return contours.read(lambda name: (folder, name) not in others and is_wanted(name))


def _series_names(export: "Export", sources: Sequence[Path]) -> dict["Series", set[str]]:
    """What a mask may be called to belong to each series: its code, its UID, its patient's ID, or its folder's name.

    A folder that holds other patients too, or the masks themselves, says nothing.
    """
    around = {folder for source in sources for folder in (source.resolve(), *source.resolve().parents)}
    names, patients = {}, defaultdict(set)
    for series in (series for series in export.series.values() if series.images):
        path = series.images[0].path
        folders = [folder.name for folder in path.absolute().parents[:3] if folder.resolve() not in around]
        names[series] = {name.casefold() for name in (series.case, series.uid, export.identifiers[path][1], *folders)}
        for name in names[series]:
            patients[name].add(series.patient)
    return {series: {name for name in names[series] if name and len(patients[name]) == 1} for series in names}


def _on_series(source: Source, names: Mapping["Series", set[str]], export: "Export | None") -> Source:
    """Give each mask the series of its name. Among those of one patient, the grid decides.

    A single mask and a single series belong together whatever their names.
    """
    if not export:
        return source
    cases, fitting = dict(source.cases), namesakes({case: [case] for case in source.cases}, names)
    for case, contours in source.cases.items():
        candidates = fitting[case] or ([*names] if source.is_single and len(names) == 1 else [])
        if candidates[1:] and contours.mask:
            candidates = _on_whose_grid(contours.mask, candidates)
        if len(candidates) == 1:
            series = candidates[0]
            known = replace(contours, series=series, patient=export.identifiers[series.images[0].path][1])
            cases[case] = replace(known, aliases=(*known.aliases, series.case), frames=frozenset({known.frame} - {""}))
    return replace(source, cases=cases)


def _on_whose_grid(path: Path, candidates: Sequence["Series"]) -> list["Series"]:
    header = read_grid(next(iter(mask_files(path).values()), path) if path.is_dir() else path)
    mask, grids = header.window((0, 0, 0), header.shape), {}
    for series in candidates:
        with suppress(VoxmixError):
            grids[series] = stack_of_slices(series.grid, mask) or series.grid
    whole = [series for series, grid in grids.items() if mask.oriented(grid.axes).same_grid(grid)]
    return whole or [series for series, grid in grids.items() if mask.is_box_of(grid)]


def _with_scans(source: Source, images: Path) -> Source:
    scans = scans_by_case(images)
    fitting = namesakes({case: [*part.aliases, case] for case, part in source.cases.items()}, {n: [n] for n in scans})
    if images.is_file() and len(source.cases) == 1:
        fitting = {case: list(scans)[:1] for case in source.cases}
    cases = {
        case: replace(contours, scan=scans[fitting[case][0]]) if fitting[case] else contours
        for case, contours in source.cases.items()
    }
    return replace(source, cases=cases)


def pair_cases(predictions: Source, references: Source) -> dict[str, Contours]:
    """Each reference's prediction, if it has one. A single mask pairs with a single case whatever their names.

    Raises:
        VoxmixError: for a prediction without a reference, and for two with the same one.
    """
    sides = (predictions, references)
    is_one_each = all(len(side.cases) == 1 and (side.is_single or side.is_dicom) for side in sides)
    if is_one_each and any(side.is_single for side in sides):
        return dict(zip(references.cases, predictions.cases.values(), strict=True))
    names = {name: [name, *contours.aliases] for name, contours in predictions.cases.items()}
    # A list in dataset.json comes first, since a scan may have the name of another case's label.
    by_alias = namesakes(
        {name: [name] for name in names}, {case: ref.aliases for case, ref in references.cases.items()}
    )
    by_name = namesakes(names, {case: [case] for case in references.cases})
    paired: dict[str, Contours] = {}
    unpaired = []
    for name, contours in predictions.cases.items():
        if len(fitting := by_alias[name] or by_name[name][:1]) != 1:
            unpaired.append(contours)
        elif (other := paired.setdefault(fitting[0], contours)) is not contours:
            raise VoxmixError(f"{other} and {contours} would both be the prediction for '{fitting[0]}'. Move one away.")
    if unpaired and (predictions.is_dicom or references.is_dicom):
        raise VoxmixError(
            f"{some(unpaired)}: no reference is drawn on the same series. Add it, or move the prediction away. Name a "
            "mask after its series' folder, its patient's ID, or its code in the table of identifiers."
        )
    if unpaired:
        raise VoxmixError(
            f"{references.layout.masks}: has no reference for {len(unpaired)} prediction(s): {some(unpaired)}. "
            f"Its cases are {some(references.cases, 3)}. Give each prediction its reference's name, or move it away."
        )
    return {case: paired[case] for case in references.cases if case in paired}
