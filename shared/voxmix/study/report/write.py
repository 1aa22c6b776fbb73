"""Every file that a study's report consists of."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ...report.page import printable, write_page
from ...report.slices import organ_colours
from ...util.files import write_text
from ..analysis.compare import Comparison, compare_arms, marked, opponents, write_comparisons
from ..analysis.outcome import TUBULAR, WHOLE, Measure, Outcome, trusts_spacing
from ..analysis.results import MEAN, Results
from . import findings
from .ablation import ablation_table, write_ablation
from .drawing import as_svg, style, write_pdf
from .examples import ROLES, examples
from .fairness import fairness_table, unfair_pairs
from .figures import cost_figure, curve_figure, forest_figure, main_table, patients_figure, scale_figure, volume_figure
from .findings import choose_model
from .methods import methods_paragraph
from .summaries import (
    Marks,
    organ_table,
    pair_table,
    rate_table,
    run_table,
    scale_table,
    site_volumes,
    volume_table,
    write_runs,
    write_summary,
)
from .tables import Table

# All that any study can write. No file is named after a user's text, and no other file is ever removed.
_TABLES = (
    *(f"{measure.key}_{kind}" for measure in (*WHOLE, *TUBULAR) for kind in ("by_scale", "by_organ", "pairs")),
    *("ablation", "fairness", "volumes", "main", "learning_rates"),
)
_FIGURES = (
    *(f"{measure.key}_by_organ" for measure in WHOLE),
    *(f"contours_{role}" for role in ROLES),
    *("mean", "tubular", "cost", "learning_curves", "volumes", "forest", "patients"),
)


def write_study(out: Path, outcome: Outcome) -> list[str]:
    """Write a study's CSV files, ``tables/``, ``figures/`` and ``report.html``, however far it has come.

    Returns:
        The verdicts and their caveats, as sentences for the terminal.
    """
    results = Results(outcome)
    comparisons = compare_arms(results)
    results.write(out / "results.csv")
    write_comparisons(out / "comparisons.csv", results, comparisons)
    write_runs(out / "runs.csv", results)
    write_summary(out / "tables" / "summary.csv", results)

    marks = marked(results, comparisons)
    volumes = site_volumes(outcome) if trusts_spacing(outcome.analysis) else {}
    tables = _tables(results, comparisons, marks) | {"volumes": volume_table(volumes)}
    tables = {name: table for name, table in tables.items() if table.rows}
    with style():
        shown = list(examples(results)) if results.samples else []
        drawn = _figures(results, marks) | {f"contours_{example.role}": example.figure for example in shown}
        drawn["volumes"] = volume_figure(volumes) if volumes else None
        drawn |= {"forest": forest_figure(results, comparisons), "patients": patients_figure(results)}
        figures = {name: as_svg(figure) for name, figure in drawn.items() if figure}
        for name in _FIGURES:
            if figure := drawn.get(name):
                write_text(out / "figures" / f"{name}.svg", figures[name])
                write_pdf(out / "figures" / f"{name}.pdf", figure)
            for suffix in () if figure else ("svg", "pdf"):
                (out / "figures" / f"{name}.{suffix}").unlink(missing_ok=True)
    for name in _TABLES:
        for suffix, write in (("csv", Table.write_csv), ("tex", Table.write_latex)):
            if name in tables and (name, suffix) == ("ablation", "csv"):
                write_ablation(out / "tables" / "ablation.csv", results, comparisons)
            elif name in tables:
                write(tables[name], out / "tables" / f"{name}.{suffix}")
            else:
                (out / "tables" / f"{name}.{suffix}").unlink(missing_ok=True)
    write_text(out / "methods.txt", f"{printable(methods := methods_paragraph(results))}\n")

    sentences = {
        "standings": findings.by_scale(results, comparisons),
        "verdicts": findings.by_pair(comparisons),
        "sensitivity": findings.sensitivity(results, comparisons),
        "open_questions": findings.open_questions(results, comparisons),
        "caveats": findings.caveats(results, comparisons) + unfair_pairs(outcome, results.scales),
    }
    write_page(
        out / "report.html",
        "study.html",
        title=outcome.title,
        outcome=outcome,
        results=results,
        tables=tables,
        figures=figures,
        examples=shown,
        runs=run_table(results),
        colours=organ_colours(outcome.labels),
        others={arm: other for arm, other in opponents(results).items() if other != outcome.analysis.baseline},
        methods=methods,
        choice=(choice := choose_model(results, comparisons)),
        **sentences,
    )
    said = [sentence for group in sentences.values() for sentence in group]
    if choice and choice.command and comparisons:
        lead = "The provisional choice is" if choice.provisional else "The evidence favours"
        said.append(f"{lead} {choice.arm}. To share it: {choice.command}")
    return list(map(printable, said))


def _tables(results: Results, comparisons: Sequence[Comparison], marks: Marks) -> dict[str, Table]:
    tables = {
        "main": main_table(results),
        "learning_rates": rate_table(results),
        "ablation": ablation_table(results, comparisons),
        "fairness": fairness_table(results.outcome, results.arms, results.scales),
    }
    for measure in results.measures if results.samples else ():
        if measure in WHOLE:
            tables[f"{measure.key}_by_scale"] = scale_table(results, marks, measure)
        tables[f"{measure.key}_by_organ"] = organ_table(results, marks, measure)
        tables[f"{measure.key}_pairs"] = pair_table(results, comparisons, measure)
    return tables


def _figures(results: Results, marks: Marks) -> dict[str, Figure | None]:
    figures = {"learning_curves": curve_figure(results)}
    scored = {key[2:] for key in results.samples}
    means: dict[str, tuple[str, Measure]] = {}
    tubular: dict[str, tuple[str, Measure]] = {}
    for measure in results.measures:
        organs = [organ for organ in results.organs_of(measure) if (organ, measure.key) in scored]
        if measure in TUBULAR:
            tubular |= {f"{organ}: {measure.heading}": (organ, measure) for organ in organs}
        elif organs:
            means[measure.heading] = MEAN, measure
            if len(plots := {organ: (organ, measure) for organ in organs if organ != MEAN}) > 1:
                figures[f"{measure.key}_by_organ"] = scale_figure(results, marks, plots, measure.heading)
    if means:
        figures |= {"mean": scale_figure(results, marks, means, "Mean over organs"), "cost": cost_figure(results)}
    if tubular:
        figures["tubular"] = scale_figure(results, marks, tubular)
    return figures
