"""The KiTS layout: a folder for each case, in which the scan and the label always have the same names."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import VoxmixError, some
from .description import Description, plain, read_description
from .io import stem
from .listing import entries

_CASE = re.compile(r"case_(\d+)", re.I)
_SCAN = ("imaging",)
_LABEL = ("segmentation", "aggregated_maj_seg")
#: Where the repositories of the three years keep their cases.
_PLACES = ((), ("data",), ("dataset",), ("kits21", "data"))
_ORGANS = {1: "kidney", 2: "tumour"}
_SINCE_2021 = ("instances", "segmentations", "aggregated_maj_seg")
_LAST_LABELLED_2019 = 209


@dataclass(frozen=True)
class Kits:
    """Cases in the KiTS layout, by their folders' names.

    Attributes:
        folder: the one that holds the case folders.
        unlabelled: the case folders without a label.
        described, table: the ``dataset.json`` and ``cases.csv``, if any.
    """

    folder: Path
    scans: Mapping[str, Path]
    labels: Mapping[str, Path]
    unlabelled: Sequence[str]
    described: Path | None
    table: Path | None

    def description(self) -> Description:
        """What ``dataset.json`` says, with KiTS's organs and channel where it is silent."""
        own = read_description(self.described) if self.described else Description()
        labels = own.labels or _ORGANS | ({} if _is_2019(self.folder) else {3: "cyst"})
        return replace(own, labels=labels, channels=own.channels or ("CT",))

    def lacking_scans(self) -> dict[str, str]:
        """What to say of each label that has no scan, by case."""
        return {
            case: f"{path} has no imaging.nii.gz beside it. Download the images, which KiTS gives out separately."
            for case, path in self.labels.items()
            if case not in self.scans
        }

    def annotations(self) -> list[Path]:
        """The single raters' and lesions' masks that KiTS ships beside each label, which is made from them."""
        inside = (entry for case in self.labels for entry in entries(self.folder / case))
        return [path for path in inside if _name(path) in _SINCE_2021 or _name(path).startswith("aggregated_")]

    def require_scans(self) -> None:
        if not self.scans:
            raise VoxmixError(
                f"{self.folder}: has KiTS labels but no imaging.nii.gz. "
                "Download the images, which KiTS gives out separately."
            )

    def require_labels(self) -> None:
        if not self.labels:
            raise VoxmixError(
                f"{self.folder}: has no label for {some(self.scans, 3)}. "
                "Put a segmentation.nii.gz or aggregated_MAJ_seg.nii.gz beside each scan."
            )


def case_of(path: Path) -> str | None:
    """The case of a file that is named as a KiTS scan or label, and lies in a folder such as ``case_00000``."""
    folder = _absolute(path).parent.name
    return folder if _name(path) in _SCAN + _LABEL and _CASE.fullmatch(folder) else None


def find_kits(source: Path) -> Kits | None:
    """The cases of a repository, of a folder of case folders, or of one case folder; ``None`` for other layouts.

    Raises:
        VoxmixError: if two files or two folders differ only in their letter case or format.
    """
    if _is_case(own := _absolute(source)):
        return _read(own.parent, [own], own.parent)
    for place in _PLACES:
        folder = _descend(source, place)
        if folder and any(map(_is_case, found := entries(folder))):
            return _read(folder, found, source)
        if not place and any(map(stem, entries(source))):  # a folder of scans or masks, and no repository
            break
    return None


def _read(folder: Path, found: Sequence[Path], source: Path) -> Kits:
    scans, labels, names = {}, {}, []
    seen: dict[str, Path] = {}
    for entry in found:
        scan, label = _file(entry, _SCAN), _file(entry, _LABEL)
        if not (scan or label or (_CASE.fullmatch(entry.name) and entry.is_dir())):
            continue
        if (other := seen.setdefault(entry.name.casefold(), entry)) != entry:
            raise VoxmixError(f"{other} and {entry} would both be the case '{entry.name}'. Rename or remove one.")
        names.append(entry.name)
        if scan:
            scans[entry.name] = scan
        if label:
            labels[entry.name] = label
    described, table = (_descend(source, [name]) or _descend(folder, [name]) for name in ("dataset.json", "cases.csv"))
    return Kits(folder, scans, labels, [name for name in names if name not in labels], described, table)


def _is_2019(folder: Path) -> bool:
    """Whether this is recognisably KiTS19, which has no cysts. A bare subset of its cases looks like one of KiTS23.

    Neither mistake is silent: the data check warns of an organ that no case has, and refuses an undeclared value.
    """
    labelled = {}
    for entry in entries(folder):
        if match := _CASE.fullmatch(entry.name):
            names = set(map(_name, entries(entry)))
            if names.intersection(_SINCE_2021):
                return False
            labelled[int(match[1])] = bool(names.intersection(_LABEL))
    if any(has_label and number > _LAST_LABELLED_2019 for number, has_label in labelled.items()):
        return False
    named = any(plain(part).startswith(("kits19", "kits2019")) for part in _absolute(folder).parts[-2:])
    return named or max(labelled, default=0) >= _LAST_LABELLED_2019


def _is_case(folder: Path) -> bool:
    return bool(_CASE.fullmatch(folder.name)) and any(map(case_of, filter(stem, entries(folder))))


def _file(folder: Path, names: Sequence[str]) -> Path | None:
    """The image file with the first of ``names`` that the folder has."""
    files = [path for path in entries(folder) if stem(path)]
    for name in names:
        found = [path for path in files if _name(path) == name]
        if len(found) > 1:
            raise VoxmixError(f"{found[0]} and {found[1]} would both be the case's {name}. Remove one.")
        if found:
            return found[0]
    return None


def _absolute(path: Path) -> Path:
    """Links are not followed, so a linked file or folder keeps the name that the user sees."""
    return Path(os.path.normpath(path.absolute()))


def _name(path: Path) -> str:
    return (stem(path) or path.name).casefold()


def _descend(folder: Path, names: Sequence[str]) -> Path | None:
    if not names:
        return folder
    found = next((entry for entry in entries(folder) if entry.name.casefold() == names[0]), None)
    return found and _descend(found, names[1:])
