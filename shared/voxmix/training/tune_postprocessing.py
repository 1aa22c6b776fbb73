"""Choosing the clean-up and the mirroring by what they do on training patients that no patch was cut from."""

import copy
import hashlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..bundle.settings import Settings
from ..dataset.cases import Case
from ..dataset.split import patient_groups
from ..dataset.survey import Survey
from ..errors import VoxmixError
from ..inference.evaluator import ScanEvaluator
from ..inference.postprocess import KeepLargestd, ToScanGridd, sparing
from ..inference.scoring import ScoreCased
from ..inference.search import located_by
from ..inference.windows import SlidingWindows
from ..metrics.table import mean_dice
from ..review.agreement import agreed_in
from ..review.calibration import Sample
from ..transforms.plan import Plan
from ..util import ranks
from ..util.console import say

#: Fewer patients would decide by chance, and more would be missed in training.
_FEWEST, _MOST = 2, 8
#: Keeping one piece per organ could remove a second tumour. It is tried only if each organ's largest piece holds this
#: share of it, on average over the training cases, and it must gain this much Dice over the cautious choices.
_WHOLE, _CLEAR_GAIN = 0.99, 0.001


def cases_to_set_aside(cases: Sequence[Case], surveys: Sequence[Survey], share: float) -> set[str]:
    """The names of the cases of ``share`` of the patients. None of them is the last to show an organ."""
    groups = patient_groups(cases, [one.scan_hash for one in surveys])
    groups.sort(key=lambda group: min(hashlib.sha256(f"aside {case.patient}".encode()).digest() for case in group))
    organs = {case.name: {organ.value for organ in one.organs} for case, one in zip(cases, surveys, strict=True)}
    wanted, aside, taken = min(round(share * len(groups)), _MOST), set[str](), 0
    for group in groups:
        names = {case.name for case in group}
        shown = set().union(*(organs[name] for name in names))
        rest = [own for name, own in organs.items() if name not in names | aside]
        if taken < wanted and shown and shown <= set().union(*rest):
            aside, taken = aside | names, taken + 1
    return aside if taken >= _FEWEST else set()


def are_whole(surveys: Sequence[Survey]) -> bool:
    """Whether the training labels would lose next to nothing if each organ kept only its largest piece."""
    shares = defaultdict(list)
    for organ in (organ for one in surveys for organ in one.organs):
        shares[organ.value].append(organ.largest_piece)
    return not any(one.ignored for one in surveys) and all(np.mean(own) >= _WHOLE for own in shares.values())


def pooled_trials(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Several folds' reports of a :class:`Trial` as one, of the choices that all of them tried."""
    if not (reports := [one for one in reports if one]):
        return {}
    dice = [{(row["mirror"], row["largest_component"]): row["dice"] for row in one["choices"]} for one in reports]
    tried = [one["tried"] for one in reports]
    shared = [choice for choice in dice[0] if all(choice in own for own in dice)]
    means = {choice: float(np.average([own[choice] for own in dice], weights=tried)) for choice in shared}
    return _report(means, sum(one["cases"] for one in reports), sum(tried))


def best_choice(report: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that did best, if any were tried. The first wins a tie."""

    def merit(row: Mapping[str, Any]) -> float:
        return float(np.nan_to_num(row["dice"])) - _CLEAR_GAIN * (row["largest_component"] is True)

    best: Mapping[str, Any] = max(report.get("choices", ()), key=merit, default={})
    return {name: value for name, value in best.items() if name != "dice"}


def _report(dice: Mapping[tuple[Any, Any], float], cases: int, tried: int) -> dict[str, Any]:
    rows = [{"mirror": one, "largest_component": other, "dice": value} for (one, other), value in dice.items()]
    return {"cases": cases, "tried": tried, "choices": rows}


class Trial:
    """Tries the settings that the user left open on ``items``, and gives the best to the evaluator and the bundle.

    With ``whole`` organs, keeping only their largest pieces is among the choices.

    Attributes:
        samples: on the first rank, what these cases add to the calibration of confidence.
    """

    def __init__(self, settings: Settings, plan: Plan, evaluator: ScanEvaluator, whole: bool = False) -> None:
        self.settings, self.plan, self.evaluator = settings, plan, evaluator
        self.items: list[Mapping[str, Any]] = []
        self.report: dict[str, Any] = {}
        self.samples: list[Sample] = []
        can_mirror = any(plan.patch_size[dim] > 1 for dim in plan.mirror_dims)
        # The preset's own comes first, and so wins a tie.
        self.options = {
            "mirror": [settings.mirror, not settings.mirror][: 1 + can_mirror],
            "largest_component": list(dict.fromkeys([settings.largest_component, "doubtful", False, *[True] * whole])),
        }
        self.options |= {name: [settings.given[name]] for name in self.options.keys() & settings.given.keys()}

    @property
    def is_open(self) -> bool:
        return isinstance(self.evaluator.inferer, SlidingWindows)

    def run(self) -> None:
        scores: dict[tuple[Any, Any], list[Any]] = {}
        samples: dict[tuple[Any, Any], list[Sample]] = {}
        tried = 0
        for item in self.items if ranks.rank() == 0 else ():
            if tried and time.monotonic() > self.evaluator.deadline:
                break
            try:
                found = self._try(item)
            except VoxmixError as error:  # it must not cost the user the trained weights
                say(f"warning: a case that was set aside has no say in the clean-up and the mirroring. {error}")
                continue
            for choice, (own, sampled) in found.items():
                scores.setdefault(choice, []).extend(own)
                samples.setdefault(choice, []).extend(sampled)
            tried += 1
        dice, tried = ranks.gather(({choice: mean_dice(own) for choice, own in scores.items()}, tried))[0]
        if not dice:
            return
        self.report = _report(dice, len(self.items), tried)
        mirror, clean_up = best_choice(self.report).values()
        self._adopt(mirror, clean_up)
        self.samples = samples.get((mirror, clean_up), [])
        say(
            f"On {tried} case(s) set aside, mirror {mirror} and largest_component {clean_up} did best: "
            f"Dice {dice[mirror, clean_up]:.3f}, against {min(dice.values()):.3f} for the worst choice."
        )

    def _try(self, item: Mapping[str, Any]) -> dict[tuple[Any, Any], tuple[list[Any], list[Sample]]]:
        evaluator, plan, found = self.evaluator, self.plan, {}
        scan, restore = evaluator.data_loader.dataset.transform(item), ToScanGridd(plan)
        image = scan["image"].as_subclass(torch.Tensor)[None].to(evaluator.state.device)
        for mirror in self.options["mirror"]:
            windows = copy.copy(evaluator.inferer)
            windows.mirror_along(plan.mirror_dims if mirror else [])
            with (
                evaluator.mode(evaluator.network),
                torch.autocast("cuda", enabled=evaluator.amp, **evaluator.amp_kwargs),
            ):
                scores = windows(image, evaluator.network, **sparing(windows, restore, scan))[0]
            masked = restore({**scan, **located_by(windows), **agreed_in(windows), "pred": scores})
            for clean_up in self.options["largest_component"]:
                scored = ScoreCased(plan)(KeepLargestd(plan, clean_up)(masked))
                found[mirror, clean_up] = scored["scores"], scored["samples"]
        return found

    def _adopt(self, mirror: bool, clean_up: Any) -> None:
        self.settings.values |= {"mirror": mirror, "largest_component": clean_up}
        self.settings.chosen |= {"mirror": mirror, "largest_component": clean_up}
        self.evaluator.inferer.mirror_along(self.plan.mirror_dims if mirror else [])
        for step in self.evaluator.transforms:
            if isinstance(step, KeepLargestd):
                KeepLargestd.__init__(step, self.plan, clean_up)
