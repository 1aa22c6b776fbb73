"""Loading a study file so that each value keeps its line, and validating its sections with pydantic."""

import difflib
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, PlainValidator

from ..config.readers import Reader, flag
from ..errors import VoxmixError, some
from ..util.files import read_text

MAX_CHARACTERS, MAX_VALUES = 100_000, 20_000


@dataclass(frozen=True)
class Entry:
    """One value. ``where`` is its file and line, or the flag that gave it."""

    node: yaml.Node
    source: str
    line: int | None = None

    @classmethod
    def given(cls, value: Any, source: str) -> "Entry":
        """A value from the command line or a program."""
        return cls(yaml.SafeDumper(io.StringIO()).represent_data(json.loads(json.dumps(value, default=str))), source)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_blank(self) -> bool:
        return self.node.tag.endswith(":null")

    def error(self, message: str) -> VoxmixError:
        return VoxmixError(f"{self.source}{f', line {self.line}' if self.line else ''}: {message}")

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Put this entry's place before any refusal from within."""
        try:
            yield
        except VoxmixError as error:
            raise self.error(f"{what}: {error}") from error

    def text(self) -> str:
        """The value as it was typed, so that the site NO is not False and 01 is not 1."""
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.error("one word or number is needed here.")
        return self.node.value.strip()

    def path(self, folder: Path) -> Path:
        return folder / Path(self.text()).expanduser()

    def choice(self, kind: str, valid: Collection[str], given: str | None = None) -> str:
        """The one of ``valid`` that this entry, or the part ``given`` of it, names in any letter case."""
        given = self.text() if given is None else given
        matches = [name for name in valid if _plain(name) == _plain(given)]
        if matches:
            return given if given in matches else matches[0]
        names = {name.casefold(): name for name in valid}
        near = difflib.get_close_matches(given.casefold(), names, n=1)
        guess = f" Did you mean '{names[near[0]]}'?" if near else ""
        choices = f"Choose from: {some(names.values(), 60)}." if names else "There are none to choose from."
        raise self.error(f"unknown {kind} '{given}'.{guess} {choices}")

    def choices(self, kind: str, valid: Collection[str]) -> list[str]:
        return [item.choice(kind, valid) for item in self.items()]

    def value(self) -> Any:
        try:
            return yaml.SafeLoader("").construct_document(self.node)
        except (yaml.YAMLError, ValueError) as error:
            raise self.error("is not a plain value. Put it in quotation marks.") from error

    def read(self, name: str, reader: Reader) -> Any:
        try:
            return reader(self.value())
        except ValueError as error:
            raise self.error(f"{name} is {self.value()!r}. It must be {error}.") from None

    def items(self) -> list["Entry"]:
        """A list's entries. Its brackets may be left out, and semicolons may stand for its commas."""
        if self.is_mapping:
            raise self.error("a list is needed here, such as [a, b].")
        entries = []
        for node in self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]:
            if isinstance(node, yaml.ScalarNode) and not node.style:
                parts = filter(None, map(str.strip, re.split("[,;]", node.value)))
                words = [yaml.ScalarNode("tag:yaml.org,2002:str", part, node.start_mark) for part in parts]
                entries += [self._child(word, node) for word in words]
            else:
                entries.append(self._child(node, node))
        if not entries:
            raise self.error("the list is empty. Fill it in or remove it.")
        return entries

    def pairs(self) -> list[tuple["Entry", "Entry"]]:
        """A mapping's keys and values, with what YAML's ``<<`` merges in."""
        if self.is_blank:
            return []
        if not self.is_mapping:
            raise self.error("'name: value' pairs are needed here, with a space after each colon.")
        written: dict[str, tuple[Entry, Entry]] = {}
        merged: dict[str, tuple[Entry, Entry]] = {}
        for key, node in self.node.value:
            name, entry = self._child(key, key), self._child(node, key)
            if key.tag.endswith(":merge"):
                for other in reversed([entry] if entry.is_mapping else entry.items()):
                    merged |= {_plain(pair[0].text()): pair for pair in other.pairs()}
            elif written.setdefault(_plain(name.text()), (name, entry))[0] is not name:
                raise name.error(f"'{name.text()}' is given twice. Keep one.")
        return list((merged | written).values())

    def fields(self, kind: str, valid: Collection[str]) -> dict[str, "Entry"]:
        """A mapping whose keys must be among ``valid``. A key without a value counts as left out."""
        named = {key.choice(kind, valid): entry for key, entry in self.pairs()}
        return {name: entry for name, entry in named.items() if not entry.is_blank}

    def _child(self, node: yaml.Node, line_of: yaml.Node) -> "Entry":
        return Entry(node, self.source, line_of.start_mark.line + 1 if self.line else None)


class Section(BaseModel, arbitrary_types_allowed=True):
    """A mapping with fixed keys. Each field's validator is given an :class:`Entry`, so a refusal names its line.

    A field that can only be checked against other fields or against the data stays an ``Entry``.
    """


def checked(reader: Reader) -> PlainValidator:
    """One of the settings' readers, as the validator of a section's field."""
    return PlainValidator(lambda entry, info: entry.read(info.field_name, reader))


Text = Annotated[str, PlainValidator(Entry.text)]
Flag = Annotated[bool, checked(flag)]


def read_entries(path: Path) -> Entry:
    """A YAML or JSON file's top level."""
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise VoxmixError(f"{path}: longer than the limit of {MAX_CHARACTERS:,} characters. Is it a study file?")
    try:
        root = yaml.compose(text.replace("\t", " ") if path.suffix.lower() == ".json" else text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "an odd character or nesting")
        raise VoxmixError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: cannot be read ({problem}). "
            "Indent with spaces, close every bracket and quote odd values."
        ) from error
    if not isinstance(root, yaml.MappingNode):
        raise VoxmixError(f"{path}: is not a study file. Write one 'key: value' a line, starting with 'dataset:'.")
    nodes: list[yaml.Node] = [root]
    for node in nodes:  # aliases could otherwise expand without end
        if not isinstance(node, yaml.ScalarNode):
            nodes += [item[1] if isinstance(item, tuple) else item for item in node.value]
        if len(nodes) > MAX_VALUES:
            raise VoxmixError(f"{path}: holds more than the limit of {MAX_VALUES:,} values. Use fewer aliases.")
    return Entry(root, str(path), 1)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())
