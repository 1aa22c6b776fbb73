"""The model that a study's evidence supports."""

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .compare import Comparison, headline
from .fairness import cost
from .findings import against, is_exploratory, leader
from .measures import DICE
from .results import LEARNT_DICE, Results
from .words import listed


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
