"""What the self-supervised bundle's configs run: its plan, its training, and its evaluation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..bundle.catalog import WEIGHTS
from ..bundle.guard import check_config
from ..bundle.settings import Settings
from ..errors import VoxmixError
from ..inference.folder import require_trained
from ..nets.pretext import PretextNetwork
from ..planning.cohort import Cohort, Items
from ..planning.unlabelled import FOREGROUND
from ..report.curves import draw_pretext_curves, draw_restorations
from ..store.card import CURVE
from ..store.record import read_record
from ..store.writing import write_bundle
from ..transforms.plan import Plan, coarsen, make_plan
from ..util import ranks
from ..util.console import columns, say
from ..util.csv_files import write_csv
from ..util.files import check_writable
from ..util.weights import load_weights
from . import run_folder as folder
from .initial_weights import load_pretrained
from .pretext import PretextMonitor, restorations
from .resumable import Run

RESTORED = "restored.png"
#: A fitted spacing is coarse enough for a scan's foreground to be three times this many crops at most.
_CROPS = 8


def choose_plan(settings: Settings, cases: Cohort, data: Items, stored: Plan, trained: bool) -> Plan:
    """The plan of the unlabelled ``data``. Crops and voxels are square in the slice plane, in which views turn."""
    patch_size, spacing = (None if value == "auto" else value for value in (settings.patch_size, settings.spacing))
    for name, triple in (("patch_size", patch_size), ("spacing", spacing)):
        if triple and triple[1] != triple[2]:
            raise VoxmixError(f"{name} is {triple}, which would give a quarter turn away. Make its last two equal.")
    if trained and (settings.keep_plan or not data):
        return stored
    if not data:
        return replace(stored, patch_size=patch_size or stored.patch_size)
    dataset = cases.dataset_of(data)
    surveys = cases.surveyor.all(dataset.cases)
    plan = make_plan(
        surveys,
        FOREGROUND,
        dataset.description.channels,
        spacing=spacing,
        patch_size=patch_size or stored.patch_size,
        mirror_axes=(),
        ct_window=None if settings.ct_window == "auto" else settings.ct_window,
        normalise="unit",
    )
    sides = np.array([plan.spacing[0], *[max(plan.spacing[1:])] * 2])
    if not patch_size:
        if not spacing:
            extent_mm = plan.ordered(np.median([one.extent for one in surveys], axis=0))
            sides = coarsen(sides, extent_mm, _CROPS * settings.patch_voxels)
        small = (
            plan.ordered(np.percentile([np.multiply(one.shape, one.spacing) for one in surveys], 10, axis=0)) / sides
        )
        fitting = np.minimum([small[0], *[small[1:].min()] * 2], settings.patch_voxels ** (1 / 3) + 0.5)
        patch_size = (np.maximum(fitting // 8, 2) * 8).astype(int).tolist()
    return replace(plan, spacing=[float(f"{side:.5g}") for side in sides], patch_size=patch_size, single_piece=[])


def start_network(network: PretextNetwork, device: torch.device, settings: Settings, plan: Plan) -> PretextNetwork:
    """``network`` on its device. Pretrained weights go into its encoder; the tasks' heads start afresh."""
    if settings.pretrained:
        load_pretrained(network.encoder, settings, plan, settings.encoder)
    if settings.compile:
        network.compile()
    return network.to(device)


def refuse_prediction(settings: Settings, trained: bool) -> None:
    root, first = settings.bundle_root, "" if trained else "pretrain it, and then "
    encoder = read_record(root).identity["encoder"] if trained else "swin_unetr"
    raise VoxmixError(
        f"{root}: learns from unlabelled scans, so it cannot segment. To use it, {first}run "
        f"'voxmix train {encoder} DATA RUN --pretrained {root if trained else 'PRETRAINED'}'."
    )


def measure_table(measures: dict[str, float]) -> str:
    return columns([["on held-out scans", "value"], *([name, f"{value:.3f}"] for name, value in measures.items())])


class PretrainingRun(Run):
    """Resumes or starts the trainer, and leaves a bundle in ``output_dir`` that ``--pretrained`` takes."""

    network: Any

    @property
    def held_out(self) -> int:
        return len(self.history.monitor.dataset)

    def _prepare(self) -> None:
        if self.settings.batch_size == 1:
            say("warning: with one crop in a batch the contrastive task has no negatives, and its loss is always 0.")

    @contextmanager
    def _training(self) -> Iterator[None]:
        self.schedule.reserve = lambda step_seconds: 8 + self.history.monitor.batches * step_seconds / 2
        yield

    def _draw(self) -> None:
        draw_pretext_curves(self.out / folder.LOGS / CURVE.name, self.history.entries)
        self._draw_slices()

    def _draw_slices(self) -> None:
        """They show patients, so they go with the logs, which are never packed."""
        views = self.history.monitor.dataset if self.held_out else self.trainer.data_loader.dataset
        slices = restorations(self.network, views, self.trainer.state.device).numpy()
        title = f"{'Held-out' if self.held_out else 'Training'} scans, step {self.trainer.state.iteration}"
        draw_restorations(self.out / folder.LOGS / RESTORED, slices, title)

    def _finish(self, identity: dict[str, Any]) -> None:
        monitor: Any = self.history.monitor
        if measures := monitor.measure(self.trainer.state.device, monitor.batches):
            say(measure_table(measures))
        if ranks.rank() == 0:
            self._draw_slices()
            views = 2 * monitor.batches * monitor.dataset.batch_size
            record = self._record(identity, {"pretext": measures} if measures else {}, views=views)
            write_bundle(self.out, self.settings, record, self.network)


class PretextEvaluation:
    """Measures a pretrained bundle's tasks on the scans of a folder that it was not trained on."""

    def __init__(self, settings: Settings, cases: Cohort, trained: bool, crops_per_scan: int = 4) -> None:
        self.settings, self.cases, self.trained, self.crops_per_scan = settings, cases, trained, crops_per_scan

    @property
    def unseen(self) -> Items:
        known = self.trained and self.settings.dataset_dir
        return self.cases.unseen(set(read_record(self.settings.bundle_root).scan_hashes)) if known else []

    def require(self, plan: Plan) -> None:
        check_config("evaluation", self.settings)
        require_trained(self.settings, self.trained)
        check_writable(self.settings.output_dir)
        self.cases.require_fit(self.cases.require(), plan)
        if not self.unseen:
            raise VoxmixError(
                f"{self.settings.dataset_dir}: the encoder has seen every patient here. Give other scans."
            )

    def __call__(self, monitor: PretextMonitor, device: torch.device) -> None:
        out: Path = self.settings.output_dir
        load_weights(monitor.network, self.settings.bundle_root / WEIGHTS)
        views = monitor.dataset
        batches = math.ceil(self.crops_per_scan * len(views) / views.batch_size)
        measures = monitor.measure(device, batches)
        counts = {"scans": len(views), "views": 2 * batches * views.batch_size}
        write_csv(out / "pretext.csv", [*counts, *measures], [[*counts.values(), *measures.values()]])
        draw_restorations(out / RESTORED, restorations(monitor.network, views, device).numpy(), "Unseen scans")
        say(f"{measure_table(measures)}\nFrom {counts['views']} views of {len(views)} scans. The files are in {out}")
