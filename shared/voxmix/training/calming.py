"""Ending a run with few patches that imitate other scanners.

The network keeps what those have taught it, and spends its last steps on scans as they really are.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ignite.engine import Events
from monai.engines import SupervisedTrainer

from ..transforms.augment import Augmentation
from .schedule import Schedule

#: The share of a run from which it is calm, and the factor on those augmentations' probabilities from then on.
CALM_FROM, CALM_FACTOR = 0.65, 0.25
#: The settings that bring those augmentations.
CALMED_SETTINGS = ("local_shading", "appearance", "foreign_bodies")


@contextmanager
def calming(trainer: SupervisedTrainer, schedule: Schedule) -> Iterator[None]:
    """It goes by the schedule's progress, so a resumed run is calm from the same step."""
    steps = trainer.data_loader.dataset.steps
    usual = {step: step.prob for step in steps if isinstance(step, Augmentation) and step.imitates_a_scanner}
    waiting = dict(usual)

    def calm_if_due() -> None:
        if waiting and schedule.progress >= CALM_FROM:
            for step in usual:
                step.prob = CALM_FACTOR * waiting.pop(step)
            trainer.data_loader.restart(trainer.state.iteration)  # its workers have copies of the steps

    try:
        with trainer.add_event_handler(Events.GET_BATCH_STARTED, calm_if_due):
            yield
    finally:
        for step, prob in usual.items():
            step.prob = prob
