"""A study's verdicts and caveats, in plain sentences."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from .compare import Comparison
from .measures import DICE
from .results import LEARNT_DICE, MEAN, Results
from .words import at_scales, counted, listed

_REVERSED = {"better": "worse", "worse": "better"}
_PHRASES = {
    "better": "better than {}",
    "worse": "worse than {}",
    "equivalent": "equivalent to {}",
    "inconclusive": "inconclusive against {}",
}


def headline(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """The comparisons on mean Dice, on which the sentences rest."""
    return [each for each in comparisons if each.organ == MEAN and each.measure == DICE]


def by_scale(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    """The best-supported arm at each scale. Only a direct comparison counts as support."""
    main = headline(comparisons)
    return [
        f"At scale {scale}, {_standing(results, scale, [each for each in main if each.scale == scale])}."
        for scale in results.scales
        if results.counted
    ]


def by_pair(comparisons: Sequence[Comparison]) -> list[str]:
    pairs: dict[tuple[str, str], list[Comparison]] = defaultdict(list)
    for each in headline(comparisons):
        pairs[each.arm, each.baseline].append(each)
    sentences = []
    for (arm, baseline), scales in pairs.items():
        clauses: list[str] = []
        for verdict, phrase in _PHRASES.items():
            reasons = defaultdict(list)
            for each in scales:
                if each.judged.verdict == verdict:
                    reasons[each.judged.reason].append(each)
            if places := " and ".join(_places(alike, len(scales)) for alike in reasons.values()):
                clauses.append(f"{verdict if clauses else phrase.format(baseline)} {places}")
        sentences.append(f"{arm} is {'; '.join(clauses)}.")
    return sentences


def sensitivity(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    """The noise floor and the smallest detectable difference, as medians over the comparisons of arms that learnt."""
    sound = [
        each
        for each in headline(comparisons)
        if min(each.found.seeds) > 1
        and not any(results.unlearnt_seeds(arm, each.scale, MEAN) for arm in (each.arm, each.baseline))
    ]
    if not sound:
        return []
    floor = statistics.median(each.found.noise_floor for each in sound)
    least = statistics.median(each.judged.detectable for each in sound)
    reach = f"The smallest difference that the study could detect (80% power) is typically {DICE.text(least)}"
    if math.isinf(least):
        reach = "There are too few test patients to detect a difference of any size"
    elif least >= 1:
        reach = "With so few seeds for that much noise, the study is unlikely to detect a difference of any size"
    return [f"Changing only the seed moves mean Dice by {floor:.2g} (SD). {reach}."]


def caveats(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    """What limits the verdicts: unfinished runs, single seeds, and networks that did not learn."""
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
    if single := sum(min(each.found.seeds) < 2 for each in headline(comparisons)):
        sentences.append(
            f"An arm has only one seed in {counted(single, 'comparison')} of mean Dice. That is always inconclusive, "
            "and the intervals then leave out that arm's variation between seeds."
        )
    return sentences + _unlearnt(results)


def _standing(results: Results, scale: str, comparisons: Sequence[Comparison]) -> str:
    dice = {arm: sample.mean for arm, sample in results.dice(scale).items()}
    if not dice:
        return "no arm has scores yet"
    top = max(dice, key=dice.__getitem__)
    score = f"mean Dice {DICE.text(dice[top])}"
    if dice[top] < LEARNT_DICE:
        return "no arm has learnt, so nothing can be concluded"
    if len(dice) == 1:
        return f"only {top} has scores ({score})"
    against = {each.baseline: str(each.judged.verdict) for each in comparisons if each.arm == top}
    for each in comparisons:
        if each.baseline == top:
            against[each.arm] = _REVERSED.get(each.judged.verdict, each.judged.verdict)
    rivals = defaultdict(list)
    for arm in dice:
        if arm != top:
            rivals[against.get(arm, "untested")].append(arm)
    if set(rivals) == {"better"}:
        return f"{top} is the best arm ({score}): better than {listed(rivals['better'])}"
    if "better" not in rivals or "worse" in rivals:
        return f"no arm is shown to be best (mean Dice {DICE.text(min(dice.values()))} to {DICE.text(dice[top])})"
    phrases = {"equivalent": "equivalent to", "inconclusive": "not separated from", "untested": "not tested against"}
    limits = [f"{phrase} {listed(rivals[kind], 4)}" for kind, phrase in phrases.items() if kind in rivals]
    beaten = listed(rivals["better"], 4)
    return f"{top} is the best supported ({score}): better than {beaten}, but {', and '.join(limits)}"


def _places(alike: Sequence[Comparison], total: int) -> str:
    """The scales of comparisons that share a verdict and a reason, with the range of their differences."""
    where = "at every scale compared" if len(alike) == total > 2 else at_scales(each.scale for each in alike)
    differences = [each.found.difference for each in alike]
    span = " to ".join(dict.fromkeys(DICE.text(end(differences), "+") for end in (min, max)))
    return f"{where} ({', '.join(filter(None, (span, alike[0].judged.reason)))})"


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
        "Did not learn": [f"{arm} {at_scales(scales)}" for arm, scales in arms.items()],
        "Organs not learnt": [f"{organ} by {listed(dict.fromkeys(names), 4)}" for organ, names in organs.items()],
    }
    return [
        f"{finding} (Dice under {LEARNT_DICE} with at least one seed): {'; '.join(where)}. "
        "Equal scores there are no evidence of equivalence."
        for finding, where in places.items()
        if where
    ]
