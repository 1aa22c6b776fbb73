"""The commands that prepare, check and convert data: ``import-dicom``, ``check`` and ``convert``."""

import argparse
from pathlib import Path
from typing import Any

from ..config.readers import Reader, flag, modality, several, word
from ..dataset.channels import read_channels
from ..errors import VoxmixError
from ..util.console import say
from .scoring import add_repair, add_structure_set, read_options


def import_dicom_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("exports", metavar="EXPORTS", type=Path, help="a folder tree or a zip of DICOM files")
    parser.add_argument("data", metavar="DATA", type=Path, help="a new folder, or an earlier import to add to")
    parser.add_argument("--organs", metavar="FILE", type=Path, help="YAML lines such as 'rectum: [Rectum, Retto*]'")
    parser.add_argument(
        "--modality", metavar="{CT,MR,PET}", action="append", help="which to take, if several have contours"
    )
    parser.add_argument(
        "--channels",
        metavar="NAMES",
        action="append",
        help="join a patient's series as one case: PET,CT, or by description, as in 'T2=*t2*,ADC=*adc*'",
    )
    parser.add_argument("--grid", metavar="NAME", help="the channel whose grid the cases take (default: the first)")
    parser.add_argument(
        "--pet_units", "--pet-units", metavar="{suv,stored}", help="convert PET to SUV (default), or take it as it is"
    )
    parser.add_argument(
        "--phase", metavar="P", help="which to take of a series with several, such as 50 for 4D-CT's 50%%"
    )
    add_structure_set(parser)
    parser.add_argument("--identifiers", metavar="FILE", type=Path, help="another place for the table of identifiers")
    parser.add_argument(
        "--overwrite", action="store_true", help="import every case anew, even if edits or organs are lost"
    )


def run_import_dicom(arguments: argparse.Namespace) -> None:
    """Turn DICOM series with RTSTRUCT or SEG files into a data set.

    Without --organs, lists the structure names and drafts DATA/organs.yaml. With it, writes a case
    for each series that has contours, with PET in SUV. A bad patient is reported and the rest are imported.
    Cases and files go by codes; DATA.identifiers.csv, beside DATA, links those to the patients.

    examples:
      voxmix import-dicom exports data
      voxmix import-dicom exports data --organs data/organs.yaml
      voxmix import-dicom exports data --organs data/organs.yaml --channels PET,CT
    """
    from ..dicom.identifiers import identifiers_beside

    options = _series_options(arguments)
    problems = _import_cases(arguments, options) if arguments.organs else _list_structures(arguments)
    table = arguments.identifiers or identifiers_beside(arguments.data)
    print(f"{table} links the codes of cases and files to the patients. Keep it private.")
    if problems:
        raise VoxmixError(f"{len(problems)} series or file(s) cannot be imported. The first: {problems[0]}")


def _series_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Which series make a case, and how they are read."""
    options = {"grid": arguments.grid}
    readers: dict[str, Reader] = {"modality": several(modality), "channels": read_channels}
    for name, read in (readers | {"pet_units": word("suv", "stored")}).items():
        given = getattr(arguments, name)
        text = ",".join(given) if isinstance(given, list) else given
        try:
            options[name] = None if given is None else read(text)
        except ValueError as error:
            raise VoxmixError(f"--{name} is '{text}'. It must be {error}.") from None
    modalities = list(dict.fromkeys(options["modality"] or ()))
    if len(modalities) > 1:
        raise VoxmixError(
            f"--modality takes one kind of series. To join several as one case, pass --channels {','.join(modalities)}."
        )
    if modalities and options["channels"]:
        raise VoxmixError("--channels says which series to take. Leave --modality out.")
    return options | {"modality": modalities[0] if modalities else None}


def _list_structures(arguments: argparse.Namespace) -> list[str]:
    from ..dicom.importing import take_inventory
    from ..dicom.ledger import DRAFT
    from ..util.standard_names import standard_organ

    draft = arguments.data / DRAFT
    existed = draft.exists()
    inventory = take_inventory(
        arguments.exports, arguments.data, identifiers=arguments.identifiers, phase=arguments.phase
    )
    width = max(map(len, ["structure", *inventory.counts]))
    print(f"files  {'structure':<{width}}  organ")
    for name, count in sorted(inventory.counts.items(), key=lambda item: (-item[1], item[0].casefold())):
        print(f"{count:5}  {name:<{width}}  {standard_organ(name) or ''}".rstrip())
    done = f"{draft} is left as it was" if existed else f"{len(inventory.draft)} organ(s) are drafted in {draft}"
    print(f"\n{len(inventory.counts)} structure names. {done}. Check that file, then pass it as --organs.", flush=True)
    for problem in inventory.problems[1:]:
        say(f"failed: {problem}")
    return inventory.problems


def _import_cases(arguments: argparse.Namespace, series_options: dict[str, Any]) -> list[str]:
    from ..dicom.importing import import_dicom

    names = ("identifiers", "overwrite", "phase", "structure_set", "ignore_frame")
    options = series_options | {name: getattr(arguments, name) for name in names}
    imported = import_dicom(arguments.exports, arguments.data, arguments.organs, **options)
    print(f"Imported {len(imported.cases)} case(s) of {imported.patients} patient(s) into {arguments.data}")
    return imported.problems


def check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        type=Path,
        help="a Decathlon or nnU-Net folder, images/ and labels/, or a folder per case",
    )
    add_repair(parser, "a label on another grid than its scan")


def run_check(arguments: argparse.Namespace) -> int:
    """Check a data set, and list what is wrong by case.

    An error would stop training, a warning may harm the model, and a note says what voxmix will do.
    The exit status is 1 if there is an error.

    example:
      voxmix check data/pelvis
    """
    from ..dataset.cases import describe
    from ..dataset.check import check_dataset
    from ..dataset.layouts import find_cases
    from ..dataset.split import check_splits
    from ..dataset.survey import Surveyor

    dataset = find_cases(arguments.data)
    surveyor = Surveyor(arguments.repair)
    findings = check_dataset(dataset, surveyor)
    if not any(finding.grade == "error" for finding in findings):
        scan_hashes = [survey.scan_hash for survey in surveyor.all(dataset.cases)]
        findings += check_splits(arguments.data, dataset.cases, scan_hashes)
    if findings:
        print(describe(findings))
    errors, warnings = (sum(finding.grade == grade for finding in findings) for grade in ("error", "warning"))
    patients = len({case.patient for case in dataset.cases})
    print(f"{len(dataset.cases)} cases of {patients} patients: {errors} error(s), {warnings} warning(s).")
    return int(errors > 0)


def convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("masks", metavar="MASKS", type=Path, help="a label map, RTSTRUCT or SEG, or a folder")
    parser.add_argument("scans", metavar="SCANS", type=Path, help="the DICOM series that they are drawn on")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the results")
    parser.add_argument("--format", type=str.lower, choices=["rtstruct", "seg", "nifti"], required=True)
    parser.add_argument(
        "--labels",
        metavar="FILE",
        type=Path,
        help="organ names: a dataset.json (default: the one beside MASKS), lines such as '1: prostate', or a bundle",
    )
    parser.add_argument("--organs", metavar="FILE", type=Path, help="the organs to take, as in import-dicom")
    parser.add_argument("--phase", metavar="P", help="which phase of a 4D series, as in import-dicom")
    add_structure_set(parser)
    add_repair(parser, "a mask on another grid than its series")
    parser.add_argument("--template", metavar="FILE", type=Path, help="your names, colours, types and codes for DICOM")
    for name, text in (
        ("separate", "to NIfTI: one mask per organ, so that they can overlap"),
        ("overwrite", "replace earlier results"),
    ):
        parser.add_argument(f"--{name}", nargs="?", const=True, default=False, type=flag, metavar="True", help=text)


def run_convert(arguments: argparse.Namespace) -> None:
    """Write any tool's masks as RTSTRUCT or SEG for their DICOM series, or those as NIfTI.

    MASKS are label maps, folders with one mask per organ, or RTSTRUCT and SEG files. A mask goes
    to the series whose folder, patient ID or code it is named after. One file and one series pair
    whatever their names. Writes OUT/<case>.rtstruct.dcm, OUT/<case>.seg.dcm or OUT/<case>.nii.gz.

    examples:
      voxmix convert nnunet_predictions exports contours --format rtstruct
      voxmix convert contours exports masks --format nifti
    """
    from ..dicom.files import require_libraries

    require_libraries()
    from ..convert import convert

    options, how = read_options(arguments, images=arguments.scans), (arguments.separate, arguments.overwrite)
    written = convert(arguments.masks, arguments.out, arguments.format, options, *how)
    print(f"Wrote {len(written)} case(s) into {arguments.out}")
