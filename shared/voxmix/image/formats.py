"""The file formats of scans: NIfTI and Analyze through nibabel, NRRD and MetaImage through ITK."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.openers import ImageOpener

from ..errors import VoxmixError
from .volume import Segment, Volume

MAX_VOXELS = 2**30
MAX_HEADER_BYTES = 2**20
MAX_DATA_FILES = 2**14
NO_ORIENTATION = "its header gives no orientation, so left and right are a guess. Export it again."

_ITK_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_DEFLATE_RATIO = 1032  # the most that gzip and zlib can compress
_DATA_FILE = re.compile(rb"^[ \t]*(?:data ?file:(?!=)|ElementDataFile[ \t]*[=:])(.*)$", re.I | re.M)
_NUMBERED = re.compile(r"([^%]*%0?\d?d[^%]*?)\s+(-?\d+)\s+(-?\d+)\s+(-?[1-9]\d*)(\s+\d+)?")


def read_file(path: Path, voxels: bool = True) -> Volume:
    """A file as (channels, x, y, z). Without ``voxels`` only the header is read, and the array is a view of one 0."""
    return (_read_itk if path.suffix.lower() in _ITK_READERS else _read_nibabel)(path, voxels)


def data_files(path: Path) -> list[Path]:
    """The other files that a header keeps its voxels in.

    Raises:
        VoxmixError: if one is missing, or lies neither beside the header nor below it.
    """
    if path.suffix.lower() == ".hdr":
        candidates = [path.with_suffix(suffix) for suffix in (".img", ".IMG", ".img.gz")]
        files = [next(filter(Path.exists, candidates), candidates[0])]
        files += filter(Path.is_file, [path.with_suffix(".mat")])  # where SPM keeps the position
    else:
        names = _data_names(path) if path.suffix.lower() in _ITK_READERS else []
        folder = Path(os.path.normpath(path.absolute().parent))
        for name in names:
            if ".." in Path(name).parts or not (folder / name).is_relative_to(folder):
                raise VoxmixError(f"{path}: its data file '{name}' lies outside its folder. Put it beside the header.")
        files = [path.parent / name for name in names]
    if missing := next((file for file in files if not file.is_file()), None):
        raise VoxmixError(f"{path}: its data file {missing.name} is missing. Copy it beside the header.")
    return files


def value_step(path: Path) -> float:
    """The gap between the values that a file of scaled integers can hold, and 0 for any other file."""
    if path.suffix.lower() in _ITK_READERS:
        return 0.0
    image: Any = nib.load(path)
    step = abs(float(image.dataobj.slope))
    return step if image.get_data_dtype().kind in "iu" and step < 1 else 0.0


def has_two_spacings(path: Path) -> bool:
    """Whether the sform of a NIfTI file contradicts its voxel size, and is therefore ignored."""
    return path.suffix.lower() not in _ITK_READERS and _sform_is_off(nib.load(path))


def _data_names(path: Path) -> list[str]:
    with path.open("rb") as stream:
        header = stream.read(MAX_HEADER_BYTES)
    if path.suffix.lower() in (".nrrd", ".nhdr"):
        header = re.split(rb"\r?\n\r?\n", header, maxsplit=1)[0]
    if not (match := _DATA_FILE.search(header)):
        if len(header) == MAX_HEADER_BYTES:
            raise ValueError("the header does not end")
        return []
    name = os.fsdecode(match[1].strip())
    if name.upper() == "LOCAL":
        return []
    if re.fullmatch(r"LIST(\s+\d+D?)?", name):
        return [os.fsdecode(line.strip()) for line in header[match.end() :].splitlines() if line.strip()]
    if numbered := _NUMBERED.fullmatch(name):
        first, last, step = map(int, numbered.group(2, 3, 4))
        if (last - first) // step >= MAX_DATA_FILES:
            raise VoxmixError(f"{path}: names over {MAX_DATA_FILES:,} data files. Save it as one file.")
        return [numbered[1] % number for number in range(first, last + (1 if step > 0 else -1), step)]
    return [name]


def _check_shape(path: Path, shape: Sequence[int], channels: int = 1) -> None:
    if len(shape) < 3 or min(shape) < 1 or sum(side > 1 for side in shape[3:]) > 1:
        raise VoxmixError(f"{path}: has the shape {tuple(shape)}. Give a 3D scan, or a 4D one with channels last.")
    if math.prod(map(int, shape)) * channels > MAX_VOXELS:
        raise VoxmixError(f"{path}: {tuple(shape)} is past the limit of {MAX_VOXELS:,} voxels. Crop or resample it.")


def _check_length(path: Path, files: Sequence[Path], claimed_bytes: int, compressed: bool) -> None:
    """Refuse a header that claims more than its ``files`` can hold, since readers allocate before they read."""
    if claimed_bytes > sum(file.stat().st_size for file in files) * (_DEFLATE_RATIO if compressed else 1):
        raise VoxmixError(
            f"{path}: truncated, damaged or not an image: its header claims {claimed_bytes:,} bytes of voxels, "
            "more than the file can hold. Copy or export it again."
        )


def _read_nibabel(path: Path, voxels: bool) -> Volume:
    data = next(iter(data_files(path)), path)
    described: Any = nib.load(path)
    shape = described.shape
    _check_shape(path, shape)
    _check_length(path, [data], math.prod(shape) * described.get_data_dtype().itemsize, data.suffix.lower() == ".gz")
    array = np.broadcast_to(np.uint8(0), (math.prod(shape[3:]), *shape[:3]))
    if voxels:
        with ImageOpener(data) as stream:
            file_map = described.file_map | {"image": nib.FileHolder(fileobj=stream.fobj)}
            array = np.asarray(type(described).from_file_map(file_map, mmap=False).dataobj)
            stream.read(2**16)  # gzip tests its checksum only at the end of the stream
        array = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(*shape[:3], -1, order="F")
        array = np.moveaxis(array, -1, 0)
    header, affine, notes = described.header, described.affine.copy(), []
    if not isinstance(header, nib.Nifti1Header):
        return Volume(array, affine, notes=[f"it is a plain Analyze file: {NO_ORIENTATION}"])
    if _sform_is_off(described):
        # ITK and MONAI both keep the voxel size. A mask repeats the header, so each lays it exactly on its scan.
        steps, sizes = nib.affines.voxel_sizes(affine), header["pixdim"][1:4]
        affine = header.get_qform() if header["qform_code"] else affine * [*(sizes / steps), 1]
        stated, used = ("×".join(f"{side:.4g}" for side in spacing) for spacing in (steps, sizes))
        notes.append(
            f"its header disagrees with itself: the sform has steps of {stated}, and the voxel size is {used}. "
            "The voxel size is used, as in ITK and MONAI; check that it is right."
        )
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return Volume(array, affine, header, notes=notes)


def _sform_is_off(image: Any) -> bool:
    header = image.header
    if not isinstance(header, nib.Nifti1Header) or not header["sform_code"]:
        return False
    axes, sizes = image.affine[:3, :3], header["pixdim"][1:4]
    steps = np.linalg.norm(axes, axis=0)
    if not (np.isfinite([steps, sizes]).all() and steps.all()) or np.allclose(steps, sizes, rtol=1e-3, atol=0):
        return False
    # With a tilted gantry the third size may be the slices' distance, which is less than the step between them.
    if np.allclose([*steps[:2], abs(np.linalg.det(axes))], [*sizes[:2], sizes.prod()], rtol=1e-3, atol=0):
        return False
    with ImageOpener(image.file_map.get("header", image.file_map["image"]).filename) as stream:
        stored = type(header).from_fileobj(stream, check=False)
    return bool(stored["pixdim"][1:4].all())  # nibabel turns a size that was never filled in into 1


def _read_itk(path: Path, voxels: bool) -> Volume:
    import SimpleITK as sitk

    files = data_files(path) or [path]
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_ITK_READERS[path.suffix.lower()])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    _check_shape(path, size, components)
    _check_length(path, files, math.prod(size) * components, compressed=True)
    array = np.broadcast_to(np.uint8(0), (math.prod(size[3:]) * components, *size[:3]))
    geometry = reader
    if voxels:
        geometry = reader.Execute()
        array = sitk.GetArrayFromImage(geometry)
        array = array.reshape(-1, *size[2::-1], components)  # (t, z, y, x, component)
        array = array.transpose(0, 4, 3, 2, 1).reshape(-1, *size[:3])
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(geometry.GetDirection(), (len(size), -1))[:3, :3] * geometry.GetSpacing()[:3]
    affine[:3, 3] = geometry.GetOrigin()[:3]
    affine[:2] *= -1  # ITK's world is LPS
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.startswith("Segment")}
    return Volume(array, affine, segments=_segments(fields, len(array)))


def _segments(fields: dict[str, str], layers: int) -> list[Segment]:
    """Before version 4.11, 3D Slicer gave each segment a layer of its own, and wrote neither layer nor value."""
    numbers = {int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(\d+)_(Name|LabelValue)", key))}
    segments = []
    for number in sorted(numbers):
        name, value, layer = (fields.get(f"Segment{number}_{key}") for key in ("Name", "LabelValue", "Layer"))
        name = (name or "").encode(errors="surrogateescape").decode(errors="replace").strip()
        if value or len(numbers) == layers:
            segments.append(Segment(name or f"label_{value}", int(value or 1), int(layer or (0 if value else number))))
    if not all(0 <= segment.layer < layers for segment in segments):
        raise ValueError("a segment lies in a layer that the file lacks")
    return segments
