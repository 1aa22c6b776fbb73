"""Doing a study's tasks through the bundles' own configs. Doing one again takes up where it stopped.

Each task gets a process, so its memory and its crashes are its own. Where processes fork, torch is imported only once.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import matplotlib.figure  # noqa: F401
import torch
import torch._dynamo  # the optimisers import it on first use
from ignite.engine import Engine, Events
from monai.engines import IterationEvents

from ..bundle.catalog import WEIGHTS
from ..bundle.launch import open_workflow
from ..bundle.listing import bundle_cost
from ..bundle.record import read_record
from ..config.settings import PATHS, PREDICTION
from ..config.tree import literal
from ..config.workflow import Workflow
from ..dataset.cases import Case, item_name
from ..dataset.description import Description
from ..dataset.split import SPLITS, Fold, write_splits
from ..errors import Stopped, VoxmixError, root_cause, user_error
from ..inference.evaluation import MASKS, score_cases
from ..inference.folder import predict
from ..metrics.table import OrganScore, grouped
from ..planning.recipe import bind_recipe, open_cases, resolve
from ..planning.request import read_request
from ..scoring.scored import CasePair
from ..training.replay import WARM_UP_STEPS
from ..training.run import train
from ..transforms.plan import Plan
from ..util.outputs import locked
from ..zoo.networks import PRETRAINER
from .analysis.outcome import Analysis
from .given import score_given, with_shared_slices
from .task import Task, read_stored, write_stored


def work(orders: str | Path) -> None:
    """Leave the task's result, or its failure. What the run prints is dropped, because it names cases."""
    task, started = Task(**read_stored(Path(orders))), time.monotonic()
    sys.path += task.imports
    # The bundle's logging keeps this until the process ends.
    void = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
    with locked(Path(task.home)), redirect_stdout(void):
        try:
            with redirect_stderr(void):
                if not task.trained:
                    _train(task)
                if not task.result.is_file():
                    result = _test(task) if task.test else {}
                    write_stored(task.result, **result, scoring=task.scoring, seconds=time.monotonic() - started)
        except Exception as error:
            known, cause = user_error(error), root_cause(error)
            if not isinstance(known, Stopped):
                task.fail(str(known or f"{type(cause).__name__}: {cause}"), "" if known else traceback.format_exc())


class _Meter:
    """Keeps ``progress.json`` up to date: the step, the mean seconds that one takes, and the peak memory.

    A median would hide the wait for the loader, which falls on few steps. The steps that warm up count only while
    there are no others.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.written = task, 0.0

    def attach(self, engine: Engine) -> None:
        self.times = deque([time.monotonic()], maxlen=2000)
        engine.add_event_handler(IterationEvents.MODEL_COMPLETED, lambda: self.times.append(time.monotonic()))
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def _after_step(self, engine: Engine) -> None:
        self.step = engine.state.iteration
        if self.times[-1] - self.written > 5 or self.step > self.task.steps - 10:
            self.written = self.times[-1]
            first = min(WARM_UP_STEPS, len(self.times) - 2)
            seconds = (self.times[-1] - self.times[first]) / (len(self.times) - 1 - first)
            with suppress(VoxmixError):  # Windows does not replace a file while the study reads it
                write_stored(self.task.progress, step=self.step, step_seconds=seconds, memory_mib=_peak_mib())


class _EarlyEnd:
    """Shortens the schedule alone. With a smaller ``max_steps``, the preset ``auto`` would choose a smaller network."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def attach(self, engine: Engine) -> None:
        engine.state.schedule.max_steps = self.steps  # type: ignore[attr-defined]


def _peak_mib() -> float | None:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    try:
        import resource
    except ImportError:  # on Windows
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


def _open(kind: str, bundle: str | Path, task: Task, out: Path, changes: Mapping[str, Any]) -> Workflow:
    given = {name: literal(value) if name in PATHS else value for name, value in changes.items()}
    return open_workflow(bundle, kind, {**given, "dataset_dir": Path(task.dataset), "output_dir": out})


def _train(task: Task) -> None:
    if task.needs and not Path(task.changes["pretrained"], WEIGHTS).is_file():
        raise VoxmixError("its pretraining failed.")
    task.result.unlink(missing_ok=True)
    changes = {**task.changes, "fold": "all", "train#dataset#data": literal(task.training), "keep_old": task.keep_old}
    if task.bundle != PRETRAINER:
        changes.setdefault("set_aside", 0)  # a choice on a few cases would be one more source of noise
        if task.changes.get("search") in (None, "body", "exhaustive"):
            changes |= {"locator_steps": 0, "search": task.changes.get("search") or "exhaustive"}

    def plan_and_train(workflow: Workflow) -> None:
        asked = {name: getattr(task, name) for name in ("planned_on", "unlabelled_cases", "begun_by_0_5")}
        if any(asked.values()):
            request = replace(read_request(workflow.config), **asked)
            cases = open_cases(request)
            cases.use_cache()
            bind_recipe(workflow, resolve(request, cases))
        observers = [_Meter(task), _EarlyEnd(task.steps)] if task.is_trial else [_Meter(task)]
        train(workflow, observers=observers, may_be_idle=changes)  # the matrix has checked the arm's own

    _open("training", task.bundle, task, task.model, changes).run(plan_and_train)


def _test_by_name(task: Task, bundle: str | Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Score the masks of ``bundle``, or else the user's own, whose label values need not be the test cases'."""
    with tempfile.TemporaryDirectory(dir=task.folder) as predicted:
        if bundle:
            scans = [{"case": item["case"], "image": item["image"]} for item in task.test]
            changes = {name: value for name, value in settings.items() if name in PREDICTION}
            changes |= {"runtime": "torch", "precision": "float32"}  # so that all machines agree
            changes["dataset#data"] = literal(scans)
            _open("inference", bundle, task, Path(predicted), changes).run(predict)
        return {"scores": score_given(task, Path(predicted)), "flops": _flops(Path(bundle)) if bundle else None}


def _test(task: Task) -> dict[str, Any]:
    if task.given:
        return _test_by_name(task, task.bundle, task.changes)
    # The trained bundle holds the settings of its first test, so each is given anew. A locator's luck must not enter.
    prediction = {**task.prediction, "search": task.changes.get("search") or "exhaustive"}
    if task.outside:
        return _test_by_name(task, task.model, prediction) | {"prediction": prediction}
    changes = prediction | {name: task.changes.get(name) for name in ("repair", "cache_dir")}
    changes["tolerance_mm"] = task.changes.get("tolerance_mm", Analysis.tolerance_mm)
    changes |= {"validate#dataset#data": literal(task.test), "overwrite": True}
    evaluator = score_cases(_open("evaluation", task.model, task, task.folder, changes))
    training, test = (frozenset(map(item_name, items)) for items in (task.training, task.test))
    write_splits(task.folder / SPLITS, [Fold(training, test)])
    return {
        "scores": _rows(task, evaluator.case_scores.scores, Plan(**read_record(task.model).plan)),
        "prediction": prediction,
        "scan_seconds": evaluator.state.times["COMPLETED"],
        "flops": _flops(task.model),
    }


def _rows(task: Task, scores: Sequence[OrganScore], plan: Plan) -> list[dict[str, Any]]:
    if not task.tubular:
        return list(map(asdict, scores))
    rows, by_case, described = [], grouped(scores, "case"), Description(plan.labels, regions=plan.regions)
    for case in sorted(map(Case.from_item, task.test), key=lambda case: case.name):
        mask = task.folder / MASKS / f"{case.name}.nii.gz"
        placed = CasePair.of_case(mask, case, described, task.changes.get("repair")).read()
        rows += [with_shared_slices(asdict(score), placed, task.tubular) for score in by_case.get(case.name, ())]
    return rows


def _flops(model: Path) -> int | None:
    try:
        return bundle_cost(model)[1]
    except (RuntimeError, NotImplementedError):  # a network whose steps depend on the values that pass through it
        return None


def serve() -> None:
    """Do the task on each line of the input, and answer with its exit code. The input's end stops the running task."""
    # A library that prints must not be taken for an answer. On Windows, a process cannot start with an input that
    # another is waiting on.
    lines, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    orders, sender = multiprocessing.Pipe(duplex=False)

    def pass_on() -> None:  # Windows can wait for multiprocessing's pipes, but not for a file's descriptor
        for line in lines:
            sender.send(json.loads(line))
        sender.send(None)

    threading.Thread(target=pass_on, daemon=True).start()
    while path := orders.recv():
        stop, stopper = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.Process(target=_work_until, args=[path, stop])
        process.start()
        if orders in wait([process.sentinel, orders]):  # no task comes before the answer, so the study is gone
            stopper.send(None)
            process.join()
            return
        process.join()
        print(process.exitcode, file=answers)


def _work_until(orders: str, stop: Connection) -> None:
    """Training saves a checkpoint on SIGTERM. The process sends that to itself, since from outside Windows kills it."""

    def listen() -> None:
        with suppress(EOFError, OSError):
            stop.recv()
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    work(orders)


if __name__ == "__main__":
    serve()
