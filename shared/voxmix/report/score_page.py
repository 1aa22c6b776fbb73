"""The page of scores, for one set of contours or several."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from ..dataset.description import Regions
from ..dataset.label_words import has_organ_name
from ..errors import some
from ..metrics.dvh import DELTA, NEAR_MAXIMUM, REFERENCE, Differences, DoseMeasure, OrganDose, leading_measure
from ..metrics.goals import GoalCheck
from ..metrics.pass_levels import Check, contour_results
from ..metrics.table import (
    HEADLINE,
    LESION_COUNTS,
    LESION_SCORES,
    METRICS,
    OrganScore,
    figure,
    grouped,
    lesion_totals,
    mean_dice,
    mean_over_organs,
    summarise,
    summary_table,
    values,
)
from ..stats.between_sets import ALPHA, MEAN, TESTED, SetDifference
from ..stats.margins import MarginTest
from ..util.console import columns
from .decisions import goal_verdicts, margin_verdicts, measure_heading, measure_name
from .dose_page import dose_groups, dose_plots, unmeasured
from .page import About, counted, listed, write_page
from .slices import organ_colours

_DISTANCE_TICKS = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)
#: The measures that tell where an organ ends, which the page shows in a table of their own.
_ENDS = ("shared_dice", "shared_hd95_mm", "cranial_error_mm", "caudal_error_mm")


@dataclass(frozen=True)
class Scale:
    """An axis from its first tick to its last. ``compressed`` is log(1 + x), which fits 0 beside a penalty."""

    ticks: tuple[float, ...]
    compressed: bool = False

    def place(self, value: float) -> float:
        low, high, point = (math.log1p(x) if self.compressed else x for x in (self.ticks[0], self.ticks[-1], value))
        return round(100 * (point - low) / (high - low), 1)


@dataclass(frozen=True)
class Strip:
    """The five-number summary, and each value as (place, height from 0 to 1)."""

    quartiles: list[float]
    points: list[tuple[float, float]]


def fraction_scale(values: Sequence[float]) -> Scale:
    """Up to 1, from the highest round number that leaves no value out."""
    low = next(start for start in (0.9, 0.75, 0.5, 0.0) if min(values, default=0) >= start)
    return Scale(tuple(np.linspace(low, 1, 6).round(2).tolist()))


def distance_scale(values: Sequence[float]) -> Scale:
    largest = max([*values, 2])
    top = next((tick for tick in _DISTANCE_TICKS if tick >= largest), math.ceil(largest))
    below = [tick for tick in _DISTANCE_TICKS if tick < top]
    if len(below) > 7:
        below = [tick for tick in (0, 2, 5, 20, 100) if tick < top / 2]
    return Scale((*below, top), compressed=True)


def strip(values: Sequence[float], scale: Scale) -> Strip:
    # Steps of the golden ratio scatter the points evenly, and the same way every time.
    points = [(scale.place(value), (0.5 + 0.618034 * index) % 1) for index, value in enumerate(values)]
    return Strip([scale.place(value) for value in np.percentile(values, (0, 25, 50, 75, 100))], points)


GRADES = ("accept", "minor edit", "major edit", "reject")


@dataclass(frozen=True)
class Rating:
    """One contour's grade. ``rater`` is the place of its file, and ``score`` the contour's, if it has one."""

    rater: int
    case: str
    organ: str
    set: str
    grade: str
    is_blind: bool
    score: OrganScore | None = None


@dataclass(frozen=True)
class Findings:
    """All that is known of some sets of contours, on the cases that they all have.

    Attributes:
        scores: by the set's name.
        dose_measures: those that the page shows.
        without_reference: by set, each case and organ that is predicted although nobody drew it in the reference.
    """

    scores: Mapping[str, Sequence[OrganScore]]
    notes: Sequence[str]
    tests: Sequence[SetDifference]
    checks: Sequence[Check]
    doses: Sequence[OrganDose]
    differences: Differences
    dose_measures: Sequence[DoseMeasure]
    without_reference: Mapping[str, Sequence[tuple[str, str]]]
    margins: Sequence[MarginTest]
    goals: Sequence[GoalCheck]
    ratings: Sequence[Rating]

    def decisions(self) -> list[str]:
        return [*margin_verdicts(self.margins), *goal_verdicts(self.goals, len(self.scores) > 1)]

    def left_out(self, name: str) -> list[str]:
        """Sentences that count a set's contours which have no scores, or lack doses."""
        sentences = unmeasured([row for row in self.doses if row.set in (name, REFERENCE)])
        if keys := self.without_reference[name]:
            organs = some(f"{organ} of {case}" for case, organ in keys)
            sentences.insert(0, f"{counted(len(keys), 'predicted contour')} without a reference, NOT scored: {organs}.")
        return sentences

    def uneven_organs(self) -> list[str]:
        """The organs that have a reference, but no score in some set. Means with them would not compare."""
        sets = self.scores.values()
        scored = [{row.organ for row in rows if row.reference_ml and row.dice is not None} for rows in sets]
        return sorted(set.union(*scored) - set.intersection(*scored))

    def dose_summary(self, name: str, organ: str, measure: DoseMeasure) -> dict[str, Any] | None:
        """A set's differences in one organ: their ``n``, ``mean``, ``sd`` and ``largest``."""
        rows = (row for (_, row_organ), row in self.differences.get(name, {}).items() if row_organ == organ)
        errors = [value for row in rows if (value := row[DELTA + measure.key]) is not None]
        if not errors:
            return None
        spread = stdev(errors) if errors[1:] else None
        return {"n": len(errors), "mean": fmean(errors), "sd": spread, "largest": max(errors, key=abs)}

    def passes(self) -> dict[str, Counter[bool | None]]:
        """By set, how many contours pass, fail, and cannot be judged."""
        results = contour_results(self.checks).items()
        return {name: Counter(passed for key, passed in results if key[0] == name) for name in self.scores}

    def conclusions(self) -> list[str]:
        """What the paired tests show, in sentences."""
        if self.tests and all(test.verdict == "too few patients" for test in self.tests):
            pairs, count = math.comb(len(self.scores), 2), counted(max(test.n for test in self.tests), "patient")
            needed = math.floor(math.log2(2 * pairs / ALPHA)) + 1
            return [f"With {count}, no test can show that one set is better. That takes at least {needed} patients."]
        sentences = []
        for baseline, name in dict.fromkeys((test.baseline, test.set) for test in self.tests):
            tests = [test for test in self.tests if (test.baseline, test.set) == (baseline, name)]
            for winner, loser, verdict in ((name, baseline, "better"), (baseline, name, "worse")):
                wins = [test for test in tests if test.verdict == verdict]
                if overall := [measure_name(test.metric) for test in wins if test.organ == MEAN]:
                    sentences.append(f"On average over organs, {winner} is better than {loser} in {listed(overall)}.")
                organs = {key: [win.organ for win in wins if win.metric == key and win.organ != MEAN] for key in TESTED}
                if parts := [
                    f"in {measure_name(key)} for {listed(names, 6)}" for key, names in organs.items() if names
                ]:
                    sentences.append(f"By organ, {winner} is better than {loser} {'; '.join(parts)}.")
            if not any(test.verdict in ("better", "worse") for test in tests):
                sentences.append(f"No difference between {baseline} and {name} was shown. More patients may show one.")
        return sentences

    def text(self) -> str:
        """The main results, for the terminal."""
        parts, passes = [], self.passes()
        for name, scores in self.scores.items():
            lines = [name] if len(self.scores) > 1 else []
            lines.append(summary_table(scores))
            rows = [
                [
                    f"{organ}, {leading_measure(organ).name}",
                    str(summary["n"]),
                    *(figure(summary[key], "+z.2f") for key in ("mean", "largest")),
                ]
                for organ in grouped(scores, "organ")
                if (summary := self.dose_summary(name, organ, leading_measure(organ)))
            ]
            if rows:
                lines += ["", columns([["dose minus the reference's", "n", "mean Gy", "largest Gy"], *rows])]
            lines += self.left_out(name)
            if count := passes[name]:
                judged = count[True] + count[False]
                unjudged = (
                    f" {count[None]} more cannot be judged, for want of a reference or a dose." if count[None] else ""
                )
                lines.append(f"{count[True]} of {judged} contours meet all their pass levels.{unjudged}")
            parts.append("\n".join(lines))
        if self.ratings:
            counts = Counter((rating.set, rating.grade) for rating in self.ratings)
            rows = [[name, *(str(counts[name, grade]) for grade in GRADES)] for name in grouped(self.ratings, "set")]
            parts.append(columns([["Ratings", *GRADES], *rows]))
        if uneven := self.uneven_organs():
            parts.append(f"These means do not compare, since not every set is scored on {listed(uneven, 6)}.")
        if self.tests:
            parts.append("\n".join(self.conclusions()))
        return "\n\n".join([*parts, *self.decisions()])


@dataclass(frozen=True)
class Example:
    """The picture of one set on one case. ``fault`` tells that its scan could not be shown."""

    role: str
    case: str
    set: str
    rows: Sequence[OrganScore]
    picture: bytes
    file: str
    fault: bool


def write_score_page(
    path: Path,
    findings: Findings,
    examples: Sequence[Example],
    *,
    about: About,
    structures: Mapping[str, Mapping[str, Collection[str]]],
    tolerance_mm: float,
    title: str,
    regions: Regions | None,
    link: Callable[..., str],
) -> None:
    """``structures`` are the names of each organ's DICOM structures, for the reference and for each set.

    ``link`` gives the viewer's address of a case's organ, in all sets or one. It is blank for a case not there.
    """
    sets = findings.scores
    pooled = [row for rows in sets.values() for row in rows]
    labels = {organ: rows[0].label for organ, rows in grouped(pooled, "organ").items()}
    dice = {case: mean_dice(rows) for case, rows in grouped(pooled, "case").items()}
    by_case = {name: grouped(rows, "case") for name, rows in sets.items()}
    scales = {
        measure: (distance_scale if metric.kind == "distance" else fraction_scale)(values(pooled, measure))
        for measure, metric in HEADLINE.items()
    }
    own_tolerances = {row.organ: row.tolerance_mm for row in pooled if row.tolerance_mm not in (None, tolerance_mm)}
    headings = {measure: metric.heading for measure, metric in HEADLINE.items()}
    headings["surface_dice"] += "" if own_tolerances else f" at {tolerance_mm:g} mm"
    metrics = {measure: metric for measure, metric in METRICS.items() if metric.form}
    lesions = {name: lesion_totals(rows) for name, rows in sets.items()}
    by_lesion = (*LESION_COUNTS, *LESION_SCORES)
    if not any(lesions.values()):
        metrics = {measure: metric for measure, metric in metrics.items() if measure not in by_lesion}
    uneven = findings.uneven_organs()
    even = {name: [row for row in rows if row.organ not in uneven] for name, rows in sets.items()}
    write_page(
        path,
        "scores.html",
        title=title,
        about=about,
        notes=findings.notes,
        findings=findings,
        sets=list(sets),
        labels=labels,
        structures=structures,
        regions=regions,
        tolerance_mm=tolerance_mm,
        own_tolerances=own_tolerances,
        headings=headings,
        metrics=metrics,
        ends=_ENDS,
        others=[measure for measure in metrics if measure not in (*HEADLINE, *_ENDS, *by_lesion)],
        lesions=lesions,
        piece="piece" if all(has_organ_name(organ) for totals in lesions.values() for organ in totals) else "lesion",
        lesion_scores=LESION_SCORES,
        summaries={name: summarise(rows) for name, rows in sets.items()},
        means={name: {key: mean_over_organs(rows, key) for key in scales} for name, rows in even.items()},
        uneven=listed(uneven, 6) if uneven else "",
        colours=organ_colours(labels),
        scales=scales,
        strips={
            (organ, name): {measure: strip(values(rows, measure), scale) for measure, scale in scales.items()}
            for name, scores in sets.items()
            for organ, rows in grouped(scores, "organ").items()
            if any(row.scored for row in rows)
        },
        examples=examples,
        link=link,
        worst={case: _worst_organ(rows) for case, rows in grouped(pooled, "case").items()},
        grades=GRADES,
        rated_scores={
            grade: [rating.score for rating in findings.ratings if rating.grade == grade and rating.score]
            for grade in GRADES
        },
        quartiles=lambda rows, measure: np.percentile(values(rows, measure), (25, 50, 75)),
        cases=sorted(dice, key=lambda case: math.inf if math.isnan(dice[case]) else dice[case]),
        case_dice={(name, case): mean_dice(rows) for name, cases in by_case.items() for case, rows in cases.items()},
        cells={(name, row.case, row.organ): row for name, rows in sets.items() for row in rows},
        tested=TESTED,
        alpha=ALPHA,
        pass_counts=_pass_counts(findings.checks),
        failures={key for key, passed in contour_results(findings.checks).items() if passed is False},
        margin_headings={test.metric: measure_heading(test.metric) for test in findings.margins},
        dose_groups=dose_groups(findings.doses, findings.dose_measures),
        reference_doses=_reference_doses(findings),
        dvh=dose_plots(findings.doses, findings.differences),
    )


def _worst_organ(rows: Sequence[OrganScore]) -> str:
    return min(rows, key=lambda row: math.inf if row.dice is None else row.dice).organ


def _pass_counts(checks: Sequence[Check]) -> dict[str, dict[str, dict[str, Counter[bool | None]]]]:
    """By organ, level and set. An organ with several levels has one more row, for all of them together."""
    counts: dict[str, dict[str, dict[str, Counter[bool | None]]]] = {}
    for check in checks:
        by_set = counts.setdefault(check.organ, {}).setdefault(check.level.text, {})
        by_set.setdefault(check.set, Counter())[check.passed] += 1
    for (name, _, organ), passed in contour_results(checks).items():
        if len(counts[organ]) > 1:
            counts[organ].setdefault("All levels", {}).setdefault(name, Counter())[passed] += 1
    return counts


def _reference_doses(findings: Findings) -> dict[str, dict[str, float | None]]:
    """By organ, the mean of each measure in the reference contours, over ``n`` cases."""
    by_organ = grouped((row for row in findings.doses if row.set == REFERENCE), "organ")

    def mean(rows: Sequence[OrganDose], key: str) -> float | None:
        doses = [value for row in rows if (value := row.values[key]) is not None]
        return fmean(doses) if doses else None

    keys = [measure.key for measure in (NEAR_MAXIMUM, *findings.dose_measures)]
    return {organ: {"n": len(rows), **{key: mean(rows, key) for key in keys}} for organ, rows in by_organ.items()}
