"""The tables of scores, comparisons, volumes and runs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...report.page import counted
from ...stats.paired import Judgement
from ...util.csv_files import write_csv
from ..analysis.compare import Comparison, case_dice, flagged
from ..analysis.outcome import DICE, Measure, Outcome, Run
from ..analysis.results import MEAN, Results
from .fairness import COSTS, cost, finished, measured
from .tables import Cell, Table

Marks = Mapping[tuple[str, str, str, str], Judgement]

_SIGNS = {"better": "*", "worse": "*", "equivalent": "≈"}


def scale_table(results: Results, marks: Marks, measure: Measure) -> Table:
    """The mean over organs, with a row an arm and a column a scale."""
    rows = [
        [Cell(arm), *(_score(results, marks, arm, scale, MEAN, measure) for scale in results.scales)]
        for arm in results.arms
    ]
    return Table(["Arm", *results.scales], rows)


def organ_table(results: Results, marks: Marks, measure: Measure) -> Table:
    organs, rows = results.organs_of(measure), []
    for scale in results.scales:
        for arm in results.dice(scale):
            scores = [_score(results, marks, arm, scale, organ, measure) for organ in organs]
            missed, invented = (
                sum(results.faults[arm, scale, organ, status] for organ in organs if organ != MEAN)
                for status in ("missed", "invented")
            )
            rows.append([Cell(scale), Cell(arm), *scores, Cell(f"{missed} / {invented}")])
    return Table(["Scale", "Arm", *organs, "Missed / false positive"], rows, names=2)


def pair_table(results: Results, comparisons: Sequence[Comparison], measure: Measure) -> Table:
    """Each pair at each scale: on the mean over organs, or for a tubular metric on each such organ."""
    whole, rows = MEAN in results.organs_of(measure), []
    for each in comparisons:
        if each.measure != measure or (whole and each.organ != MEAN):
            continue
        found, judged = each.found, each.judged
        own, base = (
            cost(finished(results.outcome, arm, [each.scale]), "parameters") for arm in (each.arm, each.baseline)
        )
        low, high = measure.ends(found.interval)
        rows.append(
            [
                *map(Cell, (each.arm, each.baseline, each.scale, *([] if whole else [each.organ]))),
                Cell(
                    judged.verdict,
                    "; ".join(filter(None, [judged.reason, "exploratory" * (not each.primary)])),
                    f"verdict {judged.verdict}",
                ),
                *(Cell(measure.text(mean), value=mean) for mean in found.means),
                Cell(measure.text(found.difference, "+"), value=found.difference),
                Cell(f"[{low}, {high}]" if found.n > 1 else "−"),
                *map(_probability, (judged.p_holm, judged.p_joint_holm)),
                Cell(measure.text(found.noise_floor)),
                Cell(measure.text(judged.detectable if measure.distance or judged.detectable < 1 else math.nan)),
                Cell(f"{own / base:.2f}×", value=own / base) if own and base else Cell("−"),
            ]
        )
    names = ["Arm", "Against", "Scale", *([] if whole else ["Organ"]), "Verdict"]
    figures = ["Arm's score", "Other's score", "Difference", "95% interval", "p, patients", "p, runs"]
    return Table(
        [*names, *figures, "SD between seeds", "Minimum detectable", "Parameter ratio"], rows, names=len(names)
    )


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


def write_summary(path: Path, results: Results) -> None:
    """Write the numbers behind the tables and the line plots."""
    rows = []
    for (arm, scale, organ, metric), sample in results.samples.items():
        numbers = [None if math.isnan(x) else x for x in (sample.mean, sample.sd, sample.median, *sample.interval)]
        faults = [results.faults[arm, scale, organ, status] for status in ("missed", "invented")]
        rows.append([arm, scale, organ, metric, sample.n, len(sample.seed_means), *numbers, *faults])
    columns = ["arm", "scale", "organ", "metric", "n", "seeds", "mean", "sd", "median", "ci_low", "ci_high"]
    write_csv(path, [*columns, "missed", "invented"], rows)


def _score(results: Results, marks: Marks, arm: str, scale: str, organ: str, measure: Measure) -> Cell:
    key = arm, scale, organ, measure.key
    if not (sample := results.samples.get(key)):
        states = {run.status for run in results.outcome.runs if (run.arm, run.scale) == (arm, scale)}
        if (arm, scale) in results.counted or not states:
            return Cell("−")
        return Cell("failed", style="bad") if "failed" in states else Cell("pending", style="gap")
    text = measure.text(sample.mean) + (f" ± {measure.text(sample.sd)}" if sample.n > 1 else "")
    note = measure.text(sample.median) + ("; not learnt" if results.unlearnt_seeds(arm, scale, organ) else "")
    if lacking := results.lacking[arm, scale]:
        note += f"; lacks {counted(lacking, 'seed')}"
    if not (judged := marks.get(key)):
        return Cell(text, note)
    sign = _SIGNS.get(judged.verdict, "†" if judged.p_holm < results.outcome.analysis.alpha else "")
    return Cell(text + sign, note, judged.verdict)


def _probability(p: float) -> Cell:
    return Cell("−") if math.isnan(p) else Cell("<0.001" if p < 0.001 else f"{p:.3f}", value=p)


__all__ = ["case_dice", "rate_table", "run_table", "write_runs"]


def write_runs(path: Path, results: Results) -> None:
    first = ("arm", "scale", "seed", "fold", "pretraining", "status", "patients", "steps", "minutes")
    last, flags = ("hardware", "bundle", "error", "run_seed"), flagged(results)
    rows = (
        [
            *(getattr(run, name) for name in first),
            "yes" if _counts(results, run) else "no",
            _dice(run),
            *(measured(run, name) for name in COSTS),
            *(getattr(run, name) for name in last),
            _flags(flags, run),
        ]
        for run in results.outcome.runs
    )
    write_csv(path, [*first, "counted", "dice", *COSTS, *last, "flags"], rows)


def run_table(results: Results) -> Table:
    rows, flags = [], flagged(results)
    for run in results.outcome.runs:
        done, dice = run.status == "done", _dice(run)
        note = "waits for other folds" if done and not _counts(results, run) else _flags(flags, run)
        numbers = [str(run.steps), f"{run.minutes:.1f}", "−" if dice is None else DICE.text(dice)] if done else [""] * 3
        rows.append(
            [
                *map(Cell, (run.arm, run.scale, f"{run.seed}, fold {run.fold}" if run.fold else str(run.seed))),
                Cell(run.status, note, "bad" if run.status == "failed" else ""),
                *map(Cell, (str(run.patients), *numbers)),
            ]
        )
    return Table(["Arm", "Scale", "Seed", "Status", "Training patients", "Steps", "Minutes", "Dice"], rows, names=4)


def rate_table(results: Results) -> Table:
    """The search of the learning rate, with a column for each rate."""
    trials = results.outcome.trials
    places: dict[tuple[str, str, str], list[Cell]] = {}
    for one in trials:
        text = "−" if one.dice is None else DICE.text(one.dice)
        cell = Cell(text, "chosen", "best") if one.chosen else Cell(text)
        places.setdefault((one.arm, one.scale, one.fold), []).append(cell)
    names = 2 + any(one.fold for one in trials)
    rows = [[*map(Cell, place[:names]), *cells] for place, cells in places.items()]
    return Table([*["Arm", "Scale", "Fold"][:names], *dict.fromkeys(f"{one.rate:g}" for one in trials)], rows, names)


def _flags(flags: Sequence[tuple[Run, str]], run: Run) -> str:
    return "; ".join(flag for other, flag in flags if other is run)


def _counts(results: Results, run: Run) -> bool:
    return any(run is other for other in results.counted.get((run.arm, run.scale), ()))


def _dice(run: Run) -> float | None:
    return statistics.fmean(cases.values()) if (cases := case_dice(run)) else None
