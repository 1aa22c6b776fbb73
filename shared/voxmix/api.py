"""voxmix from Python: :func:`load`, :func:`score` and :func:`train`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .bundle.catalog import find_trained
from .bundle.launch import open_config, plain_errors, run_bundle
from .config.settings import OUTPUT, PATHS, RUN
from .config.tree import literal
from .dataset.description import default_names
from .errors import VoxmixError, some
from .image.volume import Volume, as_mask, as_scan
from .inference.focus import narrowed
from .inference.predictor import check_prediction, load_predictor, training_facts
from .inference.preprocess import as_tensor, as_volume
from .inference.saving import mask_doubts
from .metrics.case import score_case
from .metrics.table import OrganScore
from .review.calibration import review_organs
from .review.confidence import OrganReview

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Prediction:
    """One scan's result, on its own grid and in its own axes.

    Attributes:
        mask: label values, with the scan's spatial shape.
        probabilities: if they were asked for, (classes, *shape): the background, then ``labels`` in their order.
        affine: from indices to RAS millimetres, as nibabel gives it.
        labels: each organ's name by its label value.
        warnings: what is unusual about the scan or the mask, and what the clean-up removed.
        review: each organ's confidence, volume and slices to look at, as ``review.csv`` has them.
    """

    mask: np.ndarray = field(repr=False)
    probabilities: np.ndarray | None = field(repr=False)
    affine: np.ndarray = field(repr=False)
    labels: dict[int, str]
    warnings: list[str]
    review: list[OrganReview] = field(default_factory=list, repr=False)

    @property
    def confidence(self) -> dict[int, float | None]:
        """Each organ's estimated Dice by its label value. Higher means more likely right."""
        return {organ.label: organ.confidence for organ in self.review}


class Model:
    """A trained bundle, ready to segment. It is built from the bundle's ``inference.json``, as the command is.

    Attributes:
        network: the torch module, with its weights.
        labels: each organ's name by its label value.
    """

    def __init__(self, bundle: PathLike, **settings: Any) -> None:
        self.folder = find_trained(Path(bundle))
        of_runs = {*RUN, *OUTPUT} - {"ensemble", "organs", "locator", "runtime", "precision"}
        if unusable := [name for name in settings if name in of_runs]:
            raise VoxmixError(f"load takes no {some(unusable)}. Give it the settings of prediction, such as mirror.")
        workflow = open_config(self.folder, "inference", settings).start()
        with plain_errors():
            check_prediction(workflow)
            self._predictor, self._plan = load_predictor(workflow), workflow.get("plan")
        self.network = self._predictor.network
        self.labels: dict[int, str] = narrowed(self._plan, workflow.get("settings").organs).labels

    def predict(
        self,
        scan: ArrayLike | PathLike | Sequence[PathLike],
        affine: ArrayLike | None = None,
        probabilities: bool = False,
    ) -> Prediction:
        """Segment one scan.

        Args:
            scan: an array in any axis order, with any channels first or last; or a file, one file a channel, or a
                folder with one DICOM series.
            affine: for an array, the 4×4 matrix from its indices to RAS millimetres, as nibabel gives it.

        Raises:
            VoxmixError: if the scan cannot be read, or does not suit the model.

        Example:
            >>> image = nibabel.load("ct.nii.gz")
            >>> voxmix.load("runs/pelvis").predict(image.get_fdata(), image.affine).mask
        """
        paths = scan if isinstance(scan, list | tuple) else [scan]
        if all(isinstance(path, str | os.PathLike) for path in paths):
            if affine is not None:
                raise VoxmixError("a file has its own affine. Give the path alone.")
            item: dict[str, Any] = {"image": [Path(path).expanduser() for path in paths]}  # type: ignore[arg-type]
        else:
            item = {"image": as_tensor(as_scan(scan, affine, self._plan.in_channels)), "paths": ["the array"]}
        with plain_errors():
            done = self._predictor(
                item | {"training": training_facts(self.folder), "keep_probabilities": probabilities}
            )
        predicted = as_volume(done["pred"])
        mask = Volume(np.ascontiguousarray(predicted.array[0]), predicted.affine)
        warnings = [*done.get("warnings", ()), *mask_doubts(mask, done)]
        review = review_organs(mask, done)
        return Prediction(mask.array, done.get("probabilities"), mask.affine, self.labels, warnings, review)


def load(bundle: PathLike, **settings: Any) -> Model:
    """A trained bundle, by folder or by name. ``settings`` are those of ``voxmix predict``, and ``device``."""
    return Model(bundle, **settings)


def score(
    prediction: ArrayLike,
    reference: ArrayLike,
    affine: ArrayLike | None = None,
    labels: Mapping[int, str] | None = None,
    *,
    spacing: ArrayLike | None = None,
    tolerance_mm: float = 2.0,
) -> list[OrganScore]:
    """Each organ's scores, as a row of ``cases.csv`` has them, for two label maps on one grid.

    Args:
        affine, spacing: one of the two: the grid's 4×4 matrix, or the voxel size in mm along each of the arrays' axes.
        labels: each organ's name by its value; by default every value that either array holds.
    """
    if (affine is None) == (spacing is None):
        raise VoxmixError("distances need the voxel size. Give either affine or spacing.")
    grid = np.asarray(affine if spacing is None else spacing, float)
    grid = np.diag([*grid, 1]) if grid.shape == (3,) else grid
    ours, theirs = as_mask(prediction, grid, "the prediction"), as_mask(reference, grid, "the reference")
    if ours.shape != theirs.shape:
        raise VoxmixError(f"the prediction is {ours.shape} and the reference {theirs.shape}. Give both on one grid.")
    if labels is None:
        labels = default_names([int(value) for value in np.union1d(ours.array, theirs.array) if value])
    return score_case("", ours, theirs, labels, tolerance_mm=tolerance_mm)


def train(bundle: PathLike, data: PathLike, out: PathLike, **settings: Any) -> Path:
    """Train ``bundle`` on ``data`` as ``voxmix train`` does, and return the trained bundle's folder.

    Example:
        >>> voxmix.load(voxmix.train("conv", "data/pelvis", "runs/pelvis", preset="cpu", max_minutes=10))
    """
    folder = Path(out).expanduser()
    paths = {name: literal(value) for name, value in settings.items() if name in PATHS and isinstance(value, str)}
    run_bundle("training", Path(bundle), Path(data).expanduser(), folder, **settings | paths)
    return folder
