"""Predicting 50 hippocampus scans, whole commands, against nnU-Net v2 on a CPU.

DATA is Decathlon Task04, and VENV an environment of its own with nnunetv2. nnU-Net plans its 3d_fullres network for the
data and keeps its random weights, which take as long as trained ones. It runs one fold, where its default is five.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from contest import alternate

from voxmix.files import write_json

_UNTRAINED = """
import sys, torch
from nnunetv2.run.run_training import get_trainer_from_args
from batchgenerators.utilities.file_and_folder_operations import save_json
trainer = get_trainer_from_args("4", "3d_fullres", 0, device=torch.device("cpu"))
sys.modules[type(trainer).__module__].infer_dataset_class = lambda folder: None  # no cases are prepared
trainer.initialize()
trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
trainer.save_checkpoint(trainer.output_folder + "/checkpoint_final.pth")
save_json(trainer.plans_manager.plans, trainer.output_folder_base + "/plans.json")
save_json(trainer.dataset_json, trainer.output_folder_base + "/dataset.json")
"""


def copy(files: list[Path], folder: Path, suffix: str) -> None:
    folder.mkdir(parents=True)
    for file in files:
        shutil.copyfile(file, folder / file.name.replace(".nii", f"{suffix}.nii"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("venv", type=Path)
    parser.add_argument("--scans", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work, programs = Path(temporary), arguments.venv / "bin"
        folders = {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}
        run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, env={**os.environ, **folders})
        raw, labels = work / "raw" / "Dataset004_Hippocampus", sorted(arguments.data.glob("labelsTr/[!.]*"))
        copy(labels, raw / "labelsTr", "")
        copy([arguments.data / "imagesTr" / label.name for label in labels], raw / "imagesTr", "_0000")
        copy(sorted(arguments.data.glob("imagesTs/[!.]*"))[: arguments.scans], work / "scans", "_0000")
        description = {"channel_names": {0: "MRI"}, "labels": {"background": 0, "anterior": 1, "posterior": 2}}
        write_json(raw / "dataset.json", {**description, "numTraining": len(labels), "file_ending": ".nii.gz"})
        run([programs / "nnUNetv2_plan_and_preprocess", "-d", "4", "--no_pp", "-npfp", "1"])
        run([programs / "python", "-c", _UNTRAINED])

        ours = [sys.executable, "-m", "voxmix", "predict", "hippocampus", work / "scans", work / "ours", "--overwrite"]
        theirs = [programs / "nnUNetv2_predict", "-i", work / "scans", "-o", work / "theirs", "-d", "4"]
        theirs += ["-c", "3d_fullres", "-f", "0", "-device", "cpu", "--disable_progress_bar"]
        commands = {"voxmix": ours, "nnU-Net": theirs, "nnU-Net, no mirroring": [*theirs, "--disable_tta"]}
        alternate({name: partial(run, command) for name, command in commands.items()}, arguments.rounds)


if __name__ == "__main__":
    main()
