"""The one way in which folders are listed and walked. What cannot be read is an error, and never an empty folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import VoxmixError

#: Folders that operating systems make, often unreadable, at the top of a disk or an archive.
_SYSTEM = ("lost+found", "System Volume Information", "$RECYCLE.BIN", "__MACOSX")


def entries(folder: Path) -> list[Path]:
    """What a folder holds, sorted and without what is hidden. A file or a missing path holds nothing."""
    try:
        with os.scandir(folder) as found:
            names = sorted(entry.name for entry in found)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise _unreadable(folder, error) from error
    return [folder / name for name in names if name[0] != "." and name not in _SYSTEM]


def child(folder: Path, *names: str) -> Path | None:
    """The first of ``names`` that is in ``folder``, in any letter case."""
    found = {entry.name.lower(): entry for entry in entries(folder)}
    return next((_reachable(found[name.lower()]) for name in names if name.lower() in found), None)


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
