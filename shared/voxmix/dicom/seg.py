"""Reading and writing DICOM Segmentations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR

from .. import __version__
from ..errors import VoxmixError
from ..image.volume import Volume, bounding_box
from .files import named
from .images import Slice, frame_header
from .organs import Appearance
from .reading import check_size, nested, numbers, parsing, pixels, read_header, read_whole, text
from .series import LPS_TO_RAS, Series, in_slices, slice_heights
from .structures import OFF_SLICE, Reference, Region, Structure, fit_slices, on_planes, references

_BLANKED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)


def read_seg(path: Path) -> list[Structure]:
    """The segments of a binary, fractional or label-map file. A fraction counts from one half up."""
    with parsing(path):
        dataset = read_whole(path)
        check_size(path, (dataset.Columns, dataset.Rows, int(dataset.NumberOfFrames)))
        frames, frame = cache(lambda: pixels(dataset, path)), text(dataset, "FrameOfReferenceUID")
        images = cache(partial(_images, path, dataset))
        return [
            Structure(
                text(segment, "SegmentLabel"), path, frame, partial(_place, path, dataset, frames, number), images
            )
            for segment in dataset.SegmentSequence
            if (number := int(segment.SegmentNumber))  # 0 is a label map's background
        ]


def _images(path: Path, dataset: Dataset) -> set[Reference]:
    with parsing(path):
        images = nested([dataset], "PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence")
        return references(images or nested([dataset], "ReferencedSeriesSequence", "ReferencedInstanceSequence"))


def _place(
    path: Path, dataset: Dataset, frames: Callable[[], np.ndarray], number: int, grid: Volume
) -> tuple[Region | None, list[str]]:
    mask = np.zeros((*grid.shape[:2], len(slice_heights(grid))), bool, order="F")
    heights, step = [], 0.0
    with parsing(path):
        kind, full = dataset.SegmentationType, int(dataset.get("MaximumFractionalValue") or 1)
        for frame_groups, frame in zip(dataset.PerFrameFunctionalGroupsSequence, frames(), strict=True):
            groups = [frame_groups, *dataset.get("SharedFunctionalGroupsSequence", ())]
            if kind == "LABELMAP":
                inside = frame == number
            elif _group(groups, "SegmentIdentificationSequence").ReferencedSegmentNumber == number:
                inside = frame >= full / 2
            else:
                continue
            if inside.any():
                indices, height, step = _locate(path, groups, inside, grid)
                mask[tuple(indices.T)] = True
                heights.append(height)
    # Gaps alone may be skipped frames, and a wide step alone a sloppy header. Together they are thicker slices.
    gaps = np.diff(np.unique(np.rint(heights)))
    if not fit_slices(np.array(heights)) or (step > 1.5 and gaps.size and gaps.min() > 1):
        raise _off_grid(path)
    box = bounding_box(mask)
    return (on_planes(Region(box, mask[box].copy()), grid) if box else None), []


def _group(groups: Sequence[Dataset], keyword: str) -> Dataset:
    return next(group[keyword][0] for group in groups if keyword in group)


def _off_grid(path: Path) -> VoxmixError:
    return VoxmixError(f"{named(path)}: is not on the grid of its series. Export it on that grid, or as RTSTRUCT.")


def _locate(path: Path, groups: Sequence[Dataset], inside: np.ndarray, grid: Volume) -> tuple[np.ndarray, float, float]:
    """The grid's indices of a frame's true pixels, then the frame's height and its stated step, both in slices.

    The frame may be cropped, flipped or transposed, and no more.
    """
    to_index = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    directions = numbers(_group(groups, "PlaneOrientationSequence").ImageOrientationPatient, 6).reshape(2, 3)
    measures = _group(groups, "PixelMeasuresSequence")
    spacing = numbers(measures.PixelSpacing, 2)
    position = numbers(_group(groups, "PlanePositionSequence").ImagePositionPatient, 3)
    steps = (directions[::-1] * spacing[:, None]) @ to_index[:3, :3].T
    exact = in_slices(grid, np.argwhere(inside) @ steps + (to_index @ [*position, 1])[:3])
    indices = np.rint(exact).astype(int)
    unit_steps = np.allclose(np.sort(np.abs(steps)), [0, 0, 1], atol=0.01)
    if not unit_steps or np.abs(exact - indices).max() > OFF_SLICE:
        raise _off_grid(path)
    if (indices < 0).any() or (indices >= (*grid.shape[:2], len(slice_heights(grid)))).any():
        raise VoxmixError(f"{named(path)}: reaches beyond its series, so slices are missing. Export the whole series.")
    across = int(np.abs(steps).sum(axis=0).argmin())
    step = abs(float(measures.get("SpacingBetweenSlices") or 0)) / grid.spacing[across]
    return indices, float(exact[:, across].mean()), step


def build_seg(series: Series, mask: np.ndarray, organs: Mapping[int, Appearance], common: Dataset) -> Dataset:
    """A binary segmentation of the label map ``mask`` on the series' slices. ``common`` has the patient and study."""
    import highdicom as hd  # slow to import, and only this needs it

    sources = _sources(series)
    numbered = np.zeros(max(organs) + 1, np.uint8)
    numbered[list(organs)] = range(1, len(organs) + 1)
    array = numbered[mask.T] if mask.ndim == 3 else np.stack([(mask == value).any(0).T for value in organs], -1)
    family = hd.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
    segments = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=organ.name,
            segmented_property_category=hd.sr.CodedConcept("91723000", "SCT", "Anatomical Structure"),
            segmented_property_type=hd.sr.CodedConcept(organ.code[0], "SCT", organ.code[1]),
            algorithm_type="AUTOMATIC",
            algorithm_identification=hd.AlgorithmIdentificationSequence("voxmix", family, __version__),
            display_color=hd.color.CIELabColor.from_rgb(*organ.colour),
        )
        for number, organ in enumerate(organs.values(), start=1)
    ]
    dataset = hd.seg.Segmentation(
        source_images=sources,
        pixel_array=array,
        segmentation_type="BINARY",
        segment_descriptions=segments,
        series_instance_uid=common.SeriesInstanceUID,
        series_number=common.SeriesNumber,
        sop_instance_uid=common.SOPInstanceUID,
        instance_number=1,
        manufacturer=common.Manufacturer,
        manufacturer_model_name=common.ManufacturerModelName,
        software_versions=__version__,
        device_serial_number="0",
        content_label="VOXMIX_AUTO",
        content_description=common.SeriesDescription,
    )
    _refer_to_images(dataset, dict(zip((source.SOPInstanceUID for source in sources), series.slices, strict=True)))
    dataset.update(common)
    return dataset


def _sources(series: Series) -> list[Dataset]:
    """A header for each slice as a file of its own, under a passing UID, since it may be one frame of many."""
    sources, header = [], lru_cache(maxsize=2)(read_header)
    for image in series.slices:
        source = frame_header(header(image.path), image.frame_number) if image.frame_number else header(image.path)
        source.pop("NumberOfFrames", None)
        given = {
            "SOPClassUID": uid.CTImageStorage,
            "SOPInstanceUID": uid.generate_uid(),
            "SeriesInstanceUID": series.uid,
        }
        # highdicom refuses these if they are absent or sloppy; ``common`` brings them back
        for keyword, value in (dict.fromkeys(_BLANKED, "") | given).items():
            source.add_new(keyword, dictionary_VR(keyword), value)
        source.SliceThickness = source.get("SliceThickness") or f"{series.grid.spacing[2]:.6g}"
        if "TransferSyntaxUID" not in source.file_meta:
            source.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        sources.append(source)
    return sources


def _refer_to_images(dataset: Dataset, images: Mapping[str, Slice]) -> None:
    """Put the real images in place of the passing UIDs. Lists for the whole file name each file once."""
    items = nested([dataset], "PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence")
    for item, image in [(item, images[item.ReferencedSOPInstanceUID]) for item in items]:  # frames share items
        item.update(image.reference())
    files = {image.uid: replace(image, frame_number=None) for image in images.values()}.values()
    dataset.SourceImageSequence = [image.reference() for image in files]
    dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = [image.reference() for image in files]
