"""Choosing the clean-up and the mirroring by what they do on training patients that no patch was cut from."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.transforms import Compose

from ..dataset.cases import Case
from ..dataset.split import patient_groups
from ..dataset.survey import Survey
from ..errors import VoxmixError
from ..inference.postprocess import KeepLargestd
from ..inference.predictor import Item, Predictor
from ..metrics.table import mean_dice
from ..planning.recipe import Recipe
from ..review.calibration import Sample
from ..util import ranks
from ..util.console import say

#: A value of ``mirror`` and one of ``largest_component``.
Choice = tuple[bool, Any]
#: Fewer patients would decide by chance, and more would be missed in training.
_FEWEST, _MOST = 2, 8


def cases_to_set_aside(cases: Sequence[Case], surveys: Sequence[Survey], share: float) -> set[str]:
    """The names of the cases of ``share`` of the patients. None of them is the last to show an organ."""
    groups = patient_groups(cases, [survey.scan_hash for survey in surveys])
    groups.sort(key=lambda group: min(hashlib.sha256(f"aside {case.patient}".encode()).digest() for case in group))
    organs = {case.name: {organ.value for organ in survey.organs} for case, survey in zip(cases, surveys, strict=True)}
    wanted, aside, taken = min(round(share * len(groups)), _MOST), set[str](), 0
    for group in groups:
        names = {case.name for case in group}
        shown = set().union(*(organs[name] for name in names))
        rest = [values for name, values in organs.items() if name not in names | aside]
        if taken < wanted and shown and shown <= set().union(*rest):
            aside, taken = aside | names, taken + 1
    return aside if taken >= _FEWEST else set()


def choices_to_try(recipe: Recipe) -> dict[str, list[Any]]:
    """The values of ``mirror`` and of ``largest_component``. The preset's own comes first, and so wins a tie.

    A few patients cannot show whether a confident piece is a stray or a second tumour, so no choice differs in that.
    """
    settings, plan = recipe.settings, recipe.plan
    can_mirror = any(plan.patch_size[dim] > 1 for dim in plan.mirror_dims)
    others: dict[str, list[Any]] = {
        "mirror": [not settings.mirror] if can_mirror else [],
        "largest_component": ["doubtful"] if plan.organs else ["doubtful", False],
    }
    tried = {name: values if name in recipe.request.left_to_trial else [] for name, values in others.items()}
    return {name: list(dict.fromkeys([getattr(settings, name), *values])) for name, values in tried.items()}


def try_choices(
    items: Sequence[Item], choices: Mapping[str, list[Any]], predictor_with: Callable[..., Predictor], deadline: float
) -> tuple[dict[str, Any], list[Sample]]:
    """Score each choice on as many ``items`` as the time allows.

    Returns:
        The trial's report, and on the first rank what the best choice adds to the calibration of confidence.
    """
    pairs = [(mirror, clean_up) for mirror in choices["mirror"] for clean_up in choices["largest_component"]]
    predictors = {pair: predictor_with(mirror=pair[0], largest_component=pair[1]) for pair in pairs if items}
    scores: dict[Choice, list[Any]] = defaultdict(list)
    samples: dict[Choice, list[Sample]] = defaultdict(list)
    tried = 0
    for item in items if ranks.rank() == 0 else ():
        if tried and time.monotonic() > deadline:
            break
        try:
            results = _predict_each_way(item, predictors)
        except VoxmixError as error:  # it must not cost the user the trained weights
            say(f"warning: a case that was set aside has no say in the clean-up and the mirroring. {error}")
            continue
        for choice, (case_scores, case_samples) in results.items():
            scores[choice] += case_scores
            samples[choice] += case_samples
        tried += 1
    dice, tried = ranks.gather(({choice: mean_dice(rows) for choice, rows in scores.items()}, tried))[0]
    if not dice:
        return {}, []
    report = _report(dice, len(items), tried)
    mirror, clean_up = best_choice(report).values()
    say(
        f"On {tried} case(s) set aside, mirror {mirror} and largest_component {clean_up} did best: "
        f"Dice {dice[mirror, clean_up]:.3f}, against {min(dice.values()):.3f} for the worst choice."
    )
    return report, samples[mirror, clean_up]


def _predict_each_way(
    item: Item, predictors: Mapping[Choice, Predictor]
) -> dict[Choice, tuple[list[Any], list[Sample]]]:
    """Each choice's scores and samples. The steps before the clean-up are done once for each mirroring."""
    prepared, results = next(iter(predictors.values())).prepare(item), {}
    mirrored, uncleaned = None, prepared
    for choice, predictor in predictors.items():
        steps = list(predictor.steps)
        clean_up = next((index for index, step in enumerate(steps) if isinstance(step, KeepLargestd)), 0)
        if choice[0] != mirrored:
            mirrored, uncleaned = choice[0], Compose(steps[:clean_up])(predictor.infer(prepared))
        scored = Compose(steps[clean_up:])(uncleaned)
        results[choice] = scored.get("scores", []), scored.get("samples", [])
    return results


def best_choice(report: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that did best, if any were tried. The first wins a tie."""
    best: Mapping[str, Any] = max(report.get("choices", ()), key=lambda row: np.nan_to_num(row["dice"]), default={})
    return {name: value for name, value in best.items() if name != "dice"}


def pooled_trials(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Several folds' reports as one, of the choices that all of them tried."""
    if not (reports := list(filter(None, reports))):
        return {}
    folds = [
        {(row["mirror"], row["largest_component"]): row["dice"] for row in report["choices"]} for report in reports
    ]
    tried = [report["tried"] for report in reports]
    shared = [choice for choice in folds[0] if all(choice in fold for fold in folds)]
    means = {choice: float(np.average([fold[choice] for fold in folds], weights=tried)) for choice in shared}
    return _report(means, sum(report["cases"] for report in reports), sum(tried))


def _report(dice: Mapping[Choice, float], cases: int, tried: int) -> dict[str, Any]:
    rows = [
        {"mirror": mirror, "largest_component": clean_up, "dice": mean} for (mirror, clean_up), mean in dice.items()
    ]
    return {"cases": cases, "tried": tried, "choices": rows}
