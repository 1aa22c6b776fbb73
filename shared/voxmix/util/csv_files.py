"""Reading ``cases.csv`` as people and spreadsheets save it, and writing tables that are safe to open in one."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import VoxmixError, some
from ..image.io import stem
from .files import read_text, write_text
from .names import plain

_COLUMNS = {
    **dict.fromkeys(("case", "caseid", "casename"), "case"),
    **dict.fromkeys(("patient", "patientid", "subject", "subjectid"), "patient"),
    **dict.fromkeys(("site", "siteid"), "site"),
    "notcontoured": "not_contoured",
}
#: Marks of a missing value, a spreadsheet's errors, and long numbers that it has rounded.
_NO_PATIENT = re.compile(r"nan|n/?a|null|none|unknown|[-?]+|#\D.*[!?]|#n/a|\d([.,]\d+)?e\+\d+")


def read_case_table(path: Path) -> dict[str, dict[str, str]]:
    """Each case's cells by column name, keyed by the case's name in lower case.

    The header is the first row with a ``case`` cell, and it decides the separator. Other columns are kept.
    """
    text = read_text(path)
    readings = []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise VoxmixError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from error
        headers = [index for index, (_, row) in enumerate(rows) if "case" in map(_column, row)]
        if headers:
            start = max(headers, key=lambda index: sum(map(bool, rows[index][1])))
            readings.append(rows[start:])
    if not readings:
        raise VoxmixError(f"{path}: no header with a 'case' column. Start the table with, say, 'case,patient,site'.")
    (_, titles), *rows = max(readings, key=lambda rows: len(rows[0][1]))
    header = [_column(title) for title in titles]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise VoxmixError(f"{path}: more than one column means {some(sorted(repeated))}. Keep one.")

    table: dict[str, dict[str, str]] = {}
    for line, row in rows:
        if not any(row) or [_column(cell) for cell in row] == header or (row[0].startswith("#") and not any(row[1:])):
            continue
        if any("\n" in cell for name, cell in zip(header, row, strict=False) if name in _COLUMNS.values()):
            raise VoxmixError(f"{path}, line {line}: a cell runs over several lines. Close its quotation mark.")
        if any(row[len(header) :]):
            raise VoxmixError(
                f"{path}, line {line}: more cells than the header has. Quote cells that hold a separator."
            )
        cells = {name: cell for name, cell in zip(header, row + [""] * len(header), strict=False) if name}
        case = cells.pop("case")
        if not case:
            raise VoxmixError(f"{path}, line {line}: the case is blank. Fill it in or remove the row.")
        if table.setdefault((stem(Path(case)) or case).casefold(), cells) != cells:
            raise VoxmixError(f"{path}, line {line}: '{case}' has an earlier row that differs. Keep one.")
    if not table:
        raise VoxmixError(f"{path}: has a header but no rows. Fill it in or remove the file.")
    return table


def doubtful_patients(patients: Iterable[str]) -> list[str]:
    """What to say of patients that a spreadsheet has spoilt, since they decide which scans share a fold."""
    spellings, doubts = defaultdict(set), []
    for patient in sorted({patient.casefold() for patient in patients if patient}):
        if _NO_PATIENT.fullmatch(patient):
            doubts.append(f"all cases whose patient is '{patient}' count as one patient. Correct or empty those cells.")
        number = re.fullmatch(r"0*(\d+)([.,]0+)?", text := unicodedata.normalize("NFKC", patient))
        spellings[number[1] if number else text].add(patient)
    alike = (some(sorted(own)) for own in spellings.values() if len(own) > 1)
    return doubts + [f"the patients {own} count as different ones. If they are one, spell them alike." for own in alike]


def _column(title: str) -> str:
    return _COLUMNS.get(plain(title), title)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a table atomically. ``None`` is a blank, and text that looks like a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in (columns, *rows))
    write_text(path, text.getvalue())


def _cell(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.10g}")
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
