"""A case's reference and predicted contours in three planes. The picture holds no names; the page adds the legend."""

import io
import itertools
from collections.abc import Collection, Mapping, Sequence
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


class SharedSlices:
    """Slices on which to draw several predictions, by default an axial and a sagittal one.

    They are chosen to show the organs of the reference, and of the predictions in ``together``.

    Attributes:
        aspects: each slice's height over its width.
        size_mm: the size of the box that is shown.
        position: where the slices meet, in DICOM's patient coordinates.
    """

    def __init__(
        self,
        reference: Volume,
        image: Volume | None,
        colours: Mapping[int, str],
        members: Members | None = None,
        together: Sequence[Volume] = (),
        planes: Sequence[_Plane] = _PLANES[::2],
    ) -> None:
        reference, together = reference.oriented("ILP"), [mask.oriented("ILP") for mask in together]
        self._planes, self._colours, self._spacing = planes, colours, reference.spacing
        self._shapes = {label: list((members or {}).get(label, [label])) for label in colours}
        self._box = box = _zoom([*together, reference], self._shapes)
        self._drawn = drawn = reference.array[box]
        self._grey = image.oriented("ILP").array[box] if image else np.zeros(drawn.shape, np.uint8)
        self._window = display_window(image.array, self._grey) if image else (0.0, 1.0)
        self._cuts = _telling_slices([mask.array[box] for mask in together] or [drawn], drawn, self._shapes)
        voxel = [(side.start or 0) + cut for side, cut in zip(box, self._cuts, strict=True)]
        self.position = reference.affine[:3] @ [*voxel, 1] * [-1, -1, 1]
        self.size_mm = np.multiply(drawn.shape, self._spacing)
        self.aspects = [float(self.size_mm[plane.down] / self.size_mm[plane.across]) for plane in planes]

    def draw(self, panels: Sequence[Axes], prediction: Volume) -> None:
        """Draw a prediction on the reference's grid into a panel for each slice."""
        arrays = self._grey, prediction.oriented("ILP").array[self._box], self._drawn
        for panel, plane in zip(panels, self._planes, strict=True):
            grey, predicted, drawn = (plane.section(array, self._cuts) for array in arrays)
            across, down = self.size_mm[plane.across], self.size_mm[plane.down]
            low, high = self._window
            panel.imshow(grey, "gray", vmin=low, vmax=high, extent=(0, across, down, 0), interpolation="bilinear")
            steps = self._spacing[plane.down], self._spacing[plane.across]
            _contours(panel, predicted, drawn, steps, self._colours, self._shapes)
            panel.set(xlim=(0, across), ylim=(down, 0))
            panel.set_axis_off()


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
    slices = SharedSlices(reference, image, colours, members, together or [prediction], _PLANES)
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


def draw_views(views: Sequence[View], colours: Sequence[Mapping[int, str]], members: Members) -> list[bytes]:
    """A PNG of each set's view of one case, all on the same slices and with the scan of any that has it."""
    base = next((view for view in views if view.image), views[0])
    if any(view.reference.offset_in(base.reference) is None for view in views):  # one was repaired onto another grid
        return [
            as_png(overlay_figure(view.prediction, view.reference, view.image, shown, members))
            for view, shown in zip(views, colours, strict=True)
        ]
    grid = base.image or union_grid(base.reference, [view.reference for view in views], Path("a prediction"))
    together = [view.prediction.boxed(grid) for view in views]
    return [
        as_png(overlay_figure(prediction, view.reference.boxed(grid), base.image, shown, members, together))
        for prediction, view, shown in zip(together, views, colours, strict=True)
    ]


def _zoom(masks: Sequence[Volume], shapes: Mapping[int, list[int]]) -> Box:
    shown = {value for values in shapes.values() for value in values}
    boxes = [box for side in masks for value, box in organ_boxes(side.array).items() if value in shown]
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
    sides, drawn_boxes = [(mask, organ_boxes(mask)) for mask in predictions], organ_boxes(drawn)
    for (predicted, predicted_boxes), values in itertools.product(sides, shapes.values()):
        boxes = [side[value] for side in (predicted_boxes, drawn_boxes) for value in values if value in side]
        if not boxes:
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
        members = set(shapes[label])
        # Stacked tints would match no colour of the legend, so a region is tinted only where none lies inside it.
        uncovered = members.difference(*(values for values in shapes.values() if set(values) < members))
        if shape := _cut_out(_union(drawn, list(uncovered)), steps):
            panel.contourf(*shape, levels=[0.5, 1.5], colors=[colour], alpha=0.4, antialiased=True)
        if shape := _cut_out(_union(predicted, shapes[label]), steps):
            depth = sum(members < set(values) for values in shapes.values())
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
