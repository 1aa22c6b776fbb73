"""Writing tables that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from .files import write_text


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
