"""From a planning system's export to a data set in the Decathlon layout."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from ..dataset.matching import match_organs, overlap_notes, place_organs
from ..dataset.organs import Organ, draft_organs, organs_text, read_organs
from ..errors import VoxmixError, some
from ..image.grids import by_position, covered_by
from ..image.io import geometry_warnings, read_mask, write_volume
from ..image.structures import Voxels, label_map
from ..image.volume import Volume
from ..util.console import progress, say
from ..util.files import check_writable, clear_partial, digest, file_digest, write_json, write_text
from ..util.outputs import locked
from .export import Export, LabelFile, read_export
from .files import named
from .identifiers import identifiers_beside, refuse_reused_uids, write_identifiers
from .joining import Joined, Joiner
from .ledger import DRAFT, LEDGER, choose_series, describe, mark_finished, mark_unfinished, open_ledger, scan_files
from .series import Series
from .structure_sets import choose_files, open_structure_sets
from .suv import suv_factors

#: The label files that are drawn on each series.
Drawn = Mapping[Series, Sequence[LabelFile]]


@dataclass(frozen=True)
class Inventory:
    """How many files have each structure name, the drafted organs, and what would keep files from being imported."""

    counts: Counter[str]
    draft: dict[str, list[str]]
    problems: list[str]


@dataclass(frozen=True)
class Imported:
    """The cases that this export gave, how many patients they are of, and why others were left out."""

    cases: list[str]
    patients: int
    problems: list[str]


def take_inventory(
    exports: Path, data: Path, *, identifiers: Path | None = None, phase: str | None = None
) -> Inventory:
    """Count the structure names, and draft ``data/organs.yaml`` unless it exists."""
    export, _ = _survey(exports, data, identifiers, phase)
    counts = Counter(name for file in export.labels for name in set(file.names))
    draft, (drawn, problems) = draft_organs(counts), _pair(export)
    for series in drawn:
        try:
            series.check()
        except VoxmixError as error:
            problems.append(f"{series.case}: {error}")
    if not (data / DRAFT).exists():
        write_text(data / DRAFT, organs_text(draft))
    return Inventory(counts, draft, problems)


def import_dicom(
    exports: Path,
    data: Path,
    organs_file: Path,
    *,
    modality: str | None = None,
    channels: Sequence[str] | None = None,
    grid: str | None = None,
    pet_units: str | None = None,
    identifiers: Path | None = None,
    overwrite: bool = False,
    phase: str | None = None,
    structure_set: str | None = None,
    ignore_frame: bool = False,
) -> Imported:
    """Write a case for each series that has contours. A bad one is reported, and the rest are written.

    An earlier import in ``data`` is added to. A label that has been edited since, or would lose an organ to other
    files, is replaced only with ``overwrite``. Of a series with several phases, ``phase`` is taken.
    With ``channels``, a case is several series, on the grid of the first or of ``grid``.
    """
    organs = read_organs(organs_file)
    check_writable(data)
    with locked(data, "import"):
        ledger = open_ledger(data, organs, organs_file)
        choose_series(data, ledger, channels, grid, pet_units)
        with mark_unfinished(data):
            export, patients = _survey(
                exports, data, identifiers, phase, protect=bool(ledger["cases"]) and not overwrite
            )
            patients = _with_earlier_names(patients, ledger["cases"])
            drawn, problems = _pair(export)
            if ledger["channels"]:
                if modality:
                    raise VoxmixError(f"{data}: has the channels {some(ledger['channels'])}. Leave --modality out.")
                wanted = _joined_cases(Joiner(export.series.values(), ledger["channels"], ledger["grid"], drawn), drawn)
            else:
                ledger["modality"] = kind = _modality(drawn, modality, data, ledger)
                wanted = {Joined.single(series): {series: drawn[series]} for series in drawn if series.modality == kind}
            if not (wanted or problems):
                raise VoxmixError(f"the export has no {ledger['modality']} series with contours. Check --modality.")
        used = {series for joined, sources in wanted.items() for series in (*joined.channels, *sources)}
        if others := len(export.series) - len(used):
            say(f"note: {others} series are left out, having no contours or another modality.")
        for problem in problems:
            say(f"failed: {problem}")
        for folder in (data, data / "imagesTr", data / "labelsTr"):
            clear_partial(folder, unused=True)

        done = []
        try:
            for joined, sources in progress(wanted.items(), "importing"):
                series = joined.base
                try:
                    chosen = _choose_among(sources, structure_set)
                    if entry := _import_case(joined, chosen, organs, data, ledger, overwrite, ignore_frame):
                        ledger["cases"][series.case] = entry | {"patient": patients[series.case]}
                        write_json(data / LEDGER, ledger)
                    done.append(series)
                except VoxmixError as error:
                    problems.append(f"{series.case}: {error}")
                    say(f"failed: {problems[-1]}")
        finally:
            if ledger["cases"]:
                describe(data, ledger)
        mark_finished(data)
    for organ in organs if done else ():
        if lacking := sum(organ.name in ledger["cases"][series.case]["not_contoured"] for series in done):
            advice = f" Check its names in {organs_file}." if lacking == len(done) else ""
            say(f"{'warning' if advice else 'note'}: {lacking} of {len(done)} cases have no {organ.name}.{advice}")
    return Imported([series.case for series in done], len({patients[series.case] for series in done}), problems)


def _modality(drawn: Iterable[Series], asked: str | None, data: Path, ledger: Mapping[str, Any]) -> str:
    if ledger["cases"]:
        if asked not in (None, ledger["modality"]):
            raise VoxmixError(f"{data}: holds {ledger['modality']} scans. Choose a new folder for {asked}.")
        return ledger["modality"]
    counts = Counter(series.modality for series in drawn)
    if len(counts) > 1 and not asked:
        kinds = some(f"{count} {kind}" for kind, count in counts.most_common())
        raise VoxmixError(
            f"the export has contours on {kinds} series, and a data set has one kind. Pass --modality, or join them "
            "with --channels."
        )
    return asked or next(iter(counts), "")


def _joined_cases(joiner: Joiner, drawn: Drawn) -> dict[Joined, Drawn]:
    """The cases that have contours, each with those of all series in its frame of reference."""
    cases: dict[Joined, dict[Series, Sequence[LabelFile]]] = defaultdict(dict)
    for series, files in drawn.items():
        cases[joiner.around(series)][series] = files
    whole = [joined.base for joined in cases if not joined.fault]
    kept: dict[Joined, Drawn] = {}
    for joined, sources in cases.items():
        base = joined.base
        if joined.fault and not joiner.is_wanted(base) and any(base.patient == other.patient for other in whole):
            continue  # another examination, such as an MRI beside the PET/CT
        if not joined.fault and whole.count(base) > 1:
            fault = "it goes with several series that have contours. Choose by description in --channels."
            joined = Joined.single(base, fault)
        order = [base, *joined.channels, *sources]
        kept[joined] = {series: sources[series] for series in order if series in sources}
    return kept


def _survey(
    exports: Path, data: Path, identifiers: Path | None, phase: str | None, *, protect: bool = False
) -> tuple[Export, dict[str, str]]:
    if not exports.exists():
        raise VoxmixError("EXPORTS: no such file or folder. Check the path.")
    table = identifiers or identifiers_beside(data)
    if table.resolve().is_relative_to(data.resolve()):
        raise VoxmixError(f"{table}: would put the real identifiers into the data set. Choose a place outside it.")
    check_writable(data)
    export = read_export(exports, skip=data, phase=phase)
    if not (export.labels or export.faults):
        raise VoxmixError(
            f"the export has no RTSTRUCT or SEG among its {len(export.identifiers)} DICOM files. "
            "Export the structure sets too, and unpack any archive but a zip."
        )
    if protect:
        refuse_reused_uids(table, export)
    return export, write_identifiers(table, export)


def _with_earlier_names(patients: Mapping[str, str], entries: Mapping[str, Any]) -> dict[str, str]:
    """Each case's patient as the data set knows them, which a new table of identifiers may not."""
    if unlinked := len(entries.keys() - patients.keys()):
        say(
            f"warning: {unlinked} earlier case(s) are not in the table of identifiers, so a repeat scan of theirs "
            "counts as a new patient. Correct 'patient' in cases.csv, and give their table as --identifiers in future."
        )
    names = {patients[case]: entry["patient"] for case, entry in entries.items() if case in patients}
    return {case: names.get(patient, patient) for case, patient in patients.items()}


def _pair(export: Export) -> tuple[dict[Series, list[LabelFile]], list[str]]:
    """The label files by series, and the problems that no series will report itself."""
    drawn, problems = export.by_series(export.labels)
    claimed = {fault for series in drawn for fault in series.faults[:1]}
    return drawn, [*(fault for fault in export.faults.values() if fault not in claimed), *problems]


def _import_case(
    joined: Joined,
    drawn: Drawn,
    organs: Sequence[Organ],
    data: Path,
    ledger: Mapping[str, Any],
    overwrite: bool,
    ignore_frame: bool,
) -> dict[str, Any] | None:
    """Write one case and return its entry for the ledger, unless it is there already."""
    joined.check()
    grid, case = joined.base.grid, joined.base.case
    files = [file for on_series in drawn.values() for file in on_series]
    regions, matched, notes = _gather_organs(drawn, joined.base, organs, ignore_frame)
    if not regions:
        raise VoxmixError(
            f"{some(named(file.path) for file in files)}: has none of the organs. "
            f"Add its names to the organs file: {some((name for file in files for name in file.names), 20)}."
        )
    label = label_map(regions, grid)
    notes += overlap_notes(regions, label, organs)
    notes += [f"{named(file.path)} holds voxmix's own automatic contours." for file in files if file.ours]
    for note in (*joined.base.notes, *geometry_warnings(grid), *notes):
        say(f"warning: {case}: {note}")

    sources = [file_digest(file.path) for file in files]
    undrawn = [organ.name for organ in organs if organ.value not in regions]
    images = [(image.uid, image.path.stat().st_size) for series in joined.channels for image in series.slices]
    # A corrected weight or time changes SUV, but neither a file's UID nor its size.
    converted = [series for series in joined.channels if series.modality == "PET" and ledger["pet_units"] == "suv"]
    origin = digest(sources, matched, images, *(suv_factors(series.slices)[0] for series in converted))
    scan_paths, label_path = [data / name for name in scan_files(case, ledger)], data / "labelsTr" / f"{case}.nii.gz"
    earlier = ledger["cases"].get(case)
    same = earlier and _holds(label_path, label)  # an earlier voxmix may have filled the same contours otherwise
    edited = earlier and label_path.exists() and not same and file_digest(label_path) != earlier["label"]
    if earlier and label_path.exists() and not overwrite:
        if earlier["origin"] == origin and all(path.exists() for path in scan_paths) and (same or edited):
            return None
        if edited:
            raise VoxmixError(f"{label_path}: has been edited since it was imported. Move it, or pass --overwrite.")
        lost = [name for name in undrawn if name not in earlier["not_contoured"]]
        if lost and not set(earlier.get("sources", ())) <= set(sources):
            raise VoxmixError(
                f"{label_path}: would lose {some(lost)}, which an earlier export had. "
                "Put both exports' contours in one folder, or pass --overwrite."
            )
    scans = joined.read([ledger["pet_units"] == "suv"] * len(scan_paths))
    for note in (note for scan in scans for note in scan.notes if note not in joined.base.notes):
        say(f"warning: {case}: {note}")
    write_json(data / LEDGER, ledger)  # marks the folder as an import's, should this case be cut short
    for path, scan in zip(scan_paths, scans, strict=True):
        write_volume(path, scan)
    write_volume(label_path, label)
    entry = {"origin": origin, "sources": sources, "label": file_digest(label_path), "not_contoured": undrawn}
    if earlier and not edited:  # what voxmix last wrote in cases.csv, to tell later if the user has changed it
        entry["was_listed"] = earlier["not_contoured"] if earlier.get("listed") else earlier.get("was_listed", [])
    return entry


def _choose_among(drawn: Drawn, structure_set: str | None) -> Drawn:
    chosen = choose_files([file for files in drawn.values() for file in files], structure_set)
    return {series: kept for series, files in drawn.items() if (kept := [file for file in files if file in chosen])}


def _gather_organs(
    drawn: Drawn, base: Series, organs: Sequence[Organ], ignore_frame: bool
) -> tuple[dict[int, Voxels], list[list[str]], list[str]]:
    """Each organ's voxels on the grid of ``base``, from the first series that has it; the names matched; and notes."""
    regions: dict[int, Voxels] = {}
    matched: list[list[str]] = []
    notes: list[str] = []
    for series, files in drawn.items():
        contours = open_structure_sets(series, files, ignore_frame)
        matches = match_organs(contours.structures, organs)
        matched += [[structure.name for structure in structures] for structures in matches.values()]
        for organ in organs:
            if organ.value in regions and (again := [repr(structure.name) for structure in matches.pop(organ)]):
                notes.append(
                    f"{some(again)} on the {series.modality} is not used, since an earlier channel has {organ.name}. "
                    "Narrow its names in the organs file to choose."
                )
        placed = place_organs(matches, series.grid, series.slices[0].frame)
        notes += [*contours.notes, *placed.notes]
        for value, voxels in placed.voxels.items():
            if series is not base:
                voxels, remarks = _moved(voxels, series, base, placed.structures[value].name)
                notes += remarks
            regions[value] = voxels
    return dict(sorted(regions.items())), matched, notes


def _moved(voxels: Voxels, source: Series, base: Series, name: str) -> tuple[Voxels, list[str]]:
    """A structure of ``source`` as the voxels of ``base`` whose centres lie in it, and notes.

    A piece that is too small to hold a centre keeps the voxel nearest to its own, since it may be a lesion.
    """
    mask, where = voxels.as_volume(source.grid), f"'{name}', which is drawn on the {source.modality},"
    pieces, count = ndimage.label(mask.array, np.ones((3, 3, 3)))
    on_base = by_position(Volume(pieces, mask.affine), base.grid)
    lost = np.setdiff1d(np.arange(1, count + 1), on_base[on_base > 0])
    for centre in ndimage.center_of_mass(mask.array, pieces, lost):
        index = np.rint(np.linalg.solve(base.grid.affine, mask.affine @ [*centre, 1])[:3]).astype(int)
        if ((index >= 0) & (index < base.grid.shape)).all():
            on_base[tuple(index)] = 1
    if not (moved := Voxels.of(on_base > 0)):
        raise VoxmixError(f"{where} has no voxel on the {base.modality}'s grid. Pass another --grid, or remove it.")
    cut = 1 - np.mean(covered_by(base.grid, mask)[voxels.mask])
    return moved, [f"{where} is cut: {cut:.0%} of it lies outside the grid."] * bool(cut >= 0.01)


def _holds(path: Path, label: Volume) -> bool:
    try:
        stored = read_mask(path)
    except VoxmixError:
        return False
    return stored.same_grid(label) and np.array_equal(stored.array, label.array)
