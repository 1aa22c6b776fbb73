"""Score predicted label maps or contours against references.

Writes OUT/cases.csv (one row per case and organ), OUT/summary.csv and OUT/report.html.
Files pair by name; two single files pair whatever their names. If REFERENCES is a data set
or its labels folder, that data set's organ names, cases.csv and images are used.
Either side may be RTSTRUCT or SEG files, which pair by the series that they are drawn on.
With --task Task01_BrainTumour the rows are whole tumour, tumour core and enhancing tumour.

examples:
  voxmix score predictions data/Task04_Hippocampus scores
  voxmix score vendor exports scores --organs organs.yaml --organ_tolerance_mm rectum=3
  voxmix score predictions data/Task01_BrainTumour scores --task 1 --organ_tolerance_mm tumour_core=3
"""

import argparse
from pathlib import Path


def _organ_tolerance(word: str) -> tuple[str, float]:
    organ, _, tolerance = word.rpartition("=")
    try:
        return organ.strip(), float(tolerance.lower().removesuffix("mm") if organ else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{word}' is not an organ and a distance, such as rectum=2.5") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions", metavar="PREDICTIONS", type=Path, help="a label map, RTSTRUCT or SEG, or a folder"
    )
    parser.add_argument("references", metavar="REFERENCES", type=Path, help="the same, or a data set")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the tables and the report")
    parser.add_argument("--images", metavar="DIR", type=Path, help="the scans or series that the contours are drawn on")
    parser.add_argument(
        "--labels", metavar="FILE", type=Path, help="organ names: a dataset.json, or YAML lines such as '1: prostate'"
    )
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
    parser.add_argument("--organs", metavar="FILE", type=Path, help="for DICOM: the organs file, as in import-dicom")
    parser.add_argument("--prediction_organs", metavar="FILE", type=Path, help="the same, for the predictions alone")
    parser.add_argument("--phase", metavar="P", help="for DICOM: which phase of a 4D series, as in import-dicom")
    parser.add_argument(
        "--repair",
        choices=("copy_header", "resample"),
        help="for a prediction on another grid than its reference: pair the voxels by index, or by position",
    )


def run(arguments: argparse.Namespace) -> None:
    from ..metrics.summary import summary_table
    from ..scoring.folders import score_folders

    scores = score_folders(
        arguments.predictions,
        arguments.references,
        arguments.out,
        images=arguments.images,
        labels=arguments.labels,
        tolerance_mm=arguments.tolerance_mm,
        repair=arguments.repair,
        organ_tolerances=dict(arguments.organ_tolerance_mm),
        organs=arguments.organs,
        prediction_organs=arguments.prediction_organs,
        task=arguments.task,
        phase=arguments.phase,
    )
    print(summary_table(scores))
    print(f"\nReport: {arguments.out / 'report.html'}")
