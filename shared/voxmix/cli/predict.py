"""Segment scans with a trained bundle.

Writes OUT/<case>.nii.gz on each scan's own grid or, for DICOM series, OUT/<case>.rtstruct.dcm
or OUT/<case>.seg.dcm. A bad scan is reported and the rest are written; running the command
again does only what is missing.

examples:
  voxmix predict runs/pelvis new_scans masks
  voxmix predict runs/pelvis new_export contours --format rtstruct
"""

import argparse
from pathlib import Path

from ..settings.table import INHERITED, OUTPUT
from .overrides import add_overrides, parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a trained bundle, by folder or by name")
    parser.add_argument(
        "scans", metavar="SCANS", type=Path, help="a NIfTI, NRRD or MHA file, or a folder of them or of DICOM"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the masks")
    parser.add_argument("--format", type=str.lower, choices=["nifti", "rtstruct", "seg"], help="default: nifti")
    parser.add_argument(
        "--ensemble", metavar="BUNDLE", nargs="+", action="extend", type=Path, help="more bundles to average with"
    )
    add_overrides(
        parser, [*INHERITED, *(name for name in OUTPUT if name not in ("format", "ensemble")), "compile", "overwrite"]
    )


def run(arguments: argparse.Namespace) -> None:
    overrides = parse_overrides(arguments.overrides) | ({"ensemble": arguments.ensemble} if arguments.ensemble else {})
    overrides |= {"format": arguments.format} if arguments.format else {}
    from ..bundle.launch import run_bundle

    run_bundle("inference", arguments.bundle, arguments.scans, arguments.out, arguments.config, **overrides)
