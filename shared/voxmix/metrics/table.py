"""The table of metrics, from which the columns of every CSV and report derive, and their summary over cases."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..dataset.label_words import has_organ_name
from ..util.console import columns
from . import measures

Status = Literal["ok", "missed", "invented", "absent", "not_contoured"]
Row = TypeVar("Row")


@dataclass(frozen=True)
class Metric:
    """One row of the table.

    Attributes:
        kind: an ``overlap`` runs from 0 to 1, and is 0 for a missed or invented organ. A ``distance`` is in mm, better
            when lower, and the scan's diagonal for such an organ. An ``amount`` is computed for an empty mask too.
        form: how tables format it. Without one, it stands in the CSV files only.
        margin: the largest difference that a study takes for equivalent. Without one, studies cannot compare it.
        headline: whether it stands in the short summaries, and is compared by a study that names no metrics.
    """

    compute: Callable[[measures.Pair], float | None]
    name: str
    kind: Literal["overlap", "distance", "amount"]
    unit: str = ""
    form: str = ""
    margin: float | None = None
    headline: bool = False

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    @property
    def heading(self) -> str:
        return f"{self.title}, {self.unit}" if self.unit else self.title


def _row(*arguments: Any, **options: Any) -> Any:
    return field(default=None, metadata={"metric": Metric(*arguments, **options)})


@dataclass(frozen=True, kw_only=True)
class OrganScore:
    """One organ of one case. The fields are the columns of ``cases.csv``, in order; ``None`` is a blank cell.

    Attributes:
        status: ``missed`` if only the reference has the organ and ``invented`` if only the prediction has it.
            ``absent`` (from both) and ``not_contoured`` rows have no measures and stay out of every mean.
        tolerance_mm: this organ's tolerance, for surface Dice and added path length.
    """

    case: str
    label: int
    organ: str
    dice: float | None = _row(measures.dice, "Dice", "overlap", "", ".3f", 0.01, headline=True)
    hd95_mm: float | None = _row(measures.hd95, "HD95", "distance", "mm", ".1f", 1.0, headline=True)
    surface_dice: float | None = _row(measures.surface_dice, "surface Dice", "overlap", "", ".3f", 0.02, headline=True)
    hd95_pooled_mm: float | None = _row(measures.pooled_hd95, "pooled HD95", "distance", "mm", ".1f", 1.0)
    mean_distance_mm: float | None = _row(measures.mean_distance, "mean distance", "distance", "mm", ".2f", 0.25)
    reference_ml: float | None = _row(measures.reference_volume, "reference volume", "amount", "ml")
    prediction_ml: float | None = _row(measures.predicted_volume, "predicted volume", "amount", "ml")
    volume_error_ml: float | None = _row(measures.volume_error, "volume error", "amount", "ml")
    volume_error_percent: float | None = _row(measures.relative_volume_error, "volume error", "amount", "%", "+.1f")
    status: Status = "ok"
    added_path_mm: float | None = _row(measures.added_path, "added path length", "amount", "mm", ".0f")
    centroid_shift_mm: float | None = _row(measures.centroid_shift, "centroid shift", "distance", "mm", ".1f")
    tolerance_mm: float | None = None
    shared_dice: float | None = _row(measures.shared_dice, "Dice on shared slices", "overlap", "", ".3f")
    shared_hd95_mm: float | None = _row(measures.shared_hd95, "HD95 on shared slices", "distance", "mm", ".1f")
    cranial_error_mm: float | None = _row(measures.cranial_error, "cranial length error", "amount", "mm", "+z.1f")
    caudal_error_mm: float | None = _row(measures.caudal_error, "caudal length error", "amount", "mm", "+z.1f")
    hd_mm: float | None = _row(measures.largest_distance, "largest distance", "distance", "mm", ".1f", 2.0)
    stray_pieces: float | None = _row(measures.stray_pieces, "stray pieces", "amount", "", ".1f", 0.1)
    lesions: float | None = _row(measures.lesions, "lesions", "amount", "", ".1f")
    lesions_missed: float | None = _row(measures.missed_lesions, "missed lesions", "amount", "", ".1f", 0.1)
    lesions_false: float | None = _row(measures.false_lesions, "false lesions", "amount", "", ".1f", 0.1)
    lesion_f1: float | None = _row(measures.lesion_f1, "lesion-wise F1", "overlap", "", ".3f", 0.02)
    lesion_dice: float | None = _row(measures.lesion_dice, "lesion-wise Dice", "overlap", "", ".3f", 0.02)
    false_positive_ml: float | None = _row(
        measures.false_positive_volume, "false-positive volume", "amount", "ml", ".2f", 0.5
    )

    @property
    def scored(self) -> bool:
        return self.status not in ("absent", "not_contoured")


COLUMNS = tuple(column.name for column in fields(OrganScore))
METRICS: dict[str, Metric] = {
    column.name: column.metadata["metric"] for column in fields(OrganScore) if column.metadata
}
HEADLINE = {key: metric for key, metric in METRICS.items() if metric.headline}
MARGINS = {key: metric.margin for key, metric in METRICS.items() if metric.margin}
COUNTS = ("missed", "invented", "absent", "not_contoured")
#: The entries of a summary that short tables show, with their formats.
SHORT = {"n": "d", **{key: metric.form for key, metric in HEADLINE.items()}, "missed": "d", "invented": "d"}
#: The measures that reports give only for labels that come in pieces: counts, which they add up, and the others.
LESION_COUNTS = ("lesions", "lesions_missed", "lesions_false")
LESION_SCORES = ("lesion_f1", "lesion_dice", "false_positive_ml")


def is_score_table(path: Path) -> bool:
    """Whether a ``cases.csv`` is one of scores, and not a data set's."""
    with suppress(OSError), path.open("rb") as stream:
        start = stream.read(200).decode("utf-8-sig", "replace")
        return start.removeprefix("set,").startswith(",".join(COLUMNS[:6]))
    return False


def grouped(rows: Iterable[Row], field: str) -> dict[str, list[Row]]:
    """Scores or doses by ``"organ"`` or by ``"case"``, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, field)].append(row)
    return dict(groups)


def values(scores: Iterable[OrganScore], measure: str) -> list[float]:
    """One measure's values, without the blanks."""
    return [value for score in scores if (value := getattr(score, measure)) is not None]


def summarise(scores: Sequence[OrganScore]) -> dict[str, dict[str, float | int | None]]:
    """For each organ: ``n`` scored cases, the ``COUNTS``, and the mean, ``_sd`` and ``_median`` of the ``METRICS``.

    The result is fit for JSON and names no case. What cannot be computed is ``None``.
    """
    summary = {}
    for organ, rows in grouped(scores, "organ").items():
        statuses: Counter[str] = Counter(row.status for row in rows)
        entry: dict[str, float | int | None] = {"n": sum(row.scored for row in rows)}
        entry |= {status: statuses[status] for status in COUNTS}
        for measure in METRICS:
            numbers = values(rows, measure)
            entry[measure] = statistics.fmean(numbers) if numbers else None
            entry[f"{measure}_sd"] = statistics.stdev(numbers) if len(numbers) > 1 else None
            entry[f"{measure}_median"] = statistics.median(numbers) if numbers else None
        summary[organ] = entry
    return summary


def lesion_totals(scores: Sequence[OrganScore]) -> dict[str, list[int]]:
    """The sums of the ``LESION_COUNTS``, for each label that comes in pieces.

    That is one whose reference has several in some case. With an organ's name, it must have them in half the cases,
    because drawn organs often have a crumb.
    """
    totals = {}
    for organ, rows in grouped(scores, "organ").items():
        in_pieces = [count > 1 for count in values(rows, "lesions")]
        if any(in_pieces) and (not has_organ_name(organ) or statistics.fmean(in_pieces) >= 0.5):
            totals[organ] = [int(sum(values(rows, key))) for key in LESION_COUNTS]
    return totals


def mean_over_organs(scores: Sequence[OrganScore], measure: str) -> float:
    """The mean over organs of the mean over cases, so a rare organ weighs as much as a common one; NaN if none."""
    by_organ = [values(rows, measure) for rows in grouped(scores, "organ").values()]
    means = [statistics.fmean(numbers) for numbers in by_organ if numbers]
    return statistics.fmean(means) if means else math.nan


def mean_dice(scores: Sequence[OrganScore]) -> float:
    return mean_over_organs(scores, "dice")


def figure(value: float | None, form: str) -> str:
    """A number in the format ``form``, or a dash for a blank."""
    return "-" if value is None or math.isnan(value) else format(value, form)


def summary_table(scores: Sequence[OrganScore]) -> str:
    """The main means as aligned text for the terminal."""
    headings = [f"{metric.name} {metric.unit}".strip() for metric in HEADLINE.values()]
    rows = [["organ", "n", *headings, "missed", "false positive"]]
    summary = summarise(scores)
    names = {organ: "".join(character if character.isprintable() else " " for character in organ) for organ in summary}
    for organ, entry in summary.items():
        rows.append([names[organ], *(figure(entry[key], form) for key, form in SHORT.items())])
    if len(rows) > 2:
        means = [figure(mean_over_organs(scores, key), SHORT[key]) for key in HEADLINE]
        totals = [str(sum(score.status == status for score in scores)) for status in COUNTS[:2]]
        rows.append(["mean", "", *means, *totals])
    by_lesion = [
        [names[organ], *map(str, counts), *(figure(summary[organ][key], METRICS[key].form) for key in LESION_SCORES)]
        for organ, counts in lesion_totals(scores).items()
    ]
    if not by_lesion:
        return columns(rows)
    headings = ["in pieces", "lesions", "missed", "false", "lesion F1", "lesion Dice", "false-positive ml"]
    return f"{columns(rows)}\n\n{columns([headings, *by_lesion])}"
