"""Every comparison of a study, and ``comparisons.csv``."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...data.table import write_csv
from ...metrics.paired import Difference, paired_difference
from ...metrics.verdict import Judgement, judge
from .measures import Measure
from .results import LEARNT_DICE, Results

_COLUMNS = (
    *("arm", "baseline", "scale", "organ", "metric", "n", "difference", "ci_low", "ci_high", "p", "p_holm"),
    *("arm_mean", "baseline_mean", "arm_seeds", "baseline_seeds", "seed_ci_low", "seed_ci_high", "p_seeds"),
    *("p_seeds_holm", "margin", "p_equivalent", "p_equivalent_holm", "noise_floor", "detectable", "reason", "verdict"),
)


@dataclass(frozen=True)
class Comparison:
    arm: str
    baseline: str
    scale: str
    organ: str
    measure: Measure
    found: Difference
    judged: Judgement


def compare_arms(results: Results) -> list[Comparison]:
    """Compare each pair wherever both arms have scores, by metric, organ, pair and scale."""
    return [
        comparison
        for measure in results.measures
        for organ in results.organs_of(measure)
        for comparison in _family(results, organ, measure)
    ]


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
        row = (
            *(each.arm, each.baseline, each.scale, each.organ, each.measure.key, found.n, found.difference),
            *(*found.interval, found.p, judged.p_holm, *found.means, *found.seeds, *found.seed_interval),
            *(found.p_seeds, judged.p_seeds_holm, each.measure.margin(results.outcome.analysis), judged.p_equivalent),
            *(judged.p_equivalent_holm, found.noise_floor, judged.detectable, judged.reason, judged.verdict),
        )
        rows.append([None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row])
    write_csv(path, _COLUMNS, rows)


def _family(results: Results, organ: str, measure: Measure) -> Iterator[Comparison]:
    analysis, family = results.outcome.analysis, {}
    for arm, baseline in analysis.pairs:
        for scale in results.scales:
            ours, theirs = (results.samples.get((side, scale, organ, measure.key)) for side in (arm, baseline))
            if ours and theirs and (found := paired_difference(ours.values, theirs.values)):
                family[arm, baseline, scale] = found
    judgements = judge(
        list(family.values()), alpha=analysis.alpha, margin=measure.margin(analysis), lower_is_better=measure.distance
    )
    for ((arm, baseline, scale), found), judged in zip(family.items(), judgements, strict=True):
        judged = _heed_learning(judged, results, (arm, baseline), scale, organ)
        yield Comparison(arm, baseline, scale, organ, measure, found, judged)


def _heed_learning(judged: Judgement, results: Results, pair: tuple[str, str], scale: str, organ: str) -> Judgement:
    """Networks that have learnt nothing score alike, which is no finding; nor is the order of two such."""
    if not any(results.unlearnt_seeds(arm, scale, organ) for arm in pair):
        return judged
    dice = results.dice(scale, organ)
    if all(dice[arm].mean < LEARNT_DICE for arm in pair):
        return replace(judged, verdict="inconclusive", reason="neither arm learnt")
    verdict = "inconclusive" if judged.verdict == "equivalent" else judged.verdict
    return replace(judged, verdict=verdict, reason="a run did not learn")
