"""From the files of one series to a volume. What is not an even stack of slices is refused, never averaged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from pydicom import Dataset

from ..data.volume import Volume
from ..errors import VoxmixError, some
from .files import case_name, named
from .reading import check_size, damaged, numbers, parsing, pixels, read_whole, text

#: DICOM's world is LPS and ours RAS. The matrix is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
#: Up to this many images of another orientation are taken for scouts.
MAX_SCOUTS = 3


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Slice:
    """One image's place. ``steps`` holds the LPS step in mm to the next column, and that to the next row."""

    path: Path
    uid: str
    sop_class: str
    frame: str
    size: tuple[int, int]
    position: np.ndarray
    steps: np.ndarray

    @classmethod
    def from_header(cls, path: Path, header: Dataset) -> "Slice":
        directions = numbers(header.ImageOrientationPatient, 6).reshape(2, 3)
        spacing = numbers(header.PixelSpacing, 2)[::-1]
        if spacing.min() <= 0 or np.abs(directions @ directions.T - np.eye(2)).max() > 0.01:
            raise damaged(path)
        return cls(
            path=path,
            uid=str(header.SOPInstanceUID),
            sop_class=str(header.SOPClassUID),
            frame=text(header, "FrameOfReferenceUID"),
            size=(int(header.Columns), int(header.Rows)),
            position=numbers(header.ImagePositionPatient, 3),
            steps=directions * spacing[:, None],
        )

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.steps)
        return normal / np.linalg.norm(normal)


@dataclass(eq=False, repr=False)
class Series:
    """The images that share a series UID, without those marked as localisers.

    Attributes:
        patient: what the files of one patient have in common. It identifies that patient.
        faults: what was wrong with files that belong, or may belong, to the series.
    """

    uid: str
    modality: str
    patient: str
    images: list[Slice] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    @property
    def case(self) -> str:
        return case_name(self.uid)

    @cached_property
    def slices(self) -> list[Slice]:
        """The stack in order along its normal, without scouts and repeats.

        Raises:
            VoxmixError: for a gap, an uneven step, a repeated position, or slices of several sizes or orientations.
        """
        if self.faults:
            raise VoxmixError(self.faults[0])
        stack = _without_repeats(_one_orientation(self.images))
        if len(stack) < 2:
            raise VoxmixError(f"{named(stack[0].path)}: is the only slice of its series. Give the whole series.")
        check_size(stack[0].path, (*stack[0].size, len(stack)))
        _check_alike(stack)
        normal = stack[0].normal
        stack.sort(key=lambda image: float(image.position @ normal))
        _check_even(stack)
        return stack

    def check(self) -> None:
        """Raise what :attr:`slices` raises."""
        _ = self.slices

    @property
    def notes(self) -> list[str]:
        self.check()
        kept = set(_one_orientation(self.images))
        scouts = [named(image.path) for image in self.images if image not in kept]
        return [f"left out as a scout, being of another orientation: {some(scouts)}."] if scouts else []

    @cached_property
    def grid(self) -> Volume:
        """The geometry (columns, rows, slices), with no voxels behind it. A tilted gantry gives a sheared affine."""
        first, last, count = self.slices[0], self.slices[-1], len(self.slices)
        affine = np.eye(4)
        affine[:3] = np.column_stack([*first.steps, (last.position - first.position) / (count - 1), first.position])
        return Volume(np.broadcast_to(np.uint8(0), (*first.size, count)), LPS_TO_RAS @ affine)

    def read(self) -> Volume:
        """The rescaled voxels (columns, rows, slices): int16 if that holds them exactly, and else float32."""
        array = np.empty(0, np.int16)
        for index, image in enumerate(self.slices):
            plane = _rescaled(image)
            if index == 0:  # only now has a file shown that it is as large as its header says
                array = np.empty(self.grid.shape[::-1], np.int16)
            if array.dtype == np.int16 and not _fits_int16(plane):
                array = array.astype(np.float32)
            array[index] = plane
        if array.min() == array.max():
            raise VoxmixError(f"{named(self.slices[0].path)}: every voxel of its series is the same. Export it again.")
        return Volume(array.T, self.grid.affine)


def _rescaled(image: Slice) -> np.ndarray:
    with parsing(image.path):
        dataset = read_whole(image.path)
        if "ModalityLUTSequence" in dataset:
            raise VoxmixError(f"{named(image.path)}: its values need a look-up table. Export it with a rescale slope.")
        slope, intercept = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
        (stored,) = pixels(dataset, image.path)
        plane = stored.astype(np.float32) * np.float32(slope) + np.float32(intercept)
        if not np.isfinite(plane).all():
            raise damaged(image.path)
        return plane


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
    firsts: dict[tuple[str, bytes, bytes], Slice] = {}
    kept = []
    for image in images:
        first = firsts.setdefault((image.uid, image.position.tobytes(), image.steps.tobytes()), image)
        if first is image or not np.array_equal(_rescaled(first), _rescaled(image)):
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


def _check_even(stack: Sequence[Slice]) -> None:
    positions = np.array([image.position for image in stack])
    steps = np.diff(positions @ stack[0].normal)

    def pair(index: int) -> str:
        return f"{named(stack[index].path)} and {named(stack[index + 1].path)}"

    if steps.min() < 0.01:
        raise VoxmixError(
            f"{pair(int(steps.argmin()))}: lie at the same position, as echoes or phases do. "
            "Export each echo or phase as a series of its own."
        )
    usual = float(np.sort(steps)[(len(steps) - 1) // 2])
    offsets = positions - np.linspace(positions[0], positions[-1], len(stack))
    if steps.max() > 1.5 * usual or np.abs(offsets @ stack[0].normal).max() > min(max(0.2, 0.1 * usual), 0.3 * usual):
        worst = int(np.abs(steps - usual).argmax())
        cause = "a slice is missing or the step changes" if steps[worst] > 1.5 * usual else "the step is uneven"
        raise VoxmixError(
            f"{pair(worst)}: are {steps[worst]:.2f} mm apart where the usual step is {usual:.2f} mm, so {cause}. "
            "Export the whole series, with one slice step."
        )
    sideways = np.abs(offsets @ np.linalg.pinv(stack[0].steps)).max(axis=1)
    if sideways.max() > 0.2:
        raise VoxmixError(
            f"{named(stack[sideways.argmax()].path)}: is shifted by {sideways.max():.1f} pixels from the line of "
            "the other slices. Export the series again."
        )
