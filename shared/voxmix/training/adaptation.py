"""Adapting a trained model to another site's unlabelled scans, without locking in its errors there."""

import copy
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.engines import SupervisedTrainer
from torch import nn
from torch.optim.swa_utils import update_bn

from ..planning.recipe import Recipe
from ..transforms.patches import PatchDataset, PatchLoader
from ..transforms.warp import SamplePatchd
from ..util import ranks
from ..util.console import say
from .self_training import Mask, SelfTraining

#: The model is trained already, so the first round comes before the first step.
_ROUNDS, _ROUND_SHARE = (0.0, 0.15, 0.3, 0.5, 0.7), 0.03
#: The share of the masks that must look sound, and the most by which it may fall while the model adapts.
_ENOUGH, _LOST = 0.5, 0.1
_NORM_BATCHES = 24


class Adaptation(SelfTraining):
    """Self-training that begins with the pretrained weights, and goes back to them where the evidence is poor.

    A run that has new labelled cases to learn from never goes back. It only leaves the unsound masks out.

    Attributes:
        refusal: why the pretrained weights are kept, if they are.
    """

    def __init__(self, recipe: Recipe, trainer: SupervisedTrainer, network: nn.Module) -> None:
        super().__init__(recipe, trainer, _ROUNDS, _ROUND_SHARE)
        self.network, self._pretrained = network, copy.deepcopy(network.state_dict())
        self.refusal, self._first_round, self._sound_at_first = "", list[int](), 0.0
        record = recipe.request.pretrained
        labelled = set(record.scan_hashes) - set(record.data.get("unlabelled_hashes", ())) if record else set()
        self._may_go_back = all(survey.scan_hash in labelled for survey in recipe.surveys)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first_round": self._first_round, "sound_at_first": self._sound_at_first}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._first_round, self._sound_at_first = state["first_round"], state["sound_at_first"]

    def facts(self) -> dict[str, Any]:
        return super().facts() | ({"used": 0, "filled": 0, "refusal": self.refusal} if self.refusal else {})

    def begin(self) -> None:
        """Hold the first round. Batch norm takes the statistics of the new scans if those do better."""
        started = time.monotonic()
        masks = self.predict(self.next_scans())
        self.closing_seconds = time.monotonic() - started
        if self._measure_batch_norm([mask.number for mask in masks]):
            anew = self.predict([mask.number for mask in masks])
            if _confidence(anew) > _confidence(masks):
                masks = anew
            else:
                self.network.load_state_dict(self._pretrained)
        self._first_round, self._sound_at_first, self.rounds_held = [mask.number for mask in masks], _sound(masks), 1
        if self._may_go_back and self._sound_at_first < _ENOUGH:
            self._go_back(f"only {self._sound_at_first:.0%} of its masks of the new scans look sound")
        else:
            say(f"Adapting: {self._sound_at_first:.0%} of the model's masks of {len(masks)} new scans look sound.")
            self.learn_from(masks)

    def end(self) -> None:
        """Predict the first round's scans again."""
        if self._may_go_back and not self.refusal:
            sound = _sound(self.predict(self._first_round))
            if sound < self._sound_at_first - _LOST:
                self._go_back(f"the share of sound masks fell from {self._sound_at_first:.0%} to {sound:.0%}")

    def _go_back(self, why: str) -> None:
        self.refusal = why
        self.network.load_state_dict(self._pretrained)
        self.checkpoint.schedule.progress = 1.0
        say(f"warning: the model is NOT adapted, and keeps its old weights: {why}. Contour a few of those scans.")

    def _measure_batch_norm(self, numbers: Sequence[int]) -> bool:
        """Take the statistics from plain patches of these scans. Returns whether the network has any."""
        if not any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in self.network.modules()):
            return False
        plan, patches = self.recipe.plan, self.patches
        plain = SamplePatchd(plan.patch_size, plan.spacing)
        dataset = PatchDataset([], patches.cache, plain, patches.batch_size, 0.5, self.recipe.settings.seed)
        dataset.pseudo_labelled = list(map(self.source, numbers))
        images = (batch["image"] for batch in itertools.islice(PatchLoader(dataset), _NORM_BATCHES))
        update_bn(images, self.network, self.trainer.state.device)
        with torch.no_grad():
            for buffer in filter(torch.is_floating_point, self.network.buffers()):
                buffer.copy_(ranks.total(buffer) / ranks.count())
        return True


def _confidence(masks: Sequence[Mask]) -> float:
    return float(np.mean([mask.confidence for mask in masks]))


def _sound(masks: Sequence[Mask]) -> float:
    return float(np.mean([mask.is_sound for mask in masks]))
