"""Dictionary transforms from class probabilities to a mask file."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from monai.transforms import MapTransform, SaveImaged
from scipy import ndimage

from ..data.plan import Plan
from ..data.prepare import Trace
from ..data.resample import apply_matrices, axis_matrices
from ..data.volume import Volume, bounding_box, reorient
from ..errors import VoxmixError
from ..nets.regions import class_probabilities
from .background import OneBehind
from .preprocess import as_tensor, as_volume
from .saving import mask_path, save_mask


def restore_mask(probabilities: np.ndarray, trace: Trace, label_values: Sequence[int]) -> Volume:
    """Resample probabilities linearly to the scan's grid and take the arg-max, one class at a time.

    Only the box round the organs is resampled: where the background wins at every neighbour, it wins between them.
    """
    mask = np.zeros(trace.shape, np.uint8 if max(label_values) < 256 else np.uint16)
    if box := bounding_box(probabilities[1:].max(axis=0) > probabilities[0]):
        matrices = axis_matrices(probabilities.shape[1:], trace.box_shape, trace.spacing, order=1)
        rows = [np.flatnonzero(matrix[:, part].any(axis=1)) for matrix, part in zip(matrices, box, strict=True)]
        if all(reached.size for reached in rows):
            target = tuple(slice(reached[0], reached[-1] + 1) for reached in rows)
            used = [np.flatnonzero(matrix[part].any(axis=0)) for matrix, part in zip(matrices, target, strict=True)]
            source = tuple(slice(columns[0], columns[-1] + 1) for columns in used)
            cut = [matrix[parts] for matrix, parts in zip(matrices, zip(target, source, strict=True), strict=True)]
            region, strongest = mask[trace.box][target], apply_matrices(probabilities[0][source], cut)
            for value, channel in zip(label_values, probabilities[1:], strict=True):
                score = apply_matrices(channel[source], cut)
                region[score > strongest] = value
                strongest = np.maximum(strongest, score)
    return Volume(reorient(mask, trace.axes, trace.scan_axes), trace.affine, trace.header)


def restore_probabilities(scores: np.ndarray, trace: Trace, plan: Plan) -> np.ndarray:
    """Each class's probability (classes, x, y, z) on the scan's grid, the background first. They add up to one."""
    restored = np.zeros((len(scores), *trace.shape), np.float32)
    restored[0] = 1
    matrices = axis_matrices(scores.shape[1:], trace.box_shape, trace.spacing, order=1)
    for channel, own in zip(restored, class_probabilities(scores, plan.region_classes), strict=True):
        channel[trace.box] = apply_matrices(own, matrices).clip(0, 1)
    return reorient(restored, trace.axes, trace.scan_axes)


class ToScanGridd(MapTransform):
    """Turn the probabilities in ``pred`` into label values (1, x, y, z) with exactly the scan's shape and affine.

    An item whose ``keep_probabilities`` is true also gets its ``probabilities`` on that grid.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__("pred")
        self.plan = plan

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        probabilities = np.asarray(data["pred"].detach().cpu())
        if not np.isfinite(probabilities.sum()):
            name = data.get("paths", ["the scan"])[0]
            raise VoxmixError(
                f"{name}: the network's output is not finite. Check the scan's values, or pass --amp False."
            )
        mask = restore_mask(probabilities, data["trace"], self.plan.label_values)
        if data.get("keep_probabilities"):
            data = {**data, "probabilities": restore_probabilities(probabilities, data["trace"], self.plan)}
        return {**data, "pred": as_tensor(Volume(mask.array[None], mask.affine, mask.header))}


class KeepLargestd(MapTransform):
    """Keep only the largest connected piece of organs in the mask ``pred``.

    Args:
        organs: true for all, false for none, or ``"auto"`` for those that were one piece in the training cases.
    """

    def __init__(self, plan: Plan, organs: bool | str) -> None:
        super().__init__("pred")
        self.values = plan.single_piece if organs == "auto" else plan.label_values if organs is True else ()
        self.together = bool(plan.regions)  # removing a piece of an inner region would leave a hole in the outer one

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not self.values:
            return dict(data)
        pred = data["pred"].clone()
        mask = as_volume(pred)
        turned = reorient(mask.array[0], mask.axes, "SAR")  # so that a tie does not depend on the file's axis order
        organs = (turned > 0).view(np.uint8) if self.together else turned
        for value, box in enumerate(ndimage.find_objects(organs), start=1):
            if box and value in self.values:
                pieces = ndimage.label(organs[box] == value, np.ones((3, 3, 3)))[0]
                turned[box][(pieces > 0) & (pieces != np.bincount(pieces[pieces > 0]).argmax())] = 0
        return {**data, "pred": pred}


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
