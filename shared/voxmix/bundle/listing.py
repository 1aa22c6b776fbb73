"""The table of bundles with their parameters, arithmetic and time, from the networks that their own configs build."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from ..config.settings import read_settings
from ..config.workflow import Config
from ..errors import VoxmixError, out_of_memory, root_cause, user_error
from ..nets.cost import count_flops, count_parameters, time_forward
from ..nets.hardware import usable_device
from ..util.console import progress
from ..zoo.networks import PRETRAINER, PRETRAINER_ABOUT, SEGMENTERS
from .card import changed_ids
from .catalog import WEIGHTS, find_bundle, read_config, shipped
from .record import read_record

#: How networks refuse a patch, and how torch refuses an operation or an allocation.
_FAILURES = (VoxmixError, RuntimeError, ValueError, AssertionError, MemoryError)
_ABOUT = {name: variant.change for name, variant in SEGMENTERS.items()} | {PRETRAINER: PRETRAINER_ABOUT}
_NUMBERS = ("parameters", "GFLOP", "seconds")


class _Network:
    """A bundle's ``network_def``, for its own patch or another.

    Attributes:
        shape: that of the input. A 2D network, whose own patch is one slice, takes a patch's slices as a batch.
    """

    def __init__(self, folder: Path, patch_size: Sequence[int] | None = None, ablate: bool = False) -> None:
        tree = read_config(folder, "inference")
        tree["bundle_root"] = folder
        self._config = Config(tree, folder)
        self.is_ablatable = "ablate" in tree["network_def"]
        if ablate and self.is_ablatable:
            tree["network_def"]["ablate"] = True
        plan = self._config.value("plan")  # imports happen here, outside the context of a device
        self.patch = list(patch_size or plan.patch_size)
        window = [1, *self.patch[1:]] if plan.patch_size[0] == 1 else self.patch
        self.shape = (self.patch[0] // window[0], plan.in_channels, *window)
        for node in (tree["plan"], tree["network_def"]):  # another library's network has its own name for the patch
            node |= {key: window for key, value in node.items() if value == list(plan.patch_size)}

    def build(self, device: str) -> nn.Module:
        with torch.device(device):
            return self._config.start().get("network_def")

    def skeleton(self) -> nn.Module:
        """The network on the meta device, where some cannot be built because they read a tensor's value."""
        try:
            return self.build("meta")
        except RuntimeError as error:
            if user_error(error):
                raise
            return self.build("cpu").to("meta")

    def flops(self, skeleton: nn.Module) -> int:
        try:
            return count_flops(skeleton, self.shape)
        except RuntimeError:
            return count_flops(self.build("cpu"), self.shape, "cpu")


def bundle_cost(folder: Path) -> tuple[int, int]:
    """The network's parameters, and its floating-point operations on one patch."""
    network = _Network(folder)
    skeleton = network.skeleton()
    return count_parameters(skeleton), network.flops(skeleton)


def describe_bundles(
    names: Sequence[str] = (),
    *,
    patch_size: Sequence[int] | str | None = None,
    time: bool = False,
    device: str | None = None,
    ablate: bool = False,
) -> str:
    """The table for ``names``, or for all shipped bundles. What cannot be counted is ``?``, with the cause beneath.

    Args:
        patch_size: replaces each bundle's own patch.
        time: adds the seconds of a forward pass on ``device``, by default the GPU if there is one.
        ablate: builds the ablated networks. Without ``names``, the bundles that have none are left out.
    """
    size = read_settings({"patch_size": patch_size or "auto"}).patch_size
    if device is not None and not time:
        raise VoxmixError("--device says where to measure the time. Add --time, or leave it out.")
    timed_on = find_device(device) if time else None
    listed = names or [name for name in {**_ABOUT, **shipped()} if name in shipped()]
    bundles = [(name, shipped().get(name) or find_bundle(name)) for name in listed]
    if ablate:
        bundles = _ablatable(bundles, named=bool(names))

    rows, notes = [], []
    for name, folder in progress(bundles, "timing" if time else "counting", unit="bundle"):
        network = _Network(folder, None if size == "auto" else size, ablate)
        cells, fault = _measure(network, timed_on)
        weights = "yes" if (folder / WEIGHTS).is_file() else "no"
        patch = "×".join(map(str, network.patch))
        rows.append({"bundle": name, **cells, "weights": weights, "patch": patch, "what it is": _about(name, folder)})
        if network.shape[0] > 1:
            notes.append(f"{name}: is 2D, and takes the patch as a batch of {network.shape[0]} slices.")
        if fault:
            notes.append(f"{name}: fails on a patch of {patch}: {fault}")
    if ablate:
        notes.append("These are the ablated networks.")
    if timed_on:
        notes.append(f"Seconds are the median of one forward pass in float32, on {describe_hardware(timed_on)}.")
    return "\n".join([*_table(rows), *([""] if notes else []), *notes])


def _ablatable(bundles: Sequence[tuple[str, Path]], named: bool) -> list[tuple[str, Path]]:
    ablatable = []
    for name, folder in bundles:
        if (obstacle := _ablation_obstacle(folder)) is None:
            ablatable.append((name, folder))
        elif named:
            raise VoxmixError(f"{name}: cannot be ablated: {obstacle}. 'voxmix list --ablate' shows those that can.")
    if not ablatable:
        raise VoxmixError("no shipped bundle can be ablated. Name a bundle's folder, or leave --ablate out.")
    return ablatable


def _ablation_obstacle(folder: Path) -> str | None:
    if (folder / WEIGHTS).is_file():
        return "it is trained, so its network is fixed"
    network = _Network(folder, ablate=True)
    if not network.is_ablatable:
        return "its network has no such setting"
    try:
        network.skeleton()
    except _FAILURES as error:
        return _cause(error).rstrip(".")
    return None


def _measure(network: _Network, timed_on: torch.device | None) -> tuple[dict[str, str], str | None]:
    """The table's numbers, and why any is missing."""
    cells, fault = dict.fromkeys(_NUMBERS if timed_on else _NUMBERS[:2], "?"), None
    try:
        skeleton = network.skeleton()
        cells["parameters"] = f"{count_parameters(skeleton):,}"
        cells["GFLOP"] = f"{network.flops(skeleton) / 1e9:.1f}"
    except _FAILURES as error:
        fault = _cause(error)
    if timed_on:
        try:
            cells["seconds"] = f"{time_forward(network.build('cpu'), network.shape, timed_on):.4f}"
        except _FAILURES as error:
            if out_of_memory(root_cause(error)):
                cells["seconds"] = "out of memory"
            else:
                fault = fault or _cause(error)
        if timed_on.type == "cuda":
            torch.cuda.empty_cache()
    return cells, fault


def _cause(error: BaseException) -> str:
    cause = user_error(error) or root_cause(error)
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def find_device(name: str | None) -> torch.device:
    return usable_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def describe_hardware(device: torch.device) -> str:
    name = platform.processor() or platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        with suppress(OSError, IndexError):
            name = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    threads = torch.get_num_threads()
    return f"{name} ({device}) with {threads} CPU thread{'s' * (threads != 1)} and torch {torch.__version__}"


def _about(name: str, folder: Path) -> str:
    if not (folder / WEIGHTS).is_file():
        return _ABOUT.get(name, "")
    record = read_record(folder)
    if record.self_supervised:
        return f"the encoder of {record.identity['encoder']}, trained without labels"
    variant = "ablated " * ("ablate" in record.architecture) + "modified " * bool(changed_ids(record)) + record.variant
    return f"{variant}, trained for {', '.join(record.plan['label_names'])}"


def _table(rows: Sequence[dict[str, str]]) -> list[str]:
    rows = [{heading: heading for heading in rows[0]}, *rows]
    forms = {key: f"{'>' if key in _NUMBERS else '<'}{max(len(row[key]) for row in rows)}" for key in rows[0]}
    return ["  ".join(format(row[key], form) for key, form in forms.items()).rstrip() for row in rows]
