import shutil
import tracemalloc

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from exports import POSITIONS, SECRETS, decimals, store, write_scan
from voxmix.dicom.export import read_export
from voxmix.errors import VoxmixError


def lps(volume, index):
    return (volume.affine @ [*index, 1])[:3] * [-1, -1, 1]


@pytest.mark.parametrize("position", POSITIONS)
def test_voxels_and_places_agree_with_itk(tmp_path, position):
    scan = write_scan(tmp_path, position=position)
    volume, theirs = scan.series().read(), sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    np.testing.assert_array_equal(volume.array, scan.array)
    np.testing.assert_array_equal(volume.array, sitk.GetArrayFromImage(theirs).T)
    for index in ((0, 0, 0), (15, 3, 4)):
        np.testing.assert_allclose(lps(volume, index), theirs.TransformIndexToPhysicalPoint(index), atol=1e-4)


@pytest.mark.parametrize(
    ("heights", "message"),
    [
        ([0, 3, 9, 12, 15], r"\(IM1\) and .*\(IM2\): are 6.00 mm apart where the usual step is 3.00 mm.*missing"),
        ([0, 3, 6, 10, 13], r"\(IM2\) and .*\(IM3\): are 4.00 mm apart.*uneven"),
        ([0, 3, 3, 6, 9], r"\(IM1\) and .*\(IM2\): lie at the same position"),
    ],
)
def test_a_gap_names_the_files_on_each_side(tmp_path, heights, message):
    with pytest.raises(VoxmixError, match=message):
        write_scan(tmp_path, heights=heights).series().read()


@pytest.mark.parametrize(("step", "heights"), [(3, [0, 3, 6.1, 9.1, 12.1]), (1, [0, 1, 2.1, 3, 4])])
def test_a_step_that_is_a_tenth_of_a_millimetre_off_is_accepted(tmp_path, step, heights):
    assert write_scan(tmp_path, heights=heights).series().read().spacing[2] == pytest.approx(step, abs=0.03)


@pytest.mark.parametrize("kind", ["LOCALIZER", "OTHER"])
def test_a_scout_in_the_series_is_left_out(tmp_path, kind):
    scan = write_scan(tmp_path)
    options = {"SeriesInstanceUID": scan.slices[0].SeriesInstanceUID, "ImageType": ["ORIGINAL", "PRIMARY", kind]}
    write_scan(tmp_path / "a", np.zeros((9, 30, 1)), "sagittal", **options)
    series = scan.series()
    np.testing.assert_array_equal(series.read().array, scan.array)
    assert series.grid.spacing[2] == pytest.approx(3)
    assert len(series.notes) == (kind == "OTHER")


def test_a_tilted_gantry_keeps_every_voxel_in_its_place(tmp_path):
    tilt = np.radians(20)
    scan = write_scan(tmp_path, position=(1, 0, 0, 0, np.cos(tilt), -np.sin(tilt)), travel=[0, 0, 1])
    volume = scan.series().read()
    np.testing.assert_allclose(lps(volume, (15, 11, 4)), scan.mm([15, 11, 4]), atol=1e-5)
    assert volume.shear_degrees == pytest.approx(20)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"PixelSpacing": [1, 1]}, "differ in size, pixel spacing"),
        ({"FrameOfReferenceUID": "1.2.3"}, "frame of reference"),
        ({"ImagePositionPatient": decimals([-98, 20.7, -25.1])}, "shifted by 2.4 pixels"),
        ({"ImageOrientationPatient": [0] * 6}, "damaged"),
        ({"PixelData": b"\0\0"}, "damaged"),
    ],
)
def test_one_odd_slice_is_named(tmp_path, change, message):
    scan = write_scan(tmp_path)
    scan.slices[2].update(change)
    store(scan.slices[2], scan.path(2))
    with pytest.raises(VoxmixError, match=rf"\(IM2\).*{message}"):
        scan.series().read()


def test_a_last_slice_that_is_cut_anywhere_never_gives_a_shorter_scan(tmp_path):
    scan = write_scan(tmp_path / "Müller")
    whole = scan.path(4).read_bytes()
    for length in np.random.default_rng(0).integers(132, len(whole), 25):
        scan.path(4).write_bytes(whole[:length])
        with pytest.raises(VoxmixError, match=r"\(IM4\): is truncated") as caught:
            scan.series().read()
        assert not any(secret in str(caught.value) for secret in SECRETS)


def test_pet_slices_each_have_their_own_slope(tmp_path):
    scan = write_scan(tmp_path, modality="PT", RescaleIntercept=0)
    for index, dataset in enumerate(scan.slices):
        dataset.RescaleSlope = 1 + 10.25 * index
        store(dataset, scan.path(index))
    assert scan.series().modality == "PET"
    np.testing.assert_array_equal(scan.series().read().array, (scan.array + 1024) * (1 + 10.25 * np.arange(5)))


def test_old_files_copies_and_other_files(tmp_path):
    scan = write_scan(tmp_path / "a", modality="MR")
    for index, dataset in enumerate(scan.slices):
        del dataset.file_meta
        dataset.preamble = None
        pydicom.dcmwrite(scan.path(index), pydicom.Dataset(dataset), implicit_vr=bool(index % 2), little_endian=True)
    assert scan.path(0).read_bytes()[:2] == b"\x08\x00"
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "notes.txt").write_text("not DICOM")
    (tmp_path / "._IM0.dcm").write_bytes(b"junk")
    export = read_export(tmp_path)
    (series,) = export.series.values()
    np.testing.assert_array_equal(series.read().array, scan.array)
    assert not export.faults


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_compressed_pixels(tmp_path, syntax):
    if not pydicom.pixels.get_encoder(syntax).is_available:
        pytest.skip("needs the extra 'compressed'")
    scan = write_scan(tmp_path, np.random.default_rng(0).integers(-1000, 1000, (40, 36, 2)))
    for index, dataset in enumerate(scan.slices):
        dataset.compress(syntax)
        dataset.save_as(scan.path(index))
    np.testing.assert_array_equal(scan.series().read().array, scan.array)


def test_a_missing_decoder_names_the_extra(tmp_path, monkeypatch):
    scan = write_scan(tmp_path)
    scan.slices[0].compress(uid.RLELossless)
    scan.slices[0].save_as(scan.path(0))
    monkeypatch.setattr(pydicom.pixels.get_decoder(uid.RLELossless), "_available", {})
    with pytest.raises(VoxmixError, match=r"\(IM0\).*the extra 'compressed'"):
        scan.series().read()


@pytest.mark.parametrize(("side", "message"), [(60000, "past the limit"), (14000, "truncated")])
def test_an_absurd_header_is_refused_before_any_allocation(tmp_path, side, message):
    series = write_scan(tmp_path, Rows=side, Columns=side).series()
    tracemalloc.start()
    with pytest.raises(VoxmixError, match=message):
        series.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_signed_pixels_of_twelve_bits(tmp_path):
    scan = write_scan(tmp_path, RescaleIntercept=0, PixelRepresentation=1, BitsStored=12, HighBit=11)
    for index, dataset in enumerate(scan.slices):
        dataset.PixelData = (scan.array[:, :, index].T & 0xFFF).astype("<u2").tobytes()
        store(dataset, scan.path(index))
    np.testing.assert_array_equal(scan.series().read().array, scan.array)


def test_a_slice_that_was_exported_twice_counts_once_if_its_values_agree(tmp_path):
    scan = write_scan(tmp_path)
    store(scan.slices[2], tmp_path / "again", uid.ImplicitVRLittleEndian)
    np.testing.assert_array_equal(scan.series().read().array, scan.array)
    assert not scan.series().notes
    scan.slices[2].RescaleIntercept = 0
    store(scan.slices[2], tmp_path / "again")
    with pytest.raises(VoxmixError, match="same position"):
        scan.series().read()
