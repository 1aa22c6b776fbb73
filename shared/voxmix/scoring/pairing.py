"""Matching predictions with their references, and with what the references' data set says of them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ..dataset.case_folders import find_case_folders
from ..dataset.cases import file_key
from ..dataset.layouts import labels_by_case, scans_by_case
from ..dataset.scans import holds_images
from ..dicom.files import holds_dicom
from ..errors import VoxmixError, some
from ..image.io import stem
from ..util.files import entries
from ..util.names import plain
from .scored import CaseFiles


def pair_cases(
    predictions: Path,
    references: Path,
    images: Path | None,
    listed: Sequence[tuple[str, str]] = (),
    organs: Collection[str] = (),
) -> tuple[dict[str, CaseFiles], list[str]]:
    """The files by case, and the references that have no prediction. A case takes its reference's name.

    Names match in any letter case and format, and through the ``listed`` (image, label) paths. Single files pair
    whatever their names, and a folder whose masks are named after ``organs`` counts as a single file.
    """
    predicted, drawn = _both_sides(predictions, references, organs)
    scans_of: dict[str, list[str]] = {}
    for image, label in listed:
        scans_of.setdefault(file_key(label), []).append(file_key(image))
    label_of = {name: label for label, keys in scans_of.items() for name in (keys[0], keys[0].removesuffix("_0000"))}
    cases, unpaired = {case.casefold(): case for case in drawn}, []
    paired: dict[str, Path] = {}
    for name, path in predicted.items():
        case = cases.get(label_of.get(name.casefold(), "")) or cases.get(name.casefold())
        if case is None:
            unpaired.append(path.name)
        elif (other := paired.setdefault(case, path)) != path:
            raise VoxmixError(f"{other} and {path} would both be the prediction for '{case}'. Move one away.")
    if unpaired:
        raise VoxmixError(
            f"{references}: has no reference for {len(unpaired)} prediction(s): {some(unpaired)}. "
            f"Its cases are {some(drawn, 3)}. Give each prediction its reference's name, or move it away."
        )
    scans = scans_by_case(images) if images else {}
    scans |= {label: scans[keys[0]] for label, keys in scans_of.items() if keys[0] in scans}
    if images and images.is_file() and len(paired) == 1:
        scans = {case.casefold(): (images,) for case in paired}
    files = {
        case: CaseFiles(paired[case], drawn[case], scans.get(case.casefold(), ())) for case in drawn if case in paired
    }
    return files, [case for case in drawn if case not in paired]


def unpredicted_notes(unpredicted: Sequence[str], paired: int) -> list[str]:
    """The warning on references that have no prediction, if there are any."""
    if not unpredicted:
        return []
    count = f"{len(unpredicted)} of {paired + len(unpredicted)}"
    return [f"{count} references have no prediction and are NOT in these scores: {some(unpredicted)}."]


def _both_sides(predictions: Path, references: Path, organs: Collection[str]) -> tuple[Mapping[str, Path], ...]:
    """The predictions and the references by case. Each side's names tell which of the other's subfolders are cases."""
    drawn = labels_by_case(references, skip=predictions)
    predicted = labels_by_case(predictions, skip=references, cases=drawn)
    drawn = labels_by_case(references, skip=predictions, cases=predicted)
    known = set(map(plain, organs))
    sides = []
    for source, by_case, other in ((predictions, predicted, drawn), (references, drawn, predicted)):
        organ_keys = known or {plain(stem(mask)) for path in other.values() for mask in entries(path) if stem(mask)}
        at_top = {plain(name) for name, path in by_case.items() if path.parent == source}
        if source.is_dir() and at_top & organ_keys:
            sides.append(({source.absolute().name: source}, True))
        else:
            single = source.is_file() or any(folder.path == source for folder in find_case_folders(source))
            sides.append((dict(by_case), single))
    (predicted, one_prediction), (drawn, one_reference) = sides
    if one_prediction and one_reference:
        predicted = dict(zip(drawn, predicted.values(), strict=True))
    return predicted, drawn


def is_dicom_side(source: Path, other: Path) -> bool:
    """Whether one side is DICOM: it has such files and no label map. The ``other`` side may lie within it."""
    return not holds_images(source, skip=other) and holds_dicom(source, skip=other)
