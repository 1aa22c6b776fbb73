"""Opening a data set, or a part of one, in any of the layouts that voxmix reads."""

import os
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import VoxmixError
from ..image.io import stem
from ..util.files import child, entries, walk
from ..util.names import is_organ_name, plain
from .case_folders import Kits, case_of, find_case_folders, find_kits
from .cases import require_finished
from .description import Description, read_description, read_label_description
from .scans import channel_groups, list_files

_LABELS = re.compile(r"labels(tr|ts|va|val)?", re.I)
_SERIES_CODE = re.compile(r"case_[0-9a-f]{10}(_phase.+)?", re.I)


@dataclass(frozen=True)
class Layout:
    """The label maps, and the parts of their data set that exist."""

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


def open_dataset(source: Path) -> Layout:
    """Accept a data set, its labels folder, one file in that folder, or any other file or folder."""
    masks = child(source, "labelsTr", "labels") or source
    around = masks.parent if masks.is_file() and case_of(masks) else masks
    if (kits := find_kits(around)) and (kits.scans or masks.is_dir()):  # a lone file's name says too little
        return Layout(masks, around if kits.scans else None, kits.described, kits.table, kits)
    folder = masks.absolute().parent if masks.is_file() else masks.absolute()
    if part := _LABELS.fullmatch(folder.name):
        root, images = folder.parent, child(folder.parent, f"images{part[1] or ''}")
    elif cases := [case for case in find_case_folders(masks) if case.label]:
        root = folder.parent if cases[0].path == masks else folder
        images = masks if any(case.scans for case in cases) else None
    else:
        return Layout(masks, description=_description_among(folder))
    require_finished(root)
    description = child(folder, "dataset.json") or child(root, "dataset.json")
    return Layout(masks, images, description, child(root, "cases.csv"))


def _description_among(folder: Path) -> Path | None:
    """The ``dataset.json`` in a folder of masks or, if those are the organs of one case, beside that folder."""
    if inside := child(folder, "dataset.json"):
        return inside
    with suppress(VoxmixError):  # the folder above may be unreadable, or its file about something else
        if beside := child(folder.parent, "dataset.json"):
            organs = set(map(plain, read_label_description(beside).mask_names.values()))
            return beside if _is_one_case(folder, (), organs) else None
    return None


def labels_by_case(
    source: Path, *, skip: Path | None = None, cases: Collection[str] = (), organs: Collection[str] = ()
) -> dict[str, Path]:
    """The label maps at or under ``source``, by their case's name. A folder with one mask per organ counts as one.

    Such a folder is ``source`` or lies directly in it, and has no mask that is named after one of the ``cases``. It is
    named after a case or a series, or has a mask that is named after an organ or as a mask of another subfolder is.
    ``organs`` are names to know besides the common ones. If it holds one file that is no organ, that is the label map.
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
    known, organ_keys = {name.casefold() for name in cases}, set(map(plain, organs))
    inside = [path for path in entries(source) if path.is_dir() and not (skip and path.resolve() == skip.resolve())]
    counts = Counter(name for folder in inside for name in set(_mask_names(folder)))
    known |= {folder.name.casefold() for folder in inside if any(counts[name] > 1 for name in _mask_names(folder))}
    holds_cases = any(_is_case_name(folder.name, known) for folder in inside)
    if _mask_names(source) and not holds_cases and _is_one_case(source, known, organ_keys, skip):
        return {_folder_name(source): _label_in(source, organ_keys, skip)}
    taken = {folder.name: folder for folder in inside if _is_one_case(folder, known, organ_keys, skip)}
    files = list_files(source, skip=skip, taken=taken)
    return files | {name: _label_in(folder, organ_keys, skip) for name, folder in taken.items()}


def _folder_name(folder: Path) -> str:
    return Path(os.path.normpath(folder.absolute())).name


def _mask_names(folder: Path) -> list[str]:
    return [name for name in map(stem, entries(folder)) if name]


def _is_case_name(name: str, cases: Collection[str]) -> bool:
    return name.casefold() in cases or bool(_SERIES_CODE.fullmatch(name))


def _is_organ(name: str, organs: Collection[str]) -> bool:
    return plain(name) in organs or is_organ_name(name)


def _is_one_case(folder: Path, cases: Collection[str], organs: Collection[str], skip: Path | None = None) -> bool:
    """Whether the masks in a folder belong to one case. ``cases`` are in lower case, and ``organs`` are ``plain``."""
    if not (_is_case_name(_folder_name(folder), cases) or any(_is_organ(name, organs) for name in _mask_names(folder))):
        return False
    names = [name for name in map(stem, walk(folder, skip=skip)) if name]
    return bool(names) and not any(name.casefold() in cases for name in names)


def _label_in(folder: Path, organs: Collection[str], skip: Path | None) -> Path:
    """A case's folder of masks, or its only file if that is not named as an organ."""
    masks = [path for path in walk(folder, skip=skip) if stem(path)]
    return masks[0] if len(masks) == 1 and not _is_organ(str(stem(masks[0])), organs) else folder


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
