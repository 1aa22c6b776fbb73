"""What a self-supervised run does round its trainer, and its evaluation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..bundle.card import CURVE
from ..bundle.catalog import WEIGHTS
from ..config.workflow import Workflow
from ..errors import VoxmixError
from ..inference.evaluation import open_evaluation
from ..report.curves import draw_pretext_curves, draw_restorations
from ..util import ranks
from ..util.console import columns, say
from ..util.csv_files import write_csv
from ..util.weights import load_weights
from .pretext import PretextMonitor, restorations
from .run_folder import LOGS
from .task import Result, TrainingTask

RESTORED = "restored.png"
_CROPS_PER_SCAN = 4


def measure_table(measures: dict[str, float]) -> str:
    return columns([["on held-out scans", "value"], *([name, f"{value:.3f}"] for name, value in measures.items())])


class Pretraining(TrainingTask):
    """Its bundle is an encoder, which ``--pretrained`` takes."""

    @property
    def held_out(self) -> int:
        return len(self.history.monitor.dataset)

    def prepare(self) -> None:
        if self.recipe.settings.batch_size == 1:
            say("warning: with one crop in a batch the contrastive task has no negatives, and its loss is always 0.")

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.schedule.reserve = lambda step_seconds: 8 + self.history.monitor.batches * step_seconds / 2
        yield

    def draw(self) -> None:
        draw_pretext_curves(self.recipe.settings.output_dir / LOGS / CURVE.name, self.history.entries)
        self._draw_slices()

    def _draw_slices(self) -> None:
        """They show patients, so they go with the logs, which are never packed."""
        views = self.history.monitor.dataset if self.held_out else self.patches
        slices = restorations(self.network, views, self.trainer.state.device).numpy()
        title = f"{'Held-out' if self.held_out else 'Training'} scans, step {self.trainer.state.iteration}"
        draw_restorations(self.recipe.settings.output_dir / LOGS / RESTORED, slices, title)

    def finish(self) -> Result:
        monitor: Any = self.history.monitor
        if measures := monitor.measure(self.trainer.state.device, monitor.batches):
            say(measure_table(measures))
        if ranks.rank() == 0:
            self._draw_slices()
        views = 2 * monitor.batches * monitor.dataset.batch_size
        return Result({"pretext": measures} if measures else {}, {"views": views})


def evaluate_encoder(workflow: Workflow) -> None:
    """Measure a pretrained bundle's tasks on the scans of a folder that it was not trained on."""
    recipe = open_evaluation(workflow)
    settings, out = recipe.settings, recipe.settings.output_dir
    recipe.cases.require_fit(recipe.cases.require(), recipe.plan)
    if not recipe.unseen:
        raise VoxmixError(f"{settings.dataset_dir}: the encoder has seen every patient here. Give other scans.")
    monitor: PretextMonitor = workflow.get("monitor")
    views, device = monitor.dataset, workflow.get("device")
    load_weights(monitor.network, settings.bundle_root / WEIGHTS)
    batches = math.ceil(_CROPS_PER_SCAN * len(views) / views.batch_size)
    measures = monitor.measure(device, batches)
    counts = {"scans": len(views), "views": 2 * batches * views.batch_size}
    write_csv(out / "pretext.csv", [*counts, *measures], [[*counts.values(), *measures.values()]])
    draw_restorations(out / RESTORED, restorations(monitor.network, views, device).numpy(), "Unseen scans")
    say(f"{measure_table(measures)}\nFrom {counts['views']} views of {len(views)} scans. The files are in {out}")
