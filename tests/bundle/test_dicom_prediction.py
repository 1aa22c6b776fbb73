import json
import shutil

import numpy as np
import pydicom
import pytest

from exports import SECRETS, write_scan
from helpers import BUNDLES, blobs, load, predict, record, rows, save
from voxmix.cli import main
from voxmix.errors import VoxmixError


def export(folder, seed=0, **options):
    """The scan of ``blobs``, whose indices grow towards right, anterior and superior."""
    return write_scan(folder, blobs(seed)[0].round().clip(-1024), "HFP", (1.5, 1.5, 2), **options)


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


def test_a_bad_series_is_reported_and_a_rerun_does_only_what_is_missing(trained, tmp_path, capsys):
    export(tmp_path / "scans" / "Müller")
    bad, out = export(tmp_path / "scans" / "MRN4711", 1), tmp_path / "out"
    bad.path(7).rename(tmp_path / "lost")
    command = ["predict", str(trained), str(tmp_path / "scans"), str(out), "--format", "RTSTRUCT"]
    assert main(command) == 1
    said = "".join(capsys.readouterr())
    assert "1 of 2 scans failed" in said and not any(secret in said for secret in SECRETS)
    assert {row["path"] for row in rows(out / "identifiers.csv") if row["file"] in said} == {
        str(bad.path(index)) for index in (6, 8)
    }
    ((path, content),) = ((path, path.read_bytes()) for path in out.glob("*.dcm"))
    (tmp_path / "lost").rename(bad.path(7))
    assert main(command) == 0
    assert len(list(out.glob("*.rtstruct.dcm"))) == 2 and path.read_bytes() == content


def test_a_bundle_from_before_dicom_writes_it_with_warnings(tmp_path, capsys):
    assert "format" not in json.loads((BUNDLES / "hippocampus" / "configs" / "inference.json").read_text())
    export(tmp_path / "scans")
    words = [tmp_path / "scans", tmp_path / "out", "--format", "rtstruct", "--mirror", "False"]
    assert main(["predict", "hippocampus", *map(str, words)]) == 0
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
