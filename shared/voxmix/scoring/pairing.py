"""Pairing by identity: contours with contours, with their series and with their dose. An equal grid pairs nothing."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..dataset.layouts import scans_by_case
from ..errors import VoxmixError, some
from ..image.grids import stack_of_slices
from ..image.io import mask_files, read_grid
from .contours import Contours, Source

if TYPE_CHECKING:
    from ..dicom.export import Export
    from ..dicom.series import Series


Left = TypeVar("Left", bound=Hashable)
Right = TypeVar("Right", bound=Hashable)


def namesakes(left: Mapping[Left, Iterable[str]], right: Mapping[Right, Iterable[str]]) -> dict[Left, list[Right]]:
    """For each of ``left``, those of ``right`` that share a name or a UID with it, in any letter case."""
    by_name: dict[str, list[Right]] = defaultdict(list)
    for thing, names in right.items():
        for name in filter(None, names):
            by_name[name.casefold()].append(thing)
    return {
        thing: list(dict.fromkeys(other for name in names for other in by_name.get(name.casefold(), ())))
        for thing, names in left.items()
    }


def series_names(export: "Export", sources: Sequence[Path]) -> dict["Series", set[str]]:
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


def on_series(source: Source, names: Mapping["Series", set[str]], export: "Export | None") -> Source:
    """Give each mask the series of its name. Among those of one patient, the grid decides.

    Its case then goes by the series' code, since that name may identify the patient. A single mask and a single
    series belong together whatever their names.
    """
    if not export:
        return source
    cases, fitting = {}, namesakes({case: [case] for case in source.cases}, names)
    for case, contours in source.cases.items():
        candidates = fitting[case] or ([*names] if source.is_single and len(names) == 1 else [])
        if candidates[1:] and contours.mask:
            candidates = _on_whose_grid(contours.mask, candidates)
        if len(candidates) != 1:
            cases[case] = contours
            continue
        series = candidates[0]
        known = replace(contours, series=series, patient=export.identifiers[series.images[0].path][1])
        name = series.case if fitting[case] and series.case not in cases else case
        aliases = tuple(dict.fromkeys([case, *known.aliases, series.case]))
        cases[name] = replace(known, aliases=aliases, frames=frozenset({known.frame} - {""}))
    return replace(source, cases=cases)


def _on_whose_grid(path: Path, candidates: Sequence["Series"]) -> list["Series"]:
    header = read_grid(next(iter(mask_files(path).values()), path) if path.is_dir() else path)
    mask, grids = header.window((0, 0, 0), header.shape), {}
    for series in candidates:
        with suppress(VoxmixError):
            grids[series] = stack_of_slices(series.grid, mask) or series.grid
    whole = [series for series, grid in grids.items() if mask.oriented(grid.axes).same_grid(grid)]
    return whole or [series for series, grid in grids.items() if mask.is_box_of(grid)]


def with_scans(source: Source, images: Path) -> Source:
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
    series = {contours.series for side in sides for contours in side.cases.values()} - {None}
    if is_one_each and any(side.is_single for side in sides) and len(series) < 2:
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
            "mask after its series' folder, its patient's ID, or its code in the table of identifiers. "
            "A model of several channels draws on the series that predict's --grid names."
        )
    if unpaired:
        raise VoxmixError(
            f"{references.layout.masks}: has no reference for {len(unpaired)} prediction(s): {some(unpaired)}. "
            f"Its cases are {some(references.cases, 3)}. Give each prediction its reference's name, or move it away."
        )
    return {case: paired[case] for case in references.cases if case in paired}
