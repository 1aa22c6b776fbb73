"""What ``train.json`` runs: the checks before the engines are built, and the run around them."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import nn

from ..bundle.catalog import LOCATOR, WEIGHTS, blank_config
from ..bundle.config import part
from ..bundle.guard import check_config, find_target
from ..bundle.settings import Settings
from ..dataset.cases import Case
from ..errors import VoxmixError
from ..inference.evaluator import ScanEvaluator
from ..inference.locating import load_locator, save_locator
from ..inference.scoring import MeanCaseDice
from ..inference.windows import SlidingWindows
from ..metrics.table import mean_dice, summarise
from ..nets.locator import Locator
from ..planning.cohort import Cohort
from ..report.curves import draw_learning_curve
from ..review.calibration import fit_calibration
from ..review.plausibility import usual_faces, volume_ranges
from ..store.card import CURVE
from ..store.departures import departed, same_config
from ..store.writing import source_bundle, write_bundle
from ..transforms.patches import PatchDataset
from ..transforms.plan import Plan
from ..util import ranks
from ..util.console import say
from ..util.files import atomic
from . import run_folder as folder
from .cross_validation import CrossValidation
from .dry_run import describe_run
from .locator import MIN_STEPS, train_locator, worth_locating
from .losses import is_for_classes
from .preflight import rehearse
from .resumable import Run
from .schedule import Budget
from .tune_postprocessing import Trial, are_whole, cases_to_set_aside
from .validation import Validation


def check_run(settings: Settings, cases: Cohort, budget: Budget) -> None:
    """Refuse bad settings, a folder that is not ours and faulty data, before anything slow is built."""
    check_config("training", settings)
    if settings.batch_size % ranks.count():
        raise VoxmixError(f"{ranks.count()} ranks cannot share a batch of {settings.batch_size}. Set --batch_size.")
    config = settings.config.written
    source = source_bundle(settings, config["variant"])
    folder.check_target(settings.output_dir, source, settings.overwrite, cases.reads_split_in(settings.output_dir))
    if settings.fold == "each":  # each fold's own run makes the other checks
        settings.config.publish({"training_run": CrossValidation(settings, cases)})
        return cases.mention_other_splits()
    for name in _changed_in_validation(config):
        if name in ("preprocessing", "inferer", "postprocessing"):
            say(f"warning: validate#{name} is changed. Make the same change in the trained bundle's inference.json.")
    if settings.memory_gb and settings.preset != "auto":
        raise VoxmixError(f"memory_gb has no effect on the preset {settings.preset}. Pass --preset auto too.")
    if settings.keep_plan and not (config["trained"] or settings.pretrained):
        raise VoxmixError("--keep_plan needs a plan to keep. Pass --pretrained too, or train a trained bundle.")
    if config["trained"] and not settings.pretrained:
        say("note: this repeats the bundle's recipe from random weights. To start from its weights, pass --pretrained.")
    cases.surveyor.tick = budget.check_preparation
    kind = find_target(part(config, "train#dataset#_target_"), "train#dataset#", settings.config.parser.locator)
    if isinstance(kind, type) and not issubclass(kind, PatchDataset):
        raise VoxmixError(
            f"train#dataset cannot be a {kind.__name__}: resuming needs voxmix's stream of patches, which caches the "
            "prepared cases itself. Set train#dataset#data or train#preprocessing instead."
        )
    cases.use_cache()
    cases.require_fold()
    if not (items := settings.config.get("train#dataset#data")) or items == cases.training:
        cases.require_split()
    elif settings.splits:
        raise VoxmixError("--splits chooses the training cases, and so does your own data list. Give one of the two.")
    if settings.dataset_dir:
        cases.mention_other_splits()


def _changed_in_validation(config: Mapping[str, Any]) -> list[str]:
    shipped = blank_config(config["variant"])["validate"]
    return [name for name, node in config["validate"].items() if not same_config(node, shipped.get(name))]


class TrainingRun(Run):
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
        metric: MeanCaseDice | None = None,
    ) -> None:
        super().__init__(settings, cases, plan, architecture, network, trainer)
        self.evaluator, self.metric = evaluator, evaluator.case_scores
        self.evaluators.append(evaluator)
        self.schedule.engines.append(evaluator)
        self._failure: VoxmixError | None = None

    @property
    def held_out(self) -> int:
        return len(self.evaluator.data_loader.dataset)

    def __call__(self) -> None:
        if self.settings.dry_run:
            cases = self.cases.dataset_of(self.trainer.data_loader.dataset.data).cases
            parts = self.plan, self.architecture, self.network, self.trainer, list(self.cases.surveyor.all(cases))
            return print(describe_run(self.settings, *parts))
        super().__call__()
        if self._failure:
            raise VoxmixError(f"the bundle is written, but in its validation {self._failure}")

    def _prepare(self) -> None:
        blind = isinstance(inferer := self.evaluator.inferer, SlidingWindows) and not inferer.regions
        if self.plan.region_order and (blind or is_for_classes(self._loss)):
            raise VoxmixError(
                f"the labels are regions, but this config's {'inferer' if blind else 'loss'} is for classes. "
                "Keep the loss and the inferer of a shipped bundle, which take the plan's regions."
            )
        if departed(self.identity) or _changed_in_validation(self.settings.config.written):
            rehearse(self.trainer, self.evaluator, self.network, self.plan)
        if self.schedule.stock and self.settings.given.get("warmup"):
            say("warning: warmup will have no effect, because your scheduler sets the learning rate.")
        self.trial = Trial(self.settings, self.plan, self.evaluator, are_whole(self.surveys))
        patches = self.trainer.data_loader.dataset
        if self.settings.set_aside and self.trial.is_open:
            aside = cases_to_set_aside(self.dataset.cases, self.surveys, self.settings.set_aside)
            self.trial.items = patches.set_aside(aside)
        patches.prepare()
        self.erased = patches.cache.losses([Case.from_item(item) for item in patches.data])
        if self.erased:
            say(f"warning: {self.erased}")
        self.validation = Validation(self.evaluator, self.metric, self.schedule.budget, self.plan, self.surveys)
        self.locator = ranks.gather(self._locator() if ranks.rank() == 0 else None)[0]
        if search := getattr(self.evaluator.inferer, "search", None):
            search.locator = self.locator

    def _locator(self) -> Locator | None:
        """The locator, which a fresh run trains first, in no more steps than its own and a tenth of its time."""
        path, settings, patches = self.checkpoint.folder / LOCATOR.name, self.settings, self.trainer.data_loader.dataset
        if settings.next_round:
            return load_locator(self.out / LOCATOR, self.plan) if (self.out / LOCATOR).is_file() else None
        if self.trainer.state.iteration:
            return load_locator(path, self.plan) if path.is_file() else None
        path.unlink(missing_ok=True)
        steps = min(settings.locator_steps or 0, settings.max_steps or settings.epochs * settings.steps_per_epoch)
        if steps < MIN_STEPS or not worth_locating(self.plan, self.surveys):
            return None
        cases = [Case.from_item(item) for item in patches.data]
        locator = train_locator(
            [patches.cache.entry(case) for case in cases],
            self.plan,
            self.cases.surveyor.all(cases),
            steps=steps,
            seed=settings.seed,
            device=self.trainer.state.device,
            seconds=self.schedule.budget.seconds / 10,
        )
        if locator:
            save_locator(path, locator)
        return locator and locator.cpu()

    @contextmanager
    def _training(self) -> Iterator[None]:
        patches_a_step = self.trainer.data_loader.dataset.patches_per_step / ranks.count()
        trials = len(self.trial.items) * len(self.trial.options["mirror"])
        self.schedule.reserve = lambda step_seconds: self.validation.reserve(step_seconds / patches_a_step, trials)
        self.checkpoint.hurry = self.validation.cut_short
        self.validation.keep_to_budget()
        with self.evaluator.add_event_handler(Events.COMPLETED, self._note_dice):
            yield

    def _note_dice(self) -> None:
        if self.metric.scores:
            self.history.add("scan_dice", dice := mean_dice(self.metric.scores))
            say(f"Step {self.trainer.state.iteration}: Dice {dice:.3f} on whole held-out scans")
            for name, value in self.evaluator.other_metrics.items():
                self.history.add(f"scan_{name}", value)

    def _draw(self) -> None:
        draw_learning_curve(self.out / folder.LOGS / CURVE.name, self.history.entries)

    def _finish(self, identity: dict[str, Any]) -> None:
        self.validation.keep_to_budget()
        self.trial.run()
        scores, self._failure = self.validation.run(), self.validation.failure
        for name, value in (others := self.evaluator.other_metrics).items():
            say(f"{name}: {value:.4g}")
        if ranks.rank() == 0:
            if self.settings.next_round:
                with atomic(self.checkpoint.folder / "previous.pt") as copy:
                    shutil.copyfile(self.out / WEIGHTS, copy)
            record = self._record(
                identity,
                summarise(scores),
                validated=len({score.case for score in scores}),
                tolerance_mm=self.settings.tolerance_mm,
                metrics=others,
                set_aside=self.trial.report,
                calibration=fit_calibration([*self.trial.samples, *self.metric.samples]),
                **({"erased": self.erased} if self.erased else {}),
                **({"ignore_label": True} if any(case.ignore for case in self.dataset.cases) else {}),
                volume_range_ml=volume_ranges(self.surveys),
                faces_reached=usual_faces(self.surveys),
            )
            write_bundle(self.out, self.settings, record, self.network, self.locator)
