"""The commands that train: ``train``, ``study``, ``doctor`` and ``demo``."""

import argparse
from pathlib import Path

from ..config.settings import PRESET, RUN
from .overrides import add_overrides, parse_overrides

#: With fewer steps, the demo's model is poor.
_DEMO_STEPS = 300


def train_arguments(parser: argparse.ArgumentParser) -> None:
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


def run_train(arguments: argparse.Namespace) -> None:
    """Train a bundle on a data set.

    RUN becomes a trained bundle. If the run is interrupted, the same command resumes it.

    example:
      voxmix train conv data/pelvis runs/pelvis --preset auto --max_minutes 10
      voxmix train conv data/pelvis runs/folds --preset auto --max_minutes 10 --fold each --splits splits_final.json
    """
    overrides = parse_overrides(arguments.overrides) | ({"preset": arguments.preset} if arguments.preset else {})
    from ..bundle.launch import run_bundle

    run_bundle("training", arguments.bundle, arguments.data, arguments.out, arguments.config, **overrides)


def study_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a study file in YAML or JSON, or the name of a shipped one")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the runs and the report")
    parser.add_argument("--dataset", metavar="DATA", type=Path, help="the data set, instead of the file's")
    parser.add_argument("--seeds", metavar="0,1,2", help="the seeds, or max=8 for seeds until decided")
    parser.add_argument("--runs", metavar="DIR", type=Path, help="a folder of runs to share (default: OUT/runs)")
    parser.add_argument("--devices", metavar="cuda:0,cuda:1", default="", help="default: every GPU, or else the CPU")
    parser.add_argument("--jobs", metavar="N", type=int, help="runs at a time on a device (CPU: all that fit; GPU: 1)")
    parser.add_argument("--threads", metavar="N", type=int, default=1, help="threads of a run on the CPU (default: 1)")
    parser.add_argument("--slurm", action="store_true", help="submit each run as a Slurm job")
    old = parser.add_mutually_exclusive_group()
    old.add_argument("--keep_old", "--keep-old", action="store_true", help="keep runs from before a change of code")
    old.add_argument("--retrain", action="store_true", help="train such runs again, beside the old ones")
    only = parser.add_mutually_exclusive_group()
    only.add_argument(
        "--dry_run", "--dry-run", action="store_true", help="show the matrix, its time and its disk space"
    )
    only.add_argument("--report_only", "--report-only", action="store_true", help="report on the runs that are done")
    parser.set_defaults(overrides=[], folders=2)


def run_study(arguments: argparse.Namespace) -> None:
    """Compare arms at several data scales and seeds, and say what can be concluded.

    Writes OUT/report.html, results.csv and comparisons.csv. The same command resumes an interrupted study, and runs only
    what is new in a changed one. Any setting of 'voxmix train' can follow, and replaces the file's.

    examples:
      voxmix study mixers.yaml studies/mixers --dry_run
      voxmix study thesis_1_convolution studies/thesis_1 --dataset data/clinics --preset cpu --max_steps 500
    """  # noqa: E501
    from ..study.running import run_study

    flags = ("dataset", "seeds", "runs", "jobs", "threads", "slurm", "dry_run", "report_only", "keep_old", "retrain")
    run_study(
        arguments.file,
        arguments.out,
        train=parse_overrides(arguments.overrides),
        devices=arguments.devices.replace(",", " ").split(),
        **{name: getattr(arguments, name) for name in flags},
    )


def doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bundle", default="unet", help="the bundle to train briefly (default: unet)")
    parser.add_argument("--data", type=Path, help="the data set to train on (default: synthetic CTs)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument("--seconds", type=float, default=20, help="how long to time the steps (default: 20)")
    parser.epilog = "The settings of 'voxmix train' may follow. The preset is 'auto' unless one is given."
    parser.set_defaults(overrides=[], folders=-1)


def run_doctor(arguments: argparse.Namespace) -> int:
    """Check this machine's GPU, in about a minute.

    It compares the GPU's results with the CPU's. Then it trains briefly, and reports the peak memory against the estimate,
    the time of a step and the wait for the loader. Without a GPU it says why there is none, and times the CPU.
    It warns if the loader takes over 10% of the time, or the peak is 15% above the estimate. It fails, with exit
    status 1, if logits or gradients differ by over 1% in float32, 10% in float16 or 30% in bfloat16.

    examples:
      voxmix doctor
      voxmix doctor --bundle transformer --data data/pelvis --preset thesis --batch_size 2
    """  # noqa: E501
    settings = parse_overrides(arguments.overrides)
    from ..training.doctor import examine

    grades = []
    for grade, text in examine(arguments.bundle, arguments.data, arguments.device, arguments.seconds, settings):
        print(f"{grade:<8} {text}", flush=True)
        grades.append(grade)
    print(f"{grades.count('FAILED')} check(s) failed, {grades.count('warning')} warning(s).")
    return int("FAILED" in grades)


def demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "out", metavar="OUT", nargs="?", type=Path, default=Path("voxmix_demo"), help="default: voxmix_demo"
    )
    parser.add_argument("--bundle", default="unet", help="the variant to train (default: unet)")
    parser.add_argument("--max_minutes", type=float, default=2.0, help="the model's training time (default: 2)")
    parser.add_argument("--max_steps", type=int, help="train the model and the study's runs for this many steps")
    parser.add_argument("--cases", type=int, default=10, help="phantoms for each clinic (default: 10)")


def run_demo(arguments: argparse.Namespace) -> None:
    """Run the whole job on synthetic pelvic CTs, in about five minutes.

    Generates three clinics, trains a model on A and B, and scores its predictions on the unseen clinic C. Then it runs a
    small study of pooling against convolution, and writes that study's report.
    """  # noqa: E501
    from ..bundle.catalog import find_bundle
    from ..bundle.launch import run_bundle
    from ..bundle.record import read_record
    from ..dataset.phantoms import write_phantoms
    from ..scoring.folders import score_and_report
    from ..scoring.options import Options
    from ..study.running import run_study
    from ..study.spec import shipped_studies
    from ..util.console import say

    out, bundle, cases = arguments.out, find_bundle(arguments.bundle), arguments.cases
    say("1/5  Generating synthetic pelvic CTs of three clinics")
    write_phantoms(out / "clinics_AB", {"A": cases, "B": cases})
    write_phantoms(out / "clinic_C", {"C": cases})
    write_phantoms(out / "clinics", dict.fromkeys("ABC", cases))
    say(f"2/5  Training {arguments.bundle} on clinics A and B")
    length = {"max_steps": arguments.max_steps} if arguments.max_steps else {"max_minutes": arguments.max_minutes}
    # Each organ is one piece, and there are too few patients for auto to set some aside and find that out.
    settings = {"preset": "auto", "largest_component": True, "cache_dir": out / "cache", **length}
    run_bundle("training", bundle, out / "clinics_AB", out / "model", **settings)
    say("3/5  Predicting on clinic C, which the model has not seen")
    run_bundle("inference", out / "model", out / "clinic_C", out / "masks")
    say("4/5  Scoring")
    options = Options(title="Demo on synthetic phantoms, clinic C")
    findings = score_and_report(out / "masks", out / "clinic_C", out / "scores", options)
    print(f"{findings.text()}\n\nThese scores are synthetic. Open {out / 'scores' / 'report.html'}")
    if (steps := read_record(out / "model").steps) < _DEMO_STEPS:
        remedy = "For good scores, use a free machine or a larger --max_minutes, and another folder."
        say(f"warning: the model had only {steps} steps, which is too few to learn the organs. {remedy}")
    say("5/5  A small study: two arms, with seeds until the comparison is decided")
    train = {"cache_dir": out / "cache"} | ({"max_steps": arguments.max_steps} if arguments.max_steps else {})
    run_study(shipped_studies()["demo"], out / "study", dataset=out / "clinics", train=train)
