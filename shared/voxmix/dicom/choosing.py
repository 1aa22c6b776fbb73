"""Choosing the series of an export by modality, series description and body part."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..errors import VoxmixError
from .reading import parsing, read_header, text
from .series import Series


@dataclass(frozen=True)
class SeriesFilter:
    """A series must match one entry of each list that is given. Patterns take ``*`` and ``?``, in any letter case."""

    modality: Sequence[str] = ()
    description: Sequence[str] = ()
    body_part: Sequence[str] = ()

    def objection(self, series: Series) -> str:
        """Why ``series`` is left out, or blank. It quotes no description, since one may name the patient."""
        if self.modality and series.modality not in self.modality:
            return f"it is {series.modality}, which --modality does not list."
        tests = {"SeriesDescription": "description", "BodyPartExamined": "body_part"}
        for image in series.images[:1] if self.description or self.body_part else ():
            with suppress(VoxmixError), parsing(image.path):  # a damaged series stays, so that it is reported
                header = read_header(image.path, list(tests))
                for keyword, name in tests.items():
                    value, patterns = _key(text(header, keyword)), getattr(self, name)
                    if patterns and not any(fnmatchcase(value, _key(one).replace("[", "[[]")) for one in patterns):
                        return (
                            f"its {keyword} {'does not match' if value else 'is empty, so it cannot match'} --{name}."
                        )
        return ""


def _key(words: str) -> str:
    return " ".join(words.casefold().split())
