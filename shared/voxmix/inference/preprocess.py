"""Dictionary transforms from a data-list item to the network's input."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform

from ..dataset.cases import item_images, item_name, item_organs
from ..dicom.files import dicom_files, require_libraries
from ..errors import VoxmixError
from ..image.grids import on_grid
from ..image.io import geometry_warnings, read_image, read_mask
from ..image.volume import Volume
from ..review.plausibility import scan_warnings
from ..transforms.plan import Plan
from ..transforms.prepare import prepare_image
from ..util.console import say

if TYPE_CHECKING:
    from ..dicom.series import Series

UNKNOWN_AXES = (
    "the model's axis order is unknown, so the scan is taken as it is stored, {}. If the training scans had another, "
    "left and right may be swapped. Import the model again with --axes or --training_scans."
)


def as_volume(tensor: MetaTensor) -> Volume:
    return Volume(tensor.as_tensor().cpu().numpy(), tensor.affine.numpy(), tensor.meta.get("nifti_header"))


def as_tensor(volume: Volume) -> MetaTensor:
    array = volume.array if min(volume.array.strides) >= 0 else volume.array.copy(order="K")
    return MetaTensor(torch.from_numpy(array), torch.from_numpy(volume.affine), {"nifti_header": volume.header})


class LoadImageAsScand(MapTransform):
    """Read ``image``, a file a channel or a DICOM series, into a MetaTensor, and keep its ``paths``.

    An image that is a MetaTensor already is left as it is.
    MONAI Deploy leaves out transforms whose name contains "LoadImage", and supplies the MetaTensor itself.
    """

    def __init__(self) -> None:
        super().__init__("image")

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(data["image"], MetaTensor):
            return dict(data)
        paths = item_images(data)
        if not hasattr(data.get("series"), "modality"):  # a user's data list may have a note of that name
            data = {key: value for key, value in data.items() if key != "series"}
        if series := data.get("series") or _only_series(paths):
            # Later messages name the scan by its "paths", and a DICOM file's own path may identify the patient.
            data = {"case": series.case, **data, "series": series, "paths": (Path(series.case),)}
            scan, notes = _read_series(series)
        else:
            data, scan, notes = {**data, "case": item_name(data), "paths": paths}, read_image(paths), []
        return {**warned(data, [*notes, *geometry_warnings(scan)]), "image": as_tensor(scan)}


def _only_series(paths: Sequence[Path]) -> "Series | None":
    """The series in a data list's ``image``, if that is a folder or a list of DICOM files."""
    if not (files := [file for path in paths for file in dicom_files(path)]):
        return None
    require_libraries()
    from ..dicom.export import read_files

    found = list(read_files(files).series.values())
    if len(found) != 1:
        raise VoxmixError(f"an image of the data list holds {len(found)} CT, MR or PET series. Give one an item.")
    return found[0]


def _read_series(series: "Series") -> tuple[Volume, list[str]]:
    try:
        scan = series.read()
    except VoxmixError as error:
        raise VoxmixError(f"{series.case}: {error}") from None
    return Volume(scan.array[None].astype(np.float32), scan.affine), series.notes


def warned(data: Mapping[str, Any], warnings: Sequence[str]) -> dict[str, Any]:
    """The item with more ``warnings``, which also go to the terminal."""
    warnings = [warning for warning in warnings if warning not in data.get("warnings", ())]  # ensembles repeat them
    for warning in warnings:
        say(f"warning: {data.get('paths', ['the scan'])[0]}: {warning}")
    return {**data, "warnings": [*data.get("warnings", ()), *warnings]}


class LoadLabeld(Transform):
    """Read ``label`` onto the grid of the loaded ``image``, and keep its ``label_path``."""

    def __init__(self, repair: str | None = None) -> None:
        self.repair = repair

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        path = Path(data["label"])
        label = on_grid(
            read_mask(path, item_organs(data)), as_volume(data["image"]), path, data["paths"][0], self.repair
        )
        return {
            **data,
            "label_path": path,
            "repair": self.repair,
            "label": as_tensor(Volume(label.array[None], label.affine)),
        }


class ToPlanGridd(MapTransform):
    """Prepare the MetaTensor ``image`` as the plan says. Adds the untouched ``scan`` and the ``trace`` back to it."""

    def __init__(self, plan: Plan) -> None:
        super().__init__("image")
        self.plan = plan

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        scan, name = _as_scan(data["image"]), data.get("paths", ["the scan"])[0]
        if "paths" not in data and np.array_equal(scan.affine, np.eye(4)):
            data = warned(data, ["came without an affine, so it is taken for 1 mm voxels in RAS order."])
        if "transpose" in self.plan.nnunet:
            data = warned(data, [UNKNOWN_AXES.format(scan.axes)])
        image, trace = prepare_image(scan, self.plan, name)
        modality = data["series"].modality if "series" in data else None
        data = warned(data, scan_warnings(scan, self.plan, data.get("training", {}), modality))
        # MONAI Deploy and Label describe the mask by this tensor's metadata, so it stays that of the scan.
        prepared = MetaTensor(torch.from_numpy(image), meta=dict(data["image"].meta))
        return {**data, "image": prepared, "scan": scan, "trace": trace, "plan": self.plan}


def _as_scan(image: MetaTensor) -> Volume:
    """As (channels, x, y, z) in RAS. MONAI Deploy supplies no channel axis or a last one, and may supply LPS."""
    given, meta = as_volume(image), image.meta
    # A loader that has moved the channels to the front has noted the spatial shape.
    last = given.array.ndim == 4 and meta.get("original_channel_dim") == -1 and "spatial_shape" not in meta
    array = np.moveaxis(given.array, -1, 0) if last else given.array
    # For a DICOM series, Deploy passes the RAS affine on whichever space it names.
    is_lps = str(meta.get("space")) == "LPS" and "nifti_affine_transform" not in meta
    affine = np.diag([-1, -1, 1, 1]) @ given.affine if is_lps else given.affine
    return Volume(array.reshape(-1, *array.shape[-3:]).astype(np.float32, copy=False), affine, given.header)
