"""One run's orders, and what it leaves in its folder.

The folder's name holds a hash of all that decides the weights, and that of the test's folder in it a hash of all that
decides the scores. So a changed study finds the runs that still hold, and never mistakes an old one for a new one.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..bundle.catalog import WEIGHTS
from ..bundle.record import RECORD
from ..errors import VoxmixError
from ..util.files import read_json, write_json

RUN_FORMAT = 1


def write_stored(path: Path, **content: Any) -> None:
    write_json(path, {"format": RUN_FORMAT, **content})


def read_stored(path: Path) -> dict[str, Any]:
    """What :func:`write_stored` wrote, or nothing if there is no such file."""
    if not path.is_file():
        return {}
    content = read_json(path)
    if not isinstance(content, dict) or content.pop("format", None) != RUN_FORMAT:
        raise VoxmixError(f"{path}: is not in format {RUN_FORMAT}, the one this voxmix reads. Upgrade voxmix.")
    return content


@dataclass(frozen=True, kw_only=True)
class Task:
    """Train ``bundle`` on ``training``, and score it on ``test`` unless it is a pretraining.

    Attributes:
        home: the run's folder.
        test_key: the name of the test's folder in it.
        imports: folders with the user's own modules.
        needs: the ``home`` of the pretraining that must finish first.
        keep_old: whether it may go on from a checkpoint that other code wrote.
        scoring: the hash of the fingerprint under which it is to be tested.
        prediction: the settings with which it is to be tested.
        given: if it trains nothing, what :func:`given.score_given` needs.
        outside: the same, if it is trained here and tested on another data set.
        planned_on, unlabelled_cases, begun_by_0_5: for its ``Request``.
        is_trial: whether it ends after ``steps``, although its recipe is planned for more.
    """

    home: str
    bundle: str
    dataset: str
    changes: Mapping[str, Any]
    steps: int
    training: Sequence[Mapping[str, Any]] = field(repr=False)
    test: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    test_key: str = "pretraining"
    tubular: Sequence[str] = ()
    imports: Sequence[str] = ()
    needs: str | None = None
    keep_old: bool = False
    scoring: str = ""
    prediction: Mapping[str, Any] = field(default_factory=dict)
    given: Mapping[str, Any] = field(default_factory=dict)
    outside: Mapping[str, Any] = field(default_factory=dict)
    planned_on: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    unlabelled_cases: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    begun_by_0_5: bool = False
    is_trial: bool = False

    @property
    def model(self) -> Path:
        return Path(self.home, "model")

    @property
    def progress(self) -> Path:
        return Path(self.home, "progress.json")

    @property
    def folder(self) -> Path:
        return Path(self.home, self.test_key)

    @property
    def orders(self) -> Path:
        return self.folder / "task.json"

    @property
    def result(self) -> Path:
        return self.folder / "result.json"

    @property
    def failure(self) -> Path:
        return self.folder / "failure.json"

    @property
    def trained(self) -> bool:
        return bool(self.given) or (self.model / WEIGHTS).is_file()

    @property
    def done(self) -> bool:
        """A tested run stays done when its weights are deleted. A pretraining is done only while they exist."""
        return self.result.is_file() and (self.trained or (bool(self.test) and (self.model / RECORD).is_file()))

    @property
    def steps_done(self) -> int:
        with suppress(VoxmixError):  # Windows does not open a file while it is being replaced
            return self.steps if self.trained else read_stored(self.progress).get("step", 0)
        return 0

    @property
    def dice(self) -> float | None:
        """The mean over its test cases and organs, once it is done."""
        rows = read_stored(self.result).get("scores", ()) if self.done else ()
        values = [row["dice"] for row in rows if row["dice"] is not None]
        return sum(values) / len(values) if values else None

    @property
    def error(self) -> str:
        return "" if self.done else read_stored(self.failure).get("error", "")

    def fail(self, error: str, traceback: str = "") -> None:
        write_stored(self.failure, error=error, traceback=traceback.splitlines())

    def write(self) -> None:
        """Store the orders for a worker, and forget an earlier failure."""
        write_stored(self.orders, **asdict(self))
        self.failure.unlink(missing_ok=True)
