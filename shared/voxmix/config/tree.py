"""A config as plain data: finding its parts and their references, taking checksums, and writing it as JSON."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ..util.files import digest

Tree = dict[str, Any]
#: Their entries count as ids of their own, such as ``train#preprocessing``.
SECTIONS = ("train", "validate")
#: Handlers whose names contain one of these only watch a run.
_OBSERVERS = ("MLFlow", "TensorBoard", "ClearML", "StatsHandler", "LogfileHandler", "MetricsSaver", "CheckpointSaver")
_WIDTH = 120


def literal(value: Any) -> Any:
    """Protect users' text from MONAI's parser, which would take ``$``, ``@``, ``%`` and ``#`` for its own syntax."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    if isinstance(value, str) and re.search(r"^[$@%]|#|::", value):
        return "$" + re.sub(r"[@%#]", lambda sign: f"\\x{ord(sign[0]):02x}", repr(value))
    return value


def walk(node: Any) -> Iterator[Any]:
    """``node`` and all that is in it."""
    yield node
    for child in node.values() if isinstance(node, Mapping) else node if isinstance(node, list) else ():
        yield from walk(child)


def copied(node: Any) -> Any:
    """A copy of the dictionaries and lists, with ids spelt with ``#``. MONAI's parser respells them with ``::``."""
    if isinstance(node, Mapping):
        return {key: copied(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return [copied(child) for child in node]
    return re.sub(r"@\w+(::\w+)+", lambda name: name[0].replace("::", "#"), node) if is_dynamic(node) else node


def is_dynamic(node: Any) -> bool:
    """Whether ``node`` is a reference or an expression."""
    return isinstance(node, str) and node.startswith(("@", "$"))


def references(node: Any) -> list[str]:
    """The ids that ``node`` refers to."""
    texts = (text.replace("::", "#") for text in walk(node) if is_dynamic(text))
    return [name for text in texts for name in re.findall(r"@(\w+(?:#\w+)*)", text)]


def part(node: Any, name: str) -> Any:
    """What is written at an id, or ``None``."""
    for key in name.split("#"):
        if isinstance(node, list):
            node = dict(enumerate(node)).get(int(key) if key.isdigit() else -1)
        else:
            node = node.get(key) if isinstance(node, Mapping) else None
    return node


def target(node: Any) -> str:
    """The ``_target_`` of a component; empty for anything else."""
    return str(part(node, "_target_") or "")


def main_ids(tree: Tree) -> list[str]:
    """The top-level ids, with the entries of each section in place of the section."""
    names = []
    for name, node in tree.items():
        is_section = name in SECTIONS and isinstance(node, Mapping)
        names += [f"{name}#{key}" for key in node] if is_section else [str(name)]
    return [name for name in names if not name.endswith("_desc_")]


def needed(tree: Tree, roots: Iterable[str], stop: Collection[str] = ()) -> Tree:
    """The content of ``roots`` and of every main id that they refer to in turn, short of the ids in ``stop``."""
    parts: Tree = {}
    wanted = list(roots)
    while wanted:
        keys = wanted.pop().split("#")
        name = "#".join(keys[: 2 if keys[0] in SECTIONS else 1])
        if not (name in parts or name in stop or keys[0] in stop) and part(tree, name) is not None:
            parts[name] = content(tree, name)
            wanted += references(parts[name])
    return parts


def content(tree: Tree, name: str) -> Any:
    """What an id says about a run: all but descriptions, data lists and the handlers that only watch."""
    node = part(tree, name)
    if name.endswith("dataset") and isinstance(node, Mapping):
        node = {key: value for key, value in node.items() if key != "data"}
    if name.endswith("handlers") and isinstance(node, list):
        node = [handler for handler in node if not any(kind in target(handler) for kind in _OBSERVERS)]
    return _without_descriptions(node)


def _without_descriptions(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {str(key): _without_descriptions(child) for key, child in node.items() if key != "_desc_"}
    return list(map(_without_descriptions, node)) if isinstance(node, list) else node


def checksum(node: Any) -> str:
    return digest(json.dumps(node, sort_keys=True, default=str).replace("::", "#"))[:6]


def checksums(tree: Tree, names: Iterable[str]) -> dict[str, str]:
    return {name: checksum(content(tree, name)) for name in names}


def as_json(value: Any) -> Any:
    """``value`` in JSON's types, or ``None`` if it is an object that JSON cannot hold."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return None


def config_text(tree: Tree) -> str:
    """JSON that reads well: what fits on a line stays on it."""
    return _text(json.loads(json.dumps(tree, default=str)), 0, "") + "\n"


def _text(node: Any, indent: int, label: str) -> str:
    flat = json.dumps(node)
    is_described = isinstance(node, dict) and "_desc_" in node
    if not isinstance(node, dict | list) or (indent and indent + len(label + flat) < _WIDTH and not is_described):
        return label + flat
    # At the top and in a section, each id has its own line. A component's arguments share theirs.
    shares_lines = indent > 2 or bool(target(node)) or "checksums" in label
    entries = [(f"{json.dumps(key)}: ", child) for key, child in node.items()] if isinstance(node, dict) else []
    lines: list[str] = []
    for key, child in entries or [("", child) for child in node]:
        entry = _text(child, indent + 2, key)
        is_plain = lines and not re.search(r'\{|"_desc_"', lines[-1] + entry)
        if shares_lines and is_plain and len(lines[-1] + entry) < _WIDTH - 2:
            lines[-1] += f", {entry}"
        else:
            lines.append(" " * (indent + 2) + entry)
    return label + flat[0] + "\n" + ",\n".join(lines) + "\n" + " " * indent + flat[-1]
