"""Write tests/training/nnunet_parity.json: what nnU-Net v2's own planners and networks give.

DATA holds the Decathlon-style folders cardiac_mri, hippocampus, head_neck_ct and prostate_mri. Run it with nnunetv2
and voxmix both importable. Nothing is preprocessed or trained.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch

from voxmix.nnunet.results import their_name

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))
from nnunet_probe import PROBES, probe  # noqa: E402

SETS = ("cardiac_mri", "hippocampus", "head_neck_ct", "prostate_mri")
#: The classes, and for each kind of scan: how many, its spacing, its shape and its shape without zeros, along S, A, R.
MADE_UP: dict[str, tuple[int, list[Any]]] = {
    "abdomen": (14, [(20, [3, 0.76, 0.76], [148, 512, 512], None), (10, [5, 0.9, 0.9], [90, 512, 512], None)]),
    "whole_body": (105, [(1200, [1.5, 1.5, 1.5], [431, 231, 240], None)]),
    "kidneys": (4, [(300, [0.5, 0.92, 0.92], [611, 512, 512], None), (189, [5, 0.7, 0.7], [60, 512, 512], None)]),
    "brain": (4, [(1251, [1, 1, 1], [155, 240, 240], [140, 171, 137])]),
    "thick_slices": (3, [(24, [3.6, 0.625, 0.625], [20, 320, 320], None), (8, [3, 0.6, 0.6], [24, 384, 384], None)]),
    "sagittal_knee": (5, [(100, [0.36, 0.36, 0.7], [384, 384, 160], None)]),
    "nearly_cubic": (2, [(40, [1, 1.2, 1], [256, 170, 256], None)]),
    "some_thin": (2, [(16, [6, 1, 1], [30, 300, 300], None), (4, [0.7, 1, 1], [250, 300, 300], None)]),
    "half_voxel": (2, [(5, [2, 1, 1], [7, 41, 40], None), (5, [2, 1, 1], [8, 42, 40], None)]),
}


def fingerprint_of(folder: Path) -> tuple[dict[str, Any], int, str]:
    """nnU-Net's fingerprint of a data set, its number of classes, and the axes of its arrays."""
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
    from nnunetv2.imageio.nibabel_reader_writer import NibabelIO

    labels = sorted((folder / "labelsTr").glob("[!.]*.nii.gz"))
    analyse = DatasetFingerprintExtractor.analyze_case
    analyses = [analyse([str(folder / "imagesTr" / label.name)], str(label), NibabelIO, 10) for label in labels]
    codes = "".join(nibabel.aff2axcodes(nibabel.load(labels[0]).affine))[::-1]
    classes = len(json.loads((folder / "dataset.json").read_text())["labels"])
    return (
        fingerprint([(analysis[1], analysis[0], analysis[4]) for analysis in analyses]),
        classes,
        codes.translate(str.maketrans("IPL", "SAR")),
    )


def fingerprint(cases: list[Any]) -> dict[str, Any]:
    return {
        "spacings": [list(map(float, case[0])) for case in cases],
        "shapes_after_crop": [list(map(int, case[1])) for case in cases],
        "median_relative_size_after_cropping": float(np.median([case[2] for case in cases])),
        "foreground_intensity_properties_per_channel": {},
    }


def build(architecture: dict[str, Any], channels: int, classes: int) -> Any:
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    arguments = [architecture[key] for key in ("network_class_name", "arch_kwargs", "_kw_requires_import")]
    return get_network_from_plans(*arguments, channels, classes, allow_init=False, deep_supervision=True)


def plans_for(work: Path, facts: dict[str, Any], classes: int, axes: str) -> tuple[list[Any], list[Any]]:
    """Each planner's figures, and its architecture. The planners read ``work`` as data set 1."""
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.experiment_planning.experiment_planners.residual_unets import residual_encoder_unet_planners as resenc

    description = {
        "channel_names": {"0": "MR"},
        "labels": {str(value): value for value in range(classes)},
        "numTraining": len(facts["spacings"]),
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "NibabelIO",
        "dataset": {"case": {"images": ["unread.nii.gz"], "label": "unread.nii.gz"}},
    }
    for folder, file, content in (("raw", "dataset", description), ("preprocessed", "dataset_fingerprint", facts)):
        (work / folder / "Dataset001_Any").mkdir(parents=True, exist_ok=True)
        (work / folder / "Dataset001_Any" / f"{file}.json").write_text(json.dumps(content))
    rows, architectures = [], []
    for planner, memory_gb in (
        (ExperimentPlanner, 8),
        (resenc.nnUNetPlannerResEncM, 8),
        (resenc.nnUNetPlannerResEncL, 24),
        (ExperimentPlanner, 16),
    ):
        with contextlib.redirect_stdout(io.StringIO()), torch.device("meta"):
            plans = planner("Dataset001_Any", memory_gb).plan_experiment()
            plan = plans["configurations"]["3d_fullres"]
            network = build(plan["architecture"], 1, classes)
        stages = plan["architecture"]["arch_kwargs"]
        architectures.append(plan["architecture"])
        rows.append(
            {
                "residual": planner is not ExperimentPlanner,
                "memory_gb": memory_gb,
                "axes": "".join(axes[axis] for axis in plans["transpose_forward"]),
                **{key: plan[key] for key in ("spacing", "patch_size", "batch_size", "batch_dice")},
                "strides": ["".join(map(str, stride)) for stride in stages["strides"]],
                "kernels": ["".join(map(str, kernel)) for kernel in stages["kernel_sizes"]],
                "nonzero": plan["use_mask_for_norm"][0],
                "parameters": sum(weight.numel() for weight in network.parameters()),
            }
        )
    return rows, architectures


def outputs_of(architecture: dict[str, Any], arguments: dict[str, Any]) -> list[list[float]]:
    """Some logits of each head of nnU-Net's network, when it has the weights of ours."""
    ours, image = probe(arguments)
    residual, stages = arguments["residual"], len(arguments["strides"])
    sizes = {
        "n_stages": stages,
        "features_per_stage": arguments["width"],
        "strides": arguments["strides"],
        "kernel_sizes": arguments["kernels"],
        "n_blocks_per_stage" if residual else "n_conv_per_stage": arguments["blocks"],
        "n_conv_per_stage_decoder": arguments["decoder_blocks"],
    }
    theirs = build(architecture | {"arch_kwargs": architecture["arch_kwargs"] | sizes}, 2, 3)
    weights = {their_name(name, residual, ours): weight for name, weight in ours.state_dict().items()}
    with torch.no_grad():
        for name, parameter in theirs.named_parameters():
            parameter.copy_(weights.pop(name))
        assert not weights
        return [
            [round(value, 5) for value in head.flatten()[:: head.numel() // 7 + 1].tolist()] for head in theirs(image)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    results: dict[str, Any] = {
        "versions": {name: version(name) for name in ("nnunetv2", "dynamic-network-architectures")}
    }
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        os.environ.update({f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")})
        for name in SETS:
            results[name] = {"plans": plans_for(work, *fingerprint_of(data / name))[0]}
        for name, (classes, kinds) in MADE_UP.items():
            scans = [(mm, box or shape, np.prod(box or shape) / np.prod(shape)) for _, mm, shape, box in kinds]
            cases = [scan for scan, kind in zip(scans, kinds, strict=True) for _ in range(kind[0])]
            plans, architectures = plans_for(work, fingerprint(cases), classes, "SAR")
            results[name] = {"classes": classes, "scans": kinds, "plans": plans}
    results["logits"] = [outputs_of(architectures[spec["residual"]], spec) for spec in PROBES]
    text = json.dumps(results).replace('{"residual"', '\n  {"residual"').replace("}]}, ", "}]},\n")
    (ROOT / "tests/training/nnunet_parity.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
