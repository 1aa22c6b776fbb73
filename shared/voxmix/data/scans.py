"""Finding scan files in a folder and naming their cases."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..console import say
from ..errors import VoxmixError, some
from .io import SUFFIXES, stem
from .kits import Kits, case_of, find_kits

_CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})")
#: Without a preamble, a DICOM file starts with a tag of group 2 or 8, in either byte order.
_FIRST_TAG = re.compile(rb"[\x02\x08]\x00.\x00|\x00\x08\x00.", re.S)


def child(folder: Path, *names: str) -> Path | None:
    """The first of ``names`` that is in ``folder``, in any letter case."""
    entries = {entry.name.lower(): entry for entry in sorted(folder.iterdir())} if folder.is_dir() else {}
    return next((entries[name.lower()] for name in names if name.lower() in entries), None)


def is_dicom(path: Path) -> bool:
    """Whether a file starts as DICOM does. One that is unreadable, or called ``.dcm``, counts so as to be reported."""
    if path.name.startswith(".") or stem(path) or not path.is_file():
        return False
    try:
        with path.open("rb") as stream:
            start = stream.read(132)
    except OSError:
        return True
    return start[128:] == b"DICM" or bool(_FIRST_TAG.match(start)) or path.suffix.lower() == ".dcm"


def contents(folder: Path) -> str:
    """What a folder holds, for the error that says it holds nothing useful."""
    if any(map(is_dicom, itertools.islice(walk(folder), 1000))):  # whose folders may be named after patients
        return "DICOM files, which 'voxmix import-dicom' turns into a data set"
    return some(sorted(entry.name + "/" * entry.is_dir() for entry in folder.iterdir())) or "nothing"


def walk(source: Path, *, skip: Path | None = None) -> Iterator[Path]:
    """The files at or under ``source``, through links, but not in hidden folders or the folder ``skip``."""
    if source.is_file():
        yield source
    visited = {skip.resolve()} if skip else set()
    for parent, folders, names in os.walk(source, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() not in visited]
        yield from (Path(parent, name) for name in names)


def holds_images(source: Path, *, skip: Path | None = None) -> bool:
    """Whether there is a NIfTI, NRRD or MHA file at or under ``source``."""
    return any(map(stem, walk(source, skip=skip)))


def list_files(source: Path, *, skip: Path | None = None) -> dict[str, Path]:
    """The image files at or under ``source`` by base name, leaving out hidden ones and the folder ``skip``.

    Raises:
        VoxmixError: if there are none, or if two have the same base name.
    """
    if not source.exists():
        raise VoxmixError(f"{source}: no such file or folder. Check the path.")
    found: dict[str, tuple[str, Path]] = {}
    for path in sorted(walk(source, skip=skip)):
        if name := stem(path):
            other = found.setdefault(name.casefold(), (name, path))[1]
            if other != path:
                raise VoxmixError(f"{other} and {path} would both be the case '{name}'. Rename or remove one.")
    if not found:
        holds = f" It holds {contents(source)}." if source.is_dir() else ""
        raise VoxmixError(f"{source}: no scans found.{holds} Give {', '.join(SUFFIXES)} files or a folder of them.")
    return dict(found.values())


def channel_groups(files: dict[str, Path]) -> dict[str, dict[int, Path]]:
    """The files that end in nnU-Net's ``_0000``, by case and channel number."""
    groups: dict[str, dict[int, Path]] = defaultdict(dict)
    for name, path in files.items():
        if match := _CHANNEL_SUFFIX.fullmatch(name):
            groups[match[1]][int(match[2])] = path
    return dict(groups)


def channel_files(group: dict[int, Path]) -> tuple[Path, ...]:
    """One case's files in channel order."""
    if missing := sorted(set(range(max(group))) - set(group)):
        raise VoxmixError(f"{group[max(group)]}: channel _{missing[0]:04d} of this case is missing. Add that file.")
    return tuple(group[channel] for channel in sorted(group))


def find_scans(source: Path, channels: int = 1, *, skip: Path | None = None) -> dict[str, tuple[Path, ...]]:
    """The scans to segment, by case: one file, a folder, or a data set's ``imagesTs``, ``images`` or ``imagesTr``.

    A four-digit ending counts as a channel number if the model has several ``channels`` or all such endings are
    ``_0000``. Otherwise it is part of the name, as in ``scan_0017``. KiTS's cases are named after their folders.
    """
    folders = [child(source, name) for name in ("imagesTs", "images", "imagesTr")]
    source = next((found for found in folders if found and any(found.iterdir())), source)
    if kits := find_kits(source):
        return _kits_scans(kits)
    if source.is_file() and (case := case_of(source)):
        return {case: (source,)}
    files = list_files(source, skip=skip)
    groups = channel_groups(files)
    if channels == 1 and any(set(group) != {0} for group in groups.values()):
        groups = {}
    groups = {name: group for name, group in groups.items() if set(group) <= set(range(channels))}
    grouped = {path for group in groups.values() for path in group.values()}
    scans: dict[str, tuple[Path, ...]] = {name: (path,) for name, path in files.items() if path not in grouped}
    taken = {name.casefold(): paths[0] for name, paths in scans.items()}
    for name, group in groups.items():
        paths = tuple(group[channel] for channel in sorted(group))
        if name.casefold() in taken:
            raise VoxmixError(f"{taken[name.casefold()]} and {paths[0]} would both be the case '{name}'. Rename one.")
        scans[name] = paths
    return dict(sorted(scans.items()))


def _kits_scans(kits: Kits) -> dict[str, tuple[Path, ...]]:
    kits.require_scans()
    if lacking := kits.lacking_scans():
        say(f"WARNING: {len(lacking)} case(s) have no imaging.nii.gz and get no mask: {some(lacking)}. Download them.")
    return {case: (path,) for case, path in kits.scans.items()}
