"""Which structure names stand for which organ: TG-263's names, and the user's organs file."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

import yaml

from ..errors import VoxmixError
from ..util.files import read_yaml
from ..util.names import name_key, plain
from .description import parse_labels

MAX_NAMES = 1000


@dataclass(frozen=True)
class Appearance:
    """A structure's ``name``, RGB ``colour``, SNOMED CT ``code`` with its meaning, and interpreted type ``kind``."""

    name: str
    colour: tuple[int, int, int]
    code: tuple[str, str] = ("91723000", "Anatomical Structure")
    kind: str = "ORGAN"


def _sided(bases: str, sides: str) -> str:
    pairs = itertools.product(bases.split(), sides.split())
    return " ".join(form for base, side in pairs for form in (f"{base}_{side}", f"{side}_{base}"))


_LEFT, _RIGHT = "L Lt Left Li Links G Gauche Sx Sn Sinistro Izq", "R Rt Right Re Rechts D Droit Droite Dx Destro Der"
_HEAD = "Femur_Head Femoral_Head Fem_Head Head_of_Femur Hueftkopf Hüftkopf Femurkopf Tete_Femorale Testa_Femore"
_FEMUR = "Femur Fémur Femore"

#: By organ, in the drafted order of priority: its appearance and its other names.
_TABLE = {
    "prostate": (
        Appearance("Prostate", (255, 64, 64), ("41216001", "Prostate")),
        "Prostata Próstata Prostaat Pros Prost Prostate_Gland Glnd_Prostate",
    ),
    "seminal_vesicles": (
        Appearance("SeminalVes", (255, 128, 255), ("64739004", "Seminal vesicle")),
        "Seminal_Vesicle Sem_Ves SV SVs Vesicles Samenblasen Zaadblaasjes Vesicules_Seminales Vescicole_Seminali",
    ),
    "rectum": (Appearance("Rectum", (160, 82, 45), ("34402009", "Rectum")), "Rektum Retto Recto Endeldarm"),
    "bladder": (
        Appearance("Bladder", (255, 255, 0), ("89837001", "Urinary bladder")),
        "Urinary_Bladder Blaas Blase Harnblase Vessie Vescica Vejiga Bexiga",
    ),
    "urethra": (Appearance("Urethra", (0, 255, 255), ("13648007", "Urethra")), "Uretra Uretre Urètre Harnröhre"),
    "penile_bulb": (Appearance("PenileBulb", (255, 165, 0)), "Bulb_Penile Bulbus_Penis Bulbe_Penien Bulbo_Penieno"),
    "anal_canal": (Appearance("Canal_Anal", (205, 133, 63)), "Analkanal Canale_Anale"),
    "sigmoid": (
        Appearance("Colon_Sigmoid", (128, 128, 0), ("60184004", "Sigmoid colon")),
        "Sigmoid_Colon Sigma Sigmoide Sigmoïde",
    ),
    "small_bowel": (
        Appearance("Bowel_Small", (144, 238, 144), ("30315005", "Small intestine")),
        "Small_Intestine Dünndarm Duenndarm Dunne_Darm Intestino_Tenue",
    ),
    "femoral_head_left": (Appearance("Femur_Head_L", (0, 200, 0), ("2812003", "Femoral head")), _sided(_HEAD, _LEFT)),
    "femoral_head_right": (
        Appearance("Femur_Head_R", (64, 128, 255), ("2812003", "Femoral head")),
        _sided(_HEAD, _RIGHT),
    ),
    "femur_left": (Appearance("Femur_L", (0, 128, 64), ("71341001", "Femur")), _sided(_FEMUR, _LEFT)),
    "femur_right": (Appearance("Femur_R", (0, 64, 192), ("71341001", "Femur")), _sided(_FEMUR, _RIGHT)),
    "cauda_equina": (Appearance("CaudaEquina", (148, 0, 211)), "Cauda"),
    "sacrum": (Appearance("Sacrum", (222, 184, 135), ("54735007", "Sacrum")), "Sacro Kreuzbein"),
    "bowel_bag": (Appearance("Bag_Bowel", (0, 139, 139)), "Spc_Bowel"),
}
STANDARD_ORGANS = tuple(_TABLE)
_BY_NAME = {
    plain(name): organ for organ, (look, names) in _TABLE.items() for name in (organ, look.name, *names.split())
}
_COLOURS = ((230, 25, 75), (60, 180, 75), (0, 130, 200), (245, 130, 48), (145, 30, 180), (70, 240, 240), (240, 50, 230))
_KINDS = {"gtv": "GTV", "ctv": "CTV", "ptv": "PTV"}


@lru_cache(maxsize=2**12)
def standard_organ(name: str) -> str | None:
    """The organ that a structure's name stands for. A sign such as ``+``, or a leading ``_``, marks a derived one."""
    derived = name.startswith("_") or any(not sign.isalnum() and sign not in " _-.()" for sign in name)
    return None if derived else _BY_NAME.get(plain(name))


def appearances(labels: Mapping[int, str]) -> dict[int, Appearance]:
    """How each label is written: by TG-263 where it is known, and else under its own name. Names stay distinct."""
    organs = [standard_organ(name) for name in labels.values()]
    by_value: dict[int, Appearance] = {}
    for (value, name), organ, colour in zip(labels.items(), organs, itertools.cycle(_COLOURS), strict=False):
        if organ and organs.count(organ) == 1:
            look = _TABLE[organ][0]
        else:
            kind = "EXTERNAL" if plain(name) in ("body", "external") else _KINDS.get(plain(name)[:3], "ORGAN")
            fit = "".join(sign if sign.isprintable() and sign != "\\" else " " for sign in name)
            look = Appearance(fit.encode()[:58].decode(errors="ignore").strip(), colour, kind=kind)
        taken = any(other.name.casefold() == look.name.casefold() for other in by_value.values())
        by_value[value] = replace(look, name=f"{look.name}_{value}") if taken else look
    return by_value


@dataclass(frozen=True)
class Organ:
    """An organ and the ``patterns`` of its structures' names. With none, its own name and its standard forms count."""

    value: int
    name: str
    patterns: tuple[str, ...] = ()

    def matches(self, structure: str) -> bool:
        if self.patterns:
            return any(fnmatchcase(_key(structure), _key(pattern).replace("[", "[[]")) for pattern in self.patterns)
        return organ_key(structure) == organ_key(self.name)


def organ_key(name: str) -> str:
    """What all the names of one organ have in common."""
    return name_key(standard_organ(name) or name)


def _key(name: str) -> str:
    """A name without its case and spacing. A leading ``_`` and the minus of ``PTV-5`` mean something, and stay."""
    folded = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"(?<!^)_|-(?=[^\W\d])", "", folded)


def read_organs(path: Path) -> list[Organ]:
    """Read lines such as ``rectum: [Rectum, Retto*]``."""
    example = "Write one organ a line, as in 'rectum: [Rectum, Retto*]'."
    content = read_yaml(path, yaml.BaseLoader)
    if not isinstance(content, Mapping) or not content:
        raise VoxmixError(f"{path}: holds no organs. {example}")
    names = parse_labels({str(value): name for value, name in enumerate(content, start=1)}, path)
    organs: list[Organ] = []
    for (value, name), given in zip(names.items(), content.values(), strict=True):
        if re.search(r"[;,|]", name) or not plain(name) or name.isdigit() or not name.isprintable():
            raise VoxmixError(f"{path}: {name!r} is no name for an organ. {example}")
        if any(plain(name) == plain(other.name) for other in organs):
            raise VoxmixError(f"{path}: '{name}' is given twice. Keep one.")
        entries = re.split(",", given) if isinstance(given, str) else given
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise VoxmixError(f"{path}: '{name}' is not followed by a list of names. {example}")
        if len(entries) > MAX_NAMES:
            raise VoxmixError(f"{path}: '{name}' has over {MAX_NAMES} names. Use wildcards.")
        if curly := [entry for entry in entries if re.match("\\s*[\u2018\u201c\u201e]", entry)]:
            raise VoxmixError(f"{path}: {curly[0].strip()} is in curly quotation marks. Use straight ones.")
        parts = (part.strip() for entry in entries for part in (entry, *re.split(r"[;|]", entry)))
        organs.append(Organ(value, name, tuple(dict.fromkeys(filter(None, parts)))))
    return organs


def draft_organs(structures: Iterable[str]) -> dict[str, list[str]]:
    """The standard organs among some structure names, each with the spellings that occur."""
    names = sorted({_key(name): name for name in sorted(structures, reverse=True)}.values())
    by_organ = {organ: [name for name in names if standard_organ(name) == organ] for organ in STANDARD_ORGANS}
    return {organ: spellings for organ, spellings in by_organ.items() if spellings}


def organs_text(draft: Mapping[str, Sequence[str]]) -> str:
    header = "# One organ a line, in order of label value. Where structures overlap, the earlier organ wins.\n"
    header += "# Names match in any letter case and spacing, and * and ? are wildcards: rectum: [Rectum, Retto*]\n"
    lines = yaml.safe_dump(dict(draft), sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    return header + (lines if draft else "")
