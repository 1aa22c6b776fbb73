"""A cheap look at held-out patches, for the learning curve."""

from collections.abc import Callable, Sequence

import torch
from monai.engines import SupervisedTrainer
from torch import Tensor, nn

from .. import ranks
from ..data.patches import PatchDataset, PatchLoader
from ..nets.outputs import finest
from .loss import Target, annotated, region_target, split_target


class PatchMonitor:
    """The loss and the organs' mean Dice on the same ``batches`` of unaugmented patches every time."""

    def __init__(
        self,
        network: nn.Module,
        dataset: PatchDataset,
        loss: Callable[[Tensor, Target], Tensor],
        batches: int,
        regions: Sequence[Sequence[int]] = (),
    ) -> None:
        self.network, self.dataset, self.loss = network, dataset, loss
        self.regions = regions or dataset.cache.plan.region_classes
        self.batches = batches if len(dataset) else 0

    @torch.no_grad()
    def __call__(self, engine: SupervisedTrainer) -> dict[str, float]:
        if not self.batches:
            return {}
        self.network.eval()
        losses, counts = [], []
        for _, batch in zip(range(self.batches), PatchLoader(self.dataset), strict=False):
            image, target = engine.prepare_batch(batch, engine.state.device)
            with torch.autocast("cuda", enabled=engine.amp, **engine.amp_kwargs):
                outputs = self.network(image)
                losses.append(self.loss(outputs, target))
            found, truth, contoured = self._masks(finest(outputs), target)
            if (known := annotated(target)) is not None:
                found = found & known
            counts.append((torch.stack([2 * (found & truth).sum(2), found.sum(2) + truth.sum(2)]) * contoured).sum(1))
        overlap, size = ranks.total(torch.stack(counts).sum(0))
        loss = ranks.total(torch.stack(losses).mean()) / ranks.count()
        return {"val_loss": loss.item(), "val_dice": (overlap / size).nanmean().nan_to_num().item()}

    def _masks(self, logits: Tensor, target: Target) -> tuple[Tensor, Tensor, Tensor]:
        """Each organ's or region's predicted and true mask, flattened, and whether it was contoured."""
        if self.regions:
            truth, contoured = region_target(target, self.regions)
            return logits.flatten(2) > 0, truth.flatten(2), contoured
        label, contoured = split_target(target, logits)
        organs = torch.arange(1, logits.shape[1], device=label.device)[:, None]
        return logits.max(1, keepdim=True).indices.flatten(2) == organs, label.flatten(2) == organs, contoured[:, 1:]
