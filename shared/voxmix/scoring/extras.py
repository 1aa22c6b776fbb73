"""What scoring adds on request: the dose in each set of contours, pass levels, margins, dose goals and ratings."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import VoxmixError
from ..metrics.dvh import DMEAN, REFERENCE, SHOWN, STANDARD, VOLUME, DoseMeasure, OrganDose, dose_measures
from ..metrics.pass_levels import GOALS, MARGINS, PASS_LEVELS, PassLevels
from ..metrics.table import grouped
from ..report.score_page import Rating
from ..util.console import progress
from .doses import Doses, Drawn
from .options import Options
from .ratings import read_ratings
from .scored import CasePair, Scored


@dataclass(frozen=True)
class Extras:
    """``limits`` are the files that were given, by kind. ``asked`` are the dose measures that the user or they name."""

    doses: Doses | None = None
    limits: Mapping[str, PassLevels] = field(default_factory=dict)
    asked: Sequence[DoseMeasure] = ()
    ratings: Sequence[Rating] = ()

    @classmethod
    def read(cls, out: Path, options: Options) -> "Extras":
        """Check what was asked for, before the long work starts."""
        paths = {PASS_LEVELS: options.pass_levels, MARGINS: options.margins, GOALS: options.dose_goals}
        limits = {kind: PassLevels.read(path, kind) for kind, path in paths.items() if path}
        asked = dose_measures(options.dose_measures) + [dose for file in limits.values() for dose in file.dose_measures]
        if asked and not options.dose:
            raise VoxmixError(f"{asked[0].name} is asked for, but there is no dose. Give it with --dose.")
        doses = Doses(options.dose, out, options.dose_is) if options.dose else None
        return cls(doses, limits, asked, read_ratings(options.ratings))

    @property
    def columns(self) -> list[DoseMeasure]:
        return list(dict.fromkeys([*STANDARD, *self.asked]))

    @property
    def shown(self) -> list[DoseMeasure]:
        """Goals have a table of their own."""
        asked = Counter(self.asked) - Counter(self.limits[GOALS].dose_measures if GOALS in self.limits else ())
        return list(dict.fromkeys([VOLUME, DMEAN, *asked, *SHOWN]))[: max(len(SHOWN), len(asked) + 2)]

    @property
    def dose(self) -> Path | None:
        return self.doses.source if self.doses else None

    @property
    def inputs(self) -> dict[str, Path | None]:
        return {"Dose": self.dose, **{kind.capitalize(): file.path for kind, file in self.limits.items()}}

    def prepare(self, pairs: Mapping[str, CasePair], organs: Collection[str]) -> None:
        """Pair the doses with these cases, and refuse limits for other organs than these, if they are known."""
        for file in self.limits.values() if organs else ():
            file.for_organs(organs)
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
