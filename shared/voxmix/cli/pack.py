"""Pack a bundle into a zip that runs without voxmix installed.

The zip holds the configs, the weights, the model card and a copy of this package, under one top
folder named as the file. Checkpoints and logs stay out. FILE.zip.sha256 gets the checksum.

example:
  voxmix pack runs/pelvis pelvis.zip
"""

import argparse
from pathlib import Path

from ..config.readers import flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a name from 'voxmix list', or a bundle's folder")
    parser.add_argument("archive", metavar="FILE.zip", type=Path, help="the zip to write")
    parser.add_argument(
        "--overwrite", nargs="?", const=True, type=flag, metavar="True", help="replace a zip with other content"
    )


def run(arguments: argparse.Namespace) -> None:
    from ..bundle.catalog import find_bundle
    from ..bundle.pack import pack

    checksum = pack(find_bundle(arguments.bundle), arguments.archive, overwrite=bool(arguments.overwrite))
    print(f"{checksum}  {arguments.archive}")
