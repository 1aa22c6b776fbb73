"""Finding DICOM files by their content, and naming them without giving a patient away. It needs no DICOM library."""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from ..data.scans import is_dicom, walk
from ..errors import VoxmixError
from ..files import digest

#: File names that say nothing of a patient, such as ``IM0012.dcm``.
_HARMLESS = re.compile(r"(ct|mr|pt|pet|i|im|img|image|slice|scout|rs|rtss|rtstruct|seg)?[-_.]?0*\d{0,3}(\.dcm)?", re.I)


def dicom_files(source: Path, *, skip: Path | None = None) -> Iterator[Path]:
    return filter(is_dicom, walk(source, skip=skip))


def holds_dicom(source: Path, *, skip: Path | None = None) -> bool:
    return any(dicom_files(source, skip=skip))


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
