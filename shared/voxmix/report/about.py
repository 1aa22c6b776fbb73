"""What a report says of its own making: when, from which inputs, and by which command."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ..console import command_line
from ..data.names import plain
from .study.words import printable

_UID = re.compile(r"\d+(\.\d+){4}")


@dataclass(frozen=True)
class About:
    """``command`` is blank if the work was started from Python."""

    date: str
    inputs: Mapping[str, str]
    command: str


def describe(inputs: Mapping[str, Path | str | None], private: Collection[str] = ()) -> About:
    """Describe this run. A part of a path that holds a UID, or one of the ``private`` names and IDs, is hidden."""
    secrets = set(filter(None, map(plain, private)))

    def censored(match: re.Match[str]) -> str:
        words = set(map(plain, re.findall(r"[^\W\d_]+|\d+", match[0]) + re.split(r"[\W_]", match[0])))
        inside = any(secret in words or (len(secret) > 4 and secret in plain(match[0])) for secret in secrets)
        return "HIDDEN" if inside or _UID.search(match[0]) else match[0]

    def shown(word: Path | str) -> str:
        return re.sub(r"[^/\\=]+", censored, str(word))

    command = shlex.join(shown(word) if _names_a_path(word) else word for word in command_line())
    return About(
        datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        {role: printable(shown(given)) for role, given in inputs.items() if given},
        printable(command),
    )


def _names_a_path(word: str) -> bool:
    return "/" in word or any(os.path.lexists(part) for part in (word, word.partition("=")[2]))
