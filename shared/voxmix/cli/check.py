"""Check a data set, and list what is wrong by case.

An error would stop training, a warning may harm the model, and a note says what voxmix will do.
The exit status is 1 if there is an error.

example:
  voxmix check data/pelvis
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        type=Path,
        help="a Decathlon or nnU-Net folder, images/ and labels/, or a folder per case",
    )
    parser.add_argument(
        "--repair",
        choices=("copy_header", "resample"),
        help="for a label on another grid than its scan: pair the voxels by index, or by position",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..dataset.cases import describe, find_cases
    from ..dataset.check import check_dataset
    from ..dataset.split import check_splits
    from ..dataset.survey import Surveyor

    dataset = find_cases(arguments.data)
    findings = check_dataset(dataset, surveyor := Surveyor(arguments.repair))
    if not any(finding.grade == "error" for finding in findings):
        findings += check_splits(arguments.data, dataset.cases, [one.scan_hash for one in surveyor.all(dataset.cases)])
    if findings:
        print(describe(findings))
    errors, warnings = (sum(finding.grade == grade for finding in findings) for grade in ("error", "warning"))
    patients = len({case.patient for case in dataset.cases})
    print(f"{len(dataset.cases)} cases of {patients} patients: {errors} error(s), {warnings} warning(s).")
    return int(errors > 0)
