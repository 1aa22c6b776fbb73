"""Learning from the network's own masks, of scans without labels and of what scribbles leave open.

A few times in a run, the averaged network predicts some of those scans whole. Until the next such round, half of every
batch comes from the masks that look sound, and boxes are pasted between the patches (CutMix, Yun et al., 2019).
"""

import math
import shutil
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer
from torch import Tensor, nn

from ..dataset.cases import Case
from ..dataset.survey import Survey
from ..errors import VoxmixError
from ..inference.windows import SlidingWindows
from ..planning.recipe import Recipe
from ..transforms.cache import Cache
from ..transforms.patches import PatchDataset, Source
from ..util import ranks
from ..util.console import progress, say, silenced
from ..util.files import digest
from .batch_norm import measure_batch_norm
from .checkpoint import Checkpoint
from .pseudo_labels import Labeller, are_sound
from .schedule import attached
from .teacher import Teacher

#: The shares of a run at which its rounds are due. Masks from the start would be too poor to learn from.
ROUNDS = (0.3, 0.5, 0.68)
#: The share of a run that one round may take, and the fewest scans in it, and the most masks that are kept.
_ROUND_SHARE, _FEWEST, _MOST = 0.05, 8, 200
#: So many labelled cases teach more than the masks do, so from this share of the run on it learns from them alone.
_ENOUGH_CASES, _LABELS_ALONE = 10, 0.85
#: Under a time limit, a round waits until the one before has taken no more than this share of the time since.
_MOST_OF_THE_TIME = 0.35
#: Predicting a voxel, as a share of training on one.
_FORWARD_SHARE = 0.4
#: The share of the patches that get a box of another, and the range of that box's sides as shares of the patch's.
_MIXED, _SIDES = 0.5, (0.3, 0.8)


@dataclass(frozen=True)
class Scan:
    """A case to predict. ``drawn`` is its source in the patches, if it has a label with open voxels."""

    case: Case
    cache: Cache
    drawn: Source | None = None

    @property
    def survey(self) -> Survey:
        return self.cache.surveyor(self.case)


@dataclass(frozen=True)
class Mask:
    """A scan's classes, compressed. Only one that ``is_sound`` is learnt from."""

    number: int
    packed: bytes
    confidence: float
    is_sound: bool = True

    def classes(self) -> np.ndarray:
        """They are flattened."""
        return np.frombuffer(zlib.decompress(self.packed), np.uint8)

    def to_state(self) -> list[Any]:
        return [self.number, torch.tensor(np.frombuffer(self.packed, np.uint8)), self.confidence]

    @classmethod
    def from_state(cls, state: Sequence[Any]) -> "Mask":
        return cls(state[0], state[1].numpy().tobytes(), state[2])


class SelfTraining:
    """Holds the rounds on a trainer. The checkpoint keeps the present masks, so a resumed run predicts none again.

    Attributes:
        used: the numbers of the scans whose masks have been learnt from.
        closing_seconds: the time to keep back for after the last step.
    """

    closing_seconds = _next_round = 0.0

    def __init__(
        self, recipe: Recipe, trainer: SupervisedTrainer, network: nn.Module, rounds: Sequence[float] = ROUNDS
    ) -> None:
        self.recipe, self.trainer, self.network, self.rounds = recipe, trainer, network, rounds
        self.patches: PatchDataset = trainer.data_loader.dataset
        self.checkpoint: Checkpoint = attached(trainer, "checkpoint")
        self.checkpoint.parts["self_training"] = self
        self.teacher = Teacher(network)
        self.scans: list[Scan] = []
        self.masks: list[Mask] = []
        self.rounds_held, self.predicted, self.used = 0, 0, set[int]()
        run = digest(str(recipe.settings.output_dir.resolve()), ranks.rank())
        self._folder = recipe.cases.cache_dir / "pseudo_labels" / run

    def prepare(self, labeller: Labeller) -> None:
        """List the scans, in the order in which the rounds take them. The patches' cases must be prepared."""
        recipe, self.labeller, self._labelled = self.recipe, labeller, self.patches.sources
        cache = Cache(recipe.cases.cache_dir, recipe.plan, recipe.unlabelled_cohort.surveyor)
        scans = [Scan(case, cache) for case in recipe.unlabelled.values()]
        cache.surveyor.tick = int  # the time for preparing is over, and the rounds have a limit of their own
        for item, source in zip(self.patches.data, self.patches.sources, strict=True):
            if recipe.settings.fill_ignored and recipe.cases.surveyor(case := Case.from_item(item)).ignored:
                scans.append(Scan(case, self.patches.cache, source))
        self.scans = [scans[at] for at in np.random.default_rng(recipe.settings.seed).permutation(len(scans))]

    def state_dict(self) -> dict[str, Any]:
        masks = [mask.to_state() for mask in self.masks]
        counts = {"rounds_held": self.rounds_held, "predicted": self.predicted, "used": list(self.used)}
        return counts | {"masks": masks, "teacher": self.teacher.weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rounds_held, self.predicted, self.used = state["rounds_held"], state["predicted"], set(state["used"])
        self.masks = list(map(Mask.from_state, state["masks"]))
        self.teacher.load(state["teacher"])

    def facts(self) -> dict[str, Any]:
        """For the bundle's record."""
        filled = sum(bool(self.scans[number].drawn) for number in self.used)
        return {"offered": len(self.recipe.unlabelled), "used": len(self.used) - filled, "filled": filled}

    def filled_surveys(self) -> list[Survey]:
        """The surveys of the cases whose open voxels are filled in at present, as if those had been drawn."""
        return [
            self.labeller.for_scan(scan.survey).surveyed(scan.survey, self._classes(mask))
            for mask in self.masks
            if (scan := self.scans[mask.number]).drawn
        ]

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, the masks are on the disk and the trainer holds the rounds."""
        trainer = self.trainer
        try:
            self._serve(self.masks)
            with (
                trainer.add_event_handler(Events.GET_BATCH_STARTED, self._hold_round_if_due),
                trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self._mix),
                trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, self.teacher.update),
            ):
                yield
        finally:
            self.patches.sources, self.patches.pseudo_labelled = self._labelled, []
            shutil.rmtree(self._folder, ignore_errors=True)

    def _hold_round_if_due(self, trainer: SupervisedTrainer) -> None:
        if self.ends_with_labels() and self.checkpoint.schedule.progress >= _LABELS_ALONE:
            return self._leave_unlabelled_out()
        due = sum(share <= self.checkpoint.schedule.progress for share in self.rounds)
        if due <= self.rounds_held or ranks.largest((started := time.monotonic()) < self._next_round)[0]:
            return
        if not (numbers := self.next_scans()):
            self.rounds_held = due
            return
        with self.teacher.in_network():
            self.measure_batch_norm()
            masks = self.predict(numbers)
        if ranks.largest(self.checkpoint.signalled)[0]:  # the resumed run holds the round anew
            return self.checkpoint.save_if_due(trainer)
        self.rounds_held = due
        self.learn_from(masks)
        sound = f"{sum(mask.is_sound for mask in masks)} of {len(masks)} predicted masks look sound"
        kept = f"{len(self.masks)} such masks" if self.masks else "the labels alone"
        say(f"Step {trainer.state.iteration}: {sound}. The network now learns from {kept}.")
        if math.isfinite(self.checkpoint.schedule.budget.seconds):  # or the rounds could fill a short time limit
            self._next_round = started + (time.monotonic() - started) / _MOST_OF_THE_TIME

    def ends_with_labels(self) -> bool:
        return len(self._labelled) >= _ENOUGH_CASES and not any(scan.drawn for scan in self.scans)

    def _leave_unlabelled_out(self) -> None:
        """The masks stay for batch norm's last measurement, since their scans may be of another site."""
        if self.patches.pseudo_labelled:
            self.patches.pseudo_labelled = []
            self.trainer.data_loader.restart(self.trainer.state.iteration)

    def end(self) -> None:
        """Call this after the last step."""
        if self.recipe.unlabelled and not self.facts()["used"]:
            say("warning: no mask of an unlabelled scan looked sound, so none was used. Train longer, or contour more.")
        self.measure_batch_norm()

    def measure_batch_norm(self) -> None:
        measure_batch_norm(self.network, self.trainer, [*self.patches.sources, *self.patches.pseudo_labelled])

    def learn_from(self, masks: Sequence[Mask]) -> None:
        """The sound ones replace the earlier rounds' masks, whose errors the network would otherwise keep learning.

        Those stay that are settled, or that fill in a labelled case which was not predicted anew.
        """
        self.predicted += len(masks)
        numbers = {mask.number for mask in masks}
        filled = [mask for mask in self.masks if self.scans[mask.number].drawn and mask.number not in numbers]
        kept = [*self.settled(), *filled, *(mask for mask in masks if mask.is_sound)]
        self._serve(kept[-_MOST:] if kept or self.patches.sources else self.masks)  # a run needs some patches
        self.used |= {mask.number for mask in self.masks}

    def next_scans(self) -> list[int]:
        """The numbers of as many scans as a round's share of the run's steps pays for, and never twice the same."""
        schedule, state, plan = self.checkpoint.schedule, self.trainer.state, self.recipe.plan
        steps = state.iteration / schedule.progress if schedule.progress else schedule.total_steps(self.trainer)
        voxels = _ROUND_SHARE * steps * self.patches.patches_per_step * math.prod(plan.patch_size) / _FORWARD_SHARE
        windows, numbers = self.labeller.predictor.inferer, list[int]()
        while len(numbers) < min(len(self.scans), _MOST) and (voxels > 0 or len(numbers) < _FEWEST):
            numbers.append((self.predicted + len(numbers)) % len(self.scans))
            survey = self.scans[numbers[-1]].survey
            shape = np.rint(plan.ordered(np.multiply(survey.shape, survey.spacing)) / plan.spacing).astype(int)
            voxels -= windows.voxels(shape) if isinstance(windows, SlidingWindows) else shape.prod()
        settled = {mask.number for mask in self.settled()}
        return [number for number in numbers if number not in settled]

    def settled(self) -> list[Mask]:
        """The masks that no later round replaces. New ones are judged beside them."""
        return []

    def predict(self, numbers: Sequence[int]) -> list[Mask]:
        """The masks of these scans, which the ranks share out. A time limit or a signal leaves the last ones out."""
        deadline, found = time.monotonic() + 2 * _ROUND_SHARE * self.checkpoint.schedule.budget.seconds, list[Mask]()
        for number in progress(numbers[ranks.rank() :: ranks.count()], "predicting", unit="scan", leave=False):
            if self.checkpoint.signalled or (len(found) >= _FEWEST / 2 and time.monotonic() > deadline):
                break
            try:
                arrays, drawn = self._arrays(number), self.scans[number].drawn
            except VoxmixError as error:  # it must not cost the user the run
                say(f"warning: an unlabelled scan is passed over. {error}")
                continue
            label = self.labeller.for_scan(self.scans[number].survey)(arrays["image"])
            classes = self.labeller.filled(arrays["label"], label.classes) if drawn else label.classes
            found.append(Mask(number, zlib.compress(classes.tobytes(), 1), label.confidence))
        found = sorted((mask for of_rank in ranks.gather(found) for mask in of_rank), key=lambda mask: mask.number)
        verdicts = zip(found, are_sound([mask.confidence for mask in (*found, *self.settled())]), strict=False)
        return [replace(mask, is_sound=is_sound or bool(self.scans[mask.number].drawn)) for mask, is_sound in verdicts]

    def _arrays(self, number: int) -> dict[str, np.ndarray]:
        scan = self.scans[number]
        with silenced():
            scan.cache.fill([scan.case])
        return scan.cache.entry(scan.case).open()

    def _classes(self, mask: Mask) -> np.ndarray:
        return mask.classes().reshape(self._arrays(mask.number)["label"].shape)

    def source(self, mask: Mask) -> Source:
        """A scan to cut patches from, with this mask as its label."""
        scan, classes = self.scans[mask.number], self._classes(mask)
        self._folder.mkdir(parents=True, exist_ok=True)
        entry = scan.cache.entry(scan.case).with_label(classes, self._folder / str(mask.number))
        return Source(scan.case.name, entry, np.ones(self.recipe.plan.class_count, bool))

    def _serve(self, masks: Sequence[Mask]) -> None:
        """From the next batch on, cut patches from these masks."""
        self.trainer.data_loader.restart(self.trainer.state.iteration)
        shutil.rmtree(self._folder, ignore_errors=True)
        self.masks, self.patches.pseudo_labelled, filled = list(masks), [], {}
        for mask in masks:
            source = self.source(mask)
            drawn = self.scans[mask.number].drawn
            if drawn:
                filled[drawn.name] = source = source._replace(contoured=drawn.contoured)
            self.patches.pseudo_labelled.append(source)
        self.patches.sources = [filled.get(source.name, source) for source in self._labelled]

    def _mix(self, trainer: SupervisedTrainer) -> None:
        if self.patches.pseudo_labelled:
            random = np.random.default_rng([self.recipe.settings.seed, trainer.state.iteration, ranks.rank()])
            cut_mix(trainer.state.batch, random)


def cut_mix(batch: Mapping[str, Tensor], random: np.random.Generator) -> None:
    """Paste into some patches a box of the next one, which is from the other kind of scan, and its label."""
    before = {key: batch[key].roll(-1, 0) for key in ("image", "label", "contoured")}
    size = np.array(batch["image"].shape[2:])
    for row in np.flatnonzero(random.random(len(batch["image"])) < _MIXED).tolist():
        sides = np.maximum(size * random.uniform(*_SIDES, 3), 1).astype(int)
        start = random.integers(size - sides + 1)
        for key in ("image", "label"):
            box: Any = row, slice(None), *map(slice, start.tolist(), (start + sides).tolist())
            batch[key][box] = before[key][box]
        batch["contoured"][row] &= before["contoured"][row]
