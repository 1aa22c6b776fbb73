"""What limits a study's verdicts, in plain sentences."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from .compare import Comparison, headline
from .flags import BRIEF, FALLING, FAR, flagged
from .results import LEARNT_DICE, MEAN, Results
from .words import counted, listed


def caveats(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    """Unfinished runs, single seeds, arms that were not trained here, and runs that learnt badly."""
    runs, sentences = results.outcome.runs, []
    states = Counter(run.status for run in runs)
    if not results.counted:
        sentences.append("No seed of any arm is complete, so there is nothing to conclude yet.")
    if states["done"] < len(runs):
        sentences.append(
            f"The study is incomplete: of {counted(len(runs), 'run')}, {states['done']} done, {states['failed']} "
            f"failed and {states['pending']} pending. Its verdicts may change."
        )
    if waiting := states["done"] - sum(map(len, results.counted.values())):
        sentences.append(f"Left out until their seeds' other folds are done: {counted(waiting, 'finished run')}.")
    if single := sum(not each.found.replicated for each in headline(comparisons)):
        sentences.append(
            f"{counted(single, 'comparison')} of mean Dice rest{'s' * (single == 1)} on one seed. That allows no "
            "verdict, and the intervals then leave out the variation between seeds."
        )
    if results.further:
        sentences.append(
            "Some arms have more seeds than others. A comparison uses all seeds of its pair, but an arm's own scores "
            "use only the seeds that all arms at its scale have."
        )
    if given := list(dict.fromkeys(run.arm for run in runs if run.given)):
        sentences.append(
            f"Not trained by this study: {listed(given)}. The training noise there is unknown, and so is any leakage "
            "of test patients into training. A verdict holds for these very masks, not for the method behind them."
        )
    return sentences + _unlearnt(results) + _flags(results) + _rates(results)


def _flags(results: Results) -> list[str]:
    flags, sentences = flagged(results), []
    if falling := Counter(run.arm for run, flag in flags if flag == FALLING):
        where = f"{counted(falling.total(), 'run')}, in {counted(len(falling), 'arm')}: {listed(falling)}"
        sentences.append(f"The loss was still falling at the end of {where}. Longer training may change the verdicts.")
    if brief := sum(flag == BRIEF for _, flag in flags):
        sentences.append(
            f"With under five epochs, {counted(brief, 'run')} cannot be checked for convergence. "
            "Longer training may change the verdicts."
        )
    if far := [run for run, flag in flags if flag == FAR]:
        names = (
            f"{' '.join(filter(None, [run.arm, results.where([run.scale])]))} "
            f"(seed {run.seed}{f', fold {run.fold}' * bool(run.fold)})"
            for run in far
        )
        sentences.append(f"Far from their arm's other runs, and counted all the same: {listed(names, 4)}.")
    return sentences


def _rates(results: Results) -> list[str]:
    trials, sentences = results.outcome.trials, []
    rates = [one.rate for one in trials]
    if at_edge := dict.fromkeys(one.arm for one in trials if one.chosen and one.rate in (min(rates), max(rates))):
        sentences.append(f"The lowest or highest learning rate won for {listed(at_edge)}. A better one may lie beyond.")
    if failed := [one for one in trials if one.error]:
        which = listed(dict.fromkeys(f"{one.rate:g} for {one.arm}" for one in failed), 4)
        sentences.append(f"Rates that lost because their run failed: {which}. The first error: {failed[0].error}")
    return sentences


def _unlearnt(results: Results) -> list[str]:
    arms, organs = defaultdict(list), defaultdict(list)
    for arm, scale in results.counted:
        if results.unlearnt_seeds(arm, scale, MEAN):
            arms[arm].append(scale)
        else:
            for organ in results.organs:
                if results.unlearnt_seeds(arm, scale, organ):
                    organs[organ].append(arm)
    places = {
        "Did not learn": [f"{arm} {results.where(scales)}".strip() for arm, scales in arms.items()],
        "Organs not learnt": [f"{organ} by {listed(dict.fromkeys(names), 4)}" for organ, names in organs.items()],
    }
    return [
        f"{finding} (Dice under {LEARNT_DICE} in at least one run): {'; '.join(where)}. "
        "Equal scores there are no evidence of equivalence."
        for finding, where in places.items()
        if where
    ]
