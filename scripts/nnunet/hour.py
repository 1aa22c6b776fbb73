"""What nnU-Net's own 2d trainer reaches in an hour of this machine's CPU, on fold 0 of the results page.

DATA is a data set of one MRI channel, such as cardiac_mri, and VENV an environment of its own with nnunetv2. nnU-Net
plans, trains and predicts as it always does, but augments between its steps, not in workers. The hour leaves out
planning and prediction, and stops the usual schedule of 1,000 epochs before its learning rate has fallen.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from voxmix.cli import main as voxmix
from voxmix.config.settings import Settings
from voxmix.planning.cohort import Cohort
from voxmix.util.files import write_json

NAME = "Dataset001_Hour"


def write_dataset(data: Path, work: Path) -> None:
    cohort, raw = Cohort(Settings(dataset_dir=data)), work / "raw" / NAME
    dataset = cohort.require()
    fold = {"train": [item["case"] for item in cohort.training], "val": [item["case"] for item in cohort.held_out]}
    for folder in (raw / "imagesTr", raw / "labelsTr", work / "references"):
        folder.mkdir(parents=True)
    for case in dataset.cases:
        shutil.copyfile(case.images[0], raw / "imagesTr" / f"{case.name}_0000.nii.gz")
        shutil.copyfile(case.label, raw / "labelsTr" / f"{case.name}.nii.gz")
        if case.name in fold["val"]:
            shutil.copyfile(case.label, work / "references" / f"{case.name}.nii.gz")
    labels = {"background": 0} | {organ: value for value, organ in dataset.description.labels.items()}
    description = {"channel_names": {0: "MRI"}, "labels": labels, "file_ending": ".nii.gz"}
    write_json(raw / "dataset.json", description | {"numTraining": len(dataset.cases)})
    write_json(work / "preprocessed" / NAME / "splits_final.json", [fold])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("venv", type=Path)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--minutes", type=float, default=60)
    options = parser.parse_args()
    work = options.work.resolve()
    write_dataset(options.data, work)
    folders = {f"nnUNet_{part}": str(work / part) for part in ("raw", "preprocessed", "results")}
    recipe = json.dumps({"dataset": 1, "configuration": "2d", "minutes": options.minutes})
    command = [options.venv / "bin" / "python", Path(__file__).with_name("train.py"), recipe]
    subprocess.run(command, check=True, env=os.environ | folders | {"nnUNet_def_n_proc": "1"})
    masks = next(work.glob("results/*/*/fold_0/validation"))
    sys.exit(voxmix(["score", str(masks), str(work / "references"), str(work / "scores")]))
