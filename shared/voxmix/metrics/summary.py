"""Scores summed up over cases. Missed and invented organs are in every mean and are counted beside it."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from .case import OrganScore

COUNTS = ("missed", "invented", "absent", "not_contoured")
MEASURES = (
    *("dice", "hd95_mm", "surface_dice", "hd95_pooled_mm", "mean_distance_mm"),
    *("reference_ml", "prediction_ml", "volume_error_ml", "volume_error_percent"),
    *("added_path_mm", "centroid_shift_mm"),
)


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
    forms = {"n": "d", "dice": ".3f", "hd95_mm": ".1f", "surface_dice": ".3f", "missed": "d", "invented": "d"}
    rows = [["organ", "n", "Dice", "HD95 mm", "surface Dice", "missed", "invented"]]
    for organ, entry in summarise(scores).items():
        name = "".join(character if character.isprintable() else " " for character in organ)
        rows.append([name, *(figure(entry[key], form) for key, form in forms.items())])
    if len(rows) > 2:
        means = [figure(mean_over_organs(scores, key), forms[key]) for key in MEASURES[:3]]
        totals = [str(sum(score.status == status for score in scores)) for status in COUNTS[:2]]
        rows.append(["mean", "", *means, *totals])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
