"""In sentences: whether a set is no worse than the first, and where contours change a dose goal."""

from collections import Counter
from collections.abc import Sequence

from ..metrics.dvh import DELTA, dose_measure
from ..metrics.goals import NOT_JUDGED, GoalCheck
from ..metrics.table import METRICS, grouped
from ..stats.between_sets import ALPHA
from ..stats.margins import FEWEST_PATIENTS, NO_WORSE, WORSE, MarginTest
from .page import counted, listed


def measure_name(key: str) -> str:
    return METRICS[key].name if key in METRICS else f"the error in {dose_measure(key.removeprefix(DELTA)).name}"


def measure_heading(key: str) -> str:
    return METRICS[key].heading if key in METRICS else f"Error in {dose_measure(key.removeprefix(DELTA)).heading}"


def margin_verdicts(tests: Sequence[MarginTest]) -> list[str]:
    """One for each set."""
    sentences = []
    for name, of_set in grouped(tests, "set").items():
        baseline, patients = of_set[0].baseline, max(test.n for test in of_set)
        undecided = [test for test in of_set if test.verdict != NO_WORSE]
        if worse := [test for test in of_set if test.verdict == WORSE]:
            sentences.append(f"{name} is WORSE than {baseline} by more than the margin, in {_where(worse)}.")
        elif patients < FEWEST_PATIENTS:
            sentences.append(
                f"To show that {name} is no worse than {baseline} takes {FEWEST_PATIENTS} patients or more."
            )
        elif undecided:
            sentences.append(f"{name} is NOT shown to be no worse than {baseline}. Still open: {_where(undecided)}.")
        else:
            fewest = min(test.n for test in of_set)
            sentences.append(
                f"{name} is no worse than {baseline}, within every margin, on {counted(fewest, 'patient')}"
                f"{' or more' * (fewest < patients)}. "
                f"A failure in fewer than {1 - ALPHA ** (1 / fewest):.1%} of patients may have gone unseen."
            )
    return sentences


def _where(tests: Sequence[MarginTest]) -> str:
    by_measure = grouped(tests, "metric").items()
    return "; ".join(f"{measure_name(key)} for {listed((row.organ for row in rows), 6)}" for key, rows in by_measure)


def goal_verdicts(checks: Sequence[GoalCheck], several: bool) -> list[str]:
    """One for each set."""
    sentences = []
    for name, of_set in grouped(checks, "set").items():
        count = Counter(check.outcome for check in of_set)
        sentences.append(
            f"{f'The contours of {name}' if several else 'The contours'} change the answer to "
            f"{sum(check.is_changed for check in of_set)} of {len(of_set) - count[NOT_JUDGED]} dose goals: "
            f"{counted(count['hidden'], 'hidden violation')} and {counted(count['false alarm'], 'false alarm')}."
            + f" {count[NOT_JUDGED]} more cannot be judged, for want of a contour or its dose."
            * (NOT_JUDGED in count)
        )
    return sentences
