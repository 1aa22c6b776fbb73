"""What segmentation and self-supervised pretraining have in common: the built parts of a run, and its record."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from monai.engines import SupervisedTrainer

from ..bundle.record import Record
from ..bundle.writing import versions
from ..config.workflow import Workflow
from ..dataset.cases import Case
from ..errors import VoxmixError
from ..nets.cost import count_parameters
from ..planning.recipe import Recipe
from ..transforms.patches import PatchDataset
from ..transforms.plan import Plan
from ..util import ranks
from .checkpoint import Checkpoint
from .schedule import attached


@dataclass(frozen=True)
class Result:
    """What a task finds once its trainer has ended.

    Attributes:
        validation, data: for the record's fields of these names.
        settings: those of prediction that were chosen on the patients who were set aside.
        locator: the content of the locator's file, if there is one.
        failure: what went wrong with a held-out scan. It must not cost the user the trained weights.
        plan: the one to predict with, if training has added to the recipe's.
    """

    validation: dict[str, dict[str, Any]]
    data: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    locator: Mapping[str, Any] | None = None
    failure: VoxmixError | None = None
    plan: Plan | None = None


class TrainingTask(ABC):
    """The steps of a run that depend on what it learns. ``run.train`` calls them in the order in which they stand."""

    def __init__(self, workflow: Workflow, recipe: Recipe) -> None:
        self.workflow, self.recipe = workflow, recipe
        self.network: Any = workflow.get("network")
        self.trainer: SupervisedTrainer = workflow.get("train#trainer")
        self.patches: PatchDataset = self.trainer.data_loader.dataset
        self.checkpoint: Checkpoint = attached(self.trainer, "checkpoint")
        self.schedule, self.history = self.checkpoint.schedule, self.checkpoint.history
        self.evaluators: list[Engine] = []

    @property
    @abstractmethod
    def held_out(self) -> int:
        """The number of held-out cases."""

    @abstractmethod
    def prepare(self) -> None:
        """Do what comes before the first step. A run that has no step left does it too."""

    @abstractmethod
    def watching(self) -> AbstractContextManager[None]:
        """The context that the trainer runs in. It keeps back the time that :meth:`finish` will need."""

    @abstractmethod
    def draw(self) -> None:
        """Bring the pictures among the logs up to date."""

    @abstractmethod
    def finish(self) -> Result:
        """Validate the trained network."""

    def record(self, identity: dict[str, Any], result: Result) -> Record:
        recipe, settings, device = self.recipe, self.recipe.settings, self.trainer.state.device
        unlabelled = recipe.unlabelled_cohort.surveyor.all(list(recipe.unlabelled.values()))
        spacings = [survey.spacing for survey in (*recipe.surveys, *unlabelled)]
        labelled, pretrained = {survey.scan_hash for survey in recipe.surveys}, recipe.request.pretrained
        seen = labelled | recipe.cases.pretraining_hashes
        earlier = set(pretrained.data.get("unlabelled_hashes", ()) if pretrained else ())
        if pretrained and pretrained.self_supervised:
            earlier |= set(pretrained.scan_hashes)
        only_unlabelled = (recipe.unlabelled.keys() - seen) | (earlier - labelled)
        held_out = {recipe.cases.surveyor(Case.from_item(item)).scan_hash for item in recipe.cases.kept_from_training}
        earlier_round = recipe.request.pretrained if recipe.request.next_round else None
        threads = f"{torch.get_num_threads()} CPU thread{'s' * (torch.get_num_threads() > 1)}"
        one_rank = torch.cuda.get_device_name(device) if device.type == "cuda" else threads
        return Record(
            variant=identity["variant"],
            preset=settings.preset,
            plan=(result.plan or recipe.plan).to_dict(),
            architecture=dict(recipe.architecture),
            parameters=count_parameters(self.network),
            identity=identity,
            scan_hashes=sorted(seen | recipe.unlabelled.keys()),
            data={
                "cases": len(recipe.surveys),
                "patients": len({case.patient for case in recipe.dataset.cases}),
                "held_out": self.held_out,
                **({"given_split": True} if settings.splits else {}),
                "kept": settings.keep,
                "spacing_range": np.round([np.min(spacings, axis=0), np.max(spacings, axis=0)], 3).tolist(),
                "credit": recipe.dataset.description.credit or (earlier_round.data["credit"] if earlier_round else {}),
                **({"unlabelled_hashes": sorted(only_unlabelled)} if only_unlabelled else {}),
                **({"held_out_hashes": sorted(held_out)} if held_out else {}),
                **result.data,
            },
            steps=self.trainer.state.iteration,
            minutes=math.ceil(self.schedule.budget.spent() / 6) / 10,
            hardware=f"{ranks.count()} × {one_rank}" if ranks.count() > 1 else one_rank,
            history=self.history.entries,
            validation=result.validation,
            versions=versions(),
            built=self.built(),
        )

    def built(self) -> dict[str, Any]:
        """What the run was really built from, whatever its settings say. Model cards and fairness tables show this.

        Components are described as calls. A key that is also a setting's name holds the value that took effect.
        """
        describe, optimizer, schedule = self.workflow.describe, self.trainer.optimizer, self.schedule
        group = optimizer.param_groups[0]
        betas = group.get("betas", (group.get("momentum"), None))
        ours = "cosine" if schedule.cosine else f"polynomial {schedule.power:g}"
        stock = [describe(getattr(handler, "lr_scheduler", handler)) for handler in schedule.stock]
        return {
            "network": describe(self.workflow.get("network_def")),
            "loss": describe(self.workflow.get("loss")),
            "optimiser": type(optimizer).__name__,
            "learning_rate": group.get("initial_lr", optimizer.defaults["lr"]),
            "weight_decay": group.get("weight_decay"),
            "momentum": betas[0],
            "beta2": betas[1],
            "schedule": stock or [ours if schedule.sets_rate else "own"],
            "batch_size": self.patches.patches_per_step // self.recipe.settings.slices,
            "transforms": list(map(describe, self.patches.steps)),
            "warmup": schedule.warmup if schedule.sets_rate else 0,
        }

    def tracked_settings(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        """What MLflow gets as the run's parameters."""
        values = {name: value for name, value in identity.items() if not name.startswith("the ")}
        return values | {"preset": self.recipe.settings.preset} | self.built()
