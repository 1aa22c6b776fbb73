"""Compare several sets of contours with the same references, on one page.

Each set is scored as 'voxmix score' would, and each pair of sets is tested over patients.
Writes OUT/report.html, OUT/cases.csv, OUT/summary.csv and OUT/comparisons.csv.
Sets that share one RTSTRUCT have the same path, and are told apart by --prediction_organs.

examples:
  voxmix compare data scores ours=masks vendor=vendor_masks --dose doses
  voxmix compare exports scores dl=exports atlas=exports --organs organs.yaml \\
      --prediction_organs dl=dl.yaml atlas=atlas.yaml --pass_levels levels.yaml
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..errors import VoxmixError
from .scoring_flags import add_scoring, scoring_options


def _named_path(word: str) -> tuple[str, Path]:
    name, _, path = word.partition("=")
    if not (name.strip() and path):
        raise argparse.ArgumentTypeError(f"'{word}' is not a set's name and a path, such as vendor=contours")
    return name.strip(), Path(path).expanduser()  # not every shell expands ~ after =


def _by_name(pairs: Sequence[tuple[str, Path]]) -> dict[str, Path]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise VoxmixError(f"the set '{repeated[0]}' is given twice. Give each set a name of its own.")
    return dict(pairs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "references", metavar="REFERENCES", type=Path, help="a label map, RTSTRUCT or SEG, a folder, or a data set"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the tables and the report")
    parser.add_argument(
        "sets", metavar="NAME=PREDICTIONS", type=_named_path, nargs="+", help="each set's name, and its file or folder"
    )
    add_scoring(parser)
    parser.add_argument(
        "--prediction_organs",
        metavar="NAME=FILE",
        type=_named_path,
        nargs="+",
        action="extend",
        default=[],
        help="an organs file for each set that has structure names of its own",
    )


def run(arguments: argparse.Namespace) -> None:
    from ..scoring.comparing import compare_folders

    sets, organs = _by_name(arguments.sets), _by_name(arguments.prediction_organs)
    found = compare_folders(
        arguments.references, arguments.out, sets, prediction_organs=organs, **scoring_options(arguments)
    )
    print(f"{found.text()}\n\nReport: {arguments.out / 'report.html'}")
