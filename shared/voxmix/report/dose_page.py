"""The page of ``voxmix dvh``, and the dose-volume histograms that the page of scores shows too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from ..errors import some
from ..metrics.dvh import DELTA, NEAR_MAXIMUM, Differences, DoseMeasure, OrganDose, leading_measure
from ..metrics.table import figure, grouped
from ..util.console import columns
from .page import About, write_page
from .slices import organ_colours

#: The most plots on a page, and the most organs in one.
MAX_PLOTS, MAX_CURVES = 30, 10
#: The area of a plot within its axes, in the units of its SVG.
WIDTH, HEIGHT = 450, 200


@dataclass(frozen=True)
class Plot:
    """Some organs of one case. ``ticks`` are doses by their place, and ``lines`` each row's path."""

    case: str
    ticks: dict[float, float]
    lines: list[tuple[OrganDose, str]]

    @property
    def organs(self) -> list[str]:
        return list(dict.fromkeys(row.organ for row, _ in self.lines))


def dose_groups(
    rows: Sequence[OrganDose], measures: Sequence[DoseMeasure]
) -> list[tuple[str, list[str], list[DoseMeasure]]]:
    """The title, organs and columns of each table. Serial organs come first, and lead with their near-maximum dose."""
    serial = [organ for organ in grouped(rows, "organ") if leading_measure(organ) == NEAR_MAXIMUM]
    others = [organ for organ in grouped(rows, "organ") if organ not in serial]
    hot_first = list(dict.fromkeys([NEAR_MAXIMUM, *measures]))
    groups = [("Serial organ", serial, hot_first), ("Other structure" if serial else "Structure", others, [*measures])]
    return [group for group in groups if group[1]]


def dose_plots(rows: Sequence[OrganDose], differences: Differences) -> dict[str, Any]:
    """What the template needs for the histograms. The cases with the largest difference in dose come first."""
    largest: dict[str, float] = {}
    for (case, organ), values in (item for by_case in differences.values() for item in by_case.items()):
        largest[case] = max(largest.get(case, 0), abs(values[DELTA + leading_measure(organ).key] or 0))
    cases = grouped((row for row in rows if row.curve.size), "case")
    groups = []
    for case in sorted(cases, key=lambda case: -largest.get(case, 0)):
        organs = list(dict.fromkeys(row.organ for row in cases[case]))
        for part in np.array_split(organs, math.ceil(len(organs) / MAX_CURVES)):
            groups.append([row for row in cases[case] if row.organ in part])
    plots = list(map(_plot, groups[:MAX_PLOTS]))
    return {"plots": plots, "more": len(groups) - len(plots), "width": WIDTH, "height": HEIGHT}


def _plot(rows: Sequence[OrganDose]) -> Plot:
    ticks = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, max(row.curve[-1, 0] for row in rows))
    lines = []
    for row in rows:
        points = (row.curve * [WIDTH / ticks[-1], -HEIGHT / 100] + [0, HEIGHT]).round(1)
        lines.append((row, "M" + " ".join(f"{x:g},{y:g}" for x, y in points.tolist())))
    return Plot(rows[0].case, {round(WIDTH * tick / ticks[-1], 1): float(tick) for tick in ticks}, lines)


def write_dose_page(
    path: Path, rows: Sequence[OrganDose], measures: Sequence[DoseMeasure], about: About, title: str, notes: list[str]
) -> None:
    content = {"cases": grouped(rows, "case"), "dose_groups": dose_groups(rows, measures), "dvh": dose_plots(rows, {})}
    colours = organ_colours(dict.fromkeys(row.organ for row in rows))
    write_page(path, "dvh.html", title=title, about=about, notes=notes, colours=colours, **content)


def unmeasured(rows: Sequence[OrganDose]) -> list[str]:
    """A sentence that counts the structures which lack some or all of their doses, if any do."""
    lacking = [
        f"{row.organ} of {row.case} ({f'{row.set}, ' * bool(row.set)}{row.reason})" for row in rows if row.reason
    ]
    sentence = f"{len(lacking)} of {len(rows)} structures have no mean dose and no shares: {some(lacking, 3)}."
    return [sentence] if lacking else []


def dose_table(rows: Sequence[OrganDose], measures: Sequence[DoseMeasure]) -> str:
    """The rows as aligned text for the terminal."""
    lines = [
        [f"{row.case}  {row.organ}", *(figure(row.values[measure.key], ".2f") for measure in measures)] for row in rows
    ]
    return columns([["case and organ", *(f"{measure.name} {measure.unit}" for measure in measures)], *lines])
