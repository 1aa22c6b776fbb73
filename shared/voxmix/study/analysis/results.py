"""A study's scores, averaged to one value for each patient and run."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...stats.matched import MatchedDifference, matched_difference
from ...stats.paired import bootstrap_interval, present_mean
from .outcome import DICE, TUBULAR, WHOLE, Measure, Outcome, Run

MEAN = "mean"
#: A run whose mean Dice is below this has not learnt the organ.
LEARNT_DICE = 0.1


class Sample:
    """One arm's values at one scale, as (seeds, patients), and their summary over patients.

    Attributes:
        runs: each replicate's row, by the study's seed and the run's own. Folds that were trained with one seed may
            share its luck, so they are one replicate. An arm that was not trained here has none.
        folds: the fold of each replicate.
    """

    def __init__(
        self, values: np.ndarray, runs: Mapping[tuple[int, int], np.ndarray], folds: Mapping[tuple[int, int], str]
    ) -> None:
        self.runs, self.folds = runs, folds
        self.values, self.patients, self.seed_means = values, present_mean(values, 0), present_mean(values, 1)
        self.n, self.mean = len(self.patients), float(self.patients.mean())

    @property
    def sd(self) -> float:
        return float(self.patients.std(ddof=1)) if self.n > 1 else math.nan

    @cached_property
    def median(self) -> float:
        return float(np.median(self.patients))

    @cached_property
    def interval(self) -> tuple[float, float]:
        return bootstrap_interval(self.patients, self.seed_means)

    def minus(self, other: "Sample", looks: Sequence[int] = ()) -> MatchedDifference | None:
        """The difference over the seeds that both have, tested after each of ``looks`` seeds."""
        trained = [side.runs.keys() for side in (self, other) if side.runs]
        shared = sorted(set(trained[0]).intersection(trained[-1])) if trained else []
        if trained and not shared:
            return None
        ours, theirs = self.rows(shared), other.rows(shared)
        seeds = len({seed for seed, _ in shared})
        planned = [count * len(shared) // seeds for count in looks] if seeds else []
        folds = [(self if self.runs else other).folds.get(replicate, "") for replicate in shared]
        return matched_difference(ours, theirs, (seeds * bool(self.runs), seeds * bool(other.runs)), planned, folds)

    def rows(self, replicates: Sequence[tuple[int, int]]) -> np.ndarray:
        return np.array([self.runs[replicate] for replicate in replicates]) if self.runs else self.values


class Results:
    """The scores of the seeds that count: those whose folds are all done.

    Attributes:
        whole, tubular: the metrics of whole organs, Dice first, and those of tubular ones. ``measures`` are both.
        counted: their runs, by arm and scale.
        seeds: the seeds that count, by arm and scale, for the arms that were trained here.
        lacking: how many seeds do not count yet, by arm and scale.
        samples: by arm, scale, organ and metric; only those with a score.
        further: where seeds are added until decided, those that some arm at the scale lacks, by arm and scale. They
            count in comparisons, but not in the arm's own scores, which a seed's luck would lift above the others'.
        faults: how often an organ was ``missed`` or ``invented``, by arm, scale, organ and that status.
    """

    def __init__(self, outcome: Outcome) -> None:
        self.outcome, self.analysis = outcome, outcome.analysis
        known = {measure.key: measure for measure in WHOLE}
        self.whole = [known[key] for key in dict.fromkeys([DICE.key, *self.analysis.metrics])]
        tubular = TUBULAR if self.analysis.tubular else ()
        self.tubular = [measure for measure in tubular if self.analysis.trusts_spacing or not measure.unit]
        self.measures = [*self.whole, *self.tubular]
        self.arms = list(dict.fromkeys(run.arm for run in outcome.runs))
        self.scales = list(dict.fromkeys(run.scale for run in outcome.runs))
        unfinished = {(run.arm, run.scale, run.seed) for run in outcome.runs if run.status != "done"}
        self.lacking = Counter((arm, scale) for arm, scale, _ in unfinished)
        self.counted: dict[tuple[str, str], list[Run]] = {}
        for run in outcome.runs:
            if (run.arm, run.scale, run.seed) not in unfinished:
                self.counted.setdefault((run.arm, run.scale), []).append(run)
        self.seeds = {place: {run.seed for run in runs} for place, runs in self.counted.items() if not runs[0].given}
        rows = [row for runs in self.counted.values() for run in runs for row in run.scores]
        self.organs = list(map(organ_name, dict.fromkeys([*outcome.labels.values(), *(row["organ"] for row in rows)])))
        self._patients = {patient: index for index, patient in enumerate(dict.fromkeys(map(_patient, rows)))}
        self.samples: dict[tuple[str, str, str, str], Sample] = {}
        self.faults: Counter[tuple[str, str, str, str]] = Counter()
        self.further = self._further_seeds() if outcome.analysis.looks else {}
        for (arm, scale), runs in self.counted.items():
            samples = self._samples(runs, self.further.get((arm, scale), ()))
            self.samples |= {(arm, scale, organ, key): sample for organ, key, sample in samples}
            for row in (row for run in runs for row in run.scores if row.get("status") in ("missed", "invented")):
                self.faults.update((arm, scale, organ, row["status"]) for organ in (organ_name(row["organ"]), MEAN))

    def organs_of(self, measure: Measure) -> list[str]:
        """What a metric is given for: the mean and every organ, or the tubular organs."""
        if measure in TUBULAR:
            return [organ for organ in map(organ_name, self.analysis.tubular) if organ in self.organs]
        return [MEAN, *self.organs]

    def dice(self, scale: str, organ: str = MEAN) -> dict[str, Sample]:
        """The Dice of each arm that has one at this scale."""
        return {arm: sample for arm in self.arms if (sample := self.samples.get((arm, scale, organ, DICE.key)))}

    def unlearnt_seeds(self, arm: str, scale: str, organ: str = MEAN) -> int:
        """The seeds with a run that has not learnt, in any fold."""
        if not (sample := self.samples.get((arm, scale, organ, DICE.key))):
            return 0
        runs = sample.runs or {(0, 0): sample.patients}
        return len({seed for (seed, _), row in runs.items() if (present_mean(row[None], 1) < LEARNT_DICE).any()})

    @property
    def fullest_scale(self) -> str:
        """The last of the scales at which most arms have scores."""
        return max(reversed(self.scales), key=lambda scale: len(self.dice(scale)))

    def runs(self, arm: str, *scales: str, status: str = "done") -> list[Run]:
        """The arm's runs at these scales that have this status, whether or not they count."""
        return [run for run in self.outcome.runs if (run.arm, run.status) == (arm, status) and run.scale in scales]

    def status(self, arm: str, scale: str) -> str:
        """The worst status among the arm's runs at this scale. It is empty if none is planned."""
        return next((status for status in ("failed", "pending", "done") if self.runs(arm, scale, status=status)), "")

    def training_patients(self, scale: str) -> int:
        """The mean over the folds, or 0 if no arm was trained here."""
        counts = [run.patients for run in self.outcome.runs if run.scale == scale and not run.given]
        return round(sum(counts) / len(counts)) if counts else 0

    def _further_seeds(self) -> dict[tuple[str, str], set[int]]:
        further = {}
        for (arm, scale), seeds in self.seeds.items():
            shared = seeds.intersection(*(self.seeds.get((other, scale), seeds) for other in self.arms))
            if shared and shared < seeds:
                further[arm, scale] = seeds - shared
        return further

    def _samples(self, runs: Sequence[Run], further: Collection[int]) -> Iterator[tuple[str, str, Sample]]:
        """Average over a case's organs for the mean, and then over a patient's cases and folds."""
        replicates = {key: index for index, key in enumerate(dict.fromkeys(map(_replicate, runs)))}
        seeds, folds = list(dict.fromkeys(run.seed for run in runs)), {_replicate(run): run.fold for run in runs}
        of_seed = np.array([[seed == replicate[0] for replicate in replicates] for seed in seeds])
        shared = [seed not in further for seed in seeds]
        cases = defaultdict(list)
        for run in runs:
            for row in run.scores:
                cases[replicates[_replicate(run)], self._patients[_patient(row)], run.fold, row["case"]].append(row)
        for measure in self.measures:
            totals = {organ: np.zeros((2, len(replicates), len(self._patients))) for organ in (MEAN, *self.organs)}
            for (replicate, patient, _, _), rows in cases.items():
                # Ten digits, as in the file, so that the statistics can be repeated from it.
                scores = {
                    organ_name(row["organ"]): float(f"{value:.10g}")
                    for row in rows
                    if (value := row.get(measure.key)) is not None
                }
                if scores:
                    scores[MEAN] = sum(scores.values()) / len(scores)
                for organ, score in scores.items():
                    totals[organ][0, replicate, patient] += score
                    totals[organ][1, replicate, patient] += 1
            for organ in self.organs_of(measure):
                if totals[organ][1].any():
                    with np.errstate(invalid="ignore"):
                        by_run, by_seed = np.divide(*totals[organ]), np.divide(*(of_seed @ totals[organ]))
                    trained = {} if runs[0].given else dict(zip(replicates, by_run, strict=True))
                    values = by_seed[shared] if np.isfinite(by_seed[shared]).any() else by_seed
                    yield organ, measure.key, Sample(values, trained, folds)


def cost(runs: Sequence[Run], name: str = "parameters") -> float | None:
    """The median of a field of ``Cost`` over the runs that have it."""
    values = [value for run in runs if (value := run.measured(name))]
    return float(statistics.median(values)) if values else None


def _replicate(run: Run) -> tuple[int, int]:
    return run.seed, run.seed if run.run_seed is None else run.run_seed


def organ_name(organ: str) -> str:
    """An organ's name, kept apart from the mean over organs."""
    return f"{MEAN} (organ)" if organ == MEAN else organ


def _patient(row: Mapping[str, Any]) -> str:
    return row.get("patient") or row["case"]
