"""Writing one prediction in the format that its item asks for, together with its warnings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..console import say
from ..data.io import write_volume
from ..data.volume import Volume
from ..files import write_text
from .plausibility import mask_warnings
from .up_to_date import make_stamp

_SUFFIXES = {"nifti": ".nii.gz", "rtstruct": ".rtstruct.dcm", "seg": ".seg.dcm"}


def mask_path(folder: Path, case: str, kind: str) -> Path:
    return folder / f"{case}{_SUFFIXES[kind]}"


def save_mask(folder: Path, mask: Volume, item: Mapping[str, Any]) -> Path:
    """Write a 3D label map. Where the item has a ``label``, scores say more than warnings about the organs do."""
    kind = item.get("format", "nifti")
    path = mask_path(folder, item["case"], kind)
    warnings = []
    if not mask.array.any():
        warnings = ["no organ was found. Check that the scan is like the training scans."]
    elif "plan" in item and item.get("label") is None:
        warnings = mask_warnings(mask, item["scan"], item["plan"], item.get("training", {}))
    for warning in warnings:
        say(f"warning: {path}: {warning}")
    warnings = [*item.get("warnings", ()), *warnings]
    if "series" in item:
        beside = folder / f"{item['case']}.warnings.txt"
        if warnings:
            write_text(beside, "".join(f"{warning}\n" for warning in warnings))
        else:
            beside.unlink(missing_ok=True)
    if kind == "nifti":
        write_volume(path, mask, make_stamp(mask, item.get("origin")))
    else:
        from ..dicom.output import write_dicom  # NIfTI needs no DICOM library

        write_dicom(path, kind, item["series"], mask, item["plan"].labels, origin=item.get("origin"), warnings=warnings)
    return path
