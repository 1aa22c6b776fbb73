"""Synthetic planning CTs of the male pelvis with four contoured organs, from three imaginary clinics.

They are for demonstrations and tests. A score on them says nothing about accuracy on patients.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from ..errors import VoxmixError, some, unknown
from ..image.formats import MAX_VOXELS
from ..image.io import stem, write_volume
from ..image.volume import Box, Volume
from ..util.console import progress
from ..util.files import write_json, write_text
from . import anatomy

LABELS: dict[int, str] = {
    anatomy.PROSTATE: "prostate",
    anatomy.BLADDER: "bladder",
    anatomy.RECTUM: "rectum",
    anatomy.SEMINAL_VESICLES: "seminal_vesicles",
}
FIELD_OF_VIEW_MM = (360, 240, 150)

_SCAN_CENTRE_MM = (0, 14, 30)  # in the anatomy's coordinates
_BLUR_MM = 0.7
_SLAB_VOXELS = 2**21


@dataclass(frozen=True)
class Clinic:
    """A scanner and a drinking protocol. ``noise_hu`` is a standard deviation, and ``bladder_ml`` a nominal range."""

    spacing: tuple[float, float, float]
    noise_hu: float
    bladder_ml: tuple[float, float]


CLINICS: dict[str, Clinic] = {
    "A": Clinic(spacing=(2.75, 2.75, 3.0), noise_hu=8, bladder_ml=(150, 250)),
    "B": Clinic(spacing=(2.5, 2.5, 4.0), noise_hu=12, bladder_ml=(250, 360)),
    "C": Clinic(spacing=(3.0, 3.0, 3.5), noise_hu=18, bladder_ml=(70, 150)),
}


def make_phantom(
    clinic: str = "A",
    seed: int = 0,
    *,
    shape: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    offset_mm: Sequence[float] = (0, 0, 0),
) -> tuple[Volume, Volume]:
    """One patient's CT (int16 HU) and label map (uint8), stored LPS on a grid centred on the world's origin.

    ``clinic`` and ``seed`` fix the patient, whatever the grid. ``spacing`` defaults to the clinic's, and ``shape`` to
    what covers ``FIELD_OF_VIEW_MM``. ``offset_mm`` moves the patient along the array's axes: left, back and up.

    >>> image, label = make_phantom("C", seed=3)
    >>> image.shape, image.axes
    ((120, 80, 43), 'LPS')

    Raises:
        VoxmixError: if the clinic is unknown, the seed is negative or the grid is impossible.
    """
    site = _clinic(clinic)
    if seed < 0:
        raise VoxmixError(f"the seed is {seed}. Give a whole number from 0 up.")
    steps = _triple("spacing", site.spacing if spacing is None else spacing, positive=True)
    sides = np.ceil(FIELD_OF_VIEW_MM / steps if shape is None else _triple("shape", shape, positive=True))
    if sides.prod() > MAX_VOXELS:
        raise VoxmixError(f"the grid is past the limit of {MAX_VOXELS:,} voxels. Give a smaller shape.")
    origin = -(sides - 1) / 2 * steps
    first = origin - _triple("offset_mm", offset_mm)
    axes = [first[axis] + steps[axis] * np.arange(sides[axis]) for axis in range(3)]

    rng = np.random.default_rng([zlib.crc32(clinic.encode()), seed])
    pose = _Pose(rng)
    parts = anatomy.pelvis(rng, rng.uniform(*site.bladder_ml))
    hu, label = _render(parts, pose, axes, edge_mm=float(steps.min()))
    image = _scan(hu, steps, site.noise_hu, rng)

    affine = np.diag([*steps, 1.0])
    affine[:3, 3] = origin
    affine[:2] *= -1  # LPS to RAS
    return Volume(image, affine), Volume(label, affine)


def write_phantoms(folder: Path, counts: Mapping[str, int], seed: int = 0) -> None:
    """Write ``counts[clinic]`` patients of each clinic as a Decathlon-layout data set, with ``cases.csv``.

    A case such as ``A_001`` depends on its name and ``seed`` alone, so a larger set contains a smaller one.

    Raises:
        VoxmixError: if a clinic is unknown, no case is asked for, or the folder holds other scans.
    """
    for clinic in counts:
        _clinic(clinic)
    if not any(counts.values()) or min(counts.values()) < 0:
        raise VoxmixError(f"the numbers of cases are {dict(counts)}. Ask for at least one, and none below zero.")
    if seed < 0:
        raise VoxmixError(f"the seed is {seed}. Give a whole number from 0 up.")
    cases = {f"{clinic}_{n:03d}": (clinic, n) for clinic, count in counts.items() for n in range(1, count + 1)}
    if others := sorted({name for path in folder.glob("imagesTr/*") if (name := stem(path))} - cases.keys()):
        raise VoxmixError(f"{folder}: already holds other cases ({some(others)}). Choose an empty folder.")

    files = {case: {"image": f"./imagesTr/{case}.nii.gz", "label": f"./labelsTr/{case}.nii.gz"} for case in cases}
    for case, (clinic, number) in progress(cases.items(), "Making phantoms"):
        volumes = make_phantom(clinic, (int(seed) << 32) + number)
        for name, volume in zip(files[case].values(), volumes, strict=True):
            write_volume(folder / name, volume, "synthetic")
    rows = [f"{case},{case},{clinic}\n" for case, (clinic, _) in cases.items()]
    write_text(folder / "cases.csv", "case,patient,site\n" + "".join(rows))
    description = {
        "name": "PelvisPhantoms",
        "description": "Synthetic planning CTs of the male pelvis. Every case is synthetic; none shows a person.",
        "tensorImageSize": "3D",
        "modality": {"0": "CT"},
        "labels": {"0": "background", **{str(value): name for value, name in LABELS.items()}},
        "numTraining": len(cases),
        "numTest": 0,
        "training": list(files.values()),
        "test": [],
    }
    write_json(folder / "dataset.json", description)


class _Pose:
    """A patient's size, tilt, position and irregularity, as a map from the scanner's mm to the anatomy's.

    The map is a sum of one function of each scanner axis, so a whole grid costs two additions a coordinate.
    """

    _WAVE_MM = (1.1, 0.45)
    _WAVELENGTH_MM = ((90, 180), (35, 60))

    def __init__(self, rng: np.random.Generator) -> None:
        turn = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * (6, 2, 3), degrees=True).as_matrix()
        self.matrix = turn / (rng.uniform(0.93, 1.01) * rng.uniform(0.97, 1.03, 3))
        self.shift = _SCAN_CENTRE_MM + rng.uniform(-1, 1, 3) * (6, 6, 5)
        self.frequencies = np.array([2 * np.pi / rng.uniform(*span, (3, 3, 1)) for span in self._WAVELENGTH_MM])
        self.phases = rng.uniform(0, 2 * np.pi, self.frequencies.shape)
        self._inverse = np.linalg.inv(self.matrix)

    def points(self, axes: Sequence[np.ndarray]) -> np.ndarray:
        """Where a grid's voxels lie in the anatomy, as (3, x, y, z)."""
        terms = []
        for axis, mm in enumerate(axes):
            waves = np.sin(self.frequencies[:, axis] * mm + self.phases[:, axis])
            term = np.outer(self.matrix[:, axis], mm) + np.tensordot(self._WAVE_MM, waves, 1) + self.shift[:, None] / 3
            terms.append(term.astype(np.float32))
        return terms[0][:, :, None, None] + terms[1][:, None, :, None] + terms[2][:, None, None, :]

    def reach(self, solid: anatomy.Solid, margin_mm: float) -> np.ndarray:
        """The low and the high corner of a box in the scanner that holds all within ``margin_mm`` of the solid."""
        low, high = solid.bounds()
        centre = self._inverse @ ((low + high) / 2 - self.shift)
        half = np.abs(self._inverse) @ ((high - low) / 2 + margin_mm + 3 * sum(self._WAVE_MM))
        return np.array([centre - half, centre + half])


def _render(
    parts: Sequence[anatomy.Part], pose: _Pose, axes: Sequence[np.ndarray], edge_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Noiseless HU and labels. Edges ramp over ``edge_mm``, so a wall thinner than a voxel fades and does not break."""
    shape = [len(mm) for mm in axes]
    hu, label = np.full(shape, anatomy.AIR_HU, np.float32), np.zeros(shape, np.uint8)
    reaches = [[pose.reach(solid, (edge_mm + part.blend_mm) / 2) for solid in part.solids] for part in parts]
    thickness = max(_SLAB_VOXELS // (shape[1] * shape[2]), 1)
    for start in range(0, shape[0], thickness):
        slab = slice(start, start + thickness)
        grid = [axes[0][slab], axes[1], axes[2]]
        points = pose.points(grid)
        texture = _texture(points)
        for part, corners in zip(parts, reaches, strict=True):
            if fused := _fuse(part, corners, grid, points):
                box, distance = fused
                tissue = float(part.hu) + part.mottle * texture[box]
                if part.rim:
                    rim_hu, rim_mm = map(float, part.rim)
                    tissue += (rim_hu - tissue) * np.clip(0.5 + (distance + rim_mm) / edge_mm, 0, 1)
                region = hu[slab][box]
                region += (tissue - region) * np.clip(0.5 - distance / edge_mm, 0, 1)
                label[slab][box][distance < 0] = part.label
    return hu, label


def _fuse(
    part: anatomy.Part, reaches: Sequence[np.ndarray], grid: Sequence[np.ndarray], points: np.ndarray
) -> tuple[Box, np.ndarray] | None:
    """The box round a part and the distance to its surface there; ``None`` if the part is off the grid."""
    visible = []
    for solid, corners in zip(part.solids, reaches, strict=True):
        low, high = np.array([mm.searchsorted(ends) for mm, ends in zip(grid, corners.T, strict=True)]).T
        if (low < high).all():
            visible.append((solid, low, high))
    if not visible:
        return None
    _, lows, highs = zip(*visible, strict=True)
    start, stop = np.min(lows, axis=0), np.max(highs, axis=0)
    distance = np.full(stop - start, np.inf, np.float32)
    for solid, low, high in visible:
        to_solid = solid.distance(points[:, *map(slice, low, high)])
        rest = distance[tuple(map(slice, low - start, high - start))]
        fillet = np.maximum(part.blend_mm - np.abs(to_solid - rest), 0) ** 2 / (4 * part.blend_mm)
        rest[...] = np.minimum(to_solid, rest) - fillet
    return tuple(map(slice, start, stop)), distance


def _texture(points: np.ndarray) -> np.ndarray:
    """Blotches about a centimetre wide, from -1 to 1, that are fixed to the anatomy and not to the grid."""
    x, y, z = points
    return np.sin(0.37 * x + 2 * np.sin(0.23 * y + 0.11 * z)) * np.sin(0.31 * y + 2 * np.sin(0.27 * z + 0.13 * x))


def _scan(hu: np.ndarray, spacing: np.ndarray, noise_hu: float, rng: np.random.Generator) -> np.ndarray:
    """Add the scanner's blur, the averaging over a slice's thickness, and noise. Overwrites ``hu``."""
    beyond_edge = np.sqrt((spacing**2 - spacing.min() ** 2) / 12)
    ndimage.gaussian_filter(hu, np.hypot(_BLUR_MM, beyond_edge) / spacing, mode="nearest", output=hu)
    for plane in hu:
        plane += noise_hu * rng.standard_normal(plane.shape, np.float32)
    return np.rint(hu, out=hu).clip(-1024, 3071, out=hu).astype(np.int16)


def _clinic(name: str) -> Clinic:
    if name not in CLINICS:
        raise unknown("clinic", name, CLINICS)
    return CLINICS[name]


def _triple(name: str, values: Sequence[float], *, positive: bool = False) -> np.ndarray:
    if len(values) != 3 or not all(math.isfinite(value) and (value > 0 or not positive) for value in values):
        raise VoxmixError(f"{name} is {tuple(values)}. Give three {'positive' if positive else 'finite'} numbers.")
    return np.array(values, float)
