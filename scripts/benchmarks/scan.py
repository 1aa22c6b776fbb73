"""A whole 512×512×163 phantom through the full-size transformer's inference config, by default and exhaustively.

FOLDER is that of train_phantoms.py. The full-size network has random weights, so the narrow trained model's locator and
masks choose the windows; each of those windows then goes through the full-size network too, with all its mirrorings.
The exhaustive time is extrapolated from the time of those passes.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxmix.bundle.catalog import LOCATOR
from voxmix.bundle.launch import open_config, open_workflow
from voxmix.config.trained import plan_component
from voxmix.image.io import read_mask
from voxmix.inference.predictor import load_predictor
from voxmix.inference.search import Search
from voxmix.inference.windows import SlidingWindows
from voxmix.metrics.case import score_case
from voxmix.metrics.table import mean_dice
from voxmix.transforms.plan import Plan

PATCH, SPACING = [64, 128, 128], [3.0, 1.0, 1.0]


class Guided(SlidingWindows):
    """Times the network on a region, and returns the narrow model's answer for it."""

    def __init__(self, guide: nn.Module, guide_plan: Plan, search: Search, dry: bool) -> None:
        super().__init__(PATCH, mirror_dims=[0, 1, 2], search=search)
        self.guide, self.guide_plan, self.dry = guide, guide_plan, dry
        self.tally = {"passes": 0, "seconds": 0.0}  # shared with the copies that each scan gets

    def cover(self, image: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        started = time.perf_counter()
        if not self.dry:
            super().cover(image, network)
        self.tally["seconds"] += time.perf_counter() - started
        self.tally["passes"] += self.passes(image.shape[2:])
        plan = self.guide_plan
        shape = [
            round(n * mm / model_mm) for n, mm, model_mm in zip(image.shape[2:], SPACING, plan.spacing, strict=True)
        ]
        small = SlidingWindows(plan.patch_size).cover(
            F.adaptive_avg_pool3d(image, (shape[0], shape[1], shape[2])), self.guide
        )
        return F.interpolate(small, image.shape[2:], mode="trilinear")


def predict(model: Path, scan: Path, out: Path, mode: str, dry: bool) -> dict[str, Any]:
    narrow = open_config(model, "inference", {"device": "cpu"}).start()
    plan = replace(narrow.get("plan"), spacing=SPACING, patch_size=PATCH)
    inferer = Guided(load_predictor(narrow).network, narrow.get("plan"), Search(plan, mode, model / LOCATOR), dry)
    changes: dict[str, object] = {"plan": plan_component(plan.to_dict()), "handlers": []}
    changes |= {"dataset#data": [{"image": str(scan)}], "device": "cpu", "output_dir": out}
    workflow = open_workflow("transformer", "inference", changes)
    workflow.provide({"inferer": inferer})
    workflow.get("evaluator").run()
    label = scan.parents[1] / "labels" / scan.name
    dice = mean_dice(score_case(scan.name, read_mask(out / scan.name), read_mask(label), plan.labels))
    return {**inferer.tally, "dice": dice}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--search", default="located")
    parser.add_argument("--count", action="store_true", help="only count the passes, for every test phantom")
    arguments = parser.parse_args()
    scans, importing = sorted(arguments.folder.glob("test/images/*")), time.thread_time()
    with tempfile.TemporaryDirectory() as out, torch.no_grad():
        for scan in scans if arguments.count else scans[:1]:
            started = time.perf_counter()
            result = predict(arguments.folder / "model", scan, Path(out), arguments.search, arguments.count)
            seconds = time.perf_counter() - started + importing
            print(f"{scan.name}: {result['passes']} passes, Dice {result['dice']:.3f}", flush=True)
    if arguments.count:
        return
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    per_pass, rest = result["seconds"] / result["passes"], seconds - result["seconds"]
    print(f"{arguments.search}: {seconds:.1f} s with start-up, of which {per_pass:.2f} s a pass; peak {peak:.2f} GiB")
    for name, dims in (("with mirroring", [0, 1, 2]), ("without", [])):
        passes = SlidingWindows(PATCH, mirror_dims=dims).passes([163, 512, 512])
        whole = passes * per_pass + rest
        print(f"exhaustive {name}: {passes} passes, {whole:,.0f} s extrapolated, {whole / seconds:.0f}× as long")


if __name__ == "__main__":
    main()
