"""The commands that score and show contours, and measure doses: ``score``, ``compare``, ``dvh`` and ``view``."""

import argparse
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import VoxmixError

if TYPE_CHECKING:
    from ..scoring.options import Options

_ROWS_PRINTED = 40


def score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions", metavar="PREDICTIONS", type=Path, help="a label map, RTSTRUCT or SEG, or a folder"
    )
    parser.add_argument("references", metavar="REFERENCES", type=Path, help="the same, or a data set")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the tables and the report")
    _add_scoring(parser)
    parser.add_argument(
        "--prediction_organs", metavar="FILE", type=Path, help="an organs file for the predictions alone"
    )
    parser.add_argument("--prediction_structure_set", metavar="WHICH", help="as --structure_set, for the predictions")


def run_score(arguments: argparse.Namespace) -> None:
    """Score predicted label maps or contours against references.

    Writes OUT/cases.csv (one row per case and organ), OUT/summary.csv and OUT/report.html.
    Files pair by name; two single files pair whatever their names. If REFERENCES is a data set
    or its labels folder, that data set's organ names, cases.csv and images are used.
    Either side may be RTSTRUCT or SEG files, which pair by the series that they are drawn on.
    With --task Task01_BrainTumour the rows are whole tumour, tumour core and enhancing tumour.

    examples:
      voxmix score predictions data/Task04_Hippocampus scores
      voxmix score vendor exports scores --organs organs.yaml --organ_tolerance_mm rectum=3
      voxmix score vendor exports scores --dose exports --pass_levels levels.yaml
      voxmix score predictions data/Task01_BrainTumour scores --task 1 --organ_tolerance_mm tumour_core=3
    """
    from ..scoring.folders import score_and_report

    options = read_options(arguments, organ_tolerances=dict(arguments.organ_tolerance_mm))
    findings = score_and_report(arguments.predictions, arguments.references, arguments.out, options)
    print(f"{findings.text()}\n\nReport: {arguments.out / 'report.html'}")


def compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "references", metavar="REFERENCES", type=Path, help="a label map, RTSTRUCT or SEG, a folder, or a data set"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the tables and the report")
    parser.add_argument(
        "sets", metavar="NAME=PREDICTIONS", type=_named_path, nargs="+", help="each set's name, and its file or folder"
    )
    _add_scoring(parser)
    margins = "test whether each set is no worse than the first: YAML lines such as 'all: {dice: 0.02, hd95_mm: 1}'"
    parser.add_argument("--margins", metavar="FILE", type=Path, help=margins)
    _add_set_choices(parser)
    parser.add_argument(
        "--ratings",
        metavar="FILE",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        help="the CSV file that each rater saved in the viewer and, after --blind, its key",
    )


def _add_set_choices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prediction_organs",
        metavar="NAME=FILE",
        type=_named_path,
        nargs="+",
        action="extend",
        default=[],
        help="an organs file for each set that has structure names of its own",
    )
    parser.add_argument(
        "--prediction_structure_set",
        metavar="NAME=WHICH",
        type=_named,
        nargs="+",
        action="extend",
        default=[],
        help="as --structure_set, for each set that needs it",
    )


def run_compare(arguments: argparse.Namespace) -> None:
    """Compare several sets of contours with the same references, on one page.

    Each set is scored as 'voxmix score' would, and each pair of sets is tested over patients.
    Writes OUT/report.html, OUT/cases.csv, OUT/summary.csv and OUT/comparisons.csv.
    Sets that share one RTSTRUCT have the same path, and are told apart by --prediction_organs.

    examples:
      voxmix compare data scores ours=masks vendor=vendor_masks --dose doses --dose_goals goals.yaml
      voxmix compare data scores old=masks new=new_masks --margins margins.yaml
      voxmix compare exports scores dl=exports atlas=exports --organs organs.yaml \\
          --prediction_organs dl=dl.yaml atlas=atlas.yaml --pass_levels levels.yaml
    """
    from ..scoring.folders import compare_folders

    sets, organs = _by_name(arguments.sets), _by_name(arguments.prediction_organs)
    choices = _by_name(arguments.prediction_structure_set)
    tolerances = dict(arguments.organ_tolerance_mm)
    options = read_options(
        arguments, organ_tolerances=tolerances, prediction_organs=None, prediction_structure_set=None
    )
    of_sets = {
        name: replace(options, prediction_organs=organs.get(name), prediction_structure_set=choices.get(name))
        for name in (*organs, *choices)
    }
    findings = compare_folders(arguments.references, arguments.out, sets, of_sets, options)
    print(f"{findings.text()}\n\nReport: {arguments.out / 'report.html'}")


def dvh_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dose", metavar="DOSE", type=Path, help="an RTDOSE or a dose image in Gy, or a folder of them")
    parser.add_argument(
        "structures", metavar="STRUCTURES", type=Path, help="an RTSTRUCT, SEG or label map, a folder, or a data set"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the tables and the report")
    _add_reading(parser)
    _add_dose_measures(parser)


def run_dvh(arguments: argparse.Namespace) -> None:
    """Measure the dose in each structure: volume, Dmean, Dx, Vx and dose-volume histograms.

    Writes OUT/dose.csv (one row per case and structure), OUT/dvh.csv (the curves) and OUT/report.html.
    An RTDOSE pairs with the contours in its frame of reference. A dose image pairs with the case
    of its name; two single files pair whatever their names. An RTSTRUCT needs no CT.

    examples:
      voxmix dvh exports exports doses
      voxmix dvh dose.nrrd RS.dcm doses --dose_measures D98% V30Gy
    """
    from ..report.dose_page import dose_table, unmeasured
    from ..scoring.dvh import dose_volumes

    rows, measures = dose_volumes(arguments.structures, arguments.out, read_options(arguments))
    print(dose_table(rows[:_ROWS_PRINTED], measures))
    if rows[_ROWS_PRINTED:]:
        print(f"and {len(rows) - _ROWS_PRINTED} more rows in {arguments.out / 'dose.csv'}")
    print("\n".join(["", *unmeasured(rows), f"Report: {arguments.out / 'report.html'}"]))


def view_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="SCANS", type=Path, help="a scan, a folder of scans or DICOM, or a data set")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the viewer")
    parser.add_argument(
        "sets", metavar="NAME=CONTOURS", type=_named_path, nargs="*", help="each set's name, and its file or folder"
    )
    parser.add_argument("--cases", metavar="CASE", nargs="+", action="extend", default=[], help="only these cases")
    parser.add_argument("--blind", action="store_true", help="shuffle the sets and hide their names, for rating")
    parser.add_argument("--channels", metavar="NAMES", help="for DICOM: the series to show together, such as CT,PET")
    _add_dose(parser)
    _add_dose_kind(parser)
    _add_reading(parser, images=False)
    _add_set_choices(parser)
    add_repair(parser, "a mask on another grid than its scan")


def run_view(arguments: argparse.Namespace) -> None:
    """Write pages on which to scroll through scans, contours and dose, and to rate the contours.

    Open OUT/index.html in a browser. It needs no server and no network, and holds patients' images.
    Contours are label maps, folders of masks, RTSTRUCT or SEG. A data set is shown with its labels.
    With --blind, the key to the sets' names is written beside OUT, for 'voxmix compare --ratings'.

    examples:
      voxmix view exports look plan=exports --dose exports
      voxmix view data look manual=data ours=masks vendor=vendor_masks --blind
    """
    from ..dataset.channels import read_channels
    from ..scoring.ratings import key_beside
    from ..scoring.view import view_folders

    organs, choices = _by_name(arguments.prediction_organs), _by_name(arguments.prediction_structure_set)
    options = read_options(arguments, prediction_organs=None, prediction_structure_set=None)
    of_sets = {
        name: replace(
            options, organs=organs.get(name, options.organs), structure_set=choices.get(name, options.structure_set)
        )
        for name in (*organs, *choices)
    }
    try:
        channels = read_channels(arguments.channels) if arguments.channels else []
    except ValueError as error:
        raise VoxmixError(f"--channels is '{arguments.channels}'. It must be {error}.") from None
    sets, out = _by_name(arguments.sets), arguments.out
    count = view_folders(out, sets, of_sets, options, wanted=arguments.cases, channels=channels, blind=arguments.blind)
    print(f"Viewer of {count} case(s): {out / 'index.html'}")
    if arguments.blind:
        print(f"Keep {key_beside(out)} from the raters. 'voxmix compare --ratings' needs it.")


def _named(word: str) -> tuple[str, str]:
    name, _, value = word.partition("=")
    if not (name.strip() and value):
        raise argparse.ArgumentTypeError(f"'{word}' is not a set's name and a value, such as vendor=contours")
    return name.strip(), value


def _named_path(word: str) -> tuple[str, Path]:
    name, path = _named(word)
    return name, Path(path).expanduser()  # not every shell expands ~ after =


def _by_name(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise VoxmixError(f"the set '{repeated[0]}' is given twice. Give each set a name of its own.")
    return dict(pairs)


def _organ_tolerance(word: str) -> tuple[str, float]:
    organ, _, tolerance = word.rpartition("=")
    try:
        return organ.strip(), float(tolerance.lower().removesuffix("mm") if organ else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{word}' is not an organ and a distance, such as rectum=2.5") from None


def _add_reading(parser: argparse.ArgumentParser, images: bool = True) -> None:
    parser.add_argument("--title", metavar="TEXT", help="the title of the report")
    if images:
        parser.add_argument(
            "--images", metavar="DIR", type=Path, help="the scans or series that the contours are drawn on"
        )
    parser.add_argument(
        "--labels", metavar="FILE", type=Path, help="organ names: a dataset.json, or YAML lines such as '1: prostate'"
    )
    parser.add_argument("--organs", metavar="FILE", type=Path, help="the organs file, as in import-dicom")
    parser.add_argument("--phase", metavar="P", help="for DICOM: which phase of a 4D series, as in import-dicom")
    add_structure_set(parser)


def add_structure_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--structure_set",
        metavar="WHICH",
        help="which of a series' RTSTRUCT and SEG files: approved, unapproved, latest, earliest, a date or a label",
    )
    parser.add_argument(
        "--ignore_frame",
        action="store_true",
        help="accept structures with another frame of reference UID in a file that names the right series",
    )


def add_repair(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--repair",
        type=str.lower,
        choices=("copy_header", "resample", "by_index", "by_direction"),
        help=f"for {what}: pair the voxels by index (copy_header) or by position (resample). "
        "Where the axis orders differ, by_index and by_direction say whether the header's is right",
    )


def _add_dose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dose", metavar="DIR", type=Path, help="RTDOSE files or dose images in Gy: a folder or a file"
    )


def _add_dose_kind(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dose_is",
        metavar="KIND",
        help="cGy or Gy, for dose images over 250; or partial, to measure one beam's or one session's RTDOSE",
    )


def _add_dose_measures(parser: argparse.ArgumentParser) -> None:
    _add_dose_kind(parser)
    parser.add_argument(
        "--dose_measures",
        metavar="M",
        nargs="+",
        action="extend",
        default=[],
        help="more dose measures, such as D98%% D0.1cc V30Gy V30Gy_cc",
    )


def add_extras(parser: argparse.ArgumentParser) -> None:
    _add_dose(parser)
    _add_dose_measures(parser)
    parser.add_argument(
        "--pass_levels", metavar="FILE", type=Path, help="YAML lines such as 'rectum: {dice: 0.8, hd95_mm: 5}'"
    )
    parser.add_argument("--dose_goals", metavar="FILE", type=Path, help="lines such as 'SpinalCord: {dmax_gy: 45}'")


def _add_scoring(parser: argparse.ArgumentParser) -> None:
    _add_reading(parser)
    add_extras(parser)
    parser.add_argument("--task", metavar="NAME", help="score this task's overlapping regions, if it has any")
    parser.add_argument(
        "--tolerance_mm", metavar="X", type=float, default=2.0, help="the tolerance of surface Dice (default: 2)"
    )
    parser.add_argument(
        "--organ_tolerance_mm",
        metavar="ORGAN=X",
        type=_organ_tolerance,
        nargs="+",
        action="extend",
        default=[],
        help="other tolerances for some organs, or for the task's regions",
    )
    add_repair(parser, "a prediction on another grid than its reference")


def read_options(arguments: argparse.Namespace, **changes: Any) -> "Options":
    from ..scoring.options import Options

    given = {option.name: getattr(arguments, option.name) for option in fields(Options) if option.name in arguments}
    return Options(**given | changes)
