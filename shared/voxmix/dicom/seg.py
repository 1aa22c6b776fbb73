"""Reading and writing DICOM Segmentations."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR

from .. import __version__
from ..dataset.structure_template import Template
from ..errors import VoxmixError
from ..image.grids import in_slices, slice_heights
from ..image.structures import ImageReference, Placement, Structure, Voxels, label_map, united
from ..image.volume import Volume
from ..util.standard_names import Appearance
from .files import named
from .images import Slice, frame_header
from .reading import check_pixels, nested, numbers, parsing, pixels, read_header, read_whole, text
from .series import LPS_TO_RAS, Series
from .structures import OFF_SLICE, fit_slices, references

_BLANKED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)


#: The number of a frame's segment, which a label map's frame lacks, and its functional groups.
Frame = tuple[int | None, list[Dataset]]


def read_seg(path: Path) -> list[Structure]:
    """The segments of a binary, fractional or label-map file. A fraction counts from one half up."""
    with parsing(path):
        dataset = read_whole(path)
        check_pixels(dataset, path, one_frame=True)
        frame, images = text(dataset, "FrameOfReferenceUID"), cache(partial(_images, path, dataset))
        frames = cache(partial(_frames, dataset))
        return [
            Structure(name, named(path), partial(_place, path, dataset, frames, number), frame=frame, images=images)
            for name, number in ((text(part, "SegmentLabel"), part.SegmentNumber) for part in dataset.SegmentSequence)
            if int(number)  # 0 is a label map's background
        ]


def _frames(dataset: Dataset) -> list[Frame]:
    shared, frames = list(dataset.get("SharedFunctionalGroupsSequence", ())), list[Frame]()
    for _, item in zip(range(int(dataset.NumberOfFrames)), dataset.PerFrameFunctionalGroupsSequence, strict=True):
        groups = [item, *shared]
        if dataset.SegmentationType == "LABELMAP":
            frames.append((None, groups))
        else:
            frames.append((int(_group(groups, "SegmentIdentificationSequence").ReferencedSegmentNumber), groups))
    return frames


def _images(path: Path, dataset: Dataset) -> set[ImageReference]:
    with parsing(path):
        images = nested([dataset], "PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence")
        return references(images or nested([dataset], "ReferencedSeriesSequence", "ReferencedInstanceSequence"))


def _place(path: Path, dataset: Dataset, frames: Callable[[], list[Frame]], number: int, grid: Volume) -> Placement:
    """Only the segment's own frames are decoded, one at a time."""
    parts, heights, step = [], [], 0.0
    with parsing(path):
        full = int(dataset.get("MaximumFractionalValue") or 1)
        for index, (segment, groups) in enumerate(frames()):
            if segment in (None, number):
                frame = pixels(dataset, path, index)
                if part := _locate(path, groups, frame == number if segment is None else frame >= full / 2, grid):
                    voxels, height, step = part
                    parts.append(voxels)
                    heights.append(height)
    # Gaps alone may be skipped frames, and a wide step alone a sloppy header. Together they are thicker slices.
    gaps = np.diff(np.unique(np.rint(heights)))
    if not fit_slices(np.array(heights)) or (step > 1.5 and gaps.size and gaps.min() > 1):
        raise _off_grid(path)
    whole = united(parts)
    return whole and whole.on_planes(grid), []


def _group(groups: Sequence[Dataset], keyword: str) -> Dataset:
    return next(group[keyword][0] for group in groups if keyword in group)


def _off_grid(path: Path) -> VoxmixError:
    return VoxmixError(f"{named(path)}: is not on the grid of its series. Export it on that grid, or as RTSTRUCT.")


def _locate(
    path: Path, groups: Sequence[Dataset], inside: np.ndarray, grid: Volume
) -> tuple[Voxels, float, float] | None:
    """A frame's true pixels on the grid's slices, if it has any; then its height and its stated step, both in slices.

    The frame may be cropped, flipped or transposed, and no more.
    """
    if not inside.any():
        return None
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
    low, high = indices.min(axis=0), indices.max(axis=0) + 1
    mask = np.zeros(high - low, bool)
    mask[tuple((indices - low).T)] = True
    return Voxels(tuple(map(slice, low.tolist(), high.tolist())), mask), float(exact[:, across].mean()), step


def build_seg(
    series: Series, organs: Mapping[Appearance, Voxels | None], common: Dataset, template: Template
) -> Dataset:
    """A binary segmentation of ``organs``, in indices of the series' slices. ``common`` has the patient and study."""
    import highdicom as hd  # slow to import, and only this needs it

    sources = _sources(series)

    def coded(scheme: str, value: str, meaning: str) -> hd.sr.CodedConcept:
        return hd.sr.CodedConcept(value, scheme, meaning)

    family = coded("DCM", "123110", "Artificial Intelligence")
    segments = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=organ.name,
            segmented_property_category=coded(*_category(organ)),
            segmented_property_type=coded(*organ.code or _category(organ)),
            algorithm_type="AUTOMATIC",
            algorithm_identification=hd.AlgorithmIdentificationSequence(template.model, family, template.version),
            display_color=hd.color.CIELabColor.from_rgb(*organ.colour),
        )
        for number, organ in enumerate(organs, start=1)
    ]
    dataset = hd.seg.Segmentation(
        source_images=sources,
        pixel_array=_pixel_array(list(organs.values()), (len(sources), *series.grid.shape[1::-1])),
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
        content_label=re.sub("^(?=[^A-Z])", "A", re.sub("[^A-Z0-9]", "_", template.label.upper()))[:16].rstrip("_"),
    )
    _refer_to_images(dataset, dict(zip((source.SOPInstanceUID for source in sources), series.slices, strict=True)))
    dataset.update(common)
    return dataset


def _category(organ: Appearance) -> tuple[str, str, str]:
    """A SEG has no interpreted type, so this stands for it."""
    if organ.kind in ("GTV", "CTV", "PTV"):
        return "DCM", "130041", "RT Target"
    if organ.kind in ("ORGAN", "EXTERNAL", "CAVITY"):
        return "SCT", "91723000", "Anatomical Structure"
    return "DCM", "130046", "Non-specific Volume"


def _pixel_array(organs: Sequence[Voxels | None], shape: tuple[int, ...]) -> np.ndarray:
    """One label map of (slices, rows, columns) or, if organs overlap, a mask for each along a last axis."""
    drawn = {number: voxels for number, voxels in enumerate(organs, start=1) if voxels}
    array = label_map(drawn, Volume(np.broadcast_to(0, shape[::-1]), np.eye(4))).array.T
    if np.count_nonzero(array) == sum(voxels.count for voxels in drawn.values()):
        return array
    stack = np.zeros((len(organs), *shape), bool)  # only the pages that are written take memory
    for number, voxels in drawn.items():
        stack[number - 1].T[voxels.box] = voxels.mask
    return np.moveaxis(stack, 0, -1)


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
