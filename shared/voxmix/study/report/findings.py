"""A study's verdicts, what limits them, and the model that they support, in plain sentences."""

import math
import os
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...report.page import at_scales, counted, listed, sentence
from ..analysis.compare import BRIEF, FALLING, FAR, Comparison, flagged, headline, to_settle
from ..analysis.outcome import DICE
from ..analysis.results import LEARNT_DICE, MEAN, Results
from .fairness import cost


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


@dataclass(frozen=True)
class Choice:
    """``command`` packs one of the arm's models. It is empty for a folder of masks."""

    arm: str
    reasons: Sequence[str]
    command: str
    provisional: bool = False


def choose_model(results: Results, comparisons: Sequence[Comparison]) -> Choice | None:
    """With the most training patients: the arm with the highest Dice, or the cheapest that is equivalent to it."""
    scored = [scale for scale in results.scales if results.dice(scale)]
    if not scored:
        return None
    scale = max(reversed(scored), key=results.training_patients)
    dice = {arm: sample.mean for arm, sample in results.dice(scale).items()}
    if dice[top := leader(results, scale, comparisons)] < LEARNT_DICE:
        return None
    verdicts = dict(against(top, scale, comparisons))
    for each in headline(comparisons):
        if each.scale == scale and top in (each.arm, each.baseline) and each.judged.reason == "within the margin":
            verdicts[each.baseline if each.arm == top else each.arm] = "equivalent"
    equals = [top, *(arm for arm, verdict in verdicts.items() if verdict == "equivalent")]
    firsts = [results.counted[arm, scale][0] for arm in equals]
    alike = len({str([run.settings.get(name) for name in ("spacing", "patch_size")]) for run in firsts}) == 1
    field = "flops" if alike and all(cost(results.counted[arm, scale], "flops") for arm in equals) else "parameters"
    pretrained = {run.arm for run in firsts if run.pretraining}
    arm = min(equals, key=lambda arm: (cost(results.counted[arm, scale], field) or math.inf, arm in pretrained))

    score = " ".join(filter(None, [f"mean Dice ({DICE.text(dice[top])})", results.where([scale])]))
    among = " among the arms that were not shown to be worse than another" * (dice[top] < max(dice.values()))
    reasons = [f"{top} has the highest {score}{among}."]
    if equals[1:]:
        margin, unit = DICE.margin(results.outcome.analysis), "FLOPs per patch" if field == "flops" else "parameters"
        reasons.append(f"Shown to be within {margin:g} of it: {listed(equals[1:])}.")
        if cost(results.counted[arm, scale], field):
            spared = " and needs no pretraining" if pretrained and arm not in pretrained else ""
            reasons.append(f"Of these, {arm} has the fewest {unit}{spared}.")
    if beaten := [other for other, verdict in verdicts.items() if verdict == "better"]:
        reasons.append(f"{top} is better than {listed(beaten)}.")
    if rest := [other for other in dice if other not in (*equals, *beaten)]:
        reasons.append(f"It was not shown to be better than {listed(rest)}, so this choice is provisional.")
    if exploratory := is_exploratory(top, scale, comparisons):
        reasons.append("This rests on exploratory comparisons. Confirm it in a study that names them as primary.")
    run, command = results.counted[arm, scale][0], ""
    if run.bundle:
        if not run.given:
            first = "first seed and fold" if run.fold else "first seed"
            reasons.append(
                f"The command packs the run of the {first}, since picking one by its test score would flatter it."
            )
        path = os.path.normpath(Path(results.outcome.folder, run.bundle))
        command = shlex.join(["voxmix", "pack", f"./{path}" if path.startswith("-") else path, "model.zip"])
    return Choice(arm, reasons, command, provisional=bool(rest) or exploratory)
