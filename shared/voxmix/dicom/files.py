"""Finding DICOM files by their content, and naming them without giving a patient away. It needs no DICOM library."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..console import say
from ..data.listing import walk
from ..data.scans import holds_images
from ..data.unread import is_dicom, passed_over
from ..errors import VoxmixError
from ..files import digest
from .archive import ZipFault, is_zip, members

#: File names that say nothing of a patient, such as ``IM0012.dcm``.
_HARMLESS = re.compile(r"(ct|mr|pt|pet|i|im|img|image|slice|scout|rs|rtss|rtstruct|seg)?[-_.]?0*\d{0,3}(\.dcm)?", re.I)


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
    """A zip that cannot be read counts where there is no other scan, so that its fault is reported."""
    found = False
    for path in dicom_files(source, skip=skip):
        if not is_zip(path):
            return True
        found = True
    return found and not holds_images(source, skip=skip)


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
