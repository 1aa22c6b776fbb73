"""Sampling a structure from its contours, with no scan's grid between. Each contour stands for a slab of one slice."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from nibabel.affines import apply_affine

from ..errors import VoxmixError
from ..image.dose import MOST_SAMPLES, Dose, Samples, Shape, scatter
from ..image.grids import in_slices, slice_heights
from ..image.structures import Structure
from ..image.volume import Volume
from .contours import inside_runs, locate, united_runs
from .series import LPS_TO_RAS, runs_of
from .structures import OFF_SLICE

#: In mm: contours this close lie in one plane, and a hole may reach this far past its wall.
_SAME_PLANE, _TOUCH = 0.08, 0.05
#: The samples' rows run askew, so that neither a straight edge nor a dose gradient falls in step with them.
_ASKEW = np.array([0.8506508, 0.5257311, 0.1234567])


def follows_voxels(structure: Structure, grid: Volume) -> bool:
    """Whether an RTSTRUCT's structure was made from a mask on ``grid``: its outlines run between the voxels."""
    assert structure.outlines
    if not (contours := structure.outlines()[0]):
        return False
    indices = in_slices(grid, apply_affine(np.linalg.inv(grid.affine) @ LPS_TO_RAS, np.concatenate(contours)))
    sides = np.array([*grid.shape[:2], len(slice_heights(grid))])
    is_between = (np.abs(indices[:, :2] % 1 - 0.5) < 0.02).any(axis=1)
    is_on_slice = np.abs(indices[:, 2] - indices[:, 2].round()) < 0.05
    return bool((is_between & is_on_slice).all() and (np.abs(indices - (sides - 1) / 2) < sides / 2 + 0.02).all())


def contour_shape(
    structure: Structure, grid: Volume | None, others: Sequence[Structure] = ()
) -> tuple[Shape | None, list[str]]:
    """A structure of an RTSTRUCT as a shape, or ``None`` if it encloses nothing; and warnings.

    A slab reaches halfway to the next slice of ``grid``, also at the structure's ends. Without a grid that the contours
    lie on, their own spacing gives the slices or, if they are few, that of the ``others`` in the file.
    """
    assert structure.outlines
    contours, even_odd = structure.outlines()
    polygons = [apply_affine(LPS_TO_RAS, points) for points in contours]
    areas = [np.cross(ring - ring[0], np.roll(ring, -1, axis=0) - ring[0]).sum(axis=0) / 2 for ring in polygons]
    sizes = np.linalg.norm(np.reshape(areas, (-1, 3)), axis=1)
    if not sizes.any():
        return None, []
    normal = areas[sizes.argmax()] / sizes.max()
    normal *= np.sign(normal @ _ASKEW)  # whichever way round the contours run
    if (slices := _slices_of(grid, normal, polygons)) is not None:
        usual: float | None = np.diff(slices).max()
    else:
        slices = _distinct([polygon.mean(axis=0) @ normal for polygon in polygons])
        usual = _usual_step(slices, normal, others)
    if usual is None:
        return None, [f"'{structure.name}' is left out: it lies on one slice of unknown thickness. Pass --images."]
    below, above = _reaches(slices, usual)
    planes = np.array([np.abs(slices - polygon.mean(axis=0) @ normal).argmin() for polygon in polygons])
    thickness = (below + above)[planes]
    if any(np.ptp(ring @ normal) > 2 * OFF_SLICE * thick for ring, thick in zip(polygons, thickness, strict=True)):
        raise VoxmixError(
            f"{structure.source}: '{structure.name}' has contours that do not lie in parallel planes. "
            "Export it on the slices of its scan."
        )
    slabs, drawn = np.column_stack([slices - below, slices + above]), np.unique(planes)
    gaps = slabs[drawn[1:], 0] - slabs[drawn[:-1], 1]
    notes = [f"'{structure.name}' has {gaps.sum():.3g} mm without contours between its ends, which stay empty."]
    volume = float(sizes @ thickness)
    samples = partial(_samples, structure, polygons, planes.tolist(), slabs, normal, volume, even_odd)
    shape = Shape(samples, partial(_holds, polygons, slabs[planes], normal))
    return shape, notes * bool((gaps > _SAME_PLANE).any())


def _reaches(slices: np.ndarray, usual: float) -> np.ndarray:
    """How far each slab reaches down, and up. Towards an end or a gap it reaches as far as on its other side."""
    steps = np.where(np.diff(slices) > 1.1 * usual, np.nan, np.diff(slices))
    sides = np.array([np.append(np.nan, steps), np.append(steps, np.nan)])
    return np.nan_to_num(np.where(np.isnan(sides), sides[::-1], sides), nan=usual) / 2


def _slices_of(grid: Volume | None, normal: np.ndarray, polygons: Sequence[np.ndarray]) -> np.ndarray | None:
    """The heights of the grid's slices along ``normal``, if the polygons lie on them."""
    if grid is None or np.abs(normal @ grid.affine[:3, :2] / grid.spacing[:2]).max() > 0.01:
        return None
    start = np.linalg.solve(grid.affine, [*polygons[0][0], 1])[:2]  # near the contours, where a tilt counts least
    slices = np.sort(apply_affine(grid.affine, [[*start, height] for height in slice_heights(grid)]) @ normal)
    off = max(np.abs(slices - polygon.mean(axis=0) @ normal).min() for polygon in polygons)
    return slices if len(slices) > 1 and off <= OFF_SLICE * np.diff(slices).min() else None


def _distinct(heights: Sequence[float]) -> np.ndarray:
    ordered = np.sort(heights)
    return ordered[np.diff(ordered, prepend=-np.inf) > _SAME_PLANE]


def _usual_step(slices: np.ndarray, normal: np.ndarray, others: Sequence[Structure]) -> float | None:
    """The widest step that is no gap: one that lasts for three slices or, failing that, the file's usual one."""
    steps = np.diff(slices)
    if lasting := [run.mean() for run in runs_of(steps) if len(run) > 2]:
        return float(max(lasting))
    along = [
        points @ LPS_TO_RAS[:3, :3] @ normal for other in others if other.outlines for points in other.outlines()[0]
    ]
    in_file = np.diff(_distinct([heights.mean() for heights in along if np.ptp(heights) <= _SAME_PLANE]))
    return min([*steps, *([np.median(in_file)] if in_file.size else [])], default=None)


def _in_plane(normal: np.ndarray) -> np.ndarray:
    across = np.cross(normal, _ASKEW if abs(normal @ _ASKEW) < 0.9 else np.roll(_ASKEW, 1))
    return np.array([across, np.cross(normal, across)]) / np.linalg.norm(across)


def _holds(polygons: Sequence[np.ndarray], slabs: np.ndarray, normal: np.ndarray, points: np.ndarray) -> np.ndarray:
    """``slabs`` has the lower and the upper face of each polygon's slab."""
    axes, heights, held = _in_plane(normal), points @ normal, np.zeros(len(points), bool)
    for low, high in np.unique(slabs, axis=0):
        if (here := np.flatnonzero((heights > low - 1e-3) & (heights < high + 1e-3))).size:
            rings = (ring @ axes.T for ring in itertools.compress(polygons, slabs[:, 0] == low))
            places = np.array([np.hstack(list(locate(ring, points[here] @ axes.T, 1e-3))) for ring in rings])
            held[here] |= (places[:, 0].sum(axis=0) % 2 == 1) | places[:, 1].any(axis=0)
    return held


def _samples(
    structure: Structure,
    polygons: Sequence[np.ndarray],
    planes: Sequence[int],
    slabs: np.ndarray,
    normal: np.ndarray,
    volume_mm3: float,
    even_odd: bool,
    dose: Dose,
) -> Samples:
    step = dose.step_mm(volume_mm3)
    axes = _in_plane(normal)
    shifts = scatter(0, len(slabs))[:, :2]  # each slice has a lattice of its own, so that their errors cancel
    flat = [polygon @ axes.T / step - shifts[plane] for polygon, plane in zip(polygons, planes, strict=True)]
    try:
        runs = inside_runs(flat, planes) if even_odd else united_runs(flat, planes, _TOUCH / step)[0]
        if (runs[:, 3] - runs[:, 2]).sum() > 10 * MOST_SAMPLES:
            raise OverflowError
    except OverflowError:
        raise VoxmixError(
            f"{structure.source}: '{structure.name}' has outlines far larger than any scan. Export it again."
        ) from None
    for side in slabs.T:  # the slabs' corners have no volume, but the extremes of the dose often lie there
        corners = (
            ring + (side[slab] - ring @ normal)[:, None] * normal for ring, slab in zip(polygons, planes, strict=True)
        )
        yield np.concatenate(list(corners)), 0.0
    taken = 0
    for plane in np.unique(runs[:, 0]):
        _, rows, starts, stops = runs[runs[:, 0] == plane].T
        lengths = stops - starts
        columns = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        points = (np.column_stack([columns, np.repeat(rows, lengths)]) + shifts[plane]) * step @ axes
        low, high = slabs[plane]
        layers = math.ceil((high - low) / step)
        depth = (high - low) / layers
        for layer in range(layers):
            heights = low + depth * (layer + scatter(taken, len(points))[:, :1])
            taken += len(points)
            yield points + heights * normal, step**2 * depth / 1000
