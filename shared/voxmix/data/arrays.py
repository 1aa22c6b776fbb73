"""Arrays that a program hands in, checked as a file's voxels are."""

from typing import Any

import numpy as np

from ..errors import VoxmixError
from .volume import Volume


def as_scan(array: Any, affine: Any, channels: int) -> Volume:
    """As float32 (channels, x, y, z). The channels of a 4D array may come first or last."""
    if affine is None:
        raise VoxmixError("an array does not say where its voxels lie. Give its affine too, as nibabel has it.")
    voxels = np.array(_plain(array), np.float32)
    fitting = [axis for axis in (0, -1) if voxels.ndim == 4 and voxels.shape[axis] == channels]
    if len(fitting) != 1 and not (voxels.ndim == 3 and channels == 1):
        raise VoxmixError(
            f"the array is {voxels.shape}. Give three spatial axes and {channels} channel(s), either first or last."
        )
    if not np.isfinite(voxels).all():
        raise VoxmixError("the array has voxels that are NaN or infinite. Replace them with a real value.")
    if voxels.min() == voxels.max():
        raise VoxmixError(f"every voxel of the array is {voxels.max():g}. Give a scan.")
    return Volume(np.moveaxis(voxels, fitting[0], 0) if fitting else voxels[None], _checked(affine))


def as_mask(array: Any, affine: Any, name: str) -> Volume:
    voxels = _plain(array)
    if voxels.ndim != 3 or not np.array_equal(values := voxels.clip(0, 2**16 - 1).astype(np.uint16), voxels):
        raise VoxmixError(f"{name} is not a label map. Give three axes of whole numbers from 0 to 65,535.")
    return Volume(values, _checked(affine))


def _plain(array: Any) -> np.ndarray:
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def _checked(affine: Any) -> np.ndarray:
    matrix = np.array(_plain(affine), float)
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        raise VoxmixError("the affine is not that of a 3D grid. Give a 4×4 matrix from indices to RAS millimetres.")
    return matrix
