"""Warnings that need no ground truth: a scan unlike the training scans, and organs unlike the training organs.

``training`` is the ``data`` of a bundle's record. A check whose range it lacks is left out, and without its
``faces_reached`` every organ at the edge of the scan gets a warning.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..dataset.channels import MOST_SUV
from ..dataset.survey import Survey, sided_axes
from ..image.formats import NO_ORIENTATION
from ..image.pieces import DIRECTIONS, faces_reached, find_pieces, sizeable, widest_gap
from ..image.volume import Box, Volume, bounding_box, organ_boxes
from ..transforms.plan import Plan
from ..util.names import modality_of

#: The factors by which a voxel's side and an organ's volume may pass the training range.
SPACING_MARGIN, VOLUME_MARGIN = 1.25, 1.1
#: A gap between an organ's pieces may be so many times the usual one, and so many mm more.
GAP_MARGIN, GAP_MARGIN_MM = 1.5, 20
#: The usual gap of a label that may come in pieces, where the record does not say: that between a pair of organs.
_PAIR_GAP_MM = 80
_AIR_HU = -800


def volume_ranges(surveys: Sequence[Survey]) -> dict[str, list[float]]:
    """The least and greatest volume in ml of each label value, over the cases that have it."""
    if any(survey.ignored for survey in surveys):  # part of an organ tells nothing of its volume
        return {}
    volumes = defaultdict(list)
    for survey in surveys:
        for organ in survey.organs:
            volumes[organ.value].append(organ.voxels * math.prod(survey.spacing) / 1000)
    return {str(value): [float(f"{end(found):.4g}") for end in (min, max)] for value, found in sorted(volumes.items())}


def usual_faces(surveys: Sequence[Survey]) -> dict[str, str]:
    """For each label value, the directions in which it reaches the edge of the scan in half the cases or more."""
    cases = defaultdict(list)
    for survey in surveys:
        for organ in survey.organs:
            cases[organ.value].append(organ.faces)
    return {
        str(value): "".join(face for face in DIRECTIONS if 2 * "".join(faces).count(face) >= len(faces))
        for value, faces in sorted(cases.items())
    }


def usual_gaps(surveys: Sequence[Survey]) -> dict[str, float]:
    """For each label value, the gap in mm between its pieces that nine cases in ten stay within."""
    if any(survey.ignored for survey in surveys):
        return {}
    gaps = defaultdict(list)
    for survey in surveys:
        for organ in survey.organs:
            gaps[organ.value].append(organ.gap)
    return {str(value): round(float(np.percentile(cases, 90)), 1) for value, cases in sorted(gaps.items())}


def needs_orientation(labels: Mapping[int, str], surveys: Sequence[Survey]) -> bool:
    """Whether the organs have laterality, and the model learnt it from headers that all tell left from right."""
    guessed = any(NO_ORIENTATION in warning for survey in surveys for warning in survey.warnings)
    return not guessed and "left-right" in sided_axes(labels, surveys)


def scan_warnings(
    scan: Volume, plan: Plan, training: Mapping[str, Any], modalities: Sequence[str] = (), grid: Volume | None = None
) -> list[str]:
    """How a (channels, x, y, z) scan differs from the training scans.

    ``modalities`` are those of its DICOM series, and ``grid`` is that of the one whose grid the training scans had.
    """
    warnings = []
    for index, (name, window, suv) in enumerate(zip(plan.channels, plan.intensity, plan.takes_suv, strict=True)):
        channel, modality, trained_on = scan.array[index], modalities[index] if modalities else None, modality_of(name)
        lowest, highest, sample = channel.min(), channel.max(), channel[::4, ::4, ::4]
        subject = f"its channel {index} ({name}) " if plan.in_channels > 1 else ""
        # Models from nnU-Net call PET "CT" to get a fixed window, so beside a real CT that name tells nothing.
        is_alias = suv and modality == "PET" and plan.in_channels > 1
        if modality and trained_on and modality != trained_on and not is_alias:
            warnings.append(f"{subject}is {modality}, but the model was trained on {trained_on}.")
        elif window and (lowest >= window["high"] or highest <= window["low"]):
            warnings.append(
                f"{subject}has values from {lowest:.4g} to {highest:.4g}, wholly outside the model's range of "
                f"{window['low']:.4g} to {window['high']:.4g}, so the model sees nothing of it. Check its units."
            )
        elif window and window["low"] < 0 <= lowest:
            warnings.append(f"{subject}has no negative value, but the model was trained on CT in Hounsfield units.")
        elif suv and lowest > _AIR_HU and "PET" in (trained_on, modality) and np.mean(sample > MOST_SUV) > 0.01:
            warnings.append(
                f"{subject}has values up to {highest:.4g}, far outside the model's range, which is in SUV. "
                "Check its units."
            )
        elif not modality and trained_on in ("MR", "PET") and np.mean(sample <= _AIR_HU) > 0.01:
            warnings.append(f"{subject}has the values of air in a CT, but the model was trained on {trained_on}.")

    grid = grid or scan
    spacing, upright = grid.oriented(plan.axes).spacing, np.array(grid.oriented("SAR").spacing)
    if max(np.divide(spacing, plan.spacing)) > 3:
        warnings.append(
            f"its voxels of {_sides(spacing)} mm are far coarser than the model's {_sides(plan.spacing)} mm."
        )
    elif "spacing_range" in training:
        low, high = np.array(training["spacing_range"])
        if (upright < low / SPACING_MARGIN).any() or (upright > high * SPACING_MARGIN).any():
            warnings.append(
                f"its voxels of {_sides(upright)} mm are outside the training range of "
                f"{_sides(low)} to {_sides(high)} mm."
            )
    return warnings


def mask_warnings(mask: Volume, scan: Volume, plan: Plan, training: Mapping[str, Any]) -> list[str]:
    """What is unusual about the organs of a 3D label map on the grid of ``scan``."""
    mask, scan = mask.oriented(plan.axes), scan.oriented(plan.axes)  # the order in which the mask lies in the memory
    boxes, ranges = organ_boxes(mask.array), training.get("volume_range_ml", {})
    warnings, samples = [], []
    for value, name in plan.labels.items():
        if value not in boxes:
            warnings.append(f"{name} was not found.")
            continue
        inside = mask.array[boxes[value]] == value
        pieces, sizes = find_pieces(inside)
        if value in plan.single_piece and (share := sizes.max() / sizes.sum()) < 0.95:
            warnings.append(
                f"{name} is in {len(sizes) - 1} pieces, the largest {share:.0%} of it; in training it was one."
            )
        usual_gap = training.get("gap_mm", {}).get(str(value), 0 if value in plan.single_piece else _PAIR_GAP_MM)
        if (gap := widest_gap(inside, mask.spacing)) > GAP_MARGIN * usual_gap + GAP_MARGIN_MM:
            warnings.append(f"{name} has a gap of {gap:.0f} mm between its pieces. Check that they all belong to it.")
        usual = training.get("faces_reached", {}).get(str(value), "")
        if cut := [face for face in _faces(mask, boxes[value], pieces, sizes) if face not in usual]:
            sides = ", ".join(side for face, side in DIRECTIONS.items() if face in cut)
            warnings.append(f"{name} reaches the edge of the scan ({sides}), so part of it may be missing.")
        volume, (low, high) = sizes.sum() * mask.voxel_ml, ranges.get(str(value), (0, math.inf))
        if not low / VOLUME_MARGIN <= volume <= high * VOLUME_MARGIN:
            warnings.append(f"{name} is {volume:.4g} ml, outside the training range of {low:g} to {high:g} ml.")
        if scan.shape == mask.shape:  # a user's own transform may have changed the mask's grid
            samples.append(scan.array[(slice(None), *boxes[value])][:, inside])
    inside_organs = np.concatenate(samples, axis=1) if samples else ()
    for values, window, name in zip(inside_organs, plan.intensity, plan.channels, strict=False):
        unit = " HU" if modality_of(name) == "CT" else f" in {name}"
        # The window holds 99% of the training organs' voxels.
        if window and (outside := np.mean((values < window["low"]) | (values > window["high"]))) > 0.2:
            warnings.append(
                f"{outside:.0%} of the organs' voxels are outside the training range of {window['low']:.0f} to "
                f"{window['high']:.0f}{unit}, as with contrast, metal or another calibration."
            )
    return warnings


def _faces(mask: Volume, box: Box, pieces: np.ndarray, sizes: np.ndarray) -> str:
    """The faces of the scan that an organ reaches with more than a speck. Its ``pieces`` lie in ``box``."""
    if not faces_reached(box, mask.shape, mask.axes):
        return ""
    inner = zip(box, bounding_box(sizeable(sizes, mask.voxel_ml)[pieces]) or (), strict=True)
    box = tuple(slice(outer.start + part.start, outer.start + part.stop) for outer, part in inner)
    return faces_reached(box, mask.shape, mask.axes)


def _sides(spacing: Iterable[float]) -> str:
    return "×".join(f"{side:.3g}" for side in spacing)
