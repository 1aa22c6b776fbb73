"""What follows from a study's comparisons: the best arm, the model to share, and the runs to look at.

The report's ``findings.html`` puts these facts into sentences.
"""

import math
import os
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .compare import Comparison, compare_arms
from .outcome import DICE, Run
from .results import LEARNT_DICE, Results, cost

FALLING, BRIEF, FAR = "loss still falling", "too short to show convergence", "far from the arm's other runs"
#: A loss has not levelled off if its last fifth brings more than this share of its whole fall.
_LATE_FALL = 0.03
#: A run is far off beyond so many robust SDs, and this much Dice.
_FAR_SDS, _FAR_DICE = 5, 0.02
_REVERSED = {"better": "worse", "worse": "better"}


class Standing:
    """How the arms rank by mean Dice at one scale. Only a direct comparison counts as support.

    Attributes:
        top: the arm with the highest mean Dice, of those that were not shown to be worse than another.
        against: the comparison of ``top`` with each arm that it was compared with.
        verdicts: the verdict on ``top`` against each of those arms.
        rivals: the other arms by that verdict, which is ``untested`` without a comparison.
        exploratory: whether one of the verdicts comes from a comparison that was not named as primary.
    """

    def __init__(self, results: Results, headline: Sequence[Comparison], scale: str) -> None:
        self.scale, self.dice = scale, {arm: sample.mean for arm, sample in results.dice(scale).items()}
        comparisons = [comparison for comparison in headline if comparison.scale == scale]
        beaten = {
            comparison.arm if comparison.verdict == "worse" else comparison.baseline
            for comparison in comparisons
            if comparison.verdict in _REVERSED
        }
        self.top = max(self.dice, key=lambda arm: (arm not in beaten, self.dice[arm]), default="")
        self.against = {comparison.baseline: comparison for comparison in comparisons if comparison.arm == self.top}
        self.against |= {comparison.arm: comparison for comparison in comparisons if comparison.baseline == self.top}
        self.verdicts = {
            arm: _REVERSED.get(comparison.verdict, comparison.verdict) if arm == comparison.arm else comparison.verdict
            for arm, comparison in self.against.items()
        }
        self.rivals: dict[str, list[str]] = {}
        for arm in self.dice:
            if arm != self.top:
                self.rivals.setdefault(self.verdicts.get(arm, "untested"), []).append(arm)
        decided = [comparison for comparison in self.against.values() if comparison.verdict != "inconclusive"]
        self.exploratory = not all(comparison.primary for comparison in decided)
        self.learnt = self.dice.get(self.top, 0) >= LEARNT_DICE


class Choice:
    """The model to share: that of the top arm, or of the cheapest arm that is equivalent to it.

    Attributes:
        equals, beaten, rest: the other arms that are within the margin of the top one, worse than it, and neither.
        cheapest_in: the field of ``Cost`` that decided, if it is known. FLOPs compare only on the same patches.
        spares_pretraining: whether it was chosen over an equal that needs pretraining.
        command: packs ``run``, the arm's first. It is empty for a folder of masks, and for deleted weights.
    """

    def __init__(self, results: Results, standing: Standing) -> None:
        self.standing = standing
        close = [arm for arm, comparison in standing.against.items() if comparison.judged.reason == "within the margin"]
        verdicts = standing.verdicts | dict.fromkeys(close, "equivalent")
        self.equals = [arm for arm, verdict in verdicts.items() if verdict == "equivalent"]
        self.beaten = [arm for arm, verdict in verdicts.items() if verdict == "better"]
        self.rest = [arm for arm in standing.dice if arm not in (standing.top, *self.equals, *self.beaten)]
        self.provisional = bool(self.rest) or standing.exploratory

        runs = {arm: results.counted[arm, standing.scale] for arm in (standing.top, *self.equals)}
        patches = {str([runs[arm][0].settings.get(name) for name in ("spacing", "patch_size")]) for arm in runs}
        field = "flops" if len(patches) == 1 and all(cost(runs[arm], "flops") for arm in runs) else "parameters"
        pretrained = {arm for arm in runs if runs[arm][0].pretraining}
        self.arm = min(runs, key=lambda arm: (cost(runs[arm], field) or math.inf, arm in pretrained))
        self.cheapest_in = field if cost(runs[self.arm], field) else ""
        self.spares_pretraining = bool(pretrained) and self.arm not in pretrained
        self.run, self.command = runs[self.arm][0], ""
        if self.run.bundle and not self.run.deleted:
            path = os.path.normpath(Path(results.outcome.folder, self.run.bundle))
            self.command = shlex.join(["voxmix", "pack", f"./{path}" if path.startswith("-") else path, "model.zip"])


class Findings:
    """All that the report's sentences, tables and figures rest on.

    Attributes:
        headline: the comparisons on mean Dice, the primary ones first.
        opponents: the arm that each arm's marks refer to. That is the baseline if they are a pair, or else its whole
            network, or else the first that it is compared with.
        marks: each arm's judgement against its opponent, under the keys of ``results.samples``.
        choice: made at the scale with the most training patients; ``None`` if no arm has learnt there.
        flagged: the runs that a reader should look at, under ``FALLING``, ``BRIEF`` and ``FAR``.
    """

    def __init__(self, results: Results) -> None:
        self.results, analysis = results, results.analysis
        self.comparisons = compare_arms(results)
        headline = [comparison for comparison in self.comparisons if comparison.is_headline]
        self.headline = sorted(headline, key=lambda comparison: not comparison.primary)
        with_baseline = {arm: other for arm, other in analysis.pairs if other == analysis.baseline}
        self.opponents = dict(reversed(analysis.pairs)) | dict(reversed(analysis.ablations)) | with_baseline
        self.marks = {
            (comparison.arm, comparison.scale, comparison.organ, comparison.measure.key): comparison.judged
            for comparison in self.comparisons
            if self.opponents[comparison.arm] == comparison.baseline
        }
        self.standings = [Standing(results, headline, scale) for scale in results.scales if results.counted]
        scored = [standing for standing in reversed(self.standings) if standing.dice]
        largest = max(scored, key=lambda standing: results.training_patients(standing.scale), default=None)
        self.choice = Choice(results, largest) if largest and largest.learnt else None
        self.flagged = {
            FALLING: [run for run in results.outcome.runs if _still_falling(run)],
            BRIEF: [run for run in results.outcome.runs if run.scores and 0 < len(run.losses) < 5],
            FAR: [run for scale in results.scales for run in _far_off(results, scale)],
        }

    def alike(self) -> list[list[Comparison]]:
        """The headline comparisons, in groups that differ only in their scale."""
        groups = defaultdict(list)
        for comparison in self.headline:
            groups[comparison.pair, comparison.verdict, comparison.primary].append(comparison)
        return list(groups.values())

    def to_settle(self, comparison: Comparison) -> tuple[int, int] | None:
        """About the further seeds and test patients that would decide a headline comparison that has no verdict."""
        if not (comparison.is_headline and comparison.verdict == "inconclusive"):
            return None
        return comparison.paired.to_settle(comparison.judged.level, DICE.margin(self.results.analysis))

    def sensitivity(self) -> tuple[float | None, float | None]:
        """The SD between seeds, pooled over the arms that learnt, and the median minimum detectable difference."""
        sound = [
            comparison
            for comparison in self.headline
            if comparison.paired.replicated
            and not any(self.results.unlearnt_seeds(arm, comparison.scale) for arm in comparison.pair)
        ]
        places = dict.fromkeys((arm, comparison.scale) for comparison in sound for arm in comparison.pair)
        by_arm = [self.results.dice(scale)[arm].seed_means for arm, scale in places]
        freedom = sum(len(means) - 1 for means in by_arm)
        pooled = math.sqrt(sum(means.var() * len(means) for means in by_arm) / freedom) if freedom else None
        primary = [comparison for comparison in sound if comparison.primary] or sound
        return pooled, statistics.median(comparison.judged.detectable for comparison in primary) if sound else None

    def unevenly_augmented(self) -> list[str]:
        """The arms whose runs have different augmentations, as where each run was planned for its own cases."""
        forms = defaultdict(set)
        for run in self.results.outcome.runs:
            if "transforms" in run.settings:
                forms[run.arm].add(str(run.settings["transforms"]))
        return [arm for arm, own in forms.items() if len(own) > 1]

    def unlearnt(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The scales at which each arm did not learn; and, of the arms that did, those that missed each organ."""
        scales_of, arms_of = defaultdict(list), defaultdict(list)
        for arm, scale in self.results.counted:
            if self.results.unlearnt_seeds(arm, scale):
                scales_of[arm].append(scale)
            else:
                for organ in self.results.organs:
                    if self.results.unlearnt_seeds(arm, scale, organ):
                        arms_of[organ].append(arm)
        return scales_of, arms_of


def _still_falling(run: Run) -> bool:
    losses = np.array([loss for _, loss in run.losses])
    if len(losses) < 5:
        return False
    *_, before, last = np.array_split(losses, 5)
    share = _LATE_FALL
    if run.calming:  # the loss drops at once when the patches get easier, so only what follows shows learning
        calm = losses[min(math.ceil(run.calming[0] * len(losses)), len(losses) - 2) :]
        (before, last), share = np.array_split(calm, 2), _LATE_FALL * (len(calm) / 2) / (len(losses) / 5)
    noise = np.diff(np.r_[before, last]).std() / len(last) ** 0.5
    return bool(before.mean() - last.mean() > max(share * (losses[0] - last.mean()), 2 * noise))


def _far_off(results: Results, scale: str) -> Iterator[Run]:
    """The runs whose Dice is an outlier, once the medians of their arm and of their fold are subtracted."""
    runs = [run for arm in results.arms for run in results.counted.get((arm, scale), ())]
    runs = [run for run in runs if run.dice is not None and not run.given]
    residuals = np.array([run.dice for run in runs])
    arms, folds = np.array([run.arm for run in runs]), np.array([run.fold for run in runs])
    from_arm = np.abs(residuals - [np.median(residuals[arms == arm]) for arm in arms])
    for groups in (arms, folds, arms):
        for name in set(groups):
            residuals[groups == name] -= np.median(residuals[groups == name])
    spread = 1.4826 * np.median(np.abs(residuals[residuals != 0])) if residuals.any() else 0
    for index, run in enumerate(runs):
        # A fold's only two runs lie equally far from their mean, so the odd one is that farther from its arm.
        in_fold = from_arm[folds == run.fold]
        odd = len(in_fold) > 2 or (len(in_fold) == 2 and from_arm[index] == in_fold.max())
        if odd and abs(residuals[index]) > max(_FAR_SDS * spread, _FAR_DICE) and (arms == run.arm).sum() > 2:
            yield run
