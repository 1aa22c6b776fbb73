"""The commands that list, import and pack bundles: ``list``, ``import-nnunet`` and ``pack``."""

import argparse
from pathlib import Path

from ..config.readers import flag
from ..errors import some


def _ablate_flag(word: str) -> bool:
    try:
        return flag(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"'{word}' is not {error}. Put the bundles before --ablate") from None


def list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundles", metavar="BUNDLE", nargs="*", help="names or folders (default: all that ship)")
    parser.add_argument("--patch_size", metavar="D,H,W", help="one patch for all, in voxels")
    parser.add_argument("--time", action="store_true", help="measure the median seconds of a pass, with random weights")
    parser.add_argument("--device", help="where to measure: cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument(
        "--ablate",
        metavar="True|False",
        type=_ablate_flag,
        nargs="?",
        const=True,
        default=False,
        help="the networks with their Transformer ablated; without names, all that can be",
    )


def run_list(arguments: argparse.Namespace) -> None:
    """List the bundles, with their size and cost.

    GFLOP and seconds are those of one forward pass over one patch, the bundle's own unless --patch_size gives one for all.
    A multiply-add counts as two operations.

    examples:
      voxmix list conv transformer --patch_size 96,96,96 --time
      voxmix list --ablate
    """  # noqa: E501
    from ..bundle.listing import describe_bundles

    options = {name: getattr(arguments, name) for name in ("patch_size", "time", "device", "ablate")}
    print(describe_bundles(arguments.bundles, **options))


def _axis_arguments(parser: argparse.ArgumentParser, about_scans: str) -> None:
    parser.add_argument("--training_scans", metavar="PATH", type=Path, help=about_scans)
    parser.add_argument("--axes", metavar="LPS", help="the training files' axis order, as nibabel names it")


def import_nnunet_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a folder of nnU-Net's results, or a zip")
    parser.add_argument("bundle", metavar="BUNDLE", type=Path, help="a new folder")
    _axis_arguments(parser, "one training scan, for its axis order; or the raw data set, so that scores leave it out")
    parser.add_argument("--configuration", "-c", metavar="NAME", help="which model, such as 3d_fullres or total")
    parser.add_argument("--folds", "-f", metavar="K", nargs="+", default=[], help="default: every numbered fold")
    parser.add_argument("--checkpoint", metavar="FILE", default="checkpoint_final.pth", help="default: %(default)s")
    for name, text in (
        ("totalsegmentator", "whether the model is TotalSegmentator's (default: by its published name)"),
        ("overwrite", "replace the bundle in BUNDLE"),
    ):
        parser.add_argument(f"--{name}", nargs="?", const=True, type=flag, metavar="True", help=text)


def run_import_nnunet(arguments: argparse.Namespace) -> None:
    """Turn a model that nnU-Net v2 trained into a trained bundle, which needs no nnU-Net.

    MODEL is the folder with plans.json, dataset.json and fold_0, a folder above it, or an exported
    zip. The folds become one ensemble. nnU-Net does not orient scans, so most models need --training_scans
    or --axes: every scan is then brought to the model's axis order, and left and right cannot swap.
    TotalSegmentator's models need neither, and the parts of its total or total_mr become one bundle.

    examples:
      voxmix import-nnunet nnUNet_results/Dataset004_Hippocampus model --training_scans nnUNet_raw/Dataset004_Hippocampus
      voxmix import-nnunet pelvis.zip model --configuration 3d_fullres --folds 0 --axes LPS
      voxmix import-nnunet ~/.totalsegmentator/nnunet/results total --configuration total
    """  # noqa: E501
    from ..nnunet.importing import import_nnunet

    names = ("configuration", "checkpoint", "axes", "training_scans", "totalsegmentator", "overwrite")
    folds = [fold for word in arguments.folds for fold in word.split(",") if fold]
    options = {name: getattr(arguments, name) for name in names}
    record = import_nnunet(arguments.model, arguments.bundle, folds=folds, **options)
    source, organs = record.data["imported"], record.plan.get("regions") or record.plan["label_names"]
    print(f"Imported {source['configuration']}. Folds: {', '.join(source['folds'])}. Labels: {some(organs, 10)}.")
    print(f"{arguments.bundle / 'docs' / 'README.md'} describes the bundle.")


def pack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a name from 'voxmix list', or a bundle's folder")
    parser.add_argument("archive", metavar="FILE.zip", type=Path, help="the zip to write")
    parser.add_argument(
        "--overwrite", nargs="?", const=True, type=flag, metavar="True", help="replace a zip with other content"
    )


def run_pack(arguments: argparse.Namespace) -> None:
    """Pack a bundle into a zip that runs without voxmix installed.

    The zip holds the configs, the weights, the model card and a copy of this package, under one top
    folder named as the file. Checkpoints and logs stay out. FILE.zip.sha256 gets the checksum.

    example:
      voxmix pack runs/pelvis pelvis.zip
    """
    from ..bundle.catalog import find_bundle
    from ..bundle.pack import pack

    checksum = pack(find_bundle(arguments.bundle), arguments.archive, overwrite=bool(arguments.overwrite))
    print(f"{checksum}  {arguments.archive}")


def upgrade_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="the bundle's folder")
    _axis_arguments(parser, "one training scan, for the axis order of a model from nnU-Net that lacks it")


def run_upgrade(arguments: argparse.Namespace) -> None:
    """Bring an older bundle's configs to today's format, so that MONAI can run it directly.

    Your edits are kept, and the old configs stay in configs/before_upgrade. The weights are not touched.
    voxmix's own commands take an older bundle as it is, unless it was imported from nnU-Net without its
    axis order. --training_scans or --axes adds that.

    examples:
      voxmix upgrade runs/pelvis
      voxmix upgrade imported --axes LPS
    """
    from ..bundle.catalog import OLD_CONFIGS
    from ..bundle.upgrade import upgrade
    from ..nnunet.axes import add_axes

    folders = upgrade(arguments.bundle)
    for folder in folders:
        print(f"Upgraded {folder}. Its old configs are in {folder / OLD_CONFIGS}")
    if arguments.axes or arguments.training_scans:
        axes = add_axes(arguments.bundle, arguments.axes, arguments.training_scans)
        print(f"Every scan is now brought to the axis order {axes}.")
    elif not folders:
        print(f"{arguments.bundle} is up to date.")
