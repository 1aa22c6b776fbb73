"""The dry run: the matrix, and its time and disk space as measured on a few real steps of each arm."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.trained import plan_component
from ..errors import some
from ..planning.memory import memory_of
from ..transforms.cache import Cache
from ..transforms.prepare import prepare_image, prepare_label
from ..util.console import columns, progress
from ..util.files import digest
from .matrix import Matrix
from .recipes import ArmRecipe
from .runners import Workers
from .task import Task, read_stored

TRIAL_STEPS, TRIAL_CASES = 12, 2
#: A GPU takes a dozen steps from the patches that the loader has cut ahead, and so would seem never to wait for it.
GPU_TRIAL_STEPS = 100
#: What torch and MONAI take in a worker, its run and its loader.
_PROCESS_BYTES = 1.5 * 2**30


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


def run_bytes(matrices: Sequence[Matrix]) -> float:
    """About the most memory that one run takes on a CPU: for its processes, a step, and the largest scan's classes."""
    needs = [0]
    for matrix in matrices:
        surveyor = matrix.sources.test_data.surveyor
        voxels = max(math.prod(surveyor(case).shape) for case in matrix.patients.tested.cases.values())
        for recipe in {_trial_name(recipe): recipe for recipe in matrix.recipes.values()}.values():
            built = recipe.blueprint()
            plan, batch = built.plan, built.settings.batch_size * built.settings.slices
            step = memory_of(built.get("network_def"), plan, batch, built.settings, "cpu") or 0
            needs.append(step + 4 * voxels * (2 * plan.out_channels + plan.in_channels))
    return _PROCESS_BYTES + max(needs)


def describe(matrices: Sequence[Matrix], workers: Workers) -> str:
    """The matrices as text, with an estimate for the runs that are not done. Only the cache is written to."""
    lines, seconds, size = list[str](), 0.0, 0.0
    runs = [_runs(matrix) for matrix in matrices]
    at_once = min(len(workers.devices), sum(not (task.done or task.given) for tasks in runs for task in tasks))
    for matrix, tasks in zip(matrices, runs, strict=True):
        lines += [*_design(matrix, tasks), ""]
        if not (missing := [task for task in tasks if not (task.done or task.given)]):
            continue
        steps = TRIAL_STEPS if "cpu" in workers.devices else GPU_TRIAL_STEPS
        trials = _try_arms(matrix, workers, steps)
        lines += [f"Measured on up to {steps} steps and {TRIAL_CASES} training cases for each arm:"]
        lines += [_trial_table(trials, matrix.analysis.baseline), ""]
        preparing, cached = _preparation([matrix.recipes[task.home] for task in missing if not task.trained])
        seconds, size = seconds + preparing, size + cached
        for task in missing:
            trial = trials[_trial_name(matrix.recipes[task.home])]
            seconds += trial.run_seconds + (task.steps - task.steps_done) * trial.step_seconds
            seconds += len(task.test) * trial.case_seconds
            size += trial.run_bytes + len(task.test) * trial.case_bytes
        size += at_once * 3 * max(trial.run_bytes for trial in trials.values())  # checkpoints hold AdamW's state too
    if at_once:
        minutes, devices = seconds / at_once / 60, ", ".join(dict.fromkeys(workers.devices))
        duration = f"{math.ceil(minutes)} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
        space = f"{size / 1e9:,.1f} GB" if size > 1e9 else f"{size / 1e6:,.0f} MB"
        lines.append(f"About {duration} with {at_once} at a time on {devices}, and {space} with the cache.")
    return "\n".join(lines).strip()


def _runs(matrix: Matrix) -> list[Task]:
    """Those that are called for so far, those that wait for a length or a rate, and all that the pilot may need."""
    tasks = [*(cell.task for cell in matrix.cells), *(task for _, task in matrix.tasks.values())]
    tasks += [task for rates in matrix.search.tasks.values() for task in rates.values()]
    tasks += matrix.pilot.tasks.values() if matrix.pilot and matrix.waits else ()
    return list({task.folder: task for task in tasks}.values())


def _design(matrix: Matrix, tasks: Sequence[Task]) -> list[str]:
    study, looks = matrix.study, matrix.analysis.looks
    pretrainings, missing = sum(not task.test for task in tasks), sum(not task.done for task in tasks)
    lines = [f"{study.name or study.title}: tested on {matrix.patients.phrase}.", "", _matrix(matrix), ""]
    lines.append(f"{len(tasks)} runs, {pretrainings} of them pretrainings; {missing} still to do.")
    if looks:
        lines.append(f"Open comparisons then get more seeds, up to {looks[-1]}. Those are not counted here.")
    if matrix.waits:
        lines.append(f"A pilot chooses among {some(study.pilot_steps, 30)} steps. The longest is assumed here.")
    return [*lines, *matrix.notes, *matrix.earlier.notes()]


def _trial_table(trials: Mapping[str, Trial], baseline: str) -> str:
    size = trials.get(baseline, next(iter(trials.values()))).parameters
    rows = [["arm", "parameters", "against the baseline", "s per step", "s per test case", "peak MiB"]]
    for arm, trial in trials.items():
        memory = f"{trial.memory_mib:,.0f}" if trial.memory_mib else "-"
        figures = [f"{trial.step_seconds:.3f}", f"{trial.case_seconds:.1f}", memory]
        rows.append([arm, f"{trial.parameters:,}", f"{trial.parameters / size - 1:+.1%}", *figures])
    return columns(rows)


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


def _try_arms(matrix: Matrix, workers: Workers, steps: int) -> dict[str, Trial]:
    """Run each arm as the study would at its largest scale, but briefly, and tested on its own training cases."""
    scratch = sorted(
        (cell for cell in matrix.cells if not (cell.pretraining or cell.task.given)), key=lambda cell: cell.patients
    )
    whole = {cell.arm: cell.task for cell in scratch}
    for _, task in matrix.tasks.values():  # self-supervision has steps of its own
        if not task.given:
            whole.setdefault(_trial_name(matrix.recipes[task.home]), task)
    with tempfile.TemporaryDirectory() as folder, closing(Workers(workers.devices, workers.threads)) as own:
        tasks = {arm: _shortened(matrix, whole[arm], steps, Path(folder, str(at))) for at, arm in enumerate(whole)}
        list(progress(filter(None, own.run([*tasks.values()])), "trying each arm", total=len(tasks), unit="arm"))
        for arm, task in tasks.items():
            if not task.done:
                raise matrix.recipes[whole[arm].home].arm.entry.error(f"the arm {arm} failed its trial: {task.error}")
        return {arm: _measured(task, matrix.recipes[whole[arm].home]) for arm, task in tasks.items()}


def _trial_name(recipe: ArmRecipe) -> str:
    return recipe.arm.name + ", self-supervised" * (not recipe.data.labelled)


def _shortened(matrix: Matrix, whole: Task, steps: int, home: Path) -> Task:
    plan = plan_component(matrix.recipes[whole.home].blueprint().plan.to_dict())
    changes, cases = {**whole.changes, "plan": plan}, whole.training[:TRIAL_CASES]
    changes.pop("device", None)  # a cluster's login node has no GPU
    test = cases if whole.test else ()
    task = replace(whole, home=str(home), changes=changes, training=cases, test=test, outside={})
    task = replace(task, steps=min(steps, whole.steps), is_trial=True)
    task.write()
    return task


def _measured(task: Task, recipe: ArmRecipe) -> Trial:
    steps, result = read_stored(task.progress), read_stored(task.result)
    testing, cases = result.get("scan_seconds", 0), len(task.test) or 1
    return Trial(
        parameters=recipe.blueprint().parameters,
        step_seconds=steps["step_seconds"],
        case_seconds=testing / cases,
        run_seconds=max(result["seconds"] - testing - task.steps * steps["step_seconds"], 0),
        case_bytes=_bytes(task.folder) / cases,
        run_bytes=_bytes(task.model),
        memory_mib=steps["memory_mib"],
    )


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _preparation(recipes: Iterable[ArmRecipe]) -> tuple[float, float]:
    """The seconds and bytes of filling the cache, which runs with the same plan share."""
    needed: dict[Path, float] = {}
    distinct = {digest(one.arm.name, one.changes, [case.label for case in one.cases]): one for one in recipes}
    for recipe in distinct.values():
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
