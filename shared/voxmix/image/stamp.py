"""The stamp in a mask's header, which tells whether the mask is up to date and whether it has been edited."""

from collections.abc import Sequence
from pathlib import Path

import nibabel as nib

from ..errors import VoxmixError
from ..util.files import digest, file_digest
from .io import READ_FAULTS, mask_files, read_mask, reading_marks, source_files, stem
from .volume import Volume

STAMP_FORMAT = "voxmix mask 1"
#: What follows the stamp if the model was trained on the very scan.
TRAINED_ON = "trained on it"


def in_the_way(path: Path, *, edited: bool) -> VoxmixError:
    cause = "has been edited since voxmix wrote it" if edited else "exists and is not a mask from voxmix"
    return VoxmixError(f"{path}: {cause}. Move it, or pass --overwrite True.")


def mask_origin(weights: str, settings: str, scan: Sequence[Path]) -> str:
    """What a mask is made from, given hashes of the model's ``weights`` and of all else that decides a mask."""
    files = [file for path in scan for file in (source_files(path) if stem(path) else [path])]
    return f"{weights[:8]}.{digest(weights, settings, *map(file_digest, files), *reading_marks(files))[:23]}"


def model_of(origin: str) -> str:
    """The part of an origin that stands for the weights. Before 0.5.0 there was none, so the whole is returned."""
    return origin.partition(".")[0]


def make_stamp(mask: Volume, origin: str | None = None, trained_on: bool = False) -> str:
    """The origin tells a stale mask from a current one, and the voxels' hash shows that someone has edited it."""
    return f"{STAMP_FORMAT} {origin or '-'} {mask.content_hash()[:16]}" + f" {TRAINED_ON}" * trained_on


def _description(path: Path) -> str:
    try:
        return nib.load(path).header["descrip"].item().decode(errors="replace")
    except (*READ_FAULTS, KeyError, TypeError):  # nibabel opens formats without such a field too
        return ""


def stamped_origin(path: Path) -> str | None:
    """The origin in a NIfTI file's stamp; ``None`` if there is no such file, or voxmix did not write it."""
    _, stamp, rest = _description(path).partition(f"{STAMP_FORMAT} ")
    return rest.partition(" ")[0] if stamp else None


def is_of_training_scan(path: Path) -> bool:
    """Whether a mask, or one of a folder's, says that its model was trained on its scan."""
    files = list(mask_files(path).values())[:1] if path.is_dir() else [path]
    return any(_description(file).endswith(TRAINED_ON) for file in files)


def _is_edited(path: Path, origin: str) -> bool:
    return not _description(path).startswith(make_stamp(read_mask(path), origin))


def evaluated_masks(folder: Path) -> list[Path]:
    """The masks in ``folder`` that are as an evaluation wrote them. Their stamps have no origin."""
    return [path for path in folder.glob("*.nii.gz") if stamped_origin(path) == "-" and not _is_edited(path, "-")]


def is_current(path: Path, origin: str | None) -> bool:
    """Whether ``path`` is a mask of this ``origin``.

    Raises:
        VoxmixError: if it is not, and replacing it would lose something: it is not ours, or it has been edited.
    """
    if not path.exists():
        return False
    if (written_from := stamped_origin(path)) is None:
        raise in_the_way(path, edited=False)
    if written_from != origin and _is_edited(path, written_from):
        raise in_the_way(path, edited=True)
    return written_from == origin
