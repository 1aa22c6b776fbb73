"""Matching predictions with their references, and with what the references' data set says of them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..dataset.case_folders import Kits, case_of, find_case_folders, find_kits
from ..dataset.cases import file_key, require_finished
from ..dataset.description import Description, read_description, read_label_description
from ..dataset.scans import channel_groups, holds_images, list_files
from ..dicom.files import holds_dicom
from ..errors import VoxmixError, some
from ..image.io import stem
from ..util.files import child, entries
from ..util.names import plain
from .scored import CaseFiles

_LABELS = re.compile(r"labels(tr|ts|va|val)?", re.I)


@dataclass(frozen=True)
class References:
    """The reference label maps, and the parts of their data set that exist."""

    masks: Path
    images: Path | None = None
    description: Path | None = None
    table: Path | None = None
    kits: Kits | None = None

    def described(self, labels: Path | None = None) -> Description:
        """What the data set says of its labels, unless the user gives a ``labels`` file."""
        if labels:
            return read_label_description(labels)
        if self.kits:
            return self.kits.description()
        return read_description(self.description) if self.description else Description()

    def listed_pairs(self) -> tuple[tuple[str, str], ...]:
        """The (image, label) paths in the lists of ``dataset.json``."""
        if self.kits or not self.description:
            return ()
        lists = read_description(self.description)
        return (*lists.pairs, *lists.validation, *lists.test)


def locate_references(source: Path) -> References:
    """Accept a data set, its labels folder, one file in that folder, or any other file or folder."""
    masks = child(source, "labelsTr", "labels") or source
    around = masks.parent if masks.is_file() and case_of(masks) else masks
    if (kits := find_kits(around)) and (kits.scans or masks.is_dir()):  # a lone file's name says too little
        return References(masks, around if kits.scans else None, kits.described, kits.table, kits)
    folder = masks.absolute().parent if masks.is_file() else masks.absolute()
    if part := _LABELS.fullmatch(folder.name):
        root, images = folder.parent, child(folder.parent, f"images{part[1] or ''}")
    elif cases := [case for case in find_case_folders(masks) if case.label]:
        root = folder.parent if cases[0].path == masks else folder
        images = masks if any(case.scans for case in cases) else None
    else:
        return References(masks)
    require_finished(root)
    return References(masks, images, child(root, "dataset.json"), child(root, "cases.csv"))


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


def labels_by_case(source: Path, *, skip: Path | None = None, cases: Collection[str] = ()) -> dict[str, Path]:
    """The label maps at or under ``source``, by their case's name.

    A subfolder is a case with one mask per organ if it has the name of one of the ``cases``, or if another subfolder
    has a mask of the same name.
    """
    if kits := find_kits(source):
        kits.require_labels()
        return dict(kits.labels)
    if source.is_file() and (case := case_of(source)):
        return {case: source}
    folders = find_case_folders(source, skip=skip)
    if any(folder.label for folder in folders):
        files = list_files(source, skip=skip, taken={folder.name: folder.path for folder in folders})
        labels = files | {folder.name: folder.label for folder in folders}
        return {name: path for name in sorted(labels) if (path := labels[name])}
    inside = {entry: set(filter(None, map(stem, entries(entry)))) for entry in entries(source)}
    counts = Counter(name for names in inside.values() for name in names)
    repeating = [entry.name for entry, names in inside.items() if any(counts[name] > 1 for name in names)]
    return list_files(source, skip=skip, cases={name.casefold() for name in (*cases, *repeating)})


def scans_by_case(source: Path) -> dict[str, tuple[Path, ...]]:
    """The scans under ``source``, by their case's name in lower case."""
    source = child(source, "imagesTr", "images") or source
    if kits := find_kits(source):
        kits.require_scans()
        return {case.casefold(): (path,) for case, path in kits.scans.items()}
    folders = find_case_folders(source)
    files = list_files(source, taken={folder.name: folder.path for folder in folders})
    groups = channel_groups(files)
    channels = {name.casefold(): tuple(group[channel] for channel in sorted(group)) for name, group in groups.items()}
    single = {name.casefold(): (path,) for name, path in files.items()}
    return channels | single | {folder.name.casefold(): tuple(folder.scans.values()) for folder in folders}
