"""What several outlines on one slice enclose: their union, where only one that is wholly inside another is a hole."""

from collections.abc import Sequence

import numpy as np

from .contours import inside_runs

#: A hole may touch its wall, and rounding may then carry it this many voxels beyond.
TOUCH = 0.05


def united_runs(polygons: Sequence[np.ndarray], planes: Sequence[int], touch: float = TOUCH) -> tuple[np.ndarray, int]:
    """The runs as ``inside_runs`` gives them, and on how many planes the even-odd rule would have given others."""
    runs, own = inside_runs(polygons, planes), inside_runs(polygons, range(len(polygons)))
    plane_of = np.asarray(planes)[own[:, 0]]
    found, crossed = [], 0
    for plane in np.unique(plane_of):
        even_odd, here = runs[runs[:, 0] == plane], own[plane_of == plane]
        if _count(here) == _count(even_odd):  # no voxel is in two outlines
            found.append(even_odd)
        else:
            found.append(np.insert(_unite(polygons, here, touch), 0, plane, axis=1))
            crossed += _count(found[-1]) != _count(even_odd)
    return np.concatenate(found or [runs]), crossed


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
        for inner in (order[one] for one in np.flatnonzero(boxed)[::-1]):
            if inner not in holds[outer] and within(inner, outer) and not within(outer, inner):
                holds[outer] |= {inner, *holds[inner]}
        solid[outer] = pieces[outer] - union(holds[outer])
    kept = np.array(sorted(union(set(order))), int)
    return np.column_stack([cuts[kept], cuts[kept + 1, 1]])


def _covers(polygon: np.ndarray, points: np.ndarray, touch: float) -> bool:
    """Whether every point is inside ``polygon``, or within ``touch`` of its outline."""
    edges = np.roll(polygon, -1, axis=0) - polygon
    lengths, batch = np.maximum((edges**2).sum(axis=1), 1e-12), max(1, 2**16 // len(polygon))
    for start in range(0, len(points), batch):
        offsets = points[start : start + batch, None] - polygon
        above = offsets[..., 1] < 0
        side = offsets[..., 0] * edges[:, 1] - offsets[..., 1] * edges[:, 0]
        crossings = (above != np.roll(above, -1, axis=1)) & ((side < 0) == above)
        offsets = offsets[crossings.sum(axis=1) % 2 == 0]
        along = ((offsets * edges).sum(axis=-1) / lengths).clip(0, 1)
        if (np.linalg.norm(offsets - along[..., None] * edges, axis=-1).min(axis=1) > touch).any():
            return False
    return True
