"""Scores summed up over cases. Missed and invented organs are in every mean and are counted beside it."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..console import columns
from .table import HEADLINE, METRICS, OrganScore

COUNTS = ("missed", "invented", "absent", "not_contoured")
MEASURES = tuple(METRICS)
#: The entries of a summary that short tables show, with their formats.
SHORT = {"n": "d", **{key: metric.form for key, metric in HEADLINE.items()}, "missed": "d", "invented": "d"}


def grouped(scores: Iterable[OrganScore], field: str) -> dict[str, list[OrganScore]]:
    """The scores by ``"organ"`` or by ``"case"``, in order of first appearance."""
    groups = defaultdict(list)
    for score in scores:
        groups[getattr(score, field)].append(score)
    return dict(groups)


def values(scores: Iterable[OrganScore], measure: str) -> list[float]:
    """One measure's values, without the blanks."""
    return [value for score in scores if (value := getattr(score, measure)) is not None]


def summarise(scores: Sequence[OrganScore]) -> dict[str, dict[str, float | int | None]]:
    """For each organ: ``n`` scored cases, the ``COUNTS``, and the mean, ``_sd`` and ``_median`` of the ``MEASURES``.

    The result is fit for JSON and names no case. What cannot be computed is ``None``.
    """
    summary = {}
    for organ, rows in grouped(scores, "organ").items():
        statuses: Counter[str] = Counter(row.status for row in rows)
        entry: dict[str, float | int | None] = {"n": sum(row.scored for row in rows)}
        entry |= {status: statuses[status] for status in COUNTS}
        for measure in MEASURES:
            found = values(rows, measure)
            entry[measure] = statistics.fmean(found) if found else None
            entry[f"{measure}_sd"] = statistics.stdev(found) if len(found) > 1 else None
            entry[f"{measure}_median"] = statistics.median(found) if found else None
        summary[organ] = entry
    return summary


def mean_over_organs(scores: Sequence[OrganScore], measure: str) -> float:
    """The mean over organs of the mean over cases, so a rare organ weighs as much as a common one; NaN if none."""
    means = [statistics.fmean(found) for rows in grouped(scores, "organ").values() if (found := values(rows, measure))]
    return statistics.fmean(means) if means else math.nan


def mean_dice(scores: Sequence[OrganScore]) -> float:
    return mean_over_organs(scores, "dice")


def figure(value: float | None, form: str) -> str:
    """A number in the format ``form``, or a dash for a blank."""
    return "-" if value is None or math.isnan(value) else format(value, form)


def summary_table(scores: Sequence[OrganScore]) -> str:
    """The main means as aligned text for the terminal."""
    rows = [
        ["organ", "n", *(f"{one.name} {one.unit}".strip() for one in HEADLINE.values()), "missed", "false positive"]
    ]
    for organ, entry in summarise(scores).items():
        name = "".join(character if character.isprintable() else " " for character in organ)
        rows.append([name, *(figure(entry[key], form) for key, form in SHORT.items())])
    if len(rows) > 2:
        means = [figure(mean_over_organs(scores, key), SHORT[key]) for key in HEADLINE]
        totals = [str(sum(score.status == status for score in scores)) for status in COUNTS[:2]]
        rows.append(["mean", "", *means, *totals])
    return columns(rows)
