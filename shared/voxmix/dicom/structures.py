"""What reading an RTSTRUCT and reading a SEG have in common."""

from collections.abc import Iterable

import numpy as np
from pydicom import Dataset

from ..image.structures import ImageReference
from .reading import text

#: How far off a slice a contour or a frame may lie, and how far apart two on one slice, as shares of the step.
OFF_SLICE, WITHIN_SLICE = 0.35, 0.1


def references(items: Iterable[Dataset]) -> set[ImageReference]:
    """The images that the items of a sequence refer to."""
    return {
        (text(item, "ReferencedSOPInstanceUID"), int(number) or None)
        for item in items
        for number in np.ravel(item.get("ReferencedFrameNumber") or 0)
    }


def fit_slices(heights: np.ndarray) -> bool:
    """Whether planes at these heights, in slice indices, are the grid's own and not those of a finer one."""
    planes = np.rint(heights)
    near = np.abs(heights - planes).max(initial=0) <= OFF_SLICE
    return bool(near and all(np.ptp(heights[planes == plane]) <= WITHIN_SLICE for plane in set(planes)))
