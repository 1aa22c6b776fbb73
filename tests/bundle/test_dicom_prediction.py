import json
import re
import shutil

import numpy as np
import pydicom
import pytest

from exports import SECRETS, blank, enhance, write_scan, zipped
from helpers import blobs, bundle_of_0_1, load, predict, record, rows, save
from voxmix.cli import main
from voxmix.errors import VoxmixError


@pytest.fixture
def old(tmp_path):
    return bundle_of_0_1(tmp_path)


def export(folder, seed=0, **options):
    """The scan of ``blobs``, whose indices grow towards right, anterior and superior."""
    return write_scan(folder, blobs(seed)[0].round().clip(-1024), "HFP", (1.5, 1.5, 2), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_dicom_output_holds_the_mask_of_the_same_scan_as_nifti(trained, tmp_path, kind):
    scan = export(tmp_path / "scans")
    expected = load(predict(trained, save(tmp_path / "a.nii", scan.array), tmp_path / "nifti") / "a.nii.gz")
    assert np.mean(expected == blobs(0)[1]) > 0.97
    predict(trained, scan.folder, scan.folder / "out", format=kind)
    (tmp_path / "organs.yaml").write_text("ball:\ncube:\n")
    assert main(["import-dicom", str(scan.folder), str(tmp_path / "data"), f"--organs={tmp_path / 'organs.yaml'}"]) == 0
    (label,) = (tmp_path / "data" / "labelsTr").iterdir()
    np.testing.assert_array_equal(load(label), expected)
    np.testing.assert_array_equal(load(predict(trained, scan.folder, tmp_path / "masks") / label.name), expected)


@pytest.mark.slow
def test_a_bad_series_is_reported_and_a_rerun_does_only_what_is_missing(trained, tmp_path, capsys):
    export(tmp_path / "scans" / "Müller")
    bad, out = export(tmp_path / "scans" / "MRN4711", 1), tmp_path / "out"
    bad.path(7).rename(tmp_path / "lost")
    command = ["predict", str(trained), str(tmp_path / "scans"), str(out), "--format", "RTSTRUCT"]
    assert main(command) == 1
    said = "".join(capsys.readouterr())
    assert "1 of 2 scans failed" in said and not any(secret in said for secret in SECRETS)
    assert {row["path"] for row in rows(tmp_path / "out.identifiers.csv") if row["file"] in said} == {
        str(bad.path(index)) for index in (6, 8)
    }
    ((path, content),) = ((path, path.read_bytes()) for path in out.glob("*.dcm"))
    (tmp_path / "lost").rename(bad.path(7))
    assert main(command) == 0
    assert len(list(out.glob("*.rtstruct.dcm"))) == 2 and path.read_bytes() == content


def test_the_model_is_named_and_a_changed_template_writes_the_file_again(trained, tmp_path):
    bundle = shutil.copytree(trained, tmp_path / "pelvis")
    config = json.loads((bundle / "configs" / "inference.json").read_text())
    del config["template"], config["checksums"]["template"]  # as in a bundle of 0.5
    (bundle / "configs" / "inference.json").write_text(json.dumps(config))
    export(tmp_path / "scans")
    command = ["predict", *(str(tmp_path / name) for name in ("pelvis", "scans", "out")), "--organs", "ball"]
    command += ["--template", str(tmp_path / "clinic.yaml")]
    files = []
    for text in ("organs: {ball: Kugel}", "# the same\norgans: {ball: Kugel}", "organs: {ball: Bal}\nversion: 3"):
        (tmp_path / "clinic.yaml").write_text(text)
        assert main([*command, "--format", "rtstruct"]) == 0
        files.append(pydicom.dcmread(next(tmp_path.glob("out/*.dcm"))))
    assert [file.StructureSetROISequence[0].ROIName for file in files] == ["Kugel", "Kugel", "Bal"]
    assert files[0].SOPInstanceUID == files[1].SOPInstanceUID
    assert re.match(r"pelvis 3\+[0-9a-f]{8}, ", files[2].StructureSetName) and main(command) == 1


def test_a_bundle_from_before_dicom_writes_it_with_warnings(old, tmp_path, capsys):
    assert "format" not in json.loads((old / "configs" / "inference.json").read_text())
    export(tmp_path / "scans")
    words = [tmp_path / "scans", tmp_path / "out", "--format", "rtstruct", "--mirror", "False"]
    assert main(["predict", str(old), *map(str, words)]) == 0
    (path,), (beside,) = ((tmp_path / "out").glob(pattern) for pattern in ("*.rtstruct.dcm", "*.warnings.txt"))
    dataset = pydicom.dcmread(path)
    assert [roi.ROIName for roi in dataset.StructureSetROISequence] == ["Anterior", "Posterior"]
    for said in (capsys.readouterr().err, dataset.StructureSetDescription, beside.read_text(encoding="utf-8")):
        assert "is CT, but the model was trained on MR" in said and "outside the training range of 1×1×1" in said


def test_training_records_the_volumes_that_prediction_warns_by(trained, data, tmp_path, capsys):
    assert record(trained)["data"]["volume_range_ml"]["2"] == pytest.approx([7**3 * 0.0045] * 2, rel=1e-3)
    bundle, facts = shutil.copytree(trained, tmp_path / "bundle"), record(trained)
    facts["data"]["volume_range_ml"]["2"] = [5, 9]
    (bundle / "models" / "training.json").write_text(json.dumps(facts))
    predict(bundle, data / "imagesTr" / "smith0.nii.gz", tmp_path / "out")
    assert "ml, outside the training range of 5 to 9 ml" in capsys.readouterr().err


def test_a_data_list_may_name_a_series_and_dicom_output_needs_dicom(trained, data, tmp_path):
    items = [{"image": str(export(tmp_path / "scans").folder), "case": "mine"}]
    mask = load(predict(trained, data, tmp_path / "out", **{"dataset#data": items}) / "mine.nii.gz")
    assert np.mean(mask == blobs(0)[1]) > 0.97
    with pytest.raises(VoxmixError, match="the scans hold none"):
        predict(trained, data, tmp_path / "out", format="seg")


def masks(out):
    return [load(path) for path in sorted(out.glob("*.nii.gz"), key=lambda path: path.stat().st_mtime_ns)]


@pytest.mark.slow
def test_two_patients_without_uids_get_two_masks_in_a_folder_that_names_nobody(trained, tmp_path):
    for seed in range(2):
        blank(export(tmp_path / "scans", seed).folder, "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
        out = predict(trained, tmp_path / "scans", tmp_path / "out")
    assert [np.mean(mask == blobs(seed)[1]) > 0.97 for seed, mask in enumerate(masks(out))] == [True, True]
    written = "".join(f"{path.name}{path.read_bytes()}" for path in out.rglob("*.*"))
    assert not any(secret in written for secret in SECRETS)
    assert len({row["case"] for row in rows(tmp_path / "out.identifiers.csv")}) == 2


def test_a_second_patient_with_the_same_series_uid_replaces_no_mask(trained, tmp_path):
    predict(trained, export(tmp_path / "a", SeriesInstanceUID="1.2.3").folder, tmp_path / "out")
    other = export(tmp_path / "b", 1, SeriesInstanceUID="1.2.3", PatientID="other")
    with pytest.raises(VoxmixError, match="its series UID for another patient"):
        predict(trained, other.folder, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zip", "enhanced", "phases"])
def test_other_layouts_give_the_same_mask(trained, tmp_path, capsys, layout):
    scan, more = export(tmp_path / "scans", TemporalPositionIdentifier=2), []
    expected, source = masks(predict(trained, scan.folder, tmp_path / "clean")), scan.folder
    if layout == "zip":
        source = zipped(source)
    elif layout == "enhanced":
        enhance(scan)
    else:
        shared = {name: scan.slices[0].get(name) for name in ("SeriesInstanceUID", "FrameOfReferenceUID")}
        export(source / "more", 1, TemporalPositionIdentifier=1, **shared)
        assert main(["predict", str(trained), str(source), str(tmp_path / "out")]) == 1
        assert "holds 2 phases: 1, 2. Choose one with --phase" in capsys.readouterr().err
        more = ["--phase", "2"]
    for kind in ("nifti", "rtstruct"):
        assert main(["predict", str(trained), str(source), str(tmp_path / kind), "--format", kind, *more]) == 0
    np.testing.assert_array_equal(masks(tmp_path / "nifti"), expected)
    (tmp_path / "organs.yaml").write_text("ball:\ncube:\n")
    sides = [tmp_path / "rtstruct", tmp_path / "nifti", tmp_path / "scores", "--images", source, *more]
    assert main(["score", *map(str, sides), f"--organs={tmp_path / 'organs.yaml'}"]) == 0
    assert [row["dice"] for row in rows(tmp_path / "scores" / "cases.csv")] == ["1.0", "1.0"]


def test_a_changing_step_gives_the_mask_of_the_even_scan(trained, tmp_path):
    kept, image = [0, 2, *range(4, 17)], blobs(0)[0].round().clip(-1024)
    scan = write_scan(tmp_path / "scans", image[:, :, kept], "HFP", (1.5, 1.5, 2), heights=np.multiply(kept, 2))
    for number, dataset in enumerate(scan.slices):
        dataset.InstanceNumber = number + 1
        dataset.save_as(scan.path(number))
    (mask,) = masks(predict(trained, scan.folder, tmp_path / "out"))
    assert np.mean(mask == blobs(0)[1][:, :, :17]) > 0.97
    assert "slice step changes" in next((tmp_path / "out").glob("*.warnings.txt")).read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["--phase", "50%"]])
def test_a_bundle_from_before_phases_reads_the_reported_files(old, shared, tmp_path, capsys, words):
    for name in ("first", "second", "no_class"):
        scans = shared / "faults" / "blank_uids" / name
        assert main(["predict", str(old), str(scans), str(tmp_path / "out"), "--mirror", "False", *words]) == 0
    assert len(masks(tmp_path / "out")) == 3
    assert ("--phase changes nothing" in capsys.readouterr().err) == bool(words)


def test_an_output_folder_that_holds_some_of_the_series_is_refused(trained, tmp_path):
    export(tmp_path / "scans" / "B")
    with pytest.raises(VoxmixError, match="holds some of the scans"):
        predict(trained, tmp_path / "scans", export(tmp_path / "scans" / "A", 1).folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nifti", "rtstruct"])
@pytest.mark.parametrize("place", ["series", "."])
def test_of_nifti_files_and_a_series_in_one_folder_each_is_segmented_or_named(trained, tmp_path, capsys, kind, place):
    series = export(tmp_path / "scans" / place)
    files = [save(tmp_path / "scans" / f"{name}.nii.gz", blobs(1)[0]) for name in ("first", "second")]
    assert main(["predict", str(trained), str(tmp_path / "scans"), str(tmp_path / "out"), "--format", kind]) == 0
    said, written = capsys.readouterr().err, [path.name for path in sorted((tmp_path / "out").glob("[!.]*.*.*"))]
    if kind == "nifti":
        assert written == [path.name for path in files]
        assert f"18 DICOM file(s) lie among other scans, and are not read: 18 in {series.folder}." in said
    else:
        assert sum(name.endswith(".rtstruct.dcm") for name in written) == 1
        assert "2 scan(s) or mask(s)" in said and "not read" in said
