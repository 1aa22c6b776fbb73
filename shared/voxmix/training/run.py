"""What ``train.json`` runs, from top to bottom."""

import time
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..bundle.catalog import LOCATOR, read_config
from ..bundle.fingerprint import KEPT
from ..bundle.writing import write_bundle
from ..config.settings import PREDICTION
from ..config.workflow import Workflow
from ..dataset.split import SPLITS
from ..errors import VoxmixError, some
from ..nets.cost import count_parameters
from ..nets.hardware import tuned
from ..planning.cohort import Cohort
from ..planning.recipe import Recipe, bind_recipe, open_cases, resolve
from ..planning.request import Request, read_request
from ..util import ranks
from ..util.console import say
from .checkpoint import BEST, LAST, plain_failures, read_checkpoint
from .compiling import compiled
from .cross_validation import CrossValidation
from .dry_run import describe_run
from .history import tracked
from .initial_weights import build_seeded
from .preflight import check_cases, check_request, refuse_idle_settings
from .pretraining import Pretraining
from .replay import replayed
from .run_folder import RunFolder, holding
from .schedule import Budget
from .segmentation import Segmentation
from .task import TrainingTask

_SECONDS_BETWEEN_PICTURES = 300


def train(
    workflow: Workflow, cases: Cohort | None = None, observers: Sequence[Any] = (), may_be_idle: Collection[str] = ()
) -> None:
    """Start or resume the run that the config asks for, and leave a trained bundle in its ``output_dir``.

    Args:
        cases: the data set, if it has been checked already.
        observers: handlers for the trainer that are no part of the run's description.
        may_be_idle: settings that are not refused although they have no effect on this run.
    """
    request = read_request(workflow.config)
    if request.settings.fold == "each":
        cases = cases or open_cases(request)
        check_request(request, cases)
        return CrossValidation(request, cases, train).run()
    recipe = prepare_recipe(workflow, cases, may_be_idle)
    task = build_task(workflow, recipe)
    if recipe.settings.dry_run:
        return print(describe_run(recipe, task.network, task.trainer))

    folder, is_first_rank = RunFolder(recipe), ranks.rank() == 0
    with holding(folder.path), plain_failures(folder.path):
        # The first rank decides, so that the others need not see the folder.
        if ranks.gather(is_first_rank and folder.is_finished())[0]:
            return _say_finished(recipe)
        identity = folder.identity
        if state := ranks.from_first(folder.resumable() if is_first_rank else None):
            task.checkpoint.restore(state)
            task.trainer.data_loader.restart(state["step"])
            say(f"Resuming from step {state['step']}")
            identity = identity | ({KEPT: state["identity"][KEPT]} if state["identity"][KEPT] else {})
        if is_first_rank:
            _write_split(recipe)
        task.prepare()
        with tracked(task.trainer, task.evaluators, task.history, task.tracked_settings(identity)):
            if task.schedule.progress < 1:
                _run_trainer(task, identity, observers)
            if recipe.settings.keep == "best":
                _load_best_weights(task)
            result = task.finish()
            if is_first_rank:
                record = task.record(identity, result)
                values, weights = recipe.values | result.settings, task.network.state_dict()
                write_bundle(folder.path, workflow, values, record, weights, result.locator)
        for name in (LAST, LOCATOR.name) if is_first_rank else ():
            (task.checkpoint.folder / name).unlink(missing_ok=True)
    say(f"Trained for {task.trainer.state.iteration} steps. The bundle is {folder.path}")
    if result.failure:
        raise VoxmixError(f"the bundle is written, but in its validation {result.failure}")


def prepare_recipe(workflow: Workflow, cases: Cohort | None = None, may_be_idle: Collection[str] = ()) -> Recipe:
    """Check the request and the data, and resolve the recipe. The time limit runs from here."""
    request = read_request(workflow.config)
    earlier = workflow.get("recipe") if workflow.is_built("recipe") else None  # a program has asked for a part
    if not workflow.is_built("budget"):
        workflow.provide({"budget": Budget(request.settings.max_minutes)})
    cases = earlier.cases if earlier else cases or open_cases(request)
    check_request(request, cases)
    cases.surveyor.tick = workflow.get("budget").check_preparation
    check_cases(request, cases)
    recipe = earlier or bind_recipe(workflow, _as_begun(request, cases))
    if not RunFolder(recipe).holds_run:  # an earlier release may have begun it with such a setting
        cases.require_clear_table()
        refuse_idle_settings(recipe, request.given.keys() - {*may_be_idle})
    if recipe.settings.keep_plan and recipe.data:
        cases.require_fit(recipe.dataset, recipe.plan)
    return recipe


def _as_begun(request: Request, cases: Cohort) -> Recipe:
    """The request's recipe: today's, unless its folder holds the run that an earlier release planned for it."""
    recipe = resolve(request, cases)
    stored = ranks.from_first(RunFolder(recipe).stored_identity() if ranks.rank() == 0 else None)
    if not stored or RunFolder(recipe).is_same_request(stored):
        return recipe
    for as_then in (replace(request, begun_by_0_5=True), replace(request, begun_earlier=True)):
        if RunFolder(earlier := resolve(as_then, cases)).is_same_request(stored):
            return earlier
    return recipe


def build_task(workflow: Workflow, recipe: Recipe) -> TrainingTask:
    """Build the network from its seed, and then the engines."""
    build_seeded(recipe.settings, lambda: workflow.get("network_def"))
    return Pretraining(workflow, recipe) if recipe.request.family == "encoder" else Segmentation(workflow, recipe)


@contextmanager
def sped_up(task: TrainingTask) -> Iterator[None]:
    """The context in which the trainer's steps are quickest."""
    trainer = task.trainer
    quicker = compiled(task.network, trainer) if task.recipe.settings.compile else replayed(trainer, task.recipe)
    with tuned(tf32=not trainer.amp), quicker:
        yield


def _write_split(recipe: Recipe) -> None:
    if recipe.data and recipe.data == recipe.cases.training:
        recipe.cases.write_split(recipe.settings.output_dir)
    else:  # a data list of the user's own is its own record
        (recipe.settings.output_dir / SPLITS).unlink(missing_ok=True)


def _run_trainer(task: TrainingTask, identity: Mapping[str, Any], observers: Sequence[Any]) -> None:
    trainer, plan, device = task.trainer, task.recipe.plan, task.trainer.state.device
    task.patches.prepare()
    if task.history.monitor.batches:
        task.history.monitor.dataset.prepare()
    say(
        f"Training {count_parameters(task.network):,} parameters on {len(task.patches)} cases, with {task.held_out} "
        f"held out; {task.patches.patches_per_step} patches of {'×'.join(map(str, plan.patch_size))} at "
        f"{'×'.join(f'{side:.3g}' for side in plan.spacing)} mm, on {device}"
    )
    if task.recipe.settings.preset == "thesis" and device.type == "cpu":
        say("note: the thesis preset is meant for a GPU. --preset auto learns in minutes.")
    task.schedule.budget.check_preparation()
    drawn_at = time.monotonic()

    def draw_now_and_then() -> None:
        nonlocal drawn_at
        if time.monotonic() - drawn_at > _SECONDS_BETWEEN_PICTURES:
            task.draw()
            drawn_at = time.monotonic()

    task.history.listeners.append(draw_now_and_then)
    for observer in observers:
        observer.attach(trainer)
    try:
        with task.watching(), sped_up(task), task.checkpoint.active(identity), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.cuda.amp.GradScaler")  # MONAI's use of it; users cannot help it
            trainer.run()
    finally:
        trainer.data_loader.restart(trainer.state.iteration)
        task.history.close()


def _load_best_weights(task: TrainingTask) -> None:
    path = task.checkpoint.folder / BEST
    if best := ranks.from_first(read_checkpoint(path) if ranks.rank() == 0 and path.is_file() else None):
        task.network.load_state_dict(best["network"])
        say(f"Keeping the weights of step {best['step']}, which did best on held-out cases")
    else:
        say("note: no epoch was scored on held-out cases, so the last weights are kept.")


def _say_finished(recipe: Recipe) -> None:
    out, given = recipe.settings.output_dir, recipe.request.given
    say(f"{out}: this run has already finished. Pass --overwrite True to train it again.")
    stored = read_config(out, "inference") if ranks.rank() == 0 else given
    if other := [name for name in PREDICTION if name in given and stored[name] != given[name]]:
        say(f"warning: the bundle keeps its own {some(other)}. Give that to 'voxmix predict' instead.")
