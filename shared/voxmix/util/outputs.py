"""Output folders: one command at a time, results that are replaced together, and no loss of a person's files.

A command writes its results into a hidden folder, and they change places with the earlier ones only once all are
complete. A hidden manifest for each kind of result holds the digest of every file as it was written.
"""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PureWindowsPath

from filelock import FileLock, Timeout

from ..errors import VoxmixError
from .console import say
from .files import file_digest, on_sigterm, read_json, unwritable, write_json

OUTPUT_FORMAT = 1
_JOURNAL = "moves.json"

#: A file's path before and after it is renamed.
Move = tuple[Path, Path]


@contextmanager
def locked(folder: Path, name: str = "", *, busy: str | None = None, patience: float = 1) -> Iterator[None]:
    """Hold the lock ``name`` in ``folder``. A thread may take it again, and it is released if the process dies.

    Args:
        busy: the error to give if another process still holds it after ``patience`` seconds. Without it, wait.
    """
    is_new = not folder.exists()
    lock = FileLock(folder.resolve() / (f".{name}.lock" if name else ".lock"), is_singleton=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=patience)
    except Timeout:
        if busy:
            raise VoxmixError(f"{folder}: {busy}") from None
        say("Waiting for another command that writes to the same folder.")
        lock.acquire()
    except OSError as error:
        raise unwritable(folder, error) from error
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # whoever waits for it notices, and makes a new file
                Path(lock.lock_file).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):  # something has been written into it
                folder.rmdir()


@contextmanager
def settled(folder: Path, kind: str) -> Iterator[None]:
    """Keep the results of this ``kind`` still while the block reads them. What a killed command left is undone."""
    if not (_workspace(folder, kind).exists() or _manifest(folder, kind).exists()):
        yield
        return
    with locked(folder, kind):
        _undo(folder, kind)
        yield


@contextmanager
def replacing(
    folder: Path,
    kind: str,
    *,
    earlier: Callable[[], Iterable[Path]] = tuple,
    adds: bool = False,
    overwrite: bool = False,
    manifest: bool = True,
) -> Iterator[Path]:
    """Yield an empty folder for new results. If the block succeeds, they replace those of this ``kind`` in ``folder``.

    After an error or a kill the old results remain. Those that are not written again are removed. A file that is in
    the way, and that a person has written or edited, is kept under another name. Other files are not touched.

    Args:
        earlier: lists the results in a folder that has no manifest, as versions before 0.5.0 left it.
        adds: the old results stay, except in a subfolder that is written again.
        overwrite: the user has asked to replace whatever is in the way.
        manifest: whether to leave one. A bundle has none, since ``earlier`` can tell its files by their names.
    """
    staged = _workspace(folder, kind) / "new"
    with locked(folder, kind), on_sigterm(partial(_discard, folder, kind)):
        _discard(folder, kind)
        try:
            staged.mkdir(parents=True)
            yield staged
            _commit(folder, kind, _read_manifest(folder, kind, earlier), adds, overwrite, manifest)
        except OSError as error:
            raise unwritable(folder, error) from error
        except VoxmixError as error:
            error.args = (str(error).replace(str(staged), str(folder)),)
            raise
        finally:
            _discard(folder, kind)


def _workspace(folder: Path, kind: str) -> Path:
    return folder / f".voxmix-{kind}"


def _manifest(folder: Path, kind: str) -> Path:
    return folder / f".voxmix-{kind}.json"


def _read_manifest(folder: Path, kind: str, earlier: Callable[[], Iterable[Path]]) -> dict[str, str]:
    """The digest of each result as it was written, by its path within ``folder``."""
    with suppress(VoxmixError, KeyError, TypeError, AttributeError):
        if (stored := read_json(_manifest(folder, kind)))["format"] == OUTPUT_FORMAT:
            return {name: digest for name, digest in stored["files"].items() if _stays_inside(name)}
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in earlier()}


def _stays_inside(name: str) -> bool:
    path = PureWindowsPath(name)  # which knows both separators
    return not path.anchor and ".." not in path.parts


def _commit(folder: Path, kind: str, old: Mapping[str, str], adds: bool, overwrite: bool, manifest: bool) -> None:
    """Take out all that is old before putting in anything new, so that the two never stand side by side."""
    workspace = _workspace(folder, kind)
    staged = workspace / "new"
    new = {path.relative_to(staged).as_posix(): file_digest(path) for path in staged.rglob("*") if path.is_file()}
    rewritten = {name.partition("/")[0] for name in new}
    kept = {name: digest for name, digest in old.items() if adds and name.partition("/")[0] not in rewritten}
    # A page or a bundle's weights say that the rest is whole, so they are the first to go and the last to come.
    names = sorted(
        {*new, *old} - kept.keys(), key=lambda name: (not name.endswith((".html", ".pt")), name.count("/"), name)
    )
    if not names:
        return
    moves, set_aside, written = [], [], {*old.values(), *new.values()}
    for name in names:
        if not os.path.lexists(path := folder / name):
            continue
        if path.is_file() and ((overwrite and name in new) or file_digest(path) in written):
            moves.append((path, workspace / "old" / name))
        else:
            set_aside.append((path, _free_name(path)))
    moves += set_aside
    if manifest:
        write_json(workspace / "new.json", {"format": OUTPUT_FORMAT, "files": kept | new})
        if (path := _manifest(folder, kind)).exists():
            moves.append((path, workspace / "old.json"))
        moves.append((workspace / "new.json", path))
    moves += [(staged / name, folder / name) for name in reversed(names) if name in new]
    _move_all(folder, workspace / _JOURNAL, moves)
    for subfolder in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # it is not empty
            (folder / subfolder).rmdir()
    for path, aside in set_aside:
        say(f"note: {path} is not as voxmix wrote it, so it is now {aside.name}.")


def _free_name(path: Path) -> Path:
    suffix = "".join(path.suffixes[-2:]) if path.suffix == ".gz" else path.suffix
    names = (f"{path.name.removesuffix(suffix)}.edited-{number}{suffix}" for number in itertools.count(1))
    return next(free for free in map(path.with_name, names) if not os.path.lexists(free))


def _move_all(folder: Path, journal: Path, moves: Sequence[Move]) -> None:
    """The moves count as done once the ``journal`` is gone. Until then :func:`_undo` takes them back."""
    for parent in {target.parent for _, target in moves}:
        parent.mkdir(parents=True, exist_ok=True)
    listed = [[path.relative_to(folder).as_posix() for path in move] for move in moves]
    write_json(journal, {"format": OUTPUT_FORMAT, "moves": listed})
    for source, target in moves:
        try:
            if os.path.lexists(source):  # where letter case is ignored, two names may be one file
                source.rename(target)
        except OSError as error:
            shown = target if source.is_relative_to(journal.parent) else source
            raise VoxmixError(
                f"{shown}: cannot be replaced ({error.strerror}), so the earlier results remain. "
                "Close it in other programs, free some space, or choose another folder."
            ) from error
    journal.unlink()


def _undo(folder: Path, kind: str) -> None:
    if not (journal := _workspace(folder, kind) / _JOURNAL).is_file():
        return
    for source, target in reversed(read_json(journal)["moves"]):
        was_moved = os.path.lexists(folder / target) and not os.path.lexists(folder / source)
        if was_moved and _stays_inside(source) and _stays_inside(target):
            (folder / target).rename(folder / source)
    journal.unlink()


def _discard(folder: Path, kind: str) -> None:
    _undo(folder, kind)
    shutil.rmtree(_workspace(folder, kind), ignore_errors=True)
