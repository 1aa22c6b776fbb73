"""Finding DICOM files by their content, in folders and zips, and naming them without giving a patient away."""

import errno
import functools
import importlib.util
import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..dataset.scans import holds_images, is_dicom, passed_over
from ..errors import VoxmixError
from ..util.console import say
from ..util.files import digest, walk

MAX_FILE_BYTES = 2**30
MAX_MEMBERS = 500_000
#: A zip may unpack to this many times its own size, or to ``MAX_FILE_BYTES`` if that is more. CT shrinks about 3 times.
MAX_RATIO = 100
#: What is said of a header that lacks the field by which series are chosen.
UNDECIDED = "is empty, so it cannot match"
_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
#: File names that say nothing of a patient, such as ``IM0012.dcm``.
_HARMLESS = re.compile(r"(ct|mr|pt|pet|i|im|img|image|slice|scout|rs|rtss|rtstruct|seg)?[-_.]?0*\d{0,3}(\.dcm)?", re.I)


class ZipFault(OSError):
    """Why a zip is not read, with the remedy. It names no file."""


class Member(type(Path())):  # type: ignore[misc]
    """A file in a zip, as ``export.zip/folder/file``. It opens for reading bytes, and knows its size."""

    def open(self, *_: Any, **__: Any) -> io.BufferedReader:
        return io.BufferedReader(_Unpacking(*self._entry()))

    def is_file(self, **_: Any) -> bool:
        return True

    def stat(self, **_: Any) -> os.stat_result:
        return os.stat_result((0o100444, 0, 0, 1, 0, 0, self._entry()[1].file_size, 0, 0, 0))

    def _entry(self) -> tuple[zipfile.ZipFile, zipfile.ZipInfo]:
        for parent in Path(self).parents:
            if parent.is_file():
                archive, entries = _listing(parent)
                if entry := entries.get(self.parts[len(parent.parts) :]):
                    return archive, entry
        raise FileNotFoundError(errno.ENOENT, "not in a zip")


class _Unpacking(io.RawIOBase):
    """A member's bytes, never more than the zip's own list states. Damage is an ``OSError``, as on a disk."""

    name = ""  # pydicom asks for it

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self._stream = self._checked(archive.open, entry)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._checked(self._stream.readinto, buffer)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._checked(self._stream.seek, offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    @staticmethod
    def _checked(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except _FAULTS:
            raise OSError(errno.EIO, "damaged within its zip") from None


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def members(path: Path) -> list[Member]:
    """The files of the zip at ``path``, without hidden ones.

    Raises:
        ZipFault: if it is damaged, has a password or a rare compression, or is past a limit.
    """
    return [Member(path, *parts) for parts in _listing(path)[1]]


def _listing(path: Path) -> tuple[zipfile.ZipFile, dict[tuple[str, ...], zipfile.ZipInfo]]:
    state = path.stat()
    return _opened(path.absolute(), state.st_size, state.st_mtime_ns, os.getpid())  # a fork would share the position


@functools.lru_cache(maxsize=8)
def _opened(path: Path, size: int, *_: int) -> tuple[zipfile.ZipFile, dict[tuple[str, ...], zipfile.ZipInfo]]:
    try:
        archive = zipfile.ZipFile(path)
    except PermissionError:
        raise ZipFault("cannot be read. Check its rights.") from None
    except (OSError, *_FAULTS):
        raise ZipFault("is a truncated or damaged zip. Copy it again, or remove it.") from None
    files = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
    _check(files, size)
    entries: dict[tuple[str, ...], zipfile.ZipInfo] = {}
    for number, entry in enumerate(files):
        words = re.split(r"[/\\]", entry.filename)
        parts = tuple("__" if word == ".." else word.replace(":", "_") for word in words if word not in ("", "."))
        if parts and not any(part.startswith(".") for part in parts):
            while parts in entries:  # a zip may hold one name twice
                parts = (*parts[:-1], f"{number}_{parts[-1]}")
            entries[parts] = entry
    return archive, entries


def _check(files: list[zipfile.ZipInfo], size: int) -> None:
    sizes = [entry.file_size for entry in files]
    faults = {
        f"with over {MAX_MEMBERS:,} files, which is the limit": len(files) > MAX_MEMBERS,
        "with a file past the limit of 1 GiB": max(sizes, default=0) > MAX_FILE_BYTES,
        f"that unpacks to over 1 GiB and over {MAX_RATIO} times its size, which is the limit": sum(sizes)
        > max(MAX_FILE_BYTES, MAX_RATIO * size),
        "with a password": any(entry.flag_bits & 1 for entry in files),
        # Only these can be unpacked a bounded piece at a time.
        "with another compression than Deflate": any(
            entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in files
        ),
    }
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise ZipFault(f"is a zip {fault}. Unpack it, or remove it.")


def dicom_files(source: Path, *, skip: Path | None = None) -> Iterator[Path]:
    """The DICOM files at or under ``source``, also within zips. A zip that cannot be read comes as itself."""
    for path in walk(source, skip=skip):
        if is_zip(path):
            try:
                yield from (member for member in members(path) if is_zip(member) or is_dicom(member))
            except ZipFault:
                yield path
        elif is_dicom(path):
            yield path


def holds_dicom(source: Path, *, skip: Path | None = None) -> bool:
    """Whether there is a DICOM file. Without any scan, an unreadable zip counts too, so that it gets reported."""
    has_zip = False
    for path in dicom_files(source, skip=skip):
        if not is_zip(path):
            return True
        has_zip = True
    return has_zip and not holds_images(source, skip=skip)


def report_unread(source: Path, *, skip: Path | None = None) -> None:
    """Name what looks like a scan or an archive in an export, or within its zips, and is not DICOM."""
    zips = [path for path in walk(source, skip=skip) if is_zip(path) and any(dicom_files(path))]
    inside: list[Path] = []
    for path in zips:
        with suppress(ZipFault):
            inside += (member for member in members(path) if not is_zip(member))
    for sentence in passed_over(source, zips, skip=skip, reads_dicom=True, also=inside):
        say(f"WARNING: {sentence}")


def file_code(path: Path) -> str:
    return "file_" + digest(path.resolve())[:8]


def named(path: Path) -> str:
    """What messages call a file: a code that the table of identifiers turns back into its path."""
    return file_code(path) + (f" ({path.name})" if _HARMLESS.fullmatch(path.name) else "")


def case_name(series_uid: str) -> str:
    """A series' pseudonym. It is the same in every command, so that what they write pairs up by name."""
    return "case_" + digest(series_uid)[:10]


def require_libraries() -> None:
    """A packed bundle may run where only the packages for NIfTI are installed."""
    if absent := [name for name in ("pydicom", "highdicom") if importlib.util.find_spec(name) is None]:
        raise VoxmixError(f"DICOM needs packages that are not installed. Run: pip install {' '.join(absent)}")
