"""Whole networks against the same without their Transformer blocks: the table, and ``ablation.csv``."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...report.page import counted
from ...util.csv_files import write_csv
from ..analysis.compare import Comparison
from ..analysis.outcome import DICE, SURFACE_DICE, Measure
from ..analysis.results import MEAN, Results
from .fairness import cost, finished
from .tables import Cell, Table

_SIDES = ("whole", "ablated")


@dataclass(frozen=True)
class _Row:
    """``arms`` is the whole and the ablated arm, or the baseline alone. ``compared`` is by metric."""

    arms: tuple[str, ...]
    scale: str
    compared: dict[str, Comparison]


def ablation_table(results: Results, comparisons: Sequence[Comparison]) -> Table:
    """A row for each ablation and scale, and the baseline's scores. It has no rows in a study without ablations."""
    analysis, several = results.outcome.analysis, len(results.scales) > 1
    wholes, rows = [whole for _, whole in analysis.ablations], []
    for row in _rows(results, comparisons):
        whole, *ablated = row.arms
        note = "baseline" if not ablated else f"against {ablated[0]}" if wholes.count(whole) > 1 else ""
        cells = [Cell(whole, note), *[Cell(row.scale)] * several]
        for size, form in zip(_sizes(results, row), ("{:,.0f}", "{:,.0f}", "{:.2f}×"), strict=True):
            cells.append(Cell(form.format(size) if size else "−" if ablated else ""))
        for measure in _measures(results):
            cells += _cells(results, row, measure)
        rows.append(cells)
    names = ["Network", *["Scale"] * several]
    headings = {DICE: "Mean Dice", SURFACE_DICE: f"Surface Dice at {analysis.tolerance_mm:g} mm"}
    groups = [("", len(names)), ("Parameters", 3), *((headings[measure], 4) for measure in _measures(results))]
    scores = ["Whole", "Ablated", "Difference", "Verdict"] * len(_measures(results))
    return Table([*names, "Whole", "Ablated", "Ratio", *scores], rows, len(names), groups)


def write_ablation(path: Path, results: Results, comparisons: Sequence[Comparison]) -> None:
    """Write the table with one plain value to a column. The baseline's row has no ``ablated_arm``."""
    measures = _measures(results)
    tolerance = {"tolerance_mm": results.outcome.analysis.tolerance_mm} if SURFACE_DICE in measures else {}
    rows = []
    for row in _rows(results, comparisons):
        states = [_status(results, arm, row.scale) for arm in row.arms]
        cells: list[object] = [*[*row.arms, None][:2], row.scale, *[*states, None][:2], *_sizes(results, row)]
        for measure in measures:
            cells += [*_means(results, row, measure), None][:2]
            if each := row.compared.get(measure.key):
                interval = measure.possible(each.found.interval)
                cells += [each.found.difference, *interval, each.judged.verdict, each.judged.reason]
            else:
                cells += [None] * 5
        cells += tolerance.values()
        rows.append([None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in cells])
    parts = (*_SIDES, "difference", "ci_low", "ci_high", "verdict", "reason")
    columns = [
        *("network", "ablated_arm", "scale"),
        *(f"{name}_{side}" for name in ("status", "parameters") for side in _SIDES),
        "parameter_ratio",
        *(f"{measure.key}_{part}" for measure in measures for part in parts),
    ]
    write_csv(path, [*columns, *tolerance], rows)


def _measures(results: Results) -> list[Measure]:
    return [measure for measure in (DICE, SURFACE_DICE) if measure in results.measures]


def _rows(results: Results, comparisons: Sequence[Comparison]) -> Iterator[_Row]:
    analysis, planned = results.outcome.analysis, {(run.arm, run.scale) for run in results.outcome.runs}
    pairs = [(whole, ablated) for ablated, whole in analysis.ablations]
    means = [each for each in comparisons if each.organ == MEAN]
    for arms in [*pairs, (analysis.baseline,)] if pairs else ():
        for scale in results.scales:
            if all((arm, scale) in planned for arm in arms):
                found = [each for each in means if ((each.baseline, each.arm), each.scale) == (arms, scale)]
                yield _Row(arms, scale, {each.measure.key: each for each in found})


def _sizes(results: Results, row: _Row) -> tuple[float | None, float | None, float | None]:
    """The parameters of the whole and of the ablated network, and the second over the first."""
    whole, ablated = [*(cost(finished(results.outcome, arm, [row.scale]), "parameters") for arm in row.arms), None][:2]
    return whole, ablated, ablated / whole if whole and ablated else None


def _means(results: Results, row: _Row, measure: Measure) -> list[float | None]:
    """Each arm's score. Those of a pair are over the patients that both have, as their difference is."""
    if each := row.compared.get(measure.key):
        return list(reversed(each.found.means))
    samples = (results.samples.get((arm, row.scale, MEAN, measure.key)) for arm in row.arms)
    return [sample.mean if sample else None for sample in samples]


def _status(results: Results, arm: str, scale: str) -> str:
    states = {run.status for run in results.outcome.runs if (run.arm, run.scale) == (arm, scale)}
    return next(state for state in ("failed", "pending", "done") if state in states)


def _cells(results: Results, row: _Row, measure: Measure) -> list[Cell]:
    means = _means(results, row, measure)
    cells = [_score(results, arm, row.scale, measure, mean) for arm, mean in zip(row.arms, means, strict=True)]
    if not (each := row.compared.get(measure.key)):
        return cells + ([Cell("−")] * 2 if len(row.arms) > 1 else [Cell()] * 3)
    low, high = measure.ends(each.found.interval)
    return [
        *cells,
        Cell(measure.text(each.found.difference, "+"), f"[{low}, {high}]" if each.found.n > 1 else ""),
        Cell(each.judged.verdict, each.judged.reason, f"verdict {each.judged.verdict}"),
    ]


def _score(results: Results, arm: str, scale: str, measure: Measure, mean: float | None) -> Cell:
    status = _status(results, arm, scale)
    if mean is None:
        return Cell("−") if status == "done" else Cell(status, style="bad" if status == "failed" else "gap")
    seeds = {
        state: {run.seed for run in results.outcome.runs if (run.arm, run.scale, run.status) == (arm, scale, state)}
        for state in ("failed", "pending")
    }
    seeds["pending"] -= seeds["failed"]
    notes = [f"{counted(len(which), 'seed')} {state}" for state, which in seeds.items() if which]
    return Cell(measure.text(mean), "; ".join(notes + ["not learnt"] * bool(results.unlearnt_seeds(arm, scale, MEAN))))
