"""Reading one setting as it arrives from a command line, JSON or YAML, where ``false`` and ``1e-4`` may be text.

Each reader returns the value or raises ``ValueError`` with a phrase that says what it accepts.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Reader = Callable[[Any], Any]
T = TypeVar("T")


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("True or False")
    return word in ("true", "yes", "on", "1")


def number(low: float, high: float = math.inf, *, whole: bool = False, above: bool = False) -> Reader:
    limits = f"above {low:g}" if above else f"from {low:g}" + (f" to {high:.10g}" if high < math.inf else " up")

    def read(value: Any) -> float:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            parsed = math.nan
        inside = math.isfinite(parsed) and low <= parsed <= high and not (above and parsed == low)
        if not inside or (whole and not parsed.is_integer()):
            raise ValueError(f"a {'whole ' * whole}number {limits}")
        return int(parsed) if whole else parsed

    return read


def count(low: int, high: float = 10**9) -> Callable[[Any], int]:
    return number(low, high, whole=True)


def real(low: float, high: float = math.inf, *, above: bool = False) -> Callable[[Any], float]:
    return number(low, high, above=above)


def word(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        by_spelling = {choice.replace("_", "-"): choice for choice in choices}
        spelling = str(value).strip().lower().replace("_", "-")
        if spelling not in by_spelling:
            raise ValueError(" or ".join(f"'{choice}'" for choice in choices))
        return by_spelling[spelling]

    return read


def several(reader: Callable[[Any], T], count: int | None = None) -> Callable[[Any], list[T]]:
    def read(value: Any) -> list[Any]:
        parts = (
            value
            if isinstance(value, list | tuple)
            else re.findall(r"[^\s,;×\[\]()'\"]+", re.sub(r"(?<=\d)x", ",", str(value)))
        )
        try:
            if count is not None and len(parts) != count:
                reader(None)
            return [reader(part) for part in parts]
        except ValueError as error:
            raise ValueError(f"a list{f' of {count}' if count else ''}, each {error}") from None

    return read


def either(*readers: Reader) -> Reader:
    def read(value: Any) -> Any:
        accepted = []
        for reader in readers:
            try:
                return reader(value)
            except ValueError as error:
                accepted.append(str(error))
        raise ValueError(", or ".join(accepted))

    return read


def path(value: Any) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError("a path; put ./ before one that looks like a number or a list")
    # MONAI's parser rewrites '#' to '::' in every string.
    return Path(value.replace("::", "#") if isinstance(value, str) else value).expanduser()


def none(value: Any) -> list[str]:
    word("none")(value)
    return []


def limits(value: Any) -> list[float]:
    low, high = several(number(-5000, 50000), 2)(value)
    if low >= high:
        raise ValueError("a list of 2, the lower first")
    return [low, high]


def module_names(value: Any) -> list[str] | bool:
    parts = value if isinstance(value, list | tuple) else re.findall(r"[^\s,;\[\]()'\"]+", str(value))
    if not all(re.fullmatch(r"[\w.*-]+", str(part)) for part in parts):
        raise ValueError("the names of the modules to remove")
    return [str(part) for part in parts if str(part).lower() != "none"] or False


def organ_names(value: Any) -> list[str]:
    parts = value if isinstance(value, list | tuple) else re.split(r"[,;]", str(value).strip("[]"))
    if isinstance(value, bool) or not (names := [name for part in parts if (name := str(part).strip(" '\""))]):
        raise ValueError("the organs' names, with commas between them")
    return names


def flags_by_label(value: Any) -> dict[str, bool]:
    """``liver=True,tumour=False``, or the same as a mapping."""
    pairs = value.items() if isinstance(value, dict) else [part.split("=") for part in re.split("[,;]", str(value))]
    try:
        return {str(name).strip(): flag(choice) for name, choice in pairs}
    except ValueError:
        raise ValueError("a choice for some labels, as in liver=True,tumour=False") from None


def flags_as_text(value: Any) -> str:
    return ",".join(f"{name}={choice}" for name, choice in flags_by_label(value).items()) or "auto"


def patterns(value: Any) -> list[str]:
    parts = value if isinstance(value, list | tuple) else [value]
    if not parts or not all(isinstance(part, str | int) and str(part).strip() for part in parts):
        raise ValueError("a text with * for any characters, such as '*pelvis*', or a list of such texts")
    return [str(part).replace("::", "#") for part in parts]  # see ``path``


def modality(value: Any) -> str:
    name = word("ct", "mr", "mri", "pt", "pet")(value)
    return {"mri": "MR", "pt": "PET"}.get(name, name.upper())


def bundle_name(value: Any) -> str:
    return str(value).strip().lower().replace("-", "_")


def paths(value: Any) -> list[Path]:
    return either(lambda single: [path(single)], several(path))(value)


def percentage(value: Any) -> float:
    return real(0)(str(value).rstrip("% "))
