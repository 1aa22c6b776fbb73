"""The CPU time that confidence, the pictures, the viewer and the review page add to a prediction.

    python scripts/benchmarks/review.py BUNDLE SCANS [settings of voxmix predict]

One run of the command is timed, with a clock on each part that is there only for the review. Two separate runs would
differ by more than that. The imports are timed after the libraries that prediction needs anyway.
"""

import importlib
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: The module, the class if there is one, and the function.
PARTS = {
    "agreement": [
        "review.agreement MirrorVotes add",
        "review.agreement Agreement add",
        "inference.ensemble  _likeliest",
    ],
    "doubt": ["review.confidence Uncertainty of"],
    "confidence and pictures": ["review.records Review record"],
    "viewer, part of the above": ["review.records  write_case", "review.records  _view"],
    "table and page": ["inference.folder Scans conclude"],
}
spent: Counter[str] = Counter()


def timed(name: str, function: Callable[..., Any], inside: list[str]) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **options: Any) -> Any:
        start = time.thread_time()
        inside.append(name)
        try:
            return function(*arguments, **options)
        finally:
            inside.pop()
            spent[name] += (time.thread_time() - start) * (not inside)  # type: ignore[assignment]

    return wrapper


def main(bundle: str, scans: str, *settings: str) -> None:
    import torch

    torch.set_num_threads(1)  # a thread's clock then sees all of its work
    for name in ("inference.ensemble", "bundle.guard", "dataset.scans"):
        importlib.import_module(f"voxmix.{name}")
    start = time.process_time()
    importlib.import_module("voxmix.review.records")
    imports = time.process_time() - start
    for part, places in PARTS.items():
        inside: list[str] = []
        for module, kind, function in (place.split(" ") for place in places):
            owner = importlib.import_module(f"voxmix.{module}")
            owner = getattr(owner, kind) if kind else owner
            setattr(owner, function, timed(part, getattr(owner, function), inside))

    from voxmix.cli import main as command
    from voxmix.inference.evaluator import ScanEvaluator

    run, during = ScanEvaluator.run, []

    def timed_run(evaluator: ScanEvaluator) -> None:
        start = time.process_time()
        run(evaluator)
        during.append(time.process_time() - start)

    ScanEvaluator.run = timed_run  # type: ignore[assignment, method-assign]
    with tempfile.TemporaryDirectory() as out:
        if command(["predict", bundle, scans, out, *settings]):
            sys.exit(1)
        whole, count = time.process_time(), len(list(Path(out, "review").glob("*.json")))
    for part in PARTS:
        print(f"{part:<26}{1000 * spent[part] / count:8.1f} ms per scan")
    viewer = spent.pop("viewer, part of the above")
    added = sum(spent.values())
    rest = during[0] + spent["table and page"] - added  # the table and the page come after the evaluator's run
    print(f"{'the rest of prediction':<26}{1000 * rest / count:8.1f} ms per scan, over {count} scans")
    print(f"{'imports':<26}{1000 * imports:8.1f} ms")
    print(f"added without start-up: {added / rest:.1%}")
    print(f"by the viewer alone: {viewer / (rest + added - viewer):.1%}")
    print(f"added to the whole command: {(added + imports) / (whole - added - imports):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
