"""Every comparison of a study, and the seeds that the undecided ones call for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...stats.matched import MatchedDifference
from ...stats.paired import Judgement, judge
from .outcome import DICE, Analysis, Measure, Run
from .results import LEARNT_DICE, MEAN, Results

#: An arm, its baseline and a scale.
Key = tuple[str, str, str]


@dataclass(frozen=True)
class Comparison:
    arm: str
    baseline: str
    scale: str
    organ: str
    measure: Measure
    paired: MatchedDifference
    judged: Judgement
    primary: bool = True

    @property
    def pair(self) -> tuple[str, str]:
        return self.arm, self.baseline

    @property
    def verdict(self) -> str:
        return self.judged.verdict

    @property
    def is_headline(self) -> bool:
        """Whether it is on mean Dice, on which the report's sentences rest."""
        return self.organ == MEAN and self.measure == DICE


def compare_arms(results: Results) -> list[Comparison]:
    """Compare each pair wherever both arms have scores, by metric, organ, pair and scale."""
    families = [(organ, measure) for measure in results.measures for organ in results.organs_of(measure)]
    return [comparison for family in families for comparison in compare_on(results, *family)]


def compare_on(results: Results, organ: str = MEAN, measure: Measure = DICE) -> Iterator[Comparison]:
    """One family: every pair and scale, for one organ and metric."""
    analysis, family, awaited = results.analysis, {}, []
    for arm, baseline in analysis.pairs:
        for scale in results.scales:
            ours, theirs = (results.samples.get((side, scale, organ, measure.key)) for side in (arm, baseline))
            if ours and theirs and (paired := ours.minus(theirs, analysis.looks)):
                family[arm, baseline, scale] = paired
            elif _is_awaited(results, (arm, baseline), scale):
                awaited.append((arm, baseline, scale))
    for key, judged in judge_family(analysis, measure, family, awaited).items():
        heeded = _heed_learning(judged, results, key[:2], key[2], organ)
        yield Comparison(*key, organ, measure, family[key], heeded, analysis.is_primary(*key))


def _is_awaited(results: Results, pair: tuple[str, str], scale: str) -> bool:
    """Whether both arms have runs at this scale, of which some are still to do or to try again."""
    statuses = {results.status(arm, scale) for arm in pair}
    return "" not in statuses and statuses != {"done"}


def judge_family(
    analysis: Analysis, measure: Measure, family: Mapping[Key, MatchedDifference], awaited: Sequence[Key] = ()
) -> dict[Key, Judgement]:
    """Primary comparisons are corrected among themselves, and exploratory ones over all, the ``awaited`` included."""
    judged: dict[Key, Judgement] = {}
    planned = (*family, *awaited)
    for members in dict.fromkeys([planned, tuple(key for key in planned if analysis.is_primary(*key))]):
        keys = [key for key in members if key in family]
        judgements = judge(
            [family[key] for key in keys],
            alpha=analysis.alpha,
            margin=measure.margin(analysis),
            lower_is_better=not measure.fraction,
            families=analysis.datasets,
            awaited=len(members) - len(keys),
        )
        judged |= zip(keys, judgements, strict=True)
    return judged


def _heed_learning(judged: Judgement, results: Results, pair: tuple[str, str], scale: str, organ: str) -> Judgement:
    """Networks that have learnt nothing are not called equivalent, and neither is called better than the other."""
    if not any(results.unlearnt_seeds(arm, scale, organ) for arm in pair):
        return judged
    dice = results.dice(scale, organ)
    if all(dice[arm].mean < LEARNT_DICE for arm in pair):
        return replace(judged, verdict="inconclusive", reason="neither arm learnt")
    verdict = "inconclusive" if judged.verdict == "equivalent" else judged.verdict
    return replace(judged, verdict=verdict, reason="a run did not learn")


def seeds_wanted(
    analysis: Analysis, comparisons: Sequence[Comparison], runs: Sequence[Run] = ()
) -> dict[tuple[str, str], int]:
    """How many seeds each arm needs at each scale, for the next look at the primary comparisons that are open.

    A seed with which one of the pair's ``runs`` failed is made up for by another.
    """
    wanted: dict[tuple[str, str], int] = {}
    for comparison in comparisons:
        undecided = comparison.verdict == "inconclusive" and comparison.judged.reason != "neither arm learnt"
        later = [count for count in analysis.looks if count > max(comparison.paired.seeds) > 0]
        if undecided and later and comparison.primary and comparison.is_headline:
            places = [(arm, comparison.scale) for arm in comparison.pair]
            failed = {run.seed for run in runs if run.status == "failed" and (run.arm, run.scale) in places}
            wanted |= {place: max(wanted.get(place, 0), later[0] + len(failed)) for place in places}
    return wanted
