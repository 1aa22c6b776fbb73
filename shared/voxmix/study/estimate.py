"""The dry run: the matrix, and its time and disk space as measured on a few real steps of each arm."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.trained import plan_component
from ..transforms.cache import Cache
from ..transforms.prepare import prepare_image, prepare_label
from ..util.console import columns, progress
from .matrix import Matrix
from .recipes import ArmRecipe
from .runners import run_locally
from .task import Task, read_stored

TRIAL_STEPS, TRIAL_CASES = 12, 2


@dataclass(frozen=True)
class Trial:
    """One arm's measurements. ``run_seconds`` and ``run_bytes`` are what a run costs whatever its length."""

    parameters: int
    step_seconds: float
    case_seconds: float
    run_seconds: float
    case_bytes: float
    run_bytes: int
    memory_mib: float | None


def describe(matrix: Matrix, devices: Sequence[str]) -> str:
    """The matrix as text, with an estimate for the runs that are not done. Only the cache is written to."""
    tasks = {cell.task.folder: cell.task for cell in matrix.cells} | {
        at: task for at, (_, task) in matrix.tasks.items()
    }
    missing = [task for task in tasks.values() if not task.done]
    lines = [f"{matrix.study.title}: tested on {matrix.patients.phrase}.", "", _matrix(matrix), ""]
    pretrainings = sum(not task.test for _, task in matrix.tasks.values())
    lines.append(f"{len(tasks)} runs, {pretrainings} of them pretrainings; {len(missing)} still to do.")
    if matrix.analysis.looks:
        lines.append(
            f"Open comparisons then get more seeds, up to {matrix.analysis.looks[-1]}. Those are not counted here."
        )
    lines += [*matrix.notes, *matrix.earlier.notes()]
    if not (missing := [task for task in missing if not task.given]):
        return "\n".join(lines)

    trials = _try_arms(matrix, devices)
    seconds, size = _preparation([matrix.recipes[task.home] for task in missing if not task.trained])
    for task in missing:
        trial = trials[_trial_name(matrix.recipes[task.home])]
        seconds += trial.run_seconds + (task.steps - task.steps_done) * trial.step_seconds
        seconds += len(task.test) * trial.case_seconds
        size += trial.run_bytes + len(task.test) * trial.case_bytes
    at_once = min(len(devices), len(missing))
    size += at_once * 3 * max(trial.run_bytes for trial in trials.values())  # checkpoints hold AdamW's state too
    baseline = trials.get(matrix.analysis.baseline, next(iter(trials.values()))).parameters
    rows = [["arm", "parameters", "against the baseline", "s per step", "s per test case", "peak MiB"]]
    for arm, trial in trials.items():
        memory = f"{trial.memory_mib:,.0f}" if trial.memory_mib else "-"
        figures = [f"{trial.step_seconds:.2f}", f"{trial.case_seconds:.1f}", memory]
        rows.append([arm, f"{trial.parameters:,}", f"{trial.parameters / baseline - 1:+.1%}", *figures])
    minutes = seconds / at_once / 60
    duration = f"{math.ceil(minutes)} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    total = f"About {duration} with {at_once} at a time on {', '.join(dict.fromkeys(devices))}"
    space = f"{size / 1e9:,.1f} GB" if size > 1e9 else f"{size / 1e6:,.0f} MB"
    measured = f"Measured on {TRIAL_STEPS} steps and {TRIAL_CASES} training cases for each arm:"
    return "\n".join([*lines, "", measured, columns(rows), "", f"{total}, and {space} with the cache."])


def _matrix(matrix: Matrix) -> str:
    scales, arms = list(matrix.study.scales), dict.fromkeys(cell.arm for cell in matrix.cells)
    runs = Counter((cell.arm, cell.scale) for cell in matrix.cells)
    done = Counter((cell.arm, cell.scale) for cell in matrix.cells if cell.task.done)
    sizes = [sorted({cell.patients for cell in matrix.cells if cell.scale == scale} - {0}) or [0] for scale in scales]
    rows = [
        ["scale", *scales],
        ["patients", *("–".join(map(str, sorted({counts[0], counts[-1]}))) for counts in sizes)],
    ]
    rows += [[arm, *(f"{done[arm, at]}/{runs[arm, at]}" if runs[arm, at] else "-" for at in scales)] for arm in arms]
    folds = f"; {len(matrix.patients.splits)} folds" * (len(matrix.patients.splits) > 1)
    seeds = ", ".join(dict.fromkeys(str(cell.seed) for cell in matrix.cells))
    return f"Runs done / planned (seeds {seeds}{folds}):\n{columns(rows)}"


def _try_arms(matrix: Matrix, devices: Sequence[str]) -> dict[str, Trial]:
    """Run each arm as the study would at its largest scale, but briefly, and tested on its own training cases."""
    scratch = sorted(
        (cell for cell in matrix.cells if not (cell.pretraining or cell.task.given)), key=lambda cell: cell.patients
    )
    whole = {cell.arm: cell.task for cell in scratch}
    for _, task in matrix.tasks.values():  # self-supervision has steps of its own
        if not task.given:
            whole.setdefault(_trial_name(matrix.recipes[task.home]), task)
    with tempfile.TemporaryDirectory() as folder:
        tasks = {arm: _shortened(matrix, task, Path(folder, str(at))) for at, (arm, task) in enumerate(whole.items())}
        with closing(run_locally(list(tasks.values()), devices)) as endings:
            list(progress(filter(None, endings), "trying each arm", total=len(tasks), unit="arm"))
        for arm, task in tasks.items():
            if not task.done:
                raise matrix.recipes[whole[arm].home].arm.entry.error(f"the arm {arm} failed its trial: {task.error}")
        return {arm: _measured(task, matrix.recipes[whole[arm].home]) for arm, task in tasks.items()}


def _trial_name(recipe: ArmRecipe) -> str:
    return recipe.arm.name + ", self-supervised" * (not recipe.data.labelled)


def _shortened(matrix: Matrix, whole: Task, home: Path) -> Task:
    plan = plan_component(matrix.recipes[whole.home].blueprint().plan.to_dict())
    changes, cases = {**whole.changes, "max_steps": TRIAL_STEPS, "plan": plan}, whole.training[:TRIAL_CASES]
    changes.pop("device", None)  # a cluster's login node has no GPU
    test = cases if whole.test else ()
    task = replace(whole, home=str(home), changes=changes, steps=TRIAL_STEPS, training=cases, test=test)
    task.write()
    return task


def _measured(task: Task, recipe: ArmRecipe) -> Trial:
    steps, result = read_stored(task.progress), read_stored(task.result)
    testing, cases = result.get("scan_seconds", 0), len(task.test) or 1
    return Trial(
        parameters=recipe.blueprint().parameters,
        step_seconds=steps["step_seconds"],
        case_seconds=testing / cases,
        run_seconds=max(result["seconds"] - testing - TRIAL_STEPS * steps["step_seconds"], 0),
        case_bytes=_bytes(task.folder) / cases,
        run_bytes=_bytes(task.model),
        memory_mib=steps["memory_mib"],
    )


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _preparation(recipes: Iterable[ArmRecipe]) -> tuple[float, float]:
    """The seconds and bytes of filling the cache, which runs with the same plan share."""
    needed: dict[Path, float] = {}
    for recipe in {id(recipe): recipe for recipe in recipes}.values():
        plan, surveyor = recipe.blueprint().plan, recipe.data.surveyor
        cache = Cache(recipe.data.cache_dir, plan, surveyor)
        needed |= {
            cache.entry(case).stem: cache.size(case) for case in recipe.cases if not cache.entry(case).complete()
        }
    if not needed:
        return 0, 0
    started, (scan, mask) = time.monotonic(), surveyor.read(recipe.cases[0])
    image, trace = prepare_image(scan, plan)
    prepare_label(mask, plan, trace, image.shape[1:])
    return len(needed) * (time.monotonic() - started), sum(needed.values())
