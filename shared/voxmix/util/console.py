"""Messages and progress bars. They go to the terminal alone, because case names may identify patients."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

#: Seconds between two lines of progress in a log.
LOG_INTERVAL = 30

_SAID: ContextVar[set[str] | None] = ContextVar("said", default=None)
_SILENT: ContextVar[bool] = ContextVar("silent", default=False)
_COMMAND: ContextVar[Sequence[str]] = ContextVar("command", default=())


def _silent() -> bool:
    return _SILENT.get() or os.environ.get("RANK", "0") != "0"


def say(message: str) -> None:
    """Print a line without breaking a progress bar. Under ``torchrun`` only the first rank speaks."""
    said = _SAID.get()
    if not _silent() and message not in (said or ()):
        tqdm.write(message, file=sys.stderr)
    if said is not None:
        said.add(message)


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def said_once() -> Iterator[None]:
    """Print no line twice, as when one export is read for the references, the predictions and the dose."""
    with _holding(_SAID, set()):
        yield


@contextmanager
def silenced() -> Iterator[None]:
    """Print nothing, for work on scans whose results the user never sees."""
    with _holding(_SILENT, True):
        yield


@contextmanager
def invoked(words: Sequence[str]) -> Iterator[None]:
    """Run the block as the ``voxmix`` command with these arguments."""
    with _holding(_COMMAND, ["voxmix", *words]):
        yield


def command_line() -> Sequence[str]:
    """The command that is running, for a report to repeat. There is none if voxmix was called from Python."""
    by_monai = getattr(sys.modules["__main__"].__spec__, "name", None) == "monai.bundle.__main__"
    return ["python", "-m", "monai.bundle", *sys.argv[1:]] if by_monai else _COMMAND.get()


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
