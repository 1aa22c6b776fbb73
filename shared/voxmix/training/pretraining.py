"""Self-supervised pretraining: the views of a crop, the three tasks' losses, the run, and its evaluation."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.engines import SupervisedTrainer
from monai.transforms import Randomizable, Transform
from torch import Tensor, nn
from torch.nn import functional as F

from ..bundle.card import CURVE
from ..bundle.catalog import WEIGHTS
from ..config.workflow import Workflow
from ..errors import VoxmixError
from ..image.resample import apply_matrices, axis_matrices
from ..inference.evaluation import open_evaluation
from ..nets.pretext import Answers, PretextNetwork
from ..report.curves import draw_pretext_curves, draw_restorations
from ..transforms.patches import PatchDataset, PatchLoader
from ..util import ranks
from ..util.console import columns, progress, say
from ..util.files import write_csv
from ..util.weights import load_weights
from .run_folder import LOGS
from .task import Result, TrainingTask

RESTORED = "restored.png"
_CROPS_PER_SCAN = 4


class CropInsided(Randomizable, Transform):
    """Replace ``image`` by a crop round a random voxel of its foreground, moved so as to lie inside the scan.

    A scan that is smaller than the crop is stretched to fill it, equally along both axes of the slice plane. Padding
    would show how a view was turned, and be trivial to paint in.
    """

    def __init__(self, patch_size: Sequence[int]) -> None:
        self.patch_size = np.array(patch_size)

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        image, positions = data["image"], data["positions"]
        shape = np.array(image.shape[1:])
        size = np.minimum(self.patch_size, shape)
        size[1:] = size[1:].min()
        centre = positions[self.R.randint(len(positions)), 1:] if len(positions) else shape // 2
        start = np.clip(centre - size // 2, 0, shape - size)
        crop = image[:, *map(slice, start, start + size)].astype(np.float32)
        if (size < self.patch_size).any():
            matrices = axis_matrices(size.tolist(), self.patch_size.tolist(), (1, 1, 1), order=1)
            crop = np.stack([apply_matrices(channel, matrices) for channel in crop])
        return {"image": crop}


class TwoTurnedViewsd(Randomizable, Transform):
    """Replace ``image`` by two views of it, each turned in the slice plane by its own number of quarter ``turns``."""

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        turns = self.R.randint(4, size=2).astype(np.int64)
        return {**data, "image": np.stack([np.rot90(data["image"], k, axes=(2, 3)) for k in turns]), "turns": turns}


class CutOutd(Randomizable, Transform):
    """Fill random boxes of each view with noise until they cover ``share`` of it, overlaps counted once.

    The views as they were become ``original``, and ``cut`` marks the voxels.

    Args:
        sides: the least and the greatest side of a box, as shares of the view's.
    """

    def __init__(self, share: float = 0.3, sides: Sequence[float] = (0.05, 0.25)) -> None:
        self.share, self.sides = share, sides

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        original = data["image"]
        cut = np.stack([self._boxes(np.array(view.shape[1:]))[None] for view in original])
        # Gaussian noise whose three deviations span each channel's range, as the reference's spans 0 to 1.
        low, high = np.percentile(original[:, :, ::2, ::2, ::2], [0.5, 99.5], axis=(2, 3, 4), keepdims=True)
        noise = low + (high - low) * np.clip(0.5 + self.R.standard_normal(original.shape) / 6, 0, 1)
        return {**data, "image": np.where(cut, noise, original).astype(np.float32), "original": original, "cut": cut}

    def _boxes(self, shape: np.ndarray) -> np.ndarray:
        cut, lacking = np.zeros(shape, bool), self.share * shape.prod()
        while lacking > 0:
            sizes = np.ceil(self.R.uniform(*self.sides, (64, 3)) * shape).astype(int)
            starts = self.R.randint(1 - sizes, shape)  # so that the border is cut as often as the middle
            for low, high in zip(np.maximum(starts, 0).tolist(), (starts + sizes).tolist(), strict=True):
                if lacking > 0:
                    box = cut[*map(slice, low, high)]
                    lacking -= box.size - np.count_nonzero(box)
                    box[...] = True
        return cut


#: What the transforms above leave for a batch.
VIEW_KEYS = ("image", "original", "turns", "cut")


class Truth(NamedTuple):
    """For each view: its voxels before the cut-out, its quarter turns, and which voxels were cut out."""

    original: Tensor
    turns: Tensor
    cut: Tensor


def prepare_views(batch: Mapping[str, Any], device: torch.device, non_blocking: bool = False) -> tuple[Tensor, Truth]:
    """All views as one batch, the two of each crop side by side."""
    image, *truth = (batch[key].flatten(0, 1).to(device, non_blocking=non_blocking) for key in VIEW_KEYS)
    return image, Truth(*truth)


def contrastive_loss(embedding: Tensor, temperature: float = 0.5) -> Tensor:
    """NT-Xent: each view must pick its partner, by cosine similarity, from all other views of all ranks."""
    unit = F.normalize(ranks.joined(embedding.float()), dim=1)
    with torch.autocast(unit.device.type, enabled=False):
        similarity = unit @ unit.T / temperature
    places = torch.arange(len(unit), device=unit.device)
    return F.cross_entropy(similarity.masked_fill(places[:, None] == places, -torch.inf), places ^ 1)


class PretextLoss(nn.Module):
    """The weighted sum of L1 over the whole view, the turn's cross-entropy, and :func:`contrastive_loss`.

    Attributes:
        parts: the three losses of the latest call, unweighted.
    """

    def __init__(
        self, temperature: float = 0.5, inpainting: float = 1.0, rotation: float = 1.0, contrast: float = 1.0
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.weights = {"inpainting": inpainting, "rotation": rotation, "contrast": contrast}
        self.parts: dict[str, Tensor] = {}

    def forward(self, answers: Answers, truth: Truth) -> Tensor:
        parts = {
            "inpainting": F.l1_loss(answers.restored.float(), truth.original),
            "rotation": F.cross_entropy(answers.rotation.float(), truth.turns),
            "contrast": contrastive_loss(answers.embedding, self.temperature),
        }
        self.parts = {name: part.detach() for name, part in parts.items()}
        return torch.stack([self.weights[name] * part for name, part in parts.items()]).sum()


class PretextMonitor:
    """Each loss on the same ``batches`` of held-out views every time, with three plainer measures.

    ``rotation_accuracy`` is the share of turns told right. ``cut_error`` is the mean absolute error on the cut-out
    voxels alone, and ``mean_fill_error`` that of filling them with the mean of the view's other voxels.
    """

    def __init__(self, network: PretextNetwork, dataset: PatchDataset, loss: nn.Module, batches: int) -> None:
        self.network, self.dataset, self.loss = network, dataset, loss
        self.batches = batches if len(dataset) else 0

    def __call__(self, engine: SupervisedTrainer) -> dict[str, float]:
        return {f"val_{name}": value for name, value in self.measure(engine.state.device, self.batches).items()}

    @torch.no_grad()
    def measure(self, device: torch.device, batches: int) -> dict[str, float]:
        self.network.eval()
        batch_values = defaultdict(list)
        for _, batch in zip(progress(range(batches), "held-out", leave=False), PatchLoader(self.dataset), strict=False):
            image, truth = prepare_views(batch, device)
            answers, cut = self.network.answers(image), truth.cut.expand_as(image)
            visible = truth.original.masked_fill(cut, torch.nan).nanmean((2, 3, 4), keepdim=True)
            measures = {
                "loss": self.loss(answers, truth),
                **getattr(self.loss, "parts", {}),
                "rotation_accuracy": (answers.rotation.argmax(1) == truth.turns).float().mean(),
                "cut_error": (answers.restored - truth.original)[cut].abs().mean(),
                "mean_fill_error": (visible - truth.original)[cut].abs().mean(),
            }
            for name, value in measures.items():
                batch_values[name].append(value)
        return {
            name: ranks.total(torch.stack(values).mean()).item() / ranks.count()
            for name, values in batch_values.items()
        }


@torch.no_grad()
def restorations(network: PretextNetwork, dataset: PatchDataset, device: torch.device, count: int = 4) -> Tensor:
    """(count, 3, h, w): the middle slice of a few views, as they were, corrupted, and restored."""
    rows = []
    for number in range(count):
        original, image = (dataset[number][key][:1] for key in ("original", "image"))
        restored = network.eval().answers(image.to(device)).restored.cpu()
        rows.append(torch.cat([original, image, restored])[:, 0, image.shape[2] // 2])
    return torch.stack(rows)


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
