"""List the bundles, with their size and cost.

GFLOP are those of one forward pass over one patch: 64×128×128 for the untrained bundles.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundles", metavar="BUNDLE", nargs="*", help="names or folders (default: all that ship)")


def run(arguments: argparse.Namespace) -> None:
    from ..bundle.listing import describe_bundles

    print(describe_bundles(arguments.bundles))
