"""How closely imported stand-ins for TotalSegmentator's models agree with its own resampling, cropping and merging.

VENV is an environment of its own with TotalSegmentator. The scans are synthetic, and those of --ct and --mr.
Masks that TotalSegmentator has left in WORK are not made again. --store writes the file that the tests read.
"""

import argparse
import io
import re
import subprocess
import tarfile
from pathlib import Path

import numpy as np
from scipy import ndimage

from voxmix.cli import main as voxmix
from voxmix.image.io import read_mask, read_volume, write_volume
from voxmix.image.volume import Volume
from voxmix.nnunet.totalsegmentator import CONVENTIONS
from voxmix.util.files import read_json

STORED = Path(__file__).parents[2] / "tests" / "nnunet" / "total.tar.xz"
_CONFIGURATIONS = {"total": "total", "total_mr": "total_mr", "kidney_cysts": "Dataset789_kidney_cyst_501subj"}
_LOCATOR = "Dataset298_TotalSegmentator_total_6mm_1559subj"


def phantom(task: str) -> Volume:
    """A textured body with one bright ball. It lies in air for CT, and in zeros for MRI."""
    shape, spacing = ((44, 40, 30), (2.6, 2.6, 4.0)) if task == "kidney_cysts" else ((47, 39, 19), (1.1, 0.9, 2.5))
    place = np.indices(shape).T / shape - 0.5
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 1500, shape), 1.5).round(-1)
    texture[np.linalg.norm(place - [0.2, -0.1, 0.1], axis=-1).T < 0.11] = 1200
    body = np.linalg.norm(place, axis=-1).T < 0.42
    array = np.where(body, texture + 800, 0) if task == "total_mr" else np.where(body, texture, -1000)
    return Volume(array.astype(np.int16), np.diag([*spacing, 1])).oriented("PIL" if task == "total_mr" else "LPS")


def check_conventions(published: dict) -> None:
    """Our table against TotalSegmentator's."""
    theirs = {re.sub(r"^Dataset|_\d+subj", "", name): settings for name, settings in published.items()}
    assert theirs.keys() == CONVENTIONS.keys(), theirs.keys() ^ CONVENTIONS.keys()
    for name, settings in theirs.items():
        ours = CONVENTIONS[name]
        assert np.allclose(ours.zoom or 0, settings["resample"] or 0, rtol=1e-6), name
        assert {*ours.crop} == {*(settings["crop"] or ())} and ours.licensed == settings["commercial"], name
        assert ours.all_folds == (settings["folds"] != [0]) and (ours.task or ours.labels == settings["kept"]), name
        assert ours.task == settings["task"] * isinstance(settings["task_id"], list), name
    print(f"The conventions of all {len(theirs)} models are TotalSegmentator's.")


def agreement(*files: Path) -> str:
    ours, theirs = (read_mask(file).array.ravel() for file in files)
    both = np.bincount(ours[ours == theirs], minlength=256)[1:]
    sizes = (np.bincount(ours, minlength=256) + np.bincount(theirs, minlength=256))[1:]
    dice = 2 * both[sizes > 0] / sizes[sizes > 0]
    return (
        f"{np.sum(ours != theirs)} of {ours.size} voxels differ. The Dice of {len(dice)} labels is "
        f"{2 * both.sum() / sizes.sum():.4f} pooled, {dice.mean():.4f} on average and {dice.min():.4f} at least."
    )


def run(*words: object) -> None:
    if voxmix([*map(str, words), "--overwrite", "True"]):
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--ct", type=Path, nargs="*", default=[])
    parser.add_argument("--mr", type=Path, nargs="*", default=[])
    parser.add_argument("--store", action="store_true")
    arguments = parser.parse_args()
    work, results = arguments.work, arguments.work / "results"
    for task in _CONFIGURATIONS:
        write_volume(work / "scans" / task / "phantom.nii.gz", phantom(task))
        for number, path in enumerate({"total": arguments.ct, "total_mr": arguments.mr}.get(task, ())):
            scan = read_volume(path)
            write_volume(work / "scans" / task / f"real{number}.nii.gz", Volume(scan.array[0], scan.affine))
    subprocess.run([arguments.venv / "bin" / "python", Path(__file__).with_name("total_peer.py"), work], check=True)
    check_conventions(read_json(work / "published.json"))
    run("import-nnunet", results / _LOCATOR, work / "locator")
    for task, name in _CONFIGURATIONS.items():
        source, flags = (
            ([results, "-c", name], []) if name == task else ([results / name], ["--locator", work / "locator"])
        )
        run("import-nnunet", *source, work / task)
        run("predict", work / task, work / "scans" / task, work / "ours" / task, "--precision", "float32", *flags)
        for path in sorted(work.glob(f"theirs*/{task}/*.nii.gz")):
            print(f"{path.relative_to(work)}: {agreement(work / 'ours' / task / path.name, path)}")
    if arguments.store:
        with tarfile.open(STORED, "w:xz") as archive:
            for path in sorted([*results.rglob("*.*"), *work.glob("[st]*/*/phantom.nii.gz")]):
                entry = tarfile.TarInfo(path.relative_to(work).as_posix())
                entry.size = path.stat().st_size
                archive.addfile(entry, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    main()
