"""Averaging several trained bundles, each on its own plan's grid."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.transforms import Transform

from ..data.plan import Plan
from ..data.resample import apply_matrices, axis_matrices
from ..data.volume import reorient
from ..errors import VoxmixError
from ..infer.preprocess import ToPlanGridd, as_tensor
from ..store.catalog import WEIGHTS, find_trained
from ..weights import load_weights
from .settings import Settings


class Member:
    """Another bundle's network, plan and inferer, built from its own inference config."""

    def __init__(self, folder: Path, settings: Settings, device: torch.device) -> None:
        parser = ConfigParser()
        parser.read_config(folder / "configs" / "inference.json")
        parser.update({"bundle_root": folder, "device": device, "mirror": settings.mirror, "overlap": settings.overlap})
        if settings.search:
            parser["search"] = settings.search
        self.plan, self.inferer, self.network = map(parser.get_parsed_content, ("plan", "inferer", "network"))
        self.device, self.amp = torch.device(device), settings.amp
        load_weights(self.network.eval(), folder / WEIGHTS)

    @torch.no_grad()
    def __call__(self, data: Mapping[str, Any]) -> np.ndarray:
        image = ToPlanGridd(self.plan)({**data, "image": as_tensor(data["scan"])})["image"]
        with torch.autocast("cuda", enabled=self.amp and self.device.type == "cuda"):
            return self.inferer(image[None].to(self.device), self.network)[0].cpu().numpy()


class AverageEnsembled(Transform):
    """Replace the probabilities in ``pred`` by their mean with those of the bundles in ``settings.ensemble``."""

    def __init__(self, settings: Settings, plan: Plan, device: torch.device) -> None:
        self.settings, self.plan, self.device = settings, plan, device

    @cached_property
    def members(self) -> list[Member]:
        members = []
        for folder in map(find_trained, self.settings.ensemble or ()):
            members.append(member := Member(folder, self.settings, self.device))
            if any(
                getattr(member.plan, name) != getattr(self.plan, name) for name in ("labels", "channels", "regions")
            ):
                raise VoxmixError(
                    f"{folder}: has other organs or channels than {self.settings.bundle_root}. "
                    "An ensemble's bundles must agree in both."
                )
        return members

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not self.members:
            return dict(data)
        total = np.array(data["pred"].cpu().numpy())
        for member in self.members:
            theirs = reorient(member(data), member.plan.axes, self.plan.axes)
            matrices = axis_matrices(theirs.shape[1:], total.shape[1:], data["trace"].spacing, order=1)
            for index, channel in enumerate(theirs):
                total[index] += apply_matrices(channel, matrices)
        return {**data, "pred": torch.from_numpy(total / (1 + len(self.members)))}
