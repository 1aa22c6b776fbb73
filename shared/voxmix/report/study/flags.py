"""Runs that a reader should look at. They stay in every figure all the same."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from .outcome import Run
from .results import Results

FALLING, FAR = "loss still falling", "far from the arm's other runs"
BRIEF = "too short to show convergence"
#: A loss has not levelled off if its last fifth brings more than this share of its whole fall.
_LATE_FALL = 0.03
#: A run is far off beyond so many robust SDs, and this much Dice.
_FAR_SDS, _FAR_DICE = 5, 0.02


def case_dice(run: Run) -> dict[str, float]:
    """Each case's mean Dice over its scored organs."""
    cases = defaultdict(list)
    for row in run.scores:
        if row.get("dice") is not None:
            cases[row["case"]].append(row["dice"])
    return {case: statistics.fmean(values) for case, values in cases.items()}


def flagged(results: Results) -> list[tuple[Run, str]]:
    falling = [(run, FALLING) for run in results.outcome.runs if _still_falling(run)]
    brief = [(run, BRIEF) for run in results.outcome.runs if run.scores and 0 < len(_losses(run)) < 5]
    return falling + brief + [(run, FAR) for scale in results.scales for run in _far_off(results, scale)]


def _losses(run: Run) -> np.ndarray:
    return np.array([entry["loss"] for entry in run.history if entry.get("loss") is not None])


def _still_falling(run: Run) -> bool:
    if len(losses := _losses(run)) < 5:
        return False
    *_, before, last = np.array_split(losses, 5)
    noise = np.diff(np.r_[before, last]).std() / len(last) ** 0.5
    return bool(before.mean() - last.mean() > max(_LATE_FALL * (losses[0] - last.mean()), 2 * noise))


def _far_off(results: Results, scale: str) -> Iterator[Run]:
    """Each run's Dice, less that of its fold's patients and of its arm, against the spread of what is left."""
    runs = [run for arm in results.arms for run in results.counted.get((arm, scale), ()) if case_dice(run)]
    if not (runs := [run for run in runs if not run.given]):
        return
    left = np.array([statistics.fmean(case_dice(run).values()) for run in runs])
    arms, folds = np.array([run.arm for run in runs]), np.array([run.fold for run in runs])
    in_arm = np.abs(left - [np.median(left[arms == arm]) for arm in arms])
    for groups in (arms, folds, arms):
        for name in set(groups):
            left[groups == name] -= np.median(left[groups == name])
    spread = 1.4826 * np.median(np.abs(left[left != 0])) if left.any() else 0
    for run, distance, own in zip(runs, np.abs(left), in_arm, strict=True):
        # A fold's only two runs lie equally far from their mean, so the odd one is that farther from its arm.
        beside = in_arm[folds == run.fold]
        odd = len(beside) > 2 or (len(beside) == 2 and own == beside.max())
        if odd and distance > max(_FAR_SDS * spread, _FAR_DICE) and (arms == run.arm).sum() > 2:
            yield run
