"""What a study's figures share: the style, each arm's look, a grid of panels, and their files."""

import io
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ...report.page import printable
from ...util.files import atomic, write_text
from ..analysis.outcome import Outcome

WIDTH_INCHES = 11.0

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b4fb5", "#8c564b", "#9aa51a", "#c2185b"),
    *("#00a5b5", "#8a8f98", "#1b3f8f", "#f08a7a", "#2d6a1f", "#b79ce0", "#a86b00", "#66c99a", "#7a1f3d", "#d4c23a"),
)
_DASHES = ((4, 2), (1, 1.5), (5, 1.5, 1, 1.5))
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names stay text
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse Type 3
    "svg.hashsalt": "voxmix",
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a96a3",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6eaef",
    "legend.frameon": False,
}


class Look(NamedTuple):
    colour: str
    line: Any

    @property
    def fill(self) -> str:
        """A point is hollow where the line would be dashed."""
        return self.colour if self.line == "-" else "white"


@contextmanager
def style() -> Iterator[None]:
    """Draw and save figures inside this. The viewer's fonts show the text, so a glyph missing here is no loss."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def arm_looks(outcome: Outcome) -> dict[str, Look]:
    """A colour for each origin, with the baseline's dark; and a kind of dash for each pretraining.

    A network's ablation has its colour, and other dashes.
    """
    origin = {run.arm: run.origin for run in outcome.runs}
    pairs = [pair for pair in reversed(outcome.analysis.ablations) if origin.keys() >= set(pair)]
    first = {origin[network]: origin[ablated] for ablated, network in pairs}
    whole = {ablated: network for network, ablated in first.items()}  # a second ablation keeps a colour of its own
    family = {arm: whole.get(name, name) for arm, name in origin.items()}
    base = family.get(outcome.analysis.baseline, "")
    others = dict.fromkeys(name for name in family.values() if name != base)
    colours = {base: "#1c2530", **dict(zip(others, itertools.cycle(_COLOURS)))}
    kinds = {run.arm: (run.pretraining, run.origin in whole) for run in outcome.runs}
    dashed = dict.fromkeys(kind for kind in kinds.values() if any(kind))
    lines = {kind: (0, dash) for kind, dash in zip(dashed, itertools.cycle(_DASHES))}
    return {arm: Look(colours[family[arm]], lines.get(kinds[arm], "-")) for arm in paired_order(outcome)}


def paired_order(outcome: Outcome) -> list[str]:
    """The arms in the study's order, except that an ablated arm follows its whole network."""
    arms = list(dict.fromkeys(run.arm for run in outcome.runs))
    whole = {ablated: network for ablated, network in outcome.analysis.ablations if network in arms}
    ranks = {arm: (arms.index(whole.get(arm, arm)), arm in whole) for arm in arms}
    return sorted(ranks, key=ranks.__getitem__)


def panels(titles: Sequence[str], height: float = 2.9, most: int = 4) -> tuple[Figure, list[Axes]]:
    """A panel for each title, in even rows of at most ``most``."""
    rows, columns = even_grid(len(titles), most)
    figure = Figure(figsize=(WIDTH_INCHES if columns > 1 else 7.5, rows * height), layout="constrained")
    grid, titles = figure.add_gridspec(rows, columns), [printable(title, 120 // columns) for title in titles]
    return figure, [figure.add_subplot(grid[index], title=title) for index, title in enumerate(titles)]


def even_grid(count: int, most: int) -> tuple[int, int]:
    """The rows and columns that hold ``count`` panels, with at most ``most`` in a row."""
    rows = math.ceil(count / most)
    return rows, math.ceil(count / rows)


def name_ticks(panel: Axes, names: Sequence[str], room: int) -> None:
    """Put categories on the x axis, slanted if together they need more than ``room`` characters."""
    texts = [printable(name, 18) for name in names]
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    panel.set_xticks(range(len(texts)), texts, **(slant if (max(map(len, texts)) + 1) * len(texts) > room else {}))
    panel.set_xlim(-0.5, len(texts) - 0.5)


def add_legend(figure: Figure, keys: Mapping[str, Artist]) -> None:
    """Put a legend beneath the panels, and make the figure taller to hold it."""
    texts = [printable(name, 60) for name in keys]
    width, height = figure.get_size_inches()
    rows = math.ceil(len(texts) / max(1, int(width * 13 // (max(map(len, texts)) + 9))))
    figure.set_size_inches(width, height + 0.22 * rows + 0.1)
    # The space keeps a name that starts with an underscore, which matplotlib would hide.
    labels, columns = [f" {text}" for text in texts], math.ceil(len(texts) / rows)
    figure.legend(keys.values(), labels, loc="outside lower center", ncols=columns, handlelength=2.6, handletextpad=0.5)


def line_key(look: Look) -> Line2D:
    return Line2D([], [], color=look.colour, linestyle=look.line, linewidth=2)


def save_figure(figure: Figure, stem: Path) -> str:
    """Write the figure as SVG and as PDF, and return the SVG."""
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    write_text(stem.with_suffix(".svg"), svg.getvalue())
    with atomic(stem.with_suffix(".pdf")) as temporary:
        figure.savefig(temporary, format="pdf", metadata={"CreationDate": None, "Creator": None})
    return svg.getvalue()
