"""Dictionary transforms from class probabilities to a mask file."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from monai.transforms import MapTransform, SaveImaged
from scipy import ndimage

from ..dataset.description import joined
from ..dataset.label_words import has_lesion_name
from ..errors import VoxmixError
from ..image.pieces import find_pieces, sizeable
from ..image.resample import apply_matrices, axis_matrices
from ..image.top_k import BLOCK, Scores, TopK, blocks, on_host
from ..image.volume import Box, Volume, bounding_box, organ_boxes, reorient, union
from ..nets.outputs import class_probabilities
from ..review.confidence import Uncertainty
from ..transforms.plan import Plan
from ..transforms.prepare import Trace
from .focus import stated_organs
from .locating import SURE
from .logits import probabilities_from_logits, restore_from_logits
from .preprocess import as_tensor, as_volume, warned
from .saving import OneBehind, mask_path, save_mask
from .windows import with_findings

#: An organ's piece is a stray if it has less than this share of the largest one's size, or of the surest large one's
#: sureness. Where organs form one body, a piece that is apart from that body counts for the same share of both.
_LARGE_SHARE = 0.25
#: A piece is no stray either if it goes on from the largest, upwards or downwards, after a gap of no more than this.
_GAP_MM = 20


def restore_mask(scores: Scores, trace: Trace, label_values: Sequence[int]) -> tuple[Volume, np.ndarray]:
    """The mask on the scan's grid, from linearly resampled probabilities, and where the network is sure of its organs.

    Only the box round the organs is resampled: where the background wins at every neighbour, it wins between them.
    """
    mask, sure = np.zeros(trace.shape, np.uint8 if max(label_values) < 256 else np.uint16), np.zeros(trace.shape, bool)
    top_k = isinstance(scores, TopK)
    organs = scores.classes[0] > 0 if isinstance(scores, TopK) else scores[1:].max(axis=0) > scores[0]
    if box := bounding_box(organs):
        matrices = axis_matrices(scores.shape[1:], trace.box_shape, trace.spacing, order=1)
        rows = [np.flatnonzero(matrix[:, part].any(axis=1)) for matrix, part in zip(matrices, box, strict=True)]
        within = tuple(slice(reached[0], reached[-1] + 1) if reached.size else slice(0, 0) for reached in rows)
        for target, source, cut in blocks(matrices, within, BLOCK if top_k else 2 * BLOCK):
            if not organs[source].any():
                continue
            block = scores[:, *source]
            region, strongest = mask[trace.box][target], apply_matrices(block[0], cut)
            # The nearest of a voxel's eight neighbours gives its own class at least this, so no weaker one can win.
            floor = block.max(axis=0).min() / 8 if top_k else -math.inf
            for value, channel in zip(label_values, block[1:], strict=True):
                if channel.max() >= floor and (channel > block[0]).any():
                    score = apply_matrices(channel, cut)
                    region[score > strongest] = value
                    strongest = np.maximum(strongest, score)
            sure[trace.box][target] = strongest > SURE
    mask, sure = (reorient(array, trace.axes, trace.scan_axes) for array in (mask, sure))
    return Volume(mask, trace.affine, trace.header), sure


def _add_located(sure: np.ndarray, mask: Volume, cells: np.ndarray, trace: Trace, plan: Plan) -> None:
    """Mark in ``sure`` each voxel of ``mask`` that lies in one of its own organ's ``cells``."""
    values, marks = (reorient(array, trace.scan_axes, trace.axes)[trace.box] for array in (mask.array, sure))
    for value, box in organ_boxes(values).items():
        organ_cells = cells[plan.classes([value])[0] - 1]
        sides = zip(box, organ_cells.shape, values.shape, strict=True)
        at = np.ix_(*((2 * np.arange(part.start, part.stop) + 1) * count // (2 * side) for part, count, side in sides))
        marks[box] |= organ_cells[at] & (values[box] == value)


def restore_probabilities(scores: np.ndarray, trace: Trace, plan: Plan) -> np.ndarray:
    """Each class's probability (classes, x, y, z) on the scan's grid, the background first. They add up to one."""
    if plan.logits:
        return probabilities_from_logits(scores, trace, plan)
    restored = np.zeros((len(scores), *trace.shape), np.float32)
    restored[0] = 1
    matrices = axis_matrices(scores.shape[1:], trace.box_shape, trace.spacing, order=1)
    for channel, coarse in zip(restored, class_probabilities(scores, plan.region_classes), strict=True):
        channel[trace.box] = apply_matrices(coarse, matrices).clip(0, 1)
    return reorient(restored, trace.axes, trace.scan_axes)


class ToScanGridd(MapTransform):
    """Turn the probabilities in ``pred`` into label values (1, x, y, z) with exactly the scan's shape and affine.

    It adds ``sure``, which marks the voxels that the network is sure of, or the locator by the item's ``sure_cells``.
    An item whose ``keep_probabilities`` is true also gets its ``probabilities`` on that grid. It warns of the
    organs in the item's ``cut_off``, and keeps the ``uncertainty`` that their confidence is measured from.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__("pred")
        self.plan = replace(plan, regions={}) if plan.logits else plan  # whose scores are those of classes

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        data, scores = with_findings(data), on_host(data["pred"])
        if not np.isfinite((scores.probabilities if isinstance(scores, TopK) else scores).sum()):
            name = data.get("paths", ["the scan"])[0]
            raise VoxmixError(
                f"{name}: the network's output is not finite. Check the scan's values, or pass --amp False."
            )
        if self.plan.logits:
            mask, sure = restore_from_logits(scores, data["trace"], self.plan)
        else:
            mask, sure = restore_mask(scores, data["trace"], self.plan.label_values)
        data = {**data, "uncertainty": Uncertainty.of(scores, self.plan, data["trace"], self.plan.region_classes)}
        if "sure_cells" in data:
            _add_located(sure, mask, data["sure_cells"], data["trace"], self.plan)
        if cut := data.get("cut_off"):
            advice = "To look beyond it, set search to body."
            data = warned(data, [f"a stray piece of {', '.join(cut)} reaches the edge of the searched box. {advice}"])
        if not self.plan.regions:  # whose scores are not probabilities
            data = {**data, "sure": sure}
        if data.get("keep_probabilities"):
            data = {**data, "probabilities": restore_probabilities(scores[:, :], data["trace"], self.plan)}
        return {**data, "pred": as_tensor(Volume(mask.array[None], mask.affine, mask.header))}


class KeepLargestd(MapTransform):
    """Remove pieces of labels from the mask ``pred``, and warn of the volume removed.

    Args:
        organs: true keeps only the largest connected piece of each label, and false keeps everything. ``"auto"``
            removes the stray pieces of the plan's organs. From other labels that were one piece in the training cases
            it removes specks, and pieces without a ``sure`` voxel. ``"doubtful"`` removes those from every label.
            ``"liver=True,tumour=False"`` decides for the labels that it names, and is ``"auto"`` for the rest.
            For a model from nnU-Net, ``"auto"`` is the post-processing that came with it, except that labels with a
            lesion's name keep their sizeable pieces.
    """

    def __init__(self, plan: Plan, organs: bool | str) -> None:
        super().__init__("pred")
        stated = stated_organs(plan, organs)
        choice = "auto" if stated else organs
        self.bodies = plan.organs if choice in ("auto", "doubtful") else ()
        usual = set(plan.single_piece if choice == "auto" else plan.label_values if choice else ()).union(*self.bodies)
        self.cleaned = {value for value in plan.label_values if stated.get(value, value in usual)}
        self.one_piece = self.cleaned & stated.keys() if isinstance(choice, str) else self.cleaned
        self.groups = joined(plan.regions)  # removing a piece of an inner region would leave a hole in the outer one
        steps = plan.clean_up if choice == "auto" else ()
        self.steps, self.labels = [step for step in steps if stated.keys().isdisjoint(step)], plan.labels
        self.lesions = [value for value, name in plan.labels.items() if has_lesion_name(name)]

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not (self.cleaned or self.steps):
            return dict(data)
        pred = data["pred"].clone()
        mask = as_volume(pred)
        # Without ``sure``, or after a user's transform has changed the grid, no piece is known to be doubtful.
        is_known = np.shape(data.get("sure", ())) == mask.shape
        sure = data["sure"] if is_known else np.broadcast_to(True, mask.shape)
        # Turned, so that a tie does not depend on the file's axis order.
        turned, sure = (reorient(array, mask.axes, "SAR") for array in (mask.array[0], sure))
        focus = data.get("focus")
        wanted, boxes = set(focus.values if focus else self.labels), organ_boxes(turned) if self.steps else {}
        removed = []
        # Organs that are joined only outside the located boxes would seem apart.
        for step in (values for values in self.steps if not (focus and focus.located) or wanted.issuperset(values)):
            present = [boxes[value] for value in step if value in boxes]
            gone = _keep_largest(turned[union(present)], step, self.lesions, mask.voxel_ml) if present else {}
            removed += [
                f"{gone[value] * mask.voxel_ml:.4g} ml of {self.labels[value]}" for value in gone if value in wanted
            ]
        if self.cleaned:
            sureness = partial(_sureness, data, turned.shape) if is_known else lambda box: sure[box]
            removed += self._clean(turned, sure, sureness, mask.oriented("SAR"), wanted)
        if removed:
            advice = "To keep everything, set largest_component to False."
            data = warned(data, [f"the clean-up removed {', '.join(removed)}. {advice}"])
        return {**data, "pred": pred}

    def _clean(
        self, mask: np.ndarray, sure: np.ndarray, sureness: Callable[[Box], np.ndarray], grid: Volume, wanted: set[int]
    ) -> list[str]:
        """Clean the ``wanted`` labels of ``mask`` in place. Returns a phrase for each that has lost something."""
        numbered = np.zeros(mask.shape, np.uint8) if self.groups else mask
        parts = {} if self.groups else {value: (name, {value}) for value, name in self.labels.items()}
        for number, (name, values) in enumerate(self.groups.items(), start=1):
            numbered[np.isin(mask, list(values))], parts[number] = number, (name, set(values))
        boxes = {number: box for number, box in enumerate(ndimage.find_objects(numbered), start=1) if box}
        attached, removed = _attached(mask, boxes, self.bodies), []
        for number, (name, values) in parts.items():
            if not ((box := boxes.get(number)) and values & wanted and values <= self.cleaned):
                continue
            pieces, sizes = find_pieces(inside := numbered[box] == number)
            kept, main = np.zeros(len(sizes), bool), sizes.argmax()
            if not values <= self.one_piece:
                kept[pieces[inside & sure[box]]] = True
                kept &= sizeable(sizes, grid.voxel_ml)
                if number in attached and len(sizes) > 2:
                    main, belongs = _belonging(pieces, sizes, attached[number], sureness(box), grid.spacing[0])
                    kept &= belongs
            kept[0] = kept[main] = True
            if (lost := sizes[~kept]).size:
                mask[box][inside] *= kept[pieces[inside]]
                count = f"{len(lost)} piece{'s' * (len(lost) > 1)}"
                removed.append(f"{lost.sum() * grid.voxel_ml:.4g} ml of {name} ({count})")
        return removed


def _attached(mask: np.ndarray, boxes: Mapping[int, Box], bodies: Sequence[Sequence[int]]) -> dict[int, np.ndarray]:
    """For each organ of ``bodies``, which voxels of its box belong to the largest piece of its body."""
    attached = {}
    for body in bodies:
        present = [value for value in body if value in boxes]
        if len(present) == 1:
            attached[present[0]] = mask[boxes[present[0]]] == present[0]
        elif present:
            outer = union([boxes[value] for value in present])
            pieces, sizes = find_pieces(np.isin(mask[outer], present))
            largest = np.zeros(mask.shape, bool)
            largest[outer] = pieces == sizes.argmax()
            attached |= {value: largest[boxes[value]] for value in present}
    return attached


def _sureness(item: Mapping[str, Any], shape: Sequence[int], box: Box) -> np.ndarray:
    """Each voxel's sureness in a box of the item's mask, which has this ``shape`` when it is turned to SAR."""
    axes, marked = item["trace"].axes, np.zeros(shape, bool)
    marked[box] = True
    return reorient(item["uncertainty"].sureness(bounding_box(reorient(marked, "SAR", axes))), axes, "SAR")


def _belonging(
    pieces: np.ndarray, sizes: np.ndarray, attached: np.ndarray, sureness: np.ndarray, slice_mm: float
) -> tuple[Any, np.ndarray]:
    """The number of an organ's main piece, and for each piece whether it is no stray. The first axis is superior."""
    shares = np.where(np.bincount(pieces[attached], minlength=len(sizes)) > 0, 1, _LARGE_SHARE)
    is_large = shares * sizes >= _LARGE_SHARE * (shares * sizes).max()
    weights = is_large * shares * np.bincount(pieces.ravel(), sureness.ravel())
    main = weights.argmax()
    in_line = ndimage.maximum_filter1d(pieces == main, 2 * round(_GAP_MM / slice_mm) + 3, axis=0)
    # The part of a piece that is within reach is held against the piece's cross-section.
    reached, seen = (_cross_sections(pieces * part, len(sizes)) for part in (in_line, True))
    return main, (weights >= _LARGE_SHARE * weights[main]) | (2 * reached > seen)


def _cross_sections(pieces: np.ndarray, count: int) -> np.ndarray:
    """The voxels of each piece in the slice that has most of them."""
    return np.max([np.bincount(plane.ravel(), minlength=count) for plane in pieces], axis=0)


def _keep_largest(mask: np.ndarray, values: Sequence[int], lesions: Sequence[int], voxel_ml: float) -> dict[int, int]:
    """Clear all but the largest piece of these labels together, any of its size, and sizeable ones of ``lesions``.

    Returns the voxels that each label has lost.
    """
    pieces, sizes = find_pieces(inside := np.isin(mask, values))
    lesion_sizes = np.bincount(pieces[inside & np.isin(mask, lesions)], minlength=len(sizes))
    kept = (sizes == sizes.max()) | sizeable(lesion_sizes, voxel_ml)
    stray = inside & ~kept[pieces]
    lost = np.unique(mask[stray], return_counts=True)
    mask[stray] = 0
    return dict(zip(*(array.tolist() for array in lost), strict=True))


class SaveImageAsMaskd(SaveImaged):
    """Write ``pred`` into ``output_dir``, with its warnings, in the item's ``format`` or else as ``<case>.nii.gz``.

    MONAI Deploy leaves it out by its name, and MONAI Label by its base class, of which it uses nothing else.
    """

    def __init__(self, output_dir: str | Path) -> None:
        MapTransform.__init__(self, "pred")
        self.output_dir = Path(output_dir)
        self.writer: OneBehind | None = None

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        mask = as_volume(data["pred"])
        item = {key: value for key, value in data.items() if key != "image"}
        save = partial(save_mask, self.output_dir, Volume(mask.array[0], mask.affine, mask.header), item)
        if self.writer:
            self.writer.start(save, item)
        else:
            save()
        return {**data, "pred_path": mask_path(self.output_dir, data["case"], data.get("format", "nifti"))}
