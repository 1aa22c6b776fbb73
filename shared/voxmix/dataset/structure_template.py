"""A clinic's template: what a structure set and its organs are called in DICOM, and how they look."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..errors import VoxmixError, some, unknown
from ..util.console import say
from ..util.files import read_yaml
from ..util.names import name_key
from ..util.standard_names import STANDARD_ORGANS, Appearance, organ_key, standard_organ, usual_kind

_COLOURS = ((230, 25, 75), (60, 180, 75), (0, 130, 200), (245, 130, 48), (145, 30, 180), (70, 240, 240), (240, 50, 230))
#: DICOM's interpreted types that a volume can have.
_KINDS = (
    *("ORGAN", "GTV", "CTV", "PTV", "EXTERNAL", "AVOIDANCE", "CAVITY", "CONTRAST_AGENT", "CONTROL", "BOLUS"),
    *("SUPPORT", "FIXATION", "MARKER", "TREATED_VOLUME", "IRRAD_VOLUME", "DOSE_REGION"),
)
_EXAMPLE = "Under 'organs:', indent one organ a line, as in 'spinal_cord: {name: SpinalCord_AI, colour: lime}'."


def fitted(text: str, most: int) -> str:
    """What DICOM can hold of ``text`` in a field of ``most`` bytes."""
    allowed = "".join(sign if sign.isprintable() and sign != "\\" else " " for sign in text)
    return allowed.encode()[:most].decode(errors="ignore").strip()


def _text(most: int) -> BeforeValidator:
    def read(given: Any) -> str:
        text = " ".join(given.split()) if isinstance(given, str) else ""
        if not text or fitted(text, most) != text or re.match("[\u2018\u201c\u201e]", text):
            raise ValueError(
                f"1 to {most} characters, where one beyond ASCII counts 2 or 3 times, and have no \\ or curly quotes"
            )
        return text

    return BeforeValidator(read)


def _joined(given: Any) -> str:
    return " ".join((" ".join(map(str, given)) if isinstance(given, list) else str(given)).split())


def _colour(given: Any) -> tuple[int, ...]:
    from matplotlib.colors import CSS4_COLORS

    text = _joined(given)
    if digits := re.fullmatch("#([0-9a-fA-F]{6})", str(CSS4_COLORS.get(text.lower().replace(" ", ""), text))):
        return tuple(bytes.fromhex(digits[1]))
    numbers = re.fullmatch(r"\(?(\d{1,3})[,;\\ ]+(\d{1,3})[,;\\ ]+(\d{1,3})\)?", text)
    if not numbers or max(rgb := tuple(map(int, numbers.groups()))) > 255:
        raise ValueError("a name such as lime, [0, 255, 0], or '#00ff00' in quotation marks")
    return rgb


def _kind(given: Any) -> str:
    if (kind := _joined(given).upper().replace(" ", "_")) not in _KINDS:
        raise ValueError(f"one of {', '.join(_KINDS)}")
    return kind


def _code(given: Any) -> tuple[str, ...]:
    parts = re.fullmatch(r"((?!\d+\b)\w{1,16})[ :,]+([\w.-]{1,16})[ ,]+(.+)", _joined(given), re.ASCII)
    if not parts or fitted(parts[3], 64) != parts[3]:
        raise ValueError("a scheme, a value and its meaning, as in 'SCT 2748008 Spinal cord'")
    return parts.groups()


class _Typed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        """Text alone is an organ's name, and nothing leaves it as it is."""
        if isinstance(given, str):
            return {"name": given} if given else {}
        if isinstance(given, dict):
            return {key.strip().lower().replace("color", "colour"): value for key, value in given.items()}
        return given


class _Entry(_Typed):
    """What replaces the fields of an organ's usual :class:`Appearance`."""

    name: Annotated[str, _text(64)] = ""
    colour: Annotated[tuple[int, ...], BeforeValidator(_colour)] = ()
    kind: Annotated[str, BeforeValidator(_kind), Field(alias="type")] = ""
    code: Annotated[tuple[str, ...], BeforeValidator(_code)] = ()


class Template(_Typed):
    """The structure set's ``label``, the ``model`` that drew it with its ``version``, and the ``organs``."""

    label: Annotated[str, _text(16)] = "voxmix AUTO"
    model: Annotated[str, _text(64)] = ""
    version: Annotated[str, _text(16)] = ""
    organs: dict[str, _Entry] = {}

    @classmethod
    def read(cls, path: Path) -> "Template":
        content = read_yaml(path, yaml.BaseLoader)
        if not (content and isinstance(content, dict)):
            raise VoxmixError(f"{path}: holds no template. {_EXAMPLE}")
        try:
            template = cls.model_validate(content)
        except ValidationError as error:
            fault = error.errors()[0]
            *within, key = fault["loc"]
            where = ", ".join(map(str, [path, *within[1:]]))
            if fault["type"] == "value_error":
                said = f"the {key} is {fault['input']!r}. It must be {fault['ctx']['error']}."
            elif fault["type"] == "extra_forbidden":
                keys = ("name", "colour", "type", "code") if within else cls.model_fields
                said = f"{unknown('key', key, keys)} {_EXAMPLE}"
            else:
                said = f"'{key}' is followed by something else than keys and their values. {_EXAMPLE}"
            raise VoxmixError(f"{where}: {said}") from None
        for names in (template.organs, [entry.name for entry in template.organs.values() if entry.name]):
            counts = Counter(map(name_key, names))
            if repeated := [name for name in names if counts[name_key(name)] > 1]:
                raise VoxmixError(f"{path}: '{repeated[-1]}' is given twice. Keep one.")
        return template

    def check(self, path: Path, labels: Mapping[int, str]) -> None:
        """Refuse a template that does not fit ``labels``. Organs of other models get a warning."""
        used = {self._entry_of(name, labels) for name in labels.values()}
        if unused := [organ for organ in self.organs if organ not in used]:
            if len(unused) == len(self.organs):
                raise VoxmixError(f"{path}: {unknown('organ', unused[0], labels.values())}")
            say(f"warning: {path}: not among the organs, and so not used: {some(unused, 20)}.")
        self.appearances(labels)

    def appearances(self, labels: Mapping[int, str]) -> dict[int, Appearance]:
        """How each label is written: as given here, else by TG-263, else under its own name. Names stay distinct."""
        organs = [standard_organ(name) for name in labels.values()]
        by_value: dict[int, Appearance] = {}
        for (value, name), organ, colour in zip(labels.items(), organs, itertools.cycle(_COLOURS), strict=False):
            entry = self.organs.get(self._entry_of(name, labels), _Entry())
            look = Appearance(fitted(name, 58), colour)
            look = STANDARD_ORGANS[organ] if organ and organs.count(organ) == 1 else look
            kind = usual_kind(name if usual_kind(entry.name) == "ORGAN" else entry.name)
            look = replace(replace(look, kind=kind), **entry.model_dump(exclude_unset=True))
            taken = any(other.name.casefold() == look.name.casefold() for other in by_value.values())
            if taken and any(other.name.casefold() == look.name.casefold() for other in self.organs.values()):
                raise VoxmixError(f"with this template, two organs would be called {look.name}. Rename one in it.")
            by_value[value] = replace(look, name=f"{look.name}_{value}") if taken else look
        return by_value

    def _entry_of(self, name: str, labels: Mapping[int, str]) -> str:
        """The template's key for a label: its very name, or else another of that organ's which no label has."""
        keys = {name_key(organ): organ for organ in self.organs if organ_key(organ) == organ_key(name)}
        free = (organ for key, organ in keys.items() if key not in map(name_key, labels.values()))
        return keys.get(name_key(name)) or next(free, "")
