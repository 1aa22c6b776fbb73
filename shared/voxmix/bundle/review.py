"""The review of a folder of masks. Each mask leaves a record in ``review/``, so the page outlasts the run."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..console import say
from ..data.volume import Volume
from ..errors import VoxmixError
from ..files import atomic, clear_partial, file_digest, read_json, write_json
from ..infer.calibration import calibrated, review_organs
from ..infer.confidence import OrganReview, slice_axis, structures
from ..report.review_page import CaseReview, in_order_of_doubt, write_review_page, write_review_table
from ..report.slices import SlicePictures

REVIEW_FORMAT = 1
RECORDS, TABLE, PAGE = "review", "review.csv", "review.html"
_PICTURES = 3
_UNRECORDED = "its review was lost, so its confidence and warnings are unknown. Predict it with --overwrite True."


@dataclass(frozen=True)
class Review:
    """That of the masks in ``out``. ``model`` is the name under which new ones are recorded."""

    out: Path
    model: str

    def record(self, path: Path, mask: Volume, item: Mapping[str, Any], warnings: Sequence[str]) -> None:
        """Note the 3D ``mask`` of ``item``, which is about to be written to ``path``."""
        organs, now = review_organs(mask, item), f"{datetime.now():%Y-%m-%d %H:%M:%S}"
        pictures = _pictures(mask, item, organs) if organs and mask.same_grid(item["scan"]) else []
        self._write(
            CaseReview(item["case"], path.name, item.get("origin"), self.model, now, [*warnings], organs, pictures)
        )

    def keep(self, case: str, path: Path, origin: str, calibration: Mapping[str, Any] | None) -> None:
        """Bring the record of a mask that is up to date in line with the bundle's present calibration."""
        if (old := self._read(self._path(case))) and old.origin == origin:
            new = replace(old, file=path.name, organs=[calibrated(organ, calibration) for organ in old.organs])
        else:
            written = f"{datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d %H:%M:%S}"
            new = CaseReview(case, path.name, origin, self.model, written, [_UNRECORDED])
        if new != old:
            self._write(new)

    def write(self, failures: Mapping[str, str], notes: Sequence[str]) -> list[CaseReview]:
        """Write the table and the page of every mask that is still there, and return those in order of doubt."""
        if not ((records := self.out / RECORDS).is_dir() or failures):  # the masks are saved by a user's own transform
            return []
        records.mkdir(parents=True, exist_ok=True)
        with FileLock(records / ".lock"):  # several runs may feed one folder
            clear_partial(records)
            found = filter(None, map(self._read, records.glob("*.json")))
            cases = in_order_of_doubt(
                [one for one in found if one.case not in failures and (self.out / one.file).is_file()]
            )
            self._replace(TABLE, lambda path: write_review_table(path, cases))
            self._replace(PAGE, lambda path: write_review_page(path, cases, failures, notes))
        return cases

    def status_of(self, case: CaseReview) -> dict[str, Any]:
        """Its entry in the status file."""
        return {
            "case": case.case,
            "state": "warnings" if case.warnings else "ok",
            "file": str((self.out / case.file).absolute()),
            "confidence": case.confidence and round(case.confidence, 4),
            "warnings": case.warnings,
        }

    def _replace(self, name: str, write: Callable[[Path], None]) -> None:
        """A file that has been edited, or is not ours, moves aside: it must neither be lost nor stop a run."""
        path, mark = self.out / name, self.out / RECORDS / f".{name}.sha256"
        with atomic(path) as temporary:
            write(temporary)
            if path.exists() and not (path.is_file() and mark.is_file() and read_json(mark) == file_digest(path)):
                names = (path.with_stem(f"{path.stem}.edited-{number}") for number in itertools.count(1))
                aside = path.rename(next(one for one in names if not one.exists()))
                say(f"note: {path} is not as voxmix wrote it, so it is now {aside.name}.")
            write_json(mark, file_digest(temporary))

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


def _pictures(mask: Volume, item: Mapping[str, Any], organs: Sequence[OrganReview]) -> list[dict[str, Any]]:
    """The worst slice of each of the least confident organs, then their next worst. Without any, the middle slice."""
    scan, axis, doubt = item["scan"], slice_axis(mask, item), item.get("doubt")
    shapes = {label: values for label, (_, values) in structures(item["plan"]).items()}
    pictures = SlicePictures(
        Volume(scan.array[0], scan.affine), mask, axis, shapes, doubt and doubt.on_scan, item["trace"].axes
    )
    chosen: dict[int, dict[str, Any]] = {}
    places = [(rank, organ) for organ in organs for rank in range(len(organ.slices))]
    for rank, organ in sorted(places, key=lambda place: (place[0], place[1].confidence)):
        if len(chosen) < _PICTURES and (number := organ.slices[rank]) not in chosen:
            caption = f"{organ.organ}, slice {number} ({organ.positions[rank]} mm)"
            chosen[number] = pictures.draw(number - 1, organ.label) | {"caption": caption}
    middle = mask.shape[axis] // 2
    return [*chosen.values()] or [pictures.draw(middle, None) | {"caption": f"The middle slice, {middle + 1}"}]
