"""Train a bundle on a data set.

RUN becomes a trained bundle. If the run is interrupted, the same command resumes it.

example:
  voxmix train conv data/pelvis runs/pelvis --preset auto --max_minutes 10
  voxmix train conv data/pelvis runs/folds --preset auto --max_minutes 10 --fold each --splits splits_final.json
"""

import argparse
from pathlib import Path

from ..config.settings import PRESET, RUN
from .overrides import add_overrides, parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a name from 'voxmix list', or a bundle's folder")
    parser.add_argument(
        "data", metavar="DATA", type=Path, help="a Decathlon, nnU-Net or KiTS folder, or images/ and labels/"
    )
    parser.add_argument("out", metavar="RUN", type=Path, help="the folder for the trained bundle")
    parser.add_argument(
        "--preset",
        help="'auto' (fitted to the data, device and time), 'thesis' (most bundles' default; needs a GPU) or 'cpu'",
    )
    add_overrides(parser, [*RUN, *PRESET])


def run(arguments: argparse.Namespace) -> None:
    overrides = parse_overrides(arguments.overrides) | ({"preset": arguments.preset} if arguments.preset else {})
    from ..bundle.launch import run_bundle

    run_bundle("training", arguments.bundle, arguments.data, arguments.out, arguments.config, **overrides)
