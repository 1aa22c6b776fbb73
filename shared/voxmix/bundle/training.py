"""What ``train.json`` runs: the checks before the engines are built, and the run around them."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import nn

from .. import ranks
from ..console import say
from ..data.plan import Plan
from ..errors import VoxmixError
from ..infer import MeanCaseDice, ScanEvaluator
from ..infer.doubts import volume_ranges
from ..infer.locating import load_locator, save_locator
from ..metrics.case import OrganScore
from ..metrics.summary import mean_dice, summarise
from ..nets.cost import count_parameters
from ..nets.locator import Locator
from ..report.curve import draw_learning_curve
from ..train import Budget, Checkpoint
from ..train.attached import attached
from ..train.checkpoint import BEST, LAST, read_checkpoint
from ..train.failures import plain_failures
from ..train.locator import MIN_STEPS, train_locator, worth_locating
from . import folder, live
from .card import CURVE
from .catalog import LOCATOR
from .cohort import Cohort
from .guard import check_config
from .identity import blank_config, run_identity, same_config
from .record import Record
from .settings import Settings
from .trained import source_bundle, versions, write_bundle
from .validation import Validation


def check_run(settings: Settings, cases: Cohort, budget: Budget) -> None:
    """Refuse bad settings, a folder that is not ours and faulty data, before anything slow is built."""
    check_config("training")
    if settings.batch_size % ranks.count():
        raise VoxmixError(f"{ranks.count()} ranks cannot share a batch of {settings.batch_size}. Set --batch_size.")
    config = live.config()
    folder.check_target(settings.output_dir, source_bundle(settings, config["variant"]), settings.overwrite)
    blank = blank_config(config["variant"])
    for name in ("preprocessing", "inferer", "postprocessing"):
        if not same_config(config["validate"][name], blank["validate"][name]):
            say(f"warning: validate#{name} is changed. Make the same change in the trained bundle's inference.json.")
    if settings.keep_plan and not (config["trained"] or settings.pretrained):
        raise VoxmixError("--keep_plan needs a plan to keep. Pass --pretrained too, or train a trained bundle.")
    if config["trained"] and not settings.pretrained:
        say("note: this repeats the bundle's recipe from random weights. To start from its weights, pass --pretrained.")
    cases.surveyor.tick = budget.check_preparation
    own_list = config["train"]["dataset"]["data"] != blank["train"]["dataset"]["data"]
    if settings.dataset_dir or not own_list:
        (cases.require if own_list else cases.require_split)()


class TrainingRun:
    """Resumes or starts the trainer, validates on whole scans, and leaves a trained bundle in ``output_dir``."""

    def __init__(
        self,
        settings: Settings,
        cases: Cohort,
        plan: Plan,
        architecture: Mapping[str, Any],
        network: nn.Module,
        trainer: SupervisedTrainer,
        evaluator: ScanEvaluator,
        metric: MeanCaseDice,
    ) -> None:
        self.settings, self.cases, self.plan, self.architecture = settings, cases, plan, dict(architecture)
        self.network, self.trainer, self.evaluator, self.metric = network, trainer, evaluator, metric
        self.checkpoint: Checkpoint = attached(trainer, "checkpoint")
        self.schedule, self.history, self.out = self.checkpoint.schedule, self.checkpoint.history, settings.output_dir

    def __call__(self) -> None:
        self.dataset = self.cases.dataset_of(self.trainer.data_loader.dataset.data)
        self.surveys = self.cases.surveyor.all(self.dataset.cases)
        if self.settings.keep_plan:
            self.cases.require_fit(self.dataset, self.plan)
        self.validation = Validation(self.evaluator, self.metric, self.schedule.budget, self.plan, self.surveys)
        identity = run_identity(self.settings, self.architecture, self.plan, self.dataset.cases, self.surveys)
        first = ranks.rank() == 0
        with folder.locked(self.out), plain_failures(self.out):
            # The first rank decides, so that the others need not see the folder.
            if ranks.gather(first and folder.is_finished(self.out, identity, self.settings.overwrite))[0]:
                say(f"{self.out}: this run has already finished. Pass --overwrite True to train it again.")
                return
            state = folder.resumable(self.out, identity, self.settings.overwrite) if first else None
            self._resume(ranks.gather(state)[0])
            del state  # it holds a second copy of the weights
            locator = ranks.gather(self._locator() if first else None)[0]
            if search := getattr(self.evaluator.inferer, "search", None):
                search.locator = locator
            if self.schedule.progress < 1:
                self._train(identity)
            self._choose_weights()
            scores = self.validation.run()
            if first:
                write_bundle(self.out, self.settings, self._record(identity, scores), self.network, locator)
                for name in (LAST, LOCATOR.name):
                    (self.checkpoint.folder / name).unlink(missing_ok=True)
        say(f"Trained for {self.trainer.state.iteration} steps. The bundle is {self.out}")
        if failure := self.validation.failure:
            raise VoxmixError(f"the bundle is written, but in its validation {failure}")

    def _resume(self, state: Mapping[str, Any] | None) -> None:
        if state:
            self.checkpoint.restore(state)
            self.trainer.data_loader.restart(state["step"])
            say(f"Resuming from step {state['step']}")

    def _locator(self) -> Locator | None:
        """The locator, which a fresh run trains first, in no more steps than its own and a tenth of its time."""
        path, settings, patches = self.checkpoint.folder / LOCATOR.name, self.settings, self.trainer.data_loader.dataset
        if self.trainer.state.iteration:
            return load_locator(path, self.plan) if path.is_file() else None
        path.unlink(missing_ok=True)
        steps = min(settings.locator_steps or 0, settings.max_steps or settings.epochs * settings.steps_per_epoch)
        if steps < MIN_STEPS or not worth_locating(self.plan, self.surveys):
            return None
        patches.prepare()
        locator = train_locator(
            [patches.cache.entry(case) for case in self.dataset.cases],
            self.plan,
            self.surveys,
            steps=steps,
            seed=settings.seed,
            device=self.trainer.state.device,
            seconds=self.schedule.budget.seconds / 10,
        )
        if locator:
            save_locator(path, locator)
        return locator and locator.cpu()

    def _train(self, identity: Mapping[str, Any]) -> None:
        patches, plan = self.trainer.data_loader.dataset, self.plan
        patches.prepare()
        if self.history.monitor.batches:
            self.history.monitor.dataset.prepare()
        say(
            f"Training {count_parameters(self.network):,} parameters on {len(patches)} cases, with "
            f"{self.validation.cases} held out; patches of {'×'.join(map(str, plan.patch_size))} at "
            f"{'×'.join(f'{side:.3g}' for side in plan.spacing)} mm, on {self.trainer.state.device}"
        )
        if self.settings.preset == "thesis" and self.trainer.state.device.type == "cpu":
            say("note: the thesis preset is meant for a GPU. --preset cpu learns in minutes.")
        self.schedule.budget.check_preparation()
        patches_a_step = patches.batch_size / ranks.count()
        self.schedule.reserve = lambda step_seconds: self.validation.reserve(step_seconds / patches_a_step)
        self.checkpoint.hurry = self.validation.cut_short
        self.validation.keep_to_budget()
        self.history.listeners.append(self._draw_now_and_then)
        self._drawn_at = time.monotonic()
        try:
            with self.checkpoint.active(identity), self.evaluator.add_event_handler(Events.COMPLETED, self._note_dice):
                self.trainer.run()
        finally:
            self.trainer.data_loader.restart(self.trainer.state.iteration)
            self.history.close()

    def _note_dice(self) -> None:
        if self.metric.scores:
            self.history.add("scan_dice", dice := mean_dice(self.metric.scores))
            say(f"Step {self.trainer.state.iteration}: Dice {dice:.3f} on whole held-out scans")

    def _draw_now_and_then(self) -> None:
        if time.monotonic() - self._drawn_at > 300:
            draw_learning_curve(self.out / folder.LOGS / CURVE.name, self.history.entries)
            self._drawn_at = time.monotonic()

    def _choose_weights(self) -> None:
        if self.settings.keep == "best":
            path = self.checkpoint.folder / BEST
            if best := ranks.gather(read_checkpoint(path) if ranks.rank() == 0 and path.is_file() else None)[0]:
                self.network.load_state_dict(best["network"])
                say(f"Keeping the weights of step {best['step']}, which had the best held-out Dice")
            else:
                say("note: no epoch was scored on held-out cases, so the last weights are kept.")

    def _record(self, identity: dict[str, Any], scores: list[OrganScore]) -> Record:
        spacings, device = [one.spacing for one in self.surveys], self.trainer.state.device
        threads = f"{torch.get_num_threads()} CPU thread{'s' * (torch.get_num_threads() > 1)}"
        one_rank = torch.cuda.get_device_name(device) if device.type == "cuda" else threads
        return Record(
            variant=identity["variant"],
            preset=self.settings.preset,
            plan=self.plan.to_dict(),
            architecture=self.architecture,
            parameters=count_parameters(self.network),
            identity=identity,
            scan_hashes=sorted({one.scan_hash for one in self.surveys} | self.cases.pretraining_hashes),
            data={
                "cases": len(self.surveys),
                "patients": len({case.patient for case in self.dataset.cases}),
                "held_out": self.validation.cases,
                "validated": len({score.case for score in scores}),
                "tolerance_mm": self.settings.tolerance_mm,
                "kept": self.settings.keep,
                "spacing_range": np.round([np.min(spacings, axis=0), np.max(spacings, axis=0)], 3).tolist(),
                "volume_range_ml": volume_ranges(self.surveys),
                "credit": self.dataset.description.credit,
            },
            steps=self.trainer.state.iteration,
            minutes=math.ceil(self.schedule.budget.spent() / 6) / 10,
            hardware=f"{ranks.count()} × {one_rank}" if ranks.count() > 1 else one_rank,
            history=self.history.entries,
            validation=summarise(scores),
            versions=versions(),
        )
