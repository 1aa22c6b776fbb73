"""A male pelvis made of simple solids, with no grid.

Lengths are in mm. The origin is the centre of the prostate, and x, y and z grow to the left, the back and the head.
Paired structures are written for the left side and mirrored.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.interpolate import PchipInterpolator

PROSTATE, BLADDER, RECTUM, SEMINAL_VESICLES = 1, 2, 3, 4
AIR_HU, FAT_HU, MUSCLE_HU = -1000.0, -100.0, 48.0
#: The trunk and the legs run on this far from the prostate.
END_MM = 600

Rows = Sequence[Sequence[float]]


class Solid(Protocol):
    def bounds(self) -> np.ndarray:
        """The low and the high corner of a box that holds the solid, as (2, 3)."""

    def distance(self, points: np.ndarray) -> np.ndarray:
        """Roughly how far points (3, ...) lie outside the surface; negative inside."""


@dataclass(frozen=True)
class Ellipsoid:
    centre: Sequence[float]
    radii: Sequence[float] | np.ndarray

    def bounds(self) -> np.ndarray:
        return np.array([np.subtract(self.centre, self.radii), np.add(self.centre, self.radii)])

    def distance(self, points: np.ndarray) -> np.ndarray:
        offsets = [axis - float(centre) for axis, centre in zip(points, self.centre, strict=True)]
        return _ellipse_distance(offsets, [float(radius) for radius in self.radii])


@dataclass(frozen=True)
class Rod:
    """A tapering rod with round ends, each given as (x, y, z, radius)."""

    start: Sequence[float]
    end: Sequence[float]

    def bounds(self) -> np.ndarray:
        ends = np.array([self.start, self.end])
        return np.array([(ends[:, :3] - ends[:, 3:]).min(axis=0), (ends[:, :3] + ends[:, 3:]).max(axis=0)])

    def distance(self, points: np.ndarray) -> np.ndarray:
        start, step = np.array([self.start, np.subtract(self.end, self.start)], np.float32)
        offsets = [points[axis] - start[axis] for axis in range(3)]
        along = np.clip(sum(offsets[axis] * step[axis] for axis in range(3)) / (step[:3] @ step[:3]), 0, 1)
        return np.sqrt(sum((offsets[axis] - along * step[axis]) ** 2 for axis in range(3))) - start[3] - along * step[3]


@dataclass(frozen=True)
class Loft:
    """A smooth solid through axial ellipses: rows of (z, x, y, first radius, second radius, degrees), feet first.

    The first radius points along x at 0 degrees and along y at 90.
    """

    sections: Rows
    _STEP_MM = 0.25

    @cached_property
    def _table(self) -> np.ndarray:
        rows = np.array(self.sections, float)
        heights = np.arange(rows[0, 0], rows[-1, 0], self._STEP_MM)
        *ellipses, degrees = PchipInterpolator(rows[:, 0], rows[:, 1:])(heights).T
        return np.array([*ellipses, np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], np.float32)

    def bounds(self) -> np.ndarray:
        x, y, first, second, cos, sin = self._table
        width, depth = np.hypot(first * cos, second * sin), np.hypot(first * sin, second * cos)
        low = [(x - width).min(), (y - depth).min(), self.sections[0][0]]
        return np.array([low, [(x + width).max(), (y + depth).max(), self.sections[-1][0]]])

    def distance(self, points: np.ndarray) -> np.ndarray:
        bottom, top = float(self.sections[0][0]), float(self.sections[-1][0])
        index = ((points[2] - bottom) / self._STEP_MM).astype(np.intp)
        x, y, first, second, cos, sin = self._table.take(index, axis=1, mode="clip")
        x, y = points[0] - x, points[1] - y
        across = _ellipse_distance([x * cos + y * sin, y * cos - x * sin], [first, second])
        return np.maximum(across, np.maximum(bottom - points[2], points[2] - top))


@dataclass(frozen=True)
class Mirrored:
    solid: Solid

    def bounds(self) -> np.ndarray:
        return np.sort(self.solid.bounds() * (-1, 1, 1), axis=0)

    def distance(self, points: np.ndarray) -> np.ndarray:
        return self.solid.distance(np.stack([-points[0], points[1], points[2]]))


@dataclass(frozen=True)
class Part:
    """Solids of one tissue, fused where they come within ``blend_mm`` of each other.

    ``rim`` is the HU and thickness of a skin, wall or cortex. ``mottle`` is how far the HU vary inside it.
    """

    solids: Sequence[Solid]
    hu: float
    rim: tuple[float, float] | None = None
    mottle: float = 0
    blend_mm: float = 4
    label: int = 0


def pelvis(rng: np.random.Generator, bladder_ml: float) -> list[Part]:
    """One patient's parts, in the order of painting: a later part displaces an earlier one."""
    return [*_body(rng), *_muscles(rng), *_vessels_and_bowel(rng), *_organs(rng, bladder_ml), *_bones(rng)]


def _body(rng: np.random.Generator) -> list[Part]:
    fat = rng.uniform(-4, 8)
    trunk = [(-85, 30, 60, 30), (-48, 22, 150, 92), (10, 19, 167, 99), (70, 12, 162, 103), (170, 0, 146, 102)]
    trunk += [(END_MM, 0, 158, 105)]
    thigh = [(-END_MM, 95, 20, 42, 46), (-230, 92, 10, 72, 78), (-90, 87, 20, 82, 92), (-20, 84, 24, 80, 88)]
    thigh += [(40, 75, 16, 60, 60)]
    solids = [
        Loft([(z, 0, y, width + fat, depth + fat, 0) for z, y, width, depth in trunk]),
        *_pair(Loft([(z, x, y, width + fat / 2, depth + fat, 0) for z, x, y, width, depth in thigh])),
    ]
    return [Part(solids, FAT_HU + rng.normal(0, 5), rim=(20, 2), mottle=8, blend_mm=10)]


def _muscles(rng: np.random.Generator) -> list[Part]:
    # fmt: off
    groups: dict[str, Rows] = {
        "quadriceps": [(-END_MM, 97, 14, 28, 28, 0), (-230, 106, -8, 46, 48, 0), (-80, 124, -4, 32, 50, 0),
                       (-20, 122, -24, 30, 24, 35), (30, 126, -30, 20, 14, 50), (75, 120, -46, 6, 6, 50)],
        "adductors": [(-380, 74, 22, 10, 12, 0), (-200, 60, 20, 28, 38, 0), (-80, 55, 6, 36, 50, 0),
                      (-35, 54, -6, 46, 24, 42), (-12, 48, -20, 30, 12, 35), (4, 48, -34, 12, 5, 20)],
        "hamstrings": [(-END_MM, 95, 44, 18, 12, 0), (-220, 92, 58, 36, 20, 0), (-90, 86, 56, 26, 16, 0),
                       (-35, 88, 42, 30, 12, 0), (15, 96, 42, 30, 9, -10)],
        "gluteus maximus": [(-100, 102, 72, 18, 8, -25), (-55, 82, 76, 56, 21, -14), (0, 82, 74, 68, 24, -18),
                            (50, 80, 74, 62, 22, -24), (105, 62, 82, 28, 8, -24)],
        "gluteus medius": [(0, 138, 16, 10, 16, 0), (40, 124, 17, 23, 40, 12), (80, 108, 22, 24, 56, 28),
                           (135, 108, 16, 8, 44, 30)],
        "iliopsoas": [(-55, 98, 8, 7, 7, 0), (-15, 90, -30, 14, 12, 0), (25, 86, -38, 17, 13, 0),
                      (80, 74, -16, 19, 24, 20), (150, 45, 12, 19, 21, 0), (300, 28, 28, 7, 8, 0)],
        "obturator internus": [(-32, 32, 10, 22, 4, 58), (-8, 43, 12, 36, 10, 68), (18, 52, 18, 32, 7, 82),
                               (45, 56, 20, 14, 3, 90)],
        "levator ani": [(-42, 12, 28, 20, 4, 88), (-18, 22, 34, 28, 3, 98), (8, 35, 56, 24, 2.5, 125)],
        "piriformis": [(32, 80, 48, 14, 5, -20), (54, 58, 62, 28, 10, -35), (76, 38, 68, 12, 6, -35)],
        "rectus abdominis": [(8, 12, -46, 10, 4, 0), (45, 21, -66, 20, 7, 5), (110, 31, -80, 29, 6, 8),
                             (END_MM, 36, -82, 33, 6, 10)],
        "obliques": [(35, 62, -58, 12, 3, 20), (100, 92, -56, 36, 8, 42), (170, 118, -12, 54, 10, 78),
                     (END_MM, 128, -8, 54, 9, 80)],
        "erector spinae": [(75, 14, 96, 9, 4, 0), (150, 30, 72, 26, 17, 0), (END_MM, 32, 72, 28, 18, 0)],
    }
    # fmt: on
    bulk, hu = rng.uniform(0.98, 1.1), rng.normal(MUSCLE_HU, 3)
    solids: list[Solid] = []
    for rows in groups.values():
        size = bulk * rng.uniform(0.96, 1.04)
        solids += _pair(Loft(np.multiply(rows, (1, 1, 1, size, size, 1)).tolist()))
    solids += _rods((0, 2, -14, 9), (0, 5, -42, 10), (0, -22, -50, 12), (0, -66, -46, 12))  # urethra and penis
    solids.append(Rod((0, 32, -58, 10), (0, 28, -32, 12)))  # anal canal
    return [Part([solid], hu, mottle=8) for solid in solids]


def _vessels_and_bowel(rng: np.random.Generator) -> list[Part]:
    artery = _rods((72, -26, -110, 4), (66, -48, -10, 4.5), (58, -44, 35, 4.5), (44, 0, 100, 5), (5, -6, 180, 7))
    vein = _rods((66, -16, -110, 4), (55, -46, -10, 5), (51, -33, 35, 5.5), (36, 12, 100, 6), (8, 4, 180, 7))
    parts = [Part(_pair(*artery, *vein), 42, blend_mm=1), Part([Rod((5, -6, 180, 9), (8, 0, END_MM, 11))], 42)]
    for height in range(82, 320, 20):
        reach = min(0.5 * height, 85)
        knots = [
            (x + rng.normal(0, 4), rng.uniform(-56, -14), height + rng.normal(0, 6), rng.uniform(8, 12))
            for x in np.linspace(-reach, reach, 5)
        ]
        x, y, z, radius = knots[rng.integers(len(knots))]
        parts.append(Part(_rods(*knots), 15, rim=(35, 2.5), mottle=25))
        parts.append(Part([Ellipsoid((x, y - 2, z), (radius, radius / 2, radius / 2))], -900))
    return parts


def _organs(rng: np.random.Generator, bladder_ml: float) -> list[Part]:
    gland = _radii(rng, float(np.clip(rng.lognormal(np.log(42), 0.3), 25, 75)), (1.15, 0.9, 1))
    _, back, base = gland
    prostate = [Ellipsoid((0, 0, 0), gland), Ellipsoid((0, 0.15 * back, 0.3 * base), gland * (0.98, 0.85, 0.62))]

    # A bladder rests on the prostate and fills upwards and forwards.
    sac = _radii(rng, bladder_ml, (1.08, 1.05, 0.88 * (bladder_ml / 400) ** 0.15))
    centre = (rng.normal(0, 2), 14 - 0.72 * sac[1], base - 4 + sac[2])
    bladder: list[Solid] = [Ellipsoid(centre, sac), Rod((0, -3, base, 8), (*centre, 0.6 * sac.min()))]
    wall_mm = float(np.clip(4 * (120 / bladder_ml) ** 0.5, 2.5, 5))

    # The rectum touches the prostate, then follows the hollow of the sacrum.
    width, sway = rng.uniform(12.5, 19), rng.normal(0, 5)
    course = [
        (-32, 0, 29, 10),
        (-18, 0, back + 0.8 * width + 1, 0.8 * width),
        (0, 0.2 * sway, back + width + 1, width),
        (25, 0.5 * sway, back + width + 14, width * rng.uniform(0.9, 1.1)),
        (48, sway, 56, width * rng.uniform(0.75, 0.95)),
        (66, 1.6 * sway, 48, 12),
    ]
    rectum = Loft([(z, x, y, 1.1 * radius, radius, 0) for z, x, y, radius in course])
    sigmoid = _rods((1.6 * sway, 48, 66, 12), (14, 32, 86, 12), (36, 10, 108, 12), (72, -14, 135, 13))
    gas = [
        Ellipsoid((x + rng.normal(0, 1), y - 0.1 * radius, z), radius * rng.uniform((0.45, 0.4, 0.6), (0.8, 0.65, 1.1)))
        for z, x, y, radius in course[2:5]
        if rng.random() < 0.35
    ]

    lobes: list[Solid] = []
    length, girth = rng.uniform(0.85, 1.15, 2)
    for side in (-1, 1):
        root = np.array([6 * side, 0.7 * back, base - 1])
        tip = root + length * (np.array([25 * side, 15, 17]) + rng.normal(0, 2, 3))
        lobes += _rods((*root, 5), (*(0.45 * root + 0.55 * tip + (0, -1, 1)), 8 * girth), (*tip, 6 * girth))

    return [
        Part(sigmoid, 15, rim=(38, 3), mottle=40),
        Part(lobes, rng.normal(32, 3), mottle=6, label=SEMINAL_VESICLES),
        Part([rectum], rng.normal(15, 8), rim=(38, 3.5), mottle=35, label=RECTUM),
        *(Part([pocket], -950, label=RECTUM) for pocket in gas),
        Part(bladder, rng.normal(10, 3), rim=(36, wall_mm), blend_mm=8, label=BLADDER),
        Part(prostate, rng.normal(40, 2), mottle=4, blend_mm=2, label=PROSTATE),
    ]


def _bones(rng: np.random.Generator) -> list[Part]:
    # fmt: off
    hip: list[Solid] = [
        Loft([(-48, 52, 38, 10, 6, 45), (-32, 61, 42, 16, 12, 60), (-8, 67, 32, 17, 11, 90), (12, 71, 6, 40, 13, 94),
              (32, 79, 4, 36, 21, 105), (48, 82, 6, 37, 15, 112), (72, 83, 12, 50, 8, 120),
              (105, 84, 16, 68, 6.5, 126), (135, 92, 10, 60, 6, 124), (150, 102, 6, 26, 4, 122)]),  # ischium, ilium
        *_rods((10, -33, -16, 7), (11, -39, 2, 9), (36, -36, 9, 7), (64, -24, 18, 10)),  # pubis
        *_rods((10, -33, -16, 7), (26, -2, -38, 6), (50, 34, -43, 8)),  # its lower ramus
    ]
    sacrum = Loft([(-4, 0, 82, 4, 3, 0), (15, 0, 89, 11, 5, 0), (45, 0, 91, 28, 7, 0), (75, 0, 80, 42, 11, 0),
                   (102, 0, 58, 50, 17, 0), (122, 0, 42, 30, 18, 0)])
    # fmt: on
    x, y, z, radius = 87, -2, 14, rng.uniform(21, 24)
    twist = rng.normal(0, 4)
    femur: list[Solid] = [
        Ellipsoid((x, y, z), (radius,) * 3),
        Rod((x, y, z, 15), (124, 14 + twist, -18, 15)),
        Rod((135, 22 + twist, 0, 12), (124, 18 + twist, -42, 18)),
        Rod((122, 18 + twist, -42, 10), (106, 28, -48, 6)),
    ]
    shaft = Loft([(-END_MM, 95, 16, 15, 15, 0), (-200, 108, 4, 14, 15, 0), (-44, 124, 17 + twist, 16, 17, 0)])
    spine: list[Solid] = []
    for level in range(128, END_MM, 35):
        spine += [Loft([(level, 0, 32, 24, 17, 0), (level + 27, 0, 30, 24, 17, 0)])]
        spine += _pair(*_rods((14, 45, level + 16, 5), (12, 62, level + 14, 5), (0, 72, level + 9, 5)))

    bone = Part([], rng.normal(160, 25), rim=(rng.normal(800, 60), 2.5), mottle=45, blend_mm=6)
    return [
        Part([Loft([(118, 0, 34, 23, 16, 0), (END_MM, 0, 30, 23, 16, 0)])], 75),  # discs
        Part([Ellipsoid((0, -36, -6), (7, 8, 16))], 75),  # symphysis
        replace(bone, solids=[sacrum, *spine], rim=(550, 2)),
        replace(bone, solids=_pair(*hip)),
        Part(_pair(Ellipsoid((x, y, z), (radius + 3,) * 3)), 70),  # the joint space hollows the acetabulum
        Part(_pair(shaft), 0, rim=(1200, 6)),
        replace(bone, solids=_pair(*femur), hu=bone.hu + 70, rim=(700, 2)),
    ]


def _radii(rng: np.random.Generator, volume_ml: float, proportions: Sequence[float]) -> np.ndarray:
    """The radii of an ellipsoid of this volume and about these proportions."""
    radii = proportions * rng.uniform(0.92, 1.08, 3)
    return radii * np.cbrt(750 * volume_ml / (np.pi * radii.prod()))


def _rods(*knots: Sequence[float]) -> list[Solid]:
    return [Rod(start, end) for start, end in itertools.pairwise(knots)]


def _pair(*solids: Solid) -> list[Solid]:
    return [*solids, *map(Mirrored, solids)]


def _ellipse_distance(offsets: Sequence[np.ndarray], radii: Sequence[float | np.ndarray]) -> np.ndarray:
    """The level of the ellipse's equation over its slope, which is exact at the surface."""
    squares = [(offset / radius) ** 2 + 1e-9 for offset, radius in zip(offsets, radii, strict=True)]
    level = np.sqrt(sum(squares))
    slope = np.sqrt(sum(square / radius**2 for square, radius in zip(squares, radii, strict=True)))
    return level * (level - 1) / slope
