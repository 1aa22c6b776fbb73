"""Turn DICOM series with RTSTRUCT or SEG files into a data set.

Without --organs, lists the structure names and drafts DATA/organs.yaml. With it, writes a case
for each series that has contours. A bad patient is reported and the rest are imported.
Cases and files go by codes; DATA.identifiers.csv, beside DATA, links those to the patients.

examples:
  voxmix import-dicom exports data
  voxmix import-dicom exports data --organs data/organs.yaml
"""

import argparse
import sys
from pathlib import Path

from ..errors import VoxmixError
from ..util.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("exports", metavar="EXPORTS", type=Path, help="a folder tree or a zip of DICOM files")
    parser.add_argument("data", metavar="DATA", type=Path, help="a new folder, or an earlier import to add to")
    parser.add_argument("--organs", metavar="FILE", type=Path, help="YAML lines such as 'rectum: [Rectum, Retto*]'")
    parser.add_argument(
        "--modality", type=str.upper, choices=("CT", "MR", "PET"), help="which to take, if several have contours"
    )
    parser.add_argument(
        "--phase", metavar="P", help="which to take of a series with several, such as 50 for 4D-CT's 50%%"
    )
    parser.add_argument("--identifiers", metavar="FILE", type=Path, help="another place for the table of identifiers")
    parser.add_argument(
        "--overwrite", action="store_true", help="import every case anew, even if edits or organs are lost"
    )


def run(arguments: argparse.Namespace) -> None:
    from ..dicom.identifiers import identifiers_beside

    problems = _import(arguments) if arguments.organs else _list(arguments)
    table = arguments.identifiers or identifiers_beside(arguments.data)
    print(f"{table} links the codes of cases and files to the patients. Keep it private.")
    if problems:
        raise VoxmixError(f"{len(problems)} series or file(s) cannot be imported. The first: {problems[0]}")


def _list(arguments: argparse.Namespace) -> list[str]:
    from ..dicom.importing import take_inventory
    from ..dicom.ledger import DRAFT
    from ..dicom.organs import standard_organ

    draft = arguments.data / DRAFT
    existed = draft.exists()
    inventory = take_inventory(
        arguments.exports, arguments.data, identifiers=arguments.identifiers, phase=arguments.phase
    )
    encoding = sys.stdout.encoding or "utf-8"  # a pipe on Windows cannot take every name
    width = max(map(len, ["structure", *inventory.counts]))
    print(f"files  {'structure':<{width}}  organ")
    for name, count in sorted(inventory.counts.items(), key=lambda item: (-item[1], item[0].casefold())):
        line = f"{count:5}  {name:<{width}}  {standard_organ(name) or ''}".rstrip()
        print(line.encode(encoding, "backslashreplace").decode(encoding))
    done = f"{draft} is left as it was" if existed else f"{len(inventory.draft)} organ(s) are drafted in {draft}"
    print(f"\n{len(inventory.counts)} structure names. {done}. Check that file, then pass it as --organs.", flush=True)
    for problem in inventory.problems[1:]:
        say(f"failed: {problem}")
    return inventory.problems


def _import(arguments: argparse.Namespace) -> list[str]:
    from ..dicom.importing import import_dicom

    options = {name: getattr(arguments, name) for name in ("modality", "identifiers", "overwrite", "phase")}
    imported = import_dicom(arguments.exports, arguments.data, arguments.organs, **options)
    print(f"Imported {len(imported.cases)} case(s) of {imported.patients} patient(s) into {arguments.data}")
    return imported.problems
