"""A config as the user asks for it, and the workflow that builds its parts."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from ..errors import VoxmixError
from .readers import path
from .settings import ARCHITECTURE, SETTINGS, SPECIAL, is_null
from .tree import Tree, as_json, checksums, copied, is_dynamic, main_ids, needed, part, references, target, walk

#: The checksums themselves, and the other names of ``run``, whose macros MONAI expands.
_NOT_COMPARED = ("checksums", "training", "inference", "evaluation")


@dataclass(frozen=True)
class Config:
    """A bundle's config files with the overlays and flags applied. It is plain data, and builds nothing.

    Attributes:
        folder: the bundle that the first file is in, or else the working directory.
        overridden: the ids that a flag or an overlay has set; ``None`` if the launcher does not tell.
    """

    tree: Tree
    folder: Path = Path()
    overridden: frozenset[str] | None = frozenset()

    @classmethod
    def of(cls, parser: ConfigParser, folder: Path, overridden: frozenset[str] | None) -> "Config":
        """What ``parser`` holds. It must have expanded its macros."""
        return cls(copied({key: node for key, node in parser.get().items() if key != "_meta_"}), folder, overridden)

    def override(self, **values: Any) -> "Config":
        overridden = None if self.overridden is None else self.overridden | values.keys()
        return replace(self, tree=self.tree | values, overridden=overridden)

    @property
    def bundle_root(self) -> Path:
        root = path(self.value("bundle_root"))
        return self.folder if root == Path() else root

    @property
    def trained(self) -> bool:
        return bool(self.tree.get("trained"))

    @cached_property
    def shipped(self) -> dict[str, str]:
        """Each id that the bundle came with, and the checksum that it had then."""
        if not isinstance(listed := self.tree.get("checksums"), Mapping):
            raise VoxmixError("the config has no 'checksums', which tell your changes from its defaults. Restore them.")
        return {name: value for name, value in listed.items() if name != "_desc_"}

    @cached_property
    def changed(self) -> list[str]:
        """The ids that the user has added, or that hold something else than the bundle came with."""
        now = checksums(self.tree, dict.fromkeys([*main_ids(self.tree), *self.shipped]))
        return [name for name in now if now[name] != self.shipped.get(name) and name not in _NOT_COMPARED]

    @cached_property
    def parts(self) -> Tree:
        """The ids that the engines are built from, apart from the settings and the place of the run."""
        local = ("package", "workflow", "recipe", "bundle_root", "device", "parallel_network")
        return needed(self.tree, ("train#trainer", "validate#evaluator", "evaluator"), {*self.setting_names, *local})

    @property
    def has_changed_parts(self) -> bool:
        return bool(self.parts.keys() & self.changed)

    @cached_property
    def setting_names(self) -> list[str]:
        """The ids that are settings. A name that only other bundles have is free for an id of the user's own."""
        free = {*ARCHITECTURE, *SPECIAL} & {*references(self.tree)} - self.shipped.keys()
        return [name for name in SETTINGS if name in self.tree and name not in free]

    @cached_property
    def given(self) -> frozenset[str]:
        """The settings that the user has set. They win over every preset."""
        touched = {*self.changed, *(self.overridden or ())}
        return frozenset(name for name in self.setting_names if name in touched and not is_null(self.tree[name]))

    def value(self, name: str, known: Mapping[str, Any] | None = None) -> Any:
        """What is written at an id, with its references and expressions worked out from the ``known`` ids."""
        node = part(self.tree, name)
        is_plain = not any(is_dynamic(child) or target(child) for child in walk(node))
        return node if is_plain else self.start(known).get(name)

    def start(self, known: Mapping[str, Any] | None = None) -> "Workflow":
        """A new workflow, in which nothing is built yet and the ``known`` ids give these values."""
        parser = ConfigParser(copied(self.tree))
        parser.parse()
        workflow = Workflow(parser, self)
        workflow.provide(known or {})
        return workflow


class Workflow:
    """A config with the parser that builds it. Only the functions that run a whole job get it; parts get values."""

    def __init__(self, parser: ConfigParser, config: Config) -> None:
        self.config, self._parser = config, parser
        self._built = parser.ref_resolver.resolved_content
        self._built["workflow"] = self

    def get(self, name: str) -> Any:
        """What an id gives. It is built once."""
        return self._parser.get_parsed_content(name)

    def is_built(self, name: str) -> bool:
        return name in self._built

    def provide(self, values: Mapping[str, Any]) -> None:
        """Make ``@name`` give these values, for all that is built from here on."""
        self._built.update(values)

    def rebuild(self, name: str, **arguments: Any) -> Any:
        """Another instance of a component that has been built, with some other arguments."""
        return self._parser.ref_resolver.get_item(name).instantiate(**arguments)

    def arguments(self, name: str) -> dict[str, Any]:
        """The arguments that a component was built with."""
        return self._parser.ref_resolver.get_item(name, resolve=True).resolve_args()

    def run(self, job: Callable[["Workflow"], Any]) -> Any:
        """Go through the steps of ``run``, with ``job`` in place of voxmix's own step. Returns its result."""
        self.get("package")
        result = None
        for index, step in enumerate(self.config.tree["run"]):
            if target(step).startswith("voxmix.parts."):
                result = job(self)
            else:
                self.get(f"run#{index}")
        return result

    def describe(self, thing: Any) -> str:
        """A built component as a call, with the values that it really got. Arguments that are objects are left out."""
        items, nodes = self._parser.ref_resolver.items, {}
        for name, made in self._built.items():
            node: Any = getattr(items.get(name), "config", None)
            # A function that passes a thing on did not make it.
            if target(node) and not any(argument is made for argument in node.values()):
                nodes[id(made)] = node

        def text(value: Any) -> str:
            if value is None or isinstance(value, bool | int | float | str):
                shown = f"{value:.6g}" if isinstance(value, float) else str(value)
                return "…" if re.search(r"[/\\]", shown) else shown  # a path stays out of what is shared
            if inspect.isclass(value) or inspect.isfunction(value):
                return value.__name__
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(text, value))}]"
            node = nodes.get(id(value))
            if node is None or value is self._built.get("plan"):
                return ""
            arguments = [f"{key}={shown}" for key, given in node.items() if key[0] != "_" and (shown := text(given))]
            return target(node).rpartition(".")[2] + (f"({', '.join(arguments)})" if arguments else "")

        return text(thing) or type(thing).__name__


def as_ids(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checked settings as ``@name`` gives them. Paths stay the text that was written, which configs append to."""
    return {name: value for name, value in values.items() if as_json(value) is not None}
