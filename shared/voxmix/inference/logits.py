"""nnU-Net's way from windows to a mask: it averages and resamples logits, and only then decides.

Between the steps a scan still has probabilities, as every transform expects. They are made so that the logits can be
had back, up to a term that all classes of a voxel share. ``painted`` is empty for a model of classes. For one of
regions it has the class of each map: nnU-Net paints those in turn, wherever a map's logit is above 0.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..image.resample import apply_matrices
from ..image.top_k import Scores, TopK, blocks
from ..image.volume import Box, Volume, reorient
from ..transforms.plan import Plan
from ..transforms.prepare import Trace, matrices_between, slice_axis, target_spacing
from .locating import SURE, whole

_TINY = 1e-37
#: A class that is less likely than this in all of a block is not resampled there.
_NEGLIGIBLE = 1e-7


def by_class(logits: Tensor, painted: Sequence[int], classes: int) -> Tensor:
    """A batch's logits with a channel for each class. The background of regions has 0."""
    if not painted:
        return logits.float()
    spread = logits.new_full((len(logits), classes, *logits.shape[2:]), math.log(_TINY), dtype=torch.float32)
    spread[:, 0], spread[:, list(painted)] = 0, logits.float()
    return spread


def as_probabilities_(logits: Tensor, painted: Sequence[int] = ()) -> Tensor:
    """Turn a batch of :func:`by_class` into probabilities, in place. A region loses what is painted over it."""
    if not painted:
        logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=math.log(_TINY)).exp_()
        return logits.div_(logits.sum(1, keepdim=True))
    logits[:, [index for index in range(logits.shape[1]) if index not in painted]] = 0
    rest = logits[:, 0].fill_(1)
    for index in reversed(painted):
        outside = (-logits[:, index]).sigmoid_()
        logits[:, index].sigmoid_().mul_(rest)
        rest.mul_(outside)
    return logits


def logits_in(scores: Scores, box: Box, painted: Sequence[int] = ()) -> np.ndarray:
    """The reverse of :func:`as_probabilities_`, for a box of one scan."""
    block = scores[:, *box]
    # What is left of 1 for the classes that a voxel does not keep is mostly rounding.
    floor = np.maximum(scores.probabilities[-1][box] / scores.count, _TINY) if isinstance(scores, TopK) else _TINY
    logits, below = np.log(np.maximum(block, floor)), block[0]
    for index in painted:
        logits[index] -= np.log(np.maximum(below, _TINY))
        below = below + block[index]
    if painted:
        logits[0] = 0
    return logits


def mixed(mean: Scores, count: int, theirs: Scores, box: Box, painted: Sequence[int]) -> np.ndarray:
    """In ``box``, the probabilities of the mean logits of ``count`` folds and one more."""
    logits = (logits_in(mean, box, painted) * count + logits_in(theirs, box, painted)) / (count + 1)
    return as_probabilities_(torch.from_numpy(logits)[None], painted)[0].numpy()


def restore_from_logits(scores: Scores, trace: Trace, plan: Plan) -> tuple[Volume, np.ndarray]:
    """The mask on the scan's grid, and where the network is sure of its organs. Blocks without any are passed over."""
    values, painted = [0, *plan.label_values], plan.painted or ()
    mask, sure = np.zeros(trace.shape, np.min_scalar_type(max(values))), np.zeros(trace.shape, bool)
    matrices = _way_back(scores, trace, plan)
    for target, source, cut in blocks(matrices, whole(trace.box_shape)):
        if not _organs(scores, source).any():
            continue
        logits, region = logits_in(scores, source, painted), mask[trace.box][target]
        strongest = apply_matrices(logits[0], cut)
        for index in painted or 1 + np.flatnonzero(logits[1:].max(axis=(1, 2, 3)) > math.log(_NEGLIGIBLE)):
            resampled = apply_matrices(logits[index], cut)
            region[resampled > (0 if painted else strongest)] = values[index]
            strongest = np.maximum(strongest, resampled)
        sure[trace.box][target] = strongest > math.log(SURE / (1 - SURE) if painted else SURE)
    mask, sure = (reorient(array, trace.axes, trace.scan_axes) for array in (mask, sure))
    return Volume(mask, trace.affine, trace.header), sure


def probabilities_from_logits(scores: Scores, trace: Trace, plan: Plan) -> np.ndarray:
    """Each class's probability (classes, x, y, z) on the scan's grid."""
    restored, painted = np.zeros((scores.shape[0], *trace.shape), np.float32), plan.painted or ()
    restored[0] = 1
    inside, matrices = restored[:, *trace.box], _way_back(scores, trace, plan)
    for channel, logits in zip(inside, logits_in(scores, whole(scores.shape[1:]), painted), strict=True):
        channel[:] = apply_matrices(logits, matrices)
    as_probabilities_(torch.from_numpy(inside)[None], painted)
    return reorient(restored, trace.axes, trace.scan_axes)


def _organs(scores: Scores, box: Box) -> np.ndarray:
    """Where the background wins at every neighbour, it wins between them."""
    if isinstance(scores, TopK):
        return scores.classes[0][box] > 0
    return scores[1:, *box].max(axis=0) > scores[0][box]


def _way_back(scores: Scores, trace: Trace, plan: Plan) -> list[np.ndarray]:
    if trace.zoomed:  # TotalSegmentator gives each voxel the label of the nearest zoomed one
        matrices = _way_back(scores, trace.zoomed, plan)
        return [matrix[planes] for matrix, planes in zip(matrices, trace.nearest, strict=True)]
    apart = slice_axis(target_spacing(plan, trace.spacing), trace.spacing, plan.nnunet["separate_z"])
    return matrices_between(scores.shape[1:], trace.box_shape, 1, apart, plan.nnunet["order_z"])
