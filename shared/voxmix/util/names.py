"""Telling when two spellings mean the same organ, column or channel."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

#: The names that BraTS, in its several years, and the Decathlon give to one MR sequence.
_SEQUENCES = {
    **dict.fromkeys(("t1n", "t1w"), "t1"),
    **dict.fromkeys(("t1c", "t1gd", "t1wce"), "t1ce"),
    **dict.fromkeys(("t2f", "t2flair"), "flair"),
    "t2w": "t2",
}
_KNOWN_CHANNELS = {*_SEQUENCES.values(), "adc", "dwi"}
_ORGAN_WORDS = re.compile(
    "(adrenal|aorta|artery|bladder|body|bone|bowel|brain|brainstem|breast|bulb|canal|cavity|chiasm|cochlea|colon|cord"
    "|ctv|cyst|duodenum|esophagus|external|eye|femoral|femur|gallbladder|gland|gtv|head|heart|hip|hippocampus|itv"
    "|kidney|larynx|lens|lesion|liver|lung|lymph|mandible|nerve|node|oesophagus|optic|oral|pancreas|parotid|penile"
    "|prostate|ptv|rectum|seminal|sigmoid|skin|small|spinal|spinalcord|spleen|stem|stomach|submandibular|target"
    "|thyroid|trachea|tumor|tumour|urethra|urinary|uterus|vein|vesicle)s?"
)
_SIDE_WORDS = {"l": "l", "lt": "l", "left": "l", "r": "r", "rt": "r", "right": "r"}
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_MODALITIES = {"PET": r"(fdg|psma)?pet|pt|suv(bw)?", "CT": r"ct", "MR": r"mri?|t[12]\w*|flair|adc|dwi"}


def plain(name: object) -> str:
    """A name without its letter case and punctuation, for matching."""
    return "".join(
        character for character in unicodedata.normalize("NFKC", str(name)).casefold() if character.isalnum()
    )


@lru_cache(maxsize=2**12)
def name_key(name: str) -> str:
    """A structure's name for matching, the same for ``Kidney_L``, ``left kidney`` and ``kidney-left``.

    A sign or a leading ``_`` marks a derived structure, so ``PTV+5``, ``PTV>50`` and ``_PTV`` each stay apart.
    """
    words = [word for word in map(plain, re.split(r"[\W_]+", spelt_out(name).replace("+", " plus "))) if word]
    words = [part for word in words for part in re.split("^(left|right)|(left|right)$", word) if part]
    sides = [_SIDE_WORDS[word] for word in words if word in _SIDE_WORDS]
    return "_" * name.startswith("_") + "".join([*(word for word in words if word not in _SIDE_WORDS), *sides])


def spelt_out(name: str) -> str:
    """A structure's name without the signs that Windows forbids in a file's name, and with the same key."""
    return name.replace("<", " below ").replace(">", " above ")


def is_organ_name(name: str) -> bool:
    """Whether a name has only words of anatomy and radiotherapy, as ``Parotid_L`` has and ``lung_002`` has not."""
    words = [word for word in map(plain, _WORD_BREAK.split(name)) if word and word not in _SIDE_WORDS]
    return bool(words) and all(map(_ORGAN_WORDS.fullmatch, words))


def channel_key(name: str) -> str:
    """A channel's name for matching, the same for ``t1c``, ``T1ce`` and ``t1gd``."""
    return _SEQUENCES.get(plain(name), plain(name))


def are_other_sequences(name: str, other: str) -> bool:
    """Whether two channels' names are those of different MR sequences. A name such as ``mri`` may mean any."""
    return len({channel_key(name), channel_key(other)} & _KNOWN_CHANNELS) == 2


def modality_of(channel: str) -> str | None:
    """``CT``, ``MR`` or ``PET``, if a channel's name or a word of it says so, as ``t1ce`` and ``FDG-PET`` do."""
    words = [plain(channel), *map(plain, re.split(r"[\W_]+", channel))]
    return next((kind for word in words for kind, form in _MODALITIES.items() if re.fullmatch(form, word)), None)


def are_reordered(channels: Sequence[str], others: Sequence[str]) -> bool:
    """Whether a channel stands where the other list has another, by their names or by their modalities."""
    for key in (channel_key, lambda name: modality_of(name) or ""):
        ours, theirs = list(map(key, channels)), list(map(key, others))
        pairs = [(here, there) for here, there in zip(ours, theirs, strict=False) if here and there and here != there]
        if any(here in theirs and there in ours for here, there in pairs):
            return True
    return False
