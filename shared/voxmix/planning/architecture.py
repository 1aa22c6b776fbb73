"""From the settings of the architecture to the arguments of the network."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..config.settings import ARCHITECTURE, Settings
from ..errors import VoxmixError
from ..nets.cost import count_parameters, solve_widths
from ..nets.mixer.network import MixerUNet, per_stage
from ..nets.unets.nnunet import token_size, topology
from ..transforms.plan import Plan
from .short_plan import steady_stages


def fit_architecture(settings: Settings, plan: Plan, mixing: Mapping[str, Any], steady: bool = True) -> dict[str, Any]:
    """The architecture's settings with every ``auto`` and ``parameter_ratio`` worked out.

    ``mixing`` has the mixer, position and norm of a ``MixerUNet``, and nothing for another network. With
    ``steady``, the preset ``auto`` counts the stages by the patch's size and not by its shape.
    """
    sizes = {name: value for name, value in settings.values.items() if name in ARCHITECTURE}
    ablate = sizes.pop("ablate", False)  # widths are solved for the whole network
    if "stages" not in sizes and (lists := [name for name, value in sizes.items() if isinstance(value, list)]):
        raise VoxmixError(f"{lists[0]} is {sizes[lists[0]]}, but this network scales as a whole. Give one number.")
    if sizes.get("token_size") == "auto":
        sizes["token_size"] = token_size(plan.spacing, plan.patch_size)
    given_levels = [sizes[name] for name in ("strides", "kernels") if name in settings.given]
    asks_thesis_layout = not given_levels and "layout" in settings.given and settings.layout == "thesis"
    if "token_size" in sizes and (given_levels == ["fixed"] or asks_thesis_layout):
        sizes |= {"strides": "fixed", "kernels": "fixed"}  # neither is fixed without the other
    levels = [sizes.get(name, "fixed") for name in ("strides", "kernels")]
    if levels != ["fixed", "fixed"] or ("strides" in sizes and "token_size" not in sizes):  # ResEnc has no fixed ones
        sizes |= _levels(sizes, plan, bool(mixing), steady and settings.preset == "auto")
    if sizes.get("stages") == "auto":
        shortest = min(side // token for side, token in zip(plan.patch_size, sizes["token_size"], strict=True))
        sizes["stages"] = 2 + (shortest >= 8) + (shortest >= 32) + (not mixing)  # the U-Net has no embedding
    if ratio := sizes.pop("parameter_ratio", 0):
        sizes["width"] = _solved_widths(sizes, ratio, plan, mixing, keep_shape=settings.preset == "auto")
    return sizes | ({"ablate": ablate} if ablate else {})


def _solved_widths(
    sizes: Mapping[str, Any], ratio: float, plan: Plan, mixing: Mapping[str, Any], keep_shape: bool
) -> list[int]:
    """The widths that give ``ratio`` times the parameters of ``transformer`` at these sizes."""

    def parameters(**changes: Any) -> int:
        shape = {name: getattr(plan, name) for name in ("in_channels", "out_channels", "patch_size")}
        with torch.device("meta"):
            return count_parameters(MixerUNet(**{**shape, **sizes, **changes}))

    stages, multiples = sizes["stages"], [4] * (sizes["stages"] - 1) + [1]
    if mixing["mixer"] == "attention":
        multiples = per_stage("heads", sizes["heads"], stages)
    listed = sizes["width"] if keep_shape and isinstance(sizes["width"], list) else []
    wanted = round(ratio * parameters(width=listed or sizes["embed_width"]))
    return solve_widths(lambda widths: parameters(width=widths, **mixing), wanted, multiples, listed)


def _levels(sizes: Mapping[str, Any], plan: Plan, tokens: bool, steady: bool) -> dict[str, Any]:
    """``stages``, ``strides`` and ``kernels``. Those that are not lists follow the spacing, by nnU-Net's rule."""
    token = np.array(sizes["token_size"] if tokens else [1, 1, 1])
    spacing, grid = (plan.spacing * token).tolist(), np.ceil(plan.patch_size / token).tolist()
    ruled, is_compact = topology(spacing, grid), sizes.get("layout") == "compact"
    fitting = len(ruled[0])
    if steady and (tokens or is_compact):  # nnU-Net's own networks keep nnU-Net's rule
        ruled = topology(spacing, grid, min_edge=2)
        fitting = min(len(ruled[0]), steady_stages(plan.patch_size) - int(np.log2(token.max())))
    lists = {name: sizes[name] for name in ("strides", "kernels") if isinstance(sizes[name], list)}
    most = 4 if tokens else 5 if is_compact else fitting
    if (stages := sizes.get("stages", "auto")) == "auto":
        stages = max(map(len, lists.values()), default=max(min(fitting, most), 2))
    for name, given in lists.items():
        if len(given) != stages or (name == "strides" and given[0] != [1, 1, 1]):
            first = ", the first 1,1,1" * (name == "strides")
            raise VoxmixError(f"{name} is {given}, but there are {stages} stages. Give a triple for each{first}.")
    strides, kernels = (ruled[0] + [[1, 1, 1]] * stages)[:stages], (ruled[1] + ruled[1][-1:] * stages)[:stages]
    return {"stages": stages, "strides": strides, "kernels": kernels} | lists
