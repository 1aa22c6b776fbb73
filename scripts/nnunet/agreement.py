"""How closely imported models agree with nnUNetv2_predict: each organ's least Dice over the test scans.

nnU-Net trains each model briefly in VENV, an environment of its own with nnunetv2. DATA holds hippocampus, cardiac_mri
and head_neck_ct. Every second test scan gets a margin of zeros and other voxels, so that it is cropped and resampled.
voxmix gets each scan in another axis order than nnU-Net does. What nnU-Net has left in WORK is not made again.

Without DATA the models are tiny and the scans synthetic, and --store writes them to the file that the tests read.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from voxmix.cli import main as voxmix
from voxmix.dataset.description import read_description
from voxmix.image.io import read_mask, read_volume, write_volume
from voxmix.image.volume import Volume
from voxmix.util.files import write_json

STORED = Path(__file__).parents[2] / "tests" / "nnunet" / "stored.tar.xz"
_RESENC, _NO_MIRROR = {"planner": "nnUNetPlannerResEncM"}, {"trainer": "nnUNetTrainerNoMirroring"}
_CROPS = {"data": "hippocampus", "widths": [8, 16, 32], "patch": [24, 32, 24], "steps": 80}
_HEART = {"data": "cardiac_mri", "widths": [8, 16, 32, 32], "steps": 120}
#: What is not ``data`` or ``regions`` goes to train.py.
REAL: dict[str, dict[str, Any]] = {
    "Dataset001_Plain": {**_CROPS, "folds": [0, 1]},
    "Dataset002_ResEnc": {**_CROPS, **_RESENC, "regions": {"hippocampus": [1, 2], "posterior": [2]}},
    "Dataset003_Heart2D": {**_HEART, "configuration": "2d", "patch": [96, 96]},
    "Dataset004_Heart3D": {**_HEART, "patch": [8, 64, 64], "changes": {"spacing": [8, 2.4, 2.4]}},
    "Dataset005_CT": {
        **{"data": "head_neck_ct", "widths": [8, 16, 32], "patch": [32, 32, 40], "steps": 240, **_NO_MIRROR},
        **{"configuration": "3d_lowres", "changes": {"spacing": [5, 5, 5]}},
    },
}
_TINY = {"widths": [4, 8, 8], "patch": [8, 16, 16], "steps": 120}
SYNTHETIC: dict[str, dict[str, Any]] = {
    "Dataset011_Plain": {**_TINY, **_NO_MIRROR, "data": "LPS", "folds": [0, 1], "export": "exported.zip"},
    "Dataset012_ResEnc": {
        **{**_TINY, **_RESENC, "data": "RIA", "regions": {"both": [1, 2], "left": [2]}, "folds": [0, 1]},
        **{**_NO_MIRROR, "configuration": "3d_lowres", "changes": {"spacing": [4.5, 1.3, 1.3]}},
    },
    "Dataset013_Slices": {**_TINY, "data": "RAS", "configuration": "2d", "patch": [16, 16], "old_plans": True},
}
Case = tuple[Volume, Volume]


def phantom(seed: int, axes: str) -> Case:
    """Two balls side by side in a body with zeros round it, as CT and MRI. The left one is a little brighter."""
    random, spacing = np.random.default_rng(seed), np.array([1.0, 1.0, 4.0]) * (1 + seed % 3 / 10)
    mm = (np.indices((32, 26, 14)).T - [15.5, 12.5, 6.5]).T * spacing[:, None, None, None]

    def ball(x: float, y: float, radius: float) -> np.ndarray:
        return radius > np.linalg.norm((mm.T - [x, y, 0] - random.uniform(-1, 1, 3)) * [1, 1, 0.45], axis=-1).T

    label = (ball(6, 0, 5) + 2 * ball(-6, 0, 5)).clip(0, 2).astype(np.uint8)
    body = np.abs(mm.T / spacing / [13, 10.5, 6]).max(axis=-1).T < 1
    shown = np.where(ball(6, 9, 2.2) & (seed % 2 == 0), 1, label)  # a speck that post-processing removes
    channels = [
        np.choose(shown, levels) + random.normal(0, 12, label.shape) for levels in ([-90, 150, 260], [90, 200, 40])
    ]
    affine = np.diag([*spacing, 1])
    return Volume((np.stack(channels) * body).astype(np.int16), affine).oriented(axes), Volume(label, affine).oriented(
        axes
    )


def cases_of(source: str, data: Path | None) -> tuple[list[Case], list[Case], dict[str, Any]]:
    """The training cases, the test cases and the dataset.json."""
    if data is None:
        cases = [phantom(seed, source) for seed in range(13)]
        channels = {"LPS": ["CT"], "RIA": ["CT", "T2"], "RAS": ["rescale_to_0_1"]}[source]
        cases = [(Volume(scan.array[: len(channels)], scan.affine), label) for scan, label in cases]
        if source == "LPS":  # a part of each ball once more, for the post-processing to remove
            scan, label = cases[-1]
            cases[-1] = Volume(np.concatenate([scan.array, scan.array[:, :, :14]], axis=2), scan.affine), label
        return cases[:10], cases[10:], {"channel_names": channels, "labels": {1: "right", 2: "left"}}
    labels = sorted((data / source).glob("labelsTr/[!.]*"))[::4][: 12 if source == "cardiac_mri" else 14]
    described = read_description(data / source / "dataset.json")
    cases = [(read_volume(data / source / "imagesTr" / path.name), read_mask(path)) for path in labels]
    return cases[:10], cases[10:], {"channel_names": described.channels, "labels": described.labels}


def write_scan(folder: Path, name: str, scan: Volume) -> None:
    for channel, array in enumerate(scan.array):
        write_volume(folder / f"{name}_{channel:04}.nii.gz", Volume(array, scan.affine))


def write_dataset(work: Path, name: str, source: str, regions: Any, data: Path | None) -> None:
    (training, test, described), raw = cases_of(source, data), work / "raw" / name
    for number, (scan, label) in enumerate(training):
        write_scan(raw / "imagesTr", f"case{number}", scan)
        write_volume(raw / "labelsTr" / f"case{number}.nii.gz", Volume(label.array, scan.affine))
    for number, (scan, _) in enumerate(test):
        if number % 2:
            margins = [(0, 0), (3, 2), (0, 4), (1, 2)]
            scan = Volume(np.pad(scan.array, margins), scan.affine @ np.diag([1.13, 0.91, 1.07, 1]))
        write_scan(work / "scans" / name, f"test{number}", scan)
    labels = regions or {organ: value for value, organ in described["labels"].items()}
    description: dict[str, Any] = {
        "channel_names": dict(enumerate(described["channel_names"])),
        "labels": {"background": 0, **labels},
    }
    description |= {"regions_class_order": [1, 2]} if regions else {}
    write_json(raw / "dataset.json", description | {"numTraining": len(training), "file_ending": ".nii.gz"})


def run_nnunet(work: Path, venv: Path, name: str, recipe: dict[str, Any]) -> None:
    """The paths are relative, because nnU-Net writes them into its files."""
    folders = {f"nnUNet_{part}": part for part in ("raw", "preprocessed", "results")}
    environment = {**os.environ, **folders, "nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": "1", "PYTHONPATH": ""}

    def run(program: str, *arguments: object) -> None:
        with (work / f"{name}.log").open("a") as log:
            command = list(map(str, [venv / "bin" / program, *arguments]))
            subprocess.run(command, check=True, cwd=work, env=environment, stdout=log, stderr=log)

    if not any(work.glob(f"results/{name}/*/fold_0/checkpoint_final.pth")):
        run(
            "python",
            Path(__file__).with_name("train.py").resolve(),
            json.dumps(recipe | {"dataset": int(name[7:10])}),
        )
    model = next(work.glob(f"results/{name}/*__*__*"))
    trainer, plans, configuration = model.name.split("__")
    if not any(work.glob(f"theirs/{name}/*.nii.gz")):
        run(
            *("nnUNetv2_predict", "-i", f"scans/{name}", "-o", f"theirs/{name}", "-d", name, "-c", configuration),
            *("-tr", trainer, "-p", plans, "-f", *recipe.get("folds", [0]), "-device", "cpu", "-npp", 0, "-nps", 0),
        )
        for steps in model.glob("crossval_*/postprocessing.pkl"):
            run(
                "nnUNetv2_apply_postprocessing",
                "-i",
                f"theirs/{name}",
                "-o",
                f"cleaned/{name}",
                "-pp_pkl_file",
                steps,
                "-np",
                1,
            )


def agreement(work: Path, name: str) -> Iterator[str]:
    bundle, turned, ours = (work / part / name for part in ("bundles", "turned", "ours"))
    for path in (work / "scans" / name).iterdir():
        scan = read_volume(path).oriented("PIR")
        write_volume(turned / path.name, Volume(scan.array[0], scan.affine))
    for command in (
        ["import-nnunet", work / "results" / name, bundle, "--training_scans", work / "raw" / name, "--overwrite"],
        ["predict", bundle, turned, ours, "--largest_component", "False", "--overwrite", "True", *FLAGS],
    ):
        if voxmix(list(map(str, command))):
            sys.exit(1)
    pairs = []
    for path in sorted(work.glob(f"theirs/{name}/*.nii.gz")):
        theirs = read_mask(path)
        pairs.append((read_mask(ours / path.name).oriented(theirs.axes).array, theirs.array))
    for value, organ in read_description(work / "raw" / name / "dataset.json").labels.items():
        sizes = np.array(
            [[np.sum(mask == value) for mask in (*pair, pair[0] * (pair[0] == pair[1]))] for pair in pairs]
        )
        present = sizes[sizes[:, :2].any(axis=1)]
        dice = f"{np.min(2 * present[:, 2] / present[:, :2].sum(axis=1)):.4f}" if len(present) else "never predicted"
        yield f"{name:<20}{organ:<22}{dice} in {len(present)} of {len(pairs)} scans, of {sizes[:, 1].tolist()} voxels"


def store(work: Path) -> None:
    files = ("*/plans.json", "*/dataset.json", "*/fold_*/checkpoint_final.pth")
    patterns = [f"results/Dataset01[23]_*/{name}" for name in files] + ["exported.zip", "raw/Dataset011_*/**/*.*"]
    patterns += [f"{part}/Dataset01?_*/*.nii.gz" for part in ("scans", "theirs", "cleaned")]
    with tarfile.open(STORED, "w:xz") as archive:
        for path in sorted(path for pattern in patterns for path in work.glob(pattern)):
            archive.add(path, path.relative_to(work))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to voxmix predict.")
    parser.add_argument("venv", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", type=int, help="the numbers of some of the models")
    parser.add_argument("--store", action="store_true")
    arguments, FLAGS = parser.parse_known_args()
    work, lines = arguments.work.resolve(), list[str]()
    models = REAL if arguments.data else SYNTHETIC
    chosen = [name for name in models if not arguments.only or int(name[7:10]) in arguments.only]
    for name in chosen:
        recipe = dict(models[name])
        write_dataset(work, name, recipe.pop("data"), recipe.pop("regions", None), arguments.data)
        run_nnunet(work, arguments.venv.absolute(), name, recipe)
    for name in chosen:
        lines += agreement(work, name)
    print("\n".join(lines))
    if arguments.store:
        store(work)
