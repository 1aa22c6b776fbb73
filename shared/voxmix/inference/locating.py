"""Where in a prepared scan the organs can be: the box round the body, and the box that a locator finds."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..errors import VoxmixError
from ..image.pieces import find_pieces
from ..image.volume import Box, bounding_box, union
from ..nets.locator import Locator
from ..transforms.plan import Plan
from ..util.weights import load_tensors, save_tensors

LOCATOR_FORMAT = 1
#: A piece of an organ reaches as far as its cells are ``LIKELY``, and counts if one of them is ``SURE``.
LIKELY, SURE = 0.5, 0.8
MARGIN_MM, MARGIN_VOXELS = 6.0, 4
#: Below the values of lung, and above the noise of air.
AIR_HU = -850


def save_locator(path: Path, locator: Locator) -> None:
    weights = {name: tensor.cpu() for name, tensor in locator.state_dict().items()}
    save_tensors(path, {"format": LOCATOR_FORMAT, "weights": weights})


def load_locator(path: Path, plan: Plan) -> Locator:
    content, locator = load_tensors(path), Locator(plan.in_channels, len(plan.label_values))
    if content.get("format") != LOCATOR_FORMAT:
        raise VoxmixError(f"{path}: is not in format {LOCATOR_FORMAT}, the one this voxmix reads. Upgrade voxmix.")
    try:
        locator.load_state_dict(content["weights"])
    except (RuntimeError, KeyError) as error:
        raise VoxmixError(f"{path}: does not fit this bundle. Restore it, or pass --search body.") from error
    return locator.eval()


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, side) for side in shape)


def with_margin(box: Box, shape: Sequence[int], spacing: Sequence[float]) -> Box:
    margins = [max(math.ceil(MARGIN_MM / mm), MARGIN_VOXELS) for mm in spacing]
    axes = zip(box, margins, shape, strict=True)
    return tuple(slice(max(part.start - margin, 0), min(part.stop + margin, side)) for part, margin, side in axes)


def body_box(image: Tensor, plan: Plan) -> Box:
    """The box round all that is not air in a prepared (channels, d, h, w) image. Only CT shows what air is."""
    shape = image.shape[1:]
    for channel, window in zip(image, plan.intensity, strict=True):
        # A window that starts above air would show fat, or lung, as air too.
        if window and window["low"] < 0:
            air = (max(window["low"], AIR_HU) + 1 - window["mean"]) / window["std"]
            if box := bounding_box((channel > air).cpu().numpy()):
                return with_margin(box, shape, plan.spacing)
    return whole(shape)


@torch.no_grad()
def locate(locator: Locator, image: Tensor, plan: Plan) -> np.ndarray:
    """For a prepared (channels, d, h, w) image, the probability of each organ in each of the locator's cells."""
    logits = locator.to(image.device).eval()(locator.shrink(image, plan.spacing)[None])[0]
    return logits.float().sigmoid().cpu().numpy()


def located_boxes(cells: np.ndarray | Sequence[np.ndarray], shape: Sequence[int], plan: Plan) -> list[Box]:
    """Boxes in an image of ``shape`` round all that :func:`locate` is sure of; none if it lacks an organ.

    The first holds the organs. A small outlying piece of an organ that is usually one has a box of its own, because
    stretching the first to it could cost many windows.
    """
    main: list[Box] = []
    outlying: list[Box] = []
    for value, organ in zip(plan.label_values, cells, strict=True):
        pieces = find_pieces(organ > LIKELY)[0]
        if not (sure := np.unique(pieces[organ > SURE])).size:
            return []
        boxes, masses = ndimage.find_objects(pieces), ndimage.sum_labels(organ.astype(np.float32), pieces, sure)
        for piece, mass in zip(sure, masses, strict=True):
            (outlying if value in plan.single_piece and mass < 0.1 * masses.max() else main).append(boxes[piece - 1])
    return [_in_voxels(box, cells[0].shape, shape) for box in (union(main), *outlying)]


def _in_voxels(box: Box, grid: Sequence[int], shape: Sequence[int]) -> Box:
    axes = zip(box, grid, shape, strict=True)
    return tuple(slice(part.start * side // cells, -(-part.stop * side // cells)) for part, cells, side in axes)
