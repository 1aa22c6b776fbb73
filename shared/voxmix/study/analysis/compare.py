"""Every comparison of a study, and the runs that a reader should look at."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...stats.matched import MatchedDifference
from ...stats.paired import Judgement, judge
from ...util.csv_files import write_csv
from .outcome import DICE, Analysis, Measure, Run
from .results import LEARNT_DICE, MEAN, Results

_COLUMNS = (
    *("arm", "baseline", "scale", "organ", "metric", "n", "difference", "ci_low", "ci_high", "p", "p_holm"),
    *("arm_mean", "baseline_mean", "arm_seeds", "baseline_seeds", "seed_ci_low", "seed_ci_high", "p_seeds"),
    *("p_seeds_holm", "margin", "p_equivalent", "p_equivalent_holm", "noise_floor", "detectable", "reason", "verdict"),
    *("pairs", "p_joint", "p_joint_holm", "primary", "more_seeds", "more_patients"),
)
#: An arm, its baseline and a scale.
Key = tuple[str, str, str]


@dataclass(frozen=True)
class Comparison:
    arm: str
    baseline: str
    scale: str
    organ: str
    measure: Measure
    found: MatchedDifference
    judged: Judgement
    primary: bool = True


def compare_arms(results: Results) -> list[Comparison]:
    """Compare each pair wherever both arms have scores, by metric, organ, pair and scale."""
    return [
        comparison
        for measure in results.measures
        for organ in results.organs_of(measure)
        for comparison in compare_on(results, organ, measure)
    ]


def headline(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """The comparisons on mean Dice, on which the sentences rest."""
    return [each for each in comparisons if each.organ == MEAN and each.measure == DICE]


def to_settle(results: Results, comparisons: Sequence[Comparison], each: Comparison) -> tuple[int, int] | None:
    """About the further seeds and test patients that would decide ``each``, of these ``comparisons``."""
    family = [one for one in comparisons if (one.organ, one.measure) == (each.organ, each.measure)]
    analysis, size = results.outcome.analysis, sum(one.primary or not each.primary for one in family)
    return each.found.to_settle(analysis.alpha / size, each.measure.margin(analysis))


def opponents(results: Results) -> dict[str, str]:
    """The arm that each arm's marks refer to.

    That is the baseline if they are a pair, or else its whole network, or else the first that it is set against.
    """
    analysis = results.outcome.analysis
    with_baseline = {arm: other for arm, other in analysis.pairs if other == analysis.baseline}
    return dict(reversed(analysis.pairs)) | dict(reversed(analysis.ablations)) | with_baseline


def marked(results: Results, comparisons: Sequence[Comparison]) -> dict[tuple[str, str, str, str], Judgement]:
    """Each arm's judgement against its opponent, under the keys of ``results.samples``."""
    against = opponents(results)
    return {
        (each.arm, each.scale, each.organ, each.measure.key): each.judged
        for each in comparisons
        if against[each.arm] == each.baseline
    }


def write_comparisons(path: Path, results: Results, comparisons: Sequence[Comparison]) -> None:
    rows = []
    for each in comparisons:
        found, judged = each.found, each.judged
        interval, over_seeds = map(each.measure.possible, (found.interval, found.seed_interval))
        row = (
            *(each.arm, each.baseline, each.scale, each.organ, each.measure.key, found.n, found.difference),
            *(*interval, found.p, judged.p_holm, *found.means, *found.seeds, *over_seeds),
            *(found.p_seeds, judged.p_seeds_holm, each.measure.margin(results.outcome.analysis), judged.p_equivalent),
            *(judged.p_equivalent_holm, found.noise_floor, judged.detectable, judged.reason, judged.verdict),
            *(found.pairs, found.p_joint, judged.p_joint_holm, "yes" if each.primary else "no"),
        )
        open_ = judged.verdict == "inconclusive" and (each.organ, each.measure) == (MEAN, DICE)
        more = to_settle(results, comparisons, each) if open_ else None
        rows.append(
            [
                None if isinstance(cell, float) and not math.isfinite(cell) else cell
                for cell in (*row, *(more or (None, None)))
            ]
        )
    write_csv(path, _COLUMNS, rows)


def judge_family(analysis: Analysis, measure: Measure, family: Mapping[Key, MatchedDifference]) -> dict[Key, Judgement]:
    """Primary comparisons are corrected among themselves, and exploratory ones over the whole family."""
    judged: dict[Key, Judgement] = {}
    for keys in dict.fromkeys([tuple(family), tuple(key for key in family if analysis.is_primary(*key))]):
        found, margin = [family[key] for key in keys], measure.margin(analysis)
        judged |= zip(
            keys, judge(found, alpha=analysis.alpha, margin=margin, lower_is_better=measure.distance), strict=True
        )
    return judged


def seeds_wanted(
    analysis: Analysis, comparisons: Sequence[Comparison], runs: Sequence[Run] = ()
) -> dict[tuple[str, str], int]:
    """How many seeds each arm needs at each scale, for the next look at the primary comparisons that are open.

    A seed with which one of the pair's ``runs`` failed is made up for by another.
    """
    wanted: dict[tuple[str, str], int] = {}
    for each in headline(comparisons):
        open_ = each.judged.verdict == "inconclusive" and each.judged.reason != "neither arm learnt"
        later = [count for count in analysis.looks if count > max(each.found.seeds) > 0]
        if open_ and later and each.primary:
            places = [(arm, each.scale) for arm in (each.arm, each.baseline)]
            failed = {run.seed for run in runs if run.status == "failed" and (run.arm, run.scale) in places}
            wanted |= {place: max(wanted.get(place, 0), later[0] + len(failed)) for place in places}
    return wanted


def compare_on(results: Results, organ: str, measure: Measure) -> Iterator[Comparison]:
    """One family: every pair and scale, for one organ and metric."""
    analysis, family = results.outcome.analysis, {}
    for arm, baseline in analysis.pairs:
        for scale in results.scales:
            ours, theirs = (results.samples.get((side, scale, organ, measure.key)) for side in (arm, baseline))
            if ours and theirs and (found := ours.minus(theirs, analysis.looks)):
                family[arm, baseline, scale] = found
    for key, judged in judge_family(analysis, measure, family).items():
        heeded = _heed_learning(judged, results, key[:2], key[2], organ)
        yield Comparison(*key, organ, measure, family[key], heeded, analysis.is_primary(*key))


def _heed_learning(judged: Judgement, results: Results, pair: tuple[str, str], scale: str, organ: str) -> Judgement:
    """Networks that have learnt nothing score alike, which is no finding; nor is the order of two such."""
    if not any(results.unlearnt_seeds(arm, scale, organ) for arm in pair):
        return judged
    dice = results.dice(scale, organ)
    if all(dice[arm].mean < LEARNT_DICE for arm in pair):
        return replace(judged, verdict="inconclusive", reason="neither arm learnt")
    verdict = "inconclusive" if judged.verdict == "equivalent" else judged.verdict
    return replace(judged, verdict=verdict, reason="a run did not learn")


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
