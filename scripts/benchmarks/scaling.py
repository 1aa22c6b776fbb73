"""Time and peak memory of 'voxmix predict' for ten times the scans, and for a scan ten times as long."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from voxmix.image.io import read_image, write_volume
from voxmix.image.volume import Volume


def measure(bundle: str, scans: Path, settings: list[str]) -> tuple[float, float]:
    started, command = time.perf_counter(), ["predict", bundle, str(scans), f"{scans}-masks", *settings]
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "voxmix", *command]).pid, 0)
    if status:
        sys.exit("the run failed")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20  # Linux counts in KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Settings of 'voxmix predict' may follow.")
    parser.add_argument("bundle")
    parser.add_argument("scan", type=Path, help="a .nii.gz file")
    parser.add_argument("--scans", type=int, default=2, help="the smaller number of scans")
    arguments, settings = parser.parse_known_args()
    scan = read_image([arguments.scan]).oriented("RAS")
    with tempfile.TemporaryDirectory() as temporary:
        cases = {"as it is": (1, 1), "ten times the scans": (10, 1), "ten times as long": (1, 10)}
        results = {}
        for name, (times, length) in cases.items():
            first = Path(temporary, name, "0.nii.gz")
            write_volume(first, Volume(np.tile(scan.array[0], (1, 1, length)), scan.affine))
            for number in range(1, times * arguments.scans):
                shutil.copyfile(first, first.with_name(f"{number}.nii.gz"))
            results[name] = measure(arguments.bundle, first.parent, settings)
    for name, (seconds, peak) in results.items():
        ratios = np.divide((seconds, peak), results["as it is"])
        print(f"{name:<22}{seconds:7.1f} s ({ratios[0]:.1f}×) {peak:6.2f} GiB ({ratios[1]:.2f}×)")


if __name__ == "__main__":
    main()
