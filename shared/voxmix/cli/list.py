"""List the bundles, with their size and cost.

GFLOP and seconds are those of one forward pass over one patch, the bundle's own unless --patch_size gives one for all.
A multiply-add counts as two operations.

examples:
  voxmix list conv transformer --patch_size 96,96,96 --time
  voxmix list --ablate
"""

import argparse


def _flag(word: str) -> bool:
    from ..config.readers import flag

    try:
        return flag(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"'{word}' is not {error}. Put the bundles before --ablate") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundles", metavar="BUNDLE", nargs="*", help="names or folders (default: all that ship)")
    parser.add_argument("--patch_size", metavar="D,H,W", help="one patch for all, in voxels")
    parser.add_argument("--time", action="store_true", help="measure the median seconds of a pass, with random weights")
    parser.add_argument("--device", help="where to measure: cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument(
        "--ablate",
        metavar="True|False",
        type=_flag,
        nargs="?",
        const=True,
        default=False,
        help="the networks with their Transformer ablated; without names, all that can be",
    )


def run(arguments: argparse.Namespace) -> None:
    from ..bundle.listing import describe_bundles

    print(
        describe_bundles(
            arguments.bundles,
            patch_size=arguments.patch_size,
            time=arguments.time,
            device=arguments.device,
            ablate=arguments.ablate,
        )
    )
