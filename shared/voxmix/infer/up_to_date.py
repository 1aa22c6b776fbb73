"""Telling whether a mask on disk is up to date, by a stamp in its header's description."""

from collections.abc import Sequence
from pathlib import Path

import nibabel as nib

from ..data.io import READ_FAULTS, read_mask
from ..data.stamp import STAMP_FORMAT, in_the_way
from ..data.volume import Volume
from ..files import digest, file_digest


def mask_origin(model: str, scan: Sequence[Path]) -> str:
    """What a mask is made from, where ``model`` is a hash of the weights and settings."""
    return digest(model, *map(file_digest, scan))


def make_stamp(mask: Volume, origin: str | None = None) -> str:
    """The origin tells a stale mask from a current one, and the voxels' hash shows that someone has edited it."""
    return f"{STAMP_FORMAT} {origin or '-'} {mask.content_hash()[:16]}"


def is_current(path: Path, origin: str | None) -> bool:
    """Whether ``path`` is a mask of this ``origin``.

    Raises:
        VoxmixError: if it is not, and replacing it would lose something: it is not ours, or it has been edited.
    """
    if not path.exists():
        return False
    try:
        found = nib.load(path).header["descrip"].item().decode(errors="replace")
    except READ_FAULTS:
        found = ""
    if not found.startswith(f"{STAMP_FORMAT} "):
        raise in_the_way(path, edited=False)
    written_from = found.removeprefix(f"{STAMP_FORMAT} ").partition(" ")[0]
    if written_from != origin and found != make_stamp(read_mask(path), written_from):
        raise in_the_way(path, edited=True)
    return written_from == origin
