"""A training handler for averaged.yaml."""

from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch.optim.swa_utils import AveragedModel


class AverageWeights:
    """Ends a run of ``steps`` on the mean of its weights over the last quarter."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def _start(self, engine: SupervisedTrainer) -> None:
        self.mean = AveragedModel(engine.network, use_buffers=True)

    def _after_step(self, engine: SupervisedTrainer) -> None:
        if engine.state.iteration > 0.75 * self.steps:
            self.mean.update_parameters(engine.network)
        if engine.state.iteration == self.steps:
            engine.network.load_state_dict(self.mean.module.state_dict())
