"""Every file that a study's report consists of."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ... import __version__
from ...report.page import at_scales, counted, listed, printable, write_page
from ...report.slices import organ_colours
from ...scoring.pictures import view_of_pairs, write_viewer
from ...stats.matched import ENOUGH_FOLDS
from ...util.files import write_text
from ...util.outputs import replacing
from ...viewer.data import View
from ...viewer.pages import link
from ..analysis.findings import Findings
from ..analysis.outcome import DICE, TUBULAR, WHOLE, Measure, Outcome
from ..analysis.results import LEARNT_DICE, MEAN, Results
from . import figures, tables
from .ablation import ablation_table, write_ablation
from .drawing import save_figure, style
from .fairness import fairness_table, recipe_text, unfair_pairs

#: A report is written often, so its viewer reads about this many masks at most.
_MOST_MASKS = 400
#: The groups of sentences that the terminal shows too. Each is a macro of ``findings.html``.
_PRINTED = ("standings", "verdicts", "sensitivity", "open_questions", "caveats")
# What studies wrote before their folders had a manifest. No file is named after a user's text.
_TABLES = (
    *(f"{measure.key}_{kind}" for measure in (*WHOLE, *TUBULAR) for kind in ("by_scale", "by_organ", "pairs")),
    *("ablation", "fairness", "volumes", "main", "learning_rates"),
)
_FIGURES = (
    *(f"{measure.key}_by_organ" for measure in WHOLE),
    *(f"contours_{role}" for role in figures.ROLES),
    *("mean", "tubular", "cost", "learning_curves", "volumes", "forest", "patients"),
)


def write_study(out: Path, outcome: Outcome) -> list[str]:
    """Write a study's CSV files, ``tables/``, ``figures/`` and ``report.html``, however far it has come.

    Returns:
        The verdicts and their caveats, as sentences for the terminal.
    """
    with replacing(out, "study", earlier=lambda: _earlier_files(out)) as staged:
        return _write_files(staged, outcome)


def _earlier_files(out: Path) -> list[Path]:
    names = ["results.csv", "comparisons.csv", "runs.csv", "methods.txt", "report.html", "tables/summary.csv"]
    names += [f"tables/{name}{suffix}" for name in _TABLES for suffix in (".csv", ".tex")]
    names += [f"figures/{name}{suffix}" for name in _FIGURES for suffix in (".svg", ".pdf")]
    return [out / name for name in names if (out / name).is_file()]


def _write_files(out: Path, outcome: Outcome) -> list[str]:
    results = Results(outcome)
    findings = Findings(results)
    volumes = tables.site_volumes(outcome) if outcome.analysis.trusts_spacing else {}
    tables.write_results(out / "results.csv", results)
    tables.write_comparisons(out / "comparisons.csv", findings)
    tables.write_runs(out / "runs.csv", findings)
    with style():
        examples = list(figures.examples(results)) if results.samples else []
        drawn = _figures(findings) | {f"contours_{example.role}": example.figure for example in examples}
        drawn["volumes"] = figures.volume_figure(volumes) if volumes else None
        svgs = {name: save_figure(figure, out / "figures" / name) for name, figure in drawn.items() if figure}
    said, recipes = sentences(findings), recipe_text(results)
    write_text(out / "methods.txt", f"{printable(said['methods'][0])}\n\n{recipes}".strip() + "\n")
    write_page(
        out / "report.html",
        "study.html",
        title=outcome.title,
        outcome=outcome,
        results=results,
        findings=findings,
        tables=_write_tables(out / "tables", findings, tables.volume_table(volumes)),
        figures=svgs,
        examples=examples,
        cases=_write_viewer(out, results, [example.case for example in examples]) if examples else {},
        recipes=recipes,
        runs=tables.run_table(findings),
        colours=organ_colours(outcome.labels),
        fullest=at_scales([results.fullest_scale]) if len(results.scales) > 1 else "",
        **said,
    )
    printed, choice = [sentence for group in _PRINTED for sentence in said[group]], findings.choice
    if choice and choice.command and findings.comparisons:
        lead = "The provisional choice is" if choice.provisional else "The evidence favours"
        printed.append(f"{lead} {choice.arm}. To share it: {choice.command}")
    return list(map(printable, printed))


def _write_viewer(out: Path, results: Results, examples: Sequence[str]) -> dict[str, tuple[float, str]]:
    """Returns each case's Dice over the arms, and its link if the viewer has room for it. The worst comes first."""
    outcome, shown = results.outcome, figures.shown_runs(results)
    colours = organ_colours(outcome.labels.values())
    kept = {  # a tested run's masks may be deleted, to save space
        case: {arm: (run, dice) for arm, (run, dice) in arms.items() if run.masks and any(run.masks.glob("*"))}
        for case, arms in shown.items()
    }
    wanted = [case for case in dict.fromkeys([*examples[::-1], *reversed(shown)]) if kept[case]]
    wanted = wanted[: max(_MOST_MASKS // len(results.arms), 3)]

    def view_of(case: str) -> View:
        return view_of_pairs(case, figures.case_pairs(outcome, case, kept[case]), colours)

    viewed, cases = write_viewer(out, wanted, view_of, outcome.title), {}
    for case, arms in reversed(shown.items()):
        address = ""
        if case in viewed:
            rows = (row for run, _ in arms.values() for row in run.scores if row["case"] == case)
            worst = min((row for row in rows if row.get("dice") is not None), key=lambda row: row["dice"])
            address = link(case, worst["organ"])
        cases[case] = fmean(dice for _, dice in arms.values()), address
    return cases


def sentences(findings: Findings) -> dict[str, list[str]]:
    """What each macro of ``findings.html`` says, as plain text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("voxmix.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
    )
    environment.filters["distinct"] = lambda values: list(dict.fromkeys(values))
    environment.filters["general"] = "{:g}".format
    environment.filters["capitalised"] = lambda text: text[0].upper() + text[1:]
    unfair = unfair_pairs(findings.results)
    uneven = {(arm, other) for (other, _), arms in unfair.items() for arm in arms}
    names: dict[str, Any] = {"findings": findings, "results": findings.results, "unfair": unfair, "uneven": uneven}
    names |= {"at_scales": at_scales, "counted": counted, "listed": listed, "Counter": Counter, "isinf": math.isinf}
    names |= {"DICE": DICE, "LEARNT_DICE": LEARNT_DICE, "ENOUGH_FOLDS": ENOUGH_FOLDS, "version": __version__}
    macros = environment.get_template("findings.html").make_module(names)
    items = {group: getattr(macros, group)().split("<li>")[1:] for group in (*_PRINTED, "reasons", "methods")}
    return {group: [item.striptags() for item in items[group]] for group in items}


def _write_tables(folder: Path, findings: Findings, volumes: tables.Table) -> dict[str, tables.Table]:
    """Write the tables that have rows, and return them."""
    results = findings.results
    made = {
        "main": tables.main_table(results),
        "learning_rates": tables.rate_table(results),
        "ablation": ablation_table(findings),
        "fairness": fairness_table(results),
        "volumes": volumes,
    }
    for measure in results.measures if results.samples else ():
        if measure in WHOLE:
            made[f"{measure.key}_by_scale"] = tables.scale_table(findings, measure)
        made[f"{measure.key}_by_organ"] = tables.organ_table(findings, measure)
        made[f"{measure.key}_pairs"] = tables.pair_table(findings, measure)
    made = {name: table for name, table in made.items() if table.rows}
    for name, table in made.items():
        table.write_latex(folder / f"{name}.tex")
        if name == "ablation":
            write_ablation(folder / "ablation.csv", findings)
        else:
            table.write_csv(folder / f"{name}.csv")
    tables.write_summary(folder / "summary.csv", results)
    return made


def _figures(findings: Findings) -> dict[str, Figure | None]:
    results = findings.results
    drawn = {
        "learning_curves": figures.curve_figure(results),
        "forest": figures.forest_figure(findings),
        "patients": figures.patients_figure(results),
    }
    scored = {key[2:] for key in results.samples}
    means: dict[str, tuple[str, Measure]] = {}
    tubular: dict[str, tuple[str, Measure]] = {}
    for measure in results.measures:
        organs = [organ for organ in results.organs_of(measure) if (organ, measure.key) in scored]
        if measure in TUBULAR:
            tubular |= {f"{organ}: {measure.heading}": (organ, measure) for organ in organs}
        elif organs:
            means[measure.heading] = MEAN, measure
            plots = {organ: (organ, measure) for organ in organs if organ != MEAN}
            if len(plots) > 1:
                drawn[f"{measure.key}_by_organ"] = figures.scale_figure(findings, plots, measure.heading)
    if means:
        drawn["mean"] = figures.scale_figure(findings, means, "Mean over organs")
        drawn["cost"] = figures.cost_figure(results)
    if tubular:
        drawn["tubular"] = figures.scale_figure(findings, tubular)
    return drawn
