"""TG-263's names for the male pelvis, with the forms that clinics use, and how an organ appears in a viewer."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..data.description import plain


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


def standard_organ(name: str) -> str | None:
    """The organ that a structure's name stands for. A sign such as ``+``, or a leading ``_``, marks a derived one."""
    derived = name.startswith("_") or any(not sign.isalnum() and sign not in " _-.()" for sign in name)
    return None if derived else _BY_NAME.get(plain(name))


def appearances(labels: Mapping[int, str]) -> dict[int, Appearance]:
    """How each label is written: by TG-263 where it is known, and else under its own name. Names stay distinct."""
    organs = [standard_organ(name) for name in labels.values()]
    found: dict[int, Appearance] = {}
    for (value, name), organ, colour in zip(labels.items(), organs, itertools.cycle(_COLOURS), strict=False):
        if organ and organs.count(organ) == 1:
            look = _TABLE[organ][0]
        else:
            kind = "EXTERNAL" if plain(name) in ("body", "external") else _KINDS.get(plain(name)[:3], "ORGAN")
            fit = "".join(sign if sign.isprintable() and sign != "\\" else " " for sign in name)
            look = Appearance(fit.encode()[:58].decode(errors="ignore").strip(), colour, kind=kind)
        taken = any(other.name.casefold() == look.name.casefold() for other in found.values())
        found[value] = replace(look, name=f"{look.name}_{value}") if taken else look
    return found
