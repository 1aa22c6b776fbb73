"""Reading NIfTI, NRRD and MHA files, and writing NIfTI."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from scipy import ndimage

from ..errors import VoxmixError, some, unknown
from ..files import atomic
from .volume import SHEAR_LIMIT_DEGREES, Volume

SUFFIXES = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd", ".mha")
MAX_VOXELS = 2**30
MAX_LABEL_VALUE = 2**16 - 1
MAX_ORGANS = 254
#: The ending of the class probabilities that prediction saves beside a mask.
PROBABILITIES = ".probabilities.nii.gz"
REPAIRS = ("copy_header", "resample")

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_DEFLATE_RATIO = 1032  # the most that gzip and zlib can compress
_DETACHED = re.compile(rb"^(data ?file:|ElementDataFile *=(?! *LOCAL))", re.I | re.M)
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
READ_FAULTS = (OSError, EOFError, ValueError, RuntimeError, zlib.error, ImageFileError, HeaderDataError)


def stem(path: Path) -> str | None:
    """A scan's file name without its suffix; ``None`` for hidden files, saved probabilities and other kinds."""
    if path.name.endswith(PROBABILITIES):
        return None
    suffix = next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)
    return None if suffix is None or path.name.startswith(".") else path.name[: -len(suffix)]


def read_volume(path: Path) -> Volume:
    """Read one file as (channels, x, y, z), in its stored data type and axis order.

    Raises:
        VoxmixError: if the file is missing, damaged, not 3D, larger than ``MAX_VOXELS`` or without a usable affine.
    """
    if not path.is_file():
        raise VoxmixError(f"{path}: no such file. Check the path.")
    if not path.name.lower().endswith(SUFFIXES):
        raise VoxmixError(f"{path}: not a supported format. Convert it to one of {', '.join(SUFFIXES)}.")
    try:
        volume = _read_itk(path) if path.suffix.lower() in (".nrrd", ".mha") else _read_nifti(path)
    except READ_FAULTS as error:
        raise VoxmixError(f"{path}: truncated, damaged or not an image. Copy or export it again.") from error
    if volume.array.dtype.kind not in "biuf":
        raise VoxmixError(f"{path}: holds colour or complex voxels. Export it with one number a voxel.")
    if not np.isfinite(volume.affine).all() or np.linalg.matrix_rank(volume.affine[:3, :3]) < 3:
        raise VoxmixError(f"{path}: its header gives no usable spacing or direction. Export it again.")
    return volume


def read_image(paths: Sequence[Path]) -> Volume:
    """Read a scan as float32 (channels, x, y, z), from one file or from one file a channel.

    Raises:
        VoxmixError: also if the channels lie on different grids, a voxel is not finite or the scan is blank.
    """
    first = read_volume(paths[0])
    parts = [first] + [on_grid(read_volume(path), first, path, paths[0]) for path in paths[1:]]
    array = np.concatenate([part.array for part in parts], dtype=np.float32)
    low, high = array.min(axis=(1, 2, 3)), array.max(axis=(1, 2, 3))
    if not np.isfinite([low, high]).all():
        count = np.count_nonzero(~np.isfinite(array))
        raise VoxmixError(f"{some(paths)}: {count} voxel(s) are NaN or infinite. Replace them with a real value.")
    if (low == high).all():
        raise VoxmixError(f"{some(paths)}: every voxel has the same value ({low[0]:g}). Export the scan again.")
    return Volume(array, first.affine, first.header)


def read_mask(path: Path) -> Volume:
    """Read a label map as unsigned integers (x, y, z). Whole numbers stored as floats are accepted."""
    volume = read_volume(path)
    if len(volume.array) != 1:
        raise VoxmixError(f"{path}: has {len(volume.array)} channels. Merge them into one map of label values.")
    array = volume.array[0]
    low, high = array.min(), array.max()
    if not (low > -0.5 and high <= MAX_LABEL_VALUE):
        raise VoxmixError(
            f"{path}: values run from {low:g} to {high:g}, so it looks like a scan and not a label map. "
            f"Labels are whole numbers from 0 to {MAX_LABEL_VALUE}; check that the files are not swapped."
        )
    if array.dtype.kind == "f":
        whole = np.rint(array)
        values, counts = np.unique(array[np.abs(array - whole) > 1e-3], return_counts=True)
        if values.size:
            found = some(f"{value:g} ({count} voxels)" for value, count in zip(values[:999], counts, strict=False))
            raise VoxmixError(
                f"{path}: has label values that are not whole: {found}. Resample labels by nearest neighbour."
            )
        array = whole
    array = array.astype(np.uint8 if high < 255.5 else np.uint16, copy=False)
    if high > MAX_ORGANS and (distinct := np.unique(array[array > 0]).size) > MAX_ORGANS:
        raise VoxmixError(
            f"{path}: has {distinct} different values, so it looks like a scan and not a label map "
            f"(the limit is {MAX_ORGANS}). Check that the files are not swapped."
        )
    return replace(volume, array=array)


def on_grid(volume: Volume, grid: Volume, path: Path, grid_path: Path, repair: str | None = None) -> Volume:
    """Put ``volume`` on ``grid``. Flips and transpositions are free; anything more needs a named ``repair``.

    ``copy_header`` pairs the voxels by index; ``resample`` pairs them by position, taking the nearest.
    The paths are for the error message.
    """
    if repair is not None and repair not in REPAIRS:
        raise unknown("repair", repair, REPAIRS)
    turned = volume.oriented(grid.axes)
    if turned.same_grid(grid):
        array = turned.array
    elif repair == "copy_header" and volume.shape == grid.shape:
        array = volume.array
    elif repair == "resample":
        array = ndimage.affine_transform(
            volume.array,
            np.linalg.inv(volume.affine) @ grid.affine,
            output_shape=grid.shape,
            order=0,
            mode="grid-constant",
        )
        if volume.array.any() and not array.any():
            raise VoxmixError(f"{path}: lies wholly outside {grid_path}. Check that the two files belong together.")
    else:
        sizes = f", and {_size(turned)} voxels against {_size(grid)}" if turned.shape != grid.shape else ""
        remedy = (
            "If only its header is wrong, pass --repair copy_header (equal sizes only); "
            "if it was drawn on another grid, pass --repair resample."
            if volume.array.ndim == 3
            else "Register and resample the channels to one grid."
        )
        offset = turned.corner_offset_mm(grid)
        raise VoxmixError(
            f"{path}: not on the grid of {grid_path}: corners up to {offset:.2f} mm apart{sizes}. {remedy}"
        )
    return Volume(array, grid.affine, grid.header, volume.names)


def geometry_warnings(volume: Volume) -> list[str]:
    """Doubts about a header that do not keep the scan from being used."""
    warnings = []
    if volume.shear_degrees > SHEAR_LIMIT_DEGREES:
        warnings.append(
            f"its axes are sheared by {volume.shear_degrees:.1f}°, as from a tilted gantry, so distances in mm are "
            "approximate. Resample it to a rectangular grid."
        )
    if (header := volume.header) is not None:
        if not (header["sform_code"] or header["qform_code"]):
            warnings.append("its header gives no orientation, so left and right are a guess. Export it again.")
        elif header["qform_code"] and "".join(nib.aff2axcodes(header.get_qform())) != volume.axes:
            warnings.append("its sform and qform differ in orientation. The sform is used; check that it is right.")
    return warnings


def write_volume(path: Path, volume: Volume, description: str = "") -> None:
    """Write a 3D NIfTI file atomically. Of a source header only the geometry is kept, never its free text."""
    kind = nib.Nifti2Image if isinstance(volume.header, nib.Nifti2Header) else nib.Nifti1Image
    if volume.header is None:
        image = kind(volume.array, volume.affine)
        image.header.set_xyzt_units("mm")
    else:
        image = kind(volume.array, None)
        for name in _GEOMETRY_FIELDS:
            image.header[name] = volume.header[name]
    image.header["descrip"] = description
    with atomic(path) as temporary:
        nib.save(image, temporary)


def _size(volume: Volume) -> str:
    return "×".join(map(str, volume.shape))


def _check_shape(path: Path, shape: Sequence[int], channels: int = 1) -> None:
    if len(shape) < 3 or min(shape) < 1 or sum(side > 1 for side in shape[3:]) > 1:
        raise VoxmixError(f"{path}: has the shape {tuple(shape)}. Give a 3D scan, or a 4D one with channels last.")
    if math.prod(map(int, shape)) * channels > MAX_VOXELS:
        raise VoxmixError(f"{path}: {tuple(shape)} is past the limit of {MAX_VOXELS:,} voxels. Crop or resample it.")


def _check_length(path: Path, claimed_bytes: int, compressed: bool) -> None:
    """Refuse a header that claims more than its file can hold, since readers allocate before they read."""
    if claimed_bytes > path.stat().st_size * (_DEFLATE_RATIO if compressed else 1):
        raise VoxmixError(
            f"{path}: truncated, damaged or not an image: its header claims {claimed_bytes:,} bytes of voxels, "
            "more than the file can hold. Copy or export it again."
        )


def _read_nifti(path: Path) -> Volume:
    described: Any = nib.load(path)
    _check_shape(path, described.shape)
    _check_length(path, math.prod(described.shape) * described.get_data_dtype().itemsize, path.suffix.lower() == ".gz")
    with ImageOpener(path) as stream:
        file_map = {"image": nib.FileHolder(fileobj=stream.fobj)}
        array = np.asarray(type(described).from_file_map(file_map, mmap=False).dataobj)
        stream.read(2**16)  # gzip tests its checksum only at the end of the stream
    affine = described.affine.copy()
    affine[:3] *= _MM_PER_UNIT.get(int(described.header["xyzt_units"]) % 8, 1.0)
    array = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(*array.shape[:3], -1, order="F")
    return Volume(np.moveaxis(array, -1, 0), affine, described.header)


def _read_itk(path: Path) -> Volume:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    _check_shape(path, size, components)
    with path.open("rb") as stream:
        detached = _DETACHED.search(stream.read(2**16))
    if not detached:
        _check_length(path, math.prod(size) * components, compressed=True)
    image = reader.Execute()
    array = sitk.GetArrayFromImage(image).reshape(-1, *size[2::-1], components)  # (t, z, y, x, component)
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (len(size), -1))[:3, :3] * image.GetSpacing()[:3]
    affine[:3, 3] = image.GetOrigin()[:3]
    affine[:2] *= -1  # ITK's world is LPS
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys() if key.startswith("Segment")}
    names = {
        int(value): fields.get(key.replace("_LabelValue", "_Name"), "")
        for key, value in fields.items()
        if key.endswith("_LabelValue")
    }
    return Volume(array.transpose(0, 4, 3, 2, 1).reshape(-1, *size[:3]), affine, names=names)
