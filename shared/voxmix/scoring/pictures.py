"""One case of a report: its still pictures, and its place in the report's viewer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import VoxmixError
from ..image.structures import Voxels, moved
from ..image.volume import Volume
from ..metrics.dvh import REFERENCE
from ..report.overlay import as_png, overlay_figures
from ..util.console import progress, say
from ..viewer.data import View
from ..viewer.pages import FOLDER, MOST_CASES, Entry, within_limits, write_case, write_index
from .scored import CasePair, Placed


def _backdrop(pairs: Sequence[CasePair], placed: Placed) -> tuple[View, str]:
    """The case's scan, or else an empty grid; and why a scan that it has cannot be shown."""
    empty = placed.grid.unbounded()
    blank = View("", Volume(empty.array[None][:0], empty.affine), {})
    sides = [side for pair in pairs for side in (pair.reference, pair.prediction)]
    try:
        view = next(filter(None, (side.read_scan() for side in sorted(sides, key=lambda side: not side.series))), blank)
    except VoxmixError as error:
        return blank, str(error)
    if view is not blank and placed.grid.offset_in(view.scan) is None and pairs[0].repair != "resample":
        return blank, "The scan is not on the grid of the reference."
    return view, ""


def draw_case(pairs: Sequence[CasePair], colours: Sequence[Mapping[int, str]]) -> tuple[list[bytes], bool]:
    """A PNG of each set's prediction, all on the same slices; and whether the case's scan could not be shown.

    The scan is only a backdrop, so a fault in it costs a warning and not the report.
    """
    placed = [pair.read() for pair in pairs]
    view, fault = _backdrop(pairs, placed[0])
    try:
        if len(view.scan.array):
            return _draw(placed, colours, Volume(view.scan.array[0], view.scan.affine), True), False
    except VoxmixError as error:
        fault = str(error)
    if fault:
        say(f"warning: drawing a case without its scan. {fault}")
    return _draw(placed, colours, placed[0].grid.unbounded(), False), bool(fault)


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


def view_of_pairs(case: str, pairs: Mapping[str, CasePair], colours: Mapping[str, str]) -> View:
    """The reference and each named prediction, as they were scored."""
    placed = {name: pair.read() for name, pair in pairs.items()}
    view, _ = _backdrop(list(pairs.values()), next(iter(placed.values())))
    sets: dict[str, dict[str, Voxels]] = {REFERENCE: {}}
    for name, sides in placed.items():
        shown = f"{name} (predicted)" if name == REFERENCE else name  # a study's arm may be called so
        for role, side in ((REFERENCE, sides.reference), (shown, sides.prediction)):
            organs = moved(side.voxels, sides.grid, view.scan)
            sets.setdefault(role, {}).update({sides.labels[value]: organs[value] for value in organs})
    return replace(view, case=case, sets=sets, colours=colours)


def write_viewer(out: Path, cases: Iterable[str], view_of: Callable[[str], View], title: str) -> set[str]:
    """Write the viewer of the report in ``out``, with the first ``cases`` that it has room for. Returns those."""

    def written() -> Iterator[Entry]:
        for case in progress(list(cases)[:MOST_CASES], "viewer"):
            try:
                view = view_of(case)
            except VoxmixError as error:  # the scores do not depend on these files any more
                say(f"warning: {case} is left out of the viewer. {error}")
                continue
            yield write_case(out / FOLDER, view)

    if entries := within_limits(written()):
        write_index(out / FOLDER, entries, title)
    return {entry.case for entry in entries}
