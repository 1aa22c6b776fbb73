"""The table that leads from the codes in messages and file names back to the real files and patients."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..errors import VoxmixError
from ..util.console import say
from ..util.files import write_csv
from ..util.outputs import locked
from .export import IDENTIFIERS, Export
from .files import case_name, file_code

TABLE = "identifiers.csv"
TABLE_FORMAT = 1
_COLUMNS = ["file", "case", "patient", *IDENTIFIERS, "path", f"format_{TABLE_FORMAT}"]


def identifiers_beside(data: Path) -> Path:
    """Where the real identifiers go: outside the data set or the folder of results, which people hand over."""
    return Path(f"{data.resolve() if data.name in ('', '..') else data}.{TABLE}")


def link_results(out: Path, export: Export) -> None:
    """Write the table for the results in ``out`` beside that folder, and move there what 0.3.0 left within it."""
    table, inside = identifiers_beside(out), out / TABLE
    with locked(table.parent, table.name):
        try:
            rows = _earlier_rows(inside)
        except VoxmixError:  # there is none, or it is the user's
            pass
        else:
            write_csv(table, _COLUMNS, rows + (_earlier_rows(table) if table.exists() else []))
            inside.unlink()
            say(f"note: the rows of {inside} are moved out of that folder.")
        write_identifiers(table, export)
    say(f"Cases and files go by codes, which {table} links to the patients. Keep it private.")


def refuse_reused_uids(table: Path, export: Export) -> None:
    """Refuse a series whose UID the ``table`` has for another patient. An anonymiser may give every series one UID."""
    patients = defaultdict(set)
    for row in _earlier_rows(table) if table.exists() else ():
        patients[row[1], row[7]].add(_key(row[3]))
    for series in export.series.values():
        patient = _key(export.identifiers[series.images[0].path][1]) if series.images else ""
        earlier = patients[series.case, series.uid] - {""}
        if patient and earlier and patient not in earlier:
            raise VoxmixError(
                f"{series.case}: {table} has its series UID for another patient, whose results it would replace. "
                "Choose another folder, or pass --overwrite if it is the same scan."
            )


def write_identifiers(path: Path, *exports: Export) -> dict[str, str]:
    """Add a row for each file, and return the pseudonym of each case's patient.

    The rows of earlier runs stay: their results may still be in use, and a repeat scan must find its patient.
    """
    with locked(path.parent, path.name):
        rows = _earlier_rows(path) if path.exists() else []
        patients = _patients(rows, exports)
        for export in exports:
            for file, (case, *cells) in export.identifiers.items():
                rows.append([file_code(file), case, patients.get(case, ""), *cells, _printable(file), ""])
        write_csv(path, _COLUMNS, {tuple(row[:2]): row for row in rows}.values())
    return patients


def related_cases(path: Path, export: Export) -> dict[str, list[str]]:
    """For each series of ``export``, the cases that the table at ``path`` has of the same patient."""
    by_patient = defaultdict(set)
    for row in _earlier_rows(path):
        if row[2]:
            by_patient[_key(row[3] or row[4])].add(row[1])
    return {series.case: sorted(by_patient[_key(series.patient)]) for series in export.series.values()}


def _key(identifier: str) -> str:
    return identifier.lstrip("'").casefold()  # the table puts an apostrophe before what looks like a formula


def _patients(rows: Sequence[Sequence[str]], exports: Sequence[Export]) -> dict[str, str]:
    """Each case's patient, named after their first series: a hash of the ID could be undone by trying every ID."""
    by_case = {row[1]: row[2] for row in rows if row[2]}
    by_patient = {_key(row[3] or row[4]): row[2] for row in rows if row[2]}
    all_series = [series for export in exports for series in export.series.values()]
    for series in sorted(all_series, key=lambda series: series.case):
        pseudonym = by_case.get(series.case) or case_name(series.uid).replace("case", "patient")
        by_case[series.case] = by_patient.setdefault(_key(series.patient), pseudonym)
    return by_case


def _printable(file: Path) -> str:
    return str(file.resolve()).encode(errors="backslashreplace").decode()


def _earlier_rows(path: Path) -> list[list[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            header, *rows = filter(any, csv.reader(stream))
    except (OSError, ValueError, csv.Error):
        header = []
    if header != _COLUMNS or any(len(row) != len(header) for row in rows):
        raise VoxmixError(f"{path}: is not a table of identifiers as this voxmix writes them. Move it.")
    return rows
