"""One case as the viewer's script reads it. ``script/types.d.ts`` describes the fields, and ``decode.js`` the packing.

Indices grow to the patient's left, back and feet, as near as the scan's own axes allow. Nothing is resampled.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..image.dose import Dose
from ..image.structures import Voxels
from ..image.volume import Box, Volume, axis_indices, union
from ..report.slices import display_window, organ_colours
from ..util.names import modality_of

_AXES = "LPI"
_SLAB_VOXELS = 2**21
#: A report's viewer shows the slices this far beyond the contours, which keeps its files small.
MARGIN_MM = 40.0


@dataclass(frozen=True)
class View:
    """What is shown of one case.

    Attributes:
        scan: (channels, x, y, z). Without a channel, it only gives the contours their grid.
        sets: each set's organs on the scan's grid, by name.
        channels: the channels' names, as far as they are known.
        numbers: for a DICOM series, each slice's image number by its plane.
        colours: by organ, if they must match a report's.
        is_whole: whether to keep the slices that are far from every contour.
    """

    case: str
    scan: Volume
    sets: Mapping[str, Mapping[str, Voxels]]
    channels: Sequence[str] = ()
    numbers: Mapping[int, int] | None = None
    dose: Dose | None = None
    colours: Mapping[str, str] = field(default_factory=dict)
    is_whole: bool = False


def thickest_axis(grid: Volume) -> int:
    """The axis of the thickest slices, or the axial one if none is clearly thicker than both others."""
    _, second, thickest = sorted(grid.spacing)
    return grid.spacing.index(thickest) if thickest > 1.2 * second else axis_indices("S", grid.axes)[0]


def encode(view: View) -> dict[str, Any]:
    whole = view.scan
    axis = 2 if view.numbers else thickest_axis(whole)
    box = _shown_box(view, axis)
    corner = whole.window([side.start for side in box], (1, 1, 1))
    scan = Volume(whole.array[:, *box], corner.affine).oriented(_AXES)
    numbers = [view.numbers.get(plane) if view.numbers else plane + 1 for plane in range(whole.shape[axis])][box[axis]]
    organs = list(dict.fromkeys(organ for organs in view.sets.values() for organ in organs))
    colours = {**organ_colours(organs), **view.colours}
    count = len(scan.array)
    names = view.channels if len(view.channels) == count else [f"Channel {at + 1}" for at in range(count)]
    contours = [
        {"set": name, "organ": organ, **_mask(voxels.as_volume(whole).oriented(_AXES), scan)}
        for name, of_set in view.sets.items()
        for organ, voxels in of_set.items()
    ]
    return {
        "shape": scan.shape,
        "affine": scan.affine[:3].tolist(),
        "sliceAxis": axis_indices(whole.axes[axis], _AXES)[0],
        "numbers": numbers if whole.axes[axis] in _AXES else numbers[::-1],
        "isSeries": bool(view.numbers),
        "isCut": scan.array.size < whole.array.size,
        "channels": [_channel(*channel, contours) for channel in zip(names, scan.array, strict=True)],
        "sets": list(view.sets),
        "organs": [{"name": organ, "colour": colours[organ]} for organ in colours if organ in organs],
        "contours": contours,
        "dose": view.dose and _dose(view.dose, scan),
    }


def _shown_box(view: View, axis: int) -> Box:
    scan = view.scan
    box = [slice(0, side) for side in scan.shape]
    drawn = [voxels.box for organs in view.sets.values() for voxels in organs.values()]
    if not (drawn or len(scan.array)):
        return tuple(slice(0, min(side, 64)) for side in scan.shape)
    for cut in range(3) if not len(scan.array) else [axis] if drawn and not view.is_whole else []:
        margin, side = int(MARGIN_MM / scan.spacing[cut]) + 1, union(drawn)[cut]
        box[cut] = slice(max(side.start - margin, 0), min(side.stop + margin, scan.shape[cut]))
    return tuple(box)


def _mask(mask: Volume, scan: Volume) -> dict[str, Any]:
    start = np.rint(np.linalg.solve(scan.affine, mask.affine[:, 3])[:3]).astype(int)
    bits = np.packbits(mask.array.T, axis=None, bitorder="little")
    return {"start": start.tolist(), "shape": mask.shape, "bits": _packed(bits.tobytes())}


def _channel(name: str, array: np.ndarray, contours: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    boxes = [tuple(map(slice, mask["start"], np.add(mask["start"], mask["shape"]))) for mask in contours]
    step = 1 if array.size < 2**18 else 3
    near = array[union(boxes)] if boxes else array[tuple(slice(side // 4, side - side // 4) for side in array.shape)]
    window = display_window(array[::step, ::step, ::step], near[::step, ::step, ::step])
    values = _values(array)
    modality = modality_of(name)
    is_ct = modality == "CT" or (not modality and values["low"] < -800)
    return {"name": name, "isCt": is_ct, "window": window, **values}


def _dose(dose: Dose, scan: Volume) -> dict[str, Any]:
    """The dose stays on its own grid, where the script interpolates it as :meth:`Dose.at` does."""
    return {
        "fromScan": np.linalg.solve(dose.volume.affine, scan.affine)[:3].tolist(),
        "heights": None if dose.heights is None else dose.heights.tolist(),
        **_values(dose.volume.array),
    }


def _values(array: np.ndarray) -> dict[str, Any]:
    """Whole numbers are kept exactly, if they span at most 16 bits. Others get over 3,000 levels of a round step."""
    low, high = float(array.min()), float(array.max())
    is_whole = array.dtype.kind in "iu" or all(np.array_equal(plane, np.rint(plane)) for plane in array.T)
    is_whole = is_whole and high - low < 2**16 - 1
    step = 1.0 if is_whole else float(10 ** np.ceil(np.log10((high - low or abs(high)) / 2**15)))
    low = round(low / step) * step
    planes = max(_SLAB_VOXELS // (array.shape[0] * array.shape[1]), 1)
    slabs = [_slab(array.T[at : at + planes], low, step) for at in range(0, array.shape[2], planes)]
    return {"shape": array.shape, "low": low, "high": high, "step": step, "planes": planes, "slabs": slabs}


def _slab(planes: np.ndarray, low: float, step: float) -> str:
    """Each level's difference from what its neighbours to the left and above predict, which mostly fits a byte."""
    scaled = np.subtract(planes, np.float32(low - step / 2), dtype=np.float32, order="C")
    scaled *= np.float32(1 / step)
    errors = scaled.astype(np.uint16).view(np.int16)
    errors[:, 1:] -= errors[:, :-1].copy()
    errors[:, :, 1:] -= errors[:, :, :-1].copy()
    small = errors.astype(np.int8).ravel()
    large = np.flatnonzero((small != errors.ravel()) | (small == -128))
    small[large] = -128
    return _packed(small.tobytes() + errors.ravel()[large].astype("<i2").tobytes())


def _packed(content: bytes) -> str:
    """Deflated, then five characters for four bytes. Base64 is 7% longer, and Python's own base 85 is too slow."""
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    deflated = packer.compress(content) + packer.flush()
    spare = -len(deflated) % 4
    words = np.frombuffer(deflated + bytes(spare), "<u4")
    digits = np.empty((len(words), 5), np.uint8)
    for place in range(5):
        rest = words // np.uint32(85)
        digits[:, place] = words - rest * np.uint32(85) + np.uint32(ord("#"))
        words = rest
    return str(spare) + digits.tobytes().replace(b"\\", b"~").decode()
