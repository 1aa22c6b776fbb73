import shutil

import numpy as np
import pytest

from exports import SECRETS, blank, enhance, write_phases, write_scan, zipped
from helpers import rows, save
from voxmix.cli import main


@pytest.fixture
def scan(tmp_path):
    """A clinic's prostate and bladder, which overlap, and a vendor's, whose bladder is two voxels to the side."""
    scan = write_scan(tmp_path / "clinic" / "Müller", spacing=(2, 2, 3))
    prostate = scan.box((1, 6), (1, 6), (1, 4))
    vendor = {"AI_gland": prostate, "Bladder": scan.box((6, 14), (2, 8), (1, 4)), "Rectum": prostate}
    (tmp_path / "vendor").mkdir()
    scan.draw(vendor).rename(tmp_path / "vendor" / "Müller.dcm")
    scan.draw({"Prostata": prostate, "Blase": scan.box((4, 12), (2, 8), (1, 4))})
    (tmp_path / "organs.yaml").write_text("prostate: [Prostata, AI_gland]\nbladder: Blase\nrectum: Rektum\n")
    return scan


@pytest.fixture
def score(tmp_path, monkeypatch):
    def score(*words):
        status = main(["score", *words[:2], "out", *words[2:]])
        return status or {row["organ"]: row for row in rows(tmp_path / "out" / "cases.csv")}

    monkeypatch.chdir(tmp_path)
    return score


def test_a_vendor_s_contours_against_the_clinic_s(scan, score, tmp_path, capsys):
    found = score("vendor", "clinic", "--organs", "organs.yaml", "--organ_tolerance_mm", "Bladder=4")
    assert [row["status"] for row in found.values()] == ["ok", "ok", "not_contoured"]
    columns = ("dice", "centroid_shift_mm", "surface_dice", "added_path_mm", "tolerance_mm", "reference_ml")
    assert [float(found["prostate"][name]) for name in columns] == [1, 0, 1, 0, 2, 0.9]
    assert [float(found["bladder"][name]) for name in columns] == [0.75, 4, 1, 0, 4, 1.728]  # the overlap is in
    page = (tmp_path / "out" / "report.html").read_text()
    assert "tolerance 4 mm" in page
    assert not any(secret in page + "".join(capsys.readouterr()) + str(found) for secret in SECRETS)


def test_standard_names_need_no_file_and_a_structure_without_a_reference_is_counted(scan, score, tmp_path, capsys):
    (tmp_path / "levels.yaml").write_text("all: {dice: 0.7}")
    found = score("vendor/Müller.dcm", "clinic/Müller/RS.dcm", "--pass_levels", "levels.yaml")
    statuses = {"prostate": "missed", "bladder": "ok", "rectum": "not_contoured", "AI_gland": "not_contoured"}
    assert {organ: row["status"] for organ, row in found.items()} == statuses
    summary, page = capsys.readouterr().out, (tmp_path / "out" / "report.html").read_text()
    for text in (summary, page):
        assert "2 predicted contours without a reference, NOT scored: rectum of case_" in text
    assert "1 of 2 contours meet all their pass levels. 2 more cannot be judged" in summary
    assert [row["not_contoured"] for row in rows(tmp_path / "out" / "summary.csv")] == ["0", "1", "0", "1"]


@pytest.mark.slow
def test_two_sets_in_one_file(scan, score, tmp_path, capsys):
    scan.draw({"Rectum": scan.box((1, 5), (1, 5), (1, 2)), "Rectum_DL": scan.box((1, 5), (3, 7), (1, 2))})
    (tmp_path / "auto.yaml").write_text("rectum: ['*_DL']")
    assert score("clinic", "clinic", "--prediction_organs", "auto.yaml")["rectum"]["dice"] == "0.5"
    assert "very same structure" not in capsys.readouterr().err
    assert score("clinic", "clinic")["rectum"]["dice"] == "1.0"
    assert "for rectum, Rectum_DL, both sides are the very same structure" in capsys.readouterr().err


@pytest.mark.slow
def test_a_label_map_on_either_side(scan, score, tmp_path):
    assert main(["import-dicom", "clinic", "data", "--organs", "organs.yaml"]) == 0
    assert [row["dice"] for row in score("clinic", "data").values()] == [
        "1.0",
        "0.9090909091",
        "",
    ]  # it lost the overlap
    mask = np.zeros(scan.array.shape, np.uint8)
    mask[1:6, 1:6, 1:3] = 1
    save(tmp_path / "mask.nii", mask.transpose(2, 0, 1), (np.diag([-1, -1, 1, 1]) @ scan.matrix)[:, [2, 0, 1, 3]])
    assert score("mask.nii", "clinic", "--organs", "organs.yaml")["prostate"]["dice"] == "0.8"
    assert score("vendor", "mask.nii", "--organs", "organs.yaml")["prostate"]["dice"] == "0.8"  # with no series


def test_what_cannot_be_scored_says_why(scan, score, tmp_path, capsys):
    shutil.copytree(tmp_path / "vendor", tmp_path / "copy")
    assert score("vendor", "copy") == 1 and "Give it with --images" in capsys.readouterr().err
    assert score("vendor", "clinic", "--organ_tolerance_mm", "blader=1") == 1
    assert "Did you mean 'bladder'" in capsys.readouterr().err
    scan.draw({"Bladder": scan.box((1, 5), (1, 5), (1, 2))}, series="1.2.3")
    assert score("vendor", "clinic") == 1 and "no reference is drawn on the same series" in capsys.readouterr().err


@pytest.mark.slow
def test_a_prediction_that_is_also_in_the_export_is_no_reference(scan, score, tmp_path):
    shutil.copy(tmp_path / "vendor" / "Müller.dcm", scan.folder / "AI.dcm")
    for predictions in ("vendor", "clinic/Müller/AI.dcm"):
        found = score(predictions, "clinic", "--organs", "organs.yaml")
        assert [row["dice"] for row in found.values()] == ["1.0", "0.75", ""]


def test_prediction_organs_need_only_the_names_that_differ(scan, score, tmp_path):
    (tmp_path / "auto.yaml").write_text("bladder: Bladder\n")
    found = score("vendor", "clinic", "--organs", "organs.yaml", "--prediction_organs", "auto.yaml")
    assert found["prostate"]["dice"] == "1.0"


def test_an_export_in_folders_called_images_and_labels_with_a_bad_series(scan, score, tmp_path):
    (tmp_path / "clinic" / "labels").mkdir()
    (scan.folder / "RS.dcm").rename(tmp_path / "clinic" / "labels" / "RS.dcm")
    scan.folder.rename(tmp_path / "clinic" / "images")
    write_scan(tmp_path / "vendor" / "dose report", ImageOrientationPatient=None)
    assert score("vendor", "clinic")["bladder"]["dice"] == "0.75"


def test_organs_that_overlap_stay_whole_against_a_label_map(scan, score, tmp_path):
    mask = np.zeros(scan.array.shape, np.uint8)
    mask[1:6, 1:6, 1:4] = 3
    save(tmp_path / "mask.nii", mask, np.diag([-1, -1, 1, 1]) @ scan.matrix)
    assert score("vendor", "mask.nii", "--organs", "organs.yaml")["rectum"]["dice"] == "1.0"


@pytest.mark.slow
@pytest.mark.parametrize("predictions", ["clinic", "again.dcm"])
def test_an_organ_that_prediction_organs_omit_is_not_scored_against_itself(scan, score, tmp_path, capsys, predictions):
    drawn = {"Rectum": scan.box((1, 5), (1, 5), (1, 2)), "Rectum_DL": scan.box((1, 5), (3, 7), (1, 2))}
    drawn |= {"Bladder": scan.box((8, 12), (1, 5), (1, 2)), "Bladder_DL": scan.box((8, 12), (4, 8), (1, 2))}
    scan.draw(drawn).rename(tmp_path / "again.dcm")
    scan.draw(drawn)
    (tmp_path / "auto.yaml").write_text("rectum: Rectum_DL")
    found = score(predictions, "clinic", "--prediction_organs", "auto.yaml")
    assert {organ: row["dice"] for organ, row in found.items()} == {"rectum": "0.5", "bladder": ""}
    assert "NOT scored, both sides being the very same structure: bladder" in capsys.readouterr().err
    (tmp_path / "both.yaml").write_text("{rectum: Rectum_DL, bladder: Bladder_DL}")
    sets, files = [f"{name}={predictions}" for name in ("auto", "both")], ["auto=auto.yaml", "both=both.yaml"]
    assert main(["compare", "clinic", "two", *sets, "--prediction_organs", *files]) == 0
    assert "not every set is scored on bladder" in capsys.readouterr().out
    page = (tmp_path / "two" / "report.html").read_text()
    assert "<th>auto<td>0.500" in page and "<th>both<td>0.500" in page
    (tmp_path / "auto.yaml").write_text("rectum: Rectum")
    assert score("clinic", "clinic", "--prediction_organs", "auto.yaml") == 1
    assert "both sides are the very same structures" in capsys.readouterr().err


@pytest.mark.slow
def test_the_scores_can_be_handed_over(scan, score, tmp_path):
    out, beside = tmp_path / "out", tmp_path / "out.identifiers.csv"
    score("vendor", "clinic")
    earlier = beside.read_bytes().replace(b"file_", b"gone_")
    (out / "identifiers.csv").write_bytes(earlier)  # where 0.3.0 put it
    score("vendor", "clinic")
    assert {row["file"][:5] for row in rows(beside) if row["PatientID"] == "MRN4711"} == {"file_", "gone_"}
    written = "".join(f"{path.name}{path.read_text('latin-1')}" for path in out.rglob("*.*"))
    assert not any(secret in written for secret in SECRETS)
    (out / "identifiers.csv").write_text("mine")
    assert score("vendor", "clinic") != 1 and (out / "identifiers.csv").read_text() == "mine"
    beside.write_text("mine")
    assert score("vendor", "clinic") == 1 and beside.read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zip", "enhanced", "blank", "phases"])
def test_other_layouts_give_the_same_scores(scan, score, tmp_path, capsys, layout):
    def measures(*words):
        return [row | {"case": ""} for row in score(*words, "--organs", "organs.yaml").values()]

    expected, words = measures("vendor", "clinic"), ["vendor", "clinic"]
    if layout == "zip":
        words = [zipped(tmp_path / side).name for side in words]
    elif layout == "enhanced":
        enhance(scan)
    elif layout == "blank":
        for side in words:
            blank(tmp_path / side, "SeriesInstanceUID")
    else:
        for path in scan.folder.glob("IM*"):
            path.unlink()
        shared = {name: scan.slices[0].get(name) for name in ("SeriesInstanceUID", "FrameOfReferenceUID")}
        write_phases(scan.folder, [scan.array, -scan.array], spacing=(2, 2, 3), **shared)
        assert score(*words) == 1 and "--phase" in capsys.readouterr().err
        words += ["--phase", "2"]
    assert measures(*words) == expected


def test_contours_are_scored_where_a_label_map_is_annotated(scan, score, tmp_path):
    mask = np.zeros(scan.array.shape, np.uint8)
    mask[1:6, 1:6, 1:3], mask[:, :, 3:] = 1, 4
    save(tmp_path / "mask.nii", mask, np.diag([-1, -1, 1, 1]) @ scan.matrix)
    (tmp_path / "labels.yaml").write_text("prostate: 1\nbladder: 2\nrectum: 3\nignore: 4\n")
    found = score("vendor", "mask.nii", "--organs", "organs.yaml", "--labels", "labels.yaml")
    assert list(found) == ["prostate", "bladder", "rectum"] and found["prostate"]["dice"] == "1.0"
