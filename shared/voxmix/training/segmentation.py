"""What a run that learns to segment does round its trainer: the locator, the choice of clean-up, and validation."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from ..bundle.card import ADAPTED, CURVE
from ..bundle.catalog import LOCATOR, WEIGHTS
from ..config.workflow import Workflow
from ..dataset.cases import Case
from ..dataset.survey import Survey
from ..errors import VoxmixError, some
from ..inference.evaluator import ScanEvaluator
from ..inference.focus import stated_organs
from ..inference.locating import load_locator, save_locator
from ..inference.predictor import Predictor
from ..inference.runtime import Runtime
from ..inference.windows import SlidingWindows
from ..metrics.table import mean_dice, summarise, summary_table
from ..nets.cost import count_parameters
from ..nets.hardware import has_bfloat16
from ..nets.locator import Locator
from ..planning.label_kinds import possible_lesions, usual_labels, whole_organs
from ..planning.recipe import Recipe
from ..report.curves import draw_learning_curve
from ..review.calibration import fit_calibration
from ..review.plausibility import needs_orientation, usual_faces, usual_gaps, volume_ranges
from ..util import ranks
from ..util.console import say
from ..util.files import atomic
from ..util.weights import load_tensors
from .adaptation import Adaptation, only_adapts
from .batch_norm import measure_batch_norm
from .calming import calming
from .locator import MIN_STEPS, train_locator, worth_locating
from .preflight import check_parts
from .pseudo_labels import Labeller
from .run_folder import LOGS
from .self_training import SelfTraining
from .task import Result, TrainingTask
from .tune_postprocessing import best_choice, cases_to_set_aside, choices_to_try, try_choices

#: The most of a time limit that the closing validation may take.
_VALIDATION_SHARE = 0.06
#: A forward pass as a share of a training step, and the seconds that reading and scoring a small scan add.
_FORWARD_SHARE, _SCAN_SECONDS = 0.4, 0.06
#: Measuring batch norm anew takes about as long as so many steps.
_NORM_STEPS = 15
_OF_LABELLED_CASES = ("cases", "patients", "credit", "volume_range_ml", "faces_reached", "gap_mm", "needs_orientation")


class Segmentation(TrainingTask):
    def __init__(self, workflow: Workflow, recipe: Recipe) -> None:
        super().__init__(workflow, recipe)
        self.evaluator: ScanEvaluator = workflow.get("validate#evaluator")
        self.evaluators.append(self.evaluator)
        self.schedule.engines.append(self.evaluator)
        self._writing_seconds = 5 + 4e-8 * count_parameters(self.network)
        self._set_aside: list[Any] = []
        self._locator: Locator | None = None
        self._plan = recipe.plan
        self.self_training: SelfTraining | None = None
        if only_adapts(recipe):
            self.self_training = Adaptation(recipe, self.trainer, self.network)
        elif recipe.settings.unlabelled or recipe.settings.fill_ignored:
            self.self_training = SelfTraining(recipe, self.trainer, self.network)

    @property
    def held_out(self) -> int:
        return len(self.evaluator.data_loader.dataset)

    def prepare(self) -> None:
        recipe = self.recipe
        check_parts(recipe, self.trainer, self.evaluator, self.workflow.get("loss"))
        if self.schedule.stock and recipe.request.given.get("warmup"):
            say("warning: warmup will have no effect, because your scheduler sets the learning rate.")
        if recipe.settings.set_aside and isinstance(self.evaluator.inferer, SlidingWindows):
            names = cases_to_set_aside(recipe.dataset.cases, recipe.surveys, recipe.settings.set_aside)
            self._set_aside = self.patches.set_aside(names)
        self.patches.prepare()
        self._erased = self.patches.cache.losses([Case.from_item(item) for item in self.patches.data])
        if self._erased:
            say(f"warning: {self._erased}")
        self._locator = ranks.gather(self._make_locator() if ranks.rank() == 0 else None)[0]
        if self._locator:
            self.evaluator.predictor = self._predictor()
        if self.self_training:
            self.self_training.prepare(self._labeller())
        if isinstance(self.self_training, Adaptation) and not self.trainer.state.iteration:
            self.self_training.begin()

    def _labeller(self) -> Labeller:
        """It predicts in the precision of training, and without mirroring unless that is needed to judge its masks."""
        recipe, facts = self.recipe, self._label_facts()
        short = recipe.settings.cpu_bfloat16 and has_bfloat16() and self.trainer.state.device.type == "cpu"
        predictor = self._predictor(Runtime("torch", "bfloat16") if short else None, mirror=False)
        usual = usual_labels(recipe.plan.labels, recipe.surveys) or [v for body in recipe.plan.organs for v in body]
        return Labeller(predictor, recipe.plan, usual, facts.get("volume_range_ml", {}))

    def _predictor(self, runtime: Runtime | None = None, **settings: Any) -> Predictor:
        """The config's predictor of held-out scans, with the locator and with these settings."""
        ids: dict[str, Any] = {
            "network": self.network,
            "trained_locator": self._locator,
            "plan": self._plan,
            "settings": self.recipe.settings.changed(**settings),
        }
        ids |= {"validate#runtime": runtime} if runtime else {}
        return self.recipe.start(**ids, **settings).get("validate#predictor")

    @property
    def _locator_file(self) -> Path:
        """A round in MONAI Label keeps the locator that its bundle has."""
        in_bundle = self.recipe.settings.output_dir / LOCATOR
        return in_bundle if self.recipe.request.next_round else self.checkpoint.folder / LOCATOR.name

    def _make_locator(self) -> Locator | None:
        """The locator, which a fresh run trains first, in no more steps than its own and a tenth of its time."""
        recipe, settings, path = self.recipe, self.recipe.settings, self._locator_file
        if recipe.request.next_round or self.trainer.state.iteration:
            return load_locator(path, recipe.plan) if path.is_file() else None
        path.unlink(missing_ok=True)
        if recipe.request.adapts and settings.pretrained and (kept := settings.pretrained / LOCATOR).is_file():
            with atomic(path) as copy:
                shutil.copyfile(kept, copy)
            return load_locator(path, recipe.plan)
        steps = min(settings.locator_steps, settings.max_steps or settings.epochs * settings.steps_per_epoch)
        if steps < MIN_STEPS or not recipe.data or not worth_locating(recipe.plan, recipe.surveys):
            return None
        is_asked_for = settings.given & {"locator_steps", "search"}
        if not is_asked_for and (lesions := self._possible_lesions()):
            say(
                f"note: {some(lesions)} may be lesions, which a locator could miss, so prediction will search the "
                f"whole body. For an organ, pass --largest_component '{lesions[0]}=True'."
            )
            return None
        cases = [Case.from_item(item) for item in self.patches.data]
        locator = train_locator(
            [self.patches.cache.entry(case) for case in cases],
            recipe.plan,
            recipe.cases.surveyor.all(cases),
            steps=steps,
            seed=settings.seed,
            device=self.trainer.state.device,
            seconds=self.schedule.budget.seconds / 10,
        )
        if locator:
            save_locator(path, locator)
        return locator and locator.cpu()

    def _possible_lesions(self) -> list[str]:
        """The names of the labels that may be lesions, by the user's word or else by the training cases."""
        recipe, labels = self.recipe, self.recipe.plan.labels
        stated = stated_organs(recipe.plan, recipe.settings.largest_component)
        lesions = possible_lesions(labels, recipe.surveys)
        return [name for value, name in labels.items() if not stated.get(value, value not in lesions)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        scans = len(self.evaluator.data_loader) + len(self._set_aside) * len(choices_to_try(self.recipe)["mirror"])
        steps_per_scan = self._patches_per_scan() * _FORWARD_SHARE * ranks.count() / self.patches.patches_per_step
        checking = self.self_training.closing_seconds if self.self_training else 0
        settles = bool(self.self_training or self.recipe.settings.appearance)
        most = _VALIDATION_SHARE * self.schedule.budget.seconds

        def reserve(step_seconds: float) -> float:
            return (
                self._writing_seconds
                + checking
                + _NORM_STEPS * step_seconds * settles
                + min(scans * (_SCAN_SECONDS + steps_per_scan * step_seconds), most)
            )

        def cut_validation_short() -> None:
            self.evaluator.deadline = 0

        self.schedule.reserve, self.checkpoint.hurry = reserve, cut_validation_short
        self.evaluator.deadline = self._deadline()
        learning = self.self_training.active() if self.self_training else nullcontext()
        noting = self.evaluator.add_event_handler(Events.COMPLETED, self._note_dice)
        with noting, learning, calming(self.trainer, self.schedule):
            yield

    def _patches_per_scan(self) -> float:
        """The forward passes of a usual scan, in training patches' worth."""
        plan, windows = self.recipe.plan, self.evaluator.inferer
        if not (isinstance(windows, SlidingWindows) and self.recipe.surveys):
            return 1
        size_mm = np.median([np.multiply(survey.shape, survey.spacing) for survey in self.recipe.surveys], axis=0)
        shape = np.rint(plan.ordered(size_mm) / plan.spacing).astype(int)
        return windows.voxels(shape) / np.prod(plan.patch_size)

    def _deadline(self) -> float:
        return time.monotonic() + self.schedule.budget.left() - self._writing_seconds

    def _note_dice(self) -> None:
        if scores := self.evaluator.case_scores.scores:
            self.history.add("scan_dice", mean_dice(scores))
            say(f"Step {self.trainer.state.iteration}: Dice {mean_dice(scores):.3f} on whole held-out scans")
            for name, value in self.evaluator.other_metrics.items():
                self.history.add(f"scan_{name}", value)

    def draw(self) -> None:
        draw_learning_curve(self.recipe.settings.output_dir / LOGS / CURVE.name, self.history.entries)

    def finish(self) -> Result:
        recipe, evaluator, metric = self.recipe, self.evaluator, self.evaluator.case_scores
        if self.self_training:
            with self.self_training.active():
                self.self_training.end()
                self._find_organs(self.self_training.filled_surveys())
        elif recipe.settings.appearance:
            measure_batch_norm(self.network, self.trainer, self.patches.sources)
        evaluator.deadline = deadline = self._deadline()
        trial, samples = try_choices(self._set_aside, choices_to_try(recipe), self._predictor, deadline)
        if chosen := best_choice(trial):
            evaluator.predictor = self._predictor(**chosen)
        failure = self._validate()
        if recipe.request.next_round and ranks.rank() == 0:
            with atomic(self.checkpoint.folder / "previous.pt") as copy:
                shutil.copyfile(recipe.settings.output_dir / WEIGHTS, copy)
        data: dict[str, Any] = {
            "validated": len({score.case for score in metric.scores}),
            "tolerance_mm": recipe.settings.tolerance_mm,
            "metrics": evaluator.other_metrics,
            "set_aside": trial,
            "calibration": fit_calibration([*samples, *metric.samples]),
            **({"erased": self._erased} if self._erased else {}),
            **self._label_facts(),
            **({"self_training": self.self_training.facts()} if self.self_training else {}),
        }
        if data.get("self_training", {}).get("adapted"):
            say(f"The model is ready. {ADAPTED}")
        if isinstance(self.self_training, Adaptation) and self.self_training.refusal and recipe.request.pretrained:
            data["calibration"] = recipe.request.pretrained.data.get("calibration", {})
        locator = load_tensors(self._locator_file) if self._locator and ranks.rank() == 0 else None
        return Result(summarise(metric.scores), data, chosen, locator, failure, self._plan)

    def _find_organs(self, filled: Sequence[Survey]) -> None:
        """Only once they are filled in can scribbles show that a label is an organ of one piece."""
        recipe = self.recipe
        if filled and not (recipe.plan.regions or recipe.settings.keep_plan):
            drawn = [survey for survey in recipe.surveys if not survey.ignored]
            self._plan = replace(recipe.plan, organs=whole_organs(recipe.plan.labels, [*drawn, *filled]))
            self.evaluator.predictor = self._predictor()

    def _label_facts(self) -> dict[str, Any]:
        """What the labelled cases show. Without any, it is what the adapted bundle's showed."""
        recipe, surveys, earlier = self.recipe, self.recipe.surveys, self.recipe.request.pretrained
        if earlier and not surveys:
            return {name: earlier.data[name] for name in _OF_LABELLED_CASES if name in earlier.data}
        return {
            **({"ignore_label": True} if any(case.ignore for case in recipe.dataset.cases) else {}),
            "volume_range_ml": volume_ranges(surveys),
            "faces_reached": usual_faces(surveys),
            "gap_mm": usual_gaps(surveys),
            **({"needs_orientation": True} if needs_orientation(recipe.plan.labels, surveys) else {}),
        }

    def _validate(self) -> VoxmixError | None:
        """Score as many held-out scans as the time allows. Returns what went wrong with one, if anything."""
        metric, failure = self.evaluator.case_scores, None
        metric.reset()
        try:
            self.evaluator.run()
        except VoxmixError as error:
            failure = error
        done = len({score.case for score in metric.scores})
        if done < self.held_out and not failure:
            say(f"Time allowed validating {done} of {self.held_out} held-out cases; 'voxmix evaluate' scores them all.")
        if metric.scores:
            say(summary_table(metric.scores))
        for name, value in self.evaluator.other_metrics.items():
            say(f"{name}: {value:.4g}")
        return failure
