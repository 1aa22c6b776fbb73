"""Make small stand-ins for TotalSegmentator's models, and run them with its own code. total.py calls this.

Run it with the Python of TotalSegmentator's environment. It calls only ``nnUNet_predict_image``, which resamples, crops
and merges. The package's ``totalsegmentator()`` would download weights and send usage statistics.
"""

import json
import os
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from totalsegmentator import map_to_binary as maps
from totalsegmentator.map_tasks_config import DEFAULT_CONFIG, TASK_CONFIGS, TASK_ID_WEIGHTS_CONFIGS

PATCH, TRAINER, LOCATOR = [16, 16, 24], "nnUNetTrainerNoMirroring", 298
_PARTS = maps.class_map_5_parts | maps.class_map_5_parts_total_v3
_LABELS = {number: _PARTS[name] for number, name in maps.map_taskid_to_partname_ct.items() if name != "test"}
_LABELS |= {number: maps.class_map_parts_mr[name] for number, name in maps.map_taskid_to_partname_mr.items()}
_LABELS |= {LOCATOR: maps.class_map["total"]}
_LABELS |= {789: maps.class_map["kidney_cysts"] | maps.class_map["kidney_cysts_auxiliary"]}


def stand_in(number: int, classes: int) -> torch.nn.Module:
    """A random network that sees organs in a quarter of a scan. The locator learns that the liver is bright."""
    torch.manual_seed(number)
    layers: dict[str, Any] = {"norm_op": torch.nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
    layers |= {"conv_bias": True, "nonlin": torch.nn.LeakyReLU}
    network = PlainConvUNet(1, 2, [4, 8], torch.nn.Conv3d, 3, [1, 2], 1, classes, 1, **layers)
    if number != LOCATOR:
        logits = network(torch.randn(2, 1, *PATCH))
        network.decoder.seg_layers[-1].bias.data[0] += (logits[:, 1:].amax(1) - logits[:, 0]).quantile(0.75)
        return network
    optimizer = torch.optim.Adam(network.parameters(), 0.05)
    for _ in range(150):
        coarse = torch.rand(1, 1, 4, 4, 6)
        liver, body = (torch.nn.functional.interpolate(1.0 * (coarse > level), PATCH) for level in (0.97, 0.6))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(4 * liver + 3 * body - 3), 5 * liver[:, 0].long()).backward()
        optimizer.step()
    return network


def write_model(results: Path, number: int) -> None:
    name, is_mr = TASK_ID_WEIGHTS_CONFIGS[number]["foldername"], number in maps.map_taskid_to_partname_mr
    folder, spacing = results / name / f"{TRAINER}__nnUNetPlans__3d_fullres", [6 if number == LOCATOR else 1.5] * 3
    (folder / "fold_0").mkdir(parents=True, exist_ok=True)
    configuration: dict[str, Any] = {
        **{"preprocessor_name": "DefaultPreprocessor", "patch_size": PATCH, "spacing": spacing, "batch_size": 2},
        **{"normalization_schemes": ["ZScoreNormalization" if is_mr else "CTNormalization"]},
        **{"use_mask_for_norm": [False], "UNet_class_name": "PlainConvUNet", "num_pool_per_axis": [1, 1, 1]},
        **{"UNet_base_num_features": 4, "unet_max_num_features": 8, "conv_kernel_sizes": [[3] * 3] * 2},
        **{"n_conv_per_stage_encoder": [1, 1], "n_conv_per_stage_decoder": [1]},
        "pool_op_kernel_sizes": [[1] * 3, [2] * 3],
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        rules = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}_kwargs"] = rules
    window = {"percentile_00_5": -900, "percentile_99_5": 1200, "mean": 10 * (number % 5), "std": 300}
    plans = {
        **{"dataset_name": name, "plans_name": "nnUNetPlans", "image_reader_writer": "NibabelIOWithReorient"},
        **{"transpose_forward": [0, 1, 2], "transpose_backward": [0, 1, 2], "label_manager": "LabelManager"},
        "original_median_spacing_after_transp": spacing,
        "foreground_intensity_properties_per_channel": {"0": window},
        "configurations": {"3d_fullres": configuration},
    }
    labels = {"background": 0} | {organ: value for value, organ in _LABELS[number].items()}
    described = {"channel_names": {"0": "MR" if is_mr else "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(described))
    content: dict[str, Any] = {"trainer_name": TRAINER, "init_args": {"configuration": "3d_fullres"}}
    content |= {"network_weights": stand_in(number, len(labels)).state_dict(), "inference_allowed_mirroring_axes": None}
    torch.save(content, folder / "fold_0" / "checkpoint_final.pth")


def segment(scan: Path, task: str) -> nib.Nifti1Image:
    """With the arguments that ``totalsegmentator()`` gives for this task."""
    from totalsegmentator.nnunet import nnUNet_predict_image

    def run(name: str, settings: dict[str, Any], **more: Any) -> nib.Nifti1Image:
        options = {
            "folds": [0],
            "trainer": TRAINER,
            "device": torch.device("cpu"),
            "quiet": True,
            "resample": settings["resample"],
        }
        return nnUNet_predict_image(
            scan, None, settings["task_id"], task_name=name, nr_threads_saving=1, **options, **more
        )[0]

    settings = TASK_CONFIGS[task].get("sub_modes", {}).get("default", TASK_CONFIGS[task])
    if not settings.get("crop"):
        return run(task, settings)
    coarse = run("total", TASK_CONFIGS["total"]["sub_modes"]["fastest"])
    values = [value for value, organ in maps.class_map["total"].items() if organ in settings["crop"]]
    crop = nib.Nifti1Image(np.isin(coarse.get_fdata(), values).astype(np.uint8), coarse.affine)
    return run(task, settings, crop=crop, crop_addon=[20, 20, 20])


def segment_all(work: Path, folder: str) -> None:
    for path in sorted(work.glob("scans/*/*.nii.gz")):
        if not (mask := work / folder / path.parent.name / path.name).exists():
            mask.parent.mkdir(parents=True, exist_ok=True)
            nib.save(segment(path, path.parent.name), mask)


def sum_in_float32() -> None:
    """nnU-Net sums its windows in float16, in which little is left of the weights near a window's corners."""
    from nnunetv2.inference import predict_from_raw_data as predicting

    torch.half = torch.float32
    predicting.compute_gaussian = cache(partial(predicting.compute_gaussian, dtype=torch.float32))


def published() -> dict[str, dict[str, Any]]:
    """Each released model's settings, by its folder's name."""
    models = {}
    for task, entry in TASK_CONFIGS.items():
        for settings in entry.get("sub_modes", {task: entry}).values():
            for number in np.ravel(settings["task_id"]).tolist():
                if (weights := TASK_ID_WEIGHTS_CONFIGS.get(number)) and weights.get("version") != "TODO":
                    kept = len(maps.class_map[task]) if f"{task}_auxiliary" in maps.class_map else None
                    models[weights["foldername"]] = DEFAULT_CONFIG | settings | {"task": task, "kept": kept}
    return models


if __name__ == "__main__":
    work = Path(sys.argv[1])
    os.environ |= dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), str(work / "results"))
    (work / "published.json").write_text(json.dumps(published()))
    for model in _LABELS:
        write_model(work / "results", model)
    segment_all(work, "theirs")
    sum_in_float32()
    segment_all(work, "theirs_float32")
