"""The estimate of a training step's memory against the peak of a real step, for six bundles at two sizes.

On a GPU the real peak is torch's count. On a CPU it is Linux's count of the pages that the process holds, over what it
held before the network was built.
"""

import argparse
import ctypes
import gc
import re
import time
from pathlib import Path

import torch

from voxmix.bundle.launch import open_config
from voxmix.nets.memory import step_memory
from voxmix.training.step import StepInferer
from voxmix.util.console import columns

BUNDLES = ("conv", "transformer", "pool_max", "unet", "swin_unetr", "transunet")
#: The preset and the patch. A batch is two patches.
SIZES = (("cpu", [32, 64, 64]), ("thesis", [32, 64, 64]))


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, preset: str, patch: list[int], device: torch.device, bfloat16: bool) -> list[str]:
    slices = patch[0] if open_config(name, "inference").value("plan").patch_size[0] == 1 else 1
    shape, on_gpu = (2 * slices, 1, patch[0] // slices, *patch[1:]), device.type == "cuda"
    settings = {"preset": preset, "patch_size": list(shape[2:]), "device": str(device)}
    workflow = open_config(name, "training", settings).start()
    network, optimizer, loss = map(workflow.get, ("network", "optimizer", "loss"))
    started = time.process_time()
    states, inferer = 1 + isinstance(optimizer, torch.optim.AdamW), StepInferer(bfloat16)
    estimate = step_memory(network, shape, device.type, optimizer_states=states, cpu_bfloat16=inferer.cpu_bfloat16)
    seconds = time.process_time() - started

    def step() -> None:
        optimizer.zero_grad()
        image, label = torch.randn(shape, device=device), torch.zeros(shape, dtype=torch.uint8, device=device)
        with torch.autocast("cuda", enabled=on_gpu):
            outputs = inferer(image, network)
            value = loss(outputs, label)
        value.backward()
        optimizer.step()

    step()  # makes the optimiser's state, and loads the libraries' code
    optimizer.zero_grad()
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        step()
        real = torch.cuda.max_memory_allocated()
    else:
        kept = [*network.parameters(), *(tensor for state in optimizer.state.values() for tensor in state.values())]
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS") - sum(tensor.nbytes for tensor in kept if tensor is not None)
        step()
        real = resident("VmHWM") - before
    figures = [f"{estimate / 2**20:,.0f}", f"{real / 2**20:,.0f}", f"{estimate / real - 1:+.0%}", f"{seconds:.1f}"]
    return [name, preset, "×".join(map(str, (shape[0], *shape[2:]))), *figures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="*", default=BUNDLES)
    parser.add_argument("--cpu_bfloat16", action="store_true", help="as the training setting of that name")
    arguments = parser.parse_args()
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: a freed tensor's pages go back to Linux at once
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows = [measure(name, *size, device, arguments.cpu_bfloat16) for name in arguments.bundles for size in SIZES]
    print(columns([["bundle", "preset", "batch", "estimate MiB", "real MiB", "error", "CPU s to estimate"], *rows]))
