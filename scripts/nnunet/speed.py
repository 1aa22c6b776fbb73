"""An imported model against nnUNetv2_predict on a CPU: whole commands, with the same weights, fold and mirroring.

DATA holds pelvis_ct and hippocampus, and VENV is an environment of its own with nnunetv2. nnU-Net plans its 3d_fullres
network and keeps its random weights, which take as long as trained ones.

ct           A model of 1.5 mm on a crop of the pelvic CT that takes eight windows, without mirroring.
hippocampus  Unlabelled scans of Decathlon Task04, with mirroring. The shipped bundle runs too.

Memory is the peak of the largest process, and of all of a command's processes together. It needs Linux.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from voxmix.dicom.export import read_export
from voxmix.image.io import read_mask, write_volume
from voxmix.image.volume import Volume, bounding_box
from voxmix.util.files import read_json, write_json

CT_SPACING = 1.5
_ORGANS = {
    "ct": ["prostate", "bladder", "rectum", "femur_left", "femur_right"],
    "hippocampus": ["anterior", "posterior"],
}


def family(process: int) -> list[int]:
    children = (
        child for path in Path(f"/proc/{process}/task").glob("*/children") for child in path.read_text().split()
    )
    return [process, *(descendant for child in children for descendant in family(int(child)))]


def measure(command: Sequence[object], environment: Mapping[str, str]) -> tuple[float, float, float, float]:
    """Seconds on the wall and of CPU, and the two peaks in GiB. Pages that processes share count once."""
    with tempfile.TemporaryFile("w+") as log:
        started, together, ticks = time.perf_counter(), 0, 0
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.02)
            with suppress(OSError):
                if (ticks := ticks + 1) % 25 == 0:
                    texts = "".join(Path(f"/proc/{member}/smaps_rollup").read_text() for member in family(process.pid))
                    together = max(together, sum(map(int, re.findall(r"^Pss: +(\d+)", texts, re.M))))
        seconds, (_, process.returncode, usage) = time.perf_counter() - started, ended
        if process.returncode:
            log.seek(0)
            sys.exit(log.read()[-3000:])
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, max(together, usage.ru_maxrss) / 2**20


def pelvis(data: Path, work: Path) -> tuple[Volume, Volume]:
    with tarfile.open(data / "pelvis_ct" / "dicom.tar.xz") as archive:
        archive.extractall(work / "dicom", filter="data")
    (series,) = read_export(work / "dicom").series.values()
    scan = series.read()
    return Volume(scan.array.astype(np.int16), scan.affine), read_mask(data / "pelvis_ct" / "manual.nii.gz").boxed(scan)


def crop(scan: Volume, label: Volume, patch: Sequence[int]) -> Volume:
    """Round the organs, one and a half patches along each axis: two windows."""
    shape = (1.5 * CT_SPACING * np.array(patch[::-1]) / scan.spacing).astype(int)
    centre = [(part.start + part.stop) // 2 for part in bounding_box(label.array) or ()]
    return scan.boxed(scan.window(np.clip(centre - shape // 2, 0, scan.shape - shape), shape))


def copy(files: Sequence[Path], folder: Path, suffix: str) -> None:
    folder.mkdir(parents=True)
    for file in files:
        shutil.copyfile(file, folder / file.name.replace(".nii", f"{suffix}.nii"))


def prepare(row: str, work: Path, arguments: argparse.Namespace, environment: Mapping[str, str]) -> None:
    """Leave the model in ``results`` and ``bundle``, and the ``scans``."""
    raw, source = work / "raw" / "Dataset001_Benchmark", arguments.data / "hippocampus"
    recipe: dict[str, object] = {"dataset": 1, **({"widths": [4, 8, 8], "patch": [32] * 3} if arguments.small else {})}
    if row == "ct":
        scan, label = pelvis(arguments.data, work)
        write_volume(raw / "imagesTr" / "pelvis_0000.nii.gz", scan)
        write_volume(raw / "labelsTr" / "pelvis.nii.gz", label)
        recipe["spacing"] = [CT_SPACING] * 3
    else:
        labels = sorted(source.glob("labelsTr/[!.]*"))[: 5 if arguments.small else None]
        copy(labels, raw / "labelsTr", "")
        copy([source / "imagesTr" / label.name for label in labels], raw / "imagesTr", "_0000")
        copy(
            sorted(source.glob("imagesTs/[!.]*"))[: 2 if arguments.small else arguments.scans], work / "scans", "_0000"
        )
    names = {name: value for value, name in enumerate(["background", *_ORGANS[row]])}
    description = {"channel_names": {0: "CT" if row == "ct" else "MRI"}, "labels": names, "file_ending": ".nii.gz"}
    write_json(raw / "dataset.json", description | {"numTraining": len([*raw.glob("labelsTr/*")])})
    driver = Path(__file__).with_name("train.py")
    measure([arguments.venv / "bin" / "python", driver, json.dumps(recipe)], environment)
    plan = read_json(next(work.glob("results/*/*/plans.json")))["configurations"]["3d_fullres"]
    if row == "ct":
        write_volume(work / "scans" / "pelvis_0000.nii.gz", crop(scan, label, plan["patch_size"]))
    example = ["--training_scans", next(raw.glob("imagesTr/*"))]
    measure([sys.executable, "-m", "voxmix", "import-nnunet", work / "results", work / "bundle", *example], environment)
    print(f"\n{row}: patch {plan['patch_size']}, widths {plan['architecture']['arch_kwargs']['features_per_stage']}")


def contest(row: str, work: Path, arguments: argparse.Namespace, flags: Sequence[str]) -> None:
    folders = {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}
    environment = {**os.environ, **folders, "VOXMIX_CACHE": str(work / "cache")}
    prepare(row, work, arguments, environment)
    mirror = row == "hippocampus" if arguments.mirror is None else arguments.mirror
    theirs = [arguments.venv / "bin" / "nnUNetv2_predict", "-d", 1, "-c", "3d_fullres", "-f", 0, "-device", "cpu"]
    theirs += [*["--disable_tta"] * (not mirror), "-i", work / "scans", "-o", work / "out"]
    ours = [work / "scans", work / "out", "--mirror", mirror, *flags]
    predict = [sys.executable, "-m", "voxmix", "predict"]
    commands = {"nnU-Net": theirs} | (
        {"nnU-Net, no workers": [*theirs, "-npp", 0, "-nps", 0]} if arguments.lean else {}
    )
    for variant in arguments.variant or [""]:
        commands[f"voxmix {variant}"] = [*predict, work / "bundle", *ours, *shlex.split(variant)]
    if row == "hippocampus" and not arguments.small:
        commands["the shipped bundle"] = [*predict, "hippocampus", *ours[:4]]
    results: dict[str, list[tuple[float, ...]]] = {name: [] for name in commands}
    reference = np.zeros(0)
    for _ in range(arguments.rounds):
        for name, command in commands.items():
            figures = measure(command, environment)
            masks = np.concatenate([read_mask(path).array.ravel() for path in sorted(work.glob("out/*.nii.gz"))])
            reference = reference if reference.size else masks
            results[name].append((*figures, float(np.mean(masks == reference))))
            shutil.rmtree(work / "out")
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in results.items()
    }
    first = medians["nnU-Net"]
    for name, (wall, cpu, largest, together, same) in medians.items():
        rounds = ", ".join(f"{timing[0]:.1f}" for timing in results[name])
        print(
            f"{name:<32}{wall:7.1f} s ({first[0] / wall:.2f}× as fast; {rounds}) {cpu:7.1f} s CPU  "
            f"largest {largest:.2f} GiB ({largest / first[2]:.0%})  together {together:.2f} GiB "
            f"({together / first[3]:.0%})  {same:.2%} of voxels as nnU-Net's",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other flags go to voxmix predict.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("venv", type=Path)
    parser.add_argument("--rows", nargs="+", choices=list(_ORGANS), default=list(_ORGANS))
    parser.add_argument(
        "--variant", action="append", help="one more run of voxmix, as in --variant='--precision float32'"
    )
    parser.add_argument("--mirror", action=argparse.BooleanOptionalAction, help="on both sides, in every row")
    parser.add_argument("--lean", action="store_true", help="also run nnU-Net without its worker processes")
    parser.add_argument("--scans", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=1, help="only the first has no compiled model in the cache")
    parser.add_argument("--small", action="store_true", help="a tiny network, to try the script")
    arguments, flags = parser.parse_known_args()
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as temporary:
            contest(row, Path(temporary), arguments, flags)


if __name__ == "__main__":
    main()
