"""What ``voxmix doctor`` checks. Each finding is a grade and a sentence."""

import copy
import io
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor, nn

from ..bundle.launch import open_workflow, plain_errors
from ..bundle.listing import describe_hardware, find_device
from ..dataset.phantoms import write_phantoms
from ..errors import VoxmixError, out_of_memory, root_cause, user_error
from ..nets import BaselineUNet, MixerUNet
from ..nets.hardware import tuned
from ..nets.outputs import finest
from ..planning.memory import memory_of
from ..util.ranks import cores
from .losses import DeepSupervision, DiceCrossEntropy
from .replay import WARM_UP_STEPS
from .run import build_task, prepare_recipe, sped_up
from .task import TrainingTask

Finding = tuple[str, str]
_MIXING = partial(MixerUNet, out_channels=3, embed_width=16, width=16, heads=2, stages=2, depth=2, drop_path=0)
_NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "conv": partial(_MIXING, mixer="conv"),
    "transformer": partial(_MIXING, mixer="attention"),
    "unet": partial(BaselineUNet, out_channels=3, width=8, stages=3),
}
#: How far logits and gradients may lie from those of a CPU in 32 bits, as a share of their length.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.3}
_MEMORY_MARGIN, _LONGEST_WAIT = 0.15, 0.1
#: What the libraries' workspaces and the optimiser's buffers may add to any step, however small.
_WORKSPACES = 256 * 2**20


def examine(
    bundle: str, data: Path | None, device_name: str | None, seconds: float, settings: Mapping[str, Any]
) -> Iterator[Finding]:
    """The findings, as they come. Their grades are ``ok``, ``note``, ``warning`` and ``FAILED``."""
    device = find_device(device_name)
    yield "note", f"Checking {describe_hardware(device)}."
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        yield "note", f"{free / 2**30:.1f} of the GPU's {total / 2**30:.1f} GB are free."
        yield from _guarded("The comparison with the CPU", _compare(device))
    elif not torch.cuda.is_available():
        yield _why_no_gpu()
    yield from _guarded("Training", _train(bundle, data, device, seconds, settings))


def _guarded(what: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except (RuntimeError, MemoryError, VoxmixError) as error:
        cause = user_error(error) or str(root_cause(error)).strip().partition("\n")[0]
        full = "a step does not fit in the memory. Lower --memory_gb, --batch_size or --patch_size."
        yield "FAILED", f"{what} stopped: {full if out_of_memory(error) else cause}"


def _why_no_gpu() -> Finding:
    cause = "torch finds no GPU" if torch.version.cuda else "this torch is built without CUDA"
    if not shutil.which("nvidia-smi"):
        return "note", f"No GPU is checked: {cause}, and NVIDIA's driver is not installed. voxmix runs on the CPU."
    remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install a build with CUDA"
    return "warning", f"No GPU is checked: NVIDIA's driver is installed, but {cause}. {remedy}."


def _compare(device: torch.device) -> Iterator[Finding]:
    with torch.cuda.device(device):
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if not has_bfloat16:
        yield "note", "This GPU has no bfloat16 and would emulate it slowly. Keep --amp_dtype float16."
    dtypes = [dtype for dtype in _TOLERANCE if dtype != torch.bfloat16 or has_bfloat16]
    errors: dict[torch.dtype, dict[str, float]] = {dtype: {} for dtype in dtypes}
    for name, build in _NETWORKS.items():
        torch.manual_seed(0)
        network, image = build(), torch.randn(2, 1, 16, 32, 32)
        expected = _logits_and_gradient(copy.deepcopy(network), image, torch.float32)
        for dtype in dtypes:
            actual = _logits_and_gradient(network.to(device), image.to(device), dtype)
            shares = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(actual, expected, strict=True)]
            errors[dtype][name] = torch.stack(shares).nan_to_num(math.inf).max().item()
    for dtype, by_network in errors.items():
        name = max(by_network, key=by_network.__getitem__)
        text = f"In {str(dtype).removeprefix('torch.')}, logits and gradients differ from the CPU's by "
        text += f"{by_network[name]:.2%} at most ({name}); {_TOLERANCE[dtype]:.0%} is allowed."
        remedy = "Do not train with this type. Update the driver and torch."
        yield ("ok", text) if by_network[name] <= _TOLERANCE[dtype] else ("FAILED", f"{text} {remedy}")


def _logits_and_gradient(network: nn.Module, image: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    network.zero_grad()
    with tuned(tf32=False):
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            outputs = network(image)
            loss = DeepSupervision(DiceCrossEntropy(), [1.0])(outputs, (image > 0).long() + (image > 1))
        (1024 * loss).backward()  # scaled, as float16 needs
    gradients = [weight.grad.flatten() for weight in network.parameters() if weight.grad is not None]
    return finest(outputs).detach().float().cpu(), torch.cat(gradients).cpu()


def _train(
    bundle: str, data: Path | None, device: torch.device, seconds: float, given: Mapping[str, Any]
) -> Iterator[Finding]:
    on_gpu = device.type == "cuda"
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    # Windows cannot remove the cache's files while they are mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, plain_errors():
        changes = {"preset": "auto", **given, "device": device, "monitor_batches": 0, "output_dir": Path(folder, "run")}
        if str(changes.get("fold")).strip().lower() == "each":  # one fold's steps are like another's
            changes["fold"] = 0
        if data is None:
            write_phantoms(data := Path(folder, "data"), {"A": 3})
            changes |= {"fold": "all", "cache_dir": Path(folder, "cache")}
        workflow = open_workflow(bundle, "training", changes | {"dataset_dir": data})
        recipe = prepare_recipe(workflow)
        task, settings = build_task(workflow, recipe), recipe.settings
        step, wait = _time_steps(task, seconds)
    batch, workers = task.patches.patches_per_step, min(settings.num_workers, cores())
    patches = f"{batch} patches of {'×'.join(map(str, recipe.plan.patch_size))}"
    yield "ok", f"A step of {bundle} on {patches} takes {step:.3g} s, at the preset {settings.preset}."
    text = f"{wait:.0%} of that time is spent waiting for the loader, with {workers} worker(s) on {cores()} core(s)."
    remedy = "Give it more cores and --num_workers" + (
        "." if settings.augment_on_device else ", or pass --augment_on_device True."
    )
    yield ("warning", f"{text} {remedy}") if on_gpu and wait > _LONGEST_WAIT else ("ok", text)
    estimate = memory_of(task.network, recipe.plan, batch, settings, device.type)
    if on_gpu:
        yield _judge_memory(torch.cuda.max_memory_allocated(device) - before, estimate)
    elif estimate:
        yield "note", f"A step needs an estimated {estimate / 2**20:,.0f} MB. The peak is measured only on a GPU."


def _time_steps(task: TrainingTask, seconds: float) -> tuple[float, float]:
    """The mean seconds of a step, and the share of them that the loader takes. Reading the loss waits for the GPU."""
    trainer = task.trainer
    asked: list[float] = []
    waited: list[float] = []

    def stop_in_time() -> None:
        if trainer.state.iteration == WARM_UP_STEPS - 1 and trainer.state.device.type == "cuda":
            # cuDNN has tried its algorithms by now. The next step is the last to allocate, if it is replayed after.
            torch.cuda.reset_peak_memory_stats(trainer.state.device)
        if len(asked) > WARM_UP_STEPS + 1 and asked[-1] - asked[WARM_UP_STEPS] >= seconds:
            trainer.terminate()

    trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: asked.append(time.perf_counter()))
    trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: waited.append(trainer.data_loader.waited))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, stop_in_time)
    try:
        with sped_up(task), redirect_stderr(io.StringIO()):  # the bar would show a whole run's time
            trainer.run()
    finally:
        trainer.data_loader.restart()
    if (steps := len(asked) - 1 - WARM_UP_STEPS) < 1:
        raise VoxmixError(f"{len(asked)} steps are too few to time. Allow {WARM_UP_STEPS + 2} or more.")
    total = asked[-1] - asked[WARM_UP_STEPS]
    return total / steps, (waited[-1] - waited[WARM_UP_STEPS]) / total


def _judge_memory(peak: int, estimate: int | None) -> Finding:
    text = f"The peak memory is {peak / 2**20:,.0f} MB"
    if not estimate:
        return "note", f"{text}. This network's cannot be estimated."
    text += f", against an estimate of {estimate / 2**20:,.0f} MB ({peak / estimate - 1:+.0%})."
    if peak - estimate > max(_MEMORY_MARGIN * estimate, _WORKSPACES):
        return "warning", f"{text} If a run at the preset auto runs out of memory, lower its --memory_gb."
    return "ok", text
