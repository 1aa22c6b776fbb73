"""A study's verdicts, in plain sentences."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from .caveats import caveats
from .compare import Comparison, headline, to_settle
from .measures import DICE
from .results import LEARNT_DICE, MEAN, Results
from .words import at_scales, counted, listed, sentence

__all__ = ["against", "by_pair", "by_scale", "caveats", "headline", "open_questions", "sensitivity"]

_REVERSED = {"better": "worse", "worse": "better"}
_PHRASES = {
    "better": "{} is better than {}",
    "worse": "{} is worse than {}",
    "equivalent": "{} is equivalent to {}",
    "inconclusive": "No difference between {} and {} was shown",
}


def by_scale(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    """The best-supported arm at each scale. Only a direct comparison counts as support."""
    standings = {scale: _standing(results, scale, comparisons) for scale in results.scales if results.counted}
    if len(standings) == 1:  # an arm's name keeps its letter case
        return [sentence(text) if text.startswith(("no arm ", "only ")) else f"{text}." for text in standings.values()]
    return [sentence(at_scales([scale]), text) for scale, text in standings.items()]


def by_pair(comparisons: Sequence[Comparison]) -> list[str]:
    """A sentence for each pair and verdict, the primary comparisons first."""
    main, groups = headline(comparisons), defaultdict[tuple[str, str, str, bool], list[Comparison]](list)
    for each in sorted(main, key=lambda each: not each.primary):
        groups[each.arm, each.baseline, each.judged.verdict, each.primary].append(each)
    several, sentences = len({each.scale for each in main}) > 1, []
    for (arm, baseline, verdict, primary), alike in groups.items():
        where = f" {at_scales(each.scale for each in alike)}" * several
        differences = [each.found.difference for each in alike]
        span = " to ".join(dict.fromkeys(DICE.text(end(differences), "+") for end in (min, max)))
        remarks = ", ".join(filter(None, dict.fromkeys([span, *(each.judged.reason for each in alike)])))
        sentences.append(
            f"{'Exploratory: ' * (not primary)}{_PHRASES[verdict].format(arm, baseline)}{where} ({remarks})."
        )
    return sentences


def open_questions(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    """What would settle each comparison that has no verdict."""
    sentences = []
    for each in sorted(headline(comparisons), key=lambda each: not each.primary):
        if each.judged.verdict != "inconclusive":
            continue
        if "learn" in each.judged.reason:
            need = "runs that learn. Train for longer, or try other learning_rates"
        elif not each.found.replicated:
            need = "at least 2 more seeds, or folds"
        elif more := to_settle(results, comparisons, each):
            parts = zip(more, ("more seed", "more test patient"), strict=True)
            need = "about " + " and ".join(counted(count, noun) for count, noun in parts if count)
        elif each.found.now.between_folds:
            need = "more folds, since the difference varies between them"
        else:
            need = "over 100 seeds, or ten times the test patients"
        pair = " ".join(filter(None, [f"{each.arm} against {each.baseline}", results.where([each.scale])]))
        sentences.append(f"To settle {pair}: {need}.")
    return sentences


def sensitivity(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    """The SD between seeds, pooled over the arms that learnt, and the median minimum detectable difference."""
    sound = [
        each
        for each in headline(comparisons)
        if each.found.replicated
        and not any(results.unlearnt_seeds(arm, each.scale, MEAN) for arm in (each.arm, each.baseline))
    ]
    if not sound:
        return []
    places = dict.fromkeys((arm, each.scale) for each in sound for arm in (each.arm, each.baseline))
    means = [results.dice(scale)[arm].seed_means for arm, scale in places]
    sentences = []
    if freedom := sum(len(own) - 1 for own in means):
        pooled = math.sqrt(sum(own.var() * len(own) for own in means) / freedom)
        sentences.append(f"The SD of mean Dice between seeds is {pooled:.2g}.")
    least = statistics.median(each.judged.detectable for each in [one for one in sound if one.primary] or sound)
    if math.isinf(least):
        sentences.append("There are too few test patients to detect a difference of any size.")
    elif least >= 1:
        sentences.append("With so few seeds for that much noise, the study is unlikely to detect any difference.")
    else:
        sentences.append(f"The minimum detectable difference (80% power) is typically {DICE.text(least)} Dice.")
    return [" ".join(sentences)]


def against(arm: str, scale: str, comparisons: Sequence[Comparison]) -> Mapping[str, str]:
    """The verdict on ``arm``'s mean Dice against each arm that it was compared with."""
    main = [each for each in headline(comparisons) if each.scale == scale]
    verdicts = {each.baseline: str(each.judged.verdict) for each in main if each.arm == arm}
    return verdicts | {
        one.arm: _REVERSED.get(one.judged.verdict, one.judged.verdict) for one in main if one.baseline == arm
    }


def leader(results: Results, scale: str, comparisons: Sequence[Comparison]) -> str:
    """The arm with the highest mean Dice, of those that were not shown to be worse than another."""
    dice = results.dice(scale)
    return max(dice, key=lambda arm: ("worse" not in against(arm, scale, comparisons).values(), dice[arm].mean))


def is_exploratory(arm: str, scale: str, comparisons: Sequence[Comparison]) -> bool:
    """Whether a verdict on ``arm`` comes from a comparison that was not named as primary."""
    own = (each for each in headline(comparisons) if each.scale == scale and arm in (each.arm, each.baseline))
    return any(each.judged.verdict != "inconclusive" and not each.primary for each in own)


def _standing(results: Results, scale: str, comparisons: Sequence[Comparison]) -> str:
    dice = {arm: sample.mean for arm, sample in results.dice(scale).items()}
    if not dice:
        return "no arm has scores yet"
    top = leader(results, scale, comparisons)
    score = f"mean Dice {DICE.text(dice[top])}" + ", exploratory" * is_exploratory(top, scale, comparisons)
    if dice[top] < LEARNT_DICE:
        return "no arm has learnt, so nothing can be concluded"
    if len(dice) == 1:
        return f"only {top} has scores ({score})"
    verdicts, rivals = against(top, scale, comparisons), defaultdict(list)
    for arm in dice:
        if arm != top:
            rivals[verdicts.get(arm, "untested")].append(arm)
    if set(rivals) == {"better"}:
        return f"{top} is the best arm ({score}): better than {listed(rivals['better'])}"
    if "better" not in rivals or "worse" in rivals:
        low, high = (DICE.text(end(dice.values())) for end in (min, max))
        return f"no arm is shown to be best (mean Dice {low} to {high})"
    phrases = {"equivalent": "equivalent to", "inconclusive": "not separated from", "untested": "not tested against"}
    limits = [f"{phrase} {listed(rivals[kind], 4)}" for kind, phrase in phrases.items() if kind in rivals]
    beaten = listed(rivals["better"], 4)
    return f"{top} is the best supported ({score}): better than {beaten}, but {', and '.join(limits)}"
