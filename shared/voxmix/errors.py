"""Faults that a user can put right, and how they are shown."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import TracebackType


class VoxmixError(Exception):
    """Bad input. The message names the file or setting, the cause and the remedy."""


class Stopped(VoxmixError):
    """A run was told to stop, and has saved what it needs to go on."""


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """Start the message of any :class:`VoxmixError` in the block with ``what``, such as a file or a case."""
    try:
        yield
    except VoxmixError as error:
        raise VoxmixError(f"{what}: {error}") from None


def user_error(error: BaseException | None) -> VoxmixError | None:
    """Find the :class:`VoxmixError` among an exception's causes. MONAI wraps every error, often several times."""
    while error is not None and not isinstance(error, VoxmixError):
        error = error.__cause__
    return error


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)


def out_of_memory(error: BaseException) -> bool:
    """Torch has a class for a full GPU, but says only in words that the host is full."""
    cause = root_cause(error)
    return (
        isinstance(cause, MemoryError) or type(cause).__name__ == "OutOfMemoryError" or "allocate memory" in str(cause)
    )


def shorten_tracebacks() -> None:
    """Make an uncaught :class:`VoxmixError` print as its message alone. Code that catches it sees no change."""
    previous = sys.excepthook
    if previous.__module__ == __name__:
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if found := user_error(error):
            print(f"error: {found}", file=sys.stderr)
        else:
            previous(kind, error, trace)

    sys.excepthook = hook


def unknown(kind: str, given: object, valid: Iterable[str]) -> VoxmixError:
    """The error for a name that is not among ``valid``, with the nearest match or else the choices."""
    names = list(valid)
    near = difflib.get_close_matches(str(given).lower(), names, n=1)
    advice = f"Did you mean '{near[0]}'?" if near else f"Choose from: {some(names, 30)}."
    return VoxmixError(f"unknown {kind} '{given}'. {advice}")


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
