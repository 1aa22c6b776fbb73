"""What a row of the table of settings declares."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, Flag, auto
from typing import Any, Generic, TypeVar

from .parsing import path

T = TypeVar("T")


class Affects(Flag):
    """What changes with a setting. Other patches give other weights."""

    NOTHING = 0
    WEIGHTS = 1
    PATCHES = 3
    PREDICTION = 4


class Group(Enum):
    """Where a setting stands. All but ``RUN`` and ``OUTPUT`` take their defaults from the preset."""

    RUN = auto()
    RECIPE = auto()
    ARCHITECTURE = auto()
    PREDICTION = auto()
    SPECIAL = auto()  # only some bundles have it, and their rows give its default
    OUTPUT = auto()  # only inference.json has it


@dataclass
class Setting(Generic[T]):
    """One row. As an attribute of the table it gives the setting's checked value.

    Attributes:
        default, cpu: its value in the ``thesis`` preset, and in the ``cpu`` preset if that has another.
        since: the release that added it, and the value that does what earlier ones did.
        equal: whether it must be the same in all arms of a study.
        not_in_study: why a study cannot take it at all, and what to do instead.
        local: whether it says where or how this one run took place, so that the trained bundle forgets it.
        at_end: whether it acts only once training has ended, so that a resumed run may change it.
        optional: whether a study's value for all arms passes over the bundles that lack it.
        to_encoder: whether a study hands an arm's value on to its self-supervised pretraining.
    """

    read: Callable[[Any], T]
    help: str
    group: Group = Group.RECIPE
    affects: Affects = Affects.WEIGHTS
    default: Any = None
    _: KW_ONLY
    cpu: Any = None
    since: tuple[str, Any] | None = None
    equal: bool = False
    not_in_study: str = ""
    local: bool = False
    at_end: bool = False
    optional: bool = False
    to_encoder: bool = False
    name: str = field(default="", init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, settings: Any, owner: type | None = None) -> T:
        if settings is None:
            return self  # type: ignore[return-value]
        return settings.values.get(self.name, self.since and self.since[1])

    @property
    def is_path(self) -> bool:
        return self.read is path
