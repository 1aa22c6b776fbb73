"""Measure the dose in each structure: volume, Dmean, Dx, Vx and dose-volume histograms.

Writes OUT/dose.csv (one row per case and structure), OUT/dvh.csv (the curves) and OUT/report.html.
An RTDOSE pairs with the contours in its frame of reference. A dose image pairs with the case
of its name; two single files pair whatever their names. An RTSTRUCT needs no CT.

examples:
  voxmix dvh exports exports doses
  voxmix dvh dose.nrrd RS.dcm doses --dose_measures D98% V30Gy
"""

import argparse
from pathlib import Path

from .scoring_flags import add_dose_measures, add_reading, reading_options

_ROWS_PRINTED = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dose", metavar="DOSE", type=Path, help="an RTDOSE or a dose image in Gy, or a folder of them")
    parser.add_argument(
        "structures", metavar="STRUCTURES", type=Path, help="an RTSTRUCT, SEG or label map, a folder, or a data set"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the tables and the report")
    add_reading(parser)
    add_dose_measures(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..report.dose_page import dose_table
    from ..scoring.dvh import dose_volumes

    rows, measures = dose_volumes(arguments.dose, arguments.structures, arguments.out, **reading_options(arguments))
    print(dose_table(rows[:_ROWS_PRINTED], measures))
    if rows[_ROWS_PRINTED:]:
        print(f"and {len(rows) - _ROWS_PRINTED} more rows in {arguments.out / 'dose.csv'}")
    print(f"\nReport: {arguments.out / 'report.html'}")
