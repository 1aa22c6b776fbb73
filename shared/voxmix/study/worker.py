"""Doing a study's tasks through the bundles' own configs. Doing one again takes up where it stopped.

It imports torch once and forks for every task, so each run starts at once, and its memory and its crashes are its own.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import wait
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
from ..config.settings import PATHS, PREDICTION
from ..config.tree import literal
from ..config.workflow import Workflow
from ..dataset.cases import item_name, item_organs
from ..dataset.split import SPLITS, Fold, write_splits
from ..errors import Stopped, VoxmixError, root_cause, user_error
from ..image.io import on_grid, read_mask
from ..inference.evaluation import MASKS, score_cases
from ..inference.folder import predict
from ..metrics.case import SHARED_SLICES, score_shared_slices, without_ignored
from ..training.run import train
from ..util.outputs import locked
from ..zoo.networks import PRETRAINER
from .analysis.outcome import Analysis
from .given import score_given
from .task import Task, read_stored, write_stored


def work(orders: str | Path) -> None:
    """Leave the task's result, or its failure. What the run prints is dropped, because it names cases."""
    task, started = Task(**read_stored(Path(orders))), time.monotonic()
    sys.path += task.imports
    void = Path(os.devnull).open("w")  # noqa: SIM115  # the bundle's logging keeps it until the process ends
    with locked(Path(task.home)), redirect_stdout(void):
        try:
            with redirect_stderr(void):
                if not task.trained:
                    _train(task)
                if not task.result.is_file():
                    result = _test_given(task) if task.given else _test(task) if task.test else {}
                    _add_tubular(task, result.get("scores", ()))
                    write_stored(task.result, **result, scoring=task.scoring, seconds=time.monotonic() - started)
        except Exception as error:
            known, cause = user_error(error), root_cause(error)
            if not isinstance(known, Stopped):
                task.fail(str(known or f"{type(cause).__name__}: {cause}"), "" if known else traceback.format_exc())


class _Meter:
    """Keeps ``progress.json`` up to date: the step, the mean seconds that one takes, and the peak memory.

    A median would hide the wait for the loader, which falls on few steps. The first step, which warms up, counts only
    while it is the only one.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.written = task, 0.0

    def attach(self, engine: Engine) -> None:
        self.started, self.times = time.monotonic(), deque[float](maxlen=2000)
        engine.add_event_handler(IterationEvents.MODEL_COMPLETED, lambda: self.times.append(time.monotonic()))
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def _after_step(self, engine: Engine) -> None:
        self.step = engine.state.iteration
        if self.times[-1] - self.written > 5 or self.step > self.task.steps - 10:
            self.written = self.times[-1]
            since = self.times[0] if len(self.times) > 1 else self.started
            seconds = (self.times[-1] - since) / max(len(self.times) - 1, 1)
            write_stored(self.task.progress, step=self.step, step_seconds=seconds, memory_mib=_peak_mib())


def _peak_mib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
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
    workflow = _open("training", task.bundle, task, task.model, changes)
    workflow.run(partial(train, observers=[_Meter(task)], may_be_idle=changes))  # the matrix has checked the arm's own


def _test_given(task: Task) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=task.folder) as predicted:
        if task.bundle:
            scans = [{"case": item["case"], "image": item["image"]} for item in task.test]
            changes = {name: value for name, value in task.changes.items() if name in PREDICTION}
            changes |= {"runtime": "torch", "precision": "float32"}  # so that all machines agree
            changes["dataset#data"] = literal(scans)
            _open("inference", task.bundle, task, Path(predicted), changes).run(predict)
        return {
            "scores": score_given(task, Path(predicted)),
            "flops": _flops(Path(task.bundle)) if task.bundle else None,
        }


def _test(task: Task) -> dict[str, Any]:
    # The trained bundle holds the settings of its first test, so each is given anew.
    changes = {**task.prediction, **{name: task.changes.get(name) for name in ("repair", "cache_dir")}}
    changes["search"] = task.changes.get("search") or "exhaustive"  # a locator's luck must not enter unasked
    changes["tolerance_mm"] = task.changes.get("tolerance_mm", Analysis.tolerance_mm)
    changes |= {"validate#dataset#data": literal(task.test), "overwrite": True}
    evaluator = score_cases(_open("evaluation", task.model, task, task.folder, changes))
    training, test = (frozenset(map(item_name, items)) for items in (task.training, task.test))
    write_splits(task.folder / SPLITS, [Fold(training, test)])
    return {
        "scores": [asdict(score) for score in evaluator.case_scores.scores],
        "prediction": {name: changes[name] for name in PREDICTION},
        "scan_seconds": evaluator.state.times["COMPLETED"],
        "flops": _flops(task.model),
    }


def _add_tubular(task: Task, rows: Sequence[dict[str, Any]]) -> None:
    for item in task.test if task.tubular else ():
        path = task.folder / MASKS / f"{item['case']}.nii.gz"
        mask, label = read_mask(path), Path(item["label"])
        reference = on_grid(read_mask(label, item_organs(item)), mask, label, path, task.changes.get("repair"))
        mask, reference = without_ignored(mask, reference, item.get("ignore_label"))
        for row in (row for row in rows if row["case"] == item["case"]):
            tubular = row["organ"] in task.tubular and row["dice"] is not None
            row |= score_shared_slices(mask, reference, row["label"]) if tubular else dict.fromkeys(SHARED_SLICES)


def _flops(model: Path) -> int | None:
    try:
        return bundle_cost(model)[1]
    except (RuntimeError, NotImplementedError):  # a network whose steps depend on the values that pass through it
        return None


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # a library that prints must not be taken for an answer
    while line := sys.stdin.readline():
        process = multiprocessing.get_context("fork").Process(target=work, args=[json.loads(line)])
        process.start()
        if process.sentinel not in wait([process.sentinel, sys.stdin.fileno()]):
            process.terminate()  # the study is gone; training saves a checkpoint first
            process.join()
            return
        process.join()
        print(process.exitcode, file=answers)


if __name__ == "__main__":
    serve()
