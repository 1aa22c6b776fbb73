"""Write any tool's masks as RTSTRUCT or SEG for their DICOM series, or those as NIfTI.

MASKS are label maps, folders with one mask per organ, or RTSTRUCT and SEG files. A label map goes
to the series whose folder, patient ID or code it is named after, or else to the only one on whose
grid it lies. Writes OUT/<case>.rtstruct.dcm, OUT/<case>.seg.dcm or OUT/<case>.nii.gz.

examples:
  voxmix convert nnunet_predictions exports contours --format rtstruct
  voxmix convert contours exports masks --format nifti
"""

import argparse
from pathlib import Path

from ..config.readers import flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("masks", metavar="MASKS", type=Path, help="a label map, RTSTRUCT or SEG, or a folder")
    parser.add_argument("scans", metavar="SCANS", type=Path, help="the DICOM series that they are drawn on")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the results")
    parser.add_argument("--format", type=str.lower, choices=["rtstruct", "seg", "nifti"], required=True)
    parser.add_argument(
        "--labels",
        metavar="FILE",
        type=Path,
        help="organ names: a dataset.json (default: the one beside MASKS), lines such as '1: prostate', or a bundle",
    )
    parser.add_argument("--organs", metavar="FILE", type=Path, help="from DICOM: the organs file, as in import-dicom")
    parser.add_argument("--phase", metavar="P", help="which phase of a 4D series, as in import-dicom")
    parser.add_argument(
        "--repair",
        choices=("copy_header", "resample"),
        help="for a label map on another grid than its series: pair the voxels by index, or by position",
    )
    for name, text in (
        ("separate", "to NIfTI: one mask per organ, so that they can overlap"),
        ("overwrite", "replace earlier results"),
    ):
        parser.add_argument(f"--{name}", nargs="?", const=True, default=False, type=flag, metavar="True", help=text)


def run(arguments: argparse.Namespace) -> None:
    from ..dicom.files import require_libraries

    require_libraries()
    from ..convert import convert

    options = {
        name: getattr(arguments, name) for name in ("labels", "organs", "separate", "repair", "phase", "overwrite")
    }
    written = convert(arguments.masks, arguments.scans, arguments.out, arguments.format, **options)
    print(f"Wrote {len(written)} case(s) into {arguments.out}")
