"""Finding the dose of each case."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..dicom.files import dicom_files, named, require_libraries
from ..errors import VoxmixError, some
from ..image.dose import Dose, read_dose_image
from ..image.io import stem
from ..metrics.dvh import OrganDose
from ..util.files import walk

if TYPE_CHECKING:
    from ..dicom.export import LabelFile
    from ..dicom.rtdose import DoseFile

#: No course of treatment reaches this in a whole voxel, except next to a brachytherapy source.
_LIKELY_CGY = 250.0
#: Less than this share of a structure outside the dose grid is a matter of rounding.
_OUTSIDE_PERCENT = 0.05
_WORD = re.compile(r"^(rt)?dose[-_. ]|[-_. ](rt)?dose$")


class Doses:
    """The RTDOSE files and dose images at or under ``source``. Building it reads the headers.

    Attributes:
        images: the dose images.
        private: what identifies the patients of its DICOM files.
    """

    def __init__(self, source: Path, out: Path) -> None:
        if not source.exists():
            raise VoxmixError(f"{source}: no such file or folder. Check the path of the dose.")
        self.source, self.images = source, [path for path in walk(source, skip=out) if stem(path)]
        self._files: dict[Path, DoseFile] = {}
        self._places: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._chosen: dict[str, Path] = {}
        self._findings: dict[str, dict[str, None]] = defaultdict(dict)
        self._refusals: dict[str, str] = {}
        self.private: set[str] = set()
        if paths := set(dicom_files(source, skip=out)):
            self._survey(paths, out)
        if not (self.images or self._files):
            raise VoxmixError(
                "the dose's path holds neither an RTDOSE nor a dose image (NIfTI, NRRD or MHA). Check it."
            )

    def _survey(self, paths: set[Path], out: Path) -> None:
        require_libraries()
        from ..dicom.identifiers import read_inputs
        from ..dicom.rtdose import DoseFile

        export = read_inputs(paths, (), out, dose=self.source)
        self._files = {path: DoseFile.read(path) for path in export.doses}
        self.private = export.private
        # An imported data set knows its cases by code alone. The series or contours beside a dose give their frames.
        frames = {series.images[0].path: {series.images[0].frame} for series in export.series.values() if series.images}
        for path, frame_uids in (frames | {file.path: file.frames for file in export.labels}).items():
            case, patient, *_ = export.identifiers[path]
            self._places[case] |= {(frame, patient) for frame in frame_uids if frame}

    def pair(self, cases: Mapping[str, Sequence["LabelFile"]]) -> None:
        """Choose the dose of each case, given the DICOM files of its contours, if any.

        Raises:
            VoxmixError: if no case has one dose that can be used.
        """
        for case, contours in cases.items():
            if case in self._chosen:  # for another set of contours
                continue
            places = {(frame, file.patient) for file in contours for frame in file.frames}
            places = places or self._places[case.partition("_phase")[0]]
            self._choose(case, self._candidates(case, places, alone=len(cases) == 1))
        if not self._chosen:
            raise VoxmixError(
                next((f"{case}: {reason}" for case, reason in self._refusals.items()), None)
                or f"no dose belongs to {some(cases, 3)}. An RTDOSE must have the frame of reference and the patient "
                "of the contours. A dose image must have the name of its case, or be given as the one file."
            )

    def _candidates(self, case: str, places: set[tuple[str, str]], alone: bool) -> list[Path]:
        def has_name(path: Path) -> bool:
            name = (stem(path) or path.stem).casefold()
            folders = path.relative_to(self.source).parts[:-1] if path in self._files or "dose" in name else ()
            names = (name, _WORD.sub("", name), *map(str.casefold, folders))
            return case.casefold() in names or (alone and path == self.source)

        def belongs(file: "DoseFile") -> bool:
            if not (places and file.frame):
                return has_name(file.path)
            return any(
                frame == file.frame and (patient == file.patient or not (patient and file.patient))
                for frame, patient in places
            )

        return [*filter(has_name, self.images), *(path for path, file in self._files.items() if belongs(file))]

    def _choose(self, case: str, paths: Sequence[Path]) -> None:
        files = [self._files[path] for path in paths if path in self._files]
        faults = {file.path: file.fault for file in files if file.fault}
        parts = {file.path: file.part for file in files if file.part}
        usable = [path for path in paths if path not in faults]
        best = [path for path in usable if path not in parts] or usable
        if len(best) == 1:
            (path,) = best
            self._chosen[case] = path
            if path in parts:
                self._note(case, f"have the dose of {parts[path]}, which may not be the whole plan")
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

    def read(self, case: str) -> Dose | None:
        """The dose that :meth:`pair` chose."""
        if (path := self._chosen.get(case)) is None:
            if case not in self._refusals:
                self._note(case, "have no dose, and are NOT in the dose tables")
            return None
        if path in self._files:
            from ..dicom.rtdose import read_rtdose

            return read_rtdose(path)
        dose = read_dose_image(path)
        if dose.volume.array.max() > _LIKELY_CGY:
            self._note(case, f"have a dose image that exceeds {_LIKELY_CGY:g}. It is read as Gy, so check for cGy")
        for note in dose.volume.notes:
            self._note(case, f"have a dose image of which {note.rstrip('.').replace('its header', 'the header')}")
        return dose

    def notes(self, rows: Sequence[OrganDose]) -> list[str]:
        """The warnings on the doses, and on the ``rows`` that were measured in them.

        Raises:
            VoxmixError: if no structure lies in its dose.
        """
        if not any(row.curve.size for row in rows):
            raise VoxmixError(
                "no structure lies inside its dose grid. Check that the dose and the contours belong together."
            )
        notes = [f"{case} is NOT in the dose tables: {reason}" for case, reason in self._refusals.items()]
        notes += [f"{len(cases)} case(s) {finding}: {some(cases)}." for finding, cases in self._findings.items()]
        if unused := len(self.images) + len(self._files) - len(set(self._chosen.values())):
            notes.append(f"{unused} of the {len(self.images) + len(self._files)} dose file(s) are not used.")
        if cut := [row for row in rows if row.outside_percent >= _OUTSIDE_PERCENT]:
            named_cut = (
                f"{row.organ} of {row.case} ({f'{row.set}, ' if row.set else ''}{row.outside_percent:.3g}% outside)"
                for row in sorted(cut, key=lambda row: -row.outside_percent)
            )
            notes.append(
                f"{len(cut)} structure(s) leave the dose grid, and their doses are of the part inside it: "
                f"{some(named_cut, 3)}."
            )
        return notes
