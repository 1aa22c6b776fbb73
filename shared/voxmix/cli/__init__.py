"""The ``voxmix`` command.

A subcommand is a row of ``COMMANDS``: a function that adds its arguments, and one that runs it, whose docstring is its
help. Import heavy libraries inside the latter, so that ``--help`` and the other commands start quickly.
"""

import argparse
import inspect
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .. import __version__
from ..errors import root_cause, user_error
from ..util.console import invoked
from ..util.files import tidy_on_sigterm
from . import bundles, data, prediction, scoring, training

COMMANDS: dict[str, tuple[Callable[[argparse.ArgumentParser], None], Callable[[argparse.Namespace], int | None]]] = {
    "list": (bundles.list_arguments, bundles.run_list),
    "import-dicom": (data.import_dicom_arguments, data.run_import_dicom),
    "import-nnunet": (bundles.import_nnunet_arguments, bundles.run_import_nnunet),
    "check": (data.check_arguments, data.run_check),
    "train": (training.train_arguments, training.run_train),
    "calibrate": (prediction.calibrate_arguments, prediction.run_calibrate),
    "predict": (prediction.predict_arguments, prediction.run_predict),
    "evaluate": (prediction.evaluate_arguments, prediction.run_evaluate),
    "score": (scoring.score_arguments, scoring.run_score),
    "compare": (scoring.compare_arguments, scoring.run_compare),
    "dvh": (scoring.dvh_arguments, scoring.run_dvh),
    "view": (scoring.view_arguments, scoring.run_view),
    "convert": (data.convert_arguments, data.run_convert),
    "pack": (bundles.pack_arguments, bundles.run_pack),
    "upgrade": (bundles.upgrade_arguments, bundles.run_upgrade),
    "study": (training.study_arguments, training.run_study),
    "doctor": (training.doctor_arguments, training.run_doctor),
    "demo": (training.demo_arguments, training.run_demo),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # MONAI imports MLflow wherever it is installed
    arguments = _parse(words)
    try:
        with tidy_on_sigterm(), invoked(words):
            return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        cause = root_cause(error)
        if fault := user_error(error):
            print(f"error: {fault}", file=sys.stderr)
        elif isinstance(cause, OSError) and cause.filename and not isinstance(cause, FileNotFoundError):
            print(f"error: {cause.filename}: {cause.strerror}. Check the path and its rights.", file=sys.stderr)
        else:
            raise
        return 1


class _Once(argparse.Action):
    """Stores a flag's value. argparse itself would silently keep the last of several."""

    given = False

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if self.given and getattr(namespace, self.dest) != values:
            parser.error(f"{flag} is given twice. Keep one.")
        self.given = True
        setattr(namespace, self.dest, values)


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="voxmix",
        description="Train, run and score 3D segmentation bundles. Research software, not a medical device.",
    )
    parser.add_argument("--version", action="version", version=f"voxmix {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (add_arguments, run) in COMMANDS.items():
        description = str(inspect.getdoc(run))
        command = subparsers.add_parser(
            name,
            help=description.splitlines()[0],
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.register("action", None, _Once)
        add_arguments(command)
        command.set_defaults(run=run, parser=command)

    arguments, extra = parser.parse_known_args(words)
    if "overrides" in arguments:  # the command hands unknown flags to the bundle's config
        places = getattr(arguments, "folders", 3)
        if extra and words.index(extra[0]) <= places:  # argparse took the setting's value for a folder
            first = "the bundle and the two folders" if places == 3 else "the first two arguments"
            arguments.parser.error(f"put {extra[0]} after {first}")
        arguments.overrides = extra
    elif extra:
        arguments.parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return arguments
