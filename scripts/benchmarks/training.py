"""Training by this checkout against that by another, with the same recipe on both sides.

    python scripts/benchmarks/training.py OTHER_CHECKOUT DATA_FOLDER

DATA_FOLDER holds cardiac_mri and head_neck_ct. Each contestant runs `voxmix train` in a process of its own, with the
network and the patches that `auto` chooses for ten minutes. It trains on the GPU, if there is one.

steps  A step's time is read from the learning curve's clock, from the end of the first epoch to the end of the last, so
       it includes loading, the handlers and the monitor, but not start-up or compiling. The peak is that of the
       training process, on the host.
dice   Ever longer runs of unet on cardiac MRI, until fold 0 scores a mean Dice of 0.90. The seconds are those of the
       whole command, with its closing validation. A first, short run fills the cache of prepared scans.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

from voxmix.bundle.launch import open_config
from voxmix.bundle.record import read_record
from voxmix.nets.hardware import has_bfloat16
from voxmix.nets.outputs import heads
from voxmix.planning.recipe import Recipe, resolve
from voxmix.planning.request import read_request
from voxmix.util.console import columns

HERE = Path(__file__).parents[2]
WORK = [("unet", "cardiac_mri"), ("transformer", "cardiac_mri"), ("unet", "head_neck_ct")]
#: Both sides get today's choice of these settings, since the other checkout's planner could choose otherwise.
SHARED = "spacing patch_size batch_size width embed_width stages token_size window full_turn augment"
#: The augmentation of MRI in voxmix 0.4, which lacks three of these settings.
AS_BEFORE = {"shading": 0.6, "scale_range": [0.8, 1.25], "local_shading": False, "appearance": 0, "foreign_bodies": 0}
EPOCH = 100
DICE = 0.9
LENGTHS = [400, 500, 600, 800, 1000, 1200, 1600, 2000]


@dataclass(frozen=True)
class Timing:
    seconds: float
    step_seconds: float
    peak_gib: float
    dice: float


def product_rate(recipe: Recipe) -> float:
    """The FLOP/s of a large matrix product in the recipe's precision, at best."""
    seconds = []
    if torch.cuda.is_available():
        matrix = torch.randn(16384, 16384, dtype=torch.float16, device="cuda")
    else:
        in_bfloat16 = recipe.settings.cpu_bfloat16 and has_bfloat16()
        matrix = torch.randn(2048, 2048).to(torch.bfloat16 if in_bfloat16 else torch.float32)
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * len(matrix) ** 3 / min(seconds)


def planned(bundle: str, data: Path) -> Recipe:
    settings = {"preset": "auto", "dataset_dir": data, "max_minutes": 10}
    return resolve(read_request(open_config(bundle, "training", settings)))


def flags(checkout: Path, recipe: Recipe, **settings: object) -> list[str]:
    shared = {name: recipe.values.get(name) for name in SHARED.split()} | (AS_BEFORE if checkout == HERE else {})
    chosen = {name: value for name, value in shared.items() if name in recipe.reasons}
    return [f"--{name}={str(value).replace(' ', '')}" for name, value in (chosen | settings).items()]


def train(checkout: Path, bundle: str, data: Path, words: list[str]) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        out, started, peak = Path(folder, "run"), time.perf_counter(), 0
        command = [sys.executable, "-m", "voxmix", "train", bundle, str(data), str(out), "--preset=auto", *words]
        paths = os.pathsep.join([str(checkout / "shared"), os.environ.get("PYTHONPATH", "")])
        process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, cwd=folder)
        while process.poll() is None:  # the system's own count would take in the compiler's processes
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
            time.sleep(0.5)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed")
        first, *_, last = EventAccumulator(str(out / "logs")).Reload().Scalars("loss")
        dice = fmean(scores["dice"] for scores in read_record(out).validation.values())
    return Timing(seconds, (last.wall_time - first.wall_time) / (last.step - first.step), peak / 2**20, dice)


def time_steps(bundle: str, data: Path, other: Path, epochs: int, compiled: bool) -> list[list[str]]:
    recipe = planned(bundle, data)
    network = recipe.start().get("network_def").to("meta")  # there it takes no kernel that saves multiplications
    image = torch.zeros(recipe.settings.batch_size, recipe.plan.in_channels, *recipe.plan.patch_size, device="meta")
    with FlopCounterMode(display=False) as counter:
        torch.stack([head.sum() for head in heads(network(image))]).sum().backward()
    rate = product_rate(recipe)
    # One held-out case feeds the monitor and keeps the closing validation short.
    with tempfile.TemporaryDirectory() as folder:
        fold = {"train": [item["case"] for item in recipe.data], "val": [recipe.cases.held_out[0]["case"]]}
        (splits := Path(folder, "splits.json")).write_text(json.dumps([fold]))
        run = {"max_steps": epochs * EPOCH, "splits": splits, "set_aside": 0}
        results = {
            "the other": train(other, bundle, data, flags(other, recipe, **run)),
            "this": train(HERE, bundle, data, flags(HERE, recipe, **run, compile=False)),
        }
        if compiled:
            results["this, compiled"] = train(HERE, bundle, data, flags(HERE, recipe, **run, compile=True))
    before = results["the other"]
    return [
        [
            f"{bundle} on {data.name}: {name}",
            f"{timing.step_seconds:.4f}",
            f"{before.step_seconds / timing.step_seconds:.2f}",
            f"{counter.get_total_flops() / timing.step_seconds / rate:.1%}",
            f"{timing.peak_gib:.2f}",
            f"{timing.peak_gib / before.peak_gib:.2f}",
        ]
        for name, timing in results.items()
    ]


def time_to_dice(name: str, checkout: Path, data: Path) -> list[list[str]]:
    recipe, rows = planned("unet", data), []
    train(checkout, "unet", data, flags(checkout, recipe, max_steps=2 * EPOCH))
    for steps in LENGTHS:
        timing = train(checkout, "unet", data, flags(checkout, recipe, max_steps=steps))
        rows.append([name, str(steps), f"{timing.seconds:.0f}", f"{timing.dice:.4f}"])
        if timing.dice >= DICE:
            break
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=["steps", "dice"], default=["steps", "dice"])
    parser.add_argument("--epochs", type=int, default=3, help=f"of {EPOCH} steps; the first is not timed")
    parser.add_argument("--no_compile", action="store_true", help="leave out the run with --compile")
    options = parser.parse_args()
    other, data = options.other.resolve(), options.data.resolve()
    if "steps" in options.parts:
        heading = ["", "seconds", "speed-up", "share of the product", "peak GiB", "times the other's"]
        for bundle, name in WORK:
            rows = time_steps(bundle, data / name, other, options.epochs, not options.no_compile)
            print(columns([heading, *rows]), flush=True)
    if "dice" in options.parts:
        table = [["", "steps", "seconds", "mean Dice"]]
        for name, checkout in (("the other", other), ("this", HERE)):
            table += time_to_dice(name, checkout, data / "cardiac_mri")
        print(columns(table))
