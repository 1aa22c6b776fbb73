"""Speed and memory of the full-size networks on one 64×128×128 patch, with random weights.

speed      one pass of each contestant in turn, round after round, beside a large matrix product
memory     the peak of a process of its own, with MONAI loaded, that makes one pass
runtimes   on a CPU, the thesis's transformer and nnU-Net's U-Net in each runtime and precision, beside matrix products
training   the same for training steps at batch 1 with AdamW's state, with and without checkpointing

It runs on CUDA when there is a GPU. SwinUNETR needs einops.
"""

import argparse
import importlib.util
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from monai.networks.nets import DynUNet, SwinUNETR
from torch import nn

from voxmix.inference.runtime import Runtime
from voxmix.nets import MixerUNet, PlannedUNet
from voxmix.nets.cost import count_flops
from voxmix.nets.hardware import has_bfloat16, tuned
from voxmix.training.losses import DeepSupervision, DiceCrossEntropy

PATCH, CLASSES, MATRIX = (1, 1, 64, 128, 128), 5, 2048
PRODUCT = "matrix product"
STRIDES = [1, (1, 2, 2), 2, 2, 2, 2]
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "transformer": MixerUNet,
    "pool_max": partial(MixerUNet, mixer="max_pool", position="none"),
    "pool_avg": partial(MixerUNet, mixer="avg_pool", position="none"),
    "conv": partial(MixerUNet, mixer="conv", position="none", width=144),
    "DynUNet": partial(
        DynUNet, 3, 1, CLASSES, [(1, 3, 3), 3, 3, 3, 3, 3], STRIDES, STRIDES[1:], filters=[32, 64, 128, 256, 320, 320]
    ),
    "SwinUNETR-48": partial(SwinUNETR, in_channels=1, out_channels=CLASSES, feature_size=48),
}
PARTS = ("speed", "memory", "training")
UNET = partial(
    PlannedUNet,
    in_channels=1,
    out_channels=CLASSES,
    strides=[(1, 1, 1), (1, 2, 2), *[(2, 2, 2)] * 4],
    kernels=[(1, 3, 3), *[(3, 3, 3)] * 5],
)
WAYS = ["torch:bfloat16", "openvino:float32", "openvino:bfloat16", "openvino:int8"]


def build(name: str, options: argparse.Namespace, **arguments: Any) -> nn.Module:
    network = NETWORKS[name](**arguments).to(options.device)
    if options.compile:
        network.compile()
    return network


def autocast(options: argparse.Namespace) -> torch.autocast:
    enabled = options.dtype != "float32"
    return torch.autocast(options.device, getattr(torch, options.dtype) if enabled else None, enabled)


def timed(work: Callable[[], object], options: argparse.Namespace) -> tuple[float, float]:
    """Seconds on the clock, and CPU seconds of this process."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    if options.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - wall, time.process_time() - cpu


def nominal_flops(name: str) -> int:
    """The arithmetic of the plain operations, whatever a kernel saves."""
    return count_flops(NETWORKS[name]().to("meta"), PATCH)  # SwinUNETR cannot be built on that device


def speed(options: argparse.Namespace) -> None:
    side, repeats = (4 * MATRIX, 50) if options.device == "cuda" else (MATRIX, 6)
    left, right, result = torch.randn(3, side, side, device=options.device, dtype=getattr(torch, options.dtype))
    image = torch.randn(options.batch, *PATCH[1:], device=options.device)

    def multiply() -> None:
        for _ in range(repeats):
            torch.mm(left, right, out=result)

    work: dict[str, Callable[[], object]] = {PRODUCT: multiply}
    work |= {name: partial(build(name, options).eval(), image) for name in options.networks}
    flops = {PRODUCT: 2 * repeats * side**3} | {name: options.batch * nominal_flops(name) for name in options.networks}
    with torch.no_grad(), autocast(options):
        rounds = [{name: timed(job, options) for name, job in work.items()} for _ in range(options.rounds + 1)][1:]

    first = options.networks[0]
    for column, clock in enumerate(["Wall"] if options.device == "cuda" else ["Wall", "CPU"]):
        print(f"\n{clock} seconds at batch {options.batch}: medians of {options.rounds} rounds after one to warm up")
        print(f"{'':16}{'GFLOP':>9}{'seconds':>9}{'range':>17}{'GFLOP/s':>9}{'of product':>12}  time / {first}")
        seconds = {name: [timings[name][column] for timings in rounds] for name in work}
        for name, durations in seconds.items():
            median = statistics.median(durations)
            share = median_ratio(seconds[PRODUCT], durations) * flops[name] / flops[PRODUCT]
            ratio = "" if name == PRODUCT else f"{median_ratio(durations, seconds[first]):.2f}×"
            print(
                f"{name:16}{flops[name] / 1e9:9.1f}{median:9.3f}{f'{min(durations):.3f}–{max(durations):.3f}':>17}"
                f"{flops[name] / median / 1e9:9.0f}{share:12.0%}  {ratio}"
            )


def fastest_products(options: argparse.Namespace) -> dict[str, float]:
    """GFLOP/s in each precision, by the best of a few tries. Torch's default library is not always its fastest."""
    left, small = torch.randn(MATRIX, MATRIX), torch.randint(-99, 99, (MATRIX, MATRIX), dtype=torch.int8)
    linear, blocked, short = nn.functional.linear, left.to_mkldnn(), left.bfloat16()  # type: ignore[attr-defined]
    work: dict[str, Callable[[], object]] = {
        "float32, torch's default": lambda: left @ left,
        "float32, oneDNN": lambda: linear(blocked, blocked),
        "int8": lambda: torch._int_mm(small, small),
    } | ({"bfloat16": lambda: linear(short, short)} if has_bfloat16() else {})
    return {
        name: 2e-9 * MATRIX**3 / min(timed(job, options)[options.cpu_time] for _ in range(4))
        for name, job in work.items()
    }


def runtimes(options: argparse.Namespace) -> None:
    rates, image = fastest_products(options), torch.randn(PATCH)
    print("Matrix products, GFLOP/s:", "; ".join(f"{name} {rate:.0f}" for name, rate in rates.items()))
    print(f"Medians of {options.rounds} round(s) of {'CPU' if options.cpu_time else 'wall'} seconds")
    print(f"{'':32}{'seconds':>9}{'speed-up':>10}{'GFLOP/s':>9}{'of product':>12}")

    def one_pass(network: nn.Module, runtime: Runtime, passes: int = 1) -> None:
        with torch.no_grad(), runtime.running(network, image, PATCH[2:], 1) as forward:
            for _ in range(passes):
                forward(image)

    for name, make in (("transformer", MixerUNet), ("U-Net", UNET)):
        network, flops = make().eval(), count_flops(make().to("meta"), PATCH) / 1e9
        ways = {way: Runtime(*way.split(":")) for way in ("torch:float32", *options.ways)}  # type: ignore[arg-type]
        for runtime in ways.values():
            one_pass(network, runtime, 0)  # which compiles
        work = {way: partial(one_pass, network, runtime) for way, runtime in ways.items()}
        rounds = [
            {way: timed(job, options)[options.cpu_time] for way, job in work.items()} for _ in range(options.rounds)
        ]
        for way in ways:
            durations, plain = ([timings[key] for timings in rounds] for key in (way, "torch:float32"))
            limit = max(rate for kind, rate in rates.items() if kind.startswith(way.partition(":")[2]))
            median, ratio = statistics.median(durations), median_ratio(plain, durations)
            print(f"{name:13}{way:19}{median:9.2f}{ratio:9.2f}×{flops / median:9.0f}{flops / median / limit:12.0%}")


def median_ratio(above: list[float], below: list[float]) -> float:
    """Ratios are taken within a round, because a machine's speed drifts."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def peak(options: argparse.Namespace) -> str:
    report = f"peak RSS {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"  # Linux counts in KiB
    if options.device == "cuda":
        report += f", on the GPU {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
    return report


def one_pass(name: str, options: argparse.Namespace) -> str:
    network = build(name, options).eval()
    with torch.no_grad(), autocast(options):
        network(torch.randn(PATCH, device=options.device))
    return peak(options)


def training_step(name: str, options: argparse.Namespace, checkpointing: bool) -> str:
    network = build(name, options, checkpointing=checkpointing).train()
    optimiser = torch.optim.AdamW(network.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(options.device, enabled=options.dtype == "float16")
    loss = DeepSupervision(DiceCrossEntropy(), [4 / 7, 2 / 7])
    image, label = torch.randn(PATCH, device=options.device), torch.randint(CLASSES, PATCH, device=options.device)
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimiser.step()  # AdamW makes its state in its first step, and the peak must include it

    def step() -> None:
        optimiser.zero_grad()
        with autocast(options):
            value = loss(network(image), label)
        scaler.scale(value).backward()
        scaler.step(optimiser)
        scaler.update()

    wall, cpu = [timed(step, options) for _ in range(options.steps)][-1]
    return f"{peak(options)}; step {options.steps} took {wall:.2f} s, {cpu:.2f} CPU s"


def apart(work: Callable[[], str], options: argparse.Namespace) -> str:
    """Run ``work`` in a fresh process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (options.threads,)) as pool:
        return pool.submit(work).result()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "runtimes"], default=PARTS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="for runtimes")
    parser.add_argument("--cpu_time", action="store_true", help="for runtimes: CPU seconds, for one thread")
    parser.add_argument(
        "--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS), help="memory and training take the first"
    )
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds of passes")
    parser.add_argument("--steps", type=int, default=1, help="training steps; the last is timed")
    parser.add_argument("--batch", type=int, default=1, help="patches in a timed pass")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float16 on CUDA")
    parser.add_argument("--compile", action="store_true", help="put every network through torch.compile")
    options = parser.parse_args()
    options.dtype = options.dtype or ("float16" if options.device == "cuda" else "float32")
    if min(options.rounds, options.steps, options.batch, options.threads) < 1:
        parser.error("--rounds, --steps, --batch and --threads must be 1 or more")
    if "training" in options.parts and options.networks[0] in ("DynUNet", "SwinUNETR-48"):
        parser.error("training needs one of voxmix's networks first in --networks")
    swin_runs = "SwinUNETR-48" in (options.networks if "speed" in options.parts else options.networks[:1])
    if swin_runs and not importlib.util.find_spec("einops"):
        parser.error("SwinUNETR-48 needs einops. Run 'pip install einops', or leave it out of --networks")
    return options


def main() -> None:
    options = parse()
    torch.set_num_threads(options.threads)
    device = torch.cuda.get_device_name() if options.device == "cuda" else f"CPU, {options.threads} threads"
    print(f"torch {torch.__version__}, {device}, {options.dtype}{', compiled' if options.compile else ''}")
    first = options.networks[0]
    # Memory comes first: on Linux a process inherits the peak of the one that starts it.
    if "memory" in options.parts:
        print(f"{first}, one pass: {apart(partial(one_pass, first, options), options)}", flush=True)
    if "training" in options.parts:
        for checkpointing in (True, False):
            report = apart(partial(training_step, first, options, checkpointing), options)
            print(f"{first}, training {'with' if checkpointing else 'without'} checkpointing: {report}", flush=True)
    if "speed" in options.parts:
        speed(options)
    if "runtimes" in options.parts:
        runtimes(options)


if __name__ == "__main__":
    with tuned(tf32=False):
        main()
