"""What the stamps of NIfTI and DICOM masks share."""

from pathlib import Path

from ..errors import VoxmixError

STAMP_FORMAT = "voxmix mask 1"


def in_the_way(path: Path, *, edited: bool) -> VoxmixError:
    cause = "has been edited since voxmix wrote it" if edited else "exists and is not a mask from voxmix"
    return VoxmixError(f"{path}: {cause}. Move it, or pass --overwrite True.")
