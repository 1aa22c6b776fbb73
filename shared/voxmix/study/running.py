"""A whole study: plan it, run what is missing, and report."""

from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy import special

from ..errors import VoxmixError
from ..migrate.runs import migrate_scoring
from ..report.page import counted
from ..stats.matched import ENOUGH_FOLDS, last_level
from ..stats.paired import POWER
from ..util.console import progress, say
from ..util.files import check_writable
from ..util.outputs import locked
from ..util.ranks import cores
from .analysis.compare import compare_on, seeds_wanted
from .analysis.outcome import DICE
from .analysis.results import Results
from .collect import collect
from .estimate import describe, run_bytes
from .matrix import Matrix
from .runners import MACHINE, Slurm, Workers, cpu_jobs, find_devices, planned_machine
from .spec import read_studies
from .task import Task, read_stored, write_stored

MARK = ".voxmix-study.json"
_WRITTEN = ("results.csv", "comparisons.csv", "runs.csv", "report.html", "methods.txt", "tables", "figures")
_BAR = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed} gone, {remaining} left{postfix}"
#: A study that needs more SDs than this will hardly find a component's effect.
_HOPELESS = 8


def run_study(
    file: str | Path,
    out: Path,
    *,
    dataset: Path | None = None,
    seeds: Sequence[int] | Mapping[str, int] | str | None = None,
    train: Mapping[str, Any] | None = None,
    runs: Path | None = None,
    devices: Sequence[str] = (),
    jobs: int | None = None,
    threads: int = 1,
    slurm: bool = False,
    dry_run: bool = False,
    report_only: bool = False,
    keep_old: bool = False,
    retrain: bool = False,
) -> None:
    """Run the study ``file`` into ``out``; the arguments are the flags of ``voxmix study``.

    Raises:
        VoxmixError: for a faulty file or faulty data, before any training; or, after the report, if a run failed.
    """
    studies, places = read_studies(file, dataset, seeds, train), find_devices(devices, 1 if jobs is None else jobs)
    if not 1 <= threads <= 256:
        raise VoxmixError(f"--threads is {threads}. Give the number of threads of a run on the CPU, from 1 to 256.")
    runs = runs or out / "runs"
    _check_folder(out, runs)
    cluster = Slurm(studies[0].entries.get("slurm"), runs / "slurm") if slurm else None
    machine = planned_machine(runs, places, cluster, keep=report_only)
    matrices = [Matrix(replace(study, machine=machine), runs, keep_old, retrain) for study in studies]
    is_planned = any("device" in recipe.changes for matrix in matrices for recipe in matrix.recipes.values())
    if is_planned and "memory_gb" in machine and not report_only:
        if "cpu" in places and not cluster:
            raise VoxmixError("the preset auto has other recipes for a CPU than for a GPU. Give --devices of one kind.")
        if "memory_gb" not in studies[0].train:
            say(f"note: every run is planned for {machine['memory_gb']:g} GB of a GPU. To change that, give memory_gb.")
    if jobs is None and places == ["cpu"] and cores() >= 2 * threads and not (cluster or report_only):
        places *= cpu_jobs(threads, run_bytes(matrices))
    workers = Workers(places, threads)
    for matrix in matrices:
        while dry_run and _add_runs(matrix, out):
            pass
    outlooks = [_named(matrix, sentence) for matrix in matrices for sentence in outlook(matrix)]
    if dry_run:
        return print("\n".join([describe(matrices, workers), *outlooks]))
    for sentence in outlooks:
        say(sentence)
    write_stored(out / MARK)
    busy = "another study is running in it. Wait for that, or pass --report_only."
    with nullcontext() if report_only else locked(out, busy=busy), closing(workers):
        if is_planned and not report_only:
            write_stored(runs / MACHINE, **machine)
        _run_missing(matrices, out, cluster or workers, report_only)
        _report(matrices, out)
    _require_success(matrices)


def _run_missing(matrices: Sequence[Matrix], out: Path, runner: Slurm | Workers, report_only: bool) -> None:
    tried: set[Path] = set()
    while True:
        missing = {task.folder: task for matrix in matrices for task in _missing(matrix, out, report_only, tried)}
        names = {at: _named(matrix, name) for matrix in matrices for at, (name, _) in matrix.tasks.items()}
        if missing or not tried:
            say(f"{len(names)} runs, of which {len(names) - len(missing)} are done.")
        if report_only or not (tasks := list(missing.values())):
            return
        if isinstance(runner, Workers) and {*runner.devices} == {"cpu"}:
            _mention_cores(min(len(runner.devices), len(tasks)), runner.threads)
        for task in tasks:
            task.write()
        _follow(names, tasks, runner.run(tasks))
        tried |= missing.keys()


def _mention_cores(jobs: int, threads: int) -> None:
    if (idle := cores() - jobs * threads) > max(jobs * threads, 2):
        say(f"note: {idle} cores stay idle. --threads {cores() // jobs} is faster, but gives slightly other weights.")


def _require_success(matrices: Sequence[Matrix]) -> None:
    """A rate whose run failed has only lost."""
    failed = []
    for matrix in matrices:
        lost = {task.folder for place in matrix.search.chosen() for task in matrix.search.tasks[place].values()}
        faults = [f"{name}: {task.error}" for at, (name, task) in matrix.tasks.items() if task.error and at not in lost]
        failed += [_named(matrix, fault) for fault in faults]
    if failed:
        total = sum(len(matrix.tasks) for matrix in matrices)
        raise VoxmixError(
            f"{len(failed)} of {total} runs failed; the same command tries them again. The first, {failed[0]}"
        )


def _named(matrix: Matrix, text: str) -> str:
    return f"{matrix.study.name}: {text}" if matrix.study.name else text


def outlook(matrix: Matrix) -> list[str]:
    """Sentences on the verdicts that the design allows, with a warning where some are out of reach."""
    analysis, arms = matrix.analysis, matrix.study.arms
    places = {(cell.arm, cell.scale) for cell in matrix.cells}
    family = [
        (arm, other)
        for arm, other in analysis.pairs
        for scale in matrix.study.scales
        if {(arm, scale), (other, scale)} <= places and analysis.is_primary(arm, other, scale)
    ]
    if not family:
        return []
    comparisons = len(family) * analysis.datasets
    level, warnings = analysis.alpha / comparisons, []
    patients = matrix.patients.tested.count(case for split in matrix.patients.splits for case in split.test)
    if 2.0 ** (1 - patients) > level:
        fewest = next(count for count in range(1, 99) if 2.0 ** (1 - count) <= level)
        warnings.append(
            f"warning: with {counted(patients, 'test patient')}, no arm can be shown to be better or worse. "
            f"A study of {counted(comparisons, 'comparison')} needs {fewest}. Test on more patients, or use folds."
        )
    if all(arm in arms and arms[arm].given for pair in family for arm in pair):
        return warnings
    if (pairs := len(matrix.study.seeds) * matrix.pairs_per_seed) < 2:
        warnings.append("warning: one seed without folds can reach no verdict. Write 'seeds: {max: 8}' or 'folds: 5'.")
        return warnings
    level = last_level(level, [count * matrix.pairs_per_seed for count in analysis.looks])
    freedom = (matrix.pairs_per_seed if matrix.pairs_per_seed >= ENOUGH_FOLDS else pairs) - 1
    least = (special.stdtrit(freedom, 1 - level / 2) + special.stdtrit(freedom, POWER)) / pairs**0.5
    reach = (
        f"{'up to ' * bool(analysis.looks)}{pairs} runs of each arm, a verdict needs a difference of about "
        f"{least:,.1f} times the SD of the difference between two paired runs. "
        f"If that SD is 0.005 Dice, this is {least * 0.005:.2g}; the spread between patients adds to it."
    )
    if least > _HOPELESS:
        return [*warnings, f"warning: with {reach} Add seeds or folds, or name fewer 'primary' comparisons."]
    return warnings or [f"With {reach}"]


def _missing(matrix: Matrix, out: Path, report_only: bool, tried: Collection[Path]) -> list[Task]:
    """The next runs to do. They follow from the finished ones alone, so an interrupted study takes the same course."""
    while True:
        _outdate_scores(matrix, report_only)
        missing = [task for folder, (_, task) in matrix.tasks.items() if not (task.done or folder in tried)]
        if (missing and not report_only) or not _add_runs(matrix, out):
            break
    if not report_only:
        matrix.earlier.write([Path(task.home) for _, task in matrix.tasks.values()])
    return missing


def _add_runs(matrix: Matrix, out: Path) -> bool:
    """Add the runs that the pilot or the rates call for, or else a seed for open comparisons. True if any is new."""
    if not all(task.done or task.error for _, task in matrix.tasks.values()):
        return False
    if matrix.grow({}):
        return True
    if not matrix.analysis.looks:
        return False
    outcome = replace(collect(matrix, out), analysis=replace(matrix.analysis, metrics=(DICE.key,), tubular=()))
    return matrix.grow(seeds_wanted(matrix.analysis, list(compare_on(Results(outcome))), outcome.runs))


def _outdate_scores(matrix: Matrix, report_only: bool) -> None:
    """All arms must be scored alike, so weights that were tested by other code or settings are tested again.

    A study that an earlier release finished and that gains no run keeps its scores.
    """
    tasks = [task for _, task in matrix.tasks.values() if task.test]
    scored = {
        task.result: migrate_scoring(read_stored(task.result).get("scoring"), task.scoring)
        for task in tasks
        if task.done
    }
    fingerprinted = len(scored) < len(tasks) or any(scored.values())
    stale = [
        task
        for task in tasks
        if task.done and ((fingerprinted and scored[task.result] != task.scoring) or _lacks_a_metric(task, matrix))
    ]
    if stale and report_only:
        note = "Some runs were tested before a change in the code or settings of prediction."
        if note not in matrix.notes:
            matrix.notes.append(note)
    elif (bare := sum(not task.trained for task in stale)) and not matrix.earlier.retrain:
        raise VoxmixError(
            f"{matrix.runs}: prediction or scoring has changed, but {bare} run(s) have no weights left to test again. "
            "Pass --report_only to keep their scores, or --retrain."
        )
    elif stale:
        say(f"note: prediction or scoring has changed, so {len(stale)} trained run(s) are tested again.")
        for task in stale:
            task.result.unlink()


def _lacks_a_metric(task: Task, matrix: Matrix) -> bool:
    """Whether the study compares a measure that the release which tested this run did not have."""
    return any(key not in row for row in read_stored(task.result)["scores"] for key in matrix.analysis.metrics)


def _check_folder(out: Path, runs: Path) -> None:
    check_writable(out)
    check_writable(runs)
    read_stored(out / MARK)
    taken = [name for name in _WRITTEN if (out / name).exists()]
    if taken and not (out / MARK).is_file():
        raise VoxmixError(f"{out}: is not a study's folder, and its {taken[0]} would be replaced. Choose a new folder.")


def _follow(names: Mapping[Path, str], tasks: Sequence[Task], endings: Generator[Task | None, None, None]) -> None:
    ended: set[Path] = set()

    def steps() -> int:
        return sum(task.steps if task.folder in ended else task.steps_done for task in tasks)

    total = sum(task.steps for task in tasks) or 1
    with closing(endings), progress(None, "study", total=total, initial=steps(), bar_format=_BAR, smoothing=0) as bar:
        for task in endings:
            if task:
                ended.add(task.folder)
                say(f"{len(ended)}/{len(tasks)}  {names[task.folder]}: {_ending(task)}")
            bar.update(steps() - bar.n)


def _ending(task: Task) -> str:
    if not task.done:
        return f"failed: {task.error}"
    return "done" if (dice := task.dice) is None else f"Dice {dice:.3f}"


def _report(matrices: Sequence[Matrix], out: Path) -> None:
    from .report.overview import DATASETS, write_overview
    from .report.write import write_study

    say("Writing the report")
    outcomes, lines = {}, []
    for matrix in matrices:
        folder = out / DATASETS / matrix.study.name if matrix.study.name else out
        outcomes[matrix.study.name] = outcome = collect(matrix, folder)
        lines += [_named(matrix, line) for line in write_study(folder, outcome)]
    if matrices[0].study.name:
        lines += write_overview(out, matrices[0].study.title, outcomes)
    print("\n".join([*lines, f"Report: {out / 'report.html'}"]))
