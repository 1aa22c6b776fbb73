"""A table that is shown on the page and written as CSV and as LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...report.page import printable
from ...util.csv_files import write_csv
from ...util.files import write_text

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # else part of the row's ending, or of a ligature
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "…": r"\dots{}"}
    | {"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "≈": r"$\approx$", "†": r"$\dagger$", "→": r"$\to$"}
)
#: Programs read the CSV files, so a heading that is reworded on the page keeps its first name there.
_IN_FILES = {
    "Trainable parameters": "Live parameters",
    "GFLOPs per patch": "GFLOPs a patch",
    "Seconds per step": "Seconds a step",
    "Missed / false positive": "Missed / invented",
    "SD between seeds": "Noise floor",
    "Minimum detectable": "Detectable",
    "p, runs": "p, seeds",
}


@dataclass(frozen=True)
class Cell:
    """``note`` stands beneath the text, or in brackets after it. ``value`` replaces both in the CSV."""

    text: str = ""
    note: str = ""
    style: str = ""
    value: float | None = None

    def __str__(self) -> str:
        if self.note.startswith("["):  # an interval brings its own brackets
            return f"{self.text} {self.note}"
        return f"{self.text} ({self.note})" if self.note else self.text


@dataclass(frozen=True)
class Table:
    """Its first ``names`` columns are text, and are aligned left.

    ``groups`` are headings above the columns', each with the number of columns that it spans.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    names: int = 1
    groups: Sequence[tuple[str, int]] = ()

    def write_csv(self, path: Path) -> None:
        rows = ([str(cell) if cell.value is None else cell.value for cell in row] for row in self.rows)
        write_csv(path, [_IN_FILES.get(name, name) for name in self.columns], rows)

    def write_latex(self, path: Path) -> None:
        """Write a ``tabular`` that needs the booktabs package."""
        rows: list[Sequence[Cell | str]] = [self.columns, *self.rows]
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in rows)
        if self.groups:
            spans = (rf"\multicolumn{{{n}}}{{c}}{{{printable(text).translate(_LATEX)}}}" for text, n in self.groups)
            head = " & ".join(spans) + " \\\\\n" + head
        start = rf"\begin{{tabular}}{{{'l' * self.names}{'r' * (len(self.columns) - self.names)}}}"
        write_text(
            path, "\n".join([start, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
        )


def _latex(cell: Cell | str) -> str:
    text = printable(str(cell)).translate(_LATEX)
    return rf"\textbf{{{text}}}" if isinstance(cell, Cell) and cell.style == "best" else text
