"""Rendering a template as one offline HTML file, and the phrases that all pages share."""

import base64
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from .. import __version__
from ..metrics.table import figure
from ..util.console import command_line
from ..util.files import write_text
from ..util.names import plain

_UID = re.compile(r"\d+(\.\d+){4}")


def printable(text: str, limit: int | None = None) -> str:
    """Text without control characters. Past ``limit`` it loses its middle, since names tend to differ at the ends."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if limit is None or len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def listed(names: Iterable[str], most: int = 9) -> str:
    """Such as "a, b and c", or "a, b and 7 more"."""
    items = list(names)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def at_scales(scales: Iterable[str]) -> str:
    """Such as "with 10 and all training patients", or "when trained on A or A+B"."""
    names = list(dict.fromkeys(scales))
    if all(name.isdigit() or name == "all" for name in names):
        return f"with {listed(names, len(names))} training patient{'s' * (names != ['1'])}"
    return f"when trained on {listed(names, len(names)).replace(' and ', ' or ')}"


@dataclass(frozen=True)
class About:
    """``command`` is blank if the work was started from Python."""

    date: str
    inputs: Mapping[str, str]
    command: str


def censored(path: str, private: Collection[str]) -> str:
    """``path`` with each part hidden that holds a UID, or one of the ``private`` names and IDs."""
    secrets = set(filter(None, map(plain, private)))

    def hidden(match: re.Match[str]) -> str:
        words = set(map(plain, re.findall(r"[^\W\d_]+|\d+", match[0]) + re.split(r"[\W_]", match[0])))
        inside = any(secret in words or (len(secret) > 4 and secret in plain(match[0])) for secret in secrets)
        return "HIDDEN" if inside or _UID.search(match[0]) else match[0]

    return re.sub(r"[^/\\=]+", hidden, path)


def describe(inputs: Mapping[str, Path | str | None], private: Collection[str] = ()) -> About:
    """Describe this run, with its paths :func:`censored`."""

    def shown(word: Path | str) -> str:
        return censored(str(word), private)

    command = shlex.join(
        shown(word) if _names_a_path(word) or word.rpartition("=")[2] in private else word for word in command_line()
    )
    return About(
        datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        {role: printable(shown(given)) for role, given in inputs.items() if given},
        printable(command),
    )


def _names_a_path(word: str) -> bool:
    return "/" in word or any(os.path.lexists(part) for part in (word, word.partition("=")[2]))


def write_page(path: Path, template: str, **content: Any) -> None:
    """Fill a file of ``templates/``. Every value is escaped, so names stay text."""
    write_text(path, _environment().get_template(template).render(version=__version__, **content))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = lambda value, form: figure(value, form).replace("-", "−")
    environment.filters["png"] = lambda data: f"data:image/png;base64,{base64.b64encode(data).decode()}"
    environment.filters["svg"] = lambda text: f"data:image/svg+xml;base64,{base64.b64encode(text.encode()).decode()}"
    return environment
