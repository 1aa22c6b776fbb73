"""A study's methods, as a paragraph that a paper can start from."""

from collections.abc import Sequence

from ... import __version__
from ...report.page import counted, listed
from ...stats.matched import ENOUGH_FOLDS
from ..analysis.outcome import DICE
from ..analysis.results import Results


def methods_paragraph(results: Results) -> str:
    return " ".join(filter(None, [*_training(results), *_scoring(results), *_tests(results)]))


def _training(results: Results) -> list[str]:
    outcome = results.outcome
    runs = [run for some in results.counted.values() for run in some if not run.given]
    given = listed(dict.fromkeys(run.arm for run in outcome.runs if run.given), 99)
    sentences = [f"We compared {listed(results.arms, 99)} with voxmix {__version__}, testing on {outcome.test}."]
    if runs:
        sizes = listed(dict.fromkeys(str(results.training_patients(scale)) for scale in results.scales), 99)
        seeds = [len({run.seed for run in some}) for some in results.counted.values() if not some[0].given]
        sentences.append(
            f"Networks were trained on {sizes} patients for {_span([run.steps for run in runs])} steps, with "
            f"{_span(seeds)} seed{'s' * (max(seeds) > 1)} each. Arms with the same seed, spacing and patch size saw "
            "the same patches in the same order, and the last weights were scored."
        )
        if all(run.settings.get("weights_seed") == 0 for run in runs):
            sentences.append("Layers that arms share started from the same weights.")
    if rates := dict.fromkeys(f"{one.rate:g}" for one in outcome.trials):
        sentences.append(
            f"Each arm's learning rate was chosen from {listed(rates, 99)}, on a fifth of its training patients."
        )
    return [*sentences, f"The study did not train {given}." if given else ""]


def _scoring(results: Results) -> list[str]:
    analysis = results.outcome.analysis
    names = {"surface_dice": f"surface Dice at {analysis.tolerance_mm:g} mm"}
    metrics = listed(
        names.get(one.key, one.name) for one in results.measures if one.key in (DICE.key, *analysis.metrics)
    )
    return [f"We measured {metrics} on each scan's own grid, and averaged over organs and then over a patient's scans."]


def _tests(results: Results) -> list[str]:
    analysis = results.outcome.analysis
    if not analysis.pairs:
        return []
    runs = results.outcome.runs
    folds, by_fold = {run.fold for run in runs}, any(run.run_seed not in (None, run.seed) for run in runs)
    family = (
        f"the {counted(len(analysis.primary), 'primary comparison')}" if analysis.primary else "all pairs and scales"
    )
    trained = not all(run.given for run in runs)
    over = "runs, with the variance between patients added," if trained else "patients"
    return [
        f"Runs were paired by seed{' and fold' * by_fold}." * trained,
        f"{'Each' if len(folds) >= ENOUGH_FOLDS else 'If folds differed more than seeds, each'} fold counted once, "
        "by its mean over seeds." * (by_fold and len({run.seed for run in runs}) > 1),
        "An arm was called better or worse if both a Wilcoxon signed-rank test over patients and a paired t test over "
        f"{over} were significant at {analysis.alpha:g}.",
        f"It was called equivalent if two one-sided t tests put the difference in Dice within "
        f"±{DICE.margin(analysis):g}.",
        f"Each test was Holm-corrected over {family}{'; the others are exploratory' * bool(analysis.primary)}.",
        f"Seeds were added to undecided comparisons, from {analysis.looks[0]} up to {analysis.looks[-1]}, and the "
        "t tests were adjusted for these repeated looks by a group-sequential boundary."
        if analysis.looks[1:]
        else "",
    ]


def _span(values: Sequence[int]) -> str:
    return " to ".join(dict.fromkeys(f"{end(values):,}" for end in (min, max)))
