"""Small DICOM exports, written with pydicom alone so that they do not share the product's geometry."""

import copy
import shutil
import subprocess
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from scipy.spatial.transform import Rotation

from voxmix.dicom.export import read_export

POSITIONS = {
    "HFS": [1, 0, 0, 0, 1, 0],
    "HFP": [-1, 0, 0, 0, -1, 0],
    "FFS": [-1, 0, 0, 0, 1, 0],
    "FFP": [1, 0, 0, 0, -1, 0],
    "sagittal": [0, 1, 0, 0, 0, -1],
    "oblique": Rotation.from_euler("xz", [15, 10], degrees=True).as_matrix().T[:2].ravel().tolist(),
}
CLASSES = {"CT": uid.CTImageStorage, "MR": uid.MRImageStorage, "PT": uid.PositronEmissionTomographyImageStorage}
#: What the exports say of their patient, and no output may.
SECRETS = ("Müller", "MRN4711", "19991231", "1.2.826.")


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def decimals(values):
    return [f"{value:.10g}" for value in np.round(np.ravel(values), 9)]


def store(dataset, path, syntax=uid.ExplicitVRLittleEndian):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path


@dataclass
class Scan:
    """A written series. ``matrix`` takes (column, row, slice) to LPS millimetres."""

    folder: Path
    array: np.ndarray
    matrix: np.ndarray
    slices: list

    def mm(self, indices):
        return np.asarray(indices, float) @ self.matrix[:3, :3].T + self.matrix[:3, 3]

    def path(self, index):
        return self.folder / f"IM{index}"

    def series(self, phase=None):
        return read_export(self.folder, phase=phase).series[self.slices[0].SeriesInstanceUID]

    def box(self, columns, rows, planes):
        """The outlines round the voxels of half-open ranges."""
        (left, right), (top, bottom) = np.subtract([columns, rows], 0.5)
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        return [[(*corner, plane) for corner in corners] for plane in range(*planes)]

    def draw(self, structures, name="RS.dcm", **changes):
        """Write an RTSTRUCT of polygons in indices, by structure name."""
        first = self.slices[0]
        frame = changes.get("frame", first.FrameOfReferenceUID)
        series = item(SeriesInstanceUID=changes.get("series", first.SeriesInstanceUID))
        if "images" in changes:
            series.ContourImageSequence = [
                item(ReferencedSOPInstanceUID=one.SOPInstanceUID) for one in changes["images"]
            ]
        dataset = item(
            SpecificCharacterSet="ISO_IR 192",
            SOPClassUID=uid.RTStructureSetStorage,
            SOPInstanceUID=uid.generate_uid(),
            PatientID=first.PatientID,
            ReferencedFrameOfReferenceSequence=[
                item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[item(RTReferencedSeriesSequence=[series])])
            ],
            StructureSetROISequence=[],
            ROIContourSequence=[],
        )
        for number, (structure, polygons) in enumerate(structures.items(), start=3):
            roi = item(ROINumber=number, ROIName=structure, ReferencedFrameOfReferenceUID=frame)
            dataset.StructureSetROISequence.append(roi)
            dataset.ROIContourSequence.insert(0, drawing := item(ReferencedROINumber=number))
            if polygons:
                drawing.ContourSequence = [
                    item(
                        ContourGeometricType="POINT" if len(points) == 1 else "CLOSED_PLANAR",
                        NumberOfContourPoints=len(points),
                        ContourData=decimals(self.mm(points)),
                    )
                    for points in polygons
                ]
        return store(dataset, self.folder / name, uid.ImplicitVRLittleEndian)


def write_dose(path, field, origin, shape=(21, 19), offsets=range(0, 42, 2), position="HFS", step=2.5, **attributes):
    """An RTDOSE of ``field``, a function of LPS points. ``offsets`` run along the normal from ``origin``."""
    across, down = np.reshape(POSITIONS[position], (2, 3)).astype(float)
    height, row, column = np.meshgrid(offsets, *map(np.arange, shape[::-1]), indexing="ij")
    points = np.stack([column * step, row * step * 1.2, height], -1) @ [across, down, np.cross(across, down)] + origin
    dataset = item(
        SOPClassUID=uid.RTDoseStorage,
        SOPInstanceUID=uid.generate_uid(),
        ImagePositionPatient=decimals(origin),
        ImageOrientationPatient=decimals([across, down]),
        PixelSpacing=decimals([step * 1.2, step]),
        GridFrameOffsetVector=decimals(offsets),
        DoseUnits="GY",
        DoseType="PHYSICAL",
        DoseSummationType="PLAN",
        DoseGridScaling="0.002",
    )
    stored = np.rint(field(points) / 0.002).astype(np.uint16)
    dataset.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
    dataset.update(attributes)
    return store(dataset, path)


def blank(folder, *keywords, filler=""):
    """Empty these attributes at every depth of every file, as an anonymiser does."""
    for path in filter(Path.is_file, folder.rglob("*")):
        dataset = pydicom.dcmread(path)
        for element in (*dataset.iterall(), *dataset.file_meta):
            if element.keyword in keywords:
                element.value = filler
        dataset.save_as(path)


def zipped(folder, compression=zipfile.ZIP_DEFLATED):
    """Replace a folder by a zip."""
    with zipfile.ZipFile(path := folder.with_name(f"{folder.name}.zip"), "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder.parent))
    shutil.rmtree(folder)
    return path


def enhance(scan, order=None, slopes=None):
    """Replace a scan's files by one enhanced multi-frame file, whose frames are its slices in this ``order``."""
    first, order = scan.slices[0], range(len(scan.slices)) if order is None else order
    kept = [element for element in first if not element.keyword.startswith(("Image", "Pixel", "Rescale", "Temporal"))]
    dataset = Dataset({element.tag: copy.copy(element) for element in kept})
    dataset.SOPClassUID = {"CT": uid.EnhancedCTImageStorage, "MR": uid.EnhancedMRImageStorage}[first.Modality]
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=first.ImageOrientationPatient)],
            PixelMeasuresSequence=[item(PixelSpacing=first.PixelSpacing, SliceThickness=3)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence, frames = [], []
    for one, slope in zip((scan.slices[index] for index in order), slopes or [1] * len(order), strict=True):
        frames.append((one.pixel_array / slope).astype(np.uint16))
        rescale = item(RescaleIntercept=-1024, RescaleSlope=slope, RescaleType="HU")
        place = item(ImagePositionPatient=one.ImagePositionPatient)
        groups = item(PlanePositionSequence=[place], PixelValueTransformationSequence=[rescale])
        if "TemporalPositionIdentifier" in one:
            groups.FrameContentSequence = [item(TemporalPositionIndex=one.TemporalPositionIdentifier)]
        dataset.PerFrameFunctionalGroupsSequence.append(groups)
    dataset.set_pixel_data(np.stack(frames), "MONOCHROME2", 16, generate_instance_uid=False)
    for path in list(scan.folder.rglob("IM*")):
        path.unlink()
    store(dataset, scan.path(0))
    return dataset


def write_phases(folder, arrays, keyword="TemporalPositionIdentifier", values=(1, 2, 3), **options):
    """One series that holds each of ``arrays`` as a phase."""
    shared = {name: uid.generate_uid() for name in ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")}
    return [
        write_scan(folder / str(number), array, **shared | {keyword: value} | options)
        for number, (array, value) in enumerate(zip(arrays, values, strict=False))
    ]


def itk_series(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


def plastimatch_mask(structures, fixed, name="a"):
    """A structure as plastimatch fills it on the grid of the ITK image ``fixed``."""
    if not shutil.which("plastimatch"):
        pytest.skip("needs plastimatch")
    with tempfile.TemporaryDirectory() as folder:
        sitk.WriteImage(fixed, f"{folder}/fixed.mha")
        command = ["plastimatch", "convert", "--input", structures, "--fixed", "fixed.mha", "--output-prefix", "masks"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(f"{folder}/masks/{name}.mha")).T > 0


def write_scan(folder, array=None, position="HFS", spacing=(0.9765625, 1.25, 3.0), **options):
    """One file a slice of ``array`` (columns, rows, slices). Options in capitals are attributes."""
    array = np.random.default_rng(0).integers(-1000, 1000, (16, 12, 5)) if array is None else array
    across, down = np.reshape(POSITIONS.get(position, position), (2, 3)).astype(float)
    matrix = np.eye(4)
    matrix[:3, :3] = np.column_stack([across, down, options.pop("travel", np.cross(across, down))]) * spacing
    matrix[:3, 3] = [-100.3, 20.7, -31.1]
    heights, modality = options.pop("heights", None), options.pop("modality", "CT")
    shared = {name: uid.generate_uid() for name in ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")}
    scan = Scan(folder, array, matrix, [])
    for index in range(array.shape[2]):
        plane = index if heights is None else heights[index] / spacing[2]
        dataset = item(
            SpecificCharacterSet="ISO_IR 100",
            SOPClassUID=CLASSES[modality],
            SOPInstanceUID=uid.generate_uid(),
            Modality=modality,
            PatientName="Müller^Jan",
            PatientID="MRN4711",
            StudyDate="19991231",
            InstanceNumber=(7 * index) % 5,
            ImageOrientationPatient=decimals([across, down]),
            ImagePositionPatient=decimals(scan.mm([0, 0, plane])),
            PixelSpacing=decimals([spacing[1], spacing[0]]),
            RescaleSlope=1,
            RescaleIntercept=-1024,
            **shared,
        )
        stored = np.ascontiguousarray(array[:, :, index].T + 1024, np.uint16)
        dataset.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.update(options)
        scan.slices.append(dataset)
        store(dataset, scan.path(index))
    return scan


def write_pet(folder, suv, spacing=(4.0, 4.0, 3.0), **options):
    """A PET in Bq/ml of a patient of 70 kg, an hour after 350 MBq. ``options`` are those of :func:`write_scan`."""
    per_suv = 350e6 * 0.5 ** (3600 / 6586.2) / 70_000
    tracer = item(RadionuclideTotalDose=350e6, RadionuclideHalfLife=6586.2, RadiopharmaceuticalStartTime="100000")
    tags = {"Units": "BQML", "DecayCorrection": "START", "SeriesTime": "110000", "PatientWeight": 70}
    tags |= {"RescaleSlope": f"{per_suv / 1000:.10g}", "RescaleIntercept": 0, "CorrectedImage": ["DECY", "ATTN"]}
    tags["RadiopharmaceuticalInformationSequence"] = [tracer]
    return write_scan(folder, np.rint(suv * 1000) - 1024, spacing=spacing, modality="PT", **tags | options)


def same_examination(scan):
    """The options that put another series into the study and the frame of reference of ``scan``."""
    return {name: scan.slices[0].get(name) for name in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID")}


def dciodvfy_errors(path, kind):
    if not shutil.which("dciodvfy"):
        pytest.skip("needs dciodvfy, from Debian's dicom3tools")
    said = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr.splitlines()
    assert {"rtstruct": "RTStructureSet", "seg": "Segmentation"}[kind] in said
    return [line for line in said if "Error" in line]
