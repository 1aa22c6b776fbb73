"""Finding the scans in a folder, naming their cases, and saying which files were skipped."""

import itertools
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ..errors import VoxmixError, some
from ..image.io import PROBABILITIES, SUFFIXES, source_files, stem
from ..util.console import say
from ..util.files import child, entries, walk
from .case_folders import by_case, case_of, find_case_folders, find_kits, usual_channels

_CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})")
_SCAN_FOLDERS = ("imagesTs", "images", "imagesTr")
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


def list_files(
    source: Path, *, skip: Path | None = None, cases: Collection[str] = (), taken: Mapping[str, Path] | None = None
) -> dict[str, Path]:
    """The image files at or under ``source`` by base name, leaving out hidden ones and the folder ``skip``.

    A subfolder that is named after one of the ``cases`` (in lower case) and holds a mask per organ counts as one file.
    So does each of the folders that are ``taken`` for a case already.

    Raises:
        VoxmixError: if there are none, or if two have the same base name.
    """
    if not source.exists():
        raise VoxmixError(f"{source}: no such file or folder. Check the path.")
    inside = [path for path in entries(source) if path.name.casefold() in cases and path.is_dir()]
    folders = {path: path.name for path in inside if _holds_organs(path, cases)}
    folders |= {path: name for name, path in (taken or {}).items()}
    files = [path for path in walk(source, skip=skip) if folders.keys().isdisjoint(path.parents)]
    listed = by_case((name, path) for path in sorted([*files, *folders]) if (name := folders.get(path) or stem(path)))
    if not listed:
        holds = f" It holds {contents(source)}." if source.is_dir() else ""
        raise VoxmixError(f"{source}: no scans found.{holds} Give {', '.join(SUFFIXES)} files or a folder of them.")
    return listed


def _holds_organs(folder: Path, cases: Collection[str]) -> bool:
    names = [name.casefold() for name in map(stem, walk(folder)) if name]
    return bool(names) and not any(name in cases for name in names)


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


def find_scans(
    source: Path, channels: int = 1, *, skip: Path | None = None, names: Sequence[str] = ()
) -> dict[str, tuple[Path, ...]]:
    """The scans to segment, by case: one file, a folder, or a data set's ``imagesTs``, ``images`` or ``imagesTr``.

    A four-digit ending counts as a channel number if the model has several ``channels`` or all such endings are
    ``_0000``. Otherwise it is part of the name, as in ``scan_0017``. Where each case has a folder, it is named after
    that, and its files are put in the order of the channels' ``names``.
    """
    folders = [child(source, name) for name in _SCAN_FOLDERS]
    source = next((folder for folder in folders if folder and entries(folder)), source)
    if kits := find_kits(source):
        kits.require_scans()
        if bare := kits.lacking_scans():
            say(f"WARNING: {len(bare)} case(s) have no imaging.nii.gz and get no mask: {some(bare)}. Download them.")
        return {case: (path,) for case, path in kits.scans.items()}
    if source.is_file() and (case := case_of(source)):
        return {case: (source,)}
    cases = find_case_folders(source, names, skip=skip)
    cases = cases if any(folder.scans for folder in cases) else []
    files = list_files(source, skip=skip, taken={folder.name: folder.path for folder in cases})
    for folder in cases:
        del files[folder.name]
    groups = channel_groups(files)
    if channels == 1 and any(set(group) != {0} for group in groups.values()):
        groups = {}
    groups = {name: group for name, group in groups.items() if set(group) <= set(range(channels))}
    grouped = {path for group in groups.values() for path in group.values()}
    scans: dict[str, tuple[Path, ...]] = {name: (path,) for name, path in files.items() if path not in grouped}
    wanted = names or usual_channels(cases)
    scans |= {folder.name: folder.images(wanted) for folder in cases if folder.scans}
    taken = {name.casefold(): paths[0] for name, paths in scans.items()}
    for name, group in groups.items():
        paths = tuple(group[channel] for channel in sorted(group))
        if name.casefold() in taken:
            raise VoxmixError(f"{taken[name.casefold()]} and {paths[0]} would both be the case '{name}'. Rename one.")
        scans[name] = paths
    return dict(sorted(scans.items()))


def unsegmented(source: Path, scans: Collection[Path], *, skip: Path | None = None) -> list[str]:
    """Warnings about the files under ``source`` that are neither among the ``scans`` nor a data set's labels."""
    labels = [child(source, name) for name in ("labelsTr", "labelsTs", "labels")]
    if kits := find_kits(source):
        labels += [*kits.labels.values(), *kits.annotations()]
    elif not child(source, *_SCAN_FOLDERS):
        labels += [folder.label for folder in find_case_folders(source, skip=skip)]
    return passed_over(source, [*scans, *filter(None, labels)], skip=skip)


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
