"""A case's reference and predicted contours in three planes. The picture holds no names; the page adds the legend."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from ..image.structures import Voxels, moved
from ..image.volume import Box, Volume, bounding_box, union
from .slices import display_window

_DARK_EDGE = withStroke(linewidth=2.3, foreground="black", alpha=0.55)  # keeps a line visible on bone
_MARGIN_MM = 20.0
_WIDTH_INCHES, _MAX_HEIGHT_INCHES = 11.0, 4.6

#: Each organ's voxels, by its label value.
Organs = Mapping[int, Voxels]
#: What marks a PNG file as one of these pictures.
PNG_MARK = b"Software\0voxmix"


@dataclass(frozen=True)
class _Plane:
    """A view of an ILP array: the axis cut, those that run down and across, and the left, right and top letters."""

    name: str
    cut: int
    down: int
    across: int
    sides: str

    def part(self, box: Box, cuts: Sequence[int]) -> Box:
        """The slice of ``box`` that this view shows."""
        at = slice(cuts[self.cut], cuts[self.cut] + 1)
        return (*box[: self.cut], at, *box[self.cut + 1 :])

    def flat(self, part: np.ndarray) -> np.ndarray:
        return part.transpose(self.cut, self.down, self.across)[0]


_PLANES = (_Plane("axial", 0, 2, 1, "RLA"), _Plane("coronal", 2, 0, 1, "RLS"), _Plane("sagittal", 1, 0, 2, "APS"))


class SharedSlices:
    """Slices on which to draw several predictions, by default an axial and a sagittal one.

    They are chosen to show the organs of the reference, and of the predictions in ``together``. All are on ``grid``,
    which is the scan itself if ``has_scan``.

    Attributes:
        aspects: each slice's height over its width.
        size_mm: the size of the box that is shown.
        position: where the slices meet, in DICOM's patient coordinates.
    """

    def __init__(
        self,
        grid: Volume,
        has_scan: bool,
        reference: Organs,
        colours: Mapping[int, str],
        together: Sequence[Organs] = (),
        planes: Sequence[_Plane] = _PLANES[::2],
    ) -> None:
        self._given, self._grid, self._planes, self._colours = grid, grid.oriented("ILP"), planes, colours
        self._drawn, predictions = self._turned(reference), list(map(self._turned, together))
        self._box = _zoom([*predictions, self._drawn], self._grid)
        self._window = display_window(grid.array, self._grid.array[self._box]) if has_scan else (0.0, 1.0)
        self._cuts = _telling_slices(predictions or [self._drawn], self._drawn, self._box)
        self.position = self._grid.affine[:3] @ [*self._cuts, 1] * [-1, -1, 1]
        self.size_mm = np.multiply([side.stop - side.start for side in self._box], self._grid.spacing)
        self.aspects = [float(self.size_mm[plane.down] / self.size_mm[plane.across]) for plane in planes]

    def _turned(self, organs: Organs) -> dict[int, Voxels]:
        return moved({label: organs[label] for label in self._colours if label in organs}, self._given, self._grid)

    def draw(self, panels: Sequence[Axes], prediction: Organs) -> None:
        """Draw a prediction into a panel for each slice."""
        sides, spacing = (self._turned(prediction), self._drawn), self._grid.spacing
        for panel, plane in zip(panels, self._planes, strict=True):
            part = plane.part(self._box, self._cuts)
            grey = plane.flat(self._grid.array[part])
            predicted, drawn = ({label: plane.flat(side[label].within(part)) for label in side} for side in sides)
            across, down = self.size_mm[plane.across], self.size_mm[plane.down]
            low, high = self._window
            panel.imshow(grey, "gray", vmin=low, vmax=high, extent=(0, across, down, 0), interpolation="bilinear")
            _contours(panel, predicted, drawn, (spacing[plane.down], spacing[plane.across]), self._colours)
            panel.set(xlim=(0, across), ylim=(down, 0))
            panel.set_axis_off()


def overlay_figures(
    grid: Volume, has_scan: bool, reference: Organs, predictions: Sequence[Organs], colours: Mapping[int, str]
) -> list[Figure]:
    """A figure of each prediction, all on the same slices, as a radiologist views them.

    The reference is tinted and the prediction is a line, which is dashed for an organ inside another. The three panels
    share one scale in millimetres.
    """
    slices = SharedSlices(grid, has_scan, reference, colours, predictions, _PLANES)
    return [_three_planes(slices, prediction) for prediction in predictions]


def _three_planes(slices: SharedSlices, prediction: Organs) -> Figure:
    size = slices.size_mm
    widths, height = [size[plane.across] for plane in _PLANES], max(size[0], size[2])
    inches = min(_MAX_HEIGHT_INCHES, _WIDTH_INCHES * height / sum(widths))
    figure = Figure(figsize=(_WIDTH_INCHES, inches + 0.7), facecolor="black")
    figure.subplots_adjust(0.02, 0.45 / (inches + 0.7), 0.98, 1 - 0.25 / (inches + 0.7), wspace=0.14)
    panels = figure.subplots(1, 3, width_ratios=widths)
    slices.draw(panels, prediction)
    for panel, plane in zip(panels, _PLANES, strict=True):
        down = size[plane.down]
        panel.set_ylim((down + height) / 2, (down - height) / 2)
        _annotate(panel, plane, size[plane.across], slices.position)
    return figure


def as_png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=140, metadata={"Software": "voxmix"})
    return stream.getvalue()


def _zoom(sides: Sequence[Organs], grid: Volume) -> Box:
    if not (boxes := [voxels.box for side in sides for voxels in side.values()]):
        return tuple(slice(0, min(length, 512)) for length in grid.shape)
    margins = [int(np.ceil(_MARGIN_MM / step)) for step in grid.spacing]
    return tuple(
        slice(max(side.start - margin, 0), min(side.stop + margin, length))
        for side, margin, length in zip(union(boxes), margins, grid.shape, strict=True)
    )


def _telling_slices(predictions: Sequence[Organs], drawn: Organs, shown: Box) -> list[int]:
    """Along each axis, the slice that shows most of the organs, those with a poor overlap counting for more."""
    merits = [np.zeros(side.stop) for side in shown]
    for predicted in predictions:
        for label in {*predicted, *drawn}:
            sides = [side[label] for side in (predicted, drawn) if label in side]
            box = union([voxels.box for voxels in sides])
            either = sides[0].within(box) | sides[-1].within(box)
            shared = sum(voxels.count for voxels in sides) / np.count_nonzero(either) - 1
            for axis, merit in enumerate(merits):
                areas = either.sum(axis=tuple(other for other in range(3) if other != axis))
                merit[box[axis]] += (1.25 - shared) * np.sqrt(areas / areas.max())
    ties = [np.flatnonzero(merit == merit.max()) for merit in merits]
    return [int(best[len(best) // 2]) for best in ties]


def _contours(
    panel: Axes,
    predicted: Mapping[int, np.ndarray],
    drawn: Mapping[int, np.ndarray],
    steps: tuple[float, float],
    colours: Mapping[int, str],
) -> None:
    # Stacked tints would match no colour of the legend, so an organ is tinted only where no smaller one lies.
    tints, covered = {}, np.zeros((), bool)
    for label in sorted(drawn, key=lambda label: -np.count_nonzero(drawn[label]))[::-1]:
        tints[label], covered = drawn[label] & ~covered, covered | drawn[label]
    outer_first = sorted(predicted, key=lambda label: -np.count_nonzero(predicted[label]))
    for label, colour in colours.items():
        if label in tints and (shape := _cut_out(tints[label], steps)):
            panel.contourf(*shape, levels=[0.5, 1.5], colors=[colour], alpha=0.4, antialiased=True)
        if label in predicted and (shape := _cut_out(predicted[label], steps)):
            depth = sum(predicted[outer][predicted[label]].all() for outer in outer_first[: outer_first.index(label)])
            style = (0, (6 / depth, 2.5)) if depth else "solid"  # an outer line in the same place shows in the gaps
            line = panel.contour(*shape, levels=[0.5], colors=[colour], linewidths=1.3)
            line.set(linestyle=[style], path_effects=[_DARK_EDGE])


def _cut_out(mask: np.ndarray, steps: tuple[float, float]) -> tuple[np.ndarray, ...]:
    """The x, y and values of the box round a 2D mask, with a border of background that closes its contours."""
    if (box := bounding_box(mask)) is None:
        return ()
    y, x = ((np.arange(part.start, part.stop + 2) - 0.5) * step for part, step in zip(box, steps, strict=True))
    return x, y, np.pad(mask[box], 1)


def _annotate(panel: Axes, plane: _Plane, width_mm: float, position: np.ndarray) -> None:
    axis = (2, 0, 1)[plane.cut]
    texts = (*plane.sides, f"{plane.name}, {'xyz'[axis]} = {position[axis]:z.1f} mm\n{width_mm:.0f} mm wide")
    places = (((0, 0.5), (-7, 0)), ((1, 0.5), (7, 0)), ((0.5, 1), (0, 8)), ((0.5, 0), (0, -16)))
    for text, (anchor, offset) in zip(texts, places, strict=True):
        panel.annotate(text, anchor, offset, "axes fraction", "offset points", color="0.8", ha="center", va="center")
