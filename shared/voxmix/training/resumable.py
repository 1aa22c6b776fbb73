"""The course of any run in its folder: lock, resume, train, choose the weights, and record."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from monai.engines import SupervisedTrainer
from torch import nn

from ..bundle.catalog import LOCATOR
from ..bundle.settings import Settings
from ..bundle.table import PREDICTION
from ..dataset.split import SPLITS
from ..errors import some
from ..nets.cost import count_parameters
from ..nets.hardware import tuned
from ..planning.cohort import Cohort
from ..store.fingerprint import KEPT, run_identity
from ..store.record import Record
from ..store.writing import versions
from ..transforms.plan import Plan
from ..util import ranks
from ..util.console import say
from ..util.files import read_json
from . import run_folder as folder
from .built import describe_built
from .checkpoint import BEST, LAST, Checkpoint, plain_failures, read_checkpoint
from .history import tracked
from .losses import for_any_batch
from .schedule import attached


class Run(ABC):
    """Calling it resumes or starts the trainer, and leaves a trained bundle in ``output_dir``."""

    def __init__(
        self,
        settings: Settings,
        cases: Cohort,
        plan: Plan,
        architecture: Mapping[str, Any],
        network: nn.Module,
        trainer: SupervisedTrainer,
    ) -> None:
        self.settings, self.cases, self.plan, self.architecture = settings, cases, plan, dict(architecture)
        self.network, self.trainer = network, trainer
        self.checkpoint: Checkpoint = attached(trainer, "checkpoint")
        self.schedule, self.history, self.out = self.checkpoint.schedule, self.checkpoint.history, settings.output_dir
        self.evaluators: list[Engine] = []
        self._loss = trainer.loss_function
        trainer.loss_function = for_any_batch(self._loss)
        if self.history.monitor.loss is self._loss:
            self.history.monitor.loss = trainer.loss_function

    @property
    @abstractmethod
    def held_out(self) -> int:
        """The number of held-out cases."""

    def _prepare(self) -> None:  # noqa: B027
        """Do what comes before the first step, or before the end if no step is left."""

    @abstractmethod
    def _training(self) -> AbstractContextManager[None]:
        """What holds while the trainer runs."""

    @abstractmethod
    def _draw(self) -> None:
        """Bring the pictures among the logs up to date."""

    @abstractmethod
    def _finish(self, identity: dict[str, Any]) -> None:
        """Validate, and write the bundle."""

    def __call__(self) -> None:
        self.dataset = self.cases.dataset_of(self.trainer.data_loader.dataset.data)
        self.surveys = self.cases.surveyor.all(self.dataset.cases)
        if self.settings.keep_plan:
            self.cases.require_fit(self.dataset, self.plan)
        settings, first = self.settings, ranks.rank() == 0
        self.identity = identity = run_identity(
            settings, self.architecture, self.plan, self.dataset.cases, self.surveys
        )
        rules = identity, settings.overwrite, settings.keep_old
        with folder.locked(self.out), plain_failures(self.out):
            # The first rank decides, so that the others need not see the folder.
            if ranks.gather(first and folder.is_finished(self.out, *rules))[0]:
                return self._say_finished()
            self._resume(ranks.from_first(folder.resumable(self.out, *rules) if first else None))
            if first and self.trainer.data_loader.dataset.data == self.cases.training:
                self.cases.write_split(self.out)
            elif first:  # a data list of the user's own is its own record
                (self.out / SPLITS).unlink(missing_ok=True)
            self._prepare()
            with tracked(self.trainer, self.evaluators, self.history, self._tracked_settings()):
                if self.schedule.progress < 1:
                    self._train(identity)
                self._choose_weights()
                self._finish(identity)
            for name in (LAST, LOCATOR.name) if first else ():
                (self.checkpoint.folder / name).unlink(missing_ok=True)
        say(f"Trained for {self.trainer.state.iteration} steps. The bundle is {self.out}")

    def _say_finished(self) -> None:
        say(f"{self.out}: this run has already finished. Pass --overwrite True to train it again.")
        stored = read_json(self.out / "configs" / "inference.json") if ranks.rank() == 0 else {}
        if other := [
            name for name in PREDICTION if stored.get(name) != self.settings.given.get(name, stored.get(name))
        ]:
            say(f"warning: the bundle keeps its own {some(other)}. Give that to 'voxmix predict' instead.")

    def _tracked_settings(self) -> dict[str, Any]:
        values = {name: value for name, value in self.identity.items() if not name.startswith("the ")}
        return values | {"preset": self.settings.preset} | self._built()

    def _built(self) -> dict[str, Any]:
        return describe_built(self.settings, self.trainer, self._loss)

    def _resume(self, state: Mapping[str, Any] | None) -> None:
        if state:
            self.checkpoint.restore(state)
            self.trainer.data_loader.restart(state["step"])
            say(f"Resuming from step {state['step']}")
            if kept := state["identity"].get(KEPT):
                self.identity[KEPT] = kept

    def _train(self, identity: Mapping[str, Any]) -> None:
        patches, plan = self.trainer.data_loader.dataset, self.plan
        patches.prepare()
        if self.history.monitor.batches:
            self.history.monitor.dataset.prepare()
        say(
            f"Training {count_parameters(self.network):,} parameters on {len(patches)} cases, with "
            f"{self.held_out} held out; {patches.patches_per_step} patches of {'×'.join(map(str, plan.patch_size))} at "
            f"{'×'.join(f'{side:.3g}' for side in plan.spacing)} mm, on {self.trainer.state.device}"
        )
        if self.settings.preset == "thesis" and self.trainer.state.device.type == "cpu":
            say("note: the thesis preset is meant for a GPU. --preset auto learns in minutes.")
        self.schedule.budget.check_preparation()
        self.history.listeners.append(self._draw_now_and_then)
        self._drawn_at = time.monotonic()
        for observer in self.settings.config.observers:
            observer.attach(self.trainer)
        try:
            with self._training(), self.checkpoint.active(identity), tuned(tf32=not self.trainer.amp):
                self.trainer.run()
        finally:
            self.trainer.data_loader.restart(self.trainer.state.iteration)
            self.history.close()

    def _draw_now_and_then(self) -> None:
        if time.monotonic() - self._drawn_at > 300:
            self._draw()
            self._drawn_at = time.monotonic()

    def _choose_weights(self) -> None:
        if self.settings.keep == "best":
            path = self.checkpoint.folder / BEST
            if best := ranks.from_first(read_checkpoint(path) if ranks.rank() == 0 and path.is_file() else None):
                self.network.load_state_dict(best["network"])
                say(f"Keeping the weights of step {best['step']}, which did best on held-out cases")
            else:
                say("note: no epoch was scored on held-out cases, so the last weights are kept.")

    def _record(self, identity: dict[str, Any], validation: dict[str, dict[str, Any]], **data: Any) -> Record:
        spacings, device = [one.spacing for one in self.surveys], self.trainer.state.device
        before = self.settings.pretraining if self.settings.next_round else None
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
                "held_out": self.held_out,
                **({"given_split": True} if self.settings.splits else {}),
                "kept": self.settings.keep,
                "spacing_range": np.round([np.min(spacings, axis=0), np.max(spacings, axis=0)], 3).tolist(),
                "credit": self.dataset.description.credit or (before.data["credit"] if before else {}),
                **data,
            },
            steps=self.trainer.state.iteration,
            minutes=math.ceil(self.schedule.budget.spent() / 6) / 10,
            hardware=f"{ranks.count()} × {one_rank}" if ranks.count() > 1 else one_rank,
            history=self.history.entries,
            validation=validation,
            versions=versions(),
            built=self._built(),
        )
