"""The state of every run: ``runs.csv``, and its table on the page."""

import statistics
from collections import defaultdict
from pathlib import Path

from ...data.table import write_csv
from .fairness import COSTS, measured
from .measures import DICE
from .outcome import Run
from .results import Results
from .table import Cell, Table


def case_dice(run: Run) -> dict[str, float]:
    """Each case's mean Dice over its scored organs."""
    cases = defaultdict(list)
    for row in run.scores:
        if row.get("dice") is not None:
            cases[row["case"]].append(row["dice"])
    return {case: statistics.fmean(values) for case, values in cases.items()}


def write_runs(path: Path, results: Results) -> None:
    first = ("arm", "scale", "seed", "fold", "pretraining", "status", "patients", "steps", "minutes")
    last = ("hardware", "bundle", "error")
    rows = (
        [
            *(getattr(run, name) for name in first),
            "yes" if _counts(results, run) else "no",
            _dice(run),
            *(measured(run, name) for name in COSTS),
            *(getattr(run, name) for name in last),
        ]
        for run in results.outcome.runs
    )
    write_csv(path, [*first, "counted", "dice", *COSTS, *last], rows)


def run_table(results: Results) -> Table:
    rows = []
    for run in results.outcome.runs:
        done, dice = run.status == "done", _dice(run)
        note = "waits for other folds" if done and not _counts(results, run) else ""
        numbers = [str(run.steps), f"{run.minutes:.1f}", "−" if dice is None else DICE.text(dice)] if done else [""] * 3
        rows.append(
            [
                *map(Cell, (run.arm, run.scale, f"{run.seed}, fold {run.fold}" if run.fold else str(run.seed))),
                Cell(run.status, note, "bad" if run.status == "failed" else ""),
                *map(Cell, (str(run.patients), *numbers)),
            ]
        )
    return Table(["Arm", "Scale", "Seed", "Status", "Training patients", "Steps", "Minutes", "Dice"], rows, names=4)


def _counts(results: Results, run: Run) -> bool:
    return any(run is other for other in results.counted.get((run.arm, run.scale), ()))


def _dice(run: Run) -> float | None:
    return statistics.fmean(cases.values()) if (cases := case_dice(run)) else None
