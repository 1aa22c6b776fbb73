"""Putting the settings ``organs`` and ``locator`` into the transforms of an inference config, however old."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from monai.transforms import SaveImaged, Transform

from ..bundle.catalog import find_trained
from ..bundle.settings import Settings
from ..errors import VoxmixError, some
from ..image.top_k import TopK, winners
from ..transforms.plan import Plan
from ..util.names import channel_key, plain
from .ensemble import Member
from .focus import Focus, OnlyOrgansd, named_values, narrowed
from .search import Search
from .windows import SlidingWindows


def add_focus(settings: Settings) -> None:
    if not (settings.organs or settings.locator):
        return
    config = settings.config
    plan, before, after, inferer = map(config.get, ("plan", "preprocessing", "postprocessing", "inferer"))
    kept, coarse = narrowed(plan, settings.organs), None
    if settings.locator:
        if not isinstance(inferer, SlidingWindows):
            raise VoxmixError("the locator steers voxmix's sliding windows, and the config has its own. Leave it out.")
        inferer.search = inferer.search or Search(plan)
        coarse = Member(find_trained(settings.locator), settings, config.get("device"), mirror=False)
        _require_fit(coarse.plan, kept, settings.locator)
    before.transforms = (*before.transforms, _Focusd(kept, coarse))
    if settings.organs:
        steps = list(after.transforms)
        at = next((at for at, one in enumerate(steps) if isinstance(one, SaveImaged)), len(steps))
        after.transforms = (*steps[:at], OnlyOrgansd(plan, kept), *steps[at:])


def _require_fit(coarse: Plan, fine: Plan, name: object) -> None:
    if lacking := [organ for organ in fine.label_names if plain(organ) not in named_values(coarse)]:
        raise VoxmixError(
            f"{name}: has no organ called {some(lacking)}, so it cannot locate that. Name those that both models "
            "have with --organs, or choose another --locator."
        )
    if len({tuple(channel_key(one) == "ct" for one in plan.channels) for plan in (coarse, fine)}) > 1:
        raise VoxmixError(f"{name}: takes {some(coarse.channels)}, not {some(fine.channels)}. Choose another locator.")


class _Focusd(Transform):
    """Add the ``focus`` to a prepared item."""

    def __init__(self, kept: Plan, coarse: Member | None) -> None:
        self.kept, self.coarse = kept, coarse

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        located = []
        if self.coarse:
            plan, scores = self.coarse.plan, self.coarse({**data, "keep_probabilities": False})
            classes, chances = winners(scores if isinstance(scores, TopK) else torch.from_numpy(scores.copy()))
            # The scores of regions need not be probabilities.
            chances, values = np.ones(1, np.float16) if plan.regions else chances.astype(np.float16), named_values(plan)
            located = [np.isin(classes, plan.classes(values[plain(name)])) * chances for name in self.kept.label_names]
        return {**data, "focus": Focus(self.kept.label_values, located, data["trace"].axes)}
