"""Telling when two spellings mean the same organ, column or channel."""

import unicodedata

#: The names that BraTS, in its several years, and the Decathlon give to one MR sequence.
_SEQUENCES = {
    **dict.fromkeys(("t1n", "t1w"), "t1"),
    **dict.fromkeys(("t1c", "t1gd", "t1wce"), "t1ce"),
    **dict.fromkeys(("t2f", "t2flair"), "flair"),
    "t2w": "t2",
}
_KNOWN_CHANNELS = {*_SEQUENCES.values(), "adc", "dwi"}


def plain(name: object) -> str:
    """A name without its letter case and punctuation, for matching."""
    return "".join(
        character for character in unicodedata.normalize("NFKC", str(name)).casefold() if character.isalnum()
    )


def channel_key(name: str) -> str:
    """A channel's name for matching, the same for ``t1c``, ``T1ce`` and ``t1gd``."""
    return _SEQUENCES.get(plain(name), plain(name))


def are_other_sequences(name: str, other: str) -> bool:
    """Whether two channels' names are those of different MR sequences. A name such as ``mri`` may mean any."""
    return len({channel_key(name), channel_key(other)} & _KNOWN_CHANNELS) == 2
