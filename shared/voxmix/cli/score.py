"""Score predicted label maps against references.

Writes OUT/cases.csv (one row per case and organ), OUT/summary.csv and OUT/report.html.
Files pair by name; two single files pair whatever their names. If REFERENCES is a data set
or its labels folder, that data set's organ names, cases.csv and images are used.

example:
  voxmix score predictions data/Task04_Hippocampus scores
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictions", metavar="PREDICTIONS", type=Path, help="a label map, or a folder of them")
    parser.add_argument("references", metavar="REFERENCES", type=Path, help="a label map, a folder or a data set")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the tables and the report")
    parser.add_argument("--images", metavar="DIR", type=Path, help="the scans, to draw the contours on")
    parser.add_argument(
        "--labels", metavar="FILE", type=Path, help="organ names: a dataset.json, or YAML lines such as '1: prostate'"
    )
    parser.add_argument(
        "--tolerance_mm", metavar="X", type=float, default=2.0, help="the tolerance of surface Dice (default: 2)"
    )
    parser.add_argument(
        "--repair",
        choices=("copy_header", "resample"),
        help="for a prediction on another grid than its reference: pair the voxels by index, or by position",
    )


def run(arguments: argparse.Namespace) -> None:
    from ..metrics.summary import summary_table
    from ..report.folders import score_folders

    scores = score_folders(
        arguments.predictions,
        arguments.references,
        arguments.out,
        images=arguments.images,
        labels=arguments.labels,
        tolerance_mm=arguments.tolerance_mm,
        repair=arguments.repair,
    )
    print(summary_table(scores))
    print(f"\nReport: {arguments.out / 'report.html'}")
