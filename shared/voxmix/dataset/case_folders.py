"""Layouts with a folder for each case: TotalSegmentator's, BraTS's and KiTS's."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import VoxmixError, some
from ..image.io import stem, stems
from ..util.files import child, entries
from ..util.names import are_other_sequences, channel_key, plain

_LABEL_FILES = ("seg", "segmentation", "label", "labels", "mask", "gt")
_LABEL_FOLDERS = ("segmentations", "masks", "labels")
_REST = re.compile(r"[-_. ]+(.+)")
_NO_CASE = re.compile(r"(images|labels)(..)?|segmentations|masks", re.I)

_KITS_CASE = re.compile(r"case_(\d+)", re.I)
_KITS_SCAN = ("imaging",)
_KITS_LABEL = ("segmentation", "aggregated_maj_seg")
#: Where the repositories of the three years keep their cases.
_KITS_PLACES = ((), ("data",), ("dataset",), ("kits21", "data"))
_SINCE_2021 = ("instances", "segmentations", "aggregated_maj_seg")
_LAST_LABELLED_2019 = 209


@dataclass(frozen=True)
class CaseFolder:
    """``scans`` go by what their names add to the folder's, such as ``t1ce``. ``label`` is a file or a folder."""

    path: Path
    scans: Mapping[str, Path]
    label: Path | None
    other_masks: Sequence[Path] = ()

    @property
    def name(self) -> str:
        return self.path.absolute().name

    def images(self, channels: Sequence[str]) -> tuple[Path, ...]:
        """The files in the order of ``channels``. A lone file is the whole scan, unless its name says otherwise."""
        by_key = {channel_key(role): path for role, path in self.scans.items()}
        keys = list(map(channel_key, channels))
        if keys and len(set(keys)) == len(keys) and set(keys) <= by_key.keys():
            return tuple(by_key[key] for key in keys)
        numbered = {role[-4:]: path for role, path in self.scans.items()}
        endings = [f"{number:04d}" for number in range(len(channels))]
        if len(self.scans) == len(endings) > 1 and sorted(numbered) == endings:
            return tuple(numbered[ending] for ending in endings)
        if len(by_key) == 1 and not any(key in by_key or are_other_sequences(key, *by_key) for key in keys):
            return tuple(by_key.values())
        remedy = "Give one file a channel, named after the channel."
        if len(set(keys)) < len(keys):
            names = some((f"{self.name}_{ending}" for ending in endings), 10)
            remedy = f"Their names do not tell them apart, so call the files {names}, in the channels' order."
        raise VoxmixError(
            f"{self.path}: has {some(path.name for path in self.scans.values()) or 'no scan'}, but the channels are "
            f"{some(channels, 10) or 'not named'}. {remedy}"
        )


def by_case(named: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Files or folders by their case's name. Two whose names differ at most in letter case are refused."""
    seen: dict[str, tuple[str, Path]] = {}
    for name, path in named:
        _, other = seen.setdefault(name.casefold(), (name, path))
        if other != path:
            raise VoxmixError(f"{other} and {path} would both be the case '{name}'. Rename or remove one.")
    return dict(seen.values())


def read_case_folder(folder: Path) -> CaseFolder:
    """Sort a folder's files into scans and a label. Two for one channel, or two labels, are refused."""
    files: dict[str, tuple[str, Path]] = {}
    for path in entries(folder):
        if name := stem(path):
            role = _role(folder, name)
            is_label = role.lower() in _LABEL_FILES or path.name.lower().endswith(".seg.nrrd")
            key = "/" if is_label else channel_key(role)  # no channel's key has punctuation
            if (other := files.setdefault(key, (role, path))[1]) != path:
                what = "label" if is_label else role
                raise VoxmixError(f"{other} and {path} would both be the case's {what}. Move one away.")
    masks = child(folder, *_LABEL_FOLDERS)
    label = masks if masks and stems(masks) else None
    if "/" in files:
        _, label = files.pop("/")
    return CaseFolder(folder, dict(files[key] for key in sorted(files)), label)


def find_case_folders(source: Path, channels: Sequence[str] = (), *, skip: Path | None = None) -> list[CaseFolder]:
    """The case folders in ``source``, or ``source`` as the only one; none if it is another layout.

    A label beside a scan shows the layout. So do files named after several ``channels``, and a file name that
    folders share, such as ``ct.nii.gz``. Cases may be grouped in folders, as BraTS's ``HGG`` and ``LGG``.
    """
    inside = _subfolders(source, skip)
    if _is_case(source, channels) and not any(_is_case(folder, channels) for folder in inside):
        return [read_case_folder(source)]
    folders = []
    for folder in inside:
        folders += [folder] if stems(folder) or _has_label(folder) else _subfolders(folder, skip)
    counts = Counter(name.casefold() for folder in folders for name in stems(folder))
    keys = set(map(channel_key, channels))

    def has_shared_name(folder: Path) -> bool:
        names = stems(folder)
        return any(counts[name.casefold()] > 1 and (len(names) == 1 or channel_key(name) in keys) for name in names)

    sure = {folder for folder in folders if _is_case(folder, channels) or _has_label(folder) or has_shared_name(folder)}
    # A case that lacks its label has files named as the others' are. Any other folder just holds scans.
    roles = {role for folder in sure for role in _roles(folder)}
    cases = by_case((folder.name, folder) for folder in folders if folder in sure or roles.intersection(_roles(folder)))
    return [read_case_folder(cases[name]) for name in sorted(cases)]


def usual_channels(cases: Sequence[CaseFolder]) -> tuple[str, ...]:
    """The channels that at least half of the cases have a file for; none if a case is one file of no telling name."""
    counts = Counter(channel_key(role) for case in cases for role in case.scans)
    spelling = {channel_key(role): role for case in reversed(cases) for role in case.scans}
    keys = sorted(key for key, count in counts.items() if 2 * count >= len(cases))
    if all(len(case.scans) <= 1 for case in cases) and list(counts) != ["ct"]:
        return ()
    return tuple("CT" if key == "ct" else spelling[key] for key in keys)


def _subfolders(folder: Path, skip: Path | None) -> list[Path]:
    folders = (path for path in entries(folder) if path.is_dir() and not _NO_CASE.fullmatch(path.name))
    return [path for path in folders if not (skip and path.resolve() == skip.resolve())]


def _role(folder: Path, name: str) -> str:
    """What a file's name adds to its folder's, such as ``t1ce`` in ``case_7/case_7_t1ce``; or else the whole name."""
    prefix = folder.absolute().name.casefold()
    rest = _REST.fullmatch(name, len(prefix)) if name.casefold().startswith(prefix) else None
    return rest[1] if rest else name


def _roles(folder: Path) -> list[str]:
    return [_role(folder, name).lower() for name in stems(folder)]


def _has_label(folder: Path) -> bool:
    """Whether it has a label with a general name such as ``seg``, or one from 3D Slicer beside a single scan."""
    roles, masks = _roles(folder), child(folder, *_LABEL_FOLDERS)
    drawn = sum(path.name.lower().endswith(".seg.nrrd") for path in entries(folder))
    in_folder = bool(masks and _roles(masks) and (len(roles) == 1 or masks.name.lower() == _LABEL_FOLDERS[0]))
    return in_folder or any(role in _LABEL_FILES for role in roles) or (drawn, len(roles)) == (1, 2)


def _is_case(folder: Path, channels: Sequence[str]) -> bool:
    """Whether a folder is one case beyond doubt, and no folder of several scans."""
    roles = _roles(folder)
    if len(channels) > 1 and len(set(map(channel_key, channels)) & set(map(channel_key, roles))) > 1:
        return True
    masks = child(folder, _LABEL_FOLDERS[0])
    named = any(name.lower() != "seg" and _role(folder, name).lower() == "seg" for name in stems(folder))
    return named or bool(len(roles) == 1 and masks and _roles(masks))


def case_of(path: Path) -> str | None:
    """The case of a file that is named as a KiTS scan or label, and lies in a folder such as ``case_00000``."""
    folder = absolute(path).parent.name
    return folder if _name(path) in _KITS_SCAN + _KITS_LABEL and _KITS_CASE.fullmatch(folder) else None


def find_kits(source: Path) -> list[CaseFolder]:
    """The cases of a KiTS repository, of a folder of case folders, or of one case folder; none for other layouts.

    Raises:
        VoxmixError: if two files or two folders differ only in their letter case or format.
    """
    if _is_kits_case(absolute(source)):
        return [_read_kits_case(absolute(source))]
    for place in _KITS_PLACES[:1] if stems(source) else _KITS_PLACES:  # a repository has no scans at its top
        folder = source
        for name in place:
            folder = next((entry for entry in entries(folder) if entry.name.casefold() == name), folder / name)
        if any(map(_is_kits_case, entries(folder))):
            cases = [_read_kits_case(path) for path in entries(folder) if path.is_dir()]
            cases = [case for case in cases if case.scans or case.label or _KITS_CASE.fullmatch(case.name)]
            by_case((case.name, case.path) for case in cases)
            return cases
    return []


def _read_kits_case(folder: Path) -> CaseFolder:
    """KiTS ships the single raters' and lesions' masks beside each label, which is made from them."""
    scan, label = _file(folder, _KITS_SCAN), _file(folder, _KITS_LABEL)
    parts = [path for path in entries(folder) if _name(path) in _SINCE_2021 or _name(path).startswith("aggregated_")]
    return CaseFolder(folder, {"imaging": scan} if scan else {}, label, parts)


def is_kits_2019(folder: Path) -> bool:
    """Whether this is recognisably KiTS19, which has no cysts. A bare subset of its cases looks like one of KiTS23.

    Neither mistake is silent: the data check warns of an organ that no case has, and refuses an undeclared value.
    """
    labelled = {}
    for entry in entries(folder):
        if match := _KITS_CASE.fullmatch(entry.name):
            names = set(map(_name, entries(entry)))
            if names.intersection(_SINCE_2021):
                return False
            labelled[int(match[1])] = bool(names.intersection(_KITS_LABEL))
    if any(has_label and number > _LAST_LABELLED_2019 for number, has_label in labelled.items()):
        return False
    named = any(plain(part).startswith(("kits19", "kits2019")) for part in absolute(folder).parts[-2:])
    return named or max(labelled, default=0) >= _LAST_LABELLED_2019


def _is_kits_case(folder: Path) -> bool:
    return bool(_KITS_CASE.fullmatch(folder.name)) and any(map(case_of, filter(stem, entries(folder))))


def _file(folder: Path, names: Sequence[str]) -> Path | None:
    """The image file with the first of ``names`` that the folder has."""
    for name in names:
        matches = [path for path in entries(folder) if stem(path) and _name(path) == name]
        if len(matches) > 1:
            raise VoxmixError(f"{matches[0]} and {matches[1]} would both be the case's {name}. Remove one.")
        if matches:
            return matches[0]
    return None


def absolute(path: Path) -> Path:
    """Links are not followed, so a linked file or folder keeps the name that the user sees."""
    return Path(os.path.normpath(path.absolute()))


def _name(path: Path) -> str:
    return (stem(path) or path.name).casefold()
