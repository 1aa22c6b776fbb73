"""The pictures of one case in a report of scores."""

from collections.abc import Mapping, Sequence

from ..errors import VoxmixError
from ..image.structures import Voxels, moved
from ..image.volume import Volume
from ..report.overlay import as_png, overlay_figures
from ..util.console import say
from .scored import CasePair, Placed


def draw_case(pairs: Sequence[CasePair], colours: Sequence[Mapping[int, str]]) -> tuple[list[bytes], bool]:
    """A PNG of each set's prediction, all on the same slices; and whether the case's scan could not be shown.

    The scan is only a backdrop, so a fault in it costs a warning and not the report.
    """
    placed, fault = [pair.read() for pair in pairs], False
    try:
        if scan := next(filter(None, (pair.read_scan() for pair in pairs)), None):
            if placed[0].grid.offset_in(scan) is None and pairs[0].repair != "resample":
                raise VoxmixError("The scan is not on the grid of the reference.")
            return _draw(placed, colours, scan, True), False
    except VoxmixError as error:
        say(f"warning: drawing a case without its scan. {error}")
        fault = True
    return _draw(placed, colours, placed[0].grid.unbounded(), False), fault


def _draw(sets: Sequence[Placed], colours: Sequence[Mapping[int, str]], grid: Volume, has_scan: bool) -> list[bytes]:
    """The sets may number their organs differently, so here each organ goes by the place of its name."""
    numbers: dict[str, int] = {}
    reference, predictions, palette = dict[int, Voxels](), [], dict[int, str]()
    for placed, shown in zip(sets, colours, strict=True):
        number_of = {label: numbers.setdefault(placed.labels[label], len(numbers)) for label in shown}
        palette |= {number_of[label]: colour for label, colour in shown.items()}
        predicted, drawn = (
            moved({number_of[label]: side[label] for label in shown if label in side}, placed.grid, grid)
            for side in (placed.prediction.voxels, placed.reference.voxels)
        )
        predictions.append(predicted)
        reference = drawn | reference
    return list(map(as_png, overlay_figures(grid, has_scan, reference, predictions, palette)))
