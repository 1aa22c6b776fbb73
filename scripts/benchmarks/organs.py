"""104 organs on 288×288×432 voxels: the peak memory of prediction, and the cost of the report's picture.

The scan is synthetic, and each organ has its own intensity, from which a stand-in makes the logits. Every 25th window
also goes through the full-size conv network, so that the peak includes its memory. A scan of half the sides, which
needs resampling, is predicted with all classes summed too, and the two masks are compared.
Name a folder to keep the files.
"""

import itertools
import math
import resource
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from contest import alternate
from torch import Tensor, nn

from voxmix.bundle.launch import open_workflow
from voxmix.config.trained import plan_component
from voxmix.image.io import read_image, read_mask, write_volume
from voxmix.image.structures import by_value
from voxmix.image.volume import Volume
from voxmix.metrics.case import score_case
from voxmix.metrics.table import mean_dice
from voxmix.report.overlay import as_png, overlay_figures
from voxmix.report.slices import organ_colours
from voxmix.transforms.plan import Plan

SHAPE, ORGANS, STEP_HU = (288, 288, 432), 104, 10
PLAN = Plan(
    label_values=list(range(1, ORGANS + 1)),
    label_names=[f"organ {value}" for value in range(1, ORGANS + 1)],
    channels=["CT"],
    intensity=[{"low": -1000, "high": 2000, "mean": 0, "std": STEP_HU}],
    axes="SAR",
    spacing=[1.5, 1.5, 1.5],
    patch_size=[64, 128, 128],
)


class ByIntensity(nn.Module):
    """Class k is likeliest where the prepared image is nearest to k."""

    def __init__(self, full_size: nn.Module) -> None:
        super().__init__()
        self.full_size, self.calls = full_size, itertools.count(1)

    def forward(self, windows: Tensor) -> Tensor:
        if next(self.calls) % 25 == 0:
            self.full_size(windows)
        return (windows - torch.arange(ORGANS + 1).view(-1, 1, 1, 1)).abs_().mul_(-6).clamp_(min=-20)


def write_scan(path: Path, shape: Sequence[int], mm: float) -> Volume:
    """Write a scan of ellipsoids that touch their neighbours, and return its label map."""
    x, y, z = (
        ((place + 0.5) * count / side).astype(np.float32)
        for place, count, side in zip(np.indices(shape, sparse=True), (4, 4, 7), shape, strict=True)
    )
    label = (z // 1 * 16 + y // 1 * 4 + x // 1 + 1).astype(np.uint8)
    label[(label > ORGANS) | (sum((place % 1 - 0.5) ** 2 for place in (x, y, z)) > 0.55**2)] = 0
    noise = np.random.default_rng(0).integers(-4, 5, shape, np.int16)
    write_volume(path, Volume(label.astype(np.int16) * STEP_HU + noise, affine := np.diag([mm, mm, mm, 1])))
    return Volume(label, affine)


def predict(scan: Path, out: Path) -> Volume:
    changes: dict[str, object] = {"plan": plan_component(PLAN.to_dict()), "handlers": []}
    changes |= {"dataset#data": [{"image": str(scan)}], "device": "cpu", "output_dir": out}
    workflow = open_workflow("conv", "inference", changes)
    workflow.provide({"network": ByIntensity(workflow.get("network"))})
    workflow.get("evaluator").run()
    return read_mask(out / f"{scan.stem}.nii.gz")


def main(folder: Path) -> None:
    label = write_scan(scan := folder / "whole.nii", SHAPE, 1.5)
    mask = predict(scan, folder / "out")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    dice = mean_dice(score_case("whole", mask, label, PLAN.labels))
    whole_sum = 4 * PLAN.class_count * math.prod(SHAPE) / 2**30
    print(f"peak {peak:.2f} GiB, where all classes would take {whole_sum:.1f} GiB; Dice {dice:.4f}", flush=True)

    image, moved = Volume(read_image([scan]).array[0], label.affine), Volume(np.roll(mask.array, 2, 0), label.affine)
    contestants = {
        "scoring": lambda: score_case("whole", moved, label, PLAN.labels),
        "picture": lambda: as_png(
            *overlay_figures(image, True, by_value(label.array), [by_value(moved.array)], organ_colours(PLAN.labels))
        ),
    }
    alternate(contestants, rounds=3)

    write_scan(scan := folder / "half.nii", [side // 2 for side in SHAPE], 1.4)
    ours = predict(scan, folder / "out").array
    with mock.patch("voxmix.image.top_k.MAX_BYTES", math.inf):
        full = predict(scan, folder / "full").array
    print(f"half the sides: {np.count_nonzero(ours != full):,} of {full.size:,} voxels differ from the full sum's mask")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
