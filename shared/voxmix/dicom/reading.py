"""Opening DICOM files. The libraries' own warnings and errors quote values and paths, so none is passed on."""

import io
import logging
import math
import re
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

from ..errors import VoxmixError
from ..image.formats import MAX_VOXELS
from .files import MAX_FILE_BYTES, named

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
    with path.open("rb") as stream:
        return pydicom.dcmread(stream, force=True, stop_before_pixels=True, specific_tags=list(tags) if tags else None)


def read_whole(path: Path) -> Dataset:
    """A whole file, which must be as long as its elements say. Call it inside :func:`parsing`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise VoxmixError(f"{named(path)}: is larger than the limit of 1 GiB. Export fewer structures or frames.")
    dataset = pydicom.dcmread(io.BytesIO(path.read_bytes()), force=True)  # from memory, a false length costs nothing
    for element in dataset.values():
        if isinstance(element, RawDataElement) and element.length not in (len(element.value or b""), _UNDEFINED_LENGTH):
            raise damaged(path)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = _SYNTAX_BY_ENCODING[bool(implicit), bool(little)]
    return dataset


def check_size(path: Path, shape: Sequence[int]) -> None:
    if min(shape) < 1:
        raise damaged(path)
    if math.prod(shape) > MAX_VOXELS:
        size = "×".join(map(str, shape))
        raise VoxmixError(f"{named(path)}: {size} is past the limit of {MAX_VOXELS:,} voxels. Export a smaller part.")


def check_pixels(dataset: Dataset, path: Path, one_frame: bool = False) -> tuple[int, int, int]:
    """The (frames, rows, columns) of a file, if it can hold that many grey values.

    With ``one_frame``, the limit on the size is for a single frame, since no more is decoded at a time.
    """
    shape = (int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
    check_size(path, shape[one_frame:])
    if dataset.get("SamplesPerPixel", 1) != 1:
        raise VoxmixError(f"{named(path)}: is a colour image. Export the original scan.")
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in uid.UncompressedTransferSyntaxes:
        if 8 * len(dataset.PixelData) < math.prod(shape) * dataset.BitsAllocated:
            raise damaged(path)
        return shape
    try:
        installed = get_decoder(syntax).is_available
    except NotImplementedError:
        raise _undecodable(path, syntax, "Export the series uncompressed.") from None
    if not installed:
        raise _undecodable(path, syntax)
    return shape


def _undecodable(path: Path, syntax: uid.UID, remedy: str = "") -> VoxmixError:
    remedy = remedy or (
        "Install the extra 'compressed' (pip install '.[compressed]' in voxmix's folder), "
        "or export the series uncompressed."
    )
    name = "".join(filter(str.isprintable, syntax.name))[:120]
    return VoxmixError(f"{named(path)}: its pixels (transfer syntax {name}) cannot be decoded. {remedy}")


@contextmanager
def decoding(dataset: Dataset, path: Path) -> Iterator[None]:
    """Name the compression if the block fails. An installed decoder may not know every form of it."""
    try:
        yield
    except (RuntimeError, ValueError):
        if (syntax := dataset.file_meta.TransferSyntaxUID) in uid.UncompressedTransferSyntaxes:
            raise
        raise _undecodable(path, syntax) from None


def pixels(dataset: Dataset, path: Path, frame: int | None = None) -> np.ndarray:
    """The stored values as (frames, rows, columns), or those of one ``frame``."""
    is_single = frame is not None
    shape = check_pixels(dataset, path, is_single)
    syntax = dataset.file_meta.TransferSyntaxUID
    if frame is not None and dataset.BitsAllocated == 1 and syntax in uid.UncompressedTransferSyntaxes:
        count = shape[1] * shape[2]  # a frame may start within a byte, where pydicom cannot find it
        byte, bit = divmod(frame * count, 8)
        packed = np.frombuffer(dataset.PixelData, np.uint8)[byte : byte + count // 8 + 2]
        return np.unpackbits(packed, bitorder="little")[bit : bit + count].reshape(shape[1:])
    with decoding(dataset, path):
        return get_decoder(syntax).as_array(dataset, index=frame)[0].reshape(shape[is_single:])


def own_uid(header: Dataset, keyword: str) -> str:
    """A file's class or instance UID. If it has been emptied, the copy in the file meta group."""
    return text(header, keyword) or text(header.file_meta, f"MediaStorage{keyword}")


def given_uid(dataset: Dataset, keyword: str) -> str:
    """A UID, or blank if an anonymiser has emptied it or left a filler such as "0" or "ANONYMIZED"."""
    value = text(dataset, keyword)
    return value if is_uid(value) else ""


def is_uid(value: str) -> bool:
    return bool(re.search("[1-9]", value)) and len(value) > 1


def numbers(values: Any, count: int) -> np.ndarray:
    """An attribute as ``count`` finite numbers. Call it inside :func:`parsing`."""
    array = np.array([float(value) for value in values]).reshape(count)
    if not np.isfinite(array).all():
        raise ValueError("not finite")
    return array


def nested(items: Sequence[Dataset], *keywords: str) -> list[Dataset]:
    """The items of a sequence within a sequence, and so on, wherever those are present."""
    for keyword in keywords:
        items = [inner for item in items for inner in item.get(keyword) or ()]
    return list(items)


def text(dataset: Dataset, keyword: str) -> str:
    """An attribute as one printable line, blank if it is absent."""
    value = dataset.get(keyword)
    return "".join(sign if sign.isprintable() else " " for sign in ("" if value is None else str(value))).strip()
