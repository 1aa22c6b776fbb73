"""The state of every run: ``runs.csv``, and its table on the page."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from ...data.table import write_csv
from .fairness import COSTS, measured
from .flags import case_dice, flagged
from .measures import DICE
from .outcome import Run
from .results import Results
from .table import Cell, Table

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
