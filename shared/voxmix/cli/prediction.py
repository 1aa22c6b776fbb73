"""The commands that run a trained bundle: ``predict``, ``evaluate`` and ``calibrate``."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from ..config.readers import flag
from ..config.settings import INHERITED, OUTPUT, PREDICTION
from ..config.tree import literal
from ..inference.status import read_status, watched
from .overrides import add_overrides, parse_overrides
from .scoring import add_extras

#: The exit status that ``--strict`` gives a run without failures, by its state. 1 is a failure, and 2 a wrong command.
STRICT = {"warnings": 3, "skipped": 4}
_FILTERS = {"modality": "NAME", "description": "PATTERN", "body_part": "PATTERN"}
_OWN_FLAGS = ("format", "ensemble", "status", "channels", *_FILTERS)


def predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a trained bundle, by folder or by name")
    parser.add_argument(
        "scans", metavar="SCANS", type=Path, help="a NIfTI, NRRD or MHA file, or a folder of them or of DICOM"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the masks")
    parser.add_argument("--format", type=str.lower, choices=["nifti", "rtstruct", "seg"], help="default: nifti")
    parser.add_argument(
        "--ensemble", metavar="BUNDLE", nargs="+", action="extend", type=Path, help="more bundles to average with"
    )
    for name, value in _FILTERS.items():
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, metavar=value, nargs="+", action="extend", help=OUTPUT[name].help)
    parser.add_argument("--channels", metavar="NAMES", nargs="+", action="extend", help=OUTPUT["channels"].help)
    parser.add_argument("--status", metavar="FILE", type=Path, help=OUTPUT["status"].help)
    strict = "exit with 3 if there are warnings, and with 4 if no series matches; a failure is always 1"
    parser.add_argument("--strict", nargs="?", const=True, type=flag, metavar="True", help=strict)
    others = [name for name in OUTPUT if name not in _OWN_FLAGS]
    add_overrides(parser, [*INHERITED, *others, "repair", "compile", "overwrite"])


def run_predict(arguments: argparse.Namespace) -> int:
    """Segment scans with a trained bundle.

    Writes OUT/<case>.nii.gz on each scan's own grid or, for DICOM series, OUT/<case>.rtstruct.dcm
    or OUT/<case>.seg.dcm. A bad scan is reported and the rest are written; running the command
    again does only what is missing. OUT/review.html and OUT/review.csv list the cases in order of
    doubt, with each organ's confidence, the warnings and the slices to look at.

    examples:
      voxmix predict runs/pelvis new_scans masks
      voxmix predict runs/pelvis new_export contours --format rtstruct
      voxmix predict runs/pelvis inbox contours --modality CT --description '*pelvis*' --status last.json --strict
    """
    if not (arguments.status or arguments.strict):
        _predict(arguments)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        with watched(status := arguments.status or Path(scratch, "status.json"), arguments.scans):
            _predict(arguments, status=status)
        return STRICT.get(read_status(status)["state"], 0) if arguments.strict else 0


def _predict(arguments: argparse.Namespace, **more: Any) -> None:
    overrides = parse_overrides(arguments.overrides) | ({"ensemble": arguments.ensemble} if arguments.ensemble else {})
    overrides |= {"format": arguments.format} if arguments.format else {}
    if arguments.modality:
        overrides["modality"] = ",".join(arguments.modality)
    for name in ("description", "body_part", "channels"):
        overrides |= {name: literal(given)} if (given := getattr(arguments, name)) else {}
    from ..bundle.launch import run_bundle

    run_bundle("inference", arguments.bundle, arguments.scans, arguments.out, arguments.config, **overrides | more)


def evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a trained bundle, by folder or by name")
    parser.add_argument("data", metavar="DATA", type=Path, help="a data set with labels")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the scores and the report")
    add_extras(parser)
    add_overrides(parser, [*PREDICTION, "splits", "runtime", "precision", "tolerance_mm", "repair", "overwrite"])


def run_evaluate(arguments: argparse.Namespace) -> None:
    """Predict and score the cases that a bundle was not trained on.

    Writes OUT/cases.csv, OUT/summary.csv, OUT/report.html and the masks under OUT/predictions.

    example:
      voxmix evaluate runs/pelvis data/pelvis scores
    """
    overrides = parse_overrides(arguments.overrides)
    for name in ("dose", "dose_is", "dose_measures", "dose_goals", "pass_levels"):
        if given := getattr(arguments, name):
            overrides[name] = literal(str(given) if isinstance(given, Path) else given)
    from ..bundle.launch import run_bundle

    run_bundle("evaluation", arguments.bundle, arguments.data, arguments.out, arguments.config, **overrides)


def calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a trained bundle, by folder or by name")
    parser.add_argument("data", metavar="DATA", type=Path, help="a data set with labels")
    add_overrides(parser, [*PREDICTION, "splits", "repair"])
    parser.set_defaults(folders=2)


def run_calibrate(arguments: argparse.Namespace) -> None:
    """Fit a trained bundle's confidence to labelled cases that it has not seen.

    Training does this on the held-out cases. Use this command for a bundle that is older or imported,
    or to fit the confidence to your own site. It changes BUNDLE/models/training.json, and no weights.

    example:
      voxmix calibrate runs/pelvis data/our_site
    """
    overrides = parse_overrides(arguments.overrides)
    from ..inference.evaluation import calibrate

    calibrate(arguments.bundle, arguments.data, arguments.config, **overrides)
