"""Seeded faults of MRI, each in a strength from 0 (none) to 1 (often beyond use). They leave the anatomy in place."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from voxmix.image.volume import Volume

Random = np.random.Generator


def _in_plane(scan: Volume, random: Random) -> int:
    return int(random.choice(np.argsort(scan.spacing, kind="stable")[:2]))


def noise(scan: Volume, strength: float, random: Random) -> np.ndarray:
    """Rician, with an SD of up to 1.5 times the scan's."""
    real, imaginary = random.normal(0, 1.5 * strength * scan.array.std(), (2, *scan.shape))
    return np.hypot(scan.array - scan.array.min() + real, imaginary)


def blur(scan: Volume, strength: float, random: Random) -> np.ndarray:
    """A Gaussian of up to four times the finest voxel side."""
    return ndimage.gaussian_filter(scan.array, 4 * strength * min(scan.spacing) / np.array(scan.spacing))


def shading(scan: Volume, strength: float, random: Random) -> np.ndarray:
    """A smooth gain, whose logarithm has an SD of up to 1.5."""
    field = ndimage.zoom(random.normal(size=(4, 4, 4)), np.divide(scan.shape, 4), order=1)
    return (scan.array - scan.array.min()) * np.exp(1.5 * strength * field / field.std())


def ghosting(scan: Volume, strength: float, random: Random) -> np.ndarray:
    """Two shifted copies, as from motion, that take up to two thirds of the signal."""
    axis = _in_plane(scan, random)
    shift = round(scan.shape[axis] * random.uniform(0.08, 0.3))
    return scan.array + strength * (np.roll(scan.array, shift, axis) + np.roll(scan.array, -shift, axis))


def spike(scan: Volume, strength: float, random: Random) -> np.ndarray:
    """The stripes of a spike in k-space, with an amplitude of up to twice the scan's SD."""
    wave = random.normal(size=3)
    wave *= 2 * np.pi / random.uniform(5, 15) / np.linalg.norm(wave)
    return scan.array + 2 * strength * scan.array.std() * np.sin(np.tensordot(wave, np.indices(scan.shape), 1))


KINDS: list[Callable[[Volume, float, Random], np.ndarray]] = [noise, blur, shading, ghosting, spike]


def degraded(scan: Volume, number: int) -> tuple[str, Volume]:
    """The kinds take turns, each time with a strength drawn from 0.2 to 1."""
    random, kind = np.random.default_rng(number), KINDS[number % len(KINDS)]
    array = kind(Volume(scan.array.astype(np.float32), scan.affine), random.uniform(0.2, 1), random)
    return kind.__name__, Volume(array.astype(np.float32), scan.affine)
