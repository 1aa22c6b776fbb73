"""A study's scores, as the rows of ``results.csv`` and as each patient's value."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...data.table import write_csv
from ...metrics.paired import bootstrap_interval, present_mean
from ...metrics.table import COLUMNS
from .measures import DICE, TUBULAR, Measure, measures_of
from .outcome import Outcome, Run

MEAN = "mean"
#: A seed whose mean Dice is below this has not learnt the organ.
LEARNT_DICE = 0.1


class Sample:
    """One arm's values at one scale, as (seeds, patients), and their summary over patients."""

    def __init__(self, values: np.ndarray) -> None:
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


class Results:
    """The scores of the seeds that count: those whose folds are all done.

    Attributes:
        counted: their runs, by arm and scale.
        lacking: how many seeds do not count yet, by arm and scale.
        samples: by arm, scale, organ and metric; only those with a score.
        faults: how often an organ was ``missed`` or ``invented``, by arm, scale, organ and that status.
    """

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.measures = measures_of(outcome.analysis)
        self.arms = list(dict.fromkeys(run.arm for run in outcome.runs))
        self.scales = list(dict.fromkeys(run.scale for run in outcome.runs))
        unfinished = {(run.arm, run.scale, run.seed) for run in outcome.runs if run.status != "done"}
        self.lacking = Counter((arm, scale) for arm, scale, _ in unfinished)
        self.counted: dict[tuple[str, str], list[Run]] = {}
        for run in outcome.runs:
            if (run.arm, run.scale, run.seed) not in unfinished:
                self.counted.setdefault((run.arm, run.scale), []).append(run)
        rows = [row for runs in self.counted.values() for run in runs for row in run.scores]
        self.organs = list(map(organ_name, dict.fromkeys([*outcome.labels.values(), *(row["organ"] for row in rows)])))
        self._patients = {patient: at for at, patient in enumerate(dict.fromkeys(map(_patient, rows)))}
        self.samples: dict[tuple[str, str, str, str], Sample] = {}
        self.faults: Counter[tuple[str, str, str, str]] = Counter()
        for (arm, scale), runs in self.counted.items():
            for organ, key, values in self._patient_values(runs):
                if np.isfinite(values).any():
                    self.samples[arm, scale, organ, key] = Sample(values)
            for row in (row for run in runs for row in run.scores if row.get("status") in ("missed", "invented")):
                self.faults.update((arm, scale, organ, row["status"]) for organ in (organ_name(row["organ"]), MEAN))

    def organs_of(self, measure: Measure) -> list[str]:
        """What a metric is given for: the mean and every organ, or the tubular organs."""
        if measure in TUBULAR:
            return [organ for organ in map(organ_name, self.outcome.analysis.tubular) if organ in self.organs]
        return [MEAN, *self.organs]

    def dice(self, scale: str, organ: str = MEAN) -> dict[str, Sample]:
        """The Dice of each arm that has one at this scale."""
        return {arm: sample for arm in self.arms if (sample := self.samples.get((arm, scale, organ, DICE.key)))}

    def unlearnt_seeds(self, arm: str, scale: str, organ: str) -> int:
        sample = self.samples.get((arm, scale, organ, DICE.key))
        return int((sample.seed_means < LEARNT_DICE).sum()) if sample else 0

    def fullest_scale(self) -> str:
        """The last of the scales at which most arms have scores."""
        return max(reversed(self.scales), key=lambda scale: len(self.dice(scale)))

    def write(self, path: Path) -> None:
        tubular = [measure.key for measure in TUBULAR if self.outcome.analysis.tubular]
        rest = [*COLUMNS[3:], *tubular, "label", "patient", "site"]
        rows = (
            [
                arm,
                scale,
                run.seed,
                row["case"],
                organ_name(row["organ"]),
                *map(row.get, rest),
                run.fold,
                run.pretraining,
            ]
            for (arm, scale), runs in self.counted.items()
            for run in runs
            for row in run.scores
        )
        write_csv(path, ["arm", "scale", "seed", "case", "organ", *rest, "fold", "pretraining"], rows)

    def _patient_values(self, runs: Sequence[Run]) -> Iterator[tuple[str, str, np.ndarray]]:
        """Average over a case's organs for the mean, and then over a patient's cases and folds."""
        seeds = {seed: at for at, seed in enumerate(dict.fromkeys(run.seed for run in runs))}
        cases = defaultdict(list)
        for run in runs:
            for row in run.scores:
                cases[seeds[run.seed], self._patients[_patient(row)], run.fold, row["case"]].append(row)
        for measure in self.measures:
            shape = (len(seeds), len(self._patients))
            found: dict[str, dict[tuple[int, int], list[float]]] = defaultdict(lambda: defaultdict(list))
            for (seed, patient, _, _), rows in cases.items():
                # Ten digits, as in the file, so that the statistics can be repeated from it.
                scores = {
                    organ_name(row["organ"]): float(f"{value:.10g}")
                    for row in rows
                    if (value := row.get(measure.key)) is not None
                }
                if scores:
                    scores[MEAN] = sum(scores.values()) / len(scores)
                for organ, score in scores.items():
                    found[organ][seed, patient].append(score)
            for organ in self.organs_of(measure):
                values = np.full(shape, np.nan)
                for place, repeats in found[organ].items():
                    values[place] = sum(repeats) / len(repeats)
                yield organ, measure.key, values


def organ_name(organ: str) -> str:
    """An organ's name, kept apart from the mean over organs."""
    return f"{MEAN} (organ)" if organ == MEAN else organ


def _patient(row: Mapping[str, Any]) -> str:
    return row.get("patient") or row["case"]
