"""Dictionary transforms from a data-list item to the network's input."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Transform

from ..console import say
from ..data.cases import item_images, item_name
from ..data.io import geometry_warnings, on_grid, read_image, read_mask
from ..data.plan import Plan
from ..data.prepare import prepare_image
from ..data.volume import Volume


def as_volume(tensor: MetaTensor) -> Volume:
    return Volume(tensor.as_tensor().cpu().numpy(), tensor.affine.numpy(), tensor.meta.get("nifti_header"))


def as_tensor(volume: Volume) -> MetaTensor:
    array = volume.array if min(volume.array.strides) >= 0 else volume.array.copy()
    return MetaTensor(torch.from_numpy(array), torch.from_numpy(volume.affine), {"nifti_header": volume.header})


class LoadImageAsScand(Transform):
    """Read ``image`` into a MetaTensor, and keep its ``paths``.

    MONAI Deploy leaves out transforms whose name contains "LoadImage", and supplies the MetaTensor itself.
    """

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        paths = item_images(data)
        scan = read_image(paths)
        for warning in geometry_warnings(scan):
            say(f"warning: {paths[0]}: {warning}")
        return {**data, "case": item_name(data), "paths": paths, "image": as_tensor(scan)}


class LoadLabeld(Transform):
    """Read ``label`` onto the grid of the loaded ``image``, and keep its ``label_path``."""

    def __init__(self, repair: str | None = None) -> None:
        self.repair = repair

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        path = Path(data["label"])
        label = on_grid(read_mask(path), as_volume(data["image"]), path, data["paths"][0], self.repair)
        return {**data, "label_path": path, "label": as_tensor(Volume(label.array[None], label.affine))}


class ToPlanGridd(Transform):
    """Prepare the MetaTensor ``image`` as the plan says. Adds the untouched ``scan`` and the ``trace`` back to it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        given = as_volume(data["image"])
        scan = Volume(given.array.reshape(-1, *given.shape).astype(np.float32, copy=False), given.affine, given.header)
        name = data.get("paths", ["the scan"])[0]
        image, trace = prepare_image(scan, self.plan, name)
        if max(np.divide(trace.spacing, self.plan.spacing)) > 3:
            own, wanted = ("×".join(f"{side:.3g}" for side in sides) for sides in (trace.spacing, self.plan.spacing))
            say(f"warning: {name}: its voxels of {own} mm are far coarser than the model's {wanted} mm.")
        for channel, window in zip(scan.array, self.plan.intensity, strict=True):
            if window and window["low"] < 0 <= channel.min():
                say(f"warning: {name}: has no negative value, but the model was trained on CT in Hounsfield units.")
        return {**data, "image": MetaTensor(torch.from_numpy(image)), "scan": scan, "trace": trace}
