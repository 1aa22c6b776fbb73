"""A study's plots. Call these inside :func:`drawing.style`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from .compare import opponents
from .drawing import add_legend, arm_looks, line_key, name_ticks, panels
from .fairness import COSTS, cost
from .measures import Measure
from .results import Results, Sample
from .summaries import Marks

_MARKERS = {"better": "^", "worse": "v", "equivalent": "s"}
_CURVE_POINTS = 120


def scale_figure(results: Results, marks: Marks, plots: Mapping[str, tuple[str, Measure]], unit: str = "") -> Figure:
    """A metric against scale, in a panel for each of ``plots``: its title, and its organ and metric."""
    most = 4 if len(results.scales) <= 4 else 3
    figure, axes = panels(list(plots), 3.6 if len(plots) <= 3 else 3.0, most)
    columns = math.ceil(len(axes) / math.ceil(len(axes) / most))
    for at, (panel, (organ, measure)) in enumerate(zip(axes, plots.values(), strict=True)):
        _lines(panel, results, marks, organ, measure)
        name_ticks(panel, results.scales, 105 // columns)
        panel.set(xlabel="scale" if at >= len(axes) - columns else "", ylabel="" if at % columns else unit)
    against, baseline = opponents(results), results.outcome.analysis.baseline
    keys = {
        arm if against.get(arm, baseline) == baseline else f"{arm} (vs {against[arm]})": line_key(look)
        for arm, look in arm_looks(results.outcome).items()
    }
    shown = {(organ, measure.key) for organ, measure in plots.values()}
    reached = {judged.verdict for key, judged in marks.items() if key[2:] in shown}
    for verdict, marker in _MARKERS.items():
        if verdict in reached:
            keys[f"verdict: {verdict}"] = Line2D([], [], color="#5d6b7a", marker=marker, linestyle="")
    add_legend(figure, keys)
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
        arm: {"color": colour, "marker": "o", "markerfacecolor": colour if line == "-" else "white"}
        for arm, (colour, line) in looks.items()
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
    add_legend(figure, {arm: Line2D([], [], linestyle="", **points[arm]) for arm in dice})
    return figure


def curve_figure(results: Results) -> Figure | None:
    """The training loss of every run that has one, in a panel a scale. Long curves are averaged in blocks."""
    looks = arm_looks(results.outcome)
    curves = [
        (run, np.array(points))
        for run in results.outcome.runs
        if (points := [(entry["step"], entry["loss"]) for entry in run.history if entry.get("loss") is not None])
    ]
    if not (scales := list(dict.fromkeys(run.scale for run, _ in curves))):
        return None
    figure, axes = panels([f"scale {scale}" for scale in scales], 2.7, 3)
    for run, curve in curves:
        if len(curve) > _CURVE_POINTS:
            curve = np.array([block.mean(axis=0) for block in np.array_split(curve, _CURVE_POINTS)])
        colour, line = looks[run.arm]
        marker = "." if len(curve) < 3 else ""
        axes[scales.index(run.scale)].plot(*curve.T, color=colour, ls=line, lw=0.9, alpha=0.75, marker=marker)
    for panel in axes:
        panel.set(xlabel="step", ylabel="training loss")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    add_legend(figure, {run.arm: line_key(looks[run.arm]) for run, _ in curves})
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


def _band(sample: Sample, ceiling: float) -> np.ndarray:
    return np.clip(sample.interval, 0, ceiling)


def _lines(panel: Axes, results: Results, marks: Marks, organ: str, measure: Measure) -> None:
    looks, ceiling = arm_looks(results.outcome), math.inf if measure.distance else 1
    step = min(0.05, 0.4 / len(looks)) if len(results.scales) > 1 else 0.8 / len(looks)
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
