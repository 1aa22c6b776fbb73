"""Fit a trained bundle's confidence to labelled cases that it has not seen.

Training does this on the held-out cases. Use this command for a bundle that is older or imported,
or to fit the confidence to your own site. It changes BUNDLE/models/training.json, and no weights.

example:
  voxmix calibrate runs/pelvis data/our_site
"""

import argparse
from pathlib import Path

from ..config.settings import PREDICTION
from .overrides import add_overrides, parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a trained bundle, by folder or by name")
    parser.add_argument("data", metavar="DATA", type=Path, help="a data set with labels")
    add_overrides(parser, [*PREDICTION, "splits", "repair"])
    parser.set_defaults(folders=2)


def run(arguments: argparse.Namespace) -> None:
    overrides = parse_overrides(arguments.overrides)
    from ..inference.evaluation import calibrate

    calibrate(arguments.bundle, arguments.data, arguments.config, **overrides)
