"""Averaging several trained bundles, each on its own plan's grid."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform

from ..bundle.catalog import LOCATOR, WEIGHTS, find_trained
from ..bundle.config import RunConfig
from ..bundle.launch import open_config
from ..bundle.settings import Settings
from ..errors import VoxmixError
from ..image.resample import apply_matrices, axis_matrices
from ..image.top_k import TopK, Scores, blocks, on_host, turned
from ..review.agreement import Agreement
from ..store.record import other_folds
from ..transforms.plan import Plan
from ..util.weights import load_weights
from .focus import aim
from .locating import whole
from .logits import mixed
from .postprocess import ToScanGridd, sparing
from .preprocess import ToPlanGridd, as_tensor
from .search import Search
from .speed import add_runtime
from .windows import SlidingWindows

#: Agreement is measured among this many members at most, which takes a byte a voxel for each.
_VOTERS = 8


def add_search(inferer: Any, settings: Settings) -> None:
    """Give the inferer of a bundle from before ``search`` the one that is asked for."""
    if isinstance(inferer, SlidingWindows) and inferer.search is None and "search" in settings.given:
        inferer.search = Search(settings.config.get("plan"), settings.search, settings.bundle_root / LOCATOR)


def member_config(folder: Path, settings: Settings, device: str | torch.device, **own: Any) -> RunConfig:
    """Another bundle's inference config, set to cover a scan as ``settings`` say."""
    shared: dict[str, Any] = {
        name: settings.values[name] for name in ("search", "mirror", "overlap") if name in settings.values
    }
    return open_config(folder, "inference", {"device": device, **shared, **own})


class Member:
    """Another bundle's network, plan and inferer, built from its own inference config."""

    def __init__(self, folder: Path, settings: Settings, device: torch.device, **own: Any) -> None:
        config = member_config(folder, settings, device, **own)
        self.plan, self.inferer, self.network = map(config.get, ("plan", "inferer", "network"))
        self.device, self.amp, self.amp_dtype = torch.device(device), settings.amp, getattr(torch, settings.amp_dtype)
        add_search(self.inferer, config.get("settings"))
        add_runtime(self.inferer, settings)
        load_weights(self.network.eval(), folder / WEIGHTS)

    @torch.no_grad()
    def __call__(self, data: Mapping[str, Any]) -> Scores:
        """The probabilities on its own grid, turned to the axes of the item's ``trace``."""
        item = ToPlanGridd(self.plan)({**data, "image": as_tensor(data["scan"])})
        aim(self.inferer, item)
        image, options = item["image"][None].to(self.device), sparing(self.inferer, ToScanGridd(self.plan), item)
        with torch.autocast("cuda", self.amp_dtype, enabled=self.amp and self.device.type == "cuda"):
            scores = on_host(self.inferer(image, self.network, **options)[0])
        return turned(scores, item["trace"].axes, data["trace"].axes)


class AverageEnsembled(MapTransform):
    """Replace the probabilities in ``pred`` by their mean with the other ``folds`` and ``settings.ensemble``.

    The item's ``agreement`` becomes that of the members.
    """

    takes_leading = True

    def __init__(
        self, settings: Settings, plan: Plan, device: torch.device, folds: Mapping[str, str] | None = None
    ) -> None:
        super().__init__("pred")
        self.settings, self.plan, self.device, self.folds = settings, plan, device, folds or {}

    @cached_property
    def folders(self) -> list[Path]:
        given = [
            one for folder in map(find_trained, self.settings.ensemble or ()) for one in (folder, *other_folds(folder))
        ]
        return [*other_folds(self.settings.bundle_root, self.folds), *given]

    @cached_property
    def members(self) -> list[Member]:
        members = []
        for folder in self.folders:
            members.append(member := Member(folder, self.settings, self.device))
            if any(
                getattr(member.plan, name) != getattr(self.plan, name) for name in ("labels", "channels", "regions")
            ):
                raise VoxmixError(
                    f"{folder}: has other organs or channels than {self.settings.bundle_root}. "
                    "An ensemble's bundles must agree in both."
                )
            if self.plan.regions and member.plan.painted != self.plan.painted:
                raise VoxmixError(
                    f"{folder}: turns regions into labels in another way than {self.settings.bundle_root}. "
                    "Average nnU-Net's models of regions only with each other."
                )
        return members

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not self.members:
            return dict(data)
        mean = data["pred"] if isinstance(data["pred"], TopK) else np.array(on_host(data["pred"]))
        votes = [mean.classes[0].copy() if isinstance(mean, TopK) else _likeliest(mean)]
        for count, member in enumerate(self.members, start=1):
            painted = self.plan.painted if count <= len(self.folds) else None
            own = _include(mean, count, member(data), data["trace"].spacing, painted)
            votes = [*votes, own][:_VOTERS]
        (agreement := Agreement("ensemble")).add(votes, mean.shape[0])
        return {**data, "pred": mean if isinstance(mean, TopK) else torch.from_numpy(mean), "agreement": agreement}


def _likeliest(scores: np.ndarray) -> np.ndarray:
    """As ``argmax``, which is slow across channels and copies them all."""
    best, classes = scores[0].copy(), np.zeros(scores.shape[1:], np.min_scalar_type(len(scores) - 1))
    for number, channel in enumerate(scores[1:], start=1):
        classes[channel > best] = number
        np.maximum(best, channel, out=best)
    return classes


def _include(
    mean: Scores, count: int, theirs: Scores, spacing: Sequence[float], painted: list[int] | None = None
) -> np.ndarray:
    """Make ``mean``, which is of ``count`` bundles, that of one more, whose grid may be another.

    Returns:
        That bundle's own classes, on the grid of ``mean``.
    """
    classes = np.zeros(mean.shape[1:], np.min_scalar_type(mean.shape[0] - 1))
    matrices = axis_matrices(theirs.shape[1:], mean.shape[1:], spacing, order=1)
    for target, source, cut in blocks(matrices, whole(mean.shape[1:])):
        resampled = np.stack([apply_matrices(channel, cut) for channel in theirs[:, *source]])
        if painted is None:
            mean[:, *target] = (mean[:, *target] * count + resampled) / (count + 1)
        else:  # nnU-Net's folds, which share a grid
            mean[:, *target] = mixed(mean, count, theirs, target, painted)
        classes[target] = _likeliest(resampled)
    return classes
