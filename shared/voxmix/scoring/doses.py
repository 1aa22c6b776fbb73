"""Finding the dose of each case, and measuring it in that case's structures."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..dicom.files import dicom_files, named, require_libraries
from ..errors import VoxmixError, some, unknown
from ..image.dose import Dose, Shape, read_dose_image, voxel_shape
from ..image.io import stem
from ..image.structures import Structure, Voxels
from ..image.volume import Volume
from ..metrics.dvh import DoseMeasure, OrganDose, measure_shapes
from ..util.files import walk
from .contours import Contours, no_series
from .pairing import namesakes

if TYPE_CHECKING:
    from ..dicom.rtdose import DoseFile

DOSE_KINDS = ("gy", "cgy", "partial")
#: No course of treatment reaches this many Gy in a whole voxel, except next to a brachytherapy source.
_MOST_GY = 250.0
_WORD = re.compile(r"^(rt)?dose[-_. ]|[-_. ](rt)?dose$")


@dataclass(frozen=True)
class Drawn:
    """A structure, with the grid of its scan or its mask and its voxels there, as far as those are known.

    ``others`` are the structures of its file, from which an RTSTRUCT without a scan gets its slices. ``reason`` says
    why it can have no dose, if that is known.
    """

    structure: Structure
    grid: Volume | None
    voxels: Voxels | None = None
    others: Sequence[Structure] = ()
    reason: str = ""

    @property
    def is_mask(self) -> bool:
        """Whether it is made of voxels. An RTSTRUCT's structure is, if it was written from a mask of its scan."""
        if not self.structure.outlines:
            return True
        from ..dicom.slabs import follows_voxels

        return bool(self.grid and follows_voxels(self.structure, self.grid))

    def shape(self, by_voxels: bool) -> tuple[Shape | None, list[str]]:
        """``None`` if it encloses nothing; and warnings."""
        if not by_voxels:
            from ..dicom.slabs import contour_shape

            return contour_shape(self.structure, self.grid, self.others)
        if self.grid is None:
            raise no_series(self.structure.source)
        voxels, notes = (self.voxels, []) if self.voxels else self.structure.place(self.grid)
        return voxel_shape(voxels, self.grid) if voxels else None, notes


class Doses:
    """The RTDOSE files and dose images at or under ``source``. Building it reads the headers.

    Attributes:
        images: the dose images.
        remarks: warnings on the structures that have been measured.
        private: what identifies the patients of its DICOM files.
    """

    def __init__(self, source: Path, out: Path, kind: str | None = None) -> None:
        self._kind = kind and str(kind).strip().lower()
        if self._kind and self._kind not in DOSE_KINDS:
            raise unknown("kind of dose", kind, DOSE_KINDS)
        if not source.exists():
            raise VoxmixError(f"{source}: no such file or folder. Check the path of the dose.")
        self.source, self.images = source, [path for path in walk(source, skip=out) if stem(path)]
        self._files: dict[Path, DoseFile] = {}
        self._places: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._frames: dict[str, str] = {}
        self._chosen: dict[str, Path] = {}
        self._findings: dict[str, dict[str, None]] = defaultdict(dict)
        self._refusals: dict[str, str] = {}
        self.remarks: list[str] = []
        self.private: set[str] = set()
        if paths := set(dicom_files(source, skip=out)):
            self._survey(paths, out)
        if not (self.images or self._files):
            raise VoxmixError(
                "the dose's path holds neither an RTDOSE nor a dose image (NIfTI, NRRD or MHA). Check it."
            )

    def _survey(self, paths: set[Path], out: Path) -> None:
        require_libraries()
        from ..dicom.export import read_files
        from ..dicom.identifiers import link_results
        from ..dicom.rtdose import DoseFile

        export = read_files(paths, dose=self.source)
        link_results(out, export)
        if faults := export.faults_among(paths):
            raise VoxmixError(faults[0])
        self._files = {path: DoseFile.read(path) for path in export.doses}
        self.private = export.private
        # An imported data set knows its cases by code alone. The series or contours beside a dose give their frames.
        frames = {series.images[0].path: {series.images[0].frame} for series in export.series.values() if series.images}
        for path, frame_uids in (frames | {file.path: file.frames for file in export.labels}).items():
            case, patient, *_ = export.identifiers[path]
            self._places[case] |= {(frame, patient) for frame in frame_uids if frame}

    def names(self) -> dict[Path, list[str]]:
        """The names of the cases that each file would belong to by its name or its folder's."""
        names = {}
        for path in (*self.images, *self._files):
            name = (stem(path) or path.stem).casefold()
            folders = path.relative_to(self.source).parts[:-1] if path in self._files or "dose" in name else ()
            names[path] = [name, _WORD.sub("", name), *folders]
        return names

    def pair(self, cases: Mapping[str, Sequence[Contours]]) -> None:
        """Choose each case's dose, given its contours: by frame of reference where both have one, or else by name.

        Raises:
            VoxmixError: if no case has one dose that can be used.
        """
        aliases = {case: [case, *(name for side in sides for name in side.aliases)] for case, sides in cases.items()}
        places = {
            case: {(frame, side.patient) for side in sides for frame in side.frames}
            or self._places[case.partition("_phase")[0]]
            for case, sides in cases.items()
        }
        by_name = namesakes(aliases, self.names())
        frames = {case: [frame for frame, _ in places[case]] for case in cases}
        by_frame = namesakes(frames, {path: [file.frame] for path, file in self._files.items()})
        for case in (case for case in cases if case not in self._chosen):  # another set of contours may have it
            named_so = (
                [self.source] if len(cases) == 1 and self.source in (*self.images[:1], *self._files) else by_name[case]
            )
            masks = {side.mask.resolve() for side in cases[case] if side.mask}
            paths = [path for path in named_so if not (places[case] and self._frame(path))]
            paths = [path for path in paths if path.resolve() not in masks]
            patients = {patient for _, patient in places[case]}
            paths += [path for path in by_frame[case] if "" in patients or self._files[path].patient in ("", *patients)]
            self._choose(case, paths)
            known = {side.frame for side in cases[case]} - {""} or {*frames[case]}
            self._frames[case] = known.pop() if len(known) == 1 else ""
        if not self._chosen:
            raise VoxmixError(
                next((f"{case}: {reason}" for case, reason in self._refusals.items()), None)
                or f"no dose belongs to {some(cases, 3)}. An RTDOSE must have the frame of reference and the patient "
                "of the contours. A dose image must have the name of its case as it stands here, or be given as the "
                "one file for one case. If those names are organs and not cases, list them with --organs."
            )

    def _frame(self, path: Path) -> str:
        return self._files[path].frame if path in self._files else ""

    def _choose(self, case: str, paths: Sequence[Path]) -> None:
        files = [self._files[path] for path in paths if path in self._files]
        faults = {file.path: file.fault for file in files if file.fault}
        parts = {file.path: file.part for file in files if file.part}
        usable = [path for path in paths if path not in faults]
        best = [path for path in usable if path not in parts] or usable
        if len(best) == 1 and best[0] in parts and not (self._kind == "partial" or self._files[best[0]].is_first_group):
            self._refusals[case] = (
                f"{named(best[0])} is the dose of {parts[best[0]]}, and not of a plan. Export the plan's total dose, "
                "or pass --dose_is partial to measure this one."
            )
        elif len(best) == 1:
            (path,) = best
            self._chosen[case] = path
            if path in parts:
                self._note(case, f"have the dose of {parts[path]}")
            if path in self._files and self._files[path].effective:
                self._note(case, "have a biologically effective dose, not a physical one")
            if len(paths) > 1:
                self._note(case, "also have per-beam, partial or unusable doses, which are left out")
        elif best:
            names = some((named(path) if path in self._files else path.name for path in best), 3)
            self._refusals[case] = (
                f"has {len(best)} doses, each of {parts[best[0]]}: {names}. They are not added up, since one may be "
                "missing. Export the plan's total dose."
                if best[0] in parts
                else f"has {len(best)} doses: {names}. Keep one, or export their sum."
            )
        elif faults:
            self._refusals[case] = next(f"{named(path)} {fault}." for path, fault in faults.items())

    def _note(self, case: str, finding: str) -> None:
        self._findings[finding][case] = None

    def has(self, case: str) -> bool:
        """Whether :meth:`pair` chose a dose for ``case``. A case without one is counted in the notes."""
        if case not in self._chosen and case not in self._refusals:
            self._note(case, "have no dose, and are NOT in the dose tables")
        return case in self._chosen

    def measure(
        self, case: str, structures: Mapping[tuple[str, str], Drawn], measures: Sequence[DoseMeasure]
    ) -> list[OrganDose]:
        """The dose in a case's structures, which are by set and organ. All sets of one organ are sampled in one way.

        That is by their voxels if any is a mask, since it knows no finer edge. Otherwise it is by their outlines.
        """
        dose, frame = self.read(case), self._frame(self._chosen[case]) or self._frames[case]
        is_mixed = len({drawn.structure.frame for drawn in structures.values()} - {""}) > 1
        by_voxels = {organ for (_, organ), drawn in structures.items() if drawn.is_mask}
        rows, shapes, empty = {}, {}, []
        for (name, organ), drawn in structures.items():
            reason = drawn.reason
            if frame and drawn.structure.frame not in ("", frame):
                reason = "in another frame of reference than the dose"
            elif is_mixed and not frame:
                reason = "in one of several frames of reference"
            if reason:
                blanks = dict.fromkeys(measure.key for measure in measures)
                rows[name, organ] = OrganDose(name, case, organ, blanks, reason=reason)
                continue
            shape, notes = drawn.shape(organ in by_voxels)
            self.remarks += [f"{case}: {note}" for note in notes if not drawn.voxels]  # scoring has said its own
            if shape:
                shapes[name, case, organ] = shape
            elif not notes:
                empty.append(organ)
        if empty:
            self.remarks.append(
                f"{case}: {len(empty)} structure(s) are empty or only points, and are left out: {some(empty, 10)}."
            )
        rows |= {(row.set, row.organ): row for row in measure_shapes(shapes, dose, measures)}
        return [rows[key] for key in structures if key in rows]

    def why_none(self, case: str) -> str:
        return self._refusals.get(case, "none has its name or its frame of reference.")

    def read(self, case: str) -> Dose:
        if (path := self._chosen[case]) in self._files:
            from ..dicom.rtdose import read_rtdose

            return read_rtdose(path)
        volume = read_dose_image(path).volume
        if self._kind == "cgy":
            volume = replace(volume, array=volume.array / 100)
        elif self._kind != "gy" and (highest := volume.array.max()) > _MOST_GY:
            raise VoxmixError(
                f"{path}: reaches {highest:g}, which is too much for Gy. Pass --dose_is cGy, or --dose_is Gy if it is."
            )
        for note in volume.notes:
            self._note(case, f"have a dose image of which {note.rstrip('.').replace('its header', 'the header')}")
        return Dose(volume)

    def notes(self, rows: Sequence[OrganDose]) -> list[str]:
        """The warnings on the doses, and on the ``rows`` that were measured in them.

        Raises:
            VoxmixError: if no structure lies in its dose.
        """
        outside = [row.outside_percent for row in rows if row.outside_percent is not None]
        if min(outside, default=0) > 100 - 1e-6:
            raise VoxmixError(
                "no structure lies inside its dose grid. Check that the dose and the contours belong together."
            )
        notes = [f"{case} is NOT in the dose tables: {reason}" for case, reason in self._refusals.items()]
        notes += [f"{len(cases)} case(s) {finding}: {some(cases)}." for finding, cases in self._findings.items()]
        if unused := len(self.images) + len(self._files) - len(set(self._chosen.values())):
            notes.append(f"{unused} of the {len(self.images) + len(self._files)} dose file(s) are not used.")
        return notes + self.remarks
