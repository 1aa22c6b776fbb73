"""A study's plots. Call these inside :func:`drawing.style`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from ...report.page import printable
from ..analysis.compare import Comparison, headline, opponents
from ..analysis.outcome import DICE, WHOLE, Measure, Run
from ..analysis.results import MEAN, Results, Sample
from .drawing import add_legend, arm_looks, line_key, name_ticks, panels
from .fairness import COSTS, cost
from .summaries import Marks
from .tables import Cell, Table

_MARKERS = {"better": "^", "worse": "v", "equivalent": "s"}
_CURVE_POINTS = 120


def scale_figure(results: Results, marks: Marks, plots: Mapping[str, tuple[str, Measure]], unit: str = "") -> Figure:
    """A metric against scale, in a panel for each of ``plots``: its title, and its organ and metric.

    With one scale, each arm has a row of its own.
    """
    if len(results.scales) == 1:
        return _row_figure(results, marks, plots, unit)
    most = 4 if len(results.scales) <= 4 else 3
    figure, axes = panels(list(plots), 3.6 if len(plots) <= 3 else 3.0, most)
    columns = math.ceil(len(axes) / math.ceil(len(axes) / most))
    for at, (panel, (organ, measure)) in enumerate(zip(axes, plots.values(), strict=True)):
        _lines(panel, results, marks, organ, measure)
        name_ticks(panel, results.scales, 105 // columns)
        panel.set(xlabel="training set" if at >= len(axes) - columns else "", ylabel="" if at % columns else unit)
    names = _names(results)
    keys = {names[arm]: line_key(look) for arm, look in arm_looks(results.outcome).items()}
    add_legend(figure, keys | _verdict_keys(marks, plots))
    return figure


def cost_figure(results: Results) -> Figure | None:
    """Mean Dice against each kind of cost, at the fullest scale."""
    scale, looks = results.fullest_scale(), arm_looks(results.outcome)
    dice = results.dice(scale)
    costs = {field: {arm: x for arm in dice if (x := cost(results.counted[arm, scale], field))} for field in COSTS}
    if not (fields := [field for field in COSTS if costs[field]]):
        return None
    figure, axes = panels([""] * len(fields))
    points: dict[str, dict[str, Any]] = {
        arm: {"color": look.colour, "marker": "o", "markerfacecolor": look.fill} for arm, look in looks.items()
    }
    for panel, field in zip(axes, fields, strict=True):
        for arm, x in costs[field].items():
            panel.plot([x, x], _band(dice[arm], 1), color=looks[arm].colour, linewidth=1, alpha=0.5)
            panel.plot(x, dice[arm].mean, **points[arm])
        panel.set(xlabel=COSTS[field][0], xlim=(0, 1.12 * max(costs[field].values())))
        panel.xaxis.set_major_locator(MaxNLocator(4))
        if field == "parameters":
            panel.xaxis.set_major_formatter(EngFormatter())
        if panel is not axes[0]:
            panel.sharey(axes[0])
            panel.tick_params(labelleft=False)
    axes[0].set_ylabel("Mean Dice")
    add_legend(figure, {arm: Line2D([], [], linestyle="", **points[arm]) for arm in looks if arm in dice})
    return figure


def curve_figure(results: Results) -> Figure | None:
    """The training loss of every run that has one, in a panel a scale. Long curves are averaged in blocks.

    With one scale, each network that has an ablation shares a panel with it.
    """
    looks = arm_looks(results.outcome)
    curves = [
        (run, np.array(points))
        for run in results.outcome.runs
        if (points := [(entry["step"], entry["loss"]) for entry in run.history if entry.get("loss") is not None])
    ]
    if not (titles := list(dict.fromkeys(_curve_panel(results, run) for run, _ in curves))):
        return None
    figure, axes = panels(titles, 2.7 if len(titles) <= 6 else 2.2, 3)
    for run, curve in curves:
        if len(curve) > _CURVE_POINTS:
            curve = np.array([block.mean(axis=0) for block in np.array_split(curve, _CURVE_POINTS)])
        colour, line = looks[run.arm]
        marker = "." if len(curve) < 3 else ""
        panel = axes[titles.index(_curve_panel(results, run))]
        panel.plot(*curve.T, color=colour, ls=line, lw=0.9, alpha=0.75, marker=marker)
    for panel in axes:
        panel.set(xlabel="step", ylabel="training loss")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    drawn = {run.arm for run, _ in curves}
    add_legend(figure, {arm: line_key(look) for arm, look in looks.items() if arm in drawn})
    return figure


def volume_figure(volumes: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    figure, axes = panels(list(volumes), 2.6)
    for panel, by_site in zip(axes, volumes.values(), strict=True):
        for at, values in enumerate(by_site.values()):
            scatter = (0.5 + 0.618034 * np.arange(len(values))) % 1 - 0.5
            panel.plot(at + 0.4 * scatter, values, ".", color="#0072b2", alpha=0.45, markeredgewidth=0)
            if len(values) > 2:
                panel.boxplot(values, positions=[at], widths=0.55, whis=(0, 100), medianprops={"color": "black"})
        name_ticks(panel, list(by_site), 105 // min(len(axes), 4))
        panel.set(ylabel="ml", ylim=(0, None))
    return figure


def _curve_panel(results: Results, run: Run) -> str:
    whole = dict(results.outcome.analysis.ablations)
    if not whole or len(results.scales) > 1:
        return results.where([run.scale])
    return whole.get(run.arm, run.arm if run.arm in whole.values() else "other arms")


def _names(results: Results) -> dict[str, str]:
    """Each arm's name in a plot, with the arm that its marks refer to unless that is the baseline."""
    against, analysis = opponents(results), results.outcome.analysis
    names = {arm: arm for arm in results.arms}
    for arm, other in against.items():
        if other != analysis.baseline:
            names[arm] = f"{arm} (vs {'whole' if (arm, other) in analysis.ablations else other})"
    return names


def _verdict_keys(marks: Marks, plots: Mapping[str, tuple[str, Measure]]) -> dict[str, Line2D]:
    shown = {(organ, measure.key) for organ, measure in plots.values()}
    reached = {judged.verdict for key, judged in marks.items() if key[2:] in shown}
    return {
        f"verdict: {verdict}": Line2D([], [], color="#5d6b7a", marker=marker, linestyle="")
        for verdict, marker in _MARKERS.items()
        if verdict in reached
    }


def _row_figure(results: Results, marks: Marks, plots: Mapping[str, tuple[str, Measure]], unit: str) -> Figure:
    looks, names = arm_looks(results.outcome), _names(results)
    figure, axes = panels(list(plots), 1.0 + 0.22 * len(looks), 3)
    columns = math.ceil(len(axes) / math.ceil(len(axes) / 3))
    for at, (panel, (organ, measure)) in enumerate(zip(axes, plots.values(), strict=True)):
        for row, (arm, (colour, _)) in enumerate(looks.items()):
            if sample := results.samples.get(key := (arm, results.scales[0], organ, measure.key)):
                band = _band(sample, math.inf if measure.distance else 1)
                panel.plot(band, [row, row], color=colour, alpha=0.35, linewidth=4, solid_capstyle="butt")
                marker = _MARKERS.get(marks[key].verdict) if key in marks else None
                fill, size = (colour, 7) if marker else ("white", 5)
                panel.plot(sample.mean, row, marker or "o", color=colour, mfc=fill, markersize=size)
        if base := results.samples.get((results.outcome.analysis.baseline, results.scales[0], organ, measure.key)):
            panel.axvline(base.mean, color="#8a96a3", linewidth=0.8, linestyle=":", zorder=1)
        panel.set_yticks(range(len(looks)), ["" if at % columns else printable(names[arm], 44) for arm in looks])
        panel.set(ylim=(len(looks) - 0.5, -0.5), xlabel=unit if at >= len(axes) - columns else "")
        panel.xaxis.set_major_locator(MaxNLocator(5))
    if keys := _verdict_keys(marks, plots):
        add_legend(figure, keys)
    return figure


def _band(sample: Sample, ceiling: float) -> np.ndarray:
    return np.clip(sample.interval, 0, ceiling)


def _lines(panel: Axes, results: Results, marks: Marks, organ: str, measure: Measure) -> None:
    looks, ceiling = arm_looks(results.outcome), math.inf if measure.distance else 1
    step = min(0.05, 0.4 / len(looks))
    for place, (arm, (colour, line)) in enumerate(looks.items()):
        keys = [(arm, scale, organ, measure.key) for scale in results.scales]
        samples = [results.samples.get(key) for key in keys]
        x = np.arange(len(keys)) + step * (place - (len(looks) - 1) / 2)
        mean, low, high = np.array([(s.mean, *_band(s, ceiling)) if s else [np.nan] * 3 for s in samples]).T
        panel.fill_between(x, low, high, color=colour, alpha=min(0.13, 0.5 / len(looks)), linewidth=0)
        present = np.pad(np.isfinite(mean), 1)
        if (alone := present[1:-1] & ~present[:-2] & ~present[2:]).any():  # where a band would have no width
            panel.vlines(x[alone], low[alone], high[alone], color=colour, alpha=0.3, linewidth=4)
        panel.plot(x, mean, color=colour, linestyle=line, linewidth=1.5, marker="o", markersize=4, mfc="white")
        verdicts = np.array([marks[key].verdict if key in marks else "" for key in keys])
        for verdict, marker in _MARKERS.items():
            if (hit := verdicts == verdict).any():
                size = 6.5 if verdict == "equivalent" else 9
                panel.plot(x[hit], mean[hit], marker, color=colour, markersize=size, mec="white", mew=0.6, zorder=3)


_COLOURS = {"better": "#007a59", "worse": "#c2410c", "equivalent": "#0072b2", "inconclusive": "#6b7785"}
_FOREST_MARKERS = {"better": "^", "worse": "v", "equivalent": "s", "inconclusive": "o"}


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
        panel.plot(
            each.found.difference, row, _FOREST_MARKERS[verdict], color=colour, mfc=colour if each.primary else "white"
        )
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
