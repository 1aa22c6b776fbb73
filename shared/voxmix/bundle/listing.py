"""The table of bundles with their parameters and arithmetic, counted from their own configs."""

from collections.abc import Sequence
from pathlib import Path

import torch
from monai.bundle import ConfigParser

from ..nets.cost import count_flops, count_parameters
from .card import changed_ids
from .catalog import WEIGHTS, find_bundle, shipped
from .record import read_record
from .variants import VARIANTS


def bundle_cost(folder: Path) -> tuple[int, int]:
    """The network's parameters, and its floating-point operations on one patch."""
    parser = ConfigParser()
    parser.read_config(folder / "configs" / "inference.json")
    parser["bundle_root"] = folder
    plan = parser.get_parsed_content("plan")
    with torch.device("meta"):
        network = parser.get_parsed_content("network_def")
        return count_parameters(network), count_flops(network, (1, plan.in_channels, *plan.patch_size))


def describe_bundles(names: Sequence[str] = ()) -> str:
    names = names or [name for name in {**VARIANTS, **shipped()} if name in shipped()]
    width = max(map(len, [*names, "bundle"]))
    lines = [f"{'bundle':<{width}}  {'parameters':>11}  {'GFLOP':>5}  weights  what it is"]
    for name in names:
        folder = shipped().get(name) or find_bundle(name)
        parameters, flops = bundle_cost(folder)
        trained, about = (folder / WEIGHTS).is_file(), VARIANTS[name].change if name in VARIANTS else ""
        if trained:
            record = read_record(folder)
            variant = f"modified {record.variant}" if changed_ids(record) else record.variant
            about = f"{variant}, trained for {', '.join(record.plan['label_names'])}"
        lines.append(
            f"{name:<{width}}  {parameters:>11,}  {flops / 1e9:>5.1f}  {'yes' if trained else 'no':<7}  {about}"
        )
    return "\n".join(lines)
