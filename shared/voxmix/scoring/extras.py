"""What scoring adds on request: the dose in each set of contours, and pass levels."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import VoxmixError
from ..metrics.dvh import DMEAN, REFERENCE, SHOWN, STANDARD, VOLUME, DoseMeasure, OrganDose, dose_measures
from ..metrics.pass_levels import PassLevels
from ..metrics.table import grouped
from ..util.console import progress
from .doses import Doses, Drawn
from .options import Options
from .scored import CasePair, Scored


@dataclass(frozen=True)
class Extras:
    """``asked`` are the dose measures that the user or the pass levels name."""

    doses: Doses | None = None
    levels: PassLevels | None = None
    asked: Sequence[DoseMeasure] = ()

    @classmethod
    def read(cls, out: Path, options: Options) -> "Extras":
        """Check what was asked for, before the long work starts."""
        levels = PassLevels.read(options.pass_levels) if options.pass_levels else None
        asked = [*dose_measures(options.dose_measures), *(levels.dose_measures if levels else ())]
        if asked and not options.dose:
            raise VoxmixError(f"{asked[0].name} is asked for, but there is no dose. Give it with --dose.")
        return cls(Doses(options.dose, out, options.dose_is) if options.dose else None, levels, asked)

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

    def prepare(self, pairs: Mapping[str, CasePair], organs: Collection[str]) -> None:
        """Pair the doses with these cases, and refuse pass levels for other organs than these, if they are known."""
        if self.levels and organs:
            self.levels.for_organs(organs)
        if self.doses:
            self.doses.pair({case: [pair.reference, pair.prediction] for case, pair in pairs.items()})

    def measure_doses(self, sets: Mapping[str, Scored], cases: Sequence[str]) -> list[OrganDose]:
        """The dose in each organ that is scored, as the reference and each set have it. Each dose is read once."""
        if not self.doses:
            return []
        rows, scores = [], {name: grouped(scored.scores, "case") for name, scored in sets.items()}
        for case in progress(cases, "dose"):
            if not self.doses.has(case):
                continue
            structures: dict[tuple[str, str], Drawn] = {}
            for name, scored in sets.items():
                placed = scored.pairs[case].read()
                for row in (row for row in scores[name][case] if row.scored):
                    for role, side in ((REFERENCE, placed.reference), (name, placed.prediction)):
                        if row.label in side.voxels:
                            drawn = Drawn(side.structures[row.label], placed.grid, side.voxels[row.label])
                            if row.label in placed.partly_ignored:
                                drawn = replace(drawn, reason="partly in voxels that nobody has annotated")
                            structures.setdefault((role, row.organ), drawn)
            rows += self.doses.measure(case, structures, self.columns)
        return rows
