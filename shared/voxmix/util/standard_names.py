"""The common organs: their names in TG-263 and elsewhere, their colours and their codes."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from .names import name_key, plain


@dataclass(frozen=True)
class Appearance:
    """A structure in DICOM: its ``name``, RGB ``colour``, ``code`` (scheme, value, meaning) and interpreted type."""

    name: str
    colour: tuple[int, ...]
    code: tuple[str, str, str] | None = None
    kind: str = "ORGAN"


_SIDES = {
    "left": "L Lt Left Li Links G Gauche Sx Sn Sinistro Izq",
    "right": "R Rt Right Re Rechts D Droit Droite Dx Destro Der",
}
# Organ | TG-263's name | colour, or left and right | SNOMED CT code and meaning | other names.
# The order is the drafted priority, so an organ stands before one that holds it.
_PELVIS = """
prostate | Prostate | ff4040 | 41216001 Prostate | Prostata Próstata Prostaat Pros Prost Prostate_Gland Glnd_Prostate
seminal_vesicles | SeminalVes | ff80ff | 64739004 Seminal vesicle | Seminal_Vesicle Sem_Ves SV SVs Vesicles \
Samenblasen Zaadblaasjes Vesicules_Seminales Vescicole_Seminali
rectum | Rectum | a0522d | 34402009 Rectum | Rektum Retto Recto Endeldarm
bladder | Bladder | ffff00 | 89837001 Urinary bladder | Urinary_Bladder Blaas Blase Harnblase Vessie Vescica Vejiga \
Bexiga
urethra | Urethra | 00ffff | 13648007 Urethra | Uretra Uretre Urètre Harnröhre
penile_bulb | PenileBulb | ffa500 | | Bulb_Penile Bulbus_Penis Bulbe_Penien Bulbo_Penieno
anal_canal | Canal_Anal | cd853f | | Analkanal Canale_Anale
sigmoid | Colon_Sigmoid | 808000 | 60184004 Sigmoid colon | Sigmoid_Colon Sigma Sigmoide Sigmoïde
small_bowel | Bowel_Small | 90ee90 | 30315005 Small intestine | Small_Intestine Dünndarm Duenndarm Dunne_Darm \
Intestino_Tenue
femoral_head | Femur_Head | 00c800 4080ff | 2812003 Femoral head | Fem_Head Head_of_Femur Hueftkopf Hüftkopf \
Femurkopf Tete_Femorale Testa_Femore
femur | Femur | 008040 0040c0 | 71341001 Femur | Fémur Femore
cauda_equina | CaudaEquina | 9400d3 | | Cauda
sacrum | Sacrum | deb887 | 54735007 Sacrum | Sacro Kreuzbein
bowel_bag | Bag_Bowel | 008b8b | | Spc_Bowel
"""
_ELSEWHERE = """
spinal_cord | SpinalCord | 00ff00 | 2748008 Spinal cord |
spinal_canal | SpinalCanal | 98fb98 | |
brainstem | Brainstem | ff8c00 | 119238007 Brain stem |
optic_chiasm | OpticChiasm | ffd700 | 244453006 Optic chiasm | Chiasm Chiasma
optic_nerve | OpticNrv | adff2f 87ceeb | 18234004 Optic nerve |
lens | Lens | 7fffd4 ee82ee | 78076003 Lens | Eye_Lens
eye | Eye | 2e8b57 4169e1 | 81745001 Eye |
lacrimal_gland | Glnd_Lacrimal | 9acd32 6495ed | 13561001 Lacrimal gland |
cochlea | Cochlea | 20b2aa 9370db | |
pituitary | Pituitary | ff69b4 | 56329008 Pituitary | Pituitary_Gland
hippocampus | Hippocampus | 3cb371 1e90ff | 5366008 Hippocampus |
brain | Brain | f08080 | 12738006 Brain |
parotid | Parotid | 00ced1 ff00ff | 45289007 Parotid gland | Parotid_Gland Parotis
submandibular_gland | Glnd_Submand | 008080 ba55d3 | 54019009 Submandibular gland | Submandibular
mandible | Bone_Mandible | f0e68c | 91609006 Mandible |
oral_cavity | Cavity_Oral | fa8072 | 74262004 Oral cavity |
larynx | Larynx | da70d6 | 4596009 Larynx |
thyroid | Glnd_Thyroid | daa520 | 69748006 Thyroid | Thyroid_Gland
brachial_plexus | BrachialPlex | 6b8e23 6a5acd | 36582005 Brachial plexus |
esophagus | Esophagus | d2691e | 32849002 Esophagus | Oesophagus
trachea | Trachea | afeeee | 44567001 Trachea |
aorta | A_Aorta | ff6347 | 15825003 Aorta |
heart | Heart | dc143c | 80891009 Heart |
lung | Lung | 66cdaa 4682b4 | 39607008 Lung |
breast | Breast | 8fbc8f dda0dd | 76752008 Breast |
gallbladder | Gallbladder | 228b22 | 28231008 Gallbladder |
liver | Liver | a52a2a | 10200004 Liver |
kidney | Kidney | 32cd32 00bfff | 64033007 Kidney |
spleen | Spleen | 8a2be2 | 78961009 Spleen |
pancreas | Pancreas | f4a460 | 15776009 Pancreas |
duodenum | Duodenum | bdb76b | 38848004 Duodenum |
stomach | Stomach | db7093 | 69695003 Stomach |
"""
#: How the plain name of a serial organ begins, whatever follows, such as a side or ``PRV``.
_SERIAL = re.compile("(prv)?(spinalc|cord|myelon|brainstem|optic|chiasm|brachialplex|cauda(?!te))")
_TARGET = re.compile("(?<![a-z])[a-z]{0,2}[gcpi]tv|tumou?r|target|boost")


def _rows(table: str) -> Iterator[tuple[str, Appearance, list[str]]]:
    """Each organ with its appearance and all its names. A row with two colours gives a left and a right one."""
    for line in table.strip().splitlines():
        (organ,), (name,), colours, coded, others = (cell.split() for cell in line.split("|"))
        code, names = ("SCT", coded[0], " ".join(coded[1:])) if coded else None, [organ, name, *others]
        rgb = [tuple(bytes.fromhex(colour)) for colour in colours]
        if len(rgb) == 1:
            yield organ, Appearance(name, rgb[0], code), names
            continue
        for (side, words), colour in zip(_SIDES.items(), rgb, strict=True):
            pairs = itertools.product(names, words.split())
            forms = [form for base, word in pairs for form in (base + word, word + base)]
            yield f"{organ}_{side}", Appearance(f"{name}_{words[0]}", colour, code), forms


_ROWS = [*_rows(_PELVIS), *_rows(_ELSEWHERE)]
STANDARD_ORGANS = {organ: look for organ, look, _ in _ROWS}
PELVIC_ORGANS = [organ for organ, _, _ in _rows(_PELVIS)]
_BY_NAME = {plain(name): organ for organ, _, names in _ROWS for name in names}


@lru_cache(maxsize=2**12)
def standard_organ(name: str) -> str | None:
    """The organ that a structure's name stands for. A sign such as ``+``, or a leading ``_``, marks a derived one."""
    derived = name.startswith("_") or any(not sign.isalnum() and sign not in " _-.()" for sign in name)
    return None if derived else _BY_NAME.get(plain(name))


def organ_key(name: str) -> str:
    """What all the names of one organ have in common."""
    return name_key(standard_organ(name) or name)


def is_serial(name: str) -> bool:
    """Whether it is nervous tissue that fails where any part does, so that its hottest spot matters most."""
    return bool(_SERIAL.match(plain(standard_organ(name) or name)))


def may_be_target(name: str) -> bool:
    """Whether a structure's name suggests that it should get dose, and not be spared it."""
    return bool(_TARGET.search(name.casefold()))


def usual_kind(name: str) -> str:
    """The interpreted type that a structure's name suggests."""
    word = plain(name).upper()
    return "EXTERNAL" if word in ("BODY", "EXTERNAL") else word[:3] if word[:3] in ("GTV", "CTV", "PTV") else "ORGAN"
