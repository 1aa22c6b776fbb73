"""A study's plots, and its pictures of contours. Call these inside :func:`drawing.style`."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from ...dataset.cases import Case
from ...dataset.description import Description
from ...errors import VoxmixError
from ...image.io import read_image
from ...image.structures import moved
from ...image.volume import Volume
from ...report.overlay import SharedSlices
from ...report.page import at_scales, printable
from ...report.slices import organ_colours
from ...scoring.scored import CasePair
from ..analysis.findings import Findings
from ..analysis.outcome import DICE, Measure, Outcome, Run, Subject
from ..analysis.results import Results, Sample
from .drawing import WIDTH_INCHES, add_legend, arm_looks, even_grid, line_key, name_ticks, paired_order, panels
from .tables import COSTS, cost_in_units

ROLES = ("best", "median", "worst")
_MARKERS = {"better": "^", "worse": "v", "equivalent": "s"}
_COLOURS = {"better": "#007a59", "worse": "#c2410c", "equivalent": "#0072b2", "inconclusive": "#6b7785"}
_CURVE_POINTS = 120
#: The most arms whose contours stand in a row, and the same in a study with ablations.
_COLUMNS, _COLUMNS_OF_PAIRS = 5, 6


def scale_figure(findings: Findings, plots: Mapping[str, tuple[str, Measure]], unit: str = "") -> Figure:
    """A metric against scale, in a panel for each of ``plots``: its title, and its organ and metric.

    With one scale, each arm has a row of its own.
    """
    results, names = findings.results, _names(findings)
    looks, several = arm_looks(results.outcome), len(results.scales) > 1
    most = 4 if 1 < len(results.scales) <= 4 else 3
    height = (3.6 if len(plots) <= 3 else 3.0) if several else 1.0 + 0.22 * len(looks)
    figure, axes = panels(list(plots), height, most)
    _, columns = even_grid(len(axes), most)
    for index, (panel, (organ, measure)) in enumerate(zip(axes, plots.values(), strict=True)):
        leftmost, lowest = index % columns == 0, index >= len(axes) - columns
        if several:
            _lines(panel, findings, organ, measure)
            name_ticks(panel, results.scales, 105 // columns)
            panel.set(xlabel="training set" if lowest else "", ylabel=unit if leftmost else "")
        else:
            _rows(panel, findings, organ, measure)
            panel.set_yticks(range(len(looks)), [printable(names[arm], 44) if leftmost else "" for arm in looks])
            panel.set(ylim=(len(looks) - 0.5, -0.5), xlabel=unit if lowest else "")
    keys = {names[arm]: line_key(look) for arm, look in looks.items() if several}
    shown = {(organ, measure.key) for organ, measure in plots.values()}
    reached = {judged.verdict for key, judged in findings.marks.items() if key[2:] in shown}
    for verdict, marker in _MARKERS.items():
        if verdict in reached:
            keys[f"verdict: {verdict}"] = Line2D([], [], color="#5d6b7a", marker=marker, linestyle="")
    if keys:
        add_legend(figure, keys)
    return figure


def _lines(panel: Axes, findings: Findings, organ: str, measure: Measure) -> None:
    results, marks, looks = findings.results, findings.marks, arm_looks(findings.results.outcome)
    step = min(0.05, 0.4 / len(looks))
    for place, (arm, (colour, line)) in enumerate(looks.items()):
        keys = [(arm, scale, organ, measure.key) for scale in results.scales]
        samples = [results.samples.get(key) for key in keys]
        x = np.arange(len(keys)) + step * (place - (len(looks) - 1) / 2)
        mean, low, high = np.array([(s.mean, *_band(s, measure)) if s else [np.nan] * 3 for s in samples]).T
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


def _rows(panel: Axes, findings: Findings, organ: str, measure: Measure) -> None:
    results, marks = findings.results, findings.marks
    for row, (arm, (colour, _)) in enumerate(arm_looks(results.outcome).items()):
        key = arm, results.scales[0], organ, measure.key
        if sample := results.samples.get(key):
            panel.plot(_band(sample, measure), [row, row], color=colour, alpha=0.35, lw=4, solid_capstyle="butt")
            marker = _MARKERS.get(marks[key].verdict) if key in marks else None
            fill, size = (colour, 7) if marker else ("white", 5)
            panel.plot(sample.mean, row, marker or "o", color=colour, mfc=fill, markersize=size)
    if base := results.samples.get((results.analysis.baseline, results.scales[0], organ, measure.key)):
        panel.axvline(base.mean, color="#8a96a3", linewidth=0.8, linestyle=":", zorder=1)
    panel.xaxis.set_major_locator(MaxNLocator(5))


def _band(sample: Sample, measure: Measure = DICE) -> np.ndarray:
    return np.clip(sample.interval, 0, 1 if measure.fraction else math.inf)


def _names(findings: Findings) -> dict[str, str]:
    """Each arm's name in a plot, with the arm that its marks refer to unless that is the baseline."""
    analysis, names = findings.results.analysis, {arm: arm for arm in findings.results.arms}
    for arm, other in findings.opponents.items():
        if other != analysis.baseline:
            names[arm] = f"{arm} (vs {'whole' if (arm, other) in analysis.ablations else other})"
    return names


def cost_figure(results: Results) -> Figure | None:
    """Mean Dice against each kind of cost, at the fullest scale."""
    scale, looks = results.fullest_scale, arm_looks(results.outcome)
    dice = results.dice(scale)
    runs = {arm: results.counted[arm, scale] for arm in dice}
    costs = {field: {arm: x for arm in dice if (x := cost_in_units(runs[arm], field))} for field in COSTS}
    if not (fields := [field for field in COSTS if costs[field]]):
        return None
    figure, axes = panels([""] * len(fields))
    points: dict[str, dict[str, Any]] = {
        arm: {"color": look.colour, "marker": "o", "markerfacecolor": look.fill} for arm, look in looks.items()
    }
    for panel, field in zip(axes, fields, strict=True):
        for arm, x in costs[field].items():
            panel.plot([x, x], _band(dice[arm]), color=looks[arm].colour, linewidth=1, alpha=0.5)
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
    """The training loss of every run that has one, in a panel per scale. Long curves are averaged in blocks.

    With one scale, each network that has an ablation shares a panel with it.
    """
    looks, runs = arm_looks(results.outcome), [run for run in results.outcome.runs if run.losses]
    titles = list(dict.fromkeys(_curve_panel(results, run) for run in runs))
    if not titles:
        return None
    figure, axes = panels(titles, 2.7 if len(titles) <= 6 else 2.2, 3)
    for run in runs:
        curve = np.array(run.losses)
        if len(curve) > _CURVE_POINTS:
            curve = np.array([block.mean(axis=0) for block in np.array_split(curve, _CURVE_POINTS)])
        colour, line = looks[run.arm]
        marker = "." if len(curve) < 3 else ""
        panel = axes[titles.index(_curve_panel(results, run))]
        panel.plot(*curve.T, color=colour, ls=line, lw=0.9, alpha=0.75, marker=marker)
    for panel in axes:
        panel.set(xlabel="step", ylabel="training loss")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    drawn = {run.arm for run in runs}
    add_legend(figure, {arm: line_key(look) for arm, look in looks.items() if arm in drawn})
    return figure


def _curve_panel(results: Results, run: Run) -> str:
    if len(results.scales) > 1:
        return at_scales([run.scale])
    whole = dict(results.analysis.ablations)
    return whole.get(run.arm, run.arm if run.arm in whole.values() else "other arms") if whole else ""


def volume_figure(volumes: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    figure, axes = panels(list(volumes), 2.6)
    for panel, by_site in zip(axes, volumes.values(), strict=True):
        for x, values in enumerate(by_site.values()):
            scatter = (0.5 + 0.618034 * np.arange(len(values))) % 1 - 0.5
            panel.plot(x + 0.4 * scatter, values, ".", color="#0072b2", alpha=0.45, markeredgewidth=0)
            if len(values) > 2:
                panel.boxplot(values, positions=[x], widths=0.55, whis=(0, 100), medianprops={"color": "black"})
        name_ticks(panel, list(by_site), 105 // min(len(axes), 4))
        panel.set(ylabel="ml", ylim=(0, None))
    return figure


def forest_figure(findings: Findings) -> Figure | None:
    """Each paired difference in mean Dice with its 95% interval, against the margin of equivalence."""
    results = findings.results
    comparisons = sorted(findings.headline, key=lambda row: (not row.primary, results.scales.index(row.scale)))
    if not comparisons:
        return None
    figure = Figure(figsize=(9.5, 0.75 + 0.3 * len(comparisons)), layout="constrained")
    panel, margin = figure.add_subplot(), DICE.margin(results.analysis)
    panel.axvspan(-margin, margin, color="#e4eefb", linewidth=0)
    panel.axvline(0, color="#1c2530", linewidth=0.8)
    names, verdicts = [], []
    for row, comparison in enumerate(comparisons):
        difference, verdict = comparison.paired.difference, comparison.verdict
        colour, marker = _COLOURS[verdict], _MARKERS.get(verdict, "o")
        panel.plot(np.clip(comparison.paired.interval, -1, 1), [row, row], color=colour, linewidth=1.8)
        panel.plot(difference, row, marker, color=colour, mfc=colour if comparison.primary else "white")
        is_count = comparison.scale.isdigit() or comparison.scale == "all"
        scale = f"{results.training_patients(comparison.scale)} patients" if is_count else comparison.scale
        where = f", {printable(scale, 20)}" if len(results.scales) > 1 else ""
        names.append(f"{printable(comparison.arm, 30)} − {printable(comparison.baseline, 30)}{where}")
        verdicts.append(f"{DICE.text(difference, '+')}  {verdict.replace('inconclusive', 'no verdict')}")
    panel.set_yticks(range(len(comparisons)), names)
    panel.secondary_yaxis("right").set_yticks(range(len(comparisons)), verdicts)
    panel.set(ylim=(len(comparisons) - 0.5, -0.5), xlabel="Difference in mean Dice")
    panel.xaxis.set_major_locator(MaxNLocator(7))
    panel.grid(False)
    keys: dict[str, Any] = {f"margin of equivalence, ±{margin:g}": Patch(color="#e4eefb")}
    if not all(comparison.primary for comparison in comparisons):
        keys["exploratory"] = Line2D([], [], color=_COLOURS["inconclusive"], marker="o", mfc="white", linestyle="")
    add_legend(figure, keys)
    return figure


def patients_figure(results: Results) -> Figure | None:
    """Mean Dice against the number of training patients. An arm that was not trained here is a level line."""
    counts = {scale: count for scale in results.scales if (count := results.training_patients(scale))}
    ticks = sorted(set(counts.values()))
    if len(ticks) < 2 or not results.samples:
        return None
    figure, (panel,) = panels([""], 3.6)
    looks, keys = arm_looks(results.outcome), {}
    for place, (arm, look) in enumerate(looks.items()):
        samples = [(count, results.dice(scale).get(arm)) for scale, count in counts.items()]
        points = sorted((count, sample.mean, *_band(sample)) for count, sample in samples if sample)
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
    panel.set_xticks(ticks, map(str, ticks))
    panel.xaxis.set_minor_locator(NullLocator())
    add_legend(figure, keys)
    return figure


class Example(NamedTuple):
    """A case's figure, or ``None`` if its files cannot be read."""

    role: str
    case: str
    figure: Figure | None


def shown_runs(results: Results) -> dict[str, dict[str, tuple[Run, float]]]:
    """By case, each arm's first seed at the fullest scale, with its Dice. The best case over all arms comes first."""
    scale = results.fullest_scale
    subjects = {subject.case: subject for subject in results.outcome.subjects}
    shown: dict[str, dict[str, tuple[Run, float]]] = {}
    scored = results.dice(scale).keys()
    paired = {arm for pair in results.analysis.ablations if scored >= set(pair) for arm in pair}
    for arm in sorted(paired_order(results.outcome), key=lambda arm: arm not in paired):
        for run in results.counted.get((arm, scale), ()):
            for case, dice in run.case_dice.items():
                if run.masks and case in subjects:
                    shown.setdefault(case, {}).setdefault(arm, (run, dice))
    ranked = sorted(shown, key=lambda case: -statistics.fmean(dice for _, dice in shown[case].values()))
    return {case: shown[case] for case in ranked}


def case_pairs(outcome: Outcome, name: str, arms: Mapping[str, tuple[Run, float]]) -> dict[str, CasePair]:
    subject = next(subject for subject in outcome.subjects if subject.case == name)
    described = outcome.described or Description(dict(outcome.labels))
    case = Case(name, subject.images, subject.label, ignore=described.ignore)
    masks = {arm: run.masks / f"{name}.nii.gz" for arm, (run, _) in arms.items() if run.masks}
    return {arm: CasePair.of_case(mask, case, described, outcome.repair) for arm, mask in masks.items()}


def examples(results: Results) -> Iterator[Example]:
    """The best, the median and the worst of the :func:`shown_runs`."""
    subjects = {subject.case: subject for subject in results.outcome.subjects}
    ranked = list(shown := shown_runs(results))
    places = {0: ROLES[0], len(ranked) // 2: ROLES[1], len(ranked) - 1: ROLES[2]} if len(ranked) > 1 else {0: ROLES[1]}
    for place, role in places.items() if ranked else ():
        case = ranked[place]
        try:
            figure = _contours(results.outcome, subjects[case], shown[case])
        except VoxmixError:  # the scores do not depend on these files any more
            figure = None
        yield Example(role, case, figure)


def _contours(outcome: Outcome, subject: Subject, arms: Mapping[str, tuple[Run, float]]) -> Figure:
    scan = read_image(subject.images[:1])
    image = Volume(scan.array[0], scan.affine)
    placed = {arm: pair.read() for arm, pair in case_pairs(outcome, subject.case, arms).items()}
    first = next(iter(placed.values()))
    rows = next(iter(arms.values()))[0].scores
    left_out = {row["organ"] for row in rows if row["case"] == subject.case and row.get("status") == "not_contoured"}
    colours = organ_colours(outcome.labels)
    drawn = {value: colours[value] for value in colours if outcome.labels[value] not in left_out}
    slices = SharedSlices(image, True, moved(first.reference.voxels, first.grid, image), drawn)

    lines, columns = even_grid(len(arms), _COLUMNS_OF_PAIRS if outcome.analysis.ablations else _COLUMNS)
    if outcome.analysis.ablations and lines > 1:  # an even number keeps each pair on one line
        columns += columns % 2
    width = WIDTH_INCHES / max(columns, 4)
    heights = [0.45, *(width * min(aspect, 1.3) for aspect in slices.aspects)]
    figure = Figure(figsize=(WIDTH_INCHES, lines * sum(heights) + 0.05), facecolor="black")
    side = (1 - width * columns / WIDTH_INCHES) / 2 + 0.004
    grid = figure.add_gridspec(3 * lines, columns, height_ratios=heights * lines, wspace=0.03, hspace=0.04)
    grid.update(left=side, right=1 - side, top=1, bottom=0.01)
    for index, (arm, (run, dice)) in enumerate(arms.items()):
        axes = [figure.add_subplot(grid[3 * (index // columns) + row, index % columns]) for row in (1, 2)]
        slices.draw(axes, moved(placed[arm].prediction.voxels, placed[arm].grid, image))
        seed = "" if run.given else f"seed {run.seed}, "
        title = f"{printable(arm, 28 if columns <= _COLUMNS else 24)}\n{seed}Dice {DICE.text(dice)}"
        axes[0].set_title(title, color="0.9", fontsize=9, pad=4)
    return figure
