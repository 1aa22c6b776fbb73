"""Dictionary transforms from a data-list item to the network's input."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform

from ..config.settings import Settings
from ..dataset.cases import item_images, item_name, item_organs
from ..dicom.files import dicom_files, require_libraries
from ..errors import VoxmixError
from ..image.formats import NO_ORIENTATION
from ..image.grids import on_grid
from ..image.io import geometry_warnings, read_image, read_mask
from ..image.volume import Volume
from ..planning.series import dicom_cases
from ..review.plausibility import scan_warnings
from ..transforms.plan import Plan
from ..transforms.prepare import prepare_image
from ..util.console import say

if TYPE_CHECKING:
    from ..dicom.joining import Joined


def as_volume(tensor: MetaTensor) -> Volume:
    return Volume(tensor.as_tensor().cpu().numpy(), tensor.affine.numpy(), tensor.meta.get("nifti_header"))


def as_tensor(volume: Volume) -> MetaTensor:
    array = volume.array if min(volume.array.strides) >= 0 else volume.array.copy(order="K")
    return MetaTensor(torch.from_numpy(array), torch.from_numpy(volume.affine), {"nifti_header": volume.header})


class LoadImageAsScand(MapTransform):
    """Read ``image``, a file or a DICOM series a channel, into a MetaTensor, and keep its ``paths``.

    ``plan`` and ``settings`` say which series are the channels, and whether PET is read as SUV.
    An image that is a MetaTensor already is left as it is.
    MONAI Deploy leaves out transforms whose name contains "LoadImage", and supplies the MetaTensor itself.
    """

    def __init__(self, plan: Plan | None = None, settings: Settings | None = None) -> None:
        super().__init__("image")
        self.plan, self.settings = plan, settings or Settings()

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(data["image"], MetaTensor):
            return dict(data)
        paths = item_images(data)
        data = {key: value for key, value in data.items() if key != "series"}  # a user's list may have such a note
        if joined := data.get("joined_series") or self._only_case(paths):
            # Later messages name the scan by its "paths", and a DICOM file's own path may identify the patient.
            base = joined.base
            data = {"case": base.case, **data, "series": base, "joined_series": joined, "paths": (Path(base.case),)}
            scan = self._read_series(joined)
        else:
            data, scan = {**data, "case": item_name(data), "paths": paths}, read_image(paths, self.settings.repair)
        return {**warned(data, geometry_warnings(scan)), "image": as_tensor(scan)}

    def _only_case(self, paths: Sequence[Path]) -> "Joined | None":
        """The case in a data list's ``image``, if that is a folder or a list of DICOM files."""
        if not (files := [file for path in paths for file in dicom_files(path)]):
            return None
        require_libraries()
        from ..dicom.export import read_files

        cases = dicom_cases(read_files(files), self.plan, self.settings)
        if len(cases) != 1:
            raise VoxmixError(f"an image of the data list holds {len(cases)} CT, MR or PET series. Give one an item.")
        return cases[0]

    def _read_series(self, joined: "Joined") -> Volume:
        asked = self.settings.pet_units
        suv = self.plan.takes_suv if self.plan and not asked else [asked == "suv"] * len(joined.channels)
        try:
            channels = joined.read(suv)
        except VoxmixError as error:
            raise VoxmixError(f"{joined.base.case}: {error}") from None
        array = np.stack([channel.array for channel in channels], dtype=np.float32)
        return Volume(array, channels[0].affine, notes=[note for channel in channels for note in channel.notes])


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
        is_guessed = any(NO_ORIENTATION in warning for warning in data.get("warnings", ()))
        if is_guessed and data.get("training", {}).get("needs_orientation"):
            raise VoxmixError(f"{name}: the model tells left organs from right ones, but {NO_ORIENTATION}")
        image, trace = prepare_image(scan, self.plan, name, data.get("organ_crop"))
        series = data["joined_series"].channels if "joined_series" in data else ()
        modalities, grid = [part.modality for part in series], series[self.plan.grid].grid if series[1:] else None
        data = warned(data, scan_warnings(scan, self.plan, data.get("training", {}), modalities, grid))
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
