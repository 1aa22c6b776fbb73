"""``review.csv`` and ``review.html``: predictions in order of doubt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.table import write_csv
from ..infer.confidence import OrganReview
from .colours import organ_colours
from .page import write_page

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
    """

    case: str
    file: str
    origin: str | None
    model: str
    predicted: str
    warnings: list[str]
    organs: list[OrganReview] = field(default_factory=list)
    pictures: list[dict[str, Any]] = field(default_factory=list)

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
    path: Path, cases: Sequence[CaseReview], failures: Mapping[str, str], notes: Sequence[str]
) -> None:
    write_page(
        path,
        "review.html",
        title="Contours to review",
        cases=[(case, organ_colours(organ.label for organ in case.organs)) for case in cases],
        failures=failures,
        notes=notes,
        models=sorted({case.model for case in cases}),
        dates=sorted({case.predicted[:10] for case in cases}),
        warned=sum(bool(case.warnings) for case in cases),
        uncalibrated=any(organ.confidence and not organ.calibrated for case in cases for organ in case.organs),
        full_cases=FULL_CASES,
        full_organs=FULL_ORGANS,
    )
