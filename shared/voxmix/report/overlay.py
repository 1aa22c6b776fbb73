"""A case's reference and predicted contours in three planes. The picture holds no names; the page adds the legend."""

import io
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from ..image.io import union_grid
from ..image.volume import Box, Volume, bounding_box, union
from ..metrics.case import organ_boxes
from .slices import display_window

_DARK_EDGE = withStroke(linewidth=2.3, foreground="black", alpha=0.55)  # keeps a line visible on bone
_MARGIN_MM = 20.0
_WIDTH_INCHES, _MAX_HEIGHT_INCHES = 11.0, 4.6

#: The label values that are drawn as one shape, by the value that has the shape's colour.
Members = Mapping[int, Collection[int]]
#: What marks a PNG file as one of these pictures.
PNG_MARK = b"Software\0voxmix"


@dataclass(frozen=True)
class View:
    """A prediction, its reference and any scan, on one grid. ``fault`` tells that the scan cannot be shown."""

    prediction: Volume
    reference: Volume
    image: Volume | None
    fault: bool = False


@dataclass(frozen=True)
class _Plane:
    """A view of an ILP array: the axis cut, those that run down and across, and the left, right and top letters."""

    name: str
    cut: int
    down: int
    across: int
    sides: str

    def section(self, array: np.ndarray, cuts: Sequence[int]) -> np.ndarray:
        return array.transpose(self.cut, self.down, self.across)[cuts[self.cut]]


_PLANES = (_Plane("axial", 0, 2, 1, "RLA"), _Plane("coronal", 2, 0, 1, "RLS"), _Plane("sagittal", 1, 0, 2, "APS"))


def overlay_figure(
    prediction: Volume,
    reference: Volume,
    image: Volume | None,
    colours: Mapping[int, str],
    members: Members | None = None,
    together: Sequence[Volume] = (),
) -> Figure:
    """Draw the organs in ``colours`` as a radiologist views them: the reference tinted, the prediction as a line.

    All volumes are 3D and share a grid. The three panels share one scale in millimetres. With ``members``, each colour
    stands for a region, and a region inside another has a dashed line. ``together`` are all the predictions that
    are to be drawn on the same slices.
    """
    shapes = _shapes(colours, members)
    prediction, reference = prediction.oriented("ILP"), reference.oriented("ILP")
    spacing = reference.spacing
    together = [one.oriented("ILP") for one in together] or [prediction]
    box = _zoom([*together, reference], shapes)
    predicted, drawn = prediction.array[box], reference.array[box]
    if image is None:
        grey, window = np.zeros(drawn.shape, np.uint8), (0.0, 1.0)
    else:
        grey = image.oriented("ILP").array[box]
        window = display_window(image.array, grey)

    size = np.multiply(drawn.shape, spacing)
    widths, height = [size[plane.across] for plane in _PLANES], max(size[0], size[2])
    inches = min(_MAX_HEIGHT_INCHES, _WIDTH_INCHES * height / sum(widths))
    figure = Figure(figsize=(_WIDTH_INCHES, inches + 0.7), facecolor="black")
    figure.subplots_adjust(0.02, 0.45 / (inches + 0.7), 0.98, 1 - 0.25 / (inches + 0.7), wspace=0.14)
    cuts = _telling_slices([one.array[box] for one in together], drawn, shapes)
    place = reference.affine[:3] @ [*(side.start + at for side, at in zip(box, cuts, strict=True)), 1] * [-1, -1, 1]
    for panel, plane in zip(figure.subplots(1, 3, width_ratios=widths), _PLANES, strict=True):
        cut = [plane.section(array, cuts) for array in (grey, predicted, drawn)]
        across, down = size[plane.across], size[plane.down]
        panel.imshow(
            cut[0], cmap="gray", vmin=window[0], vmax=window[1], extent=(0, across, down, 0), interpolation="bilinear"
        )
        _contours(panel, cut[1], cut[2], (spacing[plane.down], spacing[plane.across]), colours, shapes)
        panel.set(xlim=(0, across), ylim=((down + height) / 2, (down - height) / 2))
        _annotate(panel, plane, across, place)
    return figure


def draw_overlay(
    prediction: Volume,
    reference: Volume,
    image: Volume | None,
    colours: Mapping[int, str],
    members: Members | None = None,
    together: Sequence[Volume] = (),
) -> bytes:
    """:func:`overlay_figure` as a PNG."""
    stream = io.BytesIO()
    figure = overlay_figure(prediction, reference, image, colours, members, together)
    figure.savefig(stream, format="png", dpi=140, metadata={"Software": "voxmix"})
    return stream.getvalue()


def draw_views(views: Sequence[View], colours: Sequence[Mapping[int, str]], members: Members) -> list[bytes]:
    """A PNG of each set's view of one case, all on the same slices and with the scan of any that has it."""
    base = next((view for view in views if view.image), views[0])
    if any(view.reference.offset_in(base.reference) is None for view in views):  # one was repaired onto another grid
        return [
            draw_overlay(one.prediction, one.reference, one.image, own, members)
            for one, own in zip(views, colours, strict=True)
        ]
    grid = base.image or union_grid(base.reference, [view.reference for view in views], Path("a prediction"))
    together = [view.prediction.boxed(grid) for view in views]
    return [
        draw_overlay(prediction, view.reference.boxed(grid), base.image, own, members, together)
        for prediction, view, own in zip(together, views, colours, strict=True)
    ]


class SharedSlices:
    """An axial and a sagittal slice on which to draw several predictions. The reference alone chooses them.

    Attributes:
        aspects: each slice's height over its width.
    """

    def __init__(self, reference: Volume, image: Volume, colours: Mapping[int, str]) -> None:
        reference = reference.oriented("ILP")
        self._planes, self._colours, self._spacing = _PLANES[::2], colours, reference.spacing
        self._shapes = _shapes(colours)
        self._box = _zoom([reference], self._shapes)
        self._drawn, self._grey = reference.array[self._box], image.oriented("ILP").array[self._box]
        self._window = display_window(image.array, self._grey)
        self._cuts = _telling_slices([self._drawn], self._drawn, self._shapes)
        self._size = np.multiply(self._drawn.shape, self._spacing)
        self.aspects = [float(self._size[plane.down] / self._size[plane.across]) for plane in self._planes]

    def draw(self, panels: Sequence[Axes], prediction: Volume) -> None:
        """Draw a prediction on the reference's grid into two panels."""
        arrays = self._grey, prediction.oriented("ILP").array[self._box], self._drawn
        for panel, plane in zip(panels, self._planes, strict=True):
            grey, predicted, drawn = (plane.section(array, self._cuts) for array in arrays)
            across, down = self._size[plane.across], self._size[plane.down]
            low, high = self._window
            panel.imshow(grey, "gray", vmin=low, vmax=high, extent=(0, across, down, 0), interpolation="bilinear")
            steps = self._spacing[plane.down], self._spacing[plane.across]
            _contours(panel, predicted, drawn, steps, self._colours, self._shapes)
            panel.set(xlim=(0, across), ylim=(down, 0))
            panel.set_axis_off()


def _shapes(labels: Iterable[int], members: Members | None = None) -> dict[int, list[int]]:
    return {label: list((members or {}).get(label, [label])) for label in labels}


def _zoom(masks: Sequence[Volume], shapes: Mapping[int, list[int]]) -> Box:
    shown = {value for values in shapes.values() for value in values}
    boxes = [box for side in masks for at, box in organ_boxes(side.array).items() if at in shown]
    if not boxes:
        return (slice(None),) * 3
    margins = [int(np.ceil(_MARGIN_MM / step)) for step in masks[0].spacing]
    return tuple(
        slice(max(min(side.start for side in sides) - margin, 0), max(side.stop for side in sides) + margin)
        for margin, *sides in zip(margins, *boxes, strict=True)
    )


def _telling_slices(predictions: Sequence[np.ndarray], drawn: np.ndarray, shapes: Mapping[int, list[int]]) -> list[int]:
    """Along each axis, the slice that shows most of the organs, those with a poor overlap counting for more."""
    merits = [np.zeros(side) for side in drawn.shape]
    sides, drawn_boxes = [(one, organ_boxes(one)) for one in predictions], organ_boxes(drawn)
    for (predicted, own_boxes), values in itertools.product(sides, shapes.values()):
        found = own_boxes, drawn_boxes
        if not (boxes := [side[value] for side in found for value in values if value in side]):
            continue
        box = union(boxes)
        ours, theirs = _union(predicted[box], values), _union(drawn[box], values)
        either = ours | theirs
        weight = 0.25 + np.count_nonzero(ours ^ theirs) / np.count_nonzero(either)
        for axis, merit in enumerate(merits):
            areas = either.sum(axis=tuple(other for other in range(3) if other != axis))
            merit[box[axis]] += weight * np.sqrt(areas / areas.max())
    ties = [np.flatnonzero(merit == merit.max()) for merit in merits]
    return [int(best[len(best) // 2]) for best in ties]


def _union(array: np.ndarray, values: list[int]) -> np.ndarray:
    return np.isin(array, values, kind="sort")  # for a few values this only compares, and builds no table


def _contours(
    panel: Axes,
    predicted: np.ndarray,
    drawn: np.ndarray,
    steps: tuple[float, float],
    colours: Mapping[int, str],
    shapes: Mapping[int, list[int]],
) -> None:
    for label, colour in colours.items():
        own = set(shapes[label])
        # Stacked tints would match no colour of the legend, so a region is tinted only where none lies inside it.
        uncovered = own.difference(*(values for values in shapes.values() if set(values) < own))
        if shape := _cut_out(_union(drawn, list(uncovered)), steps):
            panel.contourf(*shape, levels=[0.5, 1.5], colors=[colour], alpha=0.4, antialiased=True)
        if shape := _cut_out(_union(predicted, shapes[label]), steps):
            depth = sum(own < set(values) for values in shapes.values())
            style = (0, (6 / depth, 2.5)) if depth else "solid"  # an outer line in the same place shows in the gaps
            line = panel.contour(*shape, levels=[0.5], colors=[colour], linewidths=1.3)
            line.set(linestyle=[style], path_effects=[_DARK_EDGE])


def _cut_out(mask: np.ndarray, steps: tuple[float, float]) -> tuple[np.ndarray, ...]:
    """The x, y and values of the box round a 2D mask, with a border of background that closes its contours."""
    if (box := bounding_box(mask)) is None:
        return ()
    y, x = ((np.arange(part.start, part.stop + 2) - 0.5) * step for part, step in zip(box, steps, strict=True))
    return x, y, np.pad(mask[box], 1)


def _annotate(panel: Axes, plane: _Plane, width_mm: float, place: np.ndarray) -> None:
    """``place`` is where the three planes meet, in DICOM's patient coordinates."""
    panel.set_axis_off()
    axis = (2, 0, 1)[plane.cut]
    texts = (*plane.sides, f"{plane.name}, {'xyz'[axis]} = {place[axis]:z.1f} mm\n{width_mm:.0f} mm wide")
    places = (((0, 0.5), (-7, 0)), ((1, 0.5), (7, 0)), ((0.5, 1), (0, 8)), ((0.5, 0), (0, -16)))
    for text, (anchor, offset) in zip(texts, places, strict=True):
        panel.annotate(text, anchor, offset, "axes fraction", "offset points", color="0.8", ha="center", va="center")
