"""The config that a run is built from, and the graph of references between its ids.

MONAI hands a component only its own arguments. The settings therefore find the whole config on the call stack, once,
and everything else takes it from them.
"""

import copy
import inspect
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import VoxmixError
from .readers import literal

CONFIG_FORMAT = 1
PLAN = "voxmix.transforms.plan.Plan"
Config = dict[str, Any]


def package() -> Config:
    """The component that every other of ours needs first, since it makes a packed bundle's copy importable."""
    stated = {"version": __version__, "config_format": CONFIG_FORMAT}
    return {"_target_": "voxmix.bundle.guard.require", "_requires_": "@initialize", **stated}


def plan_component(plan: Mapping[str, Any]) -> Config:
    return {"_target_": PLAN, "_requires_": "@package", **literal(dict(plan))}


def without_modules(network: Config, names: list[str]) -> Config:
    return {"_target_": "voxmix.nets.remove_modules", "_requires_": "@package", "network": network, "names": names}


def from_preset(name: str) -> str:
    """What a top-level setting holds until it is given, so that ``@name`` has the preset's value."""
    return f"$@settings.{name}"


def or_muon(optimiser: str) -> str:
    """The ``_target_`` of one of torch's optimisers, unless the setting ``muon`` is on."""
    return f"$'voxmix.training.step.Muon' if @settings.muon else 'torch.optim.{optimiser}'"


def walk(node: Any) -> Iterator[Any]:
    """``node`` and all that is in it."""
    yield node
    for child in node.values() if isinstance(node, Mapping) else node if isinstance(node, list) else ():
        yield from walk(child)


def is_dynamic(node: Any) -> bool:
    return isinstance(node, str) and node.startswith(("@", "$"))


def references(node: Any) -> list[str]:
    """The ids that ``node`` refers to."""
    texts = (text.replace("::", "#") for text in walk(node) if is_dynamic(text))
    return [name for text in texts for name in re.findall(r"@(\w+(?:#\w+)*)", text)]


def needs_package(arguments: Any) -> bool:
    """Whether a component of ours must require ``package`` itself, since it refers to no id that does."""
    return not {"settings", "plan", "cases", "network"} & {*references(arguments)}


def part(config: Any, name: str) -> Any:
    """What is written at an id, or ``None``."""
    for key in name.split("#"):
        if isinstance(config, list):
            config = dict(enumerate(config)).get(int(key) if key.isdigit() else -1)
        else:
            config = config.get(key) if isinstance(config, Mapping) else None
    return config


def needed(config: Config, roots: Iterable[str], stop: Collection[str] = ()) -> Config:
    """What is written at ``roots`` and at every id that they need, short of the ids in ``stop`` and those in them."""
    found, wanted = {}, list(roots)
    while wanted:
        name = wanted.pop()
        if name in found or {name, name.partition("#")[0]} & {*stop}:
            continue
        if (node := part(config, name)) is not None:
            if isinstance(node, Mapping):
                node = {key: one for key, one in node.items() if f"{name}#{key}" not in stop}
            found[name] = node
            wanted += references(node)
    return found


def as_json(value: Any) -> Any:
    """``value`` in JSON's types, or ``None`` if it is an object that JSON cannot hold."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return None


class RunConfig:
    """A ``ConfigParser`` at work.

    Attributes:
        folder: the bundle that its file is in, or else the working directory.
        building: the id of the component that was being built when it was found.
        observers: handlers that a program wants on the trainer, without their being part of the run's description.
    """

    def __init__(self, parser: Any, folder: Path = Path(), building: str = "") -> None:
        self.parser, self.folder, self.building = parser, folder, building
        self.observers: list[Any] = []

    @classmethod
    def find(cls) -> "RunConfig | None":
        """The config whose parser is resolving the current expression, if there is one."""
        callers: dict[str, Any] = {}
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
            callers = {kind.__name__: owner for kind in type(owner).__mro__} | callers
        if (parser := callers.get("ConfigParser")) is None:
            return None
        folder, workflow = Path(), callers.get("ConfigWorkflow")
        if workflow and workflow.parser is parser and Path(workflow.config_root_path).absolute().name == "configs":
            folder = Path(workflow.config_root_path).absolute().parent
        elif operator := callers.get("MonaiBundleInferenceOperator"):  # MONAI Deploy sets no bundle_root
            given = Path(operator.bundle_path)
            folder = given if given.is_dir() else given.absolute().parent.parent
        return cls(parser, folder, getattr(callers.get("ConfigItem"), "id", ""))

    @property
    def written(self) -> Config:
        """A copy of the config as written, with overlays and overrides applied and without the metadata."""
        return _copy({key: value for key, value in self.parser.get().items() if key != "_meta_"})

    def get(self, name: str) -> Any:
        """What an id gives. It is built if it has not been."""
        return self.parser.get_parsed_content(name)

    def publish(self, values: Mapping[str, Any]) -> None:
        """Make ids give these values, whatever is written there."""
        self.parser.ref_resolver.resolved_content.update(values)

    def sibling(self, values: Mapping[str, Any]) -> "RunConfig":
        """The same config, with nothing built yet but these values."""
        other = RunConfig(type(self.parser)(self.written), self.folder)
        other.parser.parse()
        other.publish(values)
        return other

    def describe(self, thing: Any) -> str:
        """A built component as a call, with the values that it really got. Arguments that are objects are left out."""
        resolver = self.parser.ref_resolver
        made = reversed(resolver.resolved_content.items())  # a function that passes a thing on did not make it
        built = {id(one): resolver.items[name].get_config() for name, one in made
                 if isinstance(part(getattr(resolver.items.get(name), "config", None), "_target_"), str)}  # fmt: skip

        def text(value: Any) -> str:
            if value is None or isinstance(value, bool | int | float | str):
                shown = f"{value:.6g}" if isinstance(value, float) else str(value)
                return "…" if re.search(r"[/\\]", shown) else shown  # a path stays out of what is shared
            if inspect.isclass(value) or inspect.isfunction(value):
                return value.__name__
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(text, value))}]"
            if (node := built.get(id(value))) is None or node["_target_"].startswith(_NOT_DESCRIBED):
                return ""
            arguments = [f"{key}={shown}" for key, one in node.items() if key[0] != "_" and (shown := text(one))]
            return node["_target_"].rpartition(".")[2] + (f"({', '.join(arguments)})" if arguments else "")

        return text(thing) or type(thing).__name__


_NOT_DESCRIBED = (PLAN, "voxmix.bundle.settings", "voxmix.training.schedule.Budget")


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list | tuple) else copy.copy(value)


def current() -> RunConfig:
    if (found := RunConfig.find()) is None:
        raise VoxmixError("this step runs only from a bundle's config. Use 'monai.bundle.run' or 'voxmix'.")
    return found


# For components that are given no settings.
def parser() -> Any:
    return current().parser


def config() -> Config:
    return current().written


def own_folder() -> Path:
    return found.folder if (found := RunConfig.find()) else Path()


_WIDTH = 120


def config_text(node: Any, indent: int = 0, taken: int = 0) -> str:
    """``taken`` is the length of the key before ``node``."""
    flat, pad = json.dumps(node), " " * (indent + 2)
    if indent and (indent + taken + len(flat) < _WIDTH or not isinstance(node, dict | list)):
        return flat
    keys = [f"{json.dumps(str(key))}: " for key in node] if isinstance(node, dict) else [""] * len(node)
    values = list(node.values() if isinstance(node, dict) else node)
    lines: list[str] = []
    # At the top and in a section, each id has its own line. A component's arguments share theirs.
    packs = indent > 2 or (indent and isinstance(node, dict) and "_target_" in node)
    for key, value in zip(keys, values, strict=True):
        entry = key + config_text(value, indent + 2, len(key))
        if (
            packs
            and lines
            and '"_target_"' not in entry
            and "{" not in lines[-1]
            and len(lines[-1] + entry) < _WIDTH - 2
        ):
            lines[-1] += f", {entry}"
        else:
            lines.append(pad + entry)
    return flat[0] + "\n" + ",\n".join(lines) + "\n" + " " * indent + flat[-1] + "\n" * (not indent)
