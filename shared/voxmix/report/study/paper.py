"""The table and the two plots that a paper needs. Call the plots inside :func:`drawing.style`."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator

from .compare import Comparison, headline
from .drawing import add_legend, arm_looks, line_key, panels
from .fairness import cost
from .measures import DICE, WHOLE
from .results import MEAN, Results
from .table import Cell, Table
from .words import printable

_COLOURS = {"better": "#007a59", "worse": "#c2410c", "equivalent": "#0072b2", "inconclusive": "#6b7785"}
_MARKERS = {"better": "^", "worse": "v", "equivalent": "s", "inconclusive": "o"}


def main_table(results: Results) -> Table:
    """Each arm's mean ± SD over patients and its parameters, with the best of each scale in bold."""
    measures, several = [one for one in results.measures if one in WHOLE], len(results.scales) > 1
    rows: list[Sequence[Cell]] = []
    for scale in results.scales:
        arms = list(results.dice(scale))
        columns = [[Cell(scale)] * len(arms)] * several + [list(map(Cell, arms))]
        for measure in measures:
            samples = [results.samples.get((arm, scale, MEAN, measure.key)) for arm in arms]
            best = (min if measure.distance else max)((one.mean for one in samples if one), default=math.nan)
            columns.append(
                [
                    Cell(
                        measure.text(one.mean) + f" ± {measure.text(one.sd)}" * (one.n > 1),
                        style="best" * (len(arms) > 1 and measure.text(one.mean) == measure.text(best)),
                    )
                    if one
                    else Cell("−")
                    for one in samples
                ]
            )
        sizes = [cost(results.counted[arm, scale], "parameters") for arm in arms]
        columns.append([Cell(f"{size:,.0f}", value=round(size)) if size else Cell("−") for size in sizes])
        rows += map(list, zip(*columns, strict=True))
    names = [*["Training set"] * several, "Arm"]
    return Table([*names, *(one.heading for one in measures), "Parameters"], rows, len(names))


def forest_figure(results: Results, comparisons: Sequence[Comparison]) -> Figure | None:
    """Each paired difference in mean Dice with its 95% interval, against the margin of equivalence."""
    if not (
        main := sorted(headline(comparisons), key=lambda each: (not each.primary, results.scales.index(each.scale)))
    ):
        return None
    figure = Figure(figsize=(9.5, 0.75 + 0.3 * len(main)), layout="constrained")
    panel, margin = figure.add_subplot(), DICE.margin(results.outcome.analysis)
    panel.axvspan(-margin, margin, color="#e4eefb", linewidth=0)
    panel.axvline(0, color="#1c2530", linewidth=0.8)
    names, figures = [], []
    for row, each in enumerate(main):
        verdict, (low, high) = each.judged.verdict, np.clip(each.found.interval, -1, 1)
        colour = _COLOURS[verdict]
        panel.plot([low, high], [row, row], color=colour, linewidth=1.8)
        panel.plot(each.found.difference, row, _MARKERS[verdict], color=colour, mfc=colour if each.primary else "white")
        scale = (
            f"{results.training_patients(each.scale)} patients"
            if each.scale.isdigit() or each.scale == "all"
            else each.scale
        )
        names.append(
            f"{printable(each.arm, 30)} − {printable(each.baseline, 30)}"
            + f", {printable(scale, 20)}" * (len(results.scales) > 1)
        )
        figures.append(f"{DICE.text(each.found.difference, '+')}  {verdict.replace('inconclusive', 'no verdict')}")
    panel.set_yticks(range(len(main)), names)
    panel.secondary_yaxis("right").set_yticks(range(len(main)), figures)
    panel.set(ylim=(len(main) - 0.5, -0.5), xlabel="Difference in mean Dice")
    panel.xaxis.set_major_locator(MaxNLocator(7))
    panel.grid(False)
    keys = {f"margin of equivalence, ±{margin:g}": Patch(color="#e4eefb")}
    hollow = Line2D([], [], color=_COLOURS["inconclusive"], marker="o", mfc="white", linestyle="")
    add_legend(figure, keys | ({} if all(each.primary for each in main) else {"exploratory": hollow}))
    return figure


def patients_figure(results: Results) -> Figure | None:
    """Mean Dice against the number of training patients. An arm that was not trained here is a level line."""
    counts = {scale: count for scale in results.scales if (count := results.training_patients(scale))}
    if len(set(counts.values())) < 2 or not results.samples:
        return None
    figure, (panel,) = panels([""], 3.6)
    looks, keys = arm_looks(results.outcome), {}
    for place, (arm, look) in enumerate(looks.items()):
        points = sorted(
            (count, sample.mean, *np.clip(sample.interval, 0, 1))
            for scale, count in counts.items()
            if (sample := results.dice(scale).get(arm))
        )
        if not points:
            continue
        x, mean, low, high = np.array(points).T
        if any(run.given for run in results.outcome.runs if run.arm == arm):
            panel.axhline(mean[0], color=look.colour, linestyle=look.line)
        else:
            x *= 1.015 ** (place - (len(looks) - 1) / 2)
            panel.vlines(x, low, high, color=look.colour, alpha=0.4)
            panel.plot(x, mean, color=look.colour, linestyle=look.line, marker="o", markersize=4)
        keys[arm] = line_key(look)
    panel.set(xscale="log", xlabel="Training patients", ylabel="Mean Dice")
    panel.set_xticks(ticks := sorted(set(counts.values())), map(str, ticks))
    panel.xaxis.set_minor_locator(NullLocator())
    add_legend(figure, keys)
    return figure
