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
from .dataset.description import Description, describe_labels, read_label_description
from .errors import VoxmixError, some, unknown
from .image.structures import ContourSet, Structure, Voxels
from .image.volume import Volume, as_mask, as_scan
from .inference.focus import narrowed
from .inference.predictor import check_prediction, load_predictor, training_facts
from .inference.preprocess import as_tensor, as_volume
from .inference.saving import mask_doubts
from .metrics.table import OrganScore
from .review.calibration import review_organs
from .review.confidence import OrganReview
from .scoring.contours import Contours
from .scoring.folders import score_set
from .scoring.options import Options
from .scoring.organs import Organs, numbered
from .scoring.output import warn
from .scoring.scored import CasePair
from .util.standard_names import organ_key

PathLike = str | os.PathLike[str]
_SCORE_OPTIONS = (
    *("images", "organs", "prediction_organs", "structure_set", "prediction_structure_set", "ignore_frame"),
    *("phase", "task", "repair", "organ_tolerances"),
)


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
        of_runs -= {"channels", "grid", "pet_units", "repair"}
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
    prediction: ArrayLike | Mapping[str, ArrayLike] | PathLike,
    reference: ArrayLike | Mapping[str, ArrayLike] | PathLike,
    affine: ArrayLike | None = None,
    labels: Mapping[Any, Any] | PathLike | None = None,
    *,
    spacing: ArrayLike | None = None,
    tolerance_mm: float = 2.0,
    **options: Any,
) -> list[OrganScore]:
    """Each organ's scores, as ``voxmix score`` writes them to ``cases.csv``.

    Both sides are paths, as the command takes them. Or both are arrays on one grid: a label map, or each organ's mask
    by its name.

    Args:
        affine, spacing: for arrays, one of the two: the grid's 4×4 matrix, or the voxel size in mm along each axis.
        labels: the labels of a ``dataset.json``, such as each organ's name by its value, or the path of such a file.
        options: for paths, the command's other flags, such as ``images`` and ``organs``.
    """
    described = Description()
    if isinstance(labels, Mapping):
        described = describe_labels({str(key): value for key, value in labels.items()}, Path("labels"))
    elif isinstance(labels, str | os.PathLike):
        described = read_label_description(Path(labels))
    elif labels is not None:
        raise VoxmixError("labels must say which value each organ has, as in {1: 'prostate'}.")
    if isinstance(prediction, str | os.PathLike) and isinstance(reference, str | os.PathLike):
        for name in options.keys() - {*_SCORE_OPTIONS}:
            raise unknown("option", name, _SCORE_OPTIONS)
        options |= {name: Path(options[name]) for name in _SCORE_OPTIONS[:3] if options.get(name)}
        given = Options(labels=described if labels else None, tolerance_mm=tolerance_mm, **options)
        scored = score_set(Path(prediction), Path(reference), given)
        warn(scored.notes)
        return list(scored.scores)
    if options:
        raise VoxmixError(f"{some(options)} can be given only where both sides are paths.")
    if (affine is None) == (spacing is None):
        raise VoxmixError("distances need the voxel size. Give either affine or spacing.")
    grid = np.asarray(affine if spacing is None else spacing, float)
    grid = np.diag([*grid, 1]) if grid.shape == (3,) else grid
    sides = _as_contours(prediction, grid, "the prediction"), _as_contours(reference, grid, "the reference")
    shapes = [side.grid.shape for side in sides if side.grid]
    if shapes[0] != shapes[1]:
        raise VoxmixError(f"the prediction is {shapes[0]} and the reference {shapes[1]}. Give both on one grid.")
    named = [name for side in (reference, prediction) if isinstance(side, Mapping) for name in side]
    if named and not labels:
        described = Description(numbered(list({organ_key(name): name for name in reversed(named)}.values())[::-1]))
    if named and not labels and not (isinstance(prediction, Mapping) and isinstance(reference, Mapping)):
        raise VoxmixError("one side has names without values, and the other values without names. Give labels.")
    ours, theirs = (Contours.in_memory(side) for side in sides)
    rows = CasePair(ours, theirs, Organs(described, "labels")).read().scores("", tolerance_mm=tolerance_mm)
    return rows if described.labels else sorted(rows, key=lambda row: row.label)


def _as_contours(side: Any, affine: np.ndarray, role: str) -> ContourSet:
    if not isinstance(side, Mapping):
        return ContourSet.of_label_map(as_mask(side, affine, role), role)
    structures, grids = [], dict[tuple[int, ...], Volume]()
    for name, array in side.items():
        if not isinstance(name, str):
            raise VoxmixError(f"{role} has a mask under {name!r}. Give each under its organ's name.")
        mask = as_mask(array, affine, f"{name} in {role}")
        grid = grids.setdefault(mask.shape, mask.window((0, 0, 0), mask.shape))
        structures.append(Structure.of_mask(name, role, Voxels.of(mask.array > 0), grid))
    if len(grids) != 1:
        raise VoxmixError(f"{role} has masks of {len(grids)} shapes. Give at least one, and all on one grid.")
    return ContourSet(structures, role, grid)


def train(bundle: PathLike, data: PathLike, out: PathLike, **settings: Any) -> Path:
    """Train ``bundle`` on ``data`` as ``voxmix train`` does, and return the trained bundle's folder.

    Example:
        >>> voxmix.load(voxmix.train("conv", "data/pelvis", "runs/pelvis", preset="cpu", max_minutes=10))
    """
    folder = Path(out).expanduser()
    paths = {name: literal(value) for name, value in settings.items() if name in PATHS and isinstance(value, str)}
    run_bundle("training", Path(bundle), Path(data).expanduser(), folder, **settings | paths)
    return folder
