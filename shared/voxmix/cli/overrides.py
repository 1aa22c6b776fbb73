"""The flags that ``train``, ``predict`` and ``evaluate`` hand on to a bundle's config."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..config.settings import PATHS, SETTINGS
from ..config.tree import literal
from ..errors import VoxmixError


def add_overrides(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    parser.add_argument(
        "--config", metavar="FILE", type=Path, action="append", default=[], help="a YAML or JSON overlay; repeatable"
    )
    lines = [f"  --{name:<22}{SETTINGS[name].help}" for name in names if name not in ("dataset_dir", "output_dir")]
    parser.epilog = "\n".join(["settings, as --name VALUE (any other id of the config works too):", *lines])
    parser.set_defaults(overrides=[])


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Read ``--name value``, ``--name=value`` and a bare ``--name`` as ``python -m monai.bundle`` does."""
    from fire.parser import DefaultParseValue

    overrides: dict[str, Any] = {}
    rest = list(words)
    while rest:
        if not (word := rest.pop(0)).startswith("--"):
            raise VoxmixError(
                f"unexpected argument '{word}'. Put settings last, as --name VALUE, with no space in a list."
            )
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        if not equals:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "True"
        if name in overrides or name in ("bundle_root", "dataset_dir", "output_dir"):
            raise VoxmixError(f"--{name} is given twice. Keep one.")
        overrides[name] = literal(value) if name in PATHS else DefaultParseValue(value)
    return overrides
