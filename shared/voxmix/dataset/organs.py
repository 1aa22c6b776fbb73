"""Which structure names stand for which organ: the user's organs file."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from ..errors import VoxmixError
from ..util.files import read_yaml
from ..util.names import plain
from ..util.standard_names import STANDARD_ORGANS, organ_key, standard_organ
from .description import parse_labels
from .structure_template import Template

MAX_NAMES = 1000


@dataclass(frozen=True)
class Organ:
    """An organ and the ``patterns`` of its structures' names. With none, its own name and its standard forms count.

    A template only renames. It may leave a model's organs out, and name those of other models.
    """

    value: int
    name: str
    patterns: tuple[str, ...] = ()
    is_of_template: bool = False

    def matches(self, structure: str) -> bool:
        if self.patterns:
            return any(fnmatchcase(_key(structure), _key(pattern).replace("[", "[[]")) for pattern in self.patterns)
        return organ_key(structure) == organ_key(self.name)


def _key(name: str) -> str:
    """A name without its case and spacing. A leading ``_`` and the minus of ``PTV-5`` mean something, and stay."""
    folded = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"(?<!^)_|-(?=[^\W\d])", "", folded)


def read_organs(path: Path) -> list[Organ]:
    """Read lines such as ``rectum: [Rectum, Retto*]``. A template serves too, with the names that it exports."""
    example = "Write one organ a line, as in 'rectum: [Rectum, Retto*]'."
    content = read_yaml(path, yaml.BaseLoader)
    is_template = isinstance(content, dict) and any(
        plain(key) == "organs" and type(content[key]) is dict for key in content
    )
    if is_template:
        content = {organ: [entry.name] for organ, entry in Template.read(path).organs.items()}
    if not isinstance(content, Mapping) or not content:
        raise VoxmixError(f"{path}: holds no organs. {example}")
    names = parse_labels({str(value): name for value, name in enumerate(content, start=1)}, path)
    organs: list[Organ] = []
    for (value, name), given in zip(names.items(), content.values(), strict=True):
        if re.search(r"[;,|]", name) or not plain(name) or name.isdigit() or not name.isprintable():
            raise VoxmixError(f"{path}: {name!r} is no name for an organ. {example}")
        if any(plain(name) == plain(other.name) for other in organs):
            raise VoxmixError(f"{path}: '{name}' is given twice. Keep one.")
        entries = re.split(",", given) if isinstance(given, str) else given
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise VoxmixError(f"{path}: '{name}' is not followed by a list of names. {example}")
        if len(entries) > MAX_NAMES:
            raise VoxmixError(f"{path}: '{name}' has over {MAX_NAMES} names. Use wildcards.")
        if curly := [entry for entry in entries if re.match("\\s*[\u2018\u201c\u201e]", entry)]:
            raise VoxmixError(f"{path}: {curly[0].strip()} is in curly quotation marks. Use straight ones.")
        parts = (part.strip() for entry in entries for part in (entry, *re.split(r"[;|]", entry)))
        organs.append(Organ(value, name, tuple(dict.fromkeys(filter(None, parts))), is_template))
    return organs


def draft_organs(structures: Iterable[str]) -> dict[str, list[str]]:
    """The standard organs among some structure names, each with the spellings that occur."""
    names = sorted({_key(name): name for name in sorted(structures, reverse=True)}.values())
    by_organ = {organ: [name for name in names if standard_organ(name) == organ] for organ in STANDARD_ORGANS}
    return {organ: spellings for organ, spellings in by_organ.items() if spellings}


def organs_text(draft: Mapping[str, Sequence[str]]) -> str:
    header = "# One organ a line, in order of label value. Where structures overlap, the earlier organ wins.\n"
    header += "# Names match in any letter case and spacing, and * and ? are wildcards: rectum: [Rectum, Retto*]\n"
    lines = yaml.safe_dump(dict(draft), sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    return header + (lines if draft else "")
