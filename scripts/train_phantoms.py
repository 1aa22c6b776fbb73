"""Make synthetic pelvic CTs with a planning CT's field of view, and train the cpu model that the benchmarks use.

FOLDER gets train/ (512×512×489 mm in voxels of 2×2×3 mm), test/ (512×512×163 at 1×1×3 mm) and model/.
"""

import argparse
from pathlib import Path

from voxmix.bundle.launch import run_bundle
from voxmix.dataset.phantoms import LABELS, make_phantom
from voxmix.image.io import write_volume
from voxmix.util.console import progress
from voxmix.util.files import write_json


def write_set(folder: Path, clinics: str, seeds: range, side: int) -> None:
    for number in progress(seeds, folder.name):
        files = [folder / part / f"{folder.name}_{number}.nii.gz" for part in ("images", "labels")]
        if not all(file.is_file() for file in files):
            shape, spacing = (side, side, 163), (512 / side, 512 / side, 3)
            for file, volume in zip(
                files, make_phantom(clinics[number % len(clinics)], number, shape=shape, spacing=spacing), strict=True
            ):
                write_volume(file, volume, "synthetic")
    write_json(folder / "dataset.json", {"modality": {"0": "CT"}, "labels": {0: "background", **LABELS}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_set(folder / "train", "AB", range(15), 256)
    run_bundle("training", "conv", folder / "train", folder / "model", preset="cpu", max_steps=450, fold="all")
    write_set(folder / "test", "C", range(100, 106), 512)


if __name__ == "__main__":
    main()
