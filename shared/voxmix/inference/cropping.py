"""Showing a model only the box round some organs, which a coarse model finds. Many of TotalSegmentator's need that."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from ..bundle.catalog import find_trained
from ..bundle.launch import open_config
from ..config.settings import Settings
from ..errors import VoxmixError, some
from ..image.volume import bounding_box
from ..util.names import plain
from .focus import named_values
from .predictor import Predictor, load_predictor
from .preprocess import as_volume


class CropToOrgansd(Transform):
    """Add ``organ_crop``, which marks on the loaded scan the box round ``organs``, as ``settings.locator`` sees it.

    Without a locator the scan is taken whole, but only if the user has asked for an exhaustive search.
    """

    def __init__(self, settings: Settings, device: torch.device, organs: Sequence[str], margin_mm: float) -> None:
        self.settings, self.device, self.organs, self.margin_mm = settings, device, organs, margin_mm

    @cached_property
    def coarse(self) -> tuple[Predictor, list[int]] | None:
        """The locator, and its label values for the organs."""
        settings, organs = self.settings, some(self.organs, 10)
        if not settings.locator:
            if "search" in settings.given and settings.search == "exhaustive":
                return None
            raise VoxmixError(
                f"{settings.bundle_root}: is meant only for a crop round {organs}, and gives false organs elsewhere. "
                "Pass a bundle that finds those as --locator, or --search exhaustive if the scans are cropped already."
            )
        shared = {"device": self.device, "runtime": settings.runtime, "precision": settings.precision}
        workflow = open_config(find_trained(settings.locator), "inference", shared).start()
        values = named_values(workflow.get("plan"))
        if lacking := [organ for organ in self.organs if plain(organ) not in values]:
            raise VoxmixError(
                f"{settings.locator}: has no organ called {some(lacking)}. Choose a --locator that finds {organs}."
            )
        return load_predictor(workflow), [value for organ in self.organs for value in values[plain(organ)]]

    def load_bundles(self) -> None:
        self.coarse  # noqa: B018

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if "organ_crop" in data or not self.coarse:  # an ensemble's member takes that of the first
            return dict(data)
        predictor, values = self.coarse
        paths = data.get("paths", ["the scan"])
        mask = as_volume(predictor({"image": data["image"], "paths": paths})["pred"])
        if not (box := bounding_box(np.isin(mask.array[0], values))):
            raise VoxmixError(
                f"{paths[0]}: the locator finds no {some(self.organs, 10)}, so there is nothing to crop to. "
                "Check that the scan shows that."
            )
        margins = [int(self.margin_mm / np.float32(side)) for side in mask.spacing]
        crop = np.zeros(mask.shape, bool)
        crop[*(slice(max(part.start - more, 0), part.stop + more) for part, more in zip(box, margins, strict=True))] = 1
        return {**data, "organ_crop": crop}
