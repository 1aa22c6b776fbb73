"""The rules of a run's folder: one run at a time, resume the same run, and overwrite nothing unasked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..bundle.catalog import WEIGHTS
from ..dataset.case_folders import find_kits
from ..dataset.split import SPLITS
from ..errors import VoxmixError, some
from ..store.fingerprint import KEPT, in_code, in_request, while_training
from ..store.record import RECORD, read_record
from ..util import ranks
from ..util.files import PARTIAL, check_writable, child
from .checkpoint import BEST, LAST, read_checkpoint

CHECKPOINTS, LOGS = "checkpoints", "logs"
_MARK, _EVENTS = ".voxmix-run", "events.out.tfevents.*"
#: Seconds to wait for the folder: a killed run's loader workers take a few to notice and let go of it.
LOCK_PATIENCE = 8


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder, on the first rank. The system releases the lock if the process dies."""
    if ranks.rank() > 0:
        yield
        return
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()
        lock.acquire(timeout=LOCK_PATIENCE)
    except Timeout:
        raise VoxmixError(f"{folder}: another run is using it. Wait for that run, or choose another folder.") from None
    except OSError as error:
        raise VoxmixError(f"{folder}: cannot be written ({error.strerror}). Choose another folder.") from error
    try:
        for part in (CHECKPOINTS, "models", "configs", "docs"):
            for leftover in (folder / part).glob(f"{PARTIAL}*"):
                leftover.unlink()
        yield
    finally:
        lock.release()


def check_target(folder: Path, source: Path, overwrite: bool, keeps_split: bool = False) -> None:
    """Refuse a folder whose own files a trained bundle would replace, unless it is the ``source`` bundle or a run."""
    check_writable(folder)
    if (
        child(folder, "imagesTr", "labelsTr")
        or (child(folder, "images") and child(folder, "labels"))
        or find_kits(folder)
    ):
        raise VoxmixError(f"{folder}: is a data set. Give a new folder for the run.")
    is_run = any((folder / name).is_file() for name in (_MARK, RECORD, Path(CHECKPOINTS, LAST)))
    if not (overwrite or is_run or folder.resolve() == source.resolve()):
        own = ("configs", "models", "LICENSE", "docs/README.md", f"{CHECKPOINTS}/{BEST}", f"{LOGS}/{_EVENTS}")
        for name in own if keeps_split else (*own, SPLITS):
            if found := next(folder.glob(name), None):
                raise VoxmixError(
                    f"{folder}: has a {found.name} of its own, which training would replace. Choose a new folder."
                )


def require_no_single_run(folder: Path, overwrite: bool) -> None:
    """Before an ensemble of folds takes the folder."""
    if overwrite:
        (folder / CHECKPOINTS / LAST).unlink(missing_ok=True)
    elif (folder / CHECKPOINTS / LAST).is_file() or ((folder / WEIGHTS).is_file() and not read_record(folder).folds):
        raise VoxmixError(f"{folder}: holds the run of a single fold. Choose another folder, or pass --overwrite True.")


def is_finished(folder: Path, identity: Mapping[str, Any], overwrite: bool, keep_old: bool = False) -> bool:
    """Whether this very run is complete. Another complete run is an error, unless it is to be overwritten."""
    if overwrite or (folder / CHECKPOINTS / LAST).is_file() or not (folder / WEIGHTS).is_file():
        return False
    record = read_record(folder)
    before = record.identity | ({"keep": record.data["kept"]} if "keep" in identity else {})
    _require_same(f"{folder}: holds a finished run", before, identity, keep_old, "Choose another folder")
    return True


def resumable(
    folder: Path, identity: Mapping[str, Any], overwrite: bool, keep_old: bool = False
) -> dict[str, Any] | None:
    """The checkpoint of this very run. Another run's is an error, unless it is to be overwritten.

    Its identity lists, under ``KEPT``, the changes of code and config that the run has been carried across.
    """
    path = folder / CHECKPOINTS / LAST
    try:
        if state := read_checkpoint(path) if path.is_file() else None:
            before, now = while_training(state["identity"]), while_training(identity)
            remedy = "Repeat its settings, choose another folder"
            kept = _require_same(f"{folder}: holds an unfinished run", before, now, keep_old, remedy)
            state["identity"][KEPT] = list(dict.fromkeys([*before.get(KEPT, ()), *kept]))
    except VoxmixError:
        if not overwrite:
            raise
        state = None
    if state is None:
        for stale in (path, folder / CHECKPOINTS / BEST, *(folder / LOGS).glob(_EVENTS)):
            stale.unlink(missing_ok=True)
    return state


def _require_same(
    what: str, before: Mapping[str, Any], now: Mapping[str, Any], keep_old: bool, remedy: str
) -> list[str]:
    asked, code = in_request(before, now), in_code(before, now)
    if asked or (code and not keep_old):
        keep = "" if asked else " If that changes no number, --keep_old keeps the run."
        raise VoxmixError(f"{what} that differs in {some(asked + code, 12)}. {remedy}, or pass --overwrite True.{keep}")
    return code
