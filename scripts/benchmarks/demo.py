"""A CT series from DICOM to RTSTRUCT with the demo's model, whole commands, against an earlier release.

OLD is a checkout of that release. Each release trains its demo's model into FOLDER, unless it is there already. This
release predicts with both models, once before the timed rounds to fill the cache of compiled models.
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from contest import alternate

from voxmix.dataset.phantoms import write_phantoms

#: The bundle and the preset that ``voxmix demo`` trains for two minutes, at commit 31aed02 and now.
DEMOS = {"old": ("conv", "cpu"), "new": ("unet", "auto")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dicom", type=Path)
    parser.add_argument("old", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="0 only trains")
    parser.add_argument("--max_steps", help="train for this many steps instead of two minutes")
    parser.add_argument("--cases", type=int, default=10, help="phantoms for each of two clinics")
    arguments = parser.parse_args()
    folder, packages = arguments.folder, {"old": arguments.old / "shared", "new": Path(__file__).parents[2] / "shared"}

    def voxmix(release: str, *words: object) -> None:
        environment = os.environ | {"PYTHONPATH": str(packages[release]), "VOXMIX_CACHE": str(folder / "cache")}
        done = subprocess.run([sys.executable, "-m", "voxmix", *map(str, words)], env=environment, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())

    def predict(release: str, model: str, *settings: str) -> None:
        out = folder / "-".join([release, model, *settings[1::2]])
        voxmix(release, "predict", folder / model, arguments.dicom, out, "--format=rtstruct", "--overwrite", *settings)

    length = ["--max_steps", arguments.max_steps] if arguments.max_steps else ["--max_minutes", 2]
    if not (folder / "data" / "dataset.json").is_file():
        write_phantoms(folder / "data", dict.fromkeys("AB", arguments.cases))
    for release, (bundle, preset) in DEMOS.items():
        if not (folder / release / "models" / "model.pt").is_file():
            voxmix(release, "train", bundle, folder / "data", folder / release, "--preset", preset, *length)
    if arguments.rounds:
        ours = {f"now, {model} model": partial(predict, "new", model) for model in ("new", "old")}
        print("With nothing compiled:")
        for path in folder.glob("cache/compiled/*.blob"):
            path.unlink()
        alternate(ours, 1)
        print(f"Medians of {arguments.rounds} round(s):")
        plain = partial(predict, "new", "new", "--runtime", "torch", "--precision", "float32")
        others = {"now, new model, plain": plain, "then, old model": partial(predict, "old", "old")}
        alternate(ours | others, arguments.rounds)


if __name__ == "__main__":
    main()
