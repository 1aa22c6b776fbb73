"""Dice in lower precision against float32, on the cases of each DATA that its BUNDLE was not trained on.

A precision passes if its mean Dice is within 0.002 of float32's, and it misses no organ that float32 finds.
The runtime ``emulated`` is for processors without the instructions: it rounds as that precision does, in float32.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from voxmix.bundle.launch import open_workflow
from voxmix.inference.evaluation import prepare_evaluation
from voxmix.metrics.table import OrganScore, mean_dice
from voxmix.util.console import columns

BOUND = 0.002
WAYS = ["openvino:bfloat16", "torch:bfloat16", "openvino:int8"]
_PRODUCTS = ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "linear")
_NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm")


def in_bfloat16(value: Any) -> Any:
    return value.bfloat16().float() if isinstance(value, Tensor) else value


def in_int8(values: Tensor) -> Tensor:
    """Each filter, or each sample of a batch, is scaled by its own largest value."""
    step = values.abs().amax(list(range(1, values.ndim)), keepdim=True).clamp(min=1e-12) / 127
    return (values / step).round() * step


class Rounding(TorchFunctionMode):
    """Rounds the layers' inputs, weights and results to bfloat16. For int8, wide convolutions get coarser inputs."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in _PRODUCTS:
            x, weight, *rest = map(in_bfloat16, args)
            if self.precision == "int8" and name in _PRODUCTS[:2] and weight.shape[1] >= 16 < weight[0].numel():
                x, weight = in_int8(x), in_int8(weight)
            args = x, weight, *rest
        result = function(*args, **kwargs or {})
        return in_bfloat16(result) if name in _PRODUCTS + _NORMS else result


def evaluate(bundle: Path, data: Path, way: str, cases: int | None, work: Path) -> tuple[list[OrganScore], float]:
    """The scores, and the CPU seconds of predicting and scoring."""
    runtime, precision = way.split(":")
    emulated = runtime == "emulated"
    settings = {} if emulated else {"runtime": runtime, "precision": precision}
    folders = {"dataset_dir": data, "output_dir": work / "scores", "cache_dir": work / "cache", "overwrite": True}
    chosen = {"validate#dataset#data": f"$@recipe.unseen[:{cases}]"}
    workflow = open_workflow(bundle, "evaluation", folders | settings | chosen)
    prepare_evaluation(workflow)
    evaluator, started = workflow.get("validate#evaluator"), time.process_time()
    with Rounding(precision) if emulated else nullcontext():
        evaluator.run()
    return evaluator.case_scores.scores, time.process_time() - started


def compare(plain: list[OrganScore], other: list[OrganScore]) -> list[str]:
    change = mean_dice(other) - mean_dice(plain)
    pairs = [(before.dice or 0, after.dice or 0) for before, after in zip(plain, other, strict=True)]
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
            results = {way: evaluate(bundle, data, way, arguments.cases, Path(work)) for way in ways}
        plain = results[ways[0]][0]
        named = [bundle.name, str(len({score.case for score in plain}))]
        rows += [[*named, way, f"{seconds:.1f}", *compare(plain, scores)] for way, (scores, seconds) in results.items()]
    print(columns(rows))


if __name__ == "__main__":
    main()
