"""Importing one patient's DICOM folder: 'voxmix import-dicom' against 'plastimatch convert', as whole commands.

Each writes the scan and one label map as .nii.gz. voxmix takes the organs that it drafts, and plastimatch, which
cannot choose, all the structures; so it is also timed on the scan alone, uncompressed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from contest import alternate

VOXMIX = [sys.executable, "-m", "voxmix", "import-dicom"]


def run(name: str, command: list[str], peaks: dict[str, float]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        words = [word.replace("{out}", scratch) for word in command]
        _, status, usage = os.wait4(subprocess.Popen(words, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{name} failed")
    peaks[name] = max(peaks.get(name, 0), usage.ru_maxrss * 1024 / 1e9)  # Linux counts in KiB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="one series and its RTSTRUCT, with no subfolders")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peaks: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as temporary:
        draft = Path(temporary, "draft")
        subprocess.run([*VOXMIX, arguments.folder, draft], check=True, stdout=subprocess.DEVNULL)
        scan = ["plastimatch", "convert", "--input", arguments.folder, "--output-img"]
        commands = {
            "plastimatch": [*scan, "{out}/scan.nii.gz", "--output-labelmap", "{out}/labels.nii.gz"],
            "plastimatch, scan alone": [*scan, "{out}/scan.nii"],
            "voxmix": [*VOXMIX, arguments.folder, "{out}/data", "--organs", str(draft / "organs.yaml")],
        }
        alternate({name: partial(run, name, command, peaks) for name, command in commands.items()}, arguments.rounds)
    for name, peak in peaks.items():
        print(f"{name:<24}{peak:7.2f} GB at most")
