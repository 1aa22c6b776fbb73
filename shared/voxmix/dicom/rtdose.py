"""Reading RT Dose files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import VoxmixError
from ..image.dose import Dose
from ..image.volume import Volume
from .files import named
from .images import Slice
from .reading import damaged, given_uid, nested, numbers, parsing, pixels, read_header, read_whole, text
from .series import LPS_TO_RAS

#: The summation types that are a plan's dose, and what the others are instead (PS3.3 C.8.8.3).
_PLANS = ("PLAN", "MULTI_PLAN", "PLAN_OVERVIEW", "")
_PARTS = {
    "FRACTION": "one fraction group",
    "FRACTION_SESSION": "one session",
    "RECORD": "one session",
    "BEAM": "one beam",
    "BEAM_SESSION": "one beam in one session",
    "BRACHY": "one brachytherapy setup",
    "BRACHY_SESSION": "one brachytherapy session",
    "CONTROL_POINT": "one control point",
}


@dataclass(frozen=True, eq=False, repr=False)
class DoseFile:
    """What the header of an RTDOSE says.

    Attributes:
        frame, patient: the UID of its frame of reference and the patient's ID, or blank.
        part: what it is the dose of, if that is less than a plan.
        is_first_group: whether that part is a plan's first fraction group. Most plans have no other, and some
            planning systems export every dose so.
        effective: whether it is corrected for biological effect.
        fault: why it gives no dose-volume histogram, with the remedy, or blank.
    """

    path: Path
    frame: str
    patient: str
    part: str
    is_first_group: bool
    effective: bool
    fault: str

    @classmethod
    def read(cls, path: Path) -> "DoseFile":
        with parsing(path):
            header = read_header(path)
            units, kind, summed = (text(header, key).upper() for key in ("DoseUnits", "DoseType", "DoseSummationType"))
            faults = {
                "holds no 3D dose grid. Export the dose volume": int(header.get("NumberOfFrames") or 1) < 2,
                "is a relative dose. Export the absolute dose in Gy": units == "RELATIVE",
                "does not give its dose in Gy. Export the absolute dose in Gy": units != "GY",
                "is a difference between doses. Export the planned dose": kind == "ERROR",
            }
            fault = next((fault for fault, holds in faults.items() if holds), "")
            frame, patient = given_uid(header, "FrameOfReferenceUID"), text(header, "PatientID")
            part = "" if summed in _PLANS else _PARTS.get(summed, "a part of a plan")
            groups = nested([header], "ReferencedRTPlanSequence", "ReferencedFractionGroupSequence")
            is_first = all(int(group.get("ReferencedFractionGroupNumber") or 1) <= 1 for group in groups)
            return cls(path, frame, patient, part, summed == "FRACTION" and is_first, kind == "EFFECTIVE", fault)


def read_rtdose(path: Path) -> Dose:
    """The dose in Gy. Its frames may descend or be unevenly spaced."""
    with parsing(path):
        dataset = read_whole(path)
        plane, (scaling,) = Slice.from_header(path, dataset), numbers([dataset.DoseGridScaling], 1)
        stored = pixels(dataset, path)
        offsets = numbers(dataset.GridFrameOffsetVector, len(stored))
    if abs(offsets[0]) > 0.01:  # the standard's other form: they are z coordinates (PS3.3 C.8.8.3.2)
        if abs(offsets[0] - plane.position[2]) > 0.01 or abs(plane.normal[2]) < 0.9999:
            raise VoxmixError(
                f"{named(path)}: its frame offsets start neither at 0 nor at its own position, so the place of the "
                "dose is unknown. Export it again."
            )
        offsets = (offsets - offsets[0]) * np.sign(plane.normal[2])
    steps = np.diff(offsets)
    if scaling <= 0 or not ((steps > 0).all() or (steps < 0).all()):
        raise damaged(path)
    even = np.abs(offsets - np.linspace(0, offsets[-1], len(offsets))).max() <= 0.01
    step = steps.mean() if even else steps[np.abs(steps).argmin()]
    affine = np.eye(4)
    affine[:3] = np.column_stack([*plane.steps, plane.normal * step, plane.position])
    gy = (stored.T * scaling).clip(0).astype(np.float32)
    return Dose(Volume(gy, LPS_TO_RAS @ affine), None if even else offsets / step)
