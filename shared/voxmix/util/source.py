"""A digest of voxmix's own source code, so that what is cached is made again after the code that made it changes."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from .files import digest

PACKAGE = Path(__file__).parents[1]
_RELATIVE_IMPORT = re.compile(rb"^ *from (\.+)([\w.]*) import ([\w, ]*)", re.M)


@functools.cache
def source_digest(*modules: str) -> str:
    """Covers these modules, such as ``voxmix.transforms.cache``, and all of ours that they import."""
    waiting = [PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py") for module in modules]
    digests: dict[Path, str] = {}
    while waiting:
        if (path := waiting.pop()) not in digests and path.is_file():
            code = path.read_bytes()
            digests[path] = hashlib.sha256(code).hexdigest()
            waiting += _imported(path, code)
    return digest(sorted(digests.values()))


def _imported(path: Path, code: bytes) -> Iterator[Path]:
    for dots, module, names in _RELATIVE_IMPORT.findall(code):
        base = path.parents[len(dots) - 1].joinpath(*module.decode().split("."))
        yield base.with_suffix(".py")
        yield from (base / f"{name.strip()}.py" for name in names.decode().split(","))
