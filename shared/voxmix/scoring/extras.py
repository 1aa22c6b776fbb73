"""The options of scoring, and what it adds on request: the dose in each set of contours, and pass levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import VoxmixError
from ..metrics.dvh import DMEAN, REFERENCE, SHOWN, STANDARD, VOLUME, DoseMeasure, Histogram, OrganDose, dose_measures
from ..metrics.pass_levels import PassLevels
from ..util.console import progress
from .doses import Doses
from .scored import CaseFiles, Scored


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of ``voxmix score``, ``compare`` and ``dvh``.

    Attributes:
        organs, prediction_organs: the organs files that match the names in RTSTRUCT and SEG files.
        organ_tolerances: replace ``tolerance_mm`` for the organs or regions that they name.
        task: a task that has overlapping regions is scored by those. Any other changes nothing.
    """

    title: str | None = None
    images: Path | None = None
    labels: Path | None = None
    organs: Path | None = None
    prediction_organs: Path | None = None
    phase: str | None = None
    task: str | None = None
    repair: str | None = None
    tolerance_mm: float = 2.0
    organ_tolerances: Mapping[str, float] = field(default_factory=dict)
    dose: Path | None = None
    dose_measures: Sequence[str] = ()
    pass_levels: Path | None = None


@dataclass(frozen=True)
class Extras:
    """``asked`` are the dose measures that the user or the pass levels name."""

    doses: Doses | None = None
    levels: PassLevels | None = None
    asked: Sequence[DoseMeasure] = ()

    @classmethod
    def read(cls, out: Path, dose: Path | None, measures: Sequence[str], pass_levels: Path | None = None) -> "Extras":
        """Check what was asked for, before the long work starts."""
        levels = PassLevels.read(pass_levels) if pass_levels else None
        asked = [*dose_measures(measures), *(levels.dose_measures if levels else ())]
        if asked and not dose:
            raise VoxmixError(f"{asked[0].name} is asked for, but there is no dose. Give it with --dose.")
        return cls(Doses(dose, out) if dose else None, levels, asked)

    @property
    def columns(self) -> list[DoseMeasure]:
        return list(dict.fromkeys([*STANDARD, *self.asked]))

    @property
    def shown(self) -> list[DoseMeasure]:
        return list(dict.fromkeys([VOLUME, DMEAN, *self.asked, *SHOWN]))[: max(len(SHOWN), len({*self.asked}) + 2)]

    @property
    def dose(self) -> Path | None:
        return self.doses.source if self.doses else None

    @property
    def inputs(self) -> dict[str, Path | None]:
        return {"Dose": self.dose, "Pass levels": self.levels.path if self.levels else None}

    def pair(self, sources: Mapping[str, CaseFiles]) -> None:
        if self.doses:
            self.doses.pair({case: files.contours for case, files in sources.items()})

    def measure_doses(self, sets: Mapping[str, Scored], cases: Sequence[str]) -> list[OrganDose]:
        """The dose in each organ that is scored, as the reference and each set have it. Each dose is read once."""
        if not self.doses:
            return []
        rows: dict[tuple[str, str, str], OrganDose] = {}
        for case in progress(cases, "dose"):
            dose = self.doses.read(case)
            if not dose:
                continue
            for name, scored in sets.items():
                predicted, drawn = scored.shapes(case)
                for row in (row for row in scored.scores if row.case == case and row.scored):
                    for key, shapes in (((REFERENCE, case, row.organ), drawn), ((name, case, row.organ), predicted)):
                        if key not in rows and row.label in shapes:
                            rows[key] = OrganDose.of(key, Histogram(shapes[row.label], dose), self.columns)
        return list(rows.values())
