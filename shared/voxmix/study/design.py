"""What can be said of a study's chances before it has trained anything."""

from scipy import special

from ..metrics.matched import ENOUGH_FOLDS
from ..metrics.paired import POWER
from ..metrics.sequential import last_level
from ..report.study.words import counted
from .matrix import Matrix

#: A study that needs more SDs than this will hardly find a component's effect.
_HOPELESS = 8


def outlook(matrix: Matrix) -> list[str]:
    """Sentences on the verdicts that the design allows, with a warning where some are out of reach."""
    analysis, arms = matrix.analysis, matrix.study.arms
    places = {(cell.arm, cell.scale) for cell in matrix.cells}
    family = [
        (arm, other)
        for arm, other in analysis.pairs
        for scale in matrix.study.scales
        if {(arm, scale), (other, scale)} <= places and analysis.is_primary(arm, other, scale)
    ]
    if not family:
        return []
    level, found = analysis.alpha / len(family), []
    patients = matrix.patients.count(case for split in matrix.patients.splits for case in split.test)
    if 2.0 ** (1 - patients) > level:
        fewest = next(count for count in range(1, 99) if 2.0 ** (1 - count) <= level)
        found.append(
            f"warning: with {counted(patients, 'test patient')}, no arm can be shown to be better or worse. "
            f"A study of {counted(len(family), 'comparison')} needs {fewest}. Test on more patients, or use folds."
        )
    if all(arm in arms and arms[arm].given for pair in family for arm in pair):
        return found
    if (pairs := len(matrix.study.seeds) * matrix.pairs_per_seed) < 2:
        return [*found, "warning: one seed without folds can reach no verdict. Write 'seeds: {max: 8}' or 'folds: 5'."]
    level = last_level(level, [count * matrix.pairs_per_seed for count in analysis.looks])
    freedom = (matrix.pairs_per_seed if matrix.pairs_per_seed >= ENOUGH_FOLDS else pairs) - 1
    least = (special.stdtrit(freedom, 1 - level / 2) + special.stdtrit(freedom, POWER)) / pairs**0.5
    reach = (
        f"{'up to ' * bool(analysis.looks)}{pairs} runs of each arm, a verdict needs a difference of about "
        f"{least:,.1f} times the SD of the difference between two paired runs. "
        f"If that SD is 0.005 Dice, this is {least * 0.005:.2g}; the spread between patients adds to it."
    )
    if least > _HOPELESS:
        return [*found, f"warning: with {reach} Add seeds or folds, or name fewer 'primary' comparisons."]
    return found or [f"With {reach}"]
