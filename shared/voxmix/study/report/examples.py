"""The arms' contours side by side, on the best, the median and the worst test case."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from matplotlib.figure import Figure

from ...errors import VoxmixError
from ...image.io import on_grid, read_image, read_mask
from ...image.volume import Volume
from ...report.overlay import SharedSlices
from ...report.page import printable
from ...report.slices import organ_colours
from ..analysis.compare import case_dice
from ..analysis.outcome import DICE, Outcome, Run, Subject
from ..analysis.results import Results
from .drawing import WIDTH_INCHES, paired_order

ROLES = ("best", "median", "worst")

_COLUMNS = 5
_COLUMNS_OF_PAIRS = 6


@dataclass(frozen=True)
class Example:
    """A case's figure, or ``None`` if its files cannot be read."""

    role: str
    case: str
    figure: Figure | None


def examples(results: Results) -> Iterator[Example]:
    """Rank the cases by their Dice over all arms at the fullest scale, and draw each arm's first seed."""
    scale = results.fullest_scale()
    subjects = {subject.case: subject for subject in results.outcome.subjects}
    shown: dict[str, dict[str, tuple[Run, float]]] = {}
    scored = results.dice(scale).keys()
    paired = {arm for pair in results.outcome.analysis.ablations if scored >= set(pair) for arm in pair}
    for arm in sorted(paired_order(results.outcome), key=lambda arm: arm not in paired):
        for run in results.counted.get((arm, scale), ()):
            for case, dice in case_dice(run).items():
                if run.masks and case in subjects:
                    shown.setdefault(case, {}).setdefault(arm, (run, dice))
    ranked = sorted(shown, key=lambda case: -statistics.fmean(dice for _, dice in shown[case].values()))
    places = {0: ROLES[0], len(ranked) // 2: ROLES[1], len(ranked) - 1: ROLES[2]} if len(ranked) > 1 else {0: ROLES[1]}
    for place, role in places.items() if ranked else ():
        case = ranked[place]
        try:
            figure = _draw(results.outcome, subjects[case], shown[case])
        except VoxmixError:  # the scores do not depend on these files any more
            figure = None
        yield Example(role, case, figure)


def _draw(outcome: Outcome, subject: Subject, arms: Mapping[str, tuple[Run, float]]) -> Figure:
    scan = read_image(subject.images[:1])
    image = Volume(scan.array[0], scan.affine)
    label = read_mask(subject.label, outcome.labels)
    reference = on_grid(label, image, subject.label, subject.images[0], outcome.repair)
    rows = next(iter(arms.values()))[0].scores
    left_out = {row["organ"] for row in rows if row["case"] == subject.case and row.get("status") == "not_contoured"}
    colours = {at: colour for at, colour in organ_colours(outcome.labels).items() if outcome.labels[at] not in left_out}
    slices = SharedSlices(reference, image, colours)

    lines = math.ceil(len(arms) / (_COLUMNS_OF_PAIRS if outcome.analysis.ablations else _COLUMNS))
    columns = math.ceil(len(arms) / lines)
    if outcome.analysis.ablations and lines > 1:  # an even number keeps each pair on one line
        columns += columns % 2
    width = WIDTH_INCHES / max(columns, 4)
    heights = [0.45, *(width * min(aspect, 1.3) for aspect in slices.aspects)]
    figure = Figure(figsize=(WIDTH_INCHES, lines * sum(heights) + 0.05), facecolor="black")
    side = (1 - width * columns / WIDTH_INCHES) / 2 + 0.004
    grid = figure.add_gridspec(3 * lines, columns, height_ratios=heights * lines, wspace=0.03, hspace=0.04)
    grid.update(left=side, right=1 - side, top=1, bottom=0.01)
    for at, (arm, (run, dice)) in enumerate(arms.items()):
        assert run.masks is not None
        path = run.masks / f"{subject.case}.nii.gz"
        axes = [figure.add_subplot(grid[3 * (at // columns) + row, at % columns]) for row in (1, 2)]
        slices.draw(axes, on_grid(read_mask(path), image, path, subject.images[0]))
        seed = "" if run.given else f"seed {run.seed}, "
        title = f"{printable(arm, 28 if columns <= _COLUMNS else 24)}\n{seed}Dice {DICE.text(dice)}"
        axes[0].set_title(title, color="0.9", fontsize=9, pad=4)
    return figure
