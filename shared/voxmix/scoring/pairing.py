"""Matching predictions with their references, and with what the references' data set says of them."""

from dataclasses import dataclass
from pathlib import Path

from ..data.description import read_description
from ..data.io import stem
from ..data.kits import Kits, case_of, find_kits
from ..data.scans import channel_groups, child, holds_images, list_files
from ..dicom.files import holds_dicom
from ..errors import VoxmixError, some
from .output import CaseFiles

_IMAGES_BESIDE = {"labelstr": "imagesTr", "labelsts": "imagesTs", "labels": "images"}


@dataclass(frozen=True)
class References:
    """The reference label maps, and the parts of their data set that exist."""

    masks: Path
    images: Path | None = None
    description: Path | None = None
    table: Path | None = None
    kits: Kits | None = None

    def organ_names(self) -> dict[int, str]:
        """The names that the data set gives its label values, if any."""
        if self.kits:
            return self.kits.description().labels
        return read_description(self.description).labels if self.description else {}


def locate_references(source: Path) -> References:
    """Accept a data set, its labels folder, one file in that folder, or any other file or folder."""
    masks = child(source, "labelsTr", "labels") or source
    around = masks.parent if masks.is_file() and case_of(masks) else masks
    if (kits := find_kits(around)) and (kits.scans or masks.is_dir()):  # a lone file's name says too little
        return References(masks, around if kits.scans else None, kits.described, kits.table, kits)
    folder = masks.absolute().parent if masks.is_file() else masks.absolute()
    if (images := _IMAGES_BESIDE.get(folder.name.lower())) is None:
        return References(masks)
    root = folder.parent
    return References(masks, child(root, images), child(root, "dataset.json"), child(root, "cases.csv"))


def pair_cases(predictions: Path, references: Path, images: Path | None) -> tuple[dict[str, CaseFiles], list[str]]:
    """The files by case, and the references that have no prediction. A case takes its reference's name.

    Names match in any letter case and format. Single files pair whatever their names.
    """
    predicted = list_files(predictions, skip=references)
    drawn = labels_by_case(references, skip=predictions)
    if predictions.is_file() and references.is_file():
        predicted = dict.fromkeys(drawn, predictions)
    unpaired = {name.casefold(): path for name, path in predicted.items()}
    paired = {case: unpaired.pop(case.casefold()) for case in drawn if case.casefold() in unpaired}
    if unpaired:
        raise VoxmixError(
            f"{references}: has no reference for {len(unpaired)} prediction(s): "
            f"{some(path.name for path in unpaired.values())}. Its cases are {some(drawn, 3)}. "
            "Give each prediction its reference's name, or move it away."
        )
    scans = scans_by_case(images) if images else {}
    if images and images.is_file() and len(paired) == 1:
        scans = {case.casefold(): (images,) for case in paired}
    files = {case: CaseFiles(path, drawn[case], scans.get(case.casefold(), ())) for case, path in paired.items()}
    return files, [case for case in drawn if case not in paired]


def is_dicom_side(source: Path, other: Path) -> bool:
    """Whether one side is DICOM: it has such files and no label map. The ``other`` side may lie within it."""
    return not holds_images(source, skip=other) and holds_dicom(source, skip=other)


def holds_scans(folder: Path | None) -> bool:
    return folder is not None and any(stem(path) for path in folder.rglob("*"))


def labels_by_case(source: Path, *, skip: Path | None = None) -> dict[str, Path]:
    """The reference label maps at or under ``source``, by their case's name."""
    if kits := find_kits(source):
        kits.require_labels()
        return dict(kits.labels)
    if source.is_file() and (case := case_of(source)):
        return {case: source}
    return list_files(source, skip=skip)


def scans_by_case(source: Path) -> dict[str, tuple[Path, ...]]:
    """The scans under ``source``, by their case's name in lower case."""
    source = child(source, "imagesTr", "images") or source
    if kits := find_kits(source):
        kits.require_scans()
        return {case.casefold(): (path,) for case, path in kits.scans.items()}
    files = list_files(source)
    channels = {
        name.casefold(): tuple(map(group.__getitem__, sorted(group))) for name, group in channel_groups(files).items()
    }
    return channels | {name.casefold(): (path,) for name, path in files.items()}
