"""Score predicted label maps or contours against references.

Writes OUT/cases.csv (one row per case and organ), OUT/summary.csv and OUT/report.html.
Files pair by name; two single files pair whatever their names. If REFERENCES is a data set
or its labels folder, that data set's organ names, cases.csv and images are used.
Either side may be RTSTRUCT or SEG files, which pair by the series that they are drawn on.
With --task Task01_BrainTumour the rows are whole tumour, tumour core and enhancing tumour.

examples:
  voxmix score predictions data/Task04_Hippocampus scores
  voxmix score vendor exports scores --organs organs.yaml --organ_tolerance_mm rectum=3
  voxmix score vendor exports scores --dose exports --pass_levels levels.yaml
  voxmix score predictions data/Task01_BrainTumour scores --task 1 --organ_tolerance_mm tumour_core=3
"""

import argparse
from pathlib import Path

from .scoring_flags import add_scoring, scoring_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions", metavar="PREDICTIONS", type=Path, help="a label map, RTSTRUCT or SEG, or a folder"
    )
    parser.add_argument("references", metavar="REFERENCES", type=Path, help="the same, or a data set")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the tables and the report")
    add_scoring(parser)
    parser.add_argument(
        "--prediction_organs", metavar="FILE", type=Path, help="an organs file for the predictions alone"
    )


def run(arguments: argparse.Namespace) -> None:
    from ..scoring.folders import score_and_report

    options = scoring_options(arguments) | {"prediction_organs": arguments.prediction_organs}
    found = score_and_report(arguments.predictions, arguments.references, arguments.out, **options)
    print(f"{found.text()}\n\nReport: {arguments.out / 'report.html'}")
