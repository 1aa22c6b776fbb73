"""Predict and score the cases that a bundle was not trained on.

Writes OUT/cases.csv, OUT/summary.csv, OUT/report.html and the masks under OUT/predictions.

example:
  voxmix evaluate runs/pelvis data/pelvis scores
"""

import argparse
from pathlib import Path

from ..config.settings import PREDICTION
from ..config.tree import literal
from .overrides import add_overrides, parse_overrides
from .scoring_flags import add_extras


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a trained bundle, by folder or by name")
    parser.add_argument("data", metavar="DATA", type=Path, help="a data set with labels")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the scores and the report")
    add_extras(parser)
    add_overrides(parser, [*PREDICTION, "runtime", "precision", "tolerance_mm", "repair", "overwrite"])


def run(arguments: argparse.Namespace) -> None:
    overrides = parse_overrides(arguments.overrides)
    for name in ("dose", "dose_measures", "pass_levels"):
        if given := getattr(arguments, name):
            overrides[name] = literal(str(given) if isinstance(given, Path) else given)
    from ..bundle.launch import run_bundle

    run_bundle("evaluation", arguments.bundle, arguments.data, arguments.out, arguments.config, **overrides)
