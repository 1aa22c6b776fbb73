"""The colours of organs, and quick pictures of single slices with their predicted contours.

A picture is the scan's own pixels and the contours' paths, which the browser scales. Importing matplotlib alone would
take longer than many a prediction.
"""

import base64
import io
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import contourpy
import numpy as np
from PIL import Image

from ..image.volume import Box, Volume, organ_boxes, reorient, union

T = TypeVar("T")

_COLOURS = (
    *("#ff6b5e", "#f5c518", "#35c5f0", "#5fd35f", "#d083ff", "#ff9d33", "#ff7fc4", "#2fd6b5"),
    *("#7d96ff", "#b9d932", "#c9925e", "#a9c7d9", "#e0407b", "#2f9e6e", "#f0b9a0"),
)
_SOFT_TISSUE_HU = (-160.0, 240.0)
_MARGIN_MM = 15.0
#: A picture of more pixels is stored as a JPEG, which would show its blocks in a small one.
_LOSSLESS_PIXELS = 96**2
_TINT = np.array([255, 0, 200], np.float32)
#: By the direction across the slices, the axes that give (slice, down, across) as a radiologist views them.
_VIEWS = {"S": "SPL", "I": "IPL", "A": "AIL", "P": "PIL", "R": "RIP", "L": "LIP"}
_SIDES = {"PL": "RLA", "IL": "RLS", "IP": "APS"}


def organ_colours(labels: Iterable[T]) -> dict[T, str]:
    return dict(zip(labels, itertools.cycle(_COLOURS), strict=False))


def display_window(image: np.ndarray, near_organs: np.ndarray) -> tuple[float, float]:
    """Soft tissue for a CT, known by air near −1000 or below and tissue near 0; else the range near the organs."""
    sample = image[::2, ::2, ::2]
    if sample.min() < -800 and np.mean((near_organs > _SOFT_TISSUE_HU[0]) & (near_organs < _SOFT_TISSUE_HU[1])) > 0.2:
        return _SOFT_TISSUE_HU
    low, high = np.percentile(near_organs, (0.5, 99.5))
    return float(low), float(high if high > low else low + 1)


class SlicePictures:
    """Draws slices along the ``axis`` of a 3D ``mask`` and its ``scan``.

    Args:
        shapes: the label values of each contour, by its label.
        doubt: gives the uncertainty in a box, from 0 to a half. Box and result are in the orientation ``doubt_axes``.
    """

    def __init__(
        self,
        scan: Volume,
        mask: Volume,
        axis: int,
        shapes: Mapping[int, Sequence[int]],
        doubt: Callable[[Box], np.ndarray] | None = None,
        doubt_axes: str = "",
    ) -> None:
        axes = mask.axes
        self.axes, self.shapes, self.doubt, self.doubt_axes = _VIEWS[axes[axis]], shapes, doubt, doubt_axes
        self.grey, self.mask = (reorient(volume.array, axes, self.axes) for volume in (scan, mask))
        self.spacing = np.array(mask.oriented(self.axes).spacing[1:])
        self.boxes = organ_boxes(self.mask)

    def draw(self, index: int, label: int | None) -> dict[str, Any]:
        """The slice round one organ; or all of it, if no ``label`` is given."""
        plane = self.mask[index]
        boxes = [self.boxes[value][1:] for value in (self.shapes[label] if label else ()) if value in self.boxes]
        rows, columns = self._square(union(boxes)) if boxes else (slice(0, side) for side in plane.shape)
        plane, grey = plane[rows, columns], self.grey[index, rows, columns]
        low, high = display_window(self.grey[index, None], grey)
        pixels = ((grey - low) * np.float32(255 / (high - low))).clip(0, 255)[..., None].repeat(3, axis=2)
        if self.doubt:
            tint = self._doubt((slice(index, index + 1), rows, columns))[0, ..., None]
            pixels += 0.8 * tint * (_TINT - pixels)
        stream, kind = io.BytesIO(), "png" if plane.size <= _LOSSLESS_PIXELS else "jpeg"
        Image.fromarray(pixels.astype(np.uint8)).save(stream, kind, compress_level=1, quality=90, subsampling=0)
        present = set(np.unique(plane).tolist())
        return {
            "image": f"{kind};base64,{base64.b64encode(stream.getvalue()).decode()}",
            "pixels": list(plane.shape[::-1]),
            "mm": np.multiply(plane.shape, self.spacing)[::-1].round(2).tolist(),
            "sides": _SIDES[self.axes[1:]],
            "contours": [
                [shown, _path(np.isin(plane, values, kind="sort"))]
                for shown, values in sorted(self.shapes.items(), key=lambda pair: pair[0] == label)
                if present.intersection(values)
            ],
        }

    def _square(self, box: Box) -> Box:
        longest = max((part.stop - part.start) * mm for part, mm in zip(box, self.spacing, strict=True))
        side_mm = longest + 2 * _MARGIN_MM
        parts = []
        for part, mm, length in zip(box, self.spacing, self.mask.shape[1:], strict=True):
            size = min(round(side_mm / mm), length)
            start = min(max((part.start + part.stop - size) // 2, 0), length - size)
            parts.append(slice(start, start + size))
        return tuple(parts)

    def _doubt(self, box: Box) -> np.ndarray:
        assert self.doubt
        theirs = []
        for direction in self.doubt_axes:
            axis = ["RASLPI".index(letter) % 3 for letter in self.axes].index("RASLPI".index(direction) % 3)
            part, length = box[axis], self.mask.shape[axis]
            theirs.append(part if direction in self.axes else slice(length - part.stop, length - part.start))
        return reorient(self.doubt(tuple(theirs)), self.doubt_axes, self.axes)


def _path(inside: np.ndarray) -> str:
    """An SVG path in half pixels, of which the outlines' corners are whole numbers."""
    lines: Any = contourpy.contour_generator(z=np.pad(inside, 1)).lines(0.5)
    return "".join(f"M{' '.join(map(str, np.rint(2 * line[:-1] - 1).astype(int).ravel().tolist()))}Z" for line in lines)
