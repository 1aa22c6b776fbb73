"""From the files of one series to a volume on an even grid. What is not a whole stack of slices is refused."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..errors import VoxmixError, some
from ..image.grids import UnevenGrid, plane_of_each_slice
from ..image.volume import Volume
from .files import case_name, named
from .images import PixelReader, Slice, find_phases, is_phase, stated_count
from .reading import check_size
from .suv import suv_factors

#: DICOM's world is LPS and ours RAS. The matrix is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
#: Up to this many images of another orientation are taken for scouts.
MAX_SCOUTS = 3


def interpolated(slices: np.ndarray, grid: UnevenGrid) -> np.ndarray:
    """From the real (slices, rows, columns) to the grid's planes, linearly."""
    array = np.empty(grid.shape[::-1], np.float32)
    for plane, place in enumerate(np.interp(np.arange(len(array)), grid.heights, np.arange(len(slices))).round(4)):
        low, share = math.floor(place), place % 1
        array[plane] = slices[low] * (1 - share) + slices[math.ceil(place)] * share
    return array


def even_heights(heights: np.ndarray) -> np.ndarray:
    """Heights in mm as indices of the coarsest even grid that spans them with no step wider than their finest."""
    finest = min(run.mean() for run in runs_of(np.diff(heights)))
    span = heights[-1] - heights[0]
    return (heights - heights[0]) / span * math.ceil(span / finest - 0.1)


def runs_of(steps: np.ndarray) -> list[np.ndarray]:
    """The steps, split wherever they change by over a tenth."""
    starts = [0]
    for index, step in enumerate(steps):
        if abs(step - steps[starts[-1]]) > 0.1 * steps[starts[-1]]:
            starts.append(index)
    return np.split(steps, starts[1:])


def unexplained_step(steps: np.ndarray, numbers: Sequence[int | None]) -> int | None:
    """The index of a step that no change of protocol explains, if there is one. ``numbers`` are the images' own.

    A step is the protocol's if it lasts: three times, or twice if it cannot be a gap. One odd step may join two such
    runs, if they differ and it is no wider than the wider of them. Skipped numbers that fit a step show a gap.
    """
    runs = runs_of(steps)
    means = [float(run.mean()) for run in runs]
    jumps = np.diff([number or 0 for number in numbers])
    jumps = np.abs(jumps) if (jumps > 0).all() or (jumps < 0).all() else np.zeros(len(steps))
    gaps = np.flatnonzero((jumps > jumps.min()) & (steps * jumps.min() >= 0.9 * jumps * min(means)))
    if gaps.size:
        return int(gaps[0])

    def lasts(index: int) -> bool:
        ratios = means[index] / np.array(means)
        multiple = ((ratios > 1.5) & (np.abs(ratios - ratios.round()) < 0.1)).any()
        return len(runs[index]) >= (3 if multiple and (jumps != 1).any() else 2)

    def joins(index: int) -> bool:
        if not (0 < index < len(runs) - 1 and len(runs[index]) == 1 and lasts(index - 1) and lasts(index + 1)):
            return False
        fine, coarse = sorted(means[index - 1 : index + 2 : 2])
        return coarse > 1.1 * fine and 0.25 * fine <= means[index] <= coarse

    odd = [index for index in range(len(runs)) if not (lasts(index) or joins(index))]
    return sum(map(len, runs[: max(odd, key=means.__getitem__)])) if odd else None


@dataclass(eq=False, repr=False)
class Series:
    """The images that share a series UID, without those marked as localisers.

    Attributes:
        patient: what the files of one patient have in common. It identifies that patient.
        faults: what was wrong with files that belong, or may belong, to the series.
        phase: the phase to take, should the series have several.
        unnamed: its files have no series UID, and ``uid`` is made from their content.
    """

    uid: str
    modality: str
    patient: str
    images: list[Slice] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    phase: str | None = None
    unnamed: bool = False

    @property
    def case(self) -> str:
        """Each phase is a case of its own, so that the results of one never replace another's."""
        ending = f"_phase{self.chosen.rstrip('%').replace('.', 'p')}" if self.chosen else ""
        return case_name(self.uid) + ending

    @cached_property
    def _distinct(self) -> list[Slice]:
        return _without_repeats(_one_orientation(self.images))

    @cached_property
    def phases(self) -> dict[str, list[Slice]]:
        """The images of each phase, if there are several and the files tell them apart."""
        try:
            images = self._distinct if self.images else []
        except VoxmixError:  # ``slices`` reports it
            return {}
        by_phase = find_phases(_heights(images), [image.marks for image in images]) if images else {}
        return {name: [images[index] for index in indices] for name, indices in by_phase.items()}

    @property
    def chosen(self) -> str | None:
        """The name of the phase that is taken."""
        return None if self.phase is None else next((name for name in self.phases if is_phase(name, self.phase)), None)

    @cached_property
    def slices(self) -> list[Slice]:
        """The stack in order along its normal, without scouts, repeats and other phases.

        Raises:
            VoxmixError: for a gap, an uneven step, a repeated position, or slices of several sizes or orientations.
        """
        if self.faults:
            raise VoxmixError(self.faults[0])
        stack = self._one_phase() if self.phases else self._distinct
        if len(stack) < 2:
            raise VoxmixError(f"{named(stack[0].path)}: is the only slice of its series. Give the whole series.")
        check_size(stack[0].path, (*stack[0].size, len(stack)))
        _check_alike(stack)
        stack = [stack[index] for index in np.argsort(_heights(stack), kind="stable")]
        _check_steps(stack)
        return stack

    def _one_phase(self) -> list[Slice]:
        where = named(self.images[0].path)
        if not self.chosen:
            raise VoxmixError(
                f"{where}: its series holds {len(self.phases)} phases: {some(self.phases, 40)}. "
                f"Choose one{'' if self.phase is None else ' of those'} with --phase."
            )
        stack, most = self.phases[self.chosen], max(map(len, self.phases.values()))
        if len(stack) < most:
            raise VoxmixError(
                f"{where}: phase {self.chosen} of its series has {len(stack)} slices where another has {most}, "
                "so a slice is missing. Export the whole series."
            )
        return stack

    def check(self, suv: bool = False) -> None:
        """Raise what :attr:`slices` raises and, with ``suv``, why a PET cannot be converted."""
        slices = self.slices
        if suv and self.modality == "PET":
            suv_factors(slices)

    @property
    def notes(self) -> list[str]:
        self.check()
        kept = set(_one_orientation(self.images))
        scouts = [named(image.path) for image in self.images if image not in kept]
        notes = [f"left out as a scout, being of another orientation: {some(scouts)}."] if scouts else []
        notes += self._signs_of_missing_ends()
        if self.unnamed:
            notes.append(f"it has no series UID, so {len(self.slices)} slices of one folder are taken for a series.")
        if isinstance(self.grid, UnevenGrid):
            runs = some((f"{len(run)} × {run.mean():.3g}" for run in runs_of(np.diff(_heights(self.slices)))), 10)
            notes.append(
                f"its slice step changes ({runs} mm), so it is interpolated to {self.grid.spacing[2]:.3g} mm. "
                "Check that no slices are missing."
            )
        return notes

    @cached_property
    def grid(self) -> Volume:
        """The geometry (columns, rows, planes), with no voxels behind it. A tilted gantry gives a sheared affine.

        The planes are the slices, unless the step changes: the grid is then an :class:`UnevenGrid`.
        """
        first, last, heights = self.slices[0], self.slices[-1], _heights(self.slices)
        places = None if _is_even(heights) else even_heights(heights)
        count = len(heights) if places is None else round(places[-1]) + 1
        check_size(first.path, (*first.size, count))
        affine = np.eye(4)
        affine[:3] = np.column_stack([*first.steps, (last.position - first.position) / (count - 1), first.position])
        empty, affine = np.broadcast_to(np.uint8(0), (*first.size, count)), LPS_TO_RAS @ affine
        return Volume(empty, affine) if places is None else UnevenGrid(empty, affine, heights=places)

    @property
    def image_numbers(self) -> dict[int, int]:
        """Each slice's instance or frame number, by its plane of the grid. Where those repeat, a count from 1."""
        numbers = [image.frame_number or image.number for image in self.slices]
        given = [number for number in numbers if number is not None]
        usable = given if len({*given}) == len(numbers) else range(1, len(numbers) + 1)
        return dict(zip(plane_of_each_slice(self.grid).tolist(), usable, strict=True))

    def _signs_of_missing_ends(self) -> list[str]:
        """A stack that lacks an end has no gap, so only its headers can tell."""
        numbers = [image.number for image in self.images if image.number is not None]
        stated = stated_count(self.images[0])
        if stated > len(self.images):
            return [f"it has {len(self.images)} of the {stated} images that its header states. Export it whole."]
        if numbers and min(numbers) > 1:
            return [f"its images are numbered from {min(numbers)}, so the first ones may be missing."]
        return []

    def read(self, suv: bool = False) -> Volume:
        """The rescaled voxels on :attr:`grid`: int16 if that holds them exactly, and else float32.

        With ``suv``, PET comes as body-weight SUV, or is refused. The volume's notes are about that conversion.
        """
        factors, notes = suv_factors(self.slices) if suv and self.modality == "PET" else ([], [])
        array, rescaled = np.empty(0, np.int16), PixelReader()
        for index, image in sorted(enumerate(self.slices), key=lambda pair: pair[1].path):
            plane = rescaled(image) * np.float32(factors[index]) if factors else rescaled(image)
            if not array.size:  # only now has a file shown that it is as large as its header says
                array = np.zeros((len(self.slices), *image.size[::-1]), np.int16)
            if array.dtype == np.int16 and not _fits_int16(plane):
                array = array.astype(np.float32)
            array[index] = plane
        if array.min() == array.max():
            raise VoxmixError(f"{named(self.slices[0].path)}: every voxel of its series is the same. Export it again.")
        if isinstance(self.grid, UnevenGrid):
            array = interpolated(array, self.grid)
        return Volume(array.T, self.grid.affine, notes=notes)


def _heights(images: Sequence[Slice]) -> np.ndarray:
    return np.array([image.position for image in images]) @ images[0].normal


def _fits_int16(plane: np.ndarray) -> bool:
    return bool(plane.min() >= -(2**15) and plane.max() < 2**15 and (plane == np.rint(plane)).all())


def _one_orientation(images: Sequence[Slice]) -> list[Slice]:
    normals = np.array([image.normal for image in images])
    kinds, counts = np.unique(normals.round(2), axis=0, return_counts=True)
    usual = kinds[counts.argmax()]
    parallel = np.abs(normals @ usual) > 0.999 * np.linalg.norm(usual)
    others = [named(image.path) for image, along in zip(images, parallel, strict=True) if not along]
    if len(others) > MAX_SCOUTS:
        raise VoxmixError(f"{some(others, 2)}: lie in another orientation than the rest of their series. Remove them.")
    return [image for image, along in zip(images, parallel, strict=True) if along]


def _without_repeats(images: Sequence[Slice]) -> list[Slice]:
    """An image that was exported twice may differ in its file's bytes, but not in its UID, place or values."""
    firsts: dict[tuple[object, ...], Slice] = {}
    kept, rescaled = [], PixelReader()
    for image in images:
        key = (image.uid, image.frame_number, image.marks, image.position.tobytes(), image.steps.tobytes())
        first = firsts.setdefault(key, image)
        if first is image or not np.array_equal(rescaled(first), rescaled(image)):
            kept.append(image)
    return kept


def _check_alike(stack: Sequence[Slice]) -> None:
    first = stack[0]
    for image in stack:
        drift = np.abs(image.steps - first.steps).max() * max(first.size)
        if (image.size, image.frame) != (first.size, first.frame) or drift > 0.1 * np.abs(first.steps).max():
            raise VoxmixError(
                f"{named(first.path)} and {named(image.path)}: are of one series but differ in size, pixel spacing, "
                "direction or frame of reference. Remove the one that does not belong."
            )


def _usual(steps: np.ndarray) -> float:
    return float(np.sort(steps)[(len(steps) - 1) // 2])


def _is_even(heights: np.ndarray) -> bool:
    steps = np.diff(heights)
    usual = _usual(steps)
    offsets = heights - np.linspace(heights[0], heights[-1], len(heights))
    return bool(steps.max() <= 1.5 * usual and np.abs(offsets).max() <= min(max(0.2, 0.1 * usual), 0.3 * usual))


def _check_steps(stack: Sequence[Slice]) -> None:
    positions, heights = np.array([image.position for image in stack]), _heights(stack)
    steps = np.diff(heights)

    def pair(index: int) -> str:
        return " and ".join(
            (f"frame {image.frame_number} of " if image.frame_number else "") + named(image.path)
            for image in stack[index : index + 2]
        )

    if steps.min() < 0.01:
        raise VoxmixError(
            f"{pair(int(steps.argmin()))}: lie at the same position, as echoes or phases do, and nothing tells those "
            "apart. Export each echo, phase or patient as a series of its own, in a folder of its own."
        )
    shares = np.linspace(0, 1, len(stack))
    if not _is_even(heights):
        shares, runs = (heights - heights[0]) / np.ptp(heights), runs_of(steps)
        worst = unexplained_step(steps, [image.number for image in stack])
        if worst is None and len(runs) == 1:
            worst = int(np.abs(steps - _usual(steps)).argmax())
        if worst is not None:
            near = steps[max(worst - 3, 0) : worst + 4]
            usual = _usual(near[near != steps[worst]] if np.ptp(near) else steps)
            cause = "a slice is missing" if steps[worst] > 1.5 * usual else "the step is uneven"
            raise VoxmixError(
                f"{pair(worst)}: are {steps[worst]:.2f} mm apart where the usual step is {usual:.2f} mm, so {cause}. "
                "Export the whole series."
            )
    offsets = positions - positions[0] - np.outer(shares, positions[-1] - positions[0])
    sideways = np.abs(offsets @ np.linalg.pinv(stack[0].steps)).max(axis=1)
    if sideways.max() > 0.2:
        raise VoxmixError(
            f"{named(stack[sideways.argmax()].path)}: is shifted by {sideways.max():.1f} pixels from the line of "
            "the other slices. Export the series again."
        )
