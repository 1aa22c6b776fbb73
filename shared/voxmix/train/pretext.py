"""The losses of the three self-supervised tasks, and how well they are solved on held-out scans."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from monai.engines import SupervisedTrainer
from torch import Tensor, nn
from torch.nn import functional as F

from .. import ranks
from ..console import progress
from ..data.patches import PatchDataset, PatchLoader
from ..data.views import VIEW_KEYS
from ..nets.pretext import Answers, PretextNetwork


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
        found = defaultdict(list)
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
                found[name].append(value)
        return {name: ranks.total(torch.stack(values).mean()).item() / ranks.count() for name, values in found.items()}


@torch.no_grad()
def restorations(network: PretextNetwork, dataset: PatchDataset, device: torch.device, count: int = 4) -> Tensor:
    """(count, 3, h, w): the middle slice of a few views, as they were, corrupted, and restored."""
    rows = []
    for number in range(count):
        original, image = (dataset[number][key][:1] for key in ("original", "image"))
        restored = network.eval().answers(image.to(device)).restored.cpu()
        rows.append(torch.cat([original, image, restored])[:, 0, image.shape[2] // 2])
    return torch.stack(rows)
