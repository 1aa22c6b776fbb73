"""Whole networks against the same without their Transformer blocks: the table, and ``ablation.csv``."""

from collections.abc import Iterator
from pathlib import Path

from ...report.page import counted
from ..analysis.findings import Findings
from ..analysis.outcome import DICE, SURFACE_DICE, Measure
from ..analysis.results import MEAN, Results, cost
from .tables import Cell, Table, interval_text, number_cell, unscored_cell, verdict_cell, write_numbers

_SIDES = ("whole", "ablated")


class _Row:
    """A whole network and its ablation at one scale. In the baseline's row, ``ablated`` is empty.

    Attributes:
        sizes: the parameters of the whole and of the ablated network, and the second over the first.
        comparisons: their comparison on the mean over organs, by metric.
    """

    def __init__(self, findings: Findings, whole: str, ablated: str, scale: str) -> None:
        self.results, self.whole, self.ablated, self.scale = findings.results, whole, ablated, scale
        before, after = (cost(self.results.runs(arm, scale)) for arm in (whole, ablated))
        self.sizes = before, after, before and after and after / before
        self.statuses = [self.results.status(arm, scale) for arm in (whole, ablated)]
        self.comparisons = {
            comparison.measure: comparison
            for comparison in findings.comparisons
            if (comparison.pair, comparison.scale, comparison.organ) == ((ablated, whole), scale, MEAN)
        }

    def means(self, measure: Measure) -> list[float | None]:
        """Each side's score. Those of a pair are over the patients that both have, as their difference is."""
        if measure in self.comparisons:
            return list(reversed(self.comparisons[measure].paired.means))
        samples = (self.results.samples.get((arm, self.scale, MEAN, measure.key)) for arm in (self.whole, self.ablated))
        return [sample.mean if sample else None for sample in samples]

    def cells(self, measure: Measure) -> list[Cell]:
        before, after = self.means(measure)
        if not self.ablated:
            return [self._score(self.whole, measure, before), Cell(), Cell(), Cell()]
        scores = [self._score(self.whole, measure, before), self._score(self.ablated, measure, after)]
        if not (comparison := self.comparisons.get(measure)):
            return [*scores, Cell("−"), Cell("−")]
        difference = Cell(measure.text(comparison.paired.difference, "+"), interval_text(comparison))
        return [*scores, difference, verdict_cell(comparison)]

    def _score(self, arm: str, measure: Measure, mean: float | None) -> Cell:
        if mean is None:
            return unscored_cell(self.results.status(arm, self.scale))
        failed = {run.seed for run in self.results.runs(arm, self.scale, status="failed")}
        pending = {run.seed for run in self.results.runs(arm, self.scale, status="pending")} - failed
        notes = [
            f"{counted(len(failed), 'seed')} failed" if failed else "",
            f"{counted(len(pending), 'seed')} pending" if pending else "",
            "not learnt" if self.results.unlearnt_seeds(arm, self.scale) else "",
        ]
        return Cell(measure.text(mean), "; ".join(filter(None, notes)))


def ablation_table(findings: Findings) -> Table:
    """A row for each ablation and scale, and the baseline's scores. It has no rows in a study without ablations."""
    analysis, measures = findings.results.analysis, _measures(findings.results)
    names = ["Network", "Scale"] if len(findings.results.scales) > 1 else ["Network"]
    wholes, rows = [whole for _, whole in analysis.ablations], []
    for row in _rows(findings):
        note = "baseline" if not row.ablated else f"against {row.ablated}" if wholes.count(row.whole) > 1 else ""
        cells = [Cell(row.whole, note), Cell(row.scale)][: len(names)]
        for size, form in zip(row.sizes, ("{:,.0f}", "{:,.0f}", "{:.2f}×"), strict=True):
            cells.append(number_cell(size, form) if size or row.ablated else Cell())
        rows.append([*cells, *(cell for measure in measures for cell in row.cells(measure))])
    headings = {DICE: "Mean Dice", SURFACE_DICE: f"Surface Dice at {analysis.tolerance_mm:g} mm"}
    groups = [("", len(names)), ("Parameters", 3), *((headings[measure], 4) for measure in measures)]
    scores = ["Whole", "Ablated", "Difference", "Verdict"] * len(measures)
    return Table([*names, "Whole", "Ablated", "Ratio", *scores], rows, len(names), groups)


def write_ablation(path: Path, findings: Findings) -> None:
    """Write the table with one plain value to a column. The baseline's row has no ``ablated_arm``."""
    measures, rows = _measures(findings.results), []
    tolerance = {"tolerance_mm": findings.results.analysis.tolerance_mm} if SURFACE_DICE in measures else {}
    for row in _rows(findings):
        cells: list[object] = [row.whole, row.ablated, row.scale, *row.statuses, *row.sizes]
        for measure in measures:
            cells += row.means(measure)
            if comparison := row.comparisons.get(measure):
                cells += [comparison.paired.difference, *measure.possible(comparison.paired.interval)]
                cells += [comparison.verdict, comparison.judged.reason]
            else:
                cells += [None] * 5
        rows.append([*cells, *tolerance.values()])
    sides = [f"{name}_{side}" for name in ("status", "parameters") for side in _SIDES]
    parts = (*_SIDES, "difference", "ci_low", "ci_high", "verdict", "reason")
    scores = [f"{measure.key}_{part}" for measure in measures for part in parts]
    write_numbers(path, ["network", "ablated_arm", "scale", *sides, "parameter_ratio", *scores, *tolerance], rows)


def _measures(results: Results) -> list[Measure]:
    return [measure for measure in (DICE, SURFACE_DICE) if measure in results.measures]


def _rows(findings: Findings) -> Iterator[_Row]:
    results, analysis = findings.results, findings.results.analysis
    for ablated, whole in [*analysis.ablations, ("", analysis.baseline)] if analysis.ablations else ():
        for scale in results.scales:
            if all(results.status(arm, scale) for arm in (whole, ablated) if arm):
                yield _Row(findings, whole, ablated, scale)
