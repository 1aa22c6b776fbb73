"""The results page's rows on few labels and on other sites, by the commands that a user would give.

    python scripts/benchmarks/few_labels.py DATA_FOLDER OUT [ROW...]

DATA_FOLDER holds cardiac_mri, cardiac_mri_scribbles, head_neck_ct, hippocampus and prostate_mri. Each ROW is a pattern
for the names of the runs, such as 'cardiac_3_*'; without any, all run, in six hours. Finished runs are kept in
OUT/scores.json, and the same command goes on. The runs have time limits, so keep the machine free.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from voxmix.bundle.record import read_record
from voxmix.config.settings import Settings
from voxmix.dataset.cases import Case
from voxmix.dataset.layouts import find_cases
from voxmix.planning.cohort import Cohort

Scores = dict[str, float]


def voxmix(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "voxmix", *map(str, words)], check=True)


def train(data: Path, run: Path, minutes: float, *flags: object) -> None:
    voxmix("train", "unet", data, run, "--preset", "auto", "--max_minutes", minutes, *flags)


def scores(run: Path, table: Path) -> Scores:
    with table.open(encoding="utf-8-sig") as stream:
        rows = [row for row in csv.DictReader(stream) if row["dice"]]
    organs = {row["organ"] for row in rows}
    means = {
        name: fmean(fmean(float(row[name]) for row in rows if row["organ"] == organ) for organ in organs)
        for name in ("dice", "hd95_mm")
    }
    return means | {"steps": read_record(run).steps, "cases": len({row["case"] for row in rows})}


def copied(cases: Iterable[Case], folder: Path, labels: bool = False) -> Path:
    """A folder with the cases' scans under ``images``, and if asked their labels."""
    for case in cases:
        for part, path in {"images": case.images[0], **({"labels": case.label} if labels else {})}.items():
            (folder / part).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / part / path.name)
    return folder


def few(data: Path, count: int, draw: int, unlabelled: bool, others: Path | None, folder: Path) -> Scores:
    """Fold 0 is tested on. With ``others``, a fifth of the unlabelled scans are of that other body part."""
    cohort = Cohort(Settings(dataset_dir=data))
    cohort.require()
    pool, test = (list(map(Case.from_item, items)) for items in (cohort.training, cohort.held_out))
    patients = np.random.RandomState(draw).permutation(sorted({case.patient for case in pool}))[:count]
    labelled = [case for case in pool if case.patient in patients]
    fold = {"train": [case.name for case in labelled], "val": [case.name for case in test]}
    (splits := folder / "splits.json").write_text(json.dumps([fold]))
    scans = [case for case in pool if case not in labelled]
    scans += find_cases(others).cases[: len(scans) // 4] if others else ()
    flags = ["--unlabelled", copied(scans, folder / "unlabelled")] if unlabelled else []
    train(data, folder / "run", 10, "--splits", splits, "--seed", draw, *flags)
    voxmix("evaluate", folder / "run", data, folder / "scores", "--splits", splits)
    return scores(folder / "run", folder / "scores" / "cases.csv")


def whole(data: Path, scribbles: Path | None, folder: Path, fold: int = 0) -> Scores:
    """Trained on all of the other folds, or on their ``scribbles``, and scored against the full labels."""
    if scribbles:
        scribbles = shutil.copytree(scribbles, folder / "data", dirs_exist_ok=True, copy_function=shutil.copyfile)
        shutil.copytree(data / "imagesTr", scribbles / "imagesTr", dirs_exist_ok=True, copy_function=shutil.copyfile)
        shutil.copyfile(data / "cases.csv", scribbles / "cases.csv")
    train(scribbles or data, folder / "run", 10, "--fold", fold)
    voxmix("evaluate", folder / "run", data, folder / "scores")
    return scores(folder / "run", folder / "scores" / "cases.csv")


def site(data: Path, name: str, folder: Path) -> Scores:
    """Trained on the other sites, and then adapted to this one's scans. Their labels serve only for the scores."""
    cases = find_cases(data).cases
    there = copied((case for case in cases if case.columns["site"] == name), folder / "there", labels=True)
    known = copied((case for case in cases if case.columns["site"] != name), folder / "known", labels=True)
    described = json.loads((data / "dataset.json").read_text())
    (known / "dataset.json").write_text(
        json.dumps({key: described[key] for key in described if "train" not in key.lower()})
    )
    train(known, folder / "run", 3, "--fold", "all")
    train(
        known, folder / "adapted", 2, "--fold", "all", "--pretrained", folder / "run", "--unlabelled", there / "images"
    )
    found = {}
    for run in ("run", "adapted"):
        voxmix("predict", folder / run, there / "images", folder / f"{run}_masks")
        voxmix("score", folder / f"{run}_masks", there / "labels", folder / f"{run}_scores")
        found[run] = scores(folder / run, folder / f"{run}_scores" / "cases.csv")
    return found["run"] | {f"adapted_{key}": value for key, value in found["adapted"].items()}


def runs(data: Path) -> Iterator[tuple[str, Callable[[Path], Scores]]]:
    hearts, necks, glands = data / "cardiac_mri", data / "head_neck_ct", data / "prostate_mri"
    for name in ("BIDMC", "HK", "RUNMC", "UCL"):
        yield f"prostate_{name}", partial(site, glands, name)
    yield "cardiac_all", partial(whole, hearts, None)
    yield "cardiac_scribbles", partial(whole, hearts, data / "cardiac_mri_scribbles")
    yield "head_neck_all", partial(whole, necks, None)
    for fold in range(5):
        yield f"hippocampus_{fold}", partial(whole, data / "hippocampus", None, fold=fold)
    for kind, unlabelled in (("with", True), ("without", False)):
        yield f"head_neck_5_{kind}", partial(few, necks, 5, 0, unlabelled, None)
        for count in (1, 3, 7):
            for draw in range(3):
                yield f"cardiac_{count}_{kind}_{draw}", partial(few, hearts, count, draw, unlabelled, None)
    yield "cardiac_3_mixed_0", partial(few, hearts, 3, 0, True, glands)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", nargs="*", default=["*"])
    options = parser.parse_args()
    kept = options.out / "scores.json"
    done = json.loads(kept.read_text()) if kept.is_file() else {}
    for name, run in runs(options.data):
        if name not in done and any(fnmatch(name, pattern) for pattern in options.rows):
            (options.out / name).mkdir(parents=True, exist_ok=True)
            done[name] = run(options.out / name)
            kept.write_text(json.dumps(done, indent=1))
    for name, found in done.items():
        print(name, *(f"{key} {value:.4g}" for key, value in found.items()), sep="  ")
