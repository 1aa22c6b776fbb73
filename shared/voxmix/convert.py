"""``voxmix convert``: any tool's masks as RTSTRUCT or SEG for their series, and back."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from .bundle.record import RECORD, read_record
from .dataset.description import Description, read_label_description
from .dataset.matching import IGNORE, overlap_notes, place_organs
from .dataset.numbering import number_organs
from .dataset.organs import Organ, read_organs
from .dataset.structure_template import Template
from .dicom.export import Export
from .dicom.identifiers import identifiers_beside, link_results, refuse_reused_uids
from .dicom.output import write_dicom
from .dicom.series import Series
from .errors import VoxmixError, some
from .image.flatten import paint
from .image.io import MAX_ORGANS, stem, write_volume
from .image.stamp import TRAINED_ON
from .image.structures import Voxels, label_map
from .image.volume import Volume
from .scoring.contours import Contours, Source
from .scoring.options import Options
from .scoring.organs import Organs, distinct, numbered
from .scoring.sources import open_sources
from .util.console import progress, say
from .util.files import check_writable, read_json, write_json
from .util.names import name_key, spelt_out
from .util.outputs import replacing


def convert(masks: Path, out: Path, kind: str, options: Options, separate: bool, overwrite: bool) -> list[Path]:
    """Write a file in ``out`` for each series that has masks, and return those. A bad case does not stop the others.

    Args:
        kind: ``rtstruct``, ``seg`` or ``nifti``. With ``separate``, the last is a folder with a mask for each organ.
        options: their ``images`` hold the series.
    """
    if separate and kind != "nifti":
        raise VoxmixError("--separate is for NIfTI, since one DICOM file holds every organ whole. Leave it out.")
    if options.template and kind == "nifti":
        raise VoxmixError("--template is for RTSTRUCT and SEG. Leave it out, or pass it as --organs to read those.")
    template = Template.read(options.template) if options.template else Template()
    if stem(out) or out.suffix.lower() == ".dcm":
        raise VoxmixError(f"{out}: looks like a file's name. Give a folder.")
    check_writable(out)
    given, patterns = _given_labels(options.labels), read_organs(options.organs) if options.organs else []
    names = [*given.labels.values(), *(organ.name for organ in patterns)]
    (source,), export = open_sources([masks], replace(options, labels=None), None, skip=out, organs=names)
    if not (export and export.series):
        raise VoxmixError(
            f"{options.images}: holds no CT, MR or PET series in DICOM. Give those that the masks are drawn on."
        )
    if not overwrite and any(out.glob("case_*")):
        refuse_reused_uids(identifiers_beside(out), export)
    link_results(out, export)
    organs = _organs(source, given, patterns)
    if options.template and organs.rows:
        template.check(options.template, organs.rows)
    by_series, failures = _by_series(source, export)

    written = []
    inputs = {path.resolve() for path in (masks, *(file.path for case in source.cases.values() for file in case.files))}
    with replacing(out, "converted", adds=True, overwrite=overwrite) as staged:
        for series, contours in progress(by_series.items(), "converting"):
            name = series.case + ("" if separate else ".nii.gz" if kind == "nifti" else f".{kind}.dcm")
            target = out / name
            try:
                if target.exists() and (not overwrite or target.resolve() in inputs):
                    raise VoxmixError(f"{target} exists. Choose another folder, or pass --overwrite if it is no input.")
                contours = replace(contours, described=given) if given.labels else contours
                voxels, labels, notes = _read(contours, series, organs, options.repair)
                trained_on = contours.is_of_training_scan
                mark = TRAINED_ON * trained_on
                if kind != "nifti":
                    present = {value: labels[value] for value in voxels}
                    write_dicom(staged / name, kind, series, voxels, present, template=template, trained_on=trained_on)
                elif separate:
                    _write_masks(staged / name, voxels, labels, series.grid, mark)
                else:
                    _describe(staged, out, labels)
                    mask = _flattened(voxels, labels, series.grid, bool(patterns))
                    write_volume(staged / name, mask, mark)
                    notes += mask.notes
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


def _given_labels(labels: Path | Description | None) -> Description:
    """The names in ``--labels``, which may be a trained bundle."""
    if not isinstance(labels, Path):
        return labels or Description()
    if (labels / RECORD).is_file():
        plan = read_record(labels).plan
        return Description(dict(zip(plan["label_values"], plan["label_names"], strict=True)))
    return read_label_description(labels)


def _organs(source: Source, given: Description, patterns: list[Organ]) -> Organs:
    """Those that the user lists, or else all, with the same value in every case. Regions go by their values."""
    masks = [case.mask for case in source.cases.values() if case.mask]
    if patterns:
        labels = {organ.value: organ.name for organ in patterns}
    elif source.is_dicom:
        names = (name for case in source.cases.values() for file in case.files for name in file.names)
        labels = given.labels or numbered(distinct(names))
    else:
        numbering = number_organs(masks, given.labels or source.layout.described().labels)
        numbering.require_names(masks)
        named = (name for path, names in numbering.named.items() for name in names if not given.labels)
        known = {name_key(name) for name in numbering.organs.values()}
        others = {name_key(name): name for name in named if name_key(name) not in known}
        labels = numbering.organs | dict(enumerate(others.values(), start=max(numbering.organs, default=0) + 1))
    if len(labels) > MAX_ORGANS:
        raise VoxmixError(f"the masks have {len(labels)} names, past the limit of {MAX_ORGANS}. Choose with --organs.")
    return Organs(Description(labels), "the list of labels", patterns)


def _by_series(source: Source, export: Export) -> tuple[dict[Series, Contours], list[str]]:
    """Each series' contours, and why the others are left out."""
    by_series: dict[Series, list[Contours]] = {}
    failures = list(source.faults)
    for contours in source.cases.values():
        if contours.series:
            by_series.setdefault(contours.series, []).append(contours)
        elif contours.files:
            failures += export.by_series(contours.files)[1]
        else:
            failures.append(
                f"{contours.mask}: nothing tells which series it belongs to, and an equal grid does not. Name it after "
                "its series' folder, its patient's ID or its code in the table of identifiers, or give this one file "
                "and one series. Only the code tells apart two series on one grid. "
                "Put the masks of one case's organs in a folder of that name."
            )
    failures += [
        f"{some(several)} all belong to one series. Keep one." for several in by_series.values() if several[1:]
    ]
    return {series: several[0] for series, several in by_series.items() if not several[1:]}, failures


def _read(
    contours: Contours, series: Series, organs: Organs, repair: str | None
) -> tuple[dict[int, Voxels], dict[int, str], list[str]]:
    """A case's organs on its series' grid, which may overlap; the names of all values; and warnings."""
    contours = replace(contours, described=replace(contours.described, regions={}, region_order=()))
    read = organs.open(contours, every_mask=True).fitted_to(series.grid, "its series", repair)
    matches = organs.match(contours, read.structures)
    placed, notes = place_organs(matches, series.grid, contours.frame), list(read.notes)
    labels = {organ.value: organ.name for organ in matches}
    if not placed.voxels:
        raise VoxmixError(f"its masks have no voxel of {some(labels.values()) or 'any organ'}.")
    matched = {IGNORE, *(structure.name for structures in matches.values() for structure in structures)}
    if left := [structure.name for structure in read.structures if structure.name not in matched]:
        notes.append(f"not among the organs, and left out: {some(left, 20)}.")
    if not organs.rows:
        notes.append("its values have no names, so they are called label_1 and so on. Name them with --labels.")
    return placed.voxels, labels, notes + placed.notes


def _write_masks(folder: Path, organs: Mapping[int, Voxels], names: Mapping[int, str], grid: Volume, mark: str) -> None:
    files = {
        value: re.sub(r"[^\w+-]+", " ", spelt_out(names[value])).strip().replace(" ", "_")[:100] for value in organs
    }
    for value, name in files.items():
        if not name or list(map(name_key, files.values())).count(name_key(name)) > 1:
            name += f"_{value}"
        write_volume(folder / f"{name}.nii.gz", label_map({1: organs[value]}, grid), mark)


def _describe(staged: Path, out: Path, names: Mapping[int, str]) -> None:
    """Write the ``dataset.json`` that names the values of all label maps in the folder, unless it is there."""
    if reserved := [name for name in names.values() if name_key(name) in ("background", IGNORE)]:
        raise VoxmixError(f"a label map cannot have a structure called {reserved[0]}. Pass --separate or --organs.")
    description, beside = (
        {"labels": {"background": 0} | {name: value for value, name in names.items()}},
        out / "dataset.json",
    )
    for path in filter(Path.exists, (beside, staged / beside.name)):
        if read_json(path) != description and read_label_description(path).labels != names:
            raise VoxmixError(f"{beside} numbers the organs otherwise. Pass it as --labels, or choose another folder.")
    if not beside.exists():
        write_json(staged / beside.name, description)


def _flattened(organs: Mapping[int, Voxels], names: Mapping[int, str], grid: Volume, in_order: bool) -> Volume:
    """The smaller organ keeps shared voxels or, ``in_order``, the earlier. The notes say what was lost."""
    if in_order:
        mask = label_map(organs, grid)
        notes = overlap_notes(organs, mask, [Organ(value, name) for value, name in names.items()])
    else:
        mask = paint(organs, Volume(grid.array, grid.affine), names)
        notes = list(mask.notes)
    return replace(mask, notes=[f"{note} --separate keeps each whole." for note in notes])
