"""A study's tables of scores, comparisons, volumes and runs: on the page, as CSV and as LaTeX."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...metrics.case import SHARED_SLICES
from ...metrics.table import COLUMNS
from ...report.page import counted, printable
from ...util.files import write_csv, write_text
from ..analysis.compare import Comparison
from ..analysis.findings import Findings
from ..analysis.outcome import DICE, Measure, Outcome, Run
from ..analysis.results import MEAN, Results, Sample, cost, organ_name

#: Each field of ``Cost``: its heading, the divisor that gives that unit, and its format.
COSTS = {
    "parameters": ("Trainable parameters", 1, "{:,.0f}"),
    "flops": ("GFLOPs per patch", 1e9, "{:,.2f}"),
    "memory_mib": ("Peak MiB", 1, "{:,.0f}"),
    "step_seconds": ("Seconds per step", 1, "{:.3f}"),
}
_FAULTS = ("missed", "invented")
_SIGNS = {"better": "*", "worse": "*", "equivalent": "≈"}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # else part of the row's ending, or of a ligature
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "…": r"\dots{}"}
    | {"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "≈": r"$\approx$", "†": r"$\dagger$", "→": r"$\to$"}
)
#: Programs read the CSV files, so a heading that is reworded on the page keeps its first name there.
_IN_FILES = {
    "Trainable parameters": "Live parameters",
    "GFLOPs per patch": "GFLOPs a patch",
    "Seconds per step": "Seconds a step",
    "Missed / false positive": "Missed / invented",
    "SD between seeds": "Noise floor",
    "Minimum detectable": "Detectable",
    "p, runs": "p, seeds",
}


@dataclass(frozen=True)
class Cell:
    """``note`` stands beneath the text, or in brackets after it. ``value`` replaces both in the CSV."""

    text: str = ""
    note: str = ""
    style: str = ""
    value: float | None = None

    def __str__(self) -> str:
        if self.note.startswith("["):  # an interval brings its own brackets
            return f"{self.text} {self.note}"
        return f"{self.text} ({self.note})" if self.note else self.text


@dataclass(frozen=True)
class Table:
    """Its first ``names`` columns are text, and are aligned left.

    ``groups`` are headings above the columns', each with the number of columns that it spans.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    names: int = 1
    groups: Sequence[tuple[str, int]] = ()

    def write_csv(self, path: Path) -> None:
        rows = ([str(cell) if cell.value is None else cell.value for cell in row] for row in self.rows)
        write_csv(path, [_IN_FILES.get(name, name) for name in self.columns], rows)

    def write_latex(self, path: Path) -> None:
        """Write a ``tabular`` that needs the booktabs package."""
        rows: list[Sequence[Cell | str]] = [self.columns, *self.rows]
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in rows)
        if self.groups:
            spans = (rf"\multicolumn{{{n}}}{{c}}{{{printable(text).translate(_LATEX)}}}" for text, n in self.groups)
            head = " & ".join(spans) + " \\\\\n" + head
        start = rf"\begin{{tabular}}{{{'l' * self.names}{'r' * (len(self.columns) - self.names)}}}"
        lines = [start, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        write_text(path, "\n".join(lines) + "\n")


def _latex(cell: Cell | str) -> str:
    text = printable(str(cell)).translate(_LATEX)
    return rf"\textbf{{{text}}}" if isinstance(cell, Cell) and cell.style == "best" else text


def cost_in_units(runs: Sequence[Run], field: str) -> float | None:
    """The runs' median of a field of ``Cost``, in the unit of its heading."""
    median = cost(runs, field)
    return median and median / COSTS[field][1]


def number_cell(value: float | None, form: str) -> Cell:
    return Cell(form.format(value), value=value) if value else Cell("−")


def verdict_cell(comparison: Comparison, remark: str = "") -> Cell:
    return Cell(
        comparison.verdict, "; ".join(filter(None, [comparison.judged.reason, remark])), f"verdict {comparison.verdict}"
    )


def unscored_cell(status: str) -> Cell:
    """What stands for a score that is missing, where the runs have this status."""
    return {"failed": Cell(status, style="bad"), "pending": Cell(status, style="gap")}.get(status, Cell("−"))


def interval_text(comparison: Comparison) -> str:
    low, high = (comparison.measure.text(end, "+") for end in comparison.measure.possible(comparison.paired.interval))
    return f"[{low}, {high}]" if comparison.paired.n > 1 else ""


def main_table(results: Results) -> Table:
    """Each arm's mean ± SD over patients and its parameters, with the best of each scale in bold."""
    several, rows = len(results.scales) > 1, []
    for scale in results.scales:
        for arm in results.dice(scale):
            row = [Cell(scale), Cell(arm)] if several else [Cell(arm)]
            row += [_main_cell(results, arm, scale, measure) for measure in results.whole]
            size = cost(results.counted[arm, scale])
            rows.append([*row, number_cell(size and round(size), "{:,}")])
    names = ["Training set", "Arm"] if several else ["Arm"]
    return Table([*names, *(measure.heading for measure in results.whole), "Parameters"], rows, len(names))


def _main_cell(results: Results, arm: str, scale: str, measure: Measure) -> Cell:
    samples = {other: results.samples.get((other, scale, MEAN, measure.key)) for other in results.dice(scale)}
    if not (sample := samples[arm]):
        return Cell("−")
    best = (max if measure.fraction else min)(other.mean for other in samples.values() if other)
    leads = len(samples) > 1 and measure.text(sample.mean) == measure.text(best)
    return Cell(_mean_and_sd(sample, measure), style="best" if leads else "")


def scale_table(findings: Findings, measure: Measure) -> Table:
    """The mean over organs, with a row for each arm and a column for each scale."""
    arms, scales = findings.results.arms, findings.results.scales
    rows = [[Cell(arm), *(score_cell(findings, arm, scale, MEAN, measure) for scale in scales)] for arm in arms]
    return Table(["Arm", *scales], rows)


def organ_table(findings: Findings, measure: Measure) -> Table:
    results = findings.results
    organs, rows = results.organs_of(measure), []
    for scale in results.scales:
        for arm in results.dice(scale):
            scores = [score_cell(findings, arm, scale, organ, measure) for organ in organs]
            missed, invented = (
                sum(results.faults[arm, scale, organ, fault] for organ in organs if organ != MEAN) for fault in _FAULTS
            )
            rows.append([Cell(scale), Cell(arm), *scores, Cell(f"{missed} / {invented}")])
    return Table(["Scale", "Arm", *organs, "Missed / false positive"], rows, names=2)


def score_cell(findings: Findings, arm: str, scale: str, organ: str, measure: Measure) -> Cell:
    results, key = findings.results, (arm, scale, organ, measure.key)
    if not (sample := results.samples.get(key)):
        return Cell("−") if (arm, scale) in results.counted else unscored_cell(results.status(arm, scale))
    note = measure.text(sample.median) + ("; not learnt" if results.unlearnt_seeds(arm, scale, organ) else "")
    if lacking := results.lacking[arm, scale]:
        note += f"; lacks {counted(lacking, 'seed')}"
    if not (judged := findings.marks.get(key)):
        return Cell(_mean_and_sd(sample, measure), note)
    sign = _SIGNS.get(judged.verdict, "†" if judged.p_holm < results.analysis.alpha else "")
    return Cell(_mean_and_sd(sample, measure) + sign, note, judged.verdict)


def _mean_and_sd(sample: Sample, measure: Measure) -> str:
    return measure.text(sample.mean) + (f" ± {measure.text(sample.sd)}" if sample.n > 1 else "")


def pair_table(findings: Findings, measure: Measure) -> Table:
    """Each pair at each scale: on the mean over organs, or for a tubular metric on each such organ."""
    whole, rows = measure in findings.results.whole, []
    for comparison in findings.comparisons:
        if comparison.measure != measure or (whole and comparison.organ != MEAN):
            continue
        paired, judged = comparison.paired, comparison.judged
        size, base = (cost(findings.results.runs(arm, comparison.scale)) for arm in comparison.pair)
        row = [
            *map(Cell, (*comparison.pair, comparison.scale, *([] if whole else [comparison.organ]))),
            verdict_cell(comparison, "" if comparison.primary else "exploratory"),
            *(Cell(measure.text(mean), value=mean) for mean in paired.means),
            Cell(measure.text(paired.difference, "+"), value=paired.difference),
            Cell(interval_text(comparison) or "−"),
            *map(_probability, (judged.p_holm, judged.p_joint_holm)),
            Cell(measure.text(paired.noise_floor)),
            Cell(measure.text(judged.detectable if not measure.fraction or judged.detectable < 1 else math.nan)),
            number_cell(size and base and size / base, "{:.2f}×"),
        ]
        rows.append(row)
    names = ["Arm", "Against", "Scale", *([] if whole else ["Organ"]), "Verdict"]
    scores = ["Arm's score", "Other's score", "Difference", "95% interval", "p, patients", "p, runs"]
    return Table([*names, *scores, "SD between seeds", "Minimum detectable", "Parameter ratio"], rows, len(names))


def _probability(p: float) -> Cell:
    return Cell("−") if math.isnan(p) else Cell("<0.001" if p < 0.001 else f"{p:.3f}", value=p)


def site_volumes(outcome: Outcome) -> dict[str, dict[str, list[float]]]:
    """The reference volumes in ml by organ and site, without the cases that lack the organ."""
    sites = sorted({subject.site for subject in outcome.subjects})
    volumes = {
        organ: {
            site or ("no site" if len(sites) > 1 else "all cases"): [
                ml for subject in outcome.subjects if subject.site == site and (ml := subject.volumes.get(organ))
            ]
            for site in sites
        }
        for organ in outcome.labels.values()
    }
    return {organ: by_site for organ, by_site in volumes.items() if any(by_site.values())}


def volume_table(volumes: Mapping[str, Mapping[str, Sequence[float]]]) -> Table:
    def cell(values: Sequence[float]) -> Cell:
        if not values:
            return Cell("−")
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return Cell(f"{statistics.fmean(values):.1f}{spread}", f"{statistics.median(values):.1f}; n = {len(values)}")

    rows = [[Cell(organ), *map(cell, by_site.values())] for organ, by_site in volumes.items()]
    return Table(["Organ", *next(iter(volumes.values()), {})], rows)


def rate_table(results: Results) -> Table:
    """The search of the learning rate, with a column for each rate."""
    trials = results.outcome.trials
    places: dict[tuple[str, str, str], list[Cell]] = {}
    for trial in trials:
        text = "−" if trial.dice is None else DICE.text(trial.dice)
        cell = Cell(text, "chosen", "best") if trial.chosen else Cell(text)
        places.setdefault((trial.arm, trial.scale, trial.fold), []).append(cell)
    names = 2 + any(trial.fold for trial in trials)
    rows = [[*map(Cell, place[:names]), *cells] for place, cells in places.items()]
    rates = dict.fromkeys(f"{trial.rate:g}" for trial in trials)
    return Table([*["Arm", "Scale", "Fold"][:names], *rates], rows, names)


def run_table(findings: Findings) -> Table:
    rows = []
    for run in findings.results.outcome.runs:
        done, dice = run.status == "done", run.dice
        note = "waits for other folds" if done and not _counts(findings.results, run) else _flags(findings, run)
        status = Cell(run.status, note, "bad" if run.status == "failed" else "")
        seed = f"{run.seed}, fold {run.fold}" if run.fold else str(run.seed)
        numbers = [str(run.steps), f"{run.minutes:.1f}", "−" if dice is None else DICE.text(dice)] if done else [""] * 3
        rows.append([Cell(run.arm), Cell(run.scale), Cell(seed), status, Cell(str(run.patients)), *map(Cell, numbers)])
    return Table(["Arm", "Scale", "Seed", "Status", "Training patients", "Steps", "Minutes", "Dice"], rows, names=4)


def _flags(findings: Findings, run: Run) -> str:
    return "; ".join(flag for flag, runs in findings.flagged.items() if any(other is run for other in runs))


def _counts(results: Results, run: Run) -> bool:
    return any(run is other for other in results.counted.get((run.arm, run.scale), ()))


def write_numbers(path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file in which NaN and infinity are blanks."""
    blanked = ([None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row] for row in rows)
    write_csv(path, columns, blanked)


def write_results(path: Path, results: Results) -> None:
    """Write every score that counts, with a row for each run, case and organ."""
    tubular = SHARED_SLICES if results.analysis.tubular else ()
    rest = [*(key for key in COLUMNS[3:] if key not in SHARED_SLICES), *tubular, "label", "patient", "site"]
    rows = (
        [*place, run.seed, row["case"], organ_name(row["organ"]), *map(row.get, rest), run.fold, run.pretraining]
        for place, runs in results.counted.items()
        for run in runs
        for row in run.scores
    )
    write_csv(path, ["arm", "scale", "seed", "case", "organ", *rest, "fold", "pretraining"], rows)


def write_summary(path: Path, results: Results) -> None:
    """Write the numbers behind the tables and the line plots."""
    rows = []
    for key, sample in results.samples.items():
        numbers = [sample.n, len(sample.seed_means), sample.mean, sample.sd, sample.median, *sample.interval]
        rows.append([*key, *numbers, *(results.faults[*key[:3], fault] for fault in _FAULTS)])
    columns = ["arm", "scale", "organ", "metric", "n", "seeds", "mean", "sd", "median", "ci_low", "ci_high"]
    write_numbers(path, [*columns, *_FAULTS], rows)


def write_comparisons(path: Path, findings: Findings) -> None:
    columns = (
        *("arm", "baseline", "scale", "organ", "metric", "n", "difference"),
        *("ci_low", "ci_high", "p", "p_holm", "arm_mean", "baseline_mean", "arm_seeds", "baseline_seeds"),
        *("seed_ci_low", "seed_ci_high", "p_seeds", "p_seeds_holm"),
        *("margin", "p_equivalent", "p_equivalent_holm", "noise_floor", "detectable", "reason", "verdict", "pairs"),
        *("p_joint", "p_joint_holm", "primary", "more_seeds", "more_patients"),
    )
    rows = []
    for comparison in findings.comparisons:
        measure, paired, judged = comparison.measure, comparison.paired, comparison.judged
        row = (
            *(*comparison.pair, comparison.scale, comparison.organ, measure.key, paired.n, paired.difference),
            *(*measure.possible(paired.interval), paired.p, judged.p_holm, *paired.means, *paired.seeds),
            *(*measure.possible(paired.seed_interval), paired.p_seeds, judged.p_seeds_holm),
            *(measure.margin(findings.results.analysis), judged.p_equivalent, judged.p_equivalent_holm),
            *(paired.noise_floor, judged.detectable, judged.reason, judged.verdict, paired.pairs),
            *(paired.p_joint, judged.p_joint_holm, "yes" if comparison.primary else "no"),
        )
        rows.append([*row, *(findings.to_settle(comparison) or (None, None))])
    write_numbers(path, columns, rows)


def write_runs(path: Path, findings: Findings) -> None:
    first = ("arm", "scale", "seed", "fold", "pretraining", "status", "patients", "steps", "minutes")
    last, rows = ("hardware", "bundle", "error", "run_seed"), []
    for run in findings.results.outcome.runs:
        row = [*(getattr(run, name) for name in first), "yes" if _counts(findings.results, run) else "no", run.dice]
        rows.append([*row, *map(run.measured, COSTS), *(getattr(run, name) for name in last), _flags(findings, run)])
    write_csv(path, [*first, "counted", "dice", *COSTS, *last, "flags"], rows)
