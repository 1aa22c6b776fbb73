"""Names and lists in running text."""

from collections.abc import Iterable


def printable(text: str, limit: int | None = None) -> str:
    """Text without control characters. Past ``limit`` it loses its middle, since names tend to differ at the ends."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if limit is None or len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def listed(names: Iterable[str], most: int = 9) -> str:
    """Such as "a, b and c", or "a, b and 7 more"."""
    items = list(names)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def at_scales(scales: Iterable[str]) -> str:
    """Such as "with 10 and all training patients", or "when trained on A or A+B"."""
    names = list(dict.fromkeys(scales))
    if all(name.isdigit() or name == "all" for name in names):
        return f"with {listed(names, len(names))} training patient{'s' * (names != ['1'])}"
    return f"when trained on {listed(names, len(names)).replace(' and ', ' or ')}"


def sentence(*parts: str) -> str:
    """The parts with commas between them, a capital and a full stop."""
    text = ", ".join(parts)
    return f"{text[:1].upper()}{text[1:]}."
