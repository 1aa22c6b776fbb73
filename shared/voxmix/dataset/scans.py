"""Listing the image files of a folder, and saying which files were skipped."""

import itertools
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ..errors import VoxmixError, some
from ..image.io import PROBABILITIES, SUFFIXES, source_files, stem
from ..util.files import entries, walk
from .case_folders import by_case, case_of

_CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})")
#: Without a preamble, a DICOM file starts with a tag of group 2 or 8, in either byte order.
_FIRST_TAG = re.compile(rb"[\x02\x08]\x00.\x00|\x00\x08\x00.", re.S)
_RAW = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst", ".iso", ".mrb")
_OTHER_FORMATS = (
    *(".mgz", ".mgh", ".mnc", ".mnc.gz", ".npy", ".npz", ".tif", ".tiff", ".h5", ".hdf5", ".mat", ".b2nd", ".vtk"),
    *(".vti", ".gipl", ".gipl.gz", ".par", ".rec", ".brik", ".brik.gz", ".head", ".mif", ".mrc", ".hdr.gz", ".nia"),
    *(".png", ".jpg", ".jpeg", ".bmp", ".stl"),
)
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp")
#: Fewer pictures than this in one folder are figures, and no stack of slices.
_STACK = 10
_MEMBERS_TRIED = 1000
_KINDS = {
    "unused": ("scan(s) or mask(s) have no place in this layout", "Move them if they belong to a case."),
    "format": ("file(s) are in another format", f"Convert them to one of {', '.join(SUFFIXES)}."),
    "raw": ("data file(s) have no header", "Put the .hdr, .mhd or .nhdr file beside each."),
    "archive": ("archive(s) are packed", "Unpack them."),
    "dicom": ("DICOM file(s) lie among other scans", "Give them a folder of their own."),
}


def contents(folder: Path) -> str:
    """What a folder holds, for the error that says it holds nothing useful."""
    if any(is_dicom(path) or is_dicom_zip(path) for path in itertools.islice(walk(folder), 1000)):
        return "DICOM files, which 'voxmix import-dicom' turns into a data set"  # whose folders may name patients
    return some(entry.name + "/" * entry.is_dir() for entry in entries(folder)) or "nothing"


def holds_images(source: Path, *, skip: Path | None = None) -> bool:
    """Whether there is a file of one of the ``SUFFIXES`` at or under ``source``."""
    return any(map(stem, walk(source, skip=skip)))


def list_files(source: Path, *, skip: Path | None = None, taken: Iterable[Path] = ()) -> dict[str, Path]:
    """The image files at or under ``source`` by base name, leaving out hidden ones and the folder ``skip``.

    Each of the folders that are ``taken`` for a case counts as one file.

    Raises:
        VoxmixError: if there are none, or if two have the same base name.
    """
    if not source.exists():
        raise VoxmixError(f"{source}: no such file or folder. Check the path.")
    if source.is_file() and (case := case_of(source)):
        return {case: source}
    folders = {path: path.absolute().name for path in taken}
    files = [path for path in walk(source, skip=skip) if folders.keys().isdisjoint(path.parents)]
    listed = by_case((name, path) for path in sorted([*files, *folders]) if (name := folders.get(path) or stem(path)))
    if not listed:
        holds = f" It holds {contents(source)}." if source.is_dir() else ""
        raise VoxmixError(f"{source}: no scans found.{holds} Give {', '.join(SUFFIXES)} files or a folder of them.")
    return listed


def channel_groups(files: dict[str, Path]) -> dict[str, dict[int, Path]]:
    """The files that end in nnU-Net's ``_0000``, by case and channel number, in the channels' order."""
    groups: dict[str, dict[int, Path]] = defaultdict(dict)
    for name, path in files.items():
        if match := _CHANNEL_SUFFIX.fullmatch(name):
            groups[match[1]][int(match[2])] = path
    return {name: dict(sorted(group.items())) for name, group in groups.items()}


def channel_files(group: dict[int, Path]) -> tuple[Path, ...]:
    """One case's files in channel order."""
    if missing := sorted(set(range(max(group))) - set(group)):
        raise VoxmixError(f"{group[max(group)]}: channel _{missing[0]:04d} of this case is missing. Add that file.")
    return tuple(group.values())


def is_dicom(path: Path) -> bool:
    """Whether a file starts as DICOM does. An unreadable file or a ``.dcm`` counts too, so that it is reported."""
    if path.name.startswith(".") or stem(path) or not path.is_file():
        return False
    try:
        with path.open("rb") as stream:
            return _starts_as_dicom(path.name, stream.read(132))
    except OSError:
        return True


def is_dicom_zip(path: Path) -> bool:
    """Whether a file is a zip archive with DICOM among its first thousand files. Nothing is unpacked."""
    if path.suffix.lower() != ".zip" or path.name.startswith(".") or not path.is_file():
        return False
    faults = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)
    with suppress(*faults), zipfile.ZipFile(path) as archive:
        members = (member for member in archive.infolist() if not member.is_dir())
        for member in itertools.islice(members, _MEMBERS_TRIED):
            name = PurePosixPath(member.filename).name
            with archive.open(member) as stream:
                if name[:1] != "." and not stem(Path(name)) and _starts_as_dicom(name, stream.read(132)):
                    return True
    return False


def passed_over(
    source: Path,
    used: Iterable[Path] = (),
    *,
    skip: Path | None = None,
    reads_dicom: bool = False,
    also: Iterable[Path] = (),
) -> list[str]:
    """A sentence for each kind of file under ``source`` that looks like a scan or an export and is not read.

    ``used`` are the files and folders that are accounted for; a header accounts for its data file.
    ``also`` are files that no walk finds, as those within a zip.
    """
    known, kinds = set(used), defaultdict(list)
    for path in walk(source, skip=skip):
        if stem(path):
            with suppress(VoxmixError):  # whoever reads the file reports that
                known.update(source_files(path)[1:])
        if known.isdisjoint((path, *path.parents)) and (kind := _kind(path)):
            kinds[kind].append(path)
    for path in also:
        if kind := _kind(path):
            kinds[kind].append(path)
    pictures = Counter(path.parent for path in kinds["format"] if path.name.lower().endswith(_PICTURES))
    known.update(p for p in kinds["format"] if p.name.lower().endswith(_PICTURES) and pictures[p.parent] < _STACK)
    return [
        f"{len(paths)} {what}, and are not read: {_listed(paths, kind == 'dicom')}. {remedy}"
        for kind, (what, remedy) in _KINDS.items()
        if (paths := [path for path in kinds[kind] if path not in known]) and not (kind == "dicom" and reads_dicom)
    ]


def _starts_as_dicom(name: str, start: bytes) -> bool:
    bare = bool(_FIRST_TAG.match(start)) and not name.lower().endswith(_RAW)  # voxels can be any bytes
    return start[128:] == b"DICM" or bare or name.lower().endswith(".dcm")


def _kind(path: Path) -> str | None:
    name = path.name.lower()
    if path.name.endswith(PROBABILITIES):
        return None
    if stem(path):
        return "unused"
    if is_dicom(path) or is_dicom_zip(path):
        return "dicom"
    endings = {"raw": _RAW, "format": _OTHER_FORMATS, "archive": _ARCHIVES}
    return next((kind for kind, suffixes in endings.items() if name.endswith(suffixes)), None)


def _listed(paths: list[Path], slices: bool) -> str:
    """Many files of one folder go by the folder's name, as slices always do."""
    counts = Counter(path.parent for path in paths)
    names = (
        f"{counts[path.parent]} in {path.parent}"
        if counts[path.parent] > 10 or (slices and path.suffix.lower() != ".zip")
        else str(path)
        for path in paths
    )
    return some(dict.fromkeys(names), 20)
