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
from monai.bundle import ConfigParser
from torch import Tensor
from torch.nn import functional as F

from voxmix.bundle.catalog import LOCATOR, WEIGHTS
from voxmix.bundle.launch import open_workflow
from voxmix.image.io import read_mask
from voxmix.inference.search import Search
from voxmix.inference.windows import SlidingWindows
from voxmix.metrics.case import score_case
from voxmix.metrics.table import mean_dice
from voxmix.util.weights import load_weights
from voxmix.zoo import template

PATCH, SPACING = [64, 128, 128], [3.0, 1.0, 1.0]


class Guided(SlidingWindows):
    """Times the network on a region, and returns the narrow model's answer for it."""

    def __init__(self, narrow: ConfigParser, search: Search, dry: bool) -> None:
        super().__init__(PATCH, mirror_dims=[0, 1, 2], search=search)
        self.narrow, self.dry = narrow, dry
        self.tally = {"passes": 0, "seconds": 0.0}  # shared with the copy that a fast search makes

    def cover(self, image: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        started = time.perf_counter()
        if not self.dry:
            super().cover(image, network)
        self.tally["seconds"] += time.perf_counter() - started
        self.tally["passes"] += self.passes(image.shape[2:])
        plan, guide = self.narrow.get_parsed_content("plan"), self.narrow.get_parsed_content("network")
        shape = [
            round(n * mm / model_mm) for n, mm, model_mm in zip(image.shape[2:], SPACING, plan.spacing, strict=True)
        ]
        small = SlidingWindows(plan.patch_size).cover(
            F.adaptive_avg_pool3d(image, (shape[0], shape[1], shape[2])), guide
        )
        return F.interpolate(small, image.shape[2:], mode="trilinear")


def predict(model: Path, scan: Path, out: Path, mode: str, dry: bool) -> dict[str, Any]:
    narrow = ConfigParser()
    narrow.read_config(model / "configs" / "inference.json")
    narrow.update({"bundle_root": model, "device": "cpu"})
    load_weights(narrow.get_parsed_content("network").eval(), model / WEIGHTS)
    plan = replace(narrow.get_parsed_content("plan"), spacing=SPACING, patch_size=PATCH)
    inferer = Guided(narrow, Search(plan, mode, model / LOCATOR), dry)
    changes: dict[str, Any] = {
        "plan": {"_target_": template.PLAN, **plan.to_dict()},
        "inferer": inferer,
        "handlers": [],
    }
    changes |= {
        "dataset#data": [{"image": str(scan)}],
        "output_dir": out,
        "device": "cpu",
        "run": ["$@evaluator.run()"],
    }
    workflow = open_workflow("inference", "transformer", (), changes)
    workflow.initialize()
    workflow.run()
    label = scan.parents[1] / "labels" / scan.name
    dice = mean_dice(score_case(scan.name, read_mask(out / scan.name), read_mask(label), plan.labels))
    return {**workflow.parser.get_parsed_content("inferer").tally, "dice": dice}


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
