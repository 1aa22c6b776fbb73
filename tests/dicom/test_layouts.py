"""Other ways to store a series, each of which must give what one file a slice gives."""

import os
import shutil
import zipfile

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.encaps import encapsulate

from exports import POSITIONS, SECRETS, blank, enhance, item, itk_series, store, write_phases, write_scan, zipped
from voxmix.dicom import files as archive
from voxmix.dicom.export import read_export
from voxmix.errors import VoxmixError

UIDS = ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "ReferencedFrameOfReferenceUID")
INSTANCES = ("SOPInstanceUID", "MediaStorageSOPInstanceUID")


def noise(seed, slices=5):
    return np.random.default_rng(seed).integers(-1000, 1000, (16, 12, slices))


def only_series(source, **options):
    (series,) = read_export(source, **options).series.values()
    return series


def assert_as_itk(volume, theirs):
    np.testing.assert_array_equal(volume.array, sitk.GetArrayFromImage(theirs).T)
    for index in ((0, 0, 0), (15, 3, 4)):
        ours = (volume.affine @ [*index, 1])[:3] * [-1, -1, 1]
        np.testing.assert_allclose(ours, theirs.TransformIndexToPhysicalPoint(index), atol=1e-4)


@pytest.mark.parametrize("filler", ["", "0"])
def test_series_without_uids_are_told_apart_and_keep_their_names_when_moved(tmp_path, filler):
    arrays = [noise(seed) for seed in range(2)]
    arrays[1][:, :, 0] = arrays[0][:, :, 0]  # a slice that is the same file in both
    for name, array in zip("ab", arrays, strict=True):
        write_scan(tmp_path / "export" / name, array)
    blank(tmp_path, *UIDS, *INSTANCES, "PatientID", "PatientName", filler=filler)
    shutil.copytree(tmp_path / "export" / "a", tmp_path / "export" / "copy")
    first, second = read_export(tmp_path).series.values()
    np.testing.assert_array_equal([first.read().array, second.read().array], arrays)
    assert first.case != second.case == only_series(zipped(tmp_path / "export" / "b")).case
    assert "has no series UID" in first.notes[0]


def test_two_patients_without_series_uids_in_one_folder(tmp_path):
    for seed in range(2):
        scan = write_scan(tmp_path / "new", noise(seed), SeriesInstanceUID="", PatientID=f"P{seed}")
        for index in range(5):
            scan.path(index).rename(tmp_path / f"{index}{seed}")
    found = [series.read().array for series in read_export(tmp_path).series.values()]
    np.testing.assert_array_equal(found, [noise(0), noise(1)])


def test_two_patients_with_one_series_uid_are_never_one_scan(tmp_path):
    shared = {"SeriesInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.4"}
    write_scan(tmp_path / "a", **shared)
    write_scan(tmp_path / "b", heights=range(15, 30, 3), PatientID="other", **shared)
    with pytest.raises(VoxmixError, match="one series UID but are of two patients"):
        only_series(tmp_path).read()


@pytest.mark.parametrize("removed", [False, True])
def test_the_class_uid_may_be_in_the_file_meta_group_alone(tmp_path, removed):
    scan = write_scan(tmp_path)
    blank(tmp_path, "SOPClassUID", "SOPInstanceUID", *UIDS)
    for path in tmp_path.iterdir() if removed else ():
        dataset = pydicom.dcmread(path)
        del dataset.SOPClassUID, dataset.SOPInstanceUID, dataset.SeriesInstanceUID
        dataset.save_as(path)
    np.testing.assert_array_equal(only_series(tmp_path).read().array, scan.array)
    blank(tmp_path, "MediaStorageSOPClassUID")
    assert all("has no SOP class UID" in fault for fault in read_export(tmp_path).faults.values())


@pytest.mark.parametrize("multi_frame", [False, True])
@pytest.mark.parametrize(
    ("syntax", "name"),
    [
        (uid.MPEG2MPML, "MPEG2 Main Profile"),
        (uid.JPEGLosslessSV1, "JPEG Lossless"),
        ("1.2.840.113619.5.2", "113619.5.2"),
    ],
)
def test_a_transfer_syntax_that_cannot_be_decoded_is_named(tmp_path, syntax, name, multi_frame):
    scan = write_scan(tmp_path)
    dataset = enhance(scan) if multi_frame else scan.slices[0]
    dataset.PixelData = encapsulate([b"\xff\xd8\0\0"] * int(dataset.get("NumberOfFrames", 1)))
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(scan.path(0), dataset, implicit_vr=False, little_endian=True, enforce_file_format=True)
    with pytest.raises(VoxmixError, match=rf"\(IM0\): its pixels \(transfer syntax .*{name}"):
        scan.series().read()


def test_what_is_not_read_is_named(tmp_path, capsys):
    scan = write_scan(tmp_path / "a")
    store(item(SOPClassUID=uid.RTDoseStorage, SOPInstanceUID=uid.generate_uid()), scan.folder / "RD.dcm")
    for path in (scan.folder / "inner.tar.gz", scan.folder / "inner.nii", tmp_path / "more.7z", tmp_path / "notes.txt"):
        path.write_text("content")
    zipped(scan.folder)
    assert len(read_export(tmp_path).series) == 1
    said = capsys.readouterr().err
    assert all(name in said for name in ("inner.tar.gz", "inner.nii", "more.7z", "1 RT Dose")) and "notes" not in said


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_is_read_where_it_lies(tmp_path, compression):
    scan = write_scan(tmp_path / "export" / "Müller", position="oblique")
    theirs, case = itk_series(scan.folder), scan.series().case
    shutil.copytree(scan.folder, tmp_path / "unpacked")
    path = zipped(tmp_path / "export", compression)
    with zipfile.ZipFile(path, "a") as packed:
        packed.writestr("__MACOSX/export/._IM0.dcm", "junk")
        packed.writestr("../outside", packed.read("export/Müller/IM0"))
    before = sorted(tmp_path.rglob("*"))
    for source in (path, tmp_path):
        assert_as_itk(only_series(source).read(), theirs)
        assert only_series(source).case == case and not read_export(source).faults
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"MAX_MEMBERS": 4}, "over 4 files"),
        ({"MAX_FILE_BYTES": 500}, "a file past the limit"),
        ({"MAX_FILE_BYTES": 2000, "MAX_RATIO": 1}, "unpacks to over"),
    ],
)
def test_a_zip_past_a_limit_is_refused_unread(tmp_path, monkeypatch, limits, message):
    path = zipped(write_scan(tmp_path / "a", np.indices((16, 12, 5))[2]).folder)
    for name, value in limits.items():
        monkeypatch.setattr(archive, name, value)
    export = read_export(tmp_path)
    assert not export.series and message in export.faults[path]


def test_a_faulty_zip_says_why_and_costs_no_other_series(tmp_path):
    scan = write_scan(tmp_path)
    rare = zipped(write_scan(tmp_path / "rare").folder, zipfile.ZIP_BZIP2)
    cut = zipped(write_scan(tmp_path / "Müller").folder)
    cut.write_bytes(cut.read_bytes()[:-30])
    locked = zipped(write_scan(tmp_path / "locked").folder)
    locked.write_bytes(
        locked.read_bytes().replace(b"PK\x01\x02\x14\x03\x14\x00\x00", b"PK\x01\x02\x14\x03\x14\x00\x01")
    )
    zipped(write_scan(tmp_path / "outer" / "inner").folder)
    inner = zipped(tmp_path / "outer") / "outer" / "inner.zip"
    faults = read_export(tmp_path).faults
    causes = {rare: "another compression", cut: "truncated or damaged zip", locked: "password", inner: "within a zip"}
    assert faults.keys() == causes.keys() and all(cause in faults[path] for path, cause in causes.items())
    assert not any(secret in str(list(faults.values())) for secret in SECRETS)
    np.testing.assert_array_equal(scan.series().read().array, scan.array)


@pytest.mark.slow
def test_a_zip_with_a_changed_byte_never_gives_another_scan(tmp_path):
    scan = write_scan(tmp_path / "a")
    whole, refused = zipped(scan.folder).read_bytes(), 0
    for place in np.random.default_rng(0).integers(0, len(whole), 60):
        (path := tmp_path / f"{place}.zip").write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        export = read_export(path)
        try:
            (series,) = [None] if export.faults else export.series.values()
            assert series is None or np.array_equal(series.read().array, scan.array)
            refused += series is None
        except VoxmixError:
            refused += 1
    assert 30 < refused < 60


def test_an_unreadable_subfolder_is_an_error_that_names_it(tmp_path, monkeypatch):
    write_scan(tmp_path / "a")
    locked = write_scan(tmp_path / "locked").folder

    def scandir(folder, real=os.scandir):  # rights would not stop the superuser
        if folder == locked:
            raise PermissionError(13, "Permission denied")
        return real(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(VoxmixError, match="locked: cannot be read"):
        read_export(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("modality", ["CT", "MR"])
@pytest.mark.parametrize("position", POSITIONS)
def test_an_enhanced_file_is_read_as_itk_reads_it_and_its_slices(tmp_path, position, modality):
    scan = write_scan(tmp_path / "a", position=position, modality=modality)
    classic = itk_series(scan.folder)
    enhance(scan)
    assert scan.series().modality == modality
    assert_as_itk(scan.series().read(), classic)
    assert_as_itk(scan.series().read(), sitk.ReadImage(scan.path(0)))
    enhance(scan, np.random.default_rng(0).permutation(5), slopes=[1, 0.5, 0.25, 1, 0.125])
    assert_as_itk(only_series(zipped(scan.folder)).read(), classic)


@pytest.mark.parametrize("emptied", [(), (*UIDS, "SOPClassUID", "SOPInstanceUID")])
def test_highdicom_s_own_conversion_is_read(tmp_path, emptied):
    blanks = dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyTime"), "")
    more = {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "SliceThickness": 3, "Manufacturer": "x"}
    scan = write_scan(tmp_path / "a", position="FFP", SeriesNumber=1, **blanks, **more)
    (tmp_path / "b").mkdir()
    hd.legacy.LegacyConvertedEnhancedCTImage(scan.slices, hd.UID(), 2, hd.UID(), 1).save_as(tmp_path / "b" / "IM0")
    blank(tmp_path / "b", *emptied)
    assert_as_itk(only_series(tmp_path / "b").read(), itk_series(scan.folder))


def test_an_enhanced_series_may_be_compressed_and_split_over_files(tmp_path):
    scan = write_scan(tmp_path)
    first = enhance(scan, [0, 1, 2])
    first.compress(uid.RLELossless)
    enhance(scan, [4, 3])
    first.save_as(tmp_path / "first")
    np.testing.assert_array_equal(scan.series().read().array, scan.array)


def test_an_enhanced_file_with_a_gap_or_a_cut_is_refused(tmp_path):
    scan = write_scan(tmp_path)
    enhance(scan, [0, 1, 3, 4])
    with pytest.raises(VoxmixError, match=r"frame 2 of .* and frame 3 of .*a slice is missing"):
        scan.series().read()
    enhance(scan)
    whole = scan.path(0).read_bytes()
    for length in np.random.default_rng(0).integers(132, len(whole), 25):
        scan.path(0).write_bytes(whole[:length])
        export = read_export(tmp_path)
        with pytest.raises(VoxmixError, match="is truncated"):
            if export.faults:
                raise VoxmixError(*export.faults.values())
            scan.series().read()


@pytest.mark.slow
@pytest.mark.parametrize("multi_frame", [False, True])
@pytest.mark.parametrize(
    "steps", [[2] * 3 + [4] * 3, [5] * 2 + [2.5] * 4 + [5] * 3, [3] * 3 + [5] * 2, [5] * 3 + [3.75] + [2.5] * 4]
)
def test_a_changing_step_gives_the_scan_that_an_even_step_gives(tmp_path, steps, multi_frame):
    """The values grow linearly with the height, so that the right one is known everywhere."""
    heights = np.cumsum([0, *steps])
    scan = write_scan(tmp_path, noise(0, 1) + (20 * heights).astype(int), "oblique", heights=heights)
    for index, dataset in enumerate(scan.slices):
        dataset.InstanceNumber = index + 1
        store(dataset, scan.path(index))
    ends = [sitk.ReadImage(scan.path(index)).GetOrigin() for index in (0, len(steps))]
    if multi_frame and steps[1:3] != [5, 2.5]:  # with no numbers to show it, two double steps are taken for gaps
        enhance(scan)
    volume = scan.series().read()
    planes = np.linspace(0, heights[-1], volume.shape[2])
    assert 0.8 * min(steps) < volume.spacing[2] <= min(steps) + 1e-6
    np.testing.assert_allclose(volume.array, noise(0, 1) + 20 * planes, atol=0.05)
    corners = volume.affine @ np.transpose([[0, 0, 0, 1], [0, 0, len(planes) - 1, 1]])
    np.testing.assert_allclose(corners[:3].T * [-1, -1, 1], ends, atol=1e-4)
    assert "its slice step changes" in scan.series().notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_lost_slices_are_never_taken_for_a_changing_step(tmp_path, seed):
    random = np.random.default_rng(seed)
    heights = np.cumsum([0, *[2] * 7, *[[2, 4, 5][seed % 3]] * 7])
    scan = write_scan(tmp_path, noise(0, 15), heights=heights)
    lost = random.choice(range(1, 14), random.integers(1, 5), replace=False)
    for index, dataset in enumerate(scan.slices):
        dataset.InstanceNumber = index + 1
        store(dataset, scan.path(index))
    for index in lost:
        scan.path(index).unlink()
    with pytest.raises(VoxmixError, match="Export the whole series"):
        scan.series().read()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keyword", "values", "wanted", "listed"),
    [
        ("TemporalPositionIdentifier", (1, 2, 3), "2", "1, 2, 3"),
        ("AcquisitionNumber", (4, 5, 6), 5, "4, 5, 6"),
        ("NominalPercentageOfRespiratoryPhase", (0, 50, 90), "50 %", "0%, 50%, 90%"),
        (
            "SeriesDescription",
            ("4D 3.0 Gated, 0.0%", "4D 3.0 Gated, 50.0%", "4D 3.0 Gated, 90.0%"),
            "50",
            "0%, 50%, 90%",
        ),
    ],
)
def test_one_phase_of_several_is_read_as_itk_reads_it_alone(tmp_path, keyword, values, wanted, listed):
    scans = write_phases(tmp_path, map(noise, range(3)), keyword, values)
    assert_as_itk(only_series(tmp_path, phase=wanted).read(), itk_series(scans[1].folder))
    for phase in (None, "77", "exhale"):
        with pytest.raises(VoxmixError, match=f"holds 3 phases: {listed}. Choose one.* with --phase"):
            only_series(tmp_path, phase=phase).read()
    scans[1].path(4).unlink()
    with pytest.raises(VoxmixError, match="has 4 slices where another has 5"):
        only_series(tmp_path, phase=wanted).read()


def test_the_phases_of_an_enhanced_file_are_cases_of_their_own(tmp_path):
    first, second = write_phases(tmp_path, map(noise, range(2)))
    first.folder, first.slices = tmp_path, first.slices + second.slices
    enhance(first, np.random.default_rng(0).permutation(10))
    found = [first.series(phase) for phase in ("1", "2")]
    np.testing.assert_array_equal([series.read().array for series in found], [noise(0), noise(1)])
    assert [series.case for series in found] == [f"{first.series().case}_phase{phase}" for phase in (1, 2)]


def test_a_phase_that_chooses_nothing_is_reported(tmp_path, capsys):
    scan = write_scan(tmp_path)
    assert scan.series("50").case == scan.series().case
    assert "--phase changes nothing" in capsys.readouterr().err
