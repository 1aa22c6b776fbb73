"""Adapting a trained model to another site's unlabelled scans, without locking in its errors there."""

import copy
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from monai.engines import SupervisedTrainer
from torch import nn

from ..planning.recipe import Recipe
from ..util.console import say
from .batch_norm import measure_batch_norm
from .pseudo_labels import Labeller
from .self_training import Mask, SelfTraining

#: The model is trained already, so the first round comes before the first step.
_ROUNDS = (0.0, 0.3, 0.5, 0.7)
#: The share of the masks that must look sound at first, and the least mean Dice between those and the last masks.
_ENOUGH, _LEAST_AGREEMENT = 0.5, 0.7
#: A mask's confidence also rises with its size, so a smaller gain than this shows nothing.
_CLEAR_GAIN = 0.02


def only_adapts(recipe: Recipe) -> bool:
    """Whether a trained model gets unlabelled scans, and no labelled case that is new to it.

    New labels may be there to correct the model, so its first masks must not be held against them.
    """
    if not (recipe.request.adapts and (record := recipe.request.pretrained)):
        return False
    old = {*record.scan_hashes, *record.data.get("held_out_hashes", ())} - {*record.data.get("unlabelled_hashes", ())}
    return all(survey.scan_hash in old for survey in recipe.surveys)


class Adaptation(SelfTraining):
    """Self-training that begins with the pretrained weights, and goes back to them where the evidence is poor.

    Attributes:
        refusal: why the pretrained weights are kept, if they are.
    """

    def __init__(self, recipe: Recipe, trainer: SupervisedTrainer, network: nn.Module) -> None:
        super().__init__(recipe, trainer, network, _ROUNDS)
        self._pretrained = copy.deepcopy(network.state_dict())
        self.refusal, self._first = "", list[Mask]()

    def prepare(self, labeller: Labeller) -> None:
        super().prepare(labeller)
        self.scans.sort(key=lambda scan: bool(scan.drawn))  # the first round is for the new site

    def state_dict(self) -> dict[str, Any]:
        first = [mask.to_state() for mask in self._first]
        return super().state_dict() | {"first": first, "closing_seconds": self.closing_seconds}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._first, self.closing_seconds = list(map(Mask.from_state, state["first"])), state["closing_seconds"]

    def facts(self) -> dict[str, Any]:
        refused = {"used": 0, "filled": 0, "refusal": self.refusal}
        return super().facts() | (refused if self.refusal else {"adapted": True})

    def settled(self) -> list[Mask]:
        """A sound mask stays as it is. Predicted anew in each round, the organs grew by several percent each time."""
        return [mask for mask in self.masks if not self.scans[mask.number].drawn]

    def ends_with_labels(self) -> bool:
        return False

    def begin(self) -> None:
        """Hold the first round. Batch norm takes the statistics of the new scans if those clearly do better."""
        started = time.monotonic()
        masks = self.predict([number for number in self.next_scans() if not self.scans[number].drawn])
        self.closing_seconds = time.monotonic() - started
        if measure_batch_norm(self.network, self.trainer, [self.source(mask) for mask in masks]):
            anew = self.predict([mask.number for mask in masks])
            if _confidence(anew) > _confidence(masks) + _CLEAR_GAIN:
                masks = anew
            else:
                self.network.load_state_dict(self._pretrained)
        self._first, self.rounds_held = [mask for mask in masks if mask.is_sound], 1
        sound = f"{len(self._first)} of its {len(masks)} masks of the new scans look sound"
        if self._first and len(self._first) >= _ENOUGH * len(masks):
            say(f"The model is adapted, since {sound}.")
            self.learn_from(masks)
        else:
            self._go_back(f"only {sound}")

    def end(self) -> None:
        """A model that drifts stays confident, so its masks are held against those that were sound at first."""
        if self.refusal:
            return
        super().end()
        last = {mask.number: mask for mask in self.predict([mask.number for mask in self._first])}
        dice = [_dice(mask, last[mask.number]) for mask in self._first if mask.number in last]
        if (agreement := float(np.mean(dice or [1]))) < _LEAST_AGREEMENT:
            self._go_back(f"its masks drifted from the sound ones that it began with, to a Dice of {agreement:.2f}")

    def _go_back(self, why: str) -> None:
        self.refusal = why
        self.network.load_state_dict(self._pretrained)
        self.checkpoint.schedule.progress = 1.0
        say(f"warning: the model is NOT adapted, and keeps its old weights: {why}. Contour a few of those scans.")

    def measure_batch_norm(self) -> None:
        """The model is for the new site, so only its scans count."""
        sources = zip(self.masks, self.patches.pseudo_labelled, strict=True)
        of_site = [source for mask, source in sources if not self.scans[mask.number].drawn]
        measure_batch_norm(self.network, self.trainer, of_site or self.patches.sources)


def _confidence(masks: Sequence[Mask]) -> float:
    return float(np.mean([mask.confidence for mask in masks]))


def _dice(one: Mask, other: Mask) -> float:
    """Over all organs together."""
    first, second = one.classes(), other.classes()
    return 2 * np.count_nonzero((first == second) & (first > 0)) / max(sum(map(np.count_nonzero, (first, second))), 1)
