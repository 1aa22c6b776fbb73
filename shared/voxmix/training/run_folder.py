"""The rules of a run's folder: one run at a time, resume the same run, and overwrite nothing unasked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from ..bundle.catalog import WEIGHTS
from ..bundle.fingerprint import KEPT, in_code, in_request, run_identity
from ..bundle.record import RECORD, read_record
from ..dataset.layouts import is_dataset
from ..dataset.split import SPLITS
from ..errors import VoxmixError, some
from ..migrate.runs import earlier_plans, migrate_fingerprint
from ..planning.recipe import Recipe
from ..util import ranks
from ..util.files import check_writable, clear_partial, write_text
from ..util.outputs import locked
from .checkpoint import BEST, LAST, read_checkpoint

CHECKPOINTS, LOGS = "checkpoints", "logs"
_MARK, _EVENTS = ".voxmix-run", "events.out.tfevents.*"
#: Seconds to wait for the folder: a killed run's loader workers take a few to notice and let go of it.
LOCK_PATIENCE = 8


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Hold the folder, on the first rank. The system releases the lock if the process dies."""
    if ranks.rank() > 0:
        yield
        return
    busy = "another run is using it. Wait for that run, or choose another folder."
    with locked(folder, busy=busy, patience=LOCK_PATIENCE):
        write_text(folder / _MARK, "")
        for part in (CHECKPOINTS, "models", "configs", "docs"):
            clear_partial(folder / part, unused=True)
        yield


def check_target(folder: Path, source: Path, overwrite: bool, keeps_split: bool = False) -> None:
    """Refuse a folder whose own files a trained bundle would replace, unless it is the ``source`` bundle or a run."""
    check_writable(folder)
    if is_dataset(folder):
        raise VoxmixError(f"{folder}: is a data set. Give a new folder for the run.")
    is_run = any((folder / name).is_file() for name in (_MARK, RECORD, Path(CHECKPOINTS, LAST)))
    if not (overwrite or is_run or folder.resolve() == source.resolve()):
        replaced = ("configs", "models", "LICENSE", "docs/README.md", f"{CHECKPOINTS}/{BEST}", f"{LOGS}/{_EVENTS}")
        for name in replaced if keeps_split else (*replaced, SPLITS):
            if file := next(folder.glob(name), None):
                raise VoxmixError(
                    f"{folder}: has a {file.name} of its own, which training would replace. Choose a new folder."
                )


def require_no_single_run(folder: Path, overwrite: bool) -> None:
    """Before an ensemble of folds takes the folder."""
    if overwrite:
        (folder / CHECKPOINTS / LAST).unlink(missing_ok=True)
    elif (folder / CHECKPOINTS / LAST).is_file() or ((folder / WEIGHTS).is_file() and not read_record(folder).folds):
        raise VoxmixError(f"{folder}: holds the run of a single fold. Choose another folder, or pass --overwrite True.")


class RunFolder:
    """The ``output_dir`` of a recipe. Another run in it is an error, unless it is to be overwritten."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.path, self.overwrite = recipe, recipe.settings.output_dir, recipe.settings.overwrite
        self._checkpoint = self.path / CHECKPOINTS / LAST

    @cached_property
    def identity(self) -> dict[str, Any]:
        recipe = self.recipe
        data = recipe.dataset.cases, recipe.surveys, recipe.unlabelled
        return run_identity(recipe.config, recipe.settings, recipe.architecture, recipe.plan, *data)

    @property
    def holds_run(self) -> bool:
        """Whether it holds a run, finished or not, that is not to be overwritten."""
        return not self.overwrite and (self._checkpoint.is_file() or (self.path / WEIGHTS).is_file())

    def stored_identity(self) -> Mapping[str, Any]:
        """That of the run that it holds, if any."""
        if not self.holds_run:
            return {}
        is_unfinished = self._checkpoint.is_file()
        return read_checkpoint(self._checkpoint)["identity"] if is_unfinished else read_record(self.path).identity

    def is_finished(self) -> bool:
        """Whether this very run is complete."""
        if not self.holds_run or self._checkpoint.is_file():
            return False
        record = read_record(self.path)
        self._compare("a finished run", record.identity | {"keep": record.data["kept"]}, "Choose another folder")
        return True

    def resumable(self) -> dict[str, Any] | None:
        """The checkpoint of this very run.

        Its identity lists, under ``KEPT``, the changes of code and config that the run has been carried across.
        """
        try:
            if state := read_checkpoint(self._checkpoint) if self._checkpoint.is_file() else None:
                before = state["identity"] | {"keep": self.identity["keep"]}  # which acts only at the end
                kept = self._compare("an unfinished run", before, "Repeat its settings, choose another folder")
                state["identity"][KEPT] = list(dict.fromkeys([*before.get(KEPT, ()), *kept]))
        except VoxmixError:
            if not self.overwrite:
                raise
            state = None
        if state is None:
            for stale in (self._checkpoint, self.path / CHECKPOINTS / BEST, *(self.path / LOGS).glob(_EVENTS)):
                stale.unlink(missing_ok=True)
        return state

    def is_same_request(self, stored: Mapping[str, Any]) -> bool:
        """Whether a stored identity has this run's data, plan and the settings that shape its training."""
        return not in_request(self._migrated({**stored, "keep": self.identity["keep"]}), self.identity)

    def _migrated(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return migrate_fingerprint(stored, self.identity, earlier_plans(self.recipe.plan, self.recipe.surveys))

    def _compare(self, what: str, before: Mapping[str, Any], remedy: str) -> list[str]:
        """Refuse another run. Returns the changes of code and config that ``keep_old`` lets pass."""
        before = self._migrated(before)
        asked, code = in_request(before, self.identity), in_code(before, self.identity)
        if asked or (code and not self.recipe.settings.keep_old):
            keep = "" if asked else " If that changes no number, --keep_old keeps the run."
            raise VoxmixError(
                f"{self.path}: holds {what} that differs in {some(asked + code, 12)}. "
                f"{remedy}, or pass --overwrite True.{keep}"
            )
        return code
