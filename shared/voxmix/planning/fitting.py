"""From settings and data to a plan, an architecture and a network that is ready to train."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..bundle.settings import Settings
from ..bundle.table import ARCHITECTURE
from ..dataset.check import label_names
from ..dataset.tasks import task_regions
from ..errors import VoxmixError, some
from ..nets.cost import count_parameters, solve_widths
from ..nets.mixer.network import MixerUNet, per_stage
from ..nets.unets.topology import token_size, topology
from ..training.initial_weights import ablated, lean_to_background, load_pretrained
from ..training.preflight import fit_to_network
from ..transforms.plan import Plan, make_plan
from ..util.console import say
from .cohort import Cohort, Items
from .memory import fit_to_memory


def choose_plan(
    settings: Settings, cases: Cohort, data: Items, stored: Plan, trained: bool, multiple: Sequence[int] | None = None
) -> Plan:
    """The plan of the training list ``data``; or ``stored``, if there are no data or the plan is to be kept."""
    if settings.keep_plan and (trained or settings.pretrained):
        record = settings.pretraining
        if settings.pretrained and (not record or record.self_supervised):
            raise VoxmixError(
                f"{settings.pretrained}: has seen no labels, so it has no plan to keep. Omit --keep_plan."
            )
        kept = replace(Plan(**record.plan), logits=False, clean_up=()) if record else stored
        for name in ("spacing", "patch_size"):
            given, own = settings.given.get(name, "auto"), getattr(kept, name)
            if given != "auto" and not np.allclose(given, own, rtol=1e-3):
                raise VoxmixError(f"{name} is {given}, but the trained bundle's plan has {own}. Leave {name} out.")
        window = settings.given.get("ct_window", "auto")
        if window != "auto" and any(one and [one["low"], one["high"]] != window for one in kept.intensity):
            raise VoxmixError(f"ct_window is {window}, but the trained bundle's plan has another. Leave it out.")
        if not {*kept.mirror_axes} <= {*settings.given.get("mirror_axes", kept.mirror_axes)}:
            raise VoxmixError(
                f"the trained bundle's plan mirrors along {some(kept.mirror_axes)}. Leave mirror_axes out."
            )
        return kept
    if trained and not data:
        return stored
    patch_size = None if settings.patch_size == "auto" else settings.patch_size
    if multiple and multiple[0] == 1 and patch_size and patch_size[0] != 1:
        raise VoxmixError(f"patch_size is {patch_size}, but this network is 2D. Begin it with 1, and see --slices.")
    if not data:
        return replace(stored, patch_size=patch_size or stored.patch_size)
    dataset = cases.dataset_of(data)
    surveys = cases.surveyor.all(dataset.cases)
    if not any(survey.organs for survey in surveys):
        raise VoxmixError("no training case has any organ in its label. Add such cases, or choose another --fold.")
    # Undeclared label values are those of all cases, so that a held-out case cannot bring an unknown one.
    everything = cases.dataset_of([*data, *cases.held_out]) if cases.held_out else dataset
    labels = label_names(dataset, cases.surveyor.all(everything.cases))
    modality = {"unit": ["CT"], "nonzero": ["MR"]}.get(settings.normalise, []) if settings.task else []
    plan = make_plan(
        surveys,
        labels,
        dataset.description.channels or modality * len(surveys[0].has_air),
        spacing=None if settings.spacing == "auto" else settings.spacing,
        patch_size=patch_size,
        patch_voxels=settings.patch_voxels,
        mirror_axes=settings.mirror_axes,
        ct_window=None if settings.ct_window == "auto" else settings.ct_window,
        normalise=settings.normalise or "standard",
        multiple=multiple,
    )
    if (record := settings.pretraining) and any(
        axis not in "SAR" or record.plan.get("nnunet") for axis in record.plan["axes"]
    ):
        plan = plan.facing(record.plan["axes"])  # weights that began in nnU-Net know only its axes
    if settings.own_slices:
        if plan.patch_size[0] != 1:
            raise VoxmixError(f"own_slices needs patches of one slice, not of {plan.patch_size}. Set patch_size.")
        plan = replace(plan, own_slices=True)
    if (patch_size is None or "patch_size" in settings.chosen) and hasattr(settings, "config"):
        plan = fit_to_network(settings, plan)
    if "patch_size" in settings.chosen and not settings.measured:
        plan = fit_to_network(settings, fit_to_memory(settings, plan, multiple or (1, 1, 1)))
    if modality and any(plan.intensity) != (modality == ["CT"]):
        say(f"warning: {settings.task} is for {modality[0]} and these scans are not, so the plan normalises them.")
    if (described := dataset.description).regions:
        return replace(plan, regions=described.regions, region_order=described.region_order, single_piece=[])
    if not (regions := task_regions(settings.task, labels)):
        return plan
    members = "; ".join(f"{name} is {' + '.join(map(labels.__getitem__, own))}" for name, own in regions.items())
    say(f"note: {members}. If that is wrong, call the labels 'edema' and 'enhancing tumour' in dataset.json.")
    return replace(plan, regions=regions, single_piece=[])


def fit_architecture(
    settings: Settings, plan: Plan, mixer: Any = None, position: str = "none", norm: bool = True
) -> dict[str, Any]:
    """The architecture's settings with every ``auto`` and ``parameter_ratio`` worked out. No mixer means the U-Net."""
    found = {name: settings.values[name] for name in ARCHITECTURE if name in settings.values}
    ablate = found.pop("ablate", False)  # widths are solved for the whole network
    if "stages" not in found and (lists := [name for name, value in found.items() if isinstance(value, list)]):
        raise VoxmixError(f"{lists[0]} is {found[lists[0]]}, but this network scales as a whole. Give one number.")
    if found.get("token_size") == "auto":
        found["token_size"] = token_size(plan.spacing, plan.patch_size)
    asked = [settings.given[name] for name in ("strides", "kernels") if name in settings.given]
    if "token_size" in found and (asked or settings.given.get("layout")) in (["fixed"], "thesis"):
        found |= {"strides": "fixed", "kernels": "fixed"}  # neither is fixed without the other
    levels = [found.get(name, "fixed") for name in ("strides", "kernels")]
    if levels != ["fixed", "fixed"] or ("strides" in found and "token_size" not in found):  # ResEnc has no fixed ones
        found |= _levels(found, plan, mixer is not None)
    if found.get("stages") == "auto":
        shortest = min(side // token for side, token in zip(plan.patch_size, found["token_size"], strict=True))
        found["stages"] = 2 + (shortest >= 8) + (shortest >= 32) + (mixer is None)  # the U-Net has no embedding
    if ratio := found.pop("parameter_ratio", 0):

        def parameters(**changes: Any) -> int:
            shape = {name: getattr(plan, name) for name in ("in_channels", "out_channels", "patch_size")}
            with torch.device("meta"):
                return count_parameters(MixerUNet(**shape | found | changes))

        stages = found["stages"]
        multiples = per_stage("heads", found["heads"], stages) if mixer == "attention" else [4] * (stages - 1) + [1]
        listed = found["width"] if settings.preset == "auto" and isinstance(found["width"], list) else []
        target = round(ratio * parameters(width=listed or found["embed_width"]))  # transformer's
        found["width"] = solve_widths(
            lambda w: parameters(width=w, mixer=mixer, position=position, norm=norm), target, multiples, listed
        )
    return found | ({"ablate": ablate} if ablate else {})


def _levels(found: Mapping[str, Any], plan: Plan, tokens: bool) -> dict[str, Any]:
    """``stages``, ``strides`` and ``kernels``. Those that are not lists follow the spacing, by nnU-Net's rule."""
    token = np.array(found["token_size"] if tokens else [1, 1, 1])
    ruled = topology((plan.spacing * token).tolist(), np.ceil(plan.patch_size / token).tolist())
    lists = {name: found[name] for name in ("strides", "kernels") if isinstance(found[name], list)}
    most = 4 if tokens else 5 if found.get("layout") == "compact" else len(ruled[0])
    if (stages := found.get("stages", "auto")) == "auto":
        stages = max(map(len, lists.values()), default=max(min(len(ruled[0]), most), 2))
    for name, given in lists.items():
        if len(given) != stages or (name == "strides" and given[0] != [1, 1, 1]):
            first = ", the first 1,1,1" * (name == "strides")
            raise VoxmixError(f"{name} is {given}, but there are {stages} stages. Give a triple for each{first}.")
    strides, kernels = (ruled[0] + [[1, 1, 1]] * stages)[:stages], (ruled[1] + ruled[1][-1:] * stages)[:stages]
    return {"stages": stages, "strides": strides, "kernels": kernels} | lists


def start_network(network: nn.Module, device: torch.device, settings: Settings, plan: Plan, variant: str) -> nn.Module:
    """``network`` on its device, ablated if that is asked for, and with the pretrained weights if there are any."""
    ablated(network, settings.ablate, plan)
    if settings.background_logit:
        lean_to_background(network, plan.out_channels, settings.background_logit, bool(plan.regions))
    if settings.pretrained:
        load_pretrained(network, settings, plan, variant)
    elif settings.freeze_encoder:
        raise VoxmixError("--freeze_encoder would freeze random weights. Pass --pretrained too.")
    if settings.compile:
        network.compile()  # in place, so the weights keep their names
    return network.to(device)
