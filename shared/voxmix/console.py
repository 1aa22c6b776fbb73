"""Messages and progress bars. They go to the terminal alone, because case names may identify patients."""

import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

#: Seconds between two lines of progress in a log.
LOG_INTERVAL = 30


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


class _Lines(tqdm):
    """Progress for a log, where nothing can be redrawn: a plain line at first, now and then, and at the end."""

    _shown: tuple[float, float] | None = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        due = self._shown is None or time.monotonic() - self._shown[0] >= LOG_INTERVAL
        if msg is None and due and self.format_dict["elapsed"] >= self.delay:
            self._print()
        return False

    def close(self) -> None:
        if not self.disable and self._shown and self._shown[1] != self.n:
            self._print()
        super().close()

    def clear(self, nolock: bool = False) -> None:
        pass

    def _print(self) -> None:
        self._shown = (time.monotonic(), self.n)
        print(self, file=self.fp, flush=True)


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """A progress bar that stays hidden for short work. A file or a pipe gets two lines a minute instead."""
    options = {"unit": "case", "delay": 2, "mininterval": 0.5, "maxinterval": 60, **options}
    if sys.stderr.isatty():
        return tqdm(items, desc=description, disable=_silent(), **options)
    line = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
    line = re.sub(r"\|?\{bar(:[^}]*)?\}\|?", "", options.get("bar_format", line))
    return _Lines(items, desc=description, disable=_silent(), **options | {"bar_format": line, "leave": False})
