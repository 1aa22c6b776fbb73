"""Dice in lower precision against float32, on the cases of each DATA that its BUNDLE was not trained on.

A precision passes if its mean Dice is within 0.002 of float32's, and it misses no organ that float32 finds.
"""

import argparse
import tempfile
import time
from pathlib import Path

from voxmix.bundle.launch import open_workflow
from voxmix.console import columns
from voxmix.metrics.summary import mean_dice
from voxmix.metrics.table import OrganScore

BOUND = 0.002
WAYS = ["openvino:bfloat16", "torch:bfloat16", "openvino:int8"]


def evaluate(bundle: Path, data: Path, way: str, cases: int | None, work: Path) -> tuple[list[OrganScore], float]:
    """The scores, and the CPU seconds of predicting and scoring."""
    settings = dict(zip(("runtime", "precision"), way.split(":"), strict=True))
    folders = {"dataset_dir": data, "output_dir": work / "scores", "cache_dir": work / "cache", "overwrite": True}
    workflow = open_workflow("evaluation", bundle, (), folders | settings)
    workflow.parser["validate#dataset#data"] = f"$@evaluation_run.unseen[:{cases}]"
    workflow.initialize()
    workflow.parser.get_parsed_content("cases").use_cache()
    workflow.parser.get_parsed_content("evaluation_run").require()
    evaluator, started = workflow.parser.get_parsed_content("validate#evaluator"), time.process_time()
    evaluator.run()
    return evaluator.case_scores.scores, time.process_time() - started


def compare(plain: list[OrganScore], other: list[OrganScore]) -> list[str]:
    change = mean_dice(other) - mean_dice(plain)
    pairs = [(one.dice or 0, own.dice or 0) for one, own in zip(plain, other, strict=True)]
    lost, worst = sum(before > 0 == after for before, after in pairs), min(after - before for before, after in pairs)
    verdict = "passes" if abs(change) <= BOUND and not lost else "FAILS"
    return [f"{mean_dice(other):.4f}", f"{change:+.4f}", f"{worst:+.4f}", str(lost), verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", metavar="BUNDLE DATA", nargs="+", type=Path)
    parser.add_argument("--ways", metavar="RUNTIME:PRECISION", nargs="+", default=WAYS)
    parser.add_argument("--cases", type=int, help="only the first so many of each set")
    arguments = parser.parse_args()
    rows = [["bundle", "cases", "way", "CPU s", "Dice", "change", "worst organ", "organs lost", ""]]
    for bundle, data in zip(arguments.pairs[::2], arguments.pairs[1::2], strict=True):
        with tempfile.TemporaryDirectory() as work:
            ways = ["torch:float32", *arguments.ways]
            found = {way: evaluate(bundle, data, way, arguments.cases, Path(work)) for way in ways}
        plain = found[ways[0]][0]
        named = [bundle.name, str(len({one.case for one in plain}))]
        rows += [[*named, way, f"{seconds:.1f}", *compare(plain, scores)] for way, (scores, seconds) in found.items()]
    print(columns(rows))


if __name__ == "__main__":
    main()
