"""Between polygons and voxels. Points are (column, row) indices, with voxel centres at whole numbers."""

from collections.abc import Sequence

import contourpy
import numpy as np

#: The most times that one structure's outlines may cross a row of voxels. A body outline needs about 200,000.
MAX_CROSSINGS = 10**7


def inside_runs(polygons: Sequence[np.ndarray], planes: Sequence[int]) -> np.ndarray:
    """The runs of voxel centres inside ``polygons`` by the even-odd rule, as rows of (plane, row, start, stop).

    A centre exactly on an outline is inside at the low edge and outside at the high one, so areas stay true.

    Raises:
        OverflowError: past ``MAX_CROSSINGS``, before anything of that size is made.
    """
    starts = np.concatenate(polygons).round(9)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]).round(9)
    low, high = np.sort(np.ceil([starts[:, 1], ends[:, 1]]), axis=0)
    if (high - low).sum() > MAX_CROSSINGS or np.abs(starts).max() > MAX_CROSSINGS:
        raise OverflowError
    counts = (high - low).astype(int)
    edge = np.repeat(np.arange(len(starts)), counts)
    rows = low[edge] + np.arange(len(edge)) - (counts.cumsum() - counts)[edge]
    (x, y), (dx, dy) = starts[edge].T, (ends - starts)[edge].T
    columns = np.ceil((x + (rows - y) * dx / dy).round(9))
    plane = np.repeat(planes, [len(polygon) for polygon in polygons])[edge]
    order = np.lexsort((columns, rows, plane))
    enter, leave = order[::2], order[1::2]
    runs = np.column_stack([plane[enter], rows[enter], columns[enter], columns[leave]]).astype(int)
    return runs[runs[:, 3] > runs[:, 2]]


def outlines(plane: np.ndarray) -> list[np.ndarray]:
    """The closed polygons at the 0.5 level of a (columns, rows) mask, holes included, with no needless point."""
    generator = contourpy.contour_generator(z=np.pad(plane.T, 1).astype(float), line_type="Separate")
    polygons = []
    for line in generator.lines(0.5):
        points = np.asarray(line)[:-1] - 1
        before, after = points - np.roll(points, 1, axis=0), np.roll(points, -1, axis=0) - points
        polygons.append(points[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]])
    return polygons
