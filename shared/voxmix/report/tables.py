"""CSV files that are safe to open in a spreadsheet."""

from ..data.table import write_csv

__all__ = ["write_csv"]
