"""Messages and progress bars. They go to the terminal alone, because case names may identify patients."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def _silent() -> bool:
    return os.environ.get("RANK", "0") != "0"


def say(message: str) -> None:
    """Print a line without breaking a progress bar. Under ``torchrun`` only the first rank speaks."""
    if not _silent():
        tqdm.write(message, file=sys.stderr)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """A table as text: the first column aligned left, the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """A progress bar that stays hidden for short work, and redraws rarely when it goes to a file."""
    interval = 0.5 if sys.stderr.isatty() else 30
    options = {"unit": "case", "delay": 2, "mininterval": interval, "maxinterval": 60, **options}
    return tqdm(items, desc=description, disable=_silent(), **options)
