"""What ``train.json`` runs: the checks before the engines are built, and the run around them."""

import errno
import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.engines import SupervisedTrainer
from torch import nn

from .. import ranks
from ..console import say
from ..data.plan import Plan
from ..errors import VoxmixError
from ..files import digest, file_digest
from ..infer import MeanCaseDice, ScanEvaluator, SlidingWindows
from ..metrics.case import OrganScore
from ..metrics.summary import summarise, summary_table
from ..nets.cost import count_parameters
from ..report.curve import draw_learning_curve
from ..train import Budget, Checkpoint
from ..train.attached import attached
from ..train.checkpoint import BEST, LAST, read_checkpoint
from . import folder, live
from .card import CURVE
from .catalog import WEIGHTS
from .cohort import Cohort
from .guard import check_config
from .record import Record
from .settings import ARCHITECTURE, PREDICTION, SETTINGS, Settings
from .trained import source_bundle, versions, write_bundle

#: Settings and ids that leave the weights as they are, and so may change when a run is resumed.
_FREE_SETTINGS = {"dataset_dir", "output_dir", "cache_dir", "checkpoint_minutes", "overwrite", "num_workers"}
_FREE_SETTINGS |= {"keep", "val_interval", "tolerance_mm", *PREDICTION}
_FREE_IDS = {"bundle_root", "device", "preset", "presets", "stored_plan", "trained", "package", "validate"}
_FREE_IDS |= {"run", "training", "initialize", "finalize", "run_name", "parallel_network"}
#: The most of a time limit that the closing validation may take.
_VALIDATION_SHARE = 0.06


def check_run(settings: Settings, cases: Cohort, budget: Budget) -> None:
    """Refuse bad settings, a folder that is not ours and faulty data, before anything slow is built."""
    check_config("training")
    if settings.batch_size % ranks.count():
        raise VoxmixError(f"{ranks.count()} ranks cannot share a batch of {settings.batch_size}. Set --batch_size.")
    folder.check_target(settings.output_dir, source_bundle(settings, live.config()["variant"]), settings.overwrite)
    cases.surveyor.tick = budget.check_preparation
    own_list = live.config()["train"]["dataset"]["data"] != "$@cases.training"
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
        identity, first = self._identity(), ranks.rank() == 0
        with folder.locked(self.out), _plain_failures(self.out):
            # The first rank decides, so that the others need not see the folder.
            if ranks.gather(first and folder.is_finished(self.out, identity, self.settings.overwrite))[0]:
                say(f"{self.out}: this run has already finished. Pass --overwrite True to train it again.")
                return
            self._resume(
                ranks.gather(folder.resumable(self.out, identity, self.settings.overwrite) if first else None)[0]
            )
            if self.schedule.progress < 1:
                self._train(identity)
            self._choose_weights()
            scores = self._validate()
            if first:
                write_bundle(self.out, self.settings, self._record(identity, scores), self.network)
                (self.checkpoint.folder / LAST).unlink(missing_ok=True)
        say(f"Trained for {self.trainer.state.iteration} steps. The bundle is {self.out}")

    def _identity(self) -> dict[str, Any]:
        """What decides the weights: settings by value, and the data and the rest of the config by hash."""
        values, config = self.settings.values, live.config()
        identity = {name: value for name, value in values.items() if name not in {*_FREE_SETTINGS, *ARCHITECTURE}}
        identity |= self.architecture | {
            name: config[name] for name in ("variant", "mixer", "position", "norm") if name in config
        }
        if source := identity.pop("pretrained", None):
            identity["the pretrained weights"] = file_digest(source / WEIGHTS)
        undrawn = [case.not_contoured(self.plan.labels) for case in self.dataset.cases]
        identity["the training cases"] = digest([(one.scan_hash, one.label_hash) for one in self.surveys], undrawn)
        identity["the plan"] = digest(self.plan.to_dict())
        config["train"]["dataset"].pop("data")
        identity |= {
            f"the config's {key}": digest(config[key])
            for key in config.keys() - _FREE_IDS - SETTINGS.keys() - identity.keys()
        }
        return json.loads(json.dumps(identity, sort_keys=True, default=str))

    def _resume(self, state: Mapping[str, Any] | None) -> None:
        if state:
            self.checkpoint.restore(state)
            self.trainer.data_loader.restart(state["step"])
            say(f"Resuming from step {state['step']}")

    def _train(self, identity: Mapping[str, Any]) -> None:
        patches, plan = self.trainer.data_loader.dataset, self.plan
        patches.prepare()
        if self.history.monitor.batches:
            self.history.monitor.dataset.prepare()
        say(
            f"Training {count_parameters(self.network):,} parameters on {len(patches)} cases, with "
            f"{len(self.evaluator.data_loader.dataset)} held out; patches of {'×'.join(map(str, plan.patch_size))} at "
            f"{'×'.join(f'{side:.3g}' for side in plan.spacing)} mm, on {self.trainer.state.device}"
        )
        if self.settings.preset == "thesis" and self.trainer.state.device.type == "cpu":
            say("note: the thesis preset is meant for a GPU. --preset cpu learns in minutes.")
        self.schedule.reserve = self._reserve
        self.history.listeners.append(self._draw_now_and_then)
        self._drawn_at = time.monotonic()
        try:
            with self.checkpoint.active(identity):
                self.trainer.run()
        finally:
            self.trainer.data_loader.restart(self.trainer.state.iteration)
            self.history.close()

    def _draw_now_and_then(self) -> None:
        if time.monotonic() - self._drawn_at > 300:
            draw_learning_curve(self.out / folder.LOGS / CURVE.name, self.history.entries)
            self._drawn_at = time.monotonic()

    def _writing_seconds(self) -> float:
        return 3.5 + 4e-8 * count_parameters(self.network)

    def _reserve(self, step_seconds: float) -> float:
        """Seconds to leave for validating and writing. A forward pass takes about 40% of a training step's time."""
        if not hasattr(self, "_closing"):
            inferer, passes = self.evaluator.inferer, 1
            if isinstance(inferer, SlidingWindows):
                sizes = np.median([np.multiply(one.shape, one.spacing) for one in self.surveys], axis=0)
                passes = inferer.passes(
                    np.rint(sizes[["SAR".index(a) for a in self.plan.axes]] / self.plan.spacing).astype(int)
                )
            self._closing = len(self.evaluator.data_loader), passes, self._writing_seconds()
        scans, passes, writing = self._closing
        validation = scans * (0.06 + passes * 0.4 * step_seconds * ranks.count() / self.settings.batch_size)
        return writing + min(validation, _VALIDATION_SHARE * self.schedule.budget.seconds)

    def _choose_weights(self) -> None:
        if self.settings.keep == "best":
            path = self.checkpoint.folder / BEST
            if best := ranks.gather(read_checkpoint(path) if ranks.rank() == 0 and path.is_file() else None)[0]:
                self.network.load_state_dict(best["network"])
                say(f"Keeping the weights of step {best['step']}, which had the best held-out Dice")
            else:
                say("note: no epoch was scored on held-out cases, so the last weights are kept.")

    def _validate(self) -> list[OrganScore]:
        if not (total := len(self.evaluator.data_loader.dataset)):
            return []
        self.evaluator.deadline = time.monotonic() + self.schedule.budget.left() - self._writing_seconds()
        self.evaluator.run(max(self.trainer.state.epoch, 1))
        scores = self.metric.scores
        done = len({score.case for score in scores})
        if done < total:
            say(f"Time allowed validating {done} of {total} held-out cases; 'voxmix evaluate' scores them all.")
        if scores:
            say(summary_table(scores))
        return scores

    def _record(self, identity: dict[str, Any], scores: list[OrganScore]) -> Record:
        spacings, device = [one.spacing for one in self.surveys], self.trainer.state.device
        one_rank = (
            torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
        )
        return Record(
            variant=identity["variant"],
            preset=self.settings.preset,
            plan=self.plan.to_dict(),
            architecture=self.architecture | {"parameter_ratio": 0}
            if "heads" in self.architecture
            else self.architecture,
            parameters=count_parameters(self.network),
            identity=identity,
            scan_hashes=sorted({one.scan_hash for one in self.surveys}),
            data={
                "cases": len(self.surveys),
                "patients": len({case.patient for case in self.dataset.cases}),
                "held_out": len(self.evaluator.data_loader.dataset),
                "validated": len({score.case for score in scores}),
                "tolerance_mm": self.settings.tolerance_mm,
                "kept": self.settings.keep,
                "spacing_range": np.round([np.min(spacings, axis=0), np.max(spacings, axis=0)], 3).tolist(),
                "credit": self.dataset.description.credit,
            },
            steps=self.trainer.state.iteration,
            minutes=math.ceil(self.schedule.budget.spent() / 6) / 10,
            hardware=f"{ranks.count()} × {one_rank}" if ranks.count() > 1 else one_rank,
            history=self.history.entries,
            validation=summarise(scores),
            versions=versions(),
        )


@contextmanager
def _plain_failures(out: Path) -> Iterator[None]:
    """Say in one line that the disk is full, the GPU is full or a loader worker has died."""
    again = "The last checkpoint is intact, and the same command goes on from it."
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise VoxmixError("the GPU ran out of memory. Lower --batch_size or --patch_size.") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise VoxmixError(f"{out}: the disk is full. Free some space. {again}") from error
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        cause = "a loader worker died, most often for lack of memory or shared memory. Lower --num_workers."
        raise VoxmixError(f"{cause} {again}") from error
