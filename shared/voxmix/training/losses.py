"""Dice plus cross-entropy with deep supervision, for fully and partly contoured cases."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from monai.losses import DeepSupervisionLoss
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import VoxmixError
from ..nets.outputs import Outputs, heads
from ..transforms.prepare import IGNORED
from ..util import ranks


class PartialLabels(NamedTuple):
    """Class numbers (batch, 1, d, h, w), and which classes (batch, classes) each sample's case has had drawn.

    A voxel that nobody has annotated has the number ``IGNORED``.
    """

    label: Tensor
    contoured: Tensor


Target = Tensor | PartialLabels
#: A logit whose probability is zero, and which float16 can still hold.
_NEVER = -1e4


def prepare_batch(batch: Mapping[str, Any], device: torch.device, non_blocking: bool = False) -> tuple[Tensor, Target]:
    """The input and the target. The target is a plain label tensor, which any loss takes, if all is annotated."""
    image, label = (batch[key].to(device, non_blocking=non_blocking) for key in ("image", "label"))
    complete = batch["contoured"].all() and batch["label"].max() < IGNORED
    return image, label if complete else PartialLabels(label, batch["contoured"].to(device))


def split_target(target: Target, logits: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(target, PartialLabels):
        return target
    return target, torch.ones(logits.shape[:2], dtype=torch.bool, device=logits.device)


def annotated(target: Target) -> Tensor | None:
    """Which voxels (batch, 1, voxels) count, or ``None`` if all do."""
    if isinstance(target, PartialLabels) and not (known := target.label.flatten(2) != IGNORED).all():
        return known
    return None


class DiceCrossEntropy(nn.Module):
    """Mean cross-entropy minus the organs' mean soft Dice, in float32. Dice sums over the batch and over all ranks.

    Where an organ was not contoured, its probability counts as background and the sample stays out of its Dice.
    Without ``batch_dice``, each sample has a Dice of its own.
    Ignored voxels are in neither term. With ``regions``, it is :class:`RegionDiceCrossEntropy`.
    """

    takes_partial_labels = True

    def __init__(self, smooth: float = 1e-5, regions: Sequence[Sequence[int]] = (), batch_dice: bool = True) -> None:
        super().__init__()
        self.smooth, self.regions, self.batch_dice = smooth, regions, batch_dice

    def forward(self, logits: Tensor, target: Target) -> Tensor:
        if self.regions:
            return RegionDiceCrossEntropy(self.regions, self.smooth, self.batch_dice)(logits, target)
        label, contoured = split_target(target, logits)
        label, known = label.flatten(2).long(), annotated(target)
        label = label if known is None else label * known
        log_p = logits.flatten(2).float().log_softmax(dim=1)
        picked = log_p.gather(1, label)
        if isinstance(target, PartialLabels):
            organs = contoured.clone()
            organs[:, 0] = False
            background = log_p.masked_fill(organs[..., None], -torch.inf).logsumexp(dim=1, keepdim=True)
            picked = torch.where(label == 0, background, picked)

        p = log_p.exp()
        truth = torch.zeros_like(p).scatter_(1, label, 1.0)
        return -_mean(picked, known) - _mean_dice(p, truth, contoured, known, self.smooth, self.batch_dice, first=1)


class RegionDiceCrossEntropy(nn.Module):
    """The same sum for overlapping ``regions`` of class numbers, with a sigmoid for each.

    A sample stays out of a region of which any class was not contoured.
    """

    takes_partial_labels = True

    def __init__(self, regions: Sequence[Sequence[int]], smooth: float = 1e-5, batch_dice: bool = True) -> None:
        super().__init__()
        self.regions, self.smooth, self.batch_dice = regions, smooth, batch_dice

    def forward(self, logits: Tensor, target: Target) -> Tensor:
        truth, contoured = region_target(target, self.regions)
        logits, truth = logits.flatten(2).float(), truth.flatten(2).float()
        entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
        known = annotated(target)
        mean = (entropy.mean(2) * contoured).mean() if known is None else _mean(entropy * contoured[..., None], known)
        return mean - _mean_dice(logits.sigmoid(), truth, contoured, known, self.smooth, self.batch_dice)


def region_target(target: Target, regions: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Each region's mask (batch, regions, d, h, w), and whether it was contoured (batch, regions)."""
    label = target.label if isinstance(target, PartialLabels) else target
    masks = torch.cat([torch.isin(label, label.new_tensor(classes)) for classes in regions], dim=1)
    if not isinstance(target, PartialLabels):
        return masks, masks.new_ones(masks.shape[:2])
    return masks, torch.stack([target.contoured[:, list(classes)].all(1) for classes in regions], dim=1)


def _mean(maps: Tensor, known: Tensor | None) -> Tensor:
    return maps.mean() if known is None else (maps * known).mean(1).sum() / known.sum().clamp(min=1)


def _mean_dice(
    p: Tensor, truth: Tensor, contoured: Tensor, known: Tensor | None, smooth: float, batch: bool, first: int = 0
) -> Tensor:
    """Over the maps from number ``first`` on that any sample has had drawn."""
    p = p if known is None else p * known
    by_sample = torch.stack([(p * truth).sum(2), p.sum(2) + truth.sum(2), torch.ones_like(p[..., 0])])
    by_sample = (by_sample * contoured)[..., first:]
    overlap, size, samples = ranks.total(by_sample.sum(1)) if batch else by_sample
    dice = (2 * overlap + smooth) / (size + smooth + 1e-8)
    drawn = samples > 0
    return (dice * drawn).sum() / drawn.sum().clamp(min=1)


class DeepSupervision(nn.Module):
    """The weighted sum of ``loss`` over a network's heads. Labels shrink to each head by nearest neighbour."""

    takes_partial_labels = True

    def __init__(self, loss: Callable[[Tensor, Target], Tensor], weights: Sequence[float]) -> None:
        super().__init__()
        self.loss, self.weights = loss, weights

    def forward(self, outputs: Outputs, target: Target) -> Tensor:
        logits = heads(outputs)
        weights = [*self.weights, *(self.weights[-1] / 2**extra for extra in range(1, len(logits)))]
        pairs = zip(weights, logits, strict=False)
        return torch.stack([weight * _apply(self.loss, head, _shrink(target, head)) for weight, head in pairs]).sum(0)


def for_any_batch(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """``loss``, made to take partly contoured cases and, if it is one of MONAI's or torch's, several heads."""
    if _is_stock(loss) and not isinstance(loss, DeepSupervisionLoss):
        return DeepSupervision(loss, [1.0])
    return loss if takes_partial_labels(loss) else _Folding(loss)


def takes_partial_labels(loss: object) -> bool:
    return getattr(loss, "takes_partial_labels", False)


def _is_stock(loss: object) -> bool:
    return type(loss).__module__.startswith(("monai.", "torch.nn.modules.loss"))


def is_for_classes(loss: object) -> bool:
    """Whether ``loss`` is known to take each map for a class. Of a user's own, only the user can tell."""
    if isinstance(loss, DeepSupervision | DeepSupervisionLoss):
        return is_for_classes(loss.loss)
    return _is_stock(loss) or (type(loss) is DiceCrossEntropy and not loss.regions)


class _Folding:
    takes_partial_labels = True

    def __init__(self, loss: Callable[..., Tensor]) -> None:
        self.loss = loss

    def __call__(self, outputs: Any, target: Any) -> Tensor:
        return _apply(self.loss, outputs, target)

    @property
    def parts(self) -> Mapping[str, Tensor]:
        return getattr(self.loss, "parts", {})


def _apply(loss: Callable[..., Tensor], outputs: Any, target: Target) -> Tensor:
    """A loss that knows only full labels sees each undrawn organ's probability as part of the background's.

    It sees an ignored voxel as background that was predicted with certainty.
    """
    if not isinstance(target, PartialLabels) or takes_partial_labels(loss):
        return loss(outputs, target)
    folded = [_fold(logits.float(), target) for logits in heads(outputs)]
    label = target.label * (target.label != IGNORED)
    return loss(folded[0] if isinstance(outputs, Tensor) and len(folded) == 1 else folded, label)


def _fold(logits: Tensor, target: PartialLabels) -> Tensor:
    label, contoured = split_target(_shrink(target, logits), logits)
    if logits.shape[:2] != contoured.shape:
        raise VoxmixError("this loss cannot leave out what nobody drew of a region. Use DiceCrossEntropy.")
    drawn = contoured[:, 1:, None, None, None]
    background = torch.cat([logits[:, :1], logits[:, 1:].masked_fill(drawn, _NEVER)], 1).logsumexp(1, keepdim=True)
    ignored = label == IGNORED
    return torch.cat([background.masked_fill(ignored, 0), logits[:, 1:].masked_fill(~drawn | ignored, _NEVER)], 1)


def _shrink(target: Target, logits: Tensor) -> Target:
    label = split_target(target, logits)[0]
    if label.shape[2:] != logits.shape[2:]:
        label = F.interpolate(label.float(), logits.shape[2:], mode="nearest-exact")
    return target._replace(label=label) if isinstance(target, PartialLabels) else label
