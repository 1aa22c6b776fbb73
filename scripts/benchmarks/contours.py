"""Whole commands on contours: the pelvic CT against another voxmix, 100 structures on its grid, and many cases."""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from voxmix.image.io import read_grid, write_volume
from voxmix.image.volume import Volume


def run(*words: object, package: Path | None = None) -> tuple[float, float]:
    """A command's processor seconds, and its peak memory in GiB. ``package`` is the folder of another voxmix."""
    environment = os.environ | ({"PYTHONPATH": str(package)} if package else {})
    command = [sys.executable, "-m", "voxmix", *map(str, words)]
    with tempfile.TemporaryFile() as log:
        _, status, usage = os.wait4(subprocess.Popen(command, env=environment, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode()[-2000:])
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def pelvis(data: Path, work: Path, other: Path, rounds: int) -> None:
    (work / "manual.yaml").write_text("{prostate: Prostata, bladder: Vescica, rectum: Retto}")
    (work / "dl.yaml").write_text("{prostate: Prostate_DL, bladder: Bladder_DL, rectum: Anorectum_DL}")
    names = ["--organs", work / "manual.yaml", "--prediction_organs", work / "dl.yaml"]
    jobs: dict[str, list[object]] = {
        "label maps": [data / "auto_dl.nii.gz", data / "manual.nii.gz", work / "maps"],
        "RTSTRUCT": [work / "ct", work / "ct", work / "contours", *names],
    }
    for name, words in jobs.items():
        seconds = [[run("score", *words, package=package)[0] for package in (None, other)] for _ in range(rounds)]
        ours, theirs = map(median, zip(*seconds, strict=True))
        print(f"score, {name}: {ours:.1f} s against {theirs:.1f} s, {ours / theirs:.2f} times", flush=True)


def hundred(data: Path, work: Path) -> None:
    """Balls of 20 to 150 mm radius, all near the middle of the scan, so that most of them overlap."""
    grid, random = read_grid(data / "manual.nii.gz"), np.random.default_rng(0)
    x, y, z = np.ix_(
        *((np.arange(side) - side / 2) * step for side, step in zip(grid.shape, grid.spacing, strict=True))
    )
    for number in range(100):
        centre, radius = random.uniform(-60, 60, 3), random.uniform(20, 50 if number % 10 else 150)
        inside = (x - centre[0]) ** 2 + (y - centre[1]) ** 2 < radius**2 - (z - centre[2]) ** 2
        name = f"ball_{number}" if number else "body"
        write_volume(work / "masks" / f"{name}.nii.gz", Volume(inside.view(np.uint8), grid.affine))
    dose = np.exp(-(x[::3] ** 2 + y[:, ::3] ** 2 + z**2) / 100**2).astype(np.float32)
    write_volume(work / "dose.nii", Volume(70 * dose, grid.affine @ np.diag([3, 3, 1, 1])))
    masks, ct = work / "masks", work / "ct"
    jobs: dict[str, list[object]] = {
        "convert to RTSTRUCT": ["convert", masks, ct, work / "rtstruct", "--format", "rtstruct"],
        "convert to SEG": ["convert", masks, ct, work / "seg", "--format", "seg"],
        "score masks against RTSTRUCT": ["score", masks, work / "rtstruct", work / "a", "--images", ct],
        "score SEG against RTSTRUCT": ["score", work / "seg", work / "rtstruct", work / "b", "--images", ct],
        "dvh of masks": ["dvh", work / "dose.nii", masks, work / "c"],
    }
    for name, words in jobs.items():
        seconds, gib = run(*words)
        print(f"100 structures, {name}: {gib:.2f} GiB, {seconds:.0f} s", flush=True)


def many_cases(work: Path) -> None:
    mask, dose = np.pad(np.ones((4, 4, 4), np.uint8), 2), np.indices((8, 8, 8), np.float32)[0]
    for count in (1, 500, 1000, 2000):
        for number in range(count):
            for folder, array in (("cases", mask), ("doses", dose)):
                write_volume(work / folder / f"case{number}.nii", Volume(array, np.eye(4)))
        seconds, _ = run("dvh", work / "doses", work / "cases", work / "dvh")
        print(f"dvh, {count} cases: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the pelvic CT's folder, with dicom.tar.xz and its label maps")
    parser.add_argument("other", type=Path, help="the folder that holds the package of the voxmix to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, tarfile.open(arguments.data / "dicom.tar.xz") as archive:
        archive.extractall(Path(temporary, "ct"), filter="data")
        pelvis(arguments.data, Path(temporary), arguments.other, arguments.rounds)
        many_cases(Path(temporary))
        hundred(arguments.data, Path(temporary))
