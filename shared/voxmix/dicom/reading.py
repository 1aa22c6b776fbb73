"""Opening DICOM files. The libraries' own warnings and errors quote values and paths, so none is passed on."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.pixels import get_decoder

from ..data.io import MAX_VOXELS
from ..errors import VoxmixError
from .files import named

MAX_FILE_BYTES = 2**30
_UNDEFINED_LENGTH = 0xFFFFFFFF
_SYNTAX_BY_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def damaged(path: Path) -> VoxmixError:
    return VoxmixError(f"{named(path)}: is truncated, damaged or incomplete DICOM. Export it again, or remove it.")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame ``path`` for what goes wrong in the block. pydicom parses a value only when it is used."""
    loggers = [logging.getLogger(name) for name in ("pydicom", "highdicom")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    except (VoxmixError, MemoryError):
        raise
    except PermissionError:
        raise VoxmixError(f"{named(path)}: cannot be read. Check its rights.") from None
    except Exception:  # a damaged file raises nearly every kind
        raise damaged(path) from None
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def read_header(path: Path, tags: Sequence[Any] | None = None) -> Dataset:
    """A file without its pixels, or only ``tags`` of it. Call it inside :func:`parsing`."""
    return pydicom.dcmread(path, force=True, stop_before_pixels=True, specific_tags=list(tags) if tags else None)


def read_whole(path: Path) -> Dataset:
    """A whole file, which must be as long as its elements say. Call it inside :func:`parsing`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise VoxmixError(f"{named(path)}: is larger than the limit of 1 GiB. Export fewer structures.")
    dataset = pydicom.dcmread(io.BytesIO(path.read_bytes()), force=True)  # from memory, a false length costs nothing
    for element in dataset.values():
        if isinstance(element, RawDataElement) and element.length not in (len(element.value or b""), _UNDEFINED_LENGTH):
            raise damaged(path)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = _SYNTAX_BY_ENCODING[bool(implicit), bool(little)]
    return dataset


def check_size(path: Path, shape: Sequence[int]) -> None:
    if min(shape) < 1:
        raise damaged(path)
    if math.prod(shape) > MAX_VOXELS:
        size = "×".join(map(str, shape))
        raise VoxmixError(f"{named(path)}: {size} is past the limit of {MAX_VOXELS:,} voxels. Export a smaller part.")


def pixels(dataset: Dataset, path: Path) -> np.ndarray:
    """The stored values as (frames, rows, columns)."""
    shape = (int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
    check_size(path, shape)
    if dataset.get("SamplesPerPixel", 1) != 1:
        raise VoxmixError(f"{named(path)}: is a colour image. Export the original scan.")
    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        if 8 * len(dataset.PixelData) < math.prod(shape) * dataset.BitsAllocated:
            raise damaged(path)
        return dataset.pixel_array.reshape(shape)
    try:
        return get_decoder(syntax).as_array(dataset)[0].reshape(shape)
    except RuntimeError:  # no decoder is installed, or none could do it
        raise VoxmixError(
            f"{named(path)}: its pixels ({syntax.name}) cannot be decoded. Install the extra 'compressed' "
            "(pip install '.[compressed]' in voxmix's folder), or export the series uncompressed."
        ) from None


def numbers(values: Any, count: int) -> np.ndarray:
    """An attribute as ``count`` finite numbers. Call it inside :func:`parsing`."""
    array = np.array([float(value) for value in values]).reshape(count)
    if not np.isfinite(array).all():
        raise ValueError("not finite")
    return array


def text(dataset: Dataset, keyword: str) -> str:
    """An attribute as one printable line, blank if it is absent."""
    value = dataset.get(keyword)
    return "".join(sign if sign.isprintable() else " " for sign in ("" if value is None else str(value))).strip()
