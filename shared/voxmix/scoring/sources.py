"""Opening a path as contours by case, from label maps, folders of masks, Slicer's files, RTSTRUCT or SEG."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..dataset.cases import file_key
from ..dataset.description import Description, read_description
from ..dataset.layouts import Layout, labels_by_case, open_dataset
from ..dataset.scans import holds_images, is_dicom, passed_over
from ..dicom.files import case_name, dicom_files, file_code, report_unread, require_libraries
from ..errors import VoxmixError
from ..image.io import stem
from ..image.structures import ContourSet
from ..util.console import say
from ..util.files import child, entries, walk
from .contours import Contours, Source
from .options import Options
from .pairing import on_series, series_names, with_scans

if TYPE_CHECKING:
    from ..dicom.export import Export, LabelFile
    from ..dicom.series import Series


def open_sources(
    paths: Sequence[Path],
    options: Options,
    out: Path | None,
    *,
    skip: Path | None = None,
    doses: Collection[Path] = (),
    cases: Collection[str] = (),
    organs: Collection[str] = (),
    other_sets: Collection[Path] = (),
) -> tuple[list[Source], "Export | None"]:
    """Open the references or the only set of contours, and after it any predictions. Only headers are read.

    Args:
        out: the folder for the results, beside which the identifiers of DICOM files are written.
        skip, doses: a folder and dose images that may lie among the contours.
        cases, organs: names that tell a case's folder and an organ's mask from a case's label map.
        other_sets: contours that are opened by another call, and may lie among these.
    """
    if options.images and not options.images.exists():
        raise VoxmixError("the path of the scans: no such file or folder. Check it.")
    for path in paths:
        if not path.exists():
            raise VoxmixError(f"{path}: no such file or folder. Check the path.")
    layouts = list(map(open_dataset, paths))
    skips = [layout.masks for layout in reversed(layouts)] if paths[1:] else [skip]
    not_masks = set(map(Path.resolve, doses))
    surely_doses = {path for path in not_masks if "dose" in path.name.casefold() or len(not_masks) == 1}
    drawn = [_dicom_side(layout.masks, other, not_masks) for layout, other in zip(layouts, skips, strict=True)]
    images = options.images or layouts[0].images
    export = _read_export(layouts, drawn, images, skips, options)
    if export and out:
        from ..dicom.identifiers import link_results

        link_results(out, export)
    dicom = _dicom_sources(layouts, drawn, other_sets, export, options) if export else {}
    names = series_names(export, paths) if export else {}
    known = {*cases, *(name for aliases in names.values() for name in aliases)}
    known |= {case for source in dicom.values() for case in source.cases}
    organs = [*organs, *options.described(layouts[0]).mask_names.values()]
    sources: list[Source] = []
    for index, (path, layout, other) in enumerate(zip(paths, layouts, skips, strict=True)):
        if (source := dicom.get(index)) is None:
            # The predictions keep a description of their own, since it may number the organs otherwise.
            is_like_references = layout.description and layout.described() == layouts[0].described()
            described = options.described(layout) if not index or is_like_references else layout.described()
            known |= _folders_named_alike(layout.masks, other) if paths[1:] and other else set()
            source = _mask_source(path, layout, described, other, known, organs)
            source = on_series(_without_doses(source, surely_doses), names, export)
            known |= source.cases.keys()
            organs += [name for case in source.cases.values() if case.is_folder for name in case.mask_names()]
        sources.append(source)
    if images and not (export and export.series) and (options.images or holds_images(images)):
        sources[0] = with_scans(sources[0], images)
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
    if not (files := set(dicom_files(source, skip=skip))) and len(images) == 1:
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


def _dicom_sources(
    layouts: Sequence[Layout], drawn: Sequence[set[Path]], others: Collection[Path], export: "Export", options: Options
) -> dict[int, Source]:
    """The sides that are DICOM, by their place. One that has all the other's files and more loses those."""
    within = [{file for file in drawn[0] if file.resolve().is_relative_to(path.resolve())} for path in others]
    sides, sources = [set(export.labels_among(paths)) for paths in (*drawn, *within)], {}
    choices = options.structure_set, options.prediction_structure_set
    for index in (index for index, paths in enumerate(drawn) if paths):
        files = export.labels_among(drawn[index])
        if not (options.prediction_organs or any(choices)):  # with those, one export may rightly be both sides
            files = [file for file in files if not any(file in side and side < sides[index] for side in sides)]
        faults = export.faults_among(drawn[index])
        sources[index] = _dicom_source(layouts[index], export, files, faults, choices[index], options.ignore_frame)
    return sources


def _dicom_source(
    layout: Layout,
    export: "Export",
    files: Sequence["LabelFile"],
    faults: list[str],
    choice: str | None,
    ignore_frame: bool,
) -> Source:
    from ..dicom.structure_sets import choose_files, open_structure_sets

    by_case = defaultdict(list)
    if not (files or faults):
        raise VoxmixError("the contours are DICOM, but none is an RTSTRUCT or a SEG. Give the structure sets.")
    for file in files:
        by_case[export.identifiers[file.path][0] or case_name(min(file.frames or {file_code(file.path)}))].append(file)
    all_series, cases = {series.case: series for series in export.series.values()}, {}

    def read(series: "Series | None", chosen: Sequence["LabelFile"], _: object) -> ContourSet:
        return open_structure_sets(series, chosen, ignore_frame)

    for case, of_case in by_case.items():
        try:
            chosen, series = choose_files(of_case, choice), all_series.get(case)
        except VoxmixError as error:
            faults.append(f"{case}: {error}")
            continue
        contours = Contours(partial(read, series, chosen), files=chosen, series=series, patient=chosen[0].patient)
        frames = {frame for file in chosen for frame in file.frames} | ({contours.frame} - {""})
        cases[case] = replace(contours, frames=frozenset(frames))
    return Source(layout, cases, faults=faults)


def _mask_source(
    path: Path,
    layout: Layout,
    described: Description,
    skip: Path | None,
    cases: Collection[str],
    organs: Collection[str],
) -> Source:
    masks = labels_by_case(layout.masks, skip=skip, cases=cases, organs=[*organs, *described.mask_names.values()])

    @cache
    def described_in(folder: Path) -> Description:
        """A subfolder may have a ``dataset.json`` of its own, as each of nnU-Net's folders of masks has."""
        is_inside = folder != layout.masks and folder.is_relative_to(layout.masks)
        return read_description(path) if is_inside and (path := child(folder, "dataset.json")) else described

    scan_names: dict[str, list[str]] = defaultdict(list)
    for image, label in layout.listed_pairs():
        scan_names[file_key(label)] += [file_key(image), file_key(image).removesuffix("_0000")]
    by_case = {
        case: replace(
            Contours.of_mask(mask, described_in(mask.parent)), aliases=tuple(scan_names.get(case.casefold(), ())[:2])
        )
        for case, mask in masks.items()
    }
    skipped = passed_over(layout.masks, filter(stem, walk(layout.masks, skip=skip)), skip=skip, reads_dicom=True)
    for sentence in skipped:
        say(f"WARNING: {sentence}")
    notes = ["Some files among the masks were not read. The terminal names them."] if skipped else []
    is_single = len(masks) == 1 and (layout.masks.is_file() or path.resolve().name in masks or path in masks.values())
    return Source(layout, by_case, is_single, notes=notes)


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
