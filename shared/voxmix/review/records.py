"""The review of a folder of masks: each case's record, ``review.csv`` and ``review.html``."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import VoxmixError
from ..image.structures import by_value, united
from ..image.volume import Volume
from ..report.page import write_page
from ..report.slices import SlicePictures, organ_colours
from ..util.files import clear_partial, entries, file_digest, read_json, write_csv, write_json
from ..util.outputs import replacing
from ..viewer.data import View
from ..viewer.pages import CASES, Entry, case_file, link, within_limits, write_case, write_index
from .calibration import calibrated, review_organs
from .confidence import OrganReview, slice_axis, slice_numbers, structures

COLUMNS = (
    *("case", "label", "organ", "confidence", "volume_ml", "slices", "positions_mm", "warnings", "calibrated"),
    *("basis", "expected_dice", "agreement", "file", "model", "predicted"),
)
#: The page shows this many cases in full, and this many organs of each, so that it stays small enough to open.
FULL_CASES, FULL_ORGANS = 200, 12


@dataclass(frozen=True)
class CaseReview:
    """One written mask.

    Attributes:
        origin: as in the mask's stamp.
        predicted: the local date and time.
        pictures: those of :class:`SlicePictures`, each with its ``caption``.
        view: the fields of its :class:`Entry` in the viewer, if it was given one.
    """

    case: str
    file: str
    origin: str | None
    model: str
    predicted: str
    warnings: list[str]
    organs: list[OrganReview] = field(default_factory=list)
    pictures: list[dict[str, Any]] = field(default_factory=list)
    view: dict[str, Any] | None = None

    @property
    def by_doubt(self) -> list[OrganReview]:
        return sorted(self.organs, key=lambda organ: organ.confidence or 0)

    @property
    def confidence(self) -> float | None:
        """That of its worst organ."""
        return self.by_doubt[0].confidence if self.organs else None


def in_order_of_doubt(cases: Sequence[CaseReview]) -> list[CaseReview]:
    """By the worst organ, then by the next worst. Cases of which nothing is known come first."""
    return sorted(cases, key=lambda case: ([organ.confidence or 0 for organ in case.by_doubt], case.case))


def write_review_table(path: Path, cases: Sequence[CaseReview]) -> None:
    def rounded(value: float | None) -> float | None:
        return None if value is None else round(value, 4)

    rows = []
    for case in cases:
        for organ in [*case.by_doubt] or (None,):
            cells: dict[str, Any] = vars(case) | {"warnings": " ".join(case.warnings)}
            if organ:
                cells |= vars(organ) | {"slices": "; ".join(map(str, organ.slices))}
                cells |= {"positions_mm": "; ".join(organ.positions)}
                cells |= {
                    name: rounded(cells[name]) for name in ("confidence", "volume_ml", "expected_dice", "agreement")
                }
            rows.append(map(cells.get, COLUMNS))
    write_csv(path, COLUMNS, rows)


def write_review_page(
    path: Path,
    cases: Sequence[CaseReview],
    failures: Mapping[str, tuple[str, str]],
    notes: Sequence[str],
    viewed: Collection[str] = (),
) -> None:
    write_page(
        path,
        "review.html",
        title="Contours to review",
        cases=[(case, organ_colours(organ.label for organ in case.organs)) for case in cases],
        failures=failures,
        notes=notes,
        viewed=viewed,
        link=partial(link, folder=VIEWER),
        models=sorted({case.model for case in cases}),
        dates=sorted({case.predicted[:10] for case in cases}),
        warned=sum(bool(case.warnings) for case in cases),
        uncalibrated=any(organ.confidence and not organ.calibrated for case in cases for organ in case.organs),
        full_cases=FULL_CASES,
        full_organs=FULL_ORGANS,
    )


REVIEW_FORMAT = 1
RECORDS, FAILURES, TABLE, PAGE = "review", "review/failed", "review.csv", "review.html"
VIEWER = "review/viewer"
_PICTURES = 3
_UNFINISHED = "its prediction is under way, or was stopped. If it was stopped, run the same command again."
_UNRECORDED = "its review was lost, so its confidence and warnings are unknown. Predict it with --overwrite True."


@dataclass(frozen=True)
class Review:
    """That of the masks in ``out``. ``model`` is the name under which new ones are recorded."""

    out: Path
    model: str

    def record(self, path: Path, mask: Volume, item: Mapping[str, Any], warnings: Sequence[str]) -> None:
        """Note the 3D ``mask`` of ``item``, which is about to be written to ``path``."""
        organs, now = review_organs(mask, item), f"{datetime.now():%Y-%m-%d %H:%M:%S}"
        pictures, view = [], None
        if organs and mask.same_grid(item["scan"]):
            pictures = _pictures(mask, item, organs)
            view = asdict(write_case(self.out / VIEWER, _view(mask, item, organs)))
        self._write(
            CaseReview(
                item["case"], path.name, item.get("origin"), self.model, now, [*warnings], organs, pictures, view
            )
        )
        self.note_outcomes([item["case"]], {})

    def begin(self, cases: Sequence[str]) -> None:
        """If the folder has a review, list these cases in it as unfinished."""
        if cases and (self.out / RECORDS).is_dir():
            self.note_outcomes((), dict.fromkeys(cases, _UNFINISHED))
            self.write(())

    def note_outcomes(self, cases: Iterable[str], failures: Mapping[str, str]) -> None:
        """Remember the ``failures`` until those cases succeed, as the other ``cases`` have."""
        for case in {*cases} - failures.keys():
            (self.out / FAILURES / f"{case}.json").unlink(missing_ok=True)
        for case, reason in failures.items():
            failure = {
                "format": REVIEW_FORMAT,
                "case": case,
                "reason": reason,
                "time": f"{datetime.now():%Y-%m-%d %H:%M}",
            }
            write_json(self.out / FAILURES / f"{case}.json", failure)

    def keep(self, case: str, path: Path, origin: str, calibration: Mapping[str, Any] | None) -> None:
        """Bring the record of a mask that is up to date in line with the bundle's present calibration."""
        if (old := self._read(self._path(case))) and old.origin == origin:
            new = replace(old, file=path.name, organs=[calibrated(organ, calibration) for organ in old.organs])
        else:
            written = f"{datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d %H:%M:%S}"
            new = CaseReview(case, path.name, origin, self.model, written, [_UNRECORDED])
        if new != old:
            self._write(new)

    def write(self, notes: Sequence[str]) -> list[CaseReview]:
        """Write the table and the page of every mask that is still there, and return those in order of doubt."""
        if not (records := self.out / RECORDS).is_dir():  # the masks are saved by a user's own transform
            return []
        with replacing(self.out, "review", earlier=self._unedited) as staged:
            clear_partial(records)
            failures = self._failures()
            found = filter(None, map(self._read, records.glob("*.json")))
            cases = in_order_of_doubt(
                [review for review in found if review.case not in failures and (self.out / review.file).is_file()]
            )
            write_review_table(staged / TABLE, cases)
            write_review_page(staged / PAGE, cases, failures, notes, self._write_viewer(staged, cases))
        return cases

    def _write_viewer(self, staged: Path, cases: Sequence[CaseReview]) -> set[str]:
        """List the latest day's cases first, each day's in order of doubt. Those that find no room lose their files."""
        folder, latest = self.out / VIEWER, sorted(cases, key=lambda case: case.predicted[:10], reverse=True)
        written = [Entry(**case.view) for case in latest if case.view and case_file(folder, case.case).is_file()]
        kept = within_limits(written)
        for entry in written[len(kept) :]:
            case_file(folder, entry.case).unlink(missing_ok=True)
        clear_partial(folder / CASES)
        if kept:
            write_index(staged / VIEWER, kept, "Contours to review")
        return {entry.case for entry in kept}

    def status_of(self, case: CaseReview) -> dict[str, Any]:
        """Its entry in the status file."""
        return {
            "case": case.case,
            "state": "warnings" if case.warnings else "ok",
            "file": str((self.out / case.file).absolute()),
            "confidence": case.confidence and round(case.confidence, 4),
            "warnings": case.warnings,
        }

    def _failures(self) -> dict[str, tuple[str, str]]:
        """When and why each case has failed."""
        failures = {}
        for path in entries(self.out / FAILURES):
            with suppress(VoxmixError, TypeError, KeyError):
                if (stored := read_json(path))["format"] == REVIEW_FORMAT:
                    failures[stored["case"]] = stored["time"], stored["reason"]
        return failures

    def _unedited(self) -> list[Path]:
        """The table and the page, if they are as 0.4 wrote them. It kept their digests among the records."""
        marks = {self.out / name: self.out / RECORDS / f".{name}.sha256" for name in (TABLE, PAGE)}
        return [
            path
            for path, mark in marks.items()
            if path.is_file() and mark.is_file() and read_json(mark) == file_digest(path)
        ]

    def _path(self, case: str) -> Path:
        return self.out / RECORDS / f"{case}.json"

    def _write(self, case: CaseReview) -> None:
        write_json(
            self._path(case.case), {"format": REVIEW_FORMAT, **vars(case), "organs": list(map(asdict, case.organs))}
        )

    def _read(self, path: Path) -> CaseReview | None:
        """``None`` for a record that is missing, damaged or of another format."""
        with suppress(VoxmixError, TypeError, KeyError):
            if isinstance(stored := read_json(path), dict) and stored.pop("format") == REVIEW_FORMAT:
                organs = [OrganReview(**organ) for organ in stored.pop("organs")]
                return CaseReview(**stored, organs=organs)
        return None


def _view(mask: Volume, item: Mapping[str, Any], organs: Sequence[OrganReview]) -> View:
    """If an organ was not found, every slice is kept, since it may be on any."""
    voxels, shapes = by_value(mask.array), structures(item["plan"]).values()
    drawn = {name: united([voxels[value] for value in values if value in voxels]) for name, values in shapes}
    found = {name: voxels for name, voxels in drawn.items() if voxels}
    numbers = item["series"].image_numbers if "series" in item else None
    scan, colours = Volume(item["scan"].array, mask.affine), organ_colours(organ.organ for organ in organs)
    sets = {"prediction": found}
    return View(item["case"], scan, sets, item["plan"].channels, numbers, colours=colours, is_whole=found != drawn)


def _pictures(mask: Volume, item: Mapping[str, Any], organs: Sequence[OrganReview]) -> list[dict[str, Any]]:
    """The worst slice of each of the least confident organs, then their next worst. Without any, the middle slice."""
    scan, axis, uncertainty = item["scan"], slice_axis(mask, item), item.get("uncertainty")
    shapes = {label: values for label, (_, values) in structures(item["plan"]).items()}
    pictures = SlicePictures(
        Volume(scan.array[0], scan.affine), mask, axis, shapes, uncertainty and uncertainty.on_scan, item["trace"].axes
    )
    chosen: dict[int, dict[str, Any]] = {}
    planes = {number: plane for plane, number in slice_numbers(mask, item).items()}
    places = [(rank, organ) for organ in organs for rank in range(len(organ.slices))]
    for rank, organ in sorted(places, key=lambda place: (place[0], place[1].confidence)):
        if len(chosen) < _PICTURES and (number := organ.slices[rank]) not in chosen:
            caption = f"{organ.organ}, slice {number} ({organ.positions[rank]} mm)"
            chosen[number] = pictures.draw(planes[number], organ.label) | {"caption": caption}
    middle, plane = [*planes.items()][len(planes) // 2]
    return [*chosen.values()] or [pictures.draw(plane, None) | {"caption": f"The middle slice, {middle}"}]
