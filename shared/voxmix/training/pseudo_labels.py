"""The network's own masks of prepared scans, and whether they are sound enough to learn from."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage

from ..dataset.label_words import has_lesion_name
from ..dataset.survey import Survey, survey_organs
from ..image.pieces import find_pieces
from ..image.volume import Volume, axis_indices, bounding_box
from ..inference.postprocess import KeepLargestd, ToScanGridd
from ..inference.predictor import Predictor
from ..inference.preprocess import as_volume
from ..review.confidence import Uncertainty, measure_organs
from ..transforms.plan import Plan
from ..transforms.prepare import IGNORED, Trace, prepared_spacing
from ..util.console import silenced

#: A sound mask has at least this confidence, and no less than the median mask's by more than the margin.
LEAST_CONFIDENCE, _MARGIN = 0.6, 0.15
#: The factor by which an organ's volume may pass the range of the labelled cases.
_VOLUME_MARGIN = 3
#: A case with more than this share of its voxels ignored has scribbles, or labels on a few slices.
_SPARSE = 0.5


@dataclass(frozen=True)
class PseudoLabel:
    """Class numbers on the prepared grid. ``confidence`` estimates their mean Dice."""

    classes: np.ndarray
    confidence: float


@dataclass(frozen=True)
class Labeller:
    """Predicts prepared scans as the bundle will predict whole ones, but stays on their grid.

    Attributes:
        usual: the labels that every scan should show. One that is missing has no confidence.
        volumes: the range in ml of each label value, as text, in the labelled cases.
        spacing: that of the prepared scans, if it is not the plan's.
    """

    predictor: Predictor
    plan: Plan
    usual: Collection[int]
    volumes: Mapping[str, Sequence[float]]
    spacing: Sequence[float] = ()

    def for_scan(self, survey: Survey) -> "Labeller":
        """The labeller of one scan, which may have kept its own slices."""
        return replace(self, spacing=prepared_spacing(self.plan, self.plan.ordered(np.array(survey.spacing)).tolist()))

    def __call__(self, image: np.ndarray) -> PseudoLabel:
        plan, shape, trace = self.plan, image.shape[1:], self._trace(image.shape[1:])
        item = {"image": torch.from_numpy(image.astype(np.float32)), "trace": trace, "plan": plan}
        with silenced():
            done = KeepLargestd(plan, "auto")(ToScanGridd(plan)(self.predictor.infer(item)))
        mask = Volume(as_volume(done["pred"]).array[0], trace.affine)
        for value in {*plan.single_piece} & {value for body in plan.organs for value in body}:
            _keep_surest_piece(mask.array, value, done["uncertainty"])
        confidences = []
        for organ in measure_organs(mask, {**done, "scan": mask}):
            low, high = self.volumes.get(str(organ.label), (0, math.inf)) if not plan.regions else (0, math.inf)
            if organ.volume_ml or organ.label in self.usual:
                is_plausible = low / _VOLUME_MARGIN <= organ.volume_ml <= high * _VOLUME_MARGIN
                confidences.append((organ.confidence or 0) * (is_plausible or organ.label not in self.usual))
        classes = np.zeros(max(plan.label_values) + 1, np.uint8)
        classes[list(plan.label_values)] = range(1, plan.class_count)
        return PseudoLabel(classes[mask.array].reshape(shape), float(np.mean(confidences or [0])))

    def surveyed(self, survey: Survey, classes: np.ndarray) -> Survey:
        """A scan's survey, as if these classes had been drawn. A voxel that is still open counts as background."""
        values = np.zeros(IGNORED + 1, np.uint16)
        values[1 : self.plan.class_count] = self.plan.label_values
        mask = Volume(values[classes], self._trace(classes.shape).affine).oriented("SAR")
        return replace(survey, organs=survey_organs(mask), shape=mask.shape, spacing=mask.spacing, ignored=0.0)

    def _trace(self, shape: Sequence[int]) -> Trace:
        """That of a scan which lies on the prepared grid already."""
        axes, spacing, affine = self.plan.axes, self.spacing or self.plan.spacing, np.diag([0.0, 0, 0, 1])
        for axis, world in enumerate(axis_indices(axes, "RAS")):
            affine[world, axis] = spacing[axis] if axes[axis] in "RAS" else -spacing[axis]
        return Trace(affine, None, axes, axes, shape, spacing, tuple(slice(0, side) for side in shape))

    def filled(self, drawn: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The ``drawn`` classes, with the ``predicted`` ones where nothing was drawn.

        Scribbles mark each organ, so there a predicted piece without one is background. Thick slices are scribbled on
        one by one, so each that has a scribble is judged by itself.
        """
        is_open = drawn == IGNORED
        filled = np.where(is_open, predicted, drawn)
        if is_open.mean() > _SPARSE:
            self._remove_unmarked(filled, drawn, absent=IGNORED)
            for at in np.flatnonzero(~is_open.all(axis=(1, 2))) if self.plan.own_slices else ():
                self._remove_unmarked(filled[at], drawn[at], absent=0)
        return filled

    def _remove_unmarked(self, filled: np.ndarray, drawn: np.ndarray, absent: int) -> None:
        """An organ without any mark becomes ``absent``. A lesion may have been passed over, and stays open."""
        for number, box in enumerate(ndimage.find_objects(filled, len(self.plan.label_values)), start=1):
            if box:
                pieces, count = ndimage.label(inside := filled[box] == number)
                is_marked = np.bincount(pieces[drawn[box] == number], minlength=count + 1) > 0
                is_lesion = has_lesion_name(self.plan.label_names[number - 1])
                is_loose = inside & ~is_marked[pieces] & (drawn[box] == IGNORED)
                filled[box][is_loose] = IGNORED if is_lesion else 0 if is_marked.any() else absent


def _keep_surest_piece(mask: np.ndarray, value: int, uncertainty: Uncertainty) -> None:
    """Prediction leaves a sure second piece for a person to judge. Learning from it would make an error permanent."""
    if box := bounding_box(mask == value):
        pieces, sizes = find_pieces(inside := mask[box] == value)
        if len(sizes) > 2:
            sureness = np.bincount(pieces[inside], uncertainty.sureness(box)[inside])
            mask[box][inside & (pieces != sureness.argmax())] = 0


def are_sound(confidences: Sequence[float]) -> list[bool]:
    least = max(LEAST_CONFIDENCE, float(np.median(confidences or [0])) - _MARGIN)
    return [confidence >= least for confidence in confidences]
