"""Between polygons and voxels. Points are (column, row) indices, with voxel centres at whole numbers."""

from collections.abc import Iterator, Sequence

import contourpy
import numpy as np

from ..image.volume import bounding_box

#: The most times that one structure's outlines may cross a row of voxels. A body outline needs about 200,000.
MAX_CROSSINGS = 10**7
#: A hole may touch its wall, and rounding may then carry it this many voxels beyond.
TOUCH = 0.05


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
    """The closed polygons at the 0.5 level of a (columns, rows) mask, with no needless point.

    Each hole is joined to the polygon round it as a keyhole (PS3.3 C.8.8.6.3), so that no polygon is inside another.
    """
    if (box := bounding_box(plane)) is None:
        return []
    generator = contourpy.contour_generator(z=np.pad(plane[box].T, 1).astype(float), line_type="Separate")
    corner = box[0].start - 1, box[1].start - 1
    rings = [np.add(np.asarray(line)[:-1], corner) for line in generator.lines(0.5)]
    # contourpy keeps the inside on the left, so a hole runs the other way round.
    holes = [ring[:, 0] @ (steps[1:, 1] + steps[:-1, 1]) < 0 for ring in rings for steps in [_steps(ring)]]
    polygons = []
    for points in _keyholed(rings, holes) if any(holes) else rings:
        steps = _steps(points)
        before, after = steps[:-1], steps[1:]
        polygons.append(points[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]])
    return polygons


def _steps(ring: np.ndarray) -> np.ndarray:
    """The step to each point of a closed polygon, and the first again."""
    closed = np.concatenate([ring[-1:], ring, ring[:1]])
    return closed[1:] - closed[:-1]


def _keyholed(rings: Sequence[np.ndarray], holes: Sequence[bool]) -> list[np.ndarray]:
    """Cut from each hole leftwards to the next outline. The cut has no width, and runs between two rows of centres."""
    rings = [np.stack([ring, (ring + np.roll(ring, -1, axis=0)) / 2], axis=1).reshape(-1, 2) for ring in rings]
    points, stops = np.concatenate(rings), np.cumsum([len(ring) for ring in rings]).tolist()
    spans = list(zip([0, *stops], stops, strict=False))
    following = [index for start, stop in spans for index in (*range(start + 1, stop), start)]
    between = np.flatnonzero((points[:, 1] % 1 == 0.5) & (points[:, 0] % 0.5 == 0))
    along = between[np.lexsort(points[between].T)].tolist()
    to_the_left = dict(zip(along[1:], along, strict=False))
    source = list(range(len(points)))
    for (start, stop), hole in zip(spans, holes, strict=True):
        if hole:
            on_hole = between[slice(*np.searchsorted(between, [start, stop]))]
            entry = int(on_hole[points[on_hole, 0].argmin()])
            wall, back = to_the_left[entry], len(source)
            # Both ends of the cut are passed twice: wall, entry, round the hole, entry again, wall again.
            source += [entry, wall]
            following += [following[entry], following[wall]]
            following[wall], following[entry] = back, back + 1
    polygons = []
    for (start, _), hole in zip(spans, holes, strict=True):
        if not hole:
            path = [start]
            while following[path[-1]] != start:
                path.append(following[path[-1]])
            polygons.append(points[[source[index] for index in path]])
    return polygons


def united_runs(polygons: Sequence[np.ndarray], planes: Sequence[int], touch: float = TOUCH) -> tuple[np.ndarray, int]:
    """The runs as ``inside_runs`` gives them, and on how many planes the even-odd rule would have given others."""
    runs, by_polygon = inside_runs(polygons, planes), inside_runs(polygons, range(len(polygons)))
    plane_of = np.asarray(planes)[by_polygon[:, 0]]
    united, crossed = [], 0
    for plane in np.unique(plane_of):
        even_odd, here = runs[runs[:, 0] == plane], by_polygon[plane_of == plane]
        if _count(here) == _count(even_odd):  # no voxel is in two outlines
            united.append(even_odd)
        else:
            united.append(np.insert(_unite(polygons, here, touch), 0, plane, axis=1))
            crossed += _count(united[-1]) != _count(even_odd)
    return np.concatenate(united or [runs]), crossed


def _count(runs: np.ndarray) -> int:
    return int((runs[:, 3] - runs[:, 2]).sum())


def _unite(polygons: Sequence[np.ndarray], runs: np.ndarray, touch: float) -> np.ndarray:
    """From one plane's (polygon, row, start, stop) to (row, start, stop).

    Rows are cut into pieces wherever a run starts or stops, so that a polygon is a set of pieces.
    """
    cuts, ends = np.unique(np.concatenate([runs[:, [1, 2]], runs[:, [1, 3]]]), axis=0, return_inverse=True)
    pieces: dict[int, set[int]] = {}
    for index, first, last in zip(runs[:, 0].tolist(), *ends.reshape(2, -1).tolist(), strict=True):
        pieces.setdefault(index, set()).update(range(first, last))
    centres = np.column_stack([(cuts[:-1, 1] + cuts[1:, 1] - 1) // 2, cuts[:-1, 0]])

    def within(inner: int, outer: int) -> bool:
        # The corners alone would not show an edge that bridges a bay.
        stray = centres[list(pieces[inner] - pieces[outer])]
        return _covers(polygons[outer], stray, touch) and _covers(polygons[outer], polygons[inner], touch)

    order = sorted(pieces, key=lambda index: (len(pieces[index]), np.ptp(polygons[index], axis=0).sum()))
    lows, highs = (np.array([end(polygons[index], axis=0) for index in order]) for end in (np.min, np.max))
    holds: dict[int, set[int]] = {}
    solid: dict[int, set[int]] = {}

    def union(indices: set[int]) -> set[int]:
        outermost = indices.difference(*(holds[index] for index in indices))
        return set().union(*(solid[index] for index in outermost))

    for place, outer in enumerate(order):
        boxed = ((lows[:place] >= lows[place] - touch) & (highs[:place] <= highs[place] + touch)).all(axis=1)
        holds[outer] = set()
        for inner in (order[rank] for rank in np.flatnonzero(boxed)[::-1]):
            if inner not in holds[outer] and within(inner, outer) and not within(outer, inner):
                holds[outer] |= {inner, *holds[inner]}
        solid[outer] = pieces[outer] - union(holds[outer])
    kept = np.array(sorted(union(set(order))), int)
    return np.column_stack([cuts[kept], cuts[kept + 1, 1]])


def _covers(polygon: np.ndarray, points: np.ndarray, touch: float) -> bool:
    """Whether every point is inside ``polygon``, or within ``touch`` of its outline."""
    return all((inside | near).all() for inside, near in locate(polygon, points, touch))


def locate(polygon: np.ndarray, points: np.ndarray, touch: float) -> Iterator[np.ndarray]:
    """For batches of ``points``: which are inside ``polygon``, and which are within ``touch`` of its outline."""
    edges = np.roll(polygon, -1, axis=0) - polygon
    lengths, batch = np.maximum((edges**2).sum(axis=1), 1e-12), max(1, 2**16 // len(polygon))
    for start in range(0, len(points), batch):
        offsets = points[start : start + batch, None] - polygon
        above = offsets[..., 1] < 0
        side = offsets[..., 0] * edges[:, 1] - offsets[..., 1] * edges[:, 0]
        crossings = (above != np.roll(above, -1, axis=1)) & ((side < 0) == above)
        along = ((offsets * edges).sum(axis=-1) / lengths).clip(0, 1)
        distances = np.linalg.norm(offsets - along[..., None] * edges, axis=-1).min(axis=1)
        yield np.array([crossings.sum(axis=1) % 2 == 1, distances <= touch])
