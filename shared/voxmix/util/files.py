"""Reading, writing and listing files. A crash never leaves half a file, and what cannot be read is an error."""

import csv
import hashlib
import io
import json
import os
import re
import signal
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from ..errors import VoxmixError

MAX_TEXT_BYTES = 16 * 2**20
PARTIAL = ".partial-"
#: Folders that operating systems make, often unreadable, at the top of a disk or an archive.
_SYSTEM = ("lost+found", "System Volume Information", "$RECYCLE.BIN", "__MACOSX")

#: What to do on SIGTERM, each with the process that asked for it.
_TIDYING: list[tuple[int, Callable[[], object]]] = []


@contextmanager
def atomic(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a hidden path with the same suffix, and rename it to ``path`` if the block succeeds.

    With ``durable`` the bytes reach the disk before the rename, so the file also survives a power cut.
    """
    temporary = path.with_name(f"{PARTIAL}{os.getpid()}.{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        with on_sigterm(temporary.unlink):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            if durable:
                with temporary.open("rb+") as stream:
                    os.fsync(stream.fileno())
            temporary.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def unwritable(path: Path, error: OSError) -> VoxmixError:
    cause = error.strerror or error
    return VoxmixError(f"{path}: cannot be written ({cause}). Free some space or choose another folder.")


@contextmanager
def on_sigterm(tidy: Callable[[], object]) -> Iterator[None]:
    """Have :func:`tidy_on_sigterm` call ``tidy`` if the process is told to end during the block."""
    entry = os.getpid(), tidy
    _TIDYING.append(entry)
    try:
        yield
    finally:
        _TIDYING.remove(entry)


@contextmanager
def tidy_on_sigterm() -> Iterator[None]:
    """SIGTERM still ends the process at once, but first removes the files that it was writing."""

    def end(number: int, _: object) -> None:
        for process, tidy in _TIDYING[::-1]:
            if process == os.getpid():  # a forked worker inherits the list
                with suppress(OSError, VoxmixError):
                    tidy()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        os._exit(128 + number)  # the first process of a container survives its own signal

    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def clear_partial(folder: Path, *, unused: bool = False) -> None:
    """Remove the half-written files that a killed process left in ``folder``, but none that another is writing.

    With ``unused``, the caller holds the folder's lock, so no other process is writing there.
    """
    for path in folder.glob(f"{PARTIAL}*"):
        writer = re.match(r"(\d{1,9})\.", path.name.removeprefix(PARTIAL))
        if unused or not (writer and _is_another_process(int(writer[1]))):
            with suppress(OSError):
                path.unlink()


def _is_another_process(number: int) -> bool:
    if os.name != "posix" or number == os.getpid():  # Windows itself refuses to remove an open file
        return False
    try:
        os.kill(number, 0)  # sends nothing
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def check_writable(folder: Path) -> None:
    """Refuse, before long work, a folder that could not be made or written to."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise VoxmixError(
            f"{nearest}: is a file or is read-only, so nothing can go into {folder}. Choose another folder."
        )


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_text(path: Path) -> str:
    """Read UTF-8, with or without a byte-order mark."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise VoxmixError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MiB. Is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise VoxmixError(f"{path}: not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from error
    except OSError as error:
        raise VoxmixError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if key in content and content[key] != value:
                raise VoxmixError(f"{path}: '{key}' is given twice, with different values. Keep one.")
            content[key] = value
        return content

    try:
        return json.loads(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise VoxmixError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct that line.") from error
    except (RecursionError, ValueError) as error:
        raise _beyond_reading(path, error) from None


def read_yaml(path: Path, loader: type[yaml.SafeLoader | yaml.BaseLoader] = yaml.SafeLoader) -> Any:
    """Read plain values. With ``yaml.BaseLoader`` every one stays text, so that "no" is not False."""

    class WithoutRepeats(loader):  # type: ignore[misc, valid-type]
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node, first = super().compose_mapping_node(anchor), dict[str, yaml.Node]()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and first.setdefault(key.value, key) is not key:
                    raise VoxmixError(
                        f"{path}, line {key.start_mark.line + 1}: '{key.value}' is given twice. Keep one."
                    )
            return node

    try:
        return yaml.load(read_text(path), WithoutRepeats)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", "an unprintable character")
        raise VoxmixError(f"{where}: not valid YAML ({problem}). Indent with spaces and quote odd values.") from error
    except (RecursionError, ValueError) as error:
        raise _beyond_reading(path, error) from None


def _beyond_reading(path: Path, error: Exception) -> VoxmixError:
    cause = "is nested too deeply" if isinstance(error, RecursionError) else "has an impossible number or date"
    return VoxmixError(f"{path}: {cause}. Check that it is the right file.")


def file_digest(path: Path) -> str:
    """SHA-256 of a file's bytes."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise VoxmixError(f"{path}: cannot be read ({error.strerror}). Check the path and its rights.") from error


def digest(*parts: Any) -> str:
    """A 128-bit key for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def entries(folder: Path) -> list[Path]:
    """What a folder holds, sorted and without what is hidden. A file or a missing path holds nothing."""
    try:
        with os.scandir(folder) as listing:
            names = sorted(entry.name for entry in listing)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise _unreadable(folder, error) from error
    return [folder / name for name in names if name[0] != "." and name not in _SYSTEM]


def child(folder: Path, *names: str) -> Path | None:
    """The first of ``names`` that is in ``folder``, in any letter case."""
    present = {entry.name.lower(): entry for entry in entries(folder)}
    return next((_reachable(present[name.lower()]) for name in names if name.lower() in present), None)


def walk(source: Path, *, skip: Path | None = None) -> Iterator[Path]:
    """The files at or under ``source`` in sorted order, through links, without hidden ones and the folder ``skip``.

    Raises:
        VoxmixError: for a folder that cannot be read, or a link that leads nowhere.
    """
    if source.is_file():
        yield source
    visited, waiting = {source.resolve(), *([skip.resolve()] if skip else [])}, entries(source)[::-1]
    while waiting:
        path = _reachable(waiting.pop())
        if not path.is_dir():
            yield path
        elif (target := path.resolve()) not in visited:
            visited.add(target)
            waiting += entries(path)[::-1]


def _reachable(path: Path) -> Path:
    try:
        path.stat()
    except PermissionError as error:
        raise _unreadable(path, error) from error
    except OSError as error:
        if path.is_symlink():  # anything else was removed since it was listed
            raise VoxmixError(f"{path}: is a link that leads nowhere. Restore its target, or remove it.") from error
    return path


def _unreadable(path: Path, error: OSError) -> VoxmixError:
    return VoxmixError(f"{path}: cannot be read ({error.strerror}). Get the right to read it, or move it away.")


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
