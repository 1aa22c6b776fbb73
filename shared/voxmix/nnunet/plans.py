"""Reading nnU-Net's ``plans.json``, old or new, as a :class:`Plan` and the arguments of :class:`PlannedUNet`.

Any option that would make nnU-Net predict differently from voxmix is refused, and named in the error.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..dataset.channels import MOST_SUV, SUV
from ..dataset.description import Description
from ..dataset.survey import AXES
from ..errors import VoxmixError, some
from ..image.volume import axis_indices
from ..nets.unets.nnunet import stage_widths
from ..transforms.plan import Plan
from ..util.names import modality_of

Json = Mapping[str, Any]

_NETWORKS = {"PlainConvUNet": False, "ResidualEncoderUNet": True}
_READERS = {"SimpleITKIO": None, "NibabelIO": None, "SimpleITKIOWithReorient": "RAS", "NibabelIOWithReorient": "RAS"}
_SCALINGS = {"ZScoreNormalization": "", "CTNormalization": "", "NoNormalization": "noNorm"}
_SCALINGS |= {"RescaleTo01Normalization": "rescale_to_0_1", "RGBTo01Normalization": "rgb_to_0_1"}
_WINDOW = {"low": "percentile_00_5", "high": "percentile_99_5", "mean": "mean", "std": "std"}
_SIZES = {"n_stages", "features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage_decoder"}
#: Arguments that change no logit of a trained network, or that its weights show.
_HARMLESS = {"conv_op", "conv_bias", "dropout_op", "dropout_op_kwargs", "deep_supervision"}
_KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"


def unsupported(what: str, name: object, supported: Any = ()) -> VoxmixError:
    only = f" Only {some(supported)} can." if supported else ""
    return VoxmixError(f"its {what} is {name}, which cannot be imported.{only} Predict with nnU-Net itself.")


def _one_of(what: str, name: Any, supported: Any) -> Any:
    if name not in supported:
        raise unsupported(what, name, supported)
    return name


def configuration_of(plans: Json, name: str) -> dict[str, Any]:
    """One configuration, with all that it inherits."""
    merged: dict[str, Any] = {}
    parent, left = name, dict(plans["configurations"])
    while parent:
        if parent not in left:
            raise VoxmixError(f"it has no configuration {parent}. Use the plans that the model was trained with.")
        entry = left.pop(parent)
        merged, parent = entry | merged, entry.get("inherits_from")
    if first := merged.get("previous_stage"):
        raise VoxmixError(f"{name} is the second stage of a cascade, which cannot be imported. Import {first} instead.")
    _one_of("preprocessor", merged["preprocessor_name"], ["DefaultPreprocessor"])
    _one_of("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])
    return merged


def reader_axes(plans: Json) -> str | None:
    """The axis order to which nnU-Net's reader turned every scan, if it did."""
    return _READERS[_one_of("reader", plans["image_reader_writer"], _READERS)]


def network_axes(stored: str, transpose: Sequence[int]) -> str:
    """The directions of nnU-Net's array for a file with the axes ``stored``. Its readers reverse them."""
    return "".join(stored[::-1][axis] for axis in transpose)


def network_arguments(configuration: Json) -> dict[str, Any]:
    """The arguments of ``PlannedUNet`` except its channels. A 2D network gets kernels and strides one slice deep."""
    kind, sizes = _described(configuration) if "architecture" in configuration else _described_before_2_3(configuration)
    residual, dims = _NETWORKS[kind], len(configuration["patch_size"])
    stages = int(sizes["n_stages"])

    def repeated(given: Any, count: int) -> list[Any]:
        return [given] * count if isinstance(given, int) else list(given)

    def triples(name: str, allowed: Sequence[int]) -> list[list[int]]:
        per_stage = [[1] * (3 - dims) + repeated(sides, dims) for sides in repeated(sizes[name], stages)]
        if any(side not in allowed for triple in per_stage for side in triple):
            raise unsupported(f"network's {name}", sizes[name], allowed)
        return per_stage

    return {
        "width": repeated(sizes["features_per_stage"], stages),
        "strides": triples("strides", (1, 2)),
        "kernels": triples("kernel_sizes", (1, 3)),
        "residual": residual,
        "blocks": repeated(sizes["n_blocks_per_stage" if residual else "n_conv_per_stage"], stages),
        "decoder_blocks": repeated(sizes["n_conv_per_stage_decoder"], stages - 1),
    }


def _described(configuration: Json) -> tuple[str, Json]:
    name = configuration["architecture"]["network_class_name"]
    package, _, kind = name.rpartition(".")
    if kind not in _NETWORKS or not package.startswith("dynamic_network_architectures."):
        raise unsupported("network", name, _NETWORKS)
    sizes = dict(configuration["architecture"]["arch_kwargs"])
    _one_of("norm", str(sizes.pop("norm_op", None)).rpartition(".")[2], ["InstanceNorm2d", "InstanceNorm3d"])
    _one_of("activation", str(sizes.pop("nonlin", None)).rpartition(".")[2], ["LeakyReLU"])
    norm = {"eps": 1e-5} | (sizes.pop("norm_op_kwargs", None) or {})
    _one_of("norm_op_kwargs", norm, [{"eps": 1e-5, "affine": True}])
    _one_of("negative_slope", (sizes.pop("nonlin_kwargs", None) or {}).get("negative_slope", 0.01), [0.01])
    for key in sizes.keys() - _SIZES - _HARMLESS - {"n_conv_per_stage", "n_blocks_per_stage"}:
        if sizes[key]:
            raise unsupported(f"network's {key}", sizes[key])
    return kind, sizes


def _described_before_2_3(configuration: Json) -> tuple[str, Json]:
    blocks, first = configuration["n_conv_per_stage_encoder"], configuration["UNet_base_num_features"]
    return _one_of("network", configuration["UNet_class_name"], _NETWORKS), {
        "n_stages": len(blocks),
        "features_per_stage": stage_widths(len(blocks), first, configuration["unet_max_num_features"]),
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        **dict.fromkeys(("n_conv_per_stage", "n_blocks_per_stage"), blocks),
    }


def plan_of(plans: Json, configuration: Json, described: Description, stored: str, mirrored: Sequence[int]) -> Plan:
    """``stored`` are the axes of the training files. ``mirrored`` are axes of the network."""
    transpose, flat = list(plans["transpose_forward"]), len(configuration["patch_size"]) == 2
    spacing = [*plans["original_median_spacing_after_transp"][:flat], *configuration["spacing"]]
    patch_size = [1] * flat + list(configuration["patch_size"])
    sides = [*spacing, *patch_size]
    if sorted(transpose) != [0, 1, 2] or len(sides) != 6 or not all(0 < side < 4096 for side in sides):
        raise VoxmixError(f"it has a spacing of {spacing}, a patch of {patch_size} and the transpose {transpose}.")
    schemes = [_one_of("normalisation", name, _SCALINGS) for name in configuration["normalization_schemes"]]
    if len(schemes) != len(described.channels):
        raise VoxmixError(f"it has {len(schemes)} channel(s), but dataset.json names {len(described.channels)}.")
    intensity = [_window(plans, channel) if name == "CTNormalization" else {} for channel, name in enumerate(schemes)]
    masks = zip(schemes, configuration["use_mask_for_norm"], strict=True)
    rules = {
        "masked": [bool(used) and name == "ZScoreNormalization" for name, used in masks],
        **_splines(configuration),
    }
    scaling, axes = [_SCALINGS[name] for name in schemes], network_axes(stored, transpose)
    units = [_unit(plans, channel, name) for channel, name in enumerate(described.channels)]
    return Plan(
        label_values=list(described.labels),
        label_names=list(described.labels.values()),
        channels=list(described.channels),
        intensity=intensity,
        axes=axes,
        spacing=spacing,
        patch_size=patch_size,
        mirror_axes=[name for name, axis in AXES.items() if axis_indices(axis, axes)[0] - flat in mirrored],
        regions=dict(described.regions),
        region_order=list(described.region_order),
        own_slices=flat,
        scaling=scaling if any(scaling) else (),
        nnunet=rules,
        logits=True,
        units=units if any(units) else (),
    )


def require_paintable(described: Description) -> None:
    if len({*described.region_order}) < len(described.region_order):
        raise unsupported("regions_class_order", f"{list(described.region_order)}, with a value twice")
    if not described.regions and list(described.labels) != list(range(1, len(described.labels) + 1)):
        raise VoxmixError(f"its label values are {some(described.labels)}, but nnU-Net's count from 1 without a gap.")


def clean_up_steps(stored: Json, values: Sequence[int]) -> list[list[int]]:
    """The label values of each step of a ``postprocessing.json``."""
    steps = []
    for name, arguments in zip(stored["postprocessing_fns"], stored["postprocessing_kwargs"], strict=True):
        _one_of("post-processing", name, [_KEEP_LARGEST])
        _one_of("background_label", arguments.get("background_label", 0), [0])
        given = arguments["labels_or_regions"]
        entries = given if isinstance(given, list) else [given]
        parts = [entry if isinstance(entry, list) else [entry] for entry in entries]
        steps.append([_one_of("post-processed label", int(value), values) for part in parts for value in part])
    return steps


def _window(plans: Json, channel: int) -> dict[str, float]:
    facts = (
        plans.get("foreground_intensity_properties_per_channel") or plans["foreground_intensity_properties_by_modality"]
    )
    window = {name: float(facts[str(channel)][key]) for name, key in _WINDOW.items()}
    if not all(map(math.isfinite, window.values())):
        raise ValueError(window)
    return window


def _unit(plans: Json, channel: int, name: str) -> str:
    """SUV, for a PET channel whose training values were such."""
    with suppress(KeyError, TypeError, ValueError):
        return SUV if modality_of(name) == "PET" and _window(plans, channel)["mean"] <= MOST_SUV else ""
    return ""


def _splines(configuration: Json) -> dict[str, Any]:
    """The rules of resampling a scan. Logits must go back linearly, and by the same rule for thick slices."""
    rules = []
    for part in ("data", "probabilities"):
        _one_of("resampling", configuration[f"resampling_fn_{part}"], ["resample_data_or_seg_to_shape"])
        given = {"order": 3, "order_z": 0, "force_separate_z": False} | configuration[f"resampling_fn_{part}_kwargs"]
        _one_of("separate_z_anisotropy_threshold", given.get("separate_z_anisotropy_threshold", 3), [3])
        _one_of("order_z", given["order_z"], [0, 1])
        rules.append({"order": given["order"], "order_z": given["order_z"], "separate_z": given["force_separate_z"]})
    _one_of("order of resampling", rules[0]["order"], [0, 1, 3])
    _one_of("resampling of logits", rules[1], [rules[0] | {"order": 1}])
    return rules[0]
