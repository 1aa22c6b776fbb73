"""``voxmix convert``: any tool's masks as RTSTRUCT or SEG for their series, and back."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from .bundle.record import RECORD, read_record
from .dataset.description import default_names, read_label_description
from .dataset.layouts import labels_by_case
from .dataset.layouts import open_dataset as locate_references
from .dataset.numbering import number_organs
from .dataset.scans import holds_images
from .dicom.export import Export, LabelFile, read_files
from .dicom.files import dicom_files
from .dicom.identifiers import identifiers_beside, link_results, refuse_reused_uids
from .dicom.matching import match_organs, overlap_notes, place_organs, structures_on
from .dicom.organs import Organ, read_organs
from .dicom.output import write_dicom
from .dicom.series import Series
from .dicom.structures import Region, label_map
from .errors import VoxmixError, some
from .image.io import MAX_ORGANS, mask_files, on_grid, read_grid, read_mask, stem, write_volume
from .image.segments import Part, paint
from .image.volume import Volume
from .metrics.case import organ_boxes
from .scoring.labels import label_values
from .util.console import progress, say
from .util.files import check_writable, child, read_json, write_json
from .util.names import plain
from .util.outputs import replacing

#: One case's organs by label value, which may overlap; their names; and warnings.
Drawn = tuple[dict[int, Region], Mapping[int, str], list[str]]
Readers = dict[Series, Callable[[], Drawn]]


def convert(
    masks: Path,
    scans: Path,
    out: Path,
    kind: str,
    *,
    labels: Path | None = None,
    organs: Path | None = None,
    separate: bool = False,
    repair: str | None = None,
    phase: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a file in ``out`` for each series that has masks, and return those. A bad case does not stop the others.

    Args:
        kind: ``rtstruct``, ``seg`` or ``nifti``. With ``separate``, the last is a folder with a mask for each organ.
        labels, organs: the names of label values, and the organs file that chooses among DICOM structures.
    """
    for path in (masks, scans):
        if not path.exists():
            raise VoxmixError(f"{path}: no such file or folder. Check the path.")
    if separate and kind != "nifti":
        raise VoxmixError("--separate is for NIfTI, since one DICOM file holds every organ whole. Leave it out.")
    if stem(out) or out.suffix.lower() == ".dcm":
        raise VoxmixError(f"{out}: looks like a file's name. Give a folder.")
    check_writable(out)
    skip = None if out.resolve() in (masks.resolve(), scans.resolve()) else out
    drawn = set() if holds_images(masks, skip=skip) else set(dicom_files(masks, skip=skip))
    export = read_files({*drawn, *dicom_files(scans, skip=skip)}, phase=phase)
    if not export.series:
        raise VoxmixError(f"{scans}: holds no CT, MR or PET series in DICOM. Give those that the masks are drawn on.")
    if not overwrite and any(out.glob("case_*")):
        refuse_reused_uids(identifiers_beside(out), export)
    link_results(out, export)
    declared, failures = _declared(labels, None if drawn else masks), list[str]()
    if drawn:
        chosen = read_organs(organs) if organs else [Organ(value, name) for value, name in declared.items()]
        readers = _structure_sets(export, drawn, chosen, failures)
    elif organs:
        raise VoxmixError("--organs chooses among DICOM structures. To name the values of label maps, pass --labels.")
    else:
        readers = _label_maps(export, masks, skip, declared, repair, failures)

    written, inputs = [], {path.resolve() for path in (masks, *drawn)}
    with replacing(out, "converted", adds=True, overwrite=overwrite) as staged:
        for series, reader in progress(readers.items(), "converting"):
            name = series.case + ("" if separate else ".nii.gz" if kind == "nifti" else f".{kind}.dcm")
            target = out / name
            try:
                if target.exists() and (not overwrite or target.resolve() in inputs):
                    raise VoxmixError(f"{target} exists. Choose another folder, or pass --overwrite if it is no input.")
                regions, names, notes = reader()
                if not regions:
                    raise VoxmixError(f"its masks have no voxel of {some(names.values()) or 'any organ'}.")
                if kind != "nifti":
                    present = {value: names[value] for value in regions}
                    write_dicom(staged / name, kind, series, _layers(regions, series.grid), present)
                else:
                    notes += _write_nifti(staged / name, out, regions, names, series.grid, separate, bool(organs))
                written.append(target)
            except VoxmixError as error:
                shutil.rmtree(staged / series.case, ignore_errors=True)  # some of its organs may be written
                failures.append(f"{series.case}: {error}".replace(str(staged), str(out)))
                continue
            for note in (*series.notes, *notes):
                say(f"warning: {series.case}: {note}")
    for failure in failures[1:]:
        say(f"failed: {failure}")
    if failures:
        raise VoxmixError(f"{len(failures)} case(s) failed, and {len(written)} are written. The first: {failures[0]}")
    return written


def _declared(labels: Path | None, masks: Path | None) -> dict[int, str]:
    """The names in ``labels``, which may be a trained bundle, or else in the ``dataset.json`` beside ``masks``."""
    if labels and (labels / RECORD).is_file():
        plan = read_record(labels).plan
        return dict(zip(plan["label_values"], plan["label_names"], strict=True))
    if masks and not labels:
        folder = masks if masks.is_dir() else masks.parent
        labels = child(folder, "dataset.json") or locate_references(masks).description
    return read_label_description(labels).labels if labels else {}


def _structure_sets(export: Export, paths: set[Path], chosen: Sequence[Organ], failures: list[str]) -> Readers:
    """Without ``chosen`` organs, every structure is one, with the same value in all cases."""
    files = export.labels_among(paths)
    failures += export.faults_among(paths)
    if not (files or failures):
        raise VoxmixError("the masks are DICOM, but none is an RTSTRUCT or a SEG. Give the structure sets.")
    by_series, problems = export.by_series(files)
    failures += problems
    spelt = {name.casefold(): name for file in files for name in file.names}.values()
    numbers = [re.fullmatch(r"label_([1-9]\d{0,3})", name) for name in spelt]
    values = [int(number[1]) for number in numbers if number] if all(numbers) else range(1, len(spelt) + 1)
    organs = chosen or [Organ(value, name or f"label_{value}") for value, name in zip(values, spelt, strict=True)]
    if len(organs) > MAX_ORGANS:
        raise VoxmixError(f"the masks have {len(organs)} names, past the limit of {MAX_ORGANS}. Choose with --organs.")

    def read(series: Series, label_files: Sequence[LabelFile]) -> Drawn:
        structures, notes = structures_on(series, label_files)
        if chosen:
            matches = match_organs(structures, organs)
        else:
            matches = {
                organ: [structure for structure in structures if structure.name.casefold() == name.casefold()]
                for organ, name in zip(organs, spelt, strict=True)
            }
        matched = set().union(*matches.values())
        if left := [structure.name for structure in structures if structure not in matched]:
            notes.append(f"not among the organs, and left out: {some(left, 20)}.")
        regions, said = place_organs(matches, series.grid, series.slices[0].frame)
        return regions, {organ.value: organ.name for organ in organs}, notes + said

    return {series: partial(read, series, label_files) for series, label_files in by_series.items()}


def _label_maps(
    export: Export, masks: Path, skip: Path | None, declared: Mapping[int, str], repair: str | None, failures: list[str]
) -> Readers:
    """A mask goes to the series of its name or, failing that, to the only one on whose grid it lies."""
    names = {series: _names_of(series, export) for series in export.series.values()}
    mask_paths = labels_by_case(locate_references(masks).masks, skip=skip, cases=set().union(*names.values()))
    by_series, unnamed = defaultdict(list), set()
    for case, path in mask_paths.items():
        named_so = [series for series, aliases in names.items() if case.casefold() in aliases]
        try:
            fitting = named_so if len(named_so) == 1 else _on_whose_grid(path, named_so or [*names])
            if not fitting and len(names) == len(mask_paths) == 1:
                fitting = [*names]
            if len(fitting) != 1:
                raise VoxmixError(
                    f"{path}: lies on the grid of {len(fitting) or 'no'} series. "
                    "Name it after its series' folder, its patient's ID, or its code in the table of identifiers."
                )
        except VoxmixError as error:
            failures.append(str(error))
            continue
        by_series[fitting[0]].append(path)
        if not named_so:
            unnamed.add(path)

    def read(series: Series, paths: Sequence[Path]) -> Drawn:
        if len(paths) > 1 and not (unnamed >= {*paths} and len({path.parent for path in paths if path.is_file()}) == 1):
            raise VoxmixError(f"{some(paths)} all belong to this series. Keep one.")
        if len(paths) == 1 and paths[0].is_file():
            return _read_label_map(paths[0], series.grid, declared, repair)
        if len(paths) > 1:
            say(f"note: {len(paths)} masks lie on {series.case}, each taken for an organ: {some(map(stem, paths))}.")
        files = mask_files(paths[0]) if len(paths) == 1 else {str(stem(path)): path for path in paths}
        return _read_organ_masks(files, series.grid, repair)

    return {series: partial(read, series, paths) for series, paths in by_series.items()}


def _names_of(series: Series, export: Export) -> set[str]:
    paths = [image.path for image in series.images[:1]]
    patients = [export.identifiers[path][1] for path in paths]
    folders = [folder.name for path in paths for folder in list(path.parents)[:3]]
    return {name.casefold() for name in (series.case, series.uid, *patients, *folders) if name}


def _on_whose_grid(path: Path, candidates: Sequence[Series]) -> list[Series]:
    header = read_grid(next(iter(mask_files(path).values()), path) if path.is_dir() else path)
    mask, grids = Volume(header.array[0], header.affine), {}
    for series in candidates:
        with suppress(VoxmixError):
            grids[series] = series.grid
    if len(candidates) == 1 and not grids:  # converting says what is wrong with it
        return list(candidates)
    whole = [series for series, grid in grids.items() if mask.oriented(grid.axes).same_grid(grid)]
    return whole or [series for series, grid in grids.items() if mask.is_box_of(grid)]


def _read_label_map(path: Path, grid: Volume, declared: Mapping[int, str], repair: str | None) -> Drawn:
    names = number_organs([path], declared).organs
    mask = read_mask(path, names)
    values, notes = label_values(mask, path, names, Path("the list of labels")), list(mask.notes)
    if not names:
        notes.append("its values have no names, so they are called label_1 and so on. Name them with --labels.")
    array = on_grid(mask, grid, path, Path("its series"), repair).array
    regions = {value: Region(box, array[box] == value) for value, box in organ_boxes(array).items()}
    return regions, names or default_names(values), notes


def _read_organ_masks(files: Mapping[str, Path], grid: Volume, repair: str | None) -> Drawn:
    if len(files) > MAX_ORGANS:
        raise VoxmixError(f"has {len(files)} masks, past the limit of {MAX_ORGANS} organs. Move some away.")
    regions, names = {}, dict(enumerate(files, start=1))
    for value, path in enumerate(progress(files.values(), "reading", unit="mask", leave=False), start=1):
        by_value = _read_label_map(path, grid, {}, repair)[0]
        if len(by_value) > 1:
            raise VoxmixError(
                f"{path}: has the values {some(by_value)}, but is one of several masks of this series, each of one "
                "organ. Convert a label map by itself."
            )
        if by_value:
            regions[value] = by_value[min(by_value)]
    return regions, names, []


def _layers(regions: Mapping[int, Region], grid: Volume) -> Volume:
    """One label map or, if organs overlap, a stack of as few as keep each of them whole."""
    layers: list[np.ndarray] = []
    for value, region in regions.items():
        free = next((layer for layer in layers if not layer[region.box][region.mask].any()), None)
        if free is None:
            free = np.zeros(grid.shape, np.min_scalar_type(max(regions)), order="F")
            layers.append(free)
        free[region.box][region.mask] = value
    return Volume(layers[0] if len(layers) == 1 else np.stack(layers), grid.affine)


def _write_nifti(
    target: Path,
    out: Path,
    regions: Mapping[int, Region],
    names: Mapping[int, str],
    grid: Volume,
    separate: bool,
    in_order: bool,
) -> list[str]:
    """In a label map the smaller organ keeps shared voxels or, ``in_order``, the earlier. Returns what was lost."""
    if separate:
        files = {value: re.sub(r"[^\w+-]+", "_", names[value])[:100] for value in regions}
        for value, name in files.items():
            if list(map(plain, files.values())).count(plain(name)) > 1:
                name += f"_{value}"
            write_volume(target / f"{name}.nii.gz", label_map({1: regions[value]}, grid))
        return []
    description = {"labels": {"background": 0} | {name: value for value, name in names.items()}}
    beside = out / "dataset.json"
    for path in filter(Path.exists, (beside, target.with_name(beside.name))):
        if read_json(path) != description and read_label_description(path).labels != names:
            raise VoxmixError(f"{beside} numbers the organs otherwise. Pass it as --labels, or choose another folder.")
    if in_order:
        mask = label_map(regions, grid)
        notes = overlap_notes(regions, mask, [Organ(value, name) for value, name in names.items()])
    else:
        parts = [Part(value, region.box, region.mask) for value, region in regions.items()]
        mask = paint(parts, Volume(grid.array, grid.affine), names)
        notes = [f"{note} --separate keeps each whole." for note in mask.notes]
    if not beside.exists():
        write_json(target.with_name(beside.name), description)
    write_volume(target, mask)
    return notes
