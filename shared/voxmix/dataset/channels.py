"""Channels as ``--channels`` gives them, and what a PET channel's unit is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import VoxmixError, some
from ..util.names import modality_of, plain

#: The units of PET in a data set or a plan: body-weight SUV, and whatever the DICOM files held.
SUV, AS_STORED = "SUV", "stored"
#: No lesion or organ has a usual SUV above this. In Bq/ml it has thousands.
MOST_SUV = 200
_MODALITIES = {"ct": "CT", "pet": "PET", "pt": "PET", "suv": "SUV", "mr": "MR", "mri": "MR"}


@dataclass(frozen=True)
class Channel:
    """One input of a model. Its series has a description that matches one of the ``patterns``, if there are any."""

    name: str
    patterns: tuple[str, ...] = ()

    @classmethod
    def from_text(cls, text: str) -> "Channel":
        """Read ``PET``, ``T2=*t2*tra*|*t2*ax*``, or ``T2`` and ``*T2*``, which are short for ``T2=*T2*``."""
        name, separator, patterns = (part.strip() for part in re.split("([=:]|$)", text, maxsplit=1))
        if not separator and (plain(name) not in _MODALITIES or "*" in name):
            patterns = name if re.search("[*?]", name) else f"*{name}*"
        name = re.sub(r"[*?|[\]\s]+", " ", name).strip()
        alternatives = tuple(pattern.strip() for pattern in patterns.split("|") if pattern.strip())
        if not plain(name) or (separator and not alternatives):
            raise ValueError("a list such as PET,CT or 'T2=*t2*,ADC=*adc*'")
        return cls(_MODALITIES.get(plain(name), name), alternatives)

    @property
    def modality(self) -> str:
        """Any other name than CT's or PET's is that of an MR sequence."""
        return modality_of(self.name) or "MR"

    def __str__(self) -> str:
        return f"{self.name}={'|'.join(self.patterns)}" if self.patterns else self.name


def read_channels(value: Any) -> list[str]:
    """The channels of a text or a list, each in one spelling. It is a reader as those in ``config.readers``."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    text = re.sub("['\"]", "", re.sub(r"^\s*\[(.*)\]\s*$", r"\1", text))
    parts = re.split("[,;]" if re.search("[,;=:*?]", text) else r"[+/\s]+", text)
    channels = [str(Channel.from_text(part)) for part in parts if part.strip()]
    if isinstance(value, bool) or not channels or len({*map(str.casefold, channels)}) < len(channels):
        raise ValueError("a list of different channels, such as PET,CT or 'T2=*t2*,ADC=*adc*'")
    return channels


def grid_index(channels: Sequence[str], grid: str) -> int:
    """The place among the ``channels`` of the one that ``--grid`` names."""
    names = [Channel.from_text(channel).name for channel in channels]
    wanted = plain(_MODALITIES.get(plain(grid), grid))
    fitting = [index for index, name in enumerate(names) if plain(name) == wanted]
    if len(fitting) != 1:
        raise VoxmixError(f"--grid is '{grid}', which must name one of the channels: {some(names, 20)}.")
    return fitting[0]
