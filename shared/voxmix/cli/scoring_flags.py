"""The flags that ``score``, ``compare``, ``evaluate`` and ``dvh`` share."""

import argparse
from pathlib import Path
from typing import Any


def _organ_tolerance(word: str) -> tuple[str, float]:
    organ, _, tolerance = word.rpartition("=")
    try:
        return organ.strip(), float(tolerance.lower().removesuffix("mm") if organ else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{word}' is not an organ and a distance, such as rectum=2.5") from None


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--title", metavar="TEXT", help="the title of the report")
    parser.add_argument("--images", metavar="DIR", type=Path, help="the scans or series that the contours are drawn on")
    parser.add_argument(
        "--labels", metavar="FILE", type=Path, help="organ names: a dataset.json, or YAML lines such as '1: prostate'"
    )
    parser.add_argument("--organs", metavar="FILE", type=Path, help="for DICOM: the organs file, as in import-dicom")
    parser.add_argument("--phase", metavar="P", help="for DICOM: which phase of a 4D series, as in import-dicom")


def add_dose_measures(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dose_measures",
        metavar="M",
        nargs="+",
        action="extend",
        default=[],
        help="more dose measures, such as D98%% D0.1cc V30Gy V30Gy_cc",
    )


def add_extras(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dose", metavar="DIR", type=Path, help="RTDOSE files or dose images in Gy: a folder or a file"
    )
    add_dose_measures(parser)
    parser.add_argument(
        "--pass_levels", metavar="FILE", type=Path, help="YAML lines such as 'rectum: {dice: 0.8, hd95_mm: 5}'"
    )


def add_scoring(parser: argparse.ArgumentParser) -> None:
    add_reading(parser)
    add_extras(parser)
    parser.add_argument("--task", metavar="NAME", help="score this task's overlapping regions, if it has any")
    parser.add_argument(
        "--tolerance_mm", metavar="X", type=float, default=2.0, help="the tolerance of surface Dice (default: 2)"
    )
    parser.add_argument(
        "--organ_tolerance_mm",
        metavar="ORGAN=X",
        type=_organ_tolerance,
        nargs="+",
        action="extend",
        default=[],
        help="other tolerances for some organs, or for the task's regions",
    )
    parser.add_argument(
        "--repair",
        choices=("copy_header", "resample"),
        help="for a prediction on another grid than its reference: pair the voxels by index, or by position",
    )


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ["images", "labels", "organs", "phase", "dose_measures", *["title"] * bool(arguments.title)]
    return {name: getattr(arguments, name) for name in names}


def scoring_options(arguments: argparse.Namespace) -> dict[str, Any]:
    own = {name: getattr(arguments, name) for name in ("dose", "pass_levels", "task", "tolerance_mm", "repair")}
    return reading_options(arguments) | own | {"organ_tolerances": dict(arguments.organ_tolerance_mm)}
