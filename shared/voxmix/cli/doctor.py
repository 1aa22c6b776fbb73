"""Check this machine's GPU, in about a minute.

It compares the GPU's results with the CPU's. Then it trains briefly, and reports the peak memory against the estimate,
the time of a step and the wait for the loader. Without a GPU it says why there is none, and times the CPU.
The exit status is 1 if a check fails.

examples:
  voxmix doctor
  voxmix doctor --bundle transformer --data data/pelvis --preset thesis --batch_size 2
"""

import argparse
from pathlib import Path

from .overrides import parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bundle", default="unet", help="the bundle to train briefly (default: unet)")
    parser.add_argument("--data", type=Path, help="the data set to train on (default: synthetic CTs)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument("--seconds", type=float, default=20, help="how long to time the steps (default: 20)")
    parser.epilog = "The settings of 'voxmix train' may follow. The preset is 'auto' unless one is given."
    parser.set_defaults(overrides=[], folders=-1)


def run(arguments: argparse.Namespace) -> int:
    settings = parse_overrides(arguments.overrides)
    from ..training.doctor import examine

    grades = []
    for grade, text in examine(arguments.bundle, arguments.data, arguments.device, arguments.seconds, settings):
        print(f"{grade:<8} {text}", flush=True)
        grades.append(grade)
    print(f"{grades.count('FAILED')} check(s) failed, {grades.count('warning')} warning(s).")
    return int("FAILED" in grades)
