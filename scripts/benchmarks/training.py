"""Training steps of this checkout against those of another, with the same recipe on both sides.

    python scripts/benchmarks/training.py OTHER_CHECKOUT DATA_FOLDER

DATA_FOLDER holds cardiac_mri and head_neck_ct. Each contestant runs `voxmix train` in a process of its own. A step's
time is read from the learning curve's clock, from the end of the first epoch to the end of the last, so it includes
loading, the handlers and the monitor, but not start-up or compiling. The peak is that of the training process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

from voxmix.bundle.launch import open_config
from voxmix.nets.hardware import has_bfloat16
from voxmix.nets.outputs import heads
from voxmix.planning.recipe import resolve
from voxmix.planning.request import read_request
from voxmix.util.console import columns

WORK = [("unet", "cardiac_mri"), ("transformer", "cardiac_mri"), ("unet", "head_neck_ct")]
#: The settings that the planner of today could choose otherwise than the other checkout's.
SHARED = "spacing patch_size batch_size width embed_width stages token_size window strides kernels"
SHARED += " shading full_turn scale_range augment"
EPOCH = 100


def product_rate(dtype: torch.dtype) -> float:
    """The FLOP/s of a large matrix product, at best."""
    matrix, seconds = torch.randn(2048, 2048).to(dtype), []
    for _ in range(10):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)


def train(checkout: Path, words: list[str]) -> tuple[float, float]:
    """The seconds of a step, and the peak memory in GiB."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        command = [sys.executable, "-m", "voxmix", "train", *words[:2], str(out), *words[2:]]
        process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(checkout / "shared")}, cwd=folder)
        peak = 0
        while process.poll() is None:  # the system's own count would take in the compiler's processes
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
            time.sleep(0.5)
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed")
        first, *_, last = EventAccumulator(str(out / "logs")).Reload().Scalars("loss")
    return (last.wall_time - first.wall_time) / (last.step - first.step), peak / 2**20


def measure(bundle: str, data: Path, other: Path, epochs: int) -> list[list[str]]:
    recipe = resolve(read_request(open_config(bundle, "training", {"preset": "auto", "dataset_dir": data})))
    with FlopCounterMode(display=False) as counter:
        image = torch.zeros(recipe.settings.batch_size, recipe.plan.in_channels, *recipe.plan.patch_size)
        torch.stack([head.sum() for head in heads(recipe.start().get("network_def")(image))]).sum().backward()
    rate = product_rate(torch.bfloat16 if recipe.settings.cpu_bfloat16 and has_bfloat16() else torch.float32)
    shared = {name: recipe.values[name] for name in SHARED.split() if name in recipe.values}
    # One held-out case feeds the monitor and keeps the closing validation short.
    with tempfile.TemporaryDirectory() as folder:
        fold = {"train": [item["case"] for item in recipe.data], "val": [recipe.cases.held_out[0]["case"]]}
        (splits := Path(folder, "splits.json")).write_text(json.dumps([fold]))
        settings = shared | {"preset": "auto", "max_steps": epochs * EPOCH, "splits": splits, "set_aside": 0}
        words = [bundle, str(data), *(f"--{name}={str(value).replace(' ', '')}" for name, value in settings.items())]
        here = Path(__file__).parents[2]
        results = {"the other": train(other, words), "this": train(here, [*words, "--compile=False"])}
        results["this, compiled"] = train(here, [*words, "--compile=True"])
    before, memory = results["the other"]
    return [
        [
            f"{bundle} on {data.name}: {name}",
            f"{seconds:.3f}",
            f"{before / seconds:.2f}",
            f"{counter.get_total_flops() / seconds / rate:.0%}",
            f"{peak:.2f}",
            f"{peak / memory:.2f}",
        ]
        for name, (seconds, peak) in results.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=3, help=f"of {EPOCH} steps; the first is not timed")
    options = parser.parse_args()
    rows = [["", "seconds", "speed-up", "share of the product", "peak GiB", "times the other's"]]
    for bundle, name in WORK:
        rows += measure(bundle, (options.data / name).resolve(), options.other.resolve(), options.epochs)
    print(columns(rows))
