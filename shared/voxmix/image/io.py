"""Reading scans and masks, and writing NIfTI."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from ..errors import VoxmixError, some
from ..util.files import atomic, entries, walk
from ..util.names import name_key
from .flatten import flatten, no_organ, renumber, values_by_name
from .formats import NO_ORIENTATION, data_files, has_two_spacings, read_file, value_step
from .grids import interpolated_on, on_grid, union_grid
from .structures import ContourSet, Placement, Structure, Voxels
from .volume import SHEAR_LIMIT_DEGREES, Volume

SUFFIXES = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr", ".mha", ".mhd", ".hdr")
MAX_LABEL_VALUE = 2**16 - 1
MAX_ORGANS = 254
#: The ending of the class probabilities that prediction saves beside a mask.
PROBABILITIES = ".probabilities.nii.gz"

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


def stems(folder: Path) -> list[str]:
    """The ``stem`` of each scan or mask that lies directly in a folder."""
    return [name for name in map(stem, entries(folder)) if name]


def mask_files(folder: Path) -> dict[str, Path]:
    """The masks of a folder that holds one for each organ, by the organ's name."""
    masks: dict[str, tuple[str, Path]] = {}
    for path in walk(folder):
        if (name := stem(path)) and (other := masks.setdefault(name_key(name), (name, path))[1]) != path:
            raise VoxmixError(f"{other} and {path} would both be the organ '{name}'. Remove one.")
    return dict(masks.values())


def source_files(path: Path) -> list[Path]:
    """All that is read for ``path``: the file and its data files, or a folder's masks."""
    if path.is_dir():
        return [file for mask in mask_files(path).values() for file in source_files(mask)]
    with _reading(path):
        return [path, *(data_files(path) if path.exists() else ())]


def reading_marks(paths: Sequence[Path]) -> list[str]:
    """An addition to the key of files whose sform is ignored. Results made from that sform then count as stale."""
    try:
        return ["voxel size"] if any(stem(path) and has_two_spacings(path) for path in paths) else []
    except READ_FAULTS:  # reading the voxels will report it
        return []


def read_grid(path: Path) -> Volume:
    """As :func:`read_volume`, but from the header alone, with every voxel 0."""
    return _read(path, voxels=False)


def read_volume(path: Path) -> Volume:
    """Read one file as (channels, x, y, z), in its stored data type and axis order.

    Raises:
        VoxmixError: if the file is missing, damaged, not 3D, larger than ``MAX_VOXELS`` or without a usable affine.
    """
    return _read(path, voxels=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise VoxmixError(f"{error.filename or path}: cannot be read ({error.strerror}). Check its rights.") from error
    except READ_FAULTS as error:
        raise VoxmixError(f"{path}: truncated, damaged or not an image. Copy or export it again.") from error


def _read(path: Path, voxels: bool) -> Volume:
    if not path.is_file():
        raise VoxmixError(f"{path}: no such file. Check the path.")
    if not path.name.lower().endswith(SUFFIXES):
        raise VoxmixError(f"{path}: not a supported format. Convert it to one of {', '.join(SUFFIXES)}.")
    with _reading(path):
        path.open("rb").close()  # nibabel would call a file that it may not read damaged
        volume = read_file(path, voxels)
    if volume.array.dtype.kind not in "biuf":
        raise VoxmixError(f"{path}: holds colour or complex voxels. Export it with one number a voxel.")
    if not np.isfinite(volume.affine).all() or np.linalg.matrix_rank(volume.affine[:3, :3]) < 3:
        raise VoxmixError(f"{path}: its header gives no usable spacing or direction. Export it again.")
    return volume


def read_image(paths: Sequence[Path], repair: str | None = None) -> Volume:
    """Read a scan as float32 (channels, x, y, z), from one file or from one file a channel.

    The ``repair`` called ``resample`` brings the other channels to the grid of the first.

    Raises:
        VoxmixError: also if the channels lie on different grids, a voxel is not finite or the scan is blank.
    """
    parts = [first := read_volume(paths[0])]
    for path in paths[1:]:
        part = read_volume(path)
        parts.append(
            interpolated_on(part, first, path) if repair == "resample" else on_grid(part, first, path, paths[0])
        )
    array = np.concatenate([part.array for part in parts], dtype=np.float32)
    low, high = array.min(axis=(1, 2, 3)), array.max(axis=(1, 2, 3))
    if not np.isfinite([low, high]).all():
        count = np.count_nonzero(~np.isfinite(array))
        raise VoxmixError(f"{some(paths)}: {count} voxel(s) are NaN or infinite. Replace them with a real value.")
    if (low == high).all():
        raise VoxmixError(f"{some(paths)}: every voxel has the same value ({low[0]:g}). Export the scan again.")
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    return Volume(array, first.affine, first.header, notes=notes)


def read_mask(path: Path, organs: Mapping[int, str] | None = None) -> Volume:
    """Read a label map as unsigned integers (x, y, z). Whole numbers stored as floats or scaled are accepted.

    3D Slicer's segments, and the masks of a folder with one for each organ, get the values of the ``organs`` of their
    names. Without those, only a file of one layer can be read, and it keeps its values.
    """
    organs = organs or {}
    if path.is_dir():
        known = values_by_name(organs, mask_files(path))
        if not any(name_key(name) in known for name in mask_files(path)):
            raise no_organ(path, list(mask_files(path)), organs)
        return flatten(read_contours(path, lambda name: name_key(name) in known), organs)
    volume = _read_labels(path)
    return renumber(volume, path, organs) if len(volume.array) == 1 else flatten(_layers(volume, path), organs)


def read_contours(path: Path, is_wanted: Callable[[str], bool] = bool) -> ContourSet:
    """The structures of a label map or a file from 3D Slicer, or the wanted ones of a folder with a mask for each."""
    if path.is_dir():
        return _mask_folder(path, {name: file for name, file in mask_files(path).items() if is_wanted(name)})
    volume = _read_labels(path)
    if len(volume.array) > 1:
        return _layers(volume, path)
    names = {segment.value: segment.name for segment in volume.segments}
    return ContourSet.of_label_map(replace(volume, array=volume.array[0], names=names), str(path))


def _read_labels(path: Path) -> Volume:
    volume = read_volume(path)
    if len(volume.array) != 1 and not volume.segments:
        raise VoxmixError(f"{path}: has {len(volume.array)} channels. Merge them into one map of label values.")
    return replace(volume, array=_label_values(volume.array, path))


def _layers(volume: Volume, path: Path) -> ContourSet:
    """A segmentation of several layers. Only the names count, since each layer starts at 1."""
    grid, structures = volume.window((0, 0, 0), volume.shape), []
    for index, layer in enumerate(volume.array):
        values = [segment.value for segment in volume.segments if segment.layer == index]
        if not np.isin(layer, [0, *values]).all():
            raise VoxmixError(f"{path}: layer {index} has values that belong to no segment. Save it again in Slicer.")
    for name, value, layer_index in volume.segments:
        structures.append(Structure.of_mask(name, str(path), Voxels.of(volume.array[layer_index] == value), grid))
    return ContourSet(structures, str(path), grid, volume.notes)


def _mask_folder(folder: Path, files: Mapping[str, Path]) -> ContourSet:
    grids = {path: read_grid(path) for path in files.values() or list(mask_files(folder).values())[:1]}
    widest = max(grids, key=lambda path: math.prod(grids[path].shape))
    for path, mask_grid in grids.items():
        if mask_grid.offset_in(grids[widest]) is None:
            raise VoxmixError(f"{path}: not on the grid of {widest}. Export all of a case's masks on its scan's grid.")
    grid = union_grid(grids[widest], list(grids.values()), folder)
    structures = [Structure(name, str(path), partial(_place_organ_mask, path)) for name, path in files.items()]
    notes = dict.fromkeys(note for mask_grid in grids.values() for note in mask_grid.notes)
    return ContourSet(structures, str(folder), replace(grid, array=grid.window((0, 0, 0), grid.shape).array), [*notes])


def _place_organ_mask(path: Path, grid: Volume) -> Placement:
    mask = read_mask(path)
    if (voxels := Voxels.of(mask.array)) is None:
        return None, []
    cut = mask.array[voxels.box]
    if np.count_nonzero(cut == cut.max()) < voxels.count:
        values = some(np.unique(cut[cut > 0]))
        raise VoxmixError(f"{path}: has the values {values}. A mask of one organ has one value beside 0.")
    return voxels.moved(mask, grid, str(path)), []


def _label_values(array: np.ndarray, path: Path) -> np.ndarray:
    low, high = array.min(), array.max()
    if not (low > -0.5 and high <= MAX_LABEL_VALUE):
        raise VoxmixError(
            f"{path}: values run from {low:g} to {high:g}, so it looks like a scan and not a label map. "
            f"Labels are whole numbers from 0 to {MAX_LABEL_VALUE}; check that the files are not swapped."
        )
    if array.dtype.kind == "f":
        whole = np.rint(array)
        values, counts = np.unique(array[np.abs(array - whole) > 1e-3 + value_step(path) / 2], return_counts=True)
        if values.size:
            listed = some(f"{value:g} ({count} voxels)" for value, count in zip(values[:999], counts, strict=False))
            raise VoxmixError(
                f"{path}: has label values that are not whole: {listed}. Resample labels by nearest neighbour."
            )
        array = whole
    array = array.astype(np.uint8 if high < 255.5 else np.uint16, copy=False)
    if high > MAX_ORGANS and (distinct := np.unique(array[array > 0]).size) > MAX_ORGANS:
        raise VoxmixError(
            f"{path}: has {distinct} different values, so it looks like a scan and not a label map "
            f"(the limit is {MAX_ORGANS}). Check that the files are not swapped."
        )
    return array


def geometry_warnings(volume: Volume) -> list[str]:
    """Warnings about a header that do not keep the scan from being used."""
    warnings = list(volume.notes)
    if volume.shear_degrees > SHEAR_LIMIT_DEGREES:
        warnings.append(
            f"its axes are sheared by {volume.shear_degrees:.1f}°, as from a tilted gantry, so the network sees "
            "it askew. Resample it to a rectangular grid."
        )
    if (header := volume.header) is not None:
        if not (header["sform_code"] or header["qform_code"]):
            warnings.append(NO_ORIENTATION)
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
