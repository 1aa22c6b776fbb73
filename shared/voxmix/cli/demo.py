"""Run the whole job on synthetic pelvic CTs, in about five minutes.

Generates three clinics, trains a model on A and B, and scores its predictions on the unseen clinic C. Then it runs a
small study of pooling against convolution, and writes that study's report.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "out", metavar="OUT", nargs="?", type=Path, default=Path("voxmix_demo"), help="default: voxmix_demo"
    )
    parser.add_argument("--bundle", default="unet", help="the variant to train (default: unet)")
    parser.add_argument("--max_minutes", type=float, default=2.0, help="the model's training time (default: 2)")
    parser.add_argument("--max_steps", type=int, help="train the model and the study's runs for this many steps")
    parser.add_argument("--cases", type=int, default=10, help="phantoms for each clinic (default: 10)")


def run(arguments: argparse.Namespace) -> None:
    from ..bundle.catalog import find_bundle
    from ..bundle.launch import run_bundle
    from ..dataset.phantoms import write_phantoms
    from ..metrics.table import summary_table
    from ..scoring.folders import score_folders
    from ..study.running import run_study
    from ..study.spec import shipped_studies
    from ..util.console import say
    from ..util.ranks import cores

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
    scores = score_folders(
        out / "masks", out / "clinic_C", out / "scores", title="Demo on synthetic phantoms, clinic C"
    )
    print(f"{summary_table(scores)}\n\nThese scores are synthetic. Open {out / 'scores' / 'report.html'}")
    say("5/5  A small study: two arms, with seeds until the comparison is decided")
    train = {"cache_dir": out / "cache"} | ({"max_steps": arguments.max_steps} if arguments.max_steps else {})
    run_study(shipped_studies()["demo"], out / "study", dataset=out / "clinics", train=train, jobs=min(cores(), 4))
