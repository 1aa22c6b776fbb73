"""The page of one set of scores."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data.regions import Regions
from ..metrics.summary import grouped, mean_dice, mean_over_organs, summarise, values
from ..metrics.table import HEADLINE, METRICS, OrganScore
from .overlay import organ_colours
from .page import write_page
from .spread import distance_scale, fraction_scale, strip


def write_score_page(
    path: Path,
    scores: Sequence[OrganScore],
    pictures: Mapping[str, Callable[[Mapping[int, str]], dict[str, Any]]],
    *,
    tolerance_mm: float,
    title: str,
    notes: Sequence[str],
    regions: Regions | None,
) -> None:
    """``pictures`` draws a case, given each label's colour. Only the best, median and worst case are drawn."""
    summary = summarise(scores)
    organs, cases = grouped(scores, "organ"), grouped(scores, "case")
    colours = organ_colours(rows[0].label for rows in organs.values())
    dice = {case: mean_dice(rows) for case, rows in cases.items() if any(row.scored for row in rows)}
    ranked = sorted(dice, key=dice.__getitem__)
    examples = [
        {"role": role, "case": case, **pictures[case]({r.label: colours[r.label] for r in cases[case] if r.scored})}
        for role, case in _examples([case for case in ranked if case in pictures]).items()
    ]
    scales = {
        measure: (distance_scale if metric.kind == "distance" else fraction_scale)(values(scores, measure))
        for measure, metric in HEADLINE.items()
    }
    own_tolerances = {row.organ: row.tolerance_mm for row in scores if row.tolerance_mm not in (None, tolerance_mm)}
    headings = {measure: metric.heading for measure, metric in HEADLINE.items()}
    headings["surface_dice"] += "" if own_tolerances else f" at {tolerance_mm:g} mm"
    write_page(
        path,
        "scores.html",
        title=title,
        notes=notes,
        regions=regions,
        tolerance_mm=tolerance_mm,
        own_tolerances=own_tolerances,
        headings=headings,
        metrics={measure: metric for measure, metric in METRICS.items() if metric.form},
        summary=summary,
        means={measure: mean_over_organs(scores, measure) for measure in scales},
        colours={organ: colours[rows[0].label] for organ, rows in organs.items()},
        scales=scales,
        strips={
            organ: {measure: strip(values(rows, measure), scale) for measure, scale in scales.items()}
            for organ, rows in organs.items()
            if summary[organ]["n"]
        },
        examples=examples,
        case_dice=dice,
        cases={case: {row.organ: row for row in cases[case]} for case in dict.fromkeys([*ranked, *cases])},
    )


def _examples(worst_first: Sequence[str]) -> dict[str, str]:
    if len(worst_first) < 2:
        return {"Case": worst_first[0]} if worst_first else {}
    median = {"Median": worst_first[len(worst_first) // 2]} if len(worst_first) > 2 else {}
    return {"Best": worst_first[-1], **median, "Worst": worst_first[0]}
