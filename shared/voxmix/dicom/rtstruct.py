"""Reading and writing RT Structure Sets. Every point passes through patient coordinates."""

import struct
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import FileMetaDataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag

from ..dataset.structure_template import Template
from ..errors import VoxmixError
from ..image.grids import in_slices, slice_heights
from ..image.structures import ImageReference, Placement, Structure, Voxels
from ..image.volume import Volume
from ..util.standard_names import Appearance
from .contours import inside_runs, outlines, united_runs
from .files import named
from .reading import damaged, nested, parsing, read_whole, text
from .series import LPS_TO_RAS, Series
from .structures import OFF_SLICE, fit_slices, references

_CONTOUR_DATA = Tag("ContourData")
_XOR = "CLOSEDPLANAR_XOR"
_CLOSED = ("CLOSED_PLANAR", _XOR, "INTERPOLATED_PLANAR")  # the last is not standard
_DETACHED_STUDY_MANAGEMENT = "1.2.840.10008.3.1.2.3.1"


def read_rtstruct(path: Path) -> list[Structure]:
    with parsing(path):
        dataset = read_whole(path)
        items: dict[int, list[Dataset]] = {int(roi.ROINumber): [] for roi in dataset.StructureSetROISequence}
        if len(items) < len(dataset.StructureSetROISequence):
            raise VoxmixError(f"{named(path)}: gives two structures the same number. Export it again.")
        for item in dataset.ROIContourSequence:
            items.get(int(item.ReferencedROINumber), []).append(item)
        structures = []
        for roi, drawings in zip(dataset.StructureSetROISequence, items.values(), strict=True):
            name, frame = text(roi, "ROIName"), text(roi, "ReferencedFrameOfReferenceUID")
            place, images = partial(_place, path, name, drawings), partial(_images, path, dataset, drawings)
            closed = partial(_closed, path, drawings)
            structures.append(Structure(name, named(path), place, frame=frame, images=images, outlines=closed))
        return structures


def _images(path: Path, dataset: Dataset, items: Sequence[Dataset]) -> set[ImageReference]:
    """The images that a structure's contours refer to, or else those that the whole file refers to."""
    with parsing(path):
        images = nested(items, "ContourSequence", "ContourImageSequence")
        levels = ("RTReferencedStudySequence", "RTReferencedSeriesSequence", "ContourImageSequence")
        return references(images or nested([dataset], "ReferencedFrameOfReferenceSequence", *levels))


def _closed(path: Path, items: Sequence[Dataset]) -> tuple[list[np.ndarray], bool]:
    with parsing(path):
        contours = nested(items, "ContourSequence")
        kinds = [text(contour, "ContourGeometricType").upper() for contour in contours]
        closed = [_points(contour, path) for contour, kind in zip(contours, kinds, strict=True) if kind in _CLOSED]
    return [points for points in closed if len(points) > 2], _XOR in kinds


def _place(path: Path, name: str, items: Sequence[Dataset], grid: Volume) -> Placement:
    closed, even_odd = _closed(path, items)
    skipped = len(nested(items, "ContourSequence")) - len(closed)
    notes = [f"'{name}' has {skipped} point(s) or line(s), which enclose nothing and are skipped."] if skipped else []
    to_index = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    polygons = [in_slices(grid, apply_affine(to_index, points)) for points in closed]
    if not polygons:
        return None, notes
    where = f"{named(path)}: '{name}'"
    flat, planes = [polygon[:, :2] for polygon in polygons], _planes(polygons, grid, where)
    try:
        runs, crossed = (inside_runs(flat, planes), 0) if even_odd else united_runs(flat, planes)
    except OverflowError:
        raise VoxmixError(f"{where} has outlines far larger than any scan. Export it again.") from None
    if crossed:
        notes.append(f"'{name}' has contours that overlap on {crossed} slice(s). Their union is taken.")

    total = int((runs[:, 3] - runs[:, 2]).sum())
    runs[:, 2:] = runs[:, 2:].clip(0, grid.shape[0])
    runs = runs[(runs[:, 1] >= 0) & (runs[:, 1] < grid.shape[1]) & (runs[:, 3] > runs[:, 2])]
    if cut := total - int((runs[:, 3] - runs[:, 2]).sum()):
        if cut == total:
            raise VoxmixError(f"{where} lies wholly outside the image. Check that it was drawn on this scan.")
        notes.append(f"'{name}' leaves the image: {cut} voxels ({cut / total:.1%}) are cut off.")
    if not len(runs):
        return None, notes
    low, high = runs.min(axis=0), runs.max(axis=0)
    box = (slice(low[2], high[3]), slice(low[1], high[1] + 1), slice(low[0], high[0] + 1))
    mask = np.zeros([side.stop - side.start for side in box], bool, order="F")
    for plane, row, start, stop in (runs - low[[0, 1, 2, 2]]).tolist():
        mask[start:stop, row, plane] = True
    return Voxels(box, mask).on_planes(grid), notes


def _points(contour: Dataset, path: Path) -> np.ndarray:
    # From the raw bytes: pydicom would make an object of each of a million numbers.
    raw: Any = contour.get_item(_CONTOUR_DATA)
    words = raw.value.strip(b" \0").split(b"\\") if raw is not None and raw.value else []
    points = np.array(words, dtype=float).reshape(-1, 3)
    if not np.isfinite(points).all() or len(points) < int(contour.get("NumberOfContourPoints") or 0):
        raise damaged(path)
    return points


def _planes(polygons: Sequence[np.ndarray], grid: Volume, where: str) -> list[int]:
    """Each polygon's slice."""
    heights = np.array([polygon[:, 2].mean() for polygon in polygons])
    planes = np.rint(heights)
    if beyond := np.count_nonzero((planes < 0) | (planes >= len(slice_heights(grid)))):
        raise VoxmixError(
            f"{where} has {beyond} contour(s) beyond the ends of the series, so slices are missing. "
            "Export the whole series."
        )
    off = max(np.abs(polygon[:, 2] - plane).max() for polygon, plane in zip(polygons, planes, strict=True))
    if off > OFF_SLICE or not fit_slices(heights):
        raise VoxmixError(
            f"{where} has contours up to {off * grid.spacing[2]:.2f} mm off the slices, so it was drawn on other "
            "slices than these. Export it with the whole series that it was drawn on."
        )
    return planes.astype(int).tolist()


def build_rtstruct(
    series: Series, organs: Mapping[Appearance, Voxels | None], common: Dataset, template: Template
) -> Dataset:
    """A structure set of ``organs``, in indices of the series' slices. ``common`` has the patient, study and series."""
    frame = series.slices[0].frame
    stack = _item(SeriesInstanceUID=series.uid, ContourImageSequence=[image.reference() for image in series.slices])
    study = _item(
        ReferencedSOPClassUID=_DETACHED_STUDY_MANAGEMENT,
        ReferencedSOPInstanceUID=common.StudyInstanceUID,
        RTReferencedSeriesSequence=[stack],
    )
    dataset = _item(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        OperatorsName="",
        FrameOfReferenceUID=frame,
        StructureSetLabel=template.label,
        StructureSetDate=common.SeriesDate,
        StructureSetTime=common.SeriesTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    dataset.update(common)
    for number, (organ, voxels) in enumerate(organs.items(), start=1):
        roi = _item(ROINumber=number, ROIName=organ.name, ReferencedFrameOfReferenceUID=frame)
        roi.ROIGenerationAlgorithm = "AUTOMATIC"
        roi.ROIGenerationDescription = f"{template.model} {template.version}"
        dataset.StructureSetROISequence.append(roi)
        drawing = _item(ReferencedROINumber=number, ROIDisplayColor=list(organ.colour))
        if voxels:
            tag, contours = Tag("ContourSequence"), _contours(voxels, series)
            drawing[tag] = RawDataElement(tag, None, len(contours), contours, 0, True, True)
            drawing.set_original_encoding(True, True, "iso8859")  # so that pydicom writes those bytes as they are
        dataset.ROIContourSequence.append(drawing)
        observation = _item(ObservationNumber=number, ReferencedROINumber=number, ROIInterpreter="")
        observation.RTROIInterpretedType = organ.kind
        if organ.code:
            scheme, value, meaning = organ.code
            code = _item(CodingSchemeDesignator=scheme, CodeValue=value, CodeMeaning=meaning)
            observation.RTROIIdentificationCodeSequence = [code]
        dataset.RTROIObservationsSequence.append(observation)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # the explicit one limits a contour to 64 KiB
    return dataset


def _contours(voxels: Voxels, series: Series) -> bytes:
    """The items of a contour sequence, in implicit VR. pydicom would take a millisecond to build and write each."""
    box, mask, items = voxels.box, voxels.mask, []
    for index, image in enumerate(series.slices[box[2]]):
        stream = DicomBytesIO()
        stream.is_implicit_VR = stream.is_little_endian = True
        write_dataset(stream, _item(ContourImageSequence=[image.reference()], ContourGeometricType="CLOSED_PLANAR"))
        for polygon in outlines(mask[:, :, index]):
            points = image.position + np.add(polygon, (box[0].start, box[1].start)) @ image.steps
            # Nine digits fit a decimal string's 16 characters with a sign, a point and an exponent.
            data = "\\".join(f"{number:.9g}" for number in points.round(6).ravel().tolist())
            count = _element("NumberOfContourPoints", str(len(points)).encode())
            items.append(_element("Item", stream.getvalue() + count + _element("ContourData", data.encode())))
    return b"".join(items)


def _element(keyword: str, value: bytes) -> bytes:
    tag, value = Tag(keyword), value + b" " * (len(value) % 2)
    return struct.pack("<HHI", tag.group, tag.element, len(value)) + value


def _item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset
