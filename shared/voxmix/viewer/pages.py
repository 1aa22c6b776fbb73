"""A viewer's folder: ``index.html``, which holds the script and lists the cases, and a file for each under ``cases/``.

A case's file is a script too, because a browser lets a page on disk read nothing else.
"""

import base64
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlencode

from ..report.page import write_page
from ..util.files import digest, write_text
from .data import View, encode

VIEWER_FORMAT = 1
FOLDER, INDEX, CASES = "viewer", "index.html", "cases"
#: A report's viewer has at most this many cases. It takes no further one once it has this many bytes.
MOST_CASES, MOST_BYTES = 100, 200 * 10**6


@dataclass(frozen=True)
class Entry:
    """A written case.

    Attributes:
        key: a digest of the case and its contours. The browser keeps the ratings under it, so new contours have none.
        contours, size: the number of its contours, and of its file's bytes.
    """

    case: str
    file: str
    key: str
    contours: int
    size: int


def case_file(folder: Path, case: str) -> Path:
    return folder / CASES / f"{digest(case)[:16]}.js"


def write_case(folder: Path, view: View) -> Entry:
    content, file = encode(view), case_file(Path(), view.case).as_posix()
    text = f"receiveCase({json.dumps({'format': VIEWER_FORMAT, 'file': file, **content})});\n"
    write_text(folder / file, text)
    return Entry(view.case, file, digest(view.case, content["contours"]), len(content["contours"]), len(text))


def write_index(folder: Path, entries: Sequence[Entry], title: str, blinding: str = "") -> None:
    """``blinding`` is the code of the key to the sets' names, if they are hidden."""
    scripts = sorted(Path(__file__).with_name("script").glob("*.js"))
    imports = {
        f"viewer/{path.name}": f"data:text/javascript;base64,{base64.b64encode(path.read_bytes()).decode()}"
        for path in scripts
    }
    listing = {"format": VIEWER_FORMAT, "blinding": blinding, "cases": list(map(asdict, entries))}
    write_page(folder / INDEX, "viewer.html", title=title, imports={"imports": imports}, listing=listing)


def within_limits(entries: Iterable[Entry]) -> list[Entry]:
    """The first of ``entries`` that a report has room for. No further one is asked for."""
    taken: list[Entry] = []
    for entry in entries:
        taken.append(entry)
        if len(taken) == MOST_CASES or sum(entry.size for entry in taken) >= MOST_BYTES:
            break
    return taken


def link(case: str, organ: str = "", number: int | None = None, folder: str = FOLDER, only: str = "") -> str:
    """A report's link to a case: at the slice of that ``number``, or else where the sets differ most in ``organ``.

    ``only`` names the one set to show beside the reference.
    """
    place = {"case": case, "organ": organ, "slice": number, "set": only}
    query = urlencode({name: value for name, value in place.items() if value not in ("", None)}, errors="replace")
    return f"{folder}/{INDEX}#{query}"
