"""The ``voxmix`` command. Each module here adds one subcommand and imports the heavy libraries only when it runs."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import root_cause, user_error
from ..util.console import invoked
from ..util.files import tidy_on_sigterm

COMMANDS = (
    *("list", "import-dicom", "import-nnunet", "check", "train", "calibrate", "predict", "evaluate", "score"),
    *("compare", "dvh", "convert", "pack", "study", "doctor", "demo"),
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="voxmix",
        description="Train, run and score 3D segmentation bundles. Research software, not a medical device.",
    )
    parser.add_argument("--version", action="version", version=f"voxmix {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f".{name.replace('-', '_')}", __name__)
        summary = str(module.__doc__).splitlines()[0]
        command = subparsers.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments, extra = parser.parse_known_args(argv)
    if "overrides" in arguments:  # the command hands unknown flags to the bundle's config
        words = sys.argv[1:] if argv is None else argv
        places = getattr(arguments, "folders", 3)
        if extra and words.index(extra[0]) <= places:  # argparse took the setting's value for a folder
            first = "the bundle and the two folders" if places == 3 else "the first two arguments"
            arguments.parser.error(f"put {extra[0]} after {first}")
        arguments.overrides = extra
    elif extra:
        arguments.parser.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        with tidy_on_sigterm(), invoked(sys.argv[1:] if argv is None else argv):
            return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        cause = root_cause(error)
        if found := user_error(error):
            print(f"error: {found}", file=sys.stderr)
        elif isinstance(cause, OSError) and cause.filename and not isinstance(cause, FileNotFoundError):
            print(f"error: {cause.filename}: {cause.strerror}. Check the path and its rights.", file=sys.stderr)
        else:
            raise
        return 1
