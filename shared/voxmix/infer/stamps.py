"""Telling whether a mask on disk is up to date, by a stamp in its header's description."""

from collections.abc import Sequence
from pathlib import Path

import nibabel as nib

from ..errors import VoxmixError
from ..files import digest, file_digest

STAMP = "voxmix mask 1"


def make_stamp(model: str, scan: Sequence[Path]) -> str:
    """The stamp for these scan files, where ``model`` is a hash of the weights and settings."""
    return f"{STAMP} {digest(model, *map(file_digest, scan))}"


def is_current(path: Path, stamp: str) -> bool:
    """Whether ``path`` was written under ``stamp``.

    Raises:
        VoxmixError: if it exists and is not a mask of ours, so that it is never replaced unasked.
    """
    if not path.exists():
        return False
    try:
        found = nib.load(path).header["descrip"].item().decode(errors="replace")
    except (OSError, EOFError, nib.filebasedimages.ImageFileError):
        found = ""
    if not found.startswith(STAMP):
        raise VoxmixError(f"{path}: exists and is not a mask from voxmix. Move it, or pass --overwrite True.")
    return found == stamp
