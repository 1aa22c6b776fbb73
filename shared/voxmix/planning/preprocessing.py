"""Making the preprocessing plan, from the training cases alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..config.settings import Settings
from ..dataset.cases import DataSet
from ..dataset.channels import MOST_SUV, SUV
from ..dataset.description import Description, scaling_of
from ..dataset.survey import AXES, Survey, sided_axes
from ..dataset.tasks import task_regions
from ..errors import VoxmixError, some
from ..image.volume import axis_indices
from ..transforms.plan import Plan
from ..util.console import say
from ..util.names import modality_of, plain
from .label_kinds import whole_organs
from .request import Request, preset_values


def plan_for_cases(
    request: Request, settings: Settings, dataset: DataSet, surveys: Sequence[Survey], labels: Mapping[int, str]
) -> Plan:
    """The plan that the settings ask for on these training cases."""
    modality = {"unit": ["CT"], "nonzero": ["MR"]}.get(settings.normalise, []) if settings.task else []
    plan = make_plan(
        surveys,
        labels,
        dataset.description.channels or modality * len(surveys[0].has_air),
        spacing=None if settings.spacing == "auto" else settings.spacing,
        patch_size=None if settings.patch_size == "auto" else settings.patch_size,
        patch_voxels=settings.patch_voxels,
        mirror_axes=settings.mirror_axes,
        ct_window=None if settings.ct_window == "auto" else settings.ct_window,
        normalise=settings.normalise,
        multiple=request.multiple,
        order=axis_order(surveys, request.begun_earlier),
    )
    plan = with_units(plan, dataset.description, surveys, settings.suv_scale)
    before = request.pretrained.plan if request.pretrained else {"axes": plan.axes}
    if before.get("nnunet") or not set(before["axes"]) <= set("SAR"):
        plan = plan.facing(before["axes"])  # weights that began in nnU-Net know only its axes
    if settings.own_slices:
        if plan.patch_size[0] != 1:
            raise VoxmixError(f"own_slices needs patches of one slice, not of {plan.patch_size}. Set patch_size.")
        plan = replace(plan, own_slices=True)
    if modality and any(plan.intensity) != (modality == ["CT"]):
        say(f"warning: {settings.task} is for {modality[0]} and these scans are not, so the plan normalises them.")
    described = dataset.description
    if described.regions:
        return replace(plan, regions=described.regions, region_order=described.region_order, single_piece=[])
    regions = task_regions(settings.task, labels)
    if not regions:
        return replace(plan, organs=whole_organs(labels, surveys))
    members = "; ".join(f"{name} is {' + '.join(labels[v] for v in values)}" for name, values in regions.items())
    say(f"note: {members}. If that is wrong, call the labels 'edema' and 'enhancing tumour' in dataset.json.")
    return replace(plan, regions=regions, single_piece=[])


def kept_plan(request: Request, stored: Plan | None) -> Plan:
    """The plan of the pretrained bundle, or else the config's ``stored`` one. Settings must not contradict it."""
    record, source, given = request.pretrained, request.settings.pretrained, request.given
    if source and (not record or record.self_supervised):
        raise VoxmixError(f"{source}: has seen no labels, so it has no plan to keep. Omit --keep_plan.")
    plan = replace(Plan(**record.plan), logits=False, clean_up=()) if record else stored
    assert plan
    if record:  # labels cannot follow TotalSegmentator's zoom, so new weights do without it
        plan = replace(plan, nnunet={name: rule for name, rule in plan.nnunet.items() if name != "zoom"})
    for name in ("spacing", "patch_size"):
        asked, kept = given.get(name, "auto"), getattr(plan, name)
        if asked != "auto" and not np.allclose(asked, kept, rtol=1e-3):
            raise VoxmixError(f"{name} is {asked}, but the trained bundle's plan has {kept}. Leave {name} out.")
    asked = given.get("ct_window", "auto")
    if asked != "auto" and any(window and [window["low"], window["high"]] != asked for window in plan.intensity):
        raise VoxmixError(f"ct_window is {asked}, but the trained bundle's plan has another. Leave it out.")
    if not {*plan.mirror_axes} <= {*given.get("mirror_axes", plan.mirror_axes)}:
        raise VoxmixError(f"the trained bundle's plan mirrors along {some(plan.mirror_axes)}. Leave mirror_axes out.")
    return plan


def plan_without_data(request: Request, settings: Settings) -> Plan:
    """What the network is built for while there are no cases, as in MONAI's checks of a bundle."""
    values = list(range(1, request.config.tree["planner"]["organs"] + 1))
    thesis_patch = preset_values(request.config, "thesis")["patch_size"]
    return Plan(
        label_values=values,
        label_names=[f"organ_{value}" for value in values],
        channels=["CT"],
        intensity=[{}],
        axes="SAR",
        spacing=[1.0, 1.0, 1.0] if request.family in ("baseline", "resenc") else [3.0, 1.0, 1.0],
        patch_size=(thesis_patch if thesis_patch != "auto" else [64, 128, 128])
        if settings.patch_size == "auto"
        else settings.patch_size,
    )


def make_plan(
    surveys: Sequence[Survey],
    labels: Mapping[int, str],
    channels: Sequence[str] = (),
    *,
    spacing: Sequence[float] | None = None,
    patch_size: Sequence[int] | None = None,
    patch_voxels: int = 64 * 128 * 128,
    mirror_axes: Sequence[str] = tuple(AXES),
    ct_window: Sequence[float] | None = None,
    normalise: str = "standard",
    multiple: Sequence[int] | None = None,
    order: list[int] | None = None,
) -> Plan:
    """Plan for the surveyed cases. ``channels`` are guessed if empty: CT is what contains air.

    Without ``patch_size``, a patch of at most ``patch_voxels`` is fitted to the organs and, unless ``spacing`` is
    given, the spacing is made coarser until that patch shows enough of them. CT is clipped to ``ct_window``, or else
    to the range of the organs. ``normalise`` may be ``unit``, which maps that window to 0..1, or ``nonzero``.
    A fitted patch's sides are multiples of ``multiple``; if that starts with 1, the patch is a slice.
    """
    native, order = target_spacing(surveys), order or axis_order(surveys)
    target = native[order] if spacing is None else np.array(spacing, dtype=float)
    if patch_size is None:
        size_mm, extent_mm = (sizes[order] for sizes in usual_sizes(surveys))
        if spacing is None:
            target = coarsen(target, extent_mm, patch_voxels)
        # A patch larger than the box round the organs costs steps and adds only background.
        voxels = min(patch_voxels, max(math.prod(extent_mm / target), patch_voxels * 0.4))
        if multiple and multiple[0] == 1:
            patch_size = [1, *fit_patch((size_mm / target)[1:], (extent_mm / target)[1:], voxels / 12, multiple[1])]
        else:
            fitted = fit_patch(size_mm / target, extent_mm / target, voxels)
            steps = zip(fitted, multiple or (1, 1, 1), strict=True)
            patch_size = [max(round(side / step), 1) * step for side, step in steps]

    channels = channel_names(surveys, channels)
    sided = sided_axes(labels, surveys)
    windows = [
        _ct_window(surveys, index, ct_window) if plain(name) == "ct" else {} for index, name in enumerate(channels)
    ]
    if normalise == "unit":
        windows = [
            window and window | {"mean": window["low"], "std": window["high"] - window["low"]} for window in windows
        ]
    scaling = list(map(scaling_of, channels))
    return Plan(
        label_values=list(labels),
        label_names=list(labels.values()),
        channels=list(channels),
        intensity=windows,
        axes="".join("SAR"[axis] for axis in order),
        spacing=[float(f"{side:.5g}") for side in target],
        patch_size=list(patch_size),
        mirror_axes=[axis for axis in mirror_axes if axis not in sided],
        single_piece=[value for value in labels if _single_piece(surveys, value)],
        nonzero=normalise == "nonzero",
        scaling=scaling if any(scaling) else (),
    )


def channel_names(surveys: Sequence[Survey], declared: Sequence[str]) -> Sequence[str]:
    return declared or [
        "CT" if share > 0.5 else "MR" for share in np.mean([survey.has_air for survey in surveys], axis=0)
    ]


def channel_units(described: Description, surveys: Sequence[Survey]) -> list[str]:
    """Each channel's stated unit. If none is stated, a PET channel is in SUV if every case has such values."""
    if described.units:
        return list(described.units)
    samples = [survey.sample for survey in surveys if survey.sample.size]
    highest = np.max([np.median(sample, axis=1) for sample in samples], axis=0)
    channels = zip(described.channels, highest, strict=False)
    return [SUV if modality_of(name) == "PET" and level <= MOST_SUV else "" for name, level in channels]


def with_units(plan: Plan, described: Description, surveys: Sequence[Survey], suv_scale: bool) -> Plan:
    """``plan`` with the data set's units and series. With ``suv_scale``, SUV gets one scale for all scans."""
    units = channel_units(described, surveys) if suv_scale else described.units
    plan = replace(plan, units=units if any(units) else (), series=described.series, grid=described.grid)
    if not (suv_scale and SUV in units):
        return plan
    channels = zip(plan.scaling or [""] * len(units), plan.intensity, units, strict=True)
    return replace(plan, scaling=[way or (SUV if unit == SUV and not window else "") for way, window, unit in channels])


def target_spacing(surveys: Sequence[Survey]) -> np.ndarray:
    """nnU-Net's rule: the median, but the 10th percentile along an axis that is much coarser and shorter."""
    spacings = np.array([survey.spacing for survey in surveys])
    spacing, shape = np.median(spacings, axis=0), np.median([survey.shape for survey in surveys], axis=0)
    coarse = int(spacing.argmax())
    if spacing[coarse] > 3 * np.delete(spacing, coarse).max() and 3 * shape[coarse] < np.delete(shape, coarse).min():
        spacing[coarse] = np.percentile(spacings[:, coarse], 10)
    return spacing


def axis_order(surveys: Sequence[Survey], begun_earlier: bool = False) -> list[int]:
    """The plan's axes as indices into S, A and R. That of thick sagittal or coronal slices comes first.

    Releases before 0.5 also took wide pixels for such slices, as in a PET of 3.27×5.47×5.47 mm.
    """
    native = target_spacing(surveys)
    coarsest = int(native.argmax())
    others = native[0] if begun_earlier else np.delete(native, coarsest).max()
    first = coarsest if others < native[coarsest] / 1.5 else 0
    return [first, *(axis for axis in range(3) if axis != first)]


def in_plan_order(request: Request, surveys: Sequence[Survey]) -> Request:
    """``request``, with the spacing and the patch that the user has given along S, A and R put in the plan's order.

    A triple that begins with what suits thick slices, the largest spacing or the shortest side, is in that order
    already. A trained bundle's own follow the axes of its plan.
    """
    axes, given = "".join("SAR"[axis] for axis in axis_order(surveys)), dict(request.given)
    for name, across_slices in (("spacing", max), ("patch_size", min)):
        if (triple := given.get(name, "auto")) == "auto":
            continue
        if request.config.tree[name] == f"@stored_plan#{name}":
            given[name] = [triple[axis] for axis in axis_indices(axes, request.config.value("stored_plan#axes"))]
        elif triple[0] != across_slices(triple):
            given[name] = [triple[axis] for axis in axis_indices(axes)]
    return request if given == request.given else replace(request, given=given)


def usual_sizes(surveys: Sequence[Survey]) -> tuple[np.ndarray, np.ndarray]:
    """The median scan, and the median box round all organs, in mm."""
    size_mm = np.median([np.multiply(survey.shape, survey.spacing) for survey in surveys], axis=0)
    return size_mm, np.median([survey.extent for survey in surveys if survey.organs] or [size_mm.tolist()], axis=0)


def coarsen(spacing: np.ndarray, extent_mm: np.ndarray, patch_voxels: int) -> np.ndarray:
    """Raise the finest sides of ``spacing`` until the box round all organs is no more than three patches' worth."""
    floor = spacing.min()
    while np.prod(extent_mm / np.maximum(spacing, floor)) > 3 * patch_voxels:
        floor *= 1.05
    return np.maximum(spacing, floor)


def fit_patch(size: np.ndarray, extent: np.ndarray, patch_voxels: float, step: int = 8) -> list[int]:
    """From the median scan, shorten whichever side most exceeds the organs until the patch is small enough."""
    patch = np.maximum(np.ceil(size / step).astype(int) * step, 2 * step)
    while math.prod(patch.tolist()) > patch_voxels and patch.max() > 2 * step:
        patch[np.where(patch > 2 * step, patch / np.sqrt(extent), 0).argmax()] -= step
    return patch.tolist()


def _ct_window(surveys: Sequence[Survey], channel: int, given: Sequence[float] | None) -> dict[str, float]:
    sample = np.concatenate([survey.sample[channel] for survey in surveys], dtype=np.float64)
    low, high = given or np.percentile(sample, [0.5, 99.5])
    if low == high:  # organs of one flat value: clipping to it would blank the scan
        return {}
    mean, std = ((low + high) / 2, (high - low) / 4) if given else (sample.mean(), sample.std())
    statistics = {"low": low, "high": high, "mean": mean, "std": std}
    return {name: float(f"{value:.6g}") for name, value in statistics.items()}


def _single_piece(surveys: Sequence[Survey], value: int) -> bool:
    if any(survey.ignored for survey in surveys):  # another piece may lie where nobody looked
        return False
    organs = [organ for survey in surveys for organ in survey.organs if organ.value == value]
    return bool(organs) and bool(
        np.mean([organ.pieces == 1 and organ.largest_piece >= 0.95 for organ in organs]) >= 0.95
    )
