"""Compare arms at several data scales and seeds, and say what can be concluded.

Writes OUT/report.html, results.csv and comparisons.csv. The same command resumes an interrupted study, and runs only
what is new in a changed one. Any setting of 'voxmix train' can follow, and replaces the file's.

examples:
  voxmix study mixers.yaml studies/mixers --dry_run
  voxmix study thesis_1_convolution studies/thesis_1 --dataset data/clinics --preset cpu --max_steps 500
"""

import argparse
from pathlib import Path

from .overrides import parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a study file in YAML or JSON, or the name of a shipped one")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the runs and the report")
    parser.add_argument("--dataset", metavar="DATA", type=Path, help="the data set, instead of the file's")
    parser.add_argument("--seeds", metavar="0,1,2", help="the seeds, or max=8 for seeds until decided")
    parser.add_argument("--runs", metavar="DIR", type=Path, help="a folder of runs to share (default: OUT/runs)")
    parser.add_argument("--devices", metavar="cuda:0,cuda:1", default="", help="default: every GPU, or else the CPU")
    parser.add_argument("--jobs", metavar="N", type=int, default=1, help="runs at a time on each device (default: 1)")
    parser.add_argument("--slurm", action="store_true", help="submit each run as a Slurm job")
    old = parser.add_mutually_exclusive_group()
    old.add_argument("--keep_old", "--keep-old", action="store_true", help="keep runs from before a change of code")
    old.add_argument("--retrain", action="store_true", help="train such runs again, beside the old ones")
    only = parser.add_mutually_exclusive_group()
    only.add_argument(
        "--dry_run", "--dry-run", action="store_true", help="show the matrix, its time and its disk space"
    )
    only.add_argument("--report_only", "--report-only", action="store_true", help="report on the runs that are done")
    parser.set_defaults(overrides=[], folders=2)


def run(arguments: argparse.Namespace) -> None:
    from ..study.running import run_study

    flags = ("dataset", "seeds", "runs", "jobs", "slurm", "dry_run", "report_only", "keep_old", "retrain")
    run_study(
        arguments.file,
        arguments.out,
        train=parse_overrides(arguments.overrides),
        devices=arguments.devices.replace(",", " ").split(),
        **{name: getattr(arguments, name) for name in flags},
    )
