"""The folder that scoring writes to. Earlier results in it are replaced, and any other file is left alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..data.kits import find_kits
from ..data.listing import child, entries
from ..data.table import write_csv
from ..errors import VoxmixError
from ..files import atomic
from ..metrics.summary import COUNTS
from ..metrics.table import COLUMNS
from ..report.overlay import PNG_MARK

PAGE, PICTURES = "report.html", "pictures"
#: How each table starts, after the column ``set`` if it has one.
_TABLES = {
    "cases.csv": ",".join(COLUMNS[:6]),
    "summary.csv": ",".join(["organ", "n", *COUNTS]),
    "comparisons.csv": "baseline,organ,metric,n,",
    "passes.csv": "case,organ,metric,value,level,",
    "dose.csv": "case,organ,volume_cc,dmin_gy,",
    "dose_differences.csv": "case,organ,delta_volume_cc,",
    "dvh.csv": "case,organ,dose_gy,volume_percent",
}
#: What the head of every page of scores has held, in all versions.
_PAGE_MARKS = (b"content=\"default-src 'none'; img-src data:;", b":root { --ink: ", b".spread { table-layout: fixed;")
_PICTURE = re.compile(r"(case|best|median|worst)(_\w+)?\.png", re.I)

#: The columns and the rows of a CSV file.
Table = tuple[Sequence[str], Iterable[Iterable[object]]]


def is_score_table(path: Path) -> bool:
    """Whether ``path`` starts as the ``cases.csv`` that scoring writes."""
    return _is_ours(path, "cases.csv")


def _is_ours(path: Path, name: str) -> bool:
    try:
        with path.open("rb") as stream:
            start = stream.read(2**14).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return False
    if name in _TABLES:
        return start.removeprefix(b"set,").startswith(_TABLES[name].encode())
    return all(mark in start for mark in _PAGE_MARKS) if name == PAGE else PNG_MARK in start


def _results(out: Path) -> dict[Path, bool]:
    """The files in ``out`` that have the name of a result, and whether voxmix wrote each."""
    named = {path: name for name in (*_TABLES, PAGE) if (path := child(out, name))}
    named |= {path: "" for path in entries(out / PICTURES) if _PICTURE.fullmatch(path.name)}
    return {path: _is_ours(path, name) for path, name in named.items()}


def check_output_folder(out: Path, *, dose_alone: bool = False) -> None:
    """Refuse a folder in which the scores would replace anything but earlier scores.

    The results of ``voxmix dvh``, which are ``dose_alone``, likewise replace only their own kind.
    """
    if blocker := next((path for path in (out / PICTURES, out, *out.parents) if path.is_file()), None):
        raise VoxmixError(f"{blocker}: is a file, so the scores cannot go into it. Name a folder.")
    for path in (path for path, ours in _results(out).items() if not ours):
        kinds = {"summary.csv": "voxmix's summary", PAGE: "voxmix's report"}
        kind = kinds.get(path.name.lower(), "a table" if path.suffix.lower() == ".csv" else "a picture")
        raise VoxmixError(f"{path}: is not {kind} of scores and would be overwritten. Choose another output folder.")
    if child(out, "cases.csv") if dose_alone else (child(out, "dose.csv") and not child(out, "cases.csv")):
        raise VoxmixError(f"{out}: holds the results of another command, which would be lost. Choose another folder.")
    if child(out, "labelsTr") or (child(out, "labels") and child(out, "images")) or find_kits(out):
        raise VoxmixError(f"{out}: is a data set, where cases.csv lists the patients. Choose another output folder.")


def write_results(out: Path, tables: Mapping[str, Table], pictures: Mapping[str, bytes]) -> None:
    """Write these files, and remove those of an earlier run that would no longer match them."""
    check_output_folder(out, dose_alone="cases.csv" not in tables)
    for name, (columns, rows) in tables.items():
        write_csv(out / name, columns, rows)
    for name, picture in pictures.items():
        with atomic(out / PICTURES / name) as temporary:
            temporary.write_bytes(picture)
    for path in _results(out):
        if path.name.lower() not in (*tables, *pictures, PAGE):
            path.unlink()
