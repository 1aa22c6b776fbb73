"""The status file, which tells a script how a prediction went. It needs none of the heavy libraries."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import VoxmixError, user_error
from ..util.files import read_json, write_json

STATUS_FORMAT = "voxmix status 1"


def write_status(
    path: Path, state: str, cases: Sequence[Mapping[str, Any]] = (), notes: Sequence[str] = (), error: str | None = None
) -> None:
    if path.exists() and (path.is_dir() or path.stat().st_size) and not read_status(path):
        raise VoxmixError(f"{path}: exists and is not a status file from voxmix. Give --status another name.")
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    head = {"format": STATUS_FORMAT, "voxmix": __version__, "time": now, "state": state, "error": error}
    write_json(path, head | {"notes": list(notes), "cases": list(cases)})


def read_status(path: Path) -> dict[str, Any]:
    """Its content; nothing if it is no status file."""
    with suppress(VoxmixError):
        if isinstance(content := read_json(path), dict) and content.get("format") == STATUS_FORMAT:
            return content
    return {}


def overall_state(cases: Sequence[Mapping[str, Any]], notes: Sequence[str], error: str | None) -> str:
    states = {case["state"] for case in cases}
    if error or "failed" in states:
        return "failed"
    return "skipped" if states == {"skipped"} else "warnings" if notes or "warnings" in states else "ok"


@contextmanager
def watched(path: Path, scans: Path) -> Iterator[None]:
    """The status is ``running`` during the block, and ``failed`` after any error, so an older one is never misread."""
    write_status(path, "running")
    try:
        yield
    except BaseException as error:
        from .privacy import PathHider

        reached, known = read_status(path), user_error(error)  # an unknown error's text might name a patient
        message = PathHider(scans)(str(known)) if known else f"stopped by {type(error).__name__}."
        write_status(path, "failed", reached.get("cases", ()), reached.get("notes", ()), message)
        raise
