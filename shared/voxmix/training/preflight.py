"""Trying a user's own parts before training, so that none fails only when the hours have been spent."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from monai.engines import SupervisedTrainer
from torch import nn

from ..bundle.config import part
from ..bundle.table import Table
from ..errors import VoxmixError, out_of_memory, root_cause, user_error
from ..inference.evaluator import ScanEvaluator
from ..nets.outputs import finest
from ..transforms.plan import Plan
from ..util.console import say

_MULTIPLES = (16, 32, 64)


def fit_to_network(settings: Table, plan: Plan) -> Plan:
    """``plan``, with a patch that another library's network takes: many need sides in multiples of 16 or 32."""
    config = settings.config
    if str(part(config.written, "network_def#_target_")).startswith("voxmix."):
        return plan
    for multiple in (1, *_MULTIPLES):
        sides = [max(round(side / multiple), 1) * multiple for side in plan.patch_size]
        trial = replace(plan, patch_size=[1, *sides[1:]] if plan.patch_size[0] == 1 else sides)  # a slice stays one
        built = config.sibling({"settings": settings, "cases": config.get("cases"), "plan": trial})
        with suppress(Exception), torch.device("meta"):  # whatever else is wrong, the rehearsal will say
            logits = finest(built.get("network_def").eval()(torch.empty(1, plan.in_channels, *trial.patch_size)))
            if list(logits.shape[2:]) == trial.patch_size:
                return trial
    return plan


def rehearse(trainer: SupervisedTrainer, evaluator: ScanEvaluator, network: nn.Module, plan: Plan) -> None:
    """Take one batch through the network and the loss, and one held-out scan through the validation."""
    with torch.random.fork_rng(devices=[]), evaluator.mode(network):
        with _blamed("train#preprocessing or train#dataloader", "Each patch needs an image and a label of one size."):
            image, target = trainer.prepare_batch(next(trainer.data_loader), trainer.state.device)
        trainer.data_loader.restart(trainer.state.iteration)
        sides = "×".join(map(str, image.shape[2:]))
        if list(image.shape[2:]) != list(plan.patch_size):
            say(f"warning: training's patches are {sides}, but prediction's are {plan.patch_size}. Set --patch_size.")
        with torch.autocast("cuda", enabled=trainer.amp, **trainer.amp_kwargs):
            with _blamed(f"on a patch of {sides}, the network", "If it needs sides in multiples, set --patch_size."):
                shape = finest(outputs := network(image)).shape
            if (shape[1], *shape[2:]) != (plan.out_channels, *image.shape[2:]):
                raise VoxmixError(
                    f"the network gives {shape[1]} maps of {list(shape[2:])} for a patch of {sides}. It must give "
                    f"{plan.out_channels}, one a class, of the patch's size. Set out_channels to '$@plan.out_channels'."
                )
            with _blamed("the loss", "It gets logits and class numbers, so MONAI's need to_onehot_y and softmax."):
                if math.prod(trainer.loss_function(outputs, target).shape) != 1:
                    raise VoxmixError("the loss gives several numbers for a batch. Set its reduction to 'mean'.")
    with _blamed("the validation", "Check what was changed under 'validate'."):
        evaluator.rehearse()


@contextmanager
def _blamed(what: str, remedy: str) -> Iterator[Any]:
    try:
        yield
    except Exception as error:
        if out_of_memory(error):
            raise
        cause = root_cause(error)
        raise user_error(error) or VoxmixError(
            f"{what} fails with {type(cause).__name__}: {cause}\n{remedy}"
        ) from error
