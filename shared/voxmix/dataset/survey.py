"""Reading each case once, for the facts that the checks, the split, the plan and the mirroring need."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from scipy import ndimage

from ..errors import VoxmixError
from ..image.grids import on_grid
from ..image.io import geometry_warnings, read_image, reading_marks, source_files
from ..image.pieces import faces_reached, find_pieces, keeping_spacings, sizeable, touching, widest_gap
from ..image.volume import Box, Volume, nonzero_box
from ..util.console import progress, say
from ..util.files import atomic, digest, file_digest
from ..util.source import source_digest
from .cases import Case
from .label_words import name_words

SURVEY_FORMAT = 1
#: A case gives every tenth organ voxel to the intensity sample, but no more than this many.
MAX_SAMPLE = 50_000
#: Each anatomical axis, and the direction in which its index grows once a scan is oriented.
AXES = {"left-right": "R", "anterior-posterior": "A", "superior-inferior": "S"}
#: The words in a label's name that give it a direction along each axis.
_WORDS = {
    "left-right": r"l|r|lt|rt|li|re|sx|dx|sn|ds|sin|dex|gauche|droite?|\w*(left|right)\w*"
    r"|(link|recht|sinist|dext|destr|izq|derech|esquerd|direit)\w*",
    "anterior-posterior": r"ant|post|(anterior|posterior|ventral|dorsal)\w*|front|back",
    "superior-inferior": r"sup|inf|(superior|inferior|cranial|caudal)\w*|upper|lower",
}


@dataclass(frozen=True)
class Organ:
    """One label value in one case. Positions and lengths are in mm, along the axes S, A and R.

    Attributes:
        largest_piece: its share of the voxels.
        pieces: how many connected pieces are more than specks.
        faces: the directions in which it reaches the edge of the scan, such as ``"IS"``.
        neighbours: the label values that it touches.
        gap: the widest gap between its pieces.
        kept_by, specks_kept_by: the largest voxel that keeps its sizeable pieces, and its specks if it has any.
    """

    value: int
    voxels: int
    centre: Sequence[float]
    largest_piece: float
    pieces: int = 1
    faces: str = ""
    neighbours: Sequence[int] = ()
    gap: float = 0.0
    kept_by: Sequence[float] = ()
    specks_kept_by: Sequence[float] = ()


@dataclass(frozen=True)
class Survey:
    """The facts about one case. Triples are along the axes S, A and R, whatever the file's own order.

    Attributes:
        files_hash: a hash of the files' bytes, which keys everything derived from them.
        scan_hash, label_hash: hashes of the voxels alone, which survive renaming and conversion.
        extent: the size in mm of the box round all organs.
        has_air: for each channel, whether it reaches the Hounsfield value of air.
        sample: (channels, n) intensities inside the organs.
        segments: the values and names that the label file itself gives.
        nonzero_shape: of the box round the voxels that are not zero in some channel.
        ignored: the share of the voxels that have the ignore label. They count in none of the other facts.
    """

    files_hash: str
    scan_hash: str
    label_hash: str
    shape: Sequence[int]
    spacing: Sequence[float]
    extent: Sequence[float]
    has_air: Sequence[bool]
    organs: Sequence[Organ]
    warnings: Sequence[str]
    sample: np.ndarray = field(repr=False, compare=False)
    segments: Sequence[tuple[int, str]] = ()
    nonzero_shape: Sequence[int] = ()
    ignored: float = 0.0


def ignored_notes(surveys: Iterable[Survey]) -> list[str]:
    """The note for a page of these cases' scores, if some have the ignore label."""
    count = sum(bool(survey.ignored) for survey in surveys)
    return [f"{count} case(s) have voxels with the ignore label, which are left out of the scores."] * bool(count)


def read_case(case: Case, repair: str | None = None) -> tuple[Volume, Volume]:
    """A case's scan and its label map, on the scan's grid."""
    image = read_image(case.images, repair)
    return image, on_grid(case.read_label(), image, case.label, case.images[0], repair)


class Surveyor:
    """Surveys cases, and remembers the results in memory and, once ``folder`` is set, on disk.

    ``tick`` is called before each piece of slow work, and may raise to end it.
    """

    max_sample = MAX_SAMPLE

    def __init__(self, repair: str | None = None, folder: Path | None = None) -> None:
        self.repair, self.folder = repair, folder
        self.tick: Callable[[], object] = int  # does nothing, and unlike a lambda can be sent to a spawned worker
        self._known: dict[tuple[object, ...], Survey | VoxmixError] = {}
        self._read_only = False

    def __call__(self, case: Case) -> Survey:
        result = self.attempt(case)
        if isinstance(result, VoxmixError):
            raise result
        return result

    def all(self, cases: Sequence[Case]) -> list[Survey]:
        return [self(case) for case in progress(cases, "reading")]

    def read(self, case: Case) -> tuple[Volume, Volume]:
        return read_case(case, self.repair)

    def files(self, case: Case) -> Sequence[Path]:
        """All that :meth:`read` reads."""
        return (*case.images, case.label)

    def attempt(self, case: Case) -> Survey | VoxmixError:
        """The survey, or what is wrong with the case's files."""
        paths = (*case.images, case.label, case.ignore, *case.organs.items())
        if paths not in self._known:
            self.tick()
            try:
                self._known[paths] = self._stored(case, self._key(case))
            except VoxmixError as error:
                self._known[paths] = VoxmixError(str(error))  # the traceback would keep the voxels alive
        return self._known[paths]

    def _key(self, case: Case) -> str:
        files = [file for path in self.files(case) for file in source_files(path)]
        # Which organ a mask is stands in its file's name, and not in its bytes.
        naming = [[*case.organs.items(), *(file.name for file in files if case.label in file.parents)]]
        marks = [
            *reading_marks(files),
            *(naming if case.organs else ()),
            *([["ignore", case.ignore]] if case.ignore else ()),
        ]
        return digest(SURVEY_FORMAT, self.repair, *map(file_digest, files), *marks)

    def _stored(self, case: Case, key: str) -> Survey:
        code = source_digest(__name__, type(self).__module__)[:8]
        path = self.folder / "surveys" / f"{key}.{code}.npz" if self.folder else None
        if path and path.is_file():
            with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as stored:  # else survey anew
                facts = json.loads(str(stored["facts"]))
                organs = [Organ(**organ) for organ in facts["organs"]]
                return Survey(**facts | {"organs": organs}, sample=stored["sample"])
        survey = _survey(*self.read(case), key, self.max_sample, case.ignore)
        if path and not self._read_only:
            facts = asdict(survey)
            try:
                with atomic(path) as temporary:
                    np.savez(temporary, sample=facts.pop("sample"), facts=json.dumps(facts))
            except VoxmixError:  # no fault of the case's
                self._read_only = True
                say(f"warning: the cache in {self.folder} cannot be written. Pass another folder as --cache_dir.")
        return survey


def _survey(image: Volume, label: Volume, files_hash: str, max_sample: int, ignore: int | None = None) -> Survey:
    warnings, segments = geometry_warnings(image), [pair for pair in label.names.items() if pair[0] != ignore]
    warnings += [f"its label: {note}" for note in label.notes if note not in image.notes]
    image, label = image.oriented("SAR"), label.oriented("SAR")
    values = np.ascontiguousarray(label.array)
    if ignored := float(np.mean(values == ignore)) if ignore else 0.0:
        values = np.where(values == ignore, 0, values)
    boxes = {value: box for value, box in enumerate(ndimage.find_objects(values), start=1) if box}
    ends = np.array([[(axis.start, axis.stop) for axis in box] for box in boxes.values()] or [[(0, 0)] * 3])
    inside = image.array[:, values > 0]
    return Survey(
        files_hash=files_hash,
        scan_hash=image.content_hash(),
        label_hash=digest(label.content_hash(), ignore) if ignored else label.content_hash(),
        shape=list(image.shape),
        spacing=list(image.spacing),
        extent=((ends[:, :, 1].max(axis=0) - ends[:, :, 0].min(axis=0)) * label.spacing).tolist(),
        has_air=(image.array.min(axis=(1, 2, 3)) <= -800).tolist(),
        organs=survey_organs(Volume(values, label.affine)),
        warnings=warnings,
        segments=segments,
        nonzero_shape=[part.stop - part.start for part in nonzero_box(image.array)],
        ignored=ignored,
        sample=inside[:, :: max(10, -(-inside.shape[1] // max_sample))].copy(),
    )


def survey_organs(label: Volume) -> list[Organ]:
    """Of a label map whose axes are S, A and R."""
    boxes = enumerate(ndimage.find_objects(label.array), start=1)
    return [_organ(label.array, value, box, label) for value, box in boxes if box]


def _organ(values: np.ndarray, value: int, box: Box, grid: Volume) -> Organ:
    mask = values[box] == value
    pieces, sizes = find_pieces(mask)
    kept_by, specks_kept_by = keeping_spacings(pieces, sizes, grid.spacing)
    return Organ(
        value=value,
        voxels=int(sizes.sum()),
        centre=((np.array(ndimage.center_of_mass(mask)) + [axis.start for axis in box]) * grid.spacing).tolist(),
        largest_piece=float(sizes.max() / sizes.sum()),
        pieces=int(sizeable(sizes, grid.voxel_ml).sum()),
        faces=faces_reached(box, grid.shape, "SAR"),
        neighbours=touching(values, value, box),
        gap=widest_gap(mask, grid.spacing),
        kept_by=kept_by,
        specks_kept_by=specks_kept_by,
    )


def sided_axes(labels: Mapping[int, str], surveys: Sequence[Survey]) -> dict[str, str]:
    """The axes along which scans must not be mirrored, each with its reason.

    A label's name can show laterality. So can the data, whatever the names: two labels of like size that lie
    side by side, the same way round in nearly every case.
    """
    reasons = {}
    for axis, pattern in _WORDS.items():
        for name in labels.values():
            if any(re.fullmatch(pattern, word) for word in name_words(name)):
                reasons[axis] = f"the label '{name}' names a direction"
                break
    if "left-right" not in reasons and (pair := _lateral_pair(labels, surveys)):
        reasons["left-right"] = f"'{labels[pair[0]]}' and '{labels[pair[1]]}' lie side by side like a left and a right"
    return reasons


def _lateral_pair(labels: Mapping[int, str], surveys: Sequence[Survey]) -> tuple[int, int] | None:
    cases = [{organ.value: organ for organ in survey.organs} for survey in surveys]
    gaps = {}
    for first, second in itertools.combinations(labels, 2):
        both = [(organs[first], organs[second]) for organs in cases if first in organs and second in organs]
        if both:
            offset = np.array([np.subtract(organ.centre, other.centre) for organ, other in both])
            beside = np.sign(offset[:, 2]) * (np.abs(offset).argmax(axis=1) == 2)
            size_ratio = np.median([organ.voxels / other.voxels for organ, other in both])
            if abs(beside.mean()) >= 0.8 and 0.5 <= size_ratio <= 2:
                gaps[first, second] = abs(offset[:, 2].mean())
    return max(gaps, key=gaps.__getitem__, default=None)
