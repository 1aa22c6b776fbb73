"""Turn a model that nnU-Net v2 trained into a trained bundle, which needs no nnU-Net.

MODEL is the folder with plans.json, dataset.json and fold_0, a folder above it, or an exported
zip. The folds become one ensemble. nnU-Net does not orient scans, so give --training_scans or
--axes: every scan is then brought to the model's axis order, and left and right cannot swap.

examples:
  voxmix import-nnunet nnUNet_results/Dataset004_Hippocampus model --training_scans nnUNet_raw/Dataset004_Hippocampus
  voxmix import-nnunet pelvis.zip model --configuration 3d_fullres --folds 0 --axes LPS
"""

import argparse
from pathlib import Path

from ..config.readers import flag
from ..errors import some


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a folder of nnU-Net's results, or a zip")
    parser.add_argument("bundle", metavar="BUNDLE", type=Path, help="a new folder")
    parser.add_argument(
        "--training_scans",
        metavar="PATH",
        type=Path,
        help="one training scan, for its axis order; or the raw data set, so that scores also leave its scans out",
    )
    parser.add_argument("--axes", metavar="LPS", help="the training files' axis order, as nibabel names it")
    parser.add_argument("--configuration", "-c", metavar="NAME", help="which of several models, such as 3d_fullres")
    parser.add_argument("--folds", "-f", metavar="K", nargs="+", default=[], help="default: every numbered fold")
    parser.add_argument("--checkpoint", metavar="FILE", default="checkpoint_final.pth", help="default: %(default)s")
    for name, text in (
        ("totalsegmentator", "take its conventions, also for a data set that is not named after it"),
        ("overwrite", "replace the bundle in BUNDLE"),
    ):
        parser.add_argument(f"--{name}", nargs="?", const=True, default=False, type=flag, metavar="True", help=text)


def run(arguments: argparse.Namespace) -> None:
    from ..nnunet.importing import import_nnunet

    names = ("configuration", "checkpoint", "axes", "training_scans", "totalsegmentator", "overwrite")
    folds = [fold for word in arguments.folds for fold in word.split(",") if fold]
    record = import_nnunet(
        arguments.model, arguments.bundle, folds=folds, **{name: getattr(arguments, name) for name in names}
    )
    source, organs = record.data["imported"], record.plan.get("regions") or record.plan["label_names"]
    print(f"Imported {source['configuration']}, fold {', '.join(source['folds'])}, for {some(organs, 10)}.")
    print(f"{arguments.bundle / 'docs' / 'README.md'} describes the bundle.")
