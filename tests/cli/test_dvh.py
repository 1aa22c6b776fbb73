import re

import numpy as np
import pytest

from exports import SECRETS, item, write_dose, write_scan, zipped
from helpers import rows, save
from voxmix.cli import main
from voxmix.dicom.output import write_dicom
from voxmix.image.volume import Volume


def plan(scan, name="RD.dcm", gy=30, start=-8, **attributes):
    """A dose of ``gy`` at the scan's first voxel, which rises by 1 Gy a millimetre along its columns."""
    origin, first = scan.mm([0, 0, 0]), scan.slices[0]
    attributes = {"FrameOfReferenceUID": first.FrameOfReferenceUID, "PatientID": first.PatientID} | attributes
    corner = origin + np.array([start, -8, -8])
    return write_dose(scan.folder / name, lambda at: gy + at[..., 0] - origin[0], corner, **attributes)


@pytest.fixture
def scan(tmp_path, monkeypatch):
    """A rectum from 1 to 11 mm along the dose's gradient, and a vendor's that is 4 mm further up it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("voxmix.image.dose.FEWEST_SAMPLES", 20_000)
    scan = write_scan(tmp_path / "export" / "Müller", spacing=(2, 2, 3))
    scan.draw({"Rectum": scan.box((1, 6), (1, 6), (1, 4)), "Rectum_AI": scan.box((3, 8), (1, 6), (1, 4))})
    return scan


def means(tmp_path, *words):
    if main(["dvh", *words[:2], "out", *words[2:]]):
        return None
    return [round(float(row["dmean_gy"] or "nan"), 1) for row in rows(tmp_path / "out" / "dose.csv")]


@pytest.mark.parametrize("packed", [False, True])
def test_each_patient_gets_the_dose_of_their_frame_of_reference(scan, tmp_path, capsys, packed):
    other = write_scan(tmp_path / "export" / "b", spacing=(2, 2, 3), PatientID="other")
    other.draw({"=Bladder": other.box((1, 6), (1, 6), (1, 4))})
    plan(scan).rename(other.folder / "misfiled.dcm")
    plan(other, gy=50)
    export = zipped(tmp_path / "export").name if packed else "export"
    assert means(tmp_path, export, export, "--dose_measures", "D50%", "v33.5 Gy cc") == [36, 40, 56]
    first, _, last = rows(tmp_path / "out" / "dose.csv")
    assert ",".join(first).startswith("case,organ,volume_cc,dmin_gy,dmax_gy,dmean_gy,d99_gy,d95_gy,d5_gy,d1_gy,")
    assert [float(first[key]) for key in ("volume_cc", "d50_gy", "v33.5gy_cc")] == pytest.approx([0.9, 36, 0.675], 0.01)
    assert last["organ"] == "'=Bladder" and "not used" not in capsys.readouterr().err
    curve = [row for row in rows(tmp_path / "out" / "dvh.csv") if row["organ"] == "Rectum"]
    doses, shares = (np.array([float(row[key]) for row in curve]) for key in ("dose_gy", "volume_percent"))
    assert shares == pytest.approx(np.clip(10 * (41 - doses), 0, 100), abs=0.5) and (doses[0], shares[-1]) == (0, 0)


def test_a_report_says_what_was_read_without_naming_the_patient(scan, tmp_path, capsys):
    plan(scan)
    assert means(tmp_path, "export/Müller/RD.dcm", "export/Müller/RS.dcm", "--title", "<b>Plan A") == [36, 40]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "voxmix dvh export/HIDDEN/RD.dcm export/HIDDEN/RS.dcm out" in page and "<h1>&lt;b&gt;Plan A" in page
    assert re.search(r"Date<dd>20\d\d-\d\d-\d\d", page)
    assert not any(secret in page + "".join(capsys.readouterr()) for secret in SECRETS)


BOOST = item(ReferencedFractionGroupSequence=[item(ReferencedFractionGroupNumber=2)])
BEAM = {"DoseSummationType": "BEAM"}


@pytest.mark.parametrize(
    ("doses", "result", "word"),
    [
        ([{"DoseUnits": "RELATIVE"}], None, "is a relative dose"),
        ([{"DoseType": "ERROR"}], None, "difference between doses"),
        ([{"offsets": [0]}], None, "no 3D dose grid"),
        ([{}, {"gy": 40}], None, "has 2 doses"),
        ([BEAM, BEAM], None, "each of one beam"),
        ([{"FrameOfReferenceUID": "1.2.3"}], None, "frame of reference"),
        ([{"PatientID": "another"}], None, "no dose belongs"),
        ([{"start": 30}], None, "no structure lies inside"),
        ([BEAM], None, "is the dose of one beam, and not of a plan"),
        ([{"DoseSummationType": "RECORD"}], None, "is the dose of one session, and not of a plan"),
        ([{"DoseSummationType": "FRACTION"}], [36, 40], "have the dose of one fraction group"),
        ([{"DoseSummationType": "FRACTION", "ReferencedRTPlanSequence": [BOOST]}], None, "and not of a plan"),
        ([BEAM | {"gy": 10}, {}], [36, 40], "also have per-beam"),
        ([{"DoseType": "EFFECTIVE"}], [36, 40], "biologically effective"),
    ],
)
def test_a_doubtful_dose_gets_a_clear_word(scan, tmp_path, capsys, doses, result, word):
    for number, options in enumerate(doses):
        plan(scan, f"RD{number}.dcm", **options)
    assert means(tmp_path, "export", "export") == (result and pytest.approx(result, abs=0.11))
    assert word in capsys.readouterr().err
    assert not result or word in (tmp_path / "out" / "report.html").read_text()
    assert (tmp_path / "out").exists() == bool(result)


def test_an_imported_data_set_and_a_seg_find_their_dose(scan, tmp_path, capsys):
    plan(scan)
    (tmp_path / "organs.yaml").write_text("rectum: Rectum_AI")
    assert main(["import-dicom", "export", "data", "--organs", "organs.yaml"]) == 0
    assert "1 RT Dose file(s) are not used" in capsys.readouterr().err
    assert means(tmp_path, "export", "data") == means(tmp_path, "export", "export", "--organs", "organs.yaml") == [40]
    mask = np.zeros(scan.array.shape, np.uint8)
    mask[1:6, 1:6, 1:4] = 1
    write_dicom(tmp_path / "seg" / "a.dcm", "seg", scan.series(), Volume(mask, scan.series().grid.affine), {1: "a"})
    assert means(tmp_path, "export", "seg", "--images", "export") == [36]
    assert means(tmp_path, "export", "seg") is None and "Give it with --images" in capsys.readouterr().err


def test_dose_images_pair_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ramp, mask = np.indices((8, 8, 8), np.float32)[0], np.zeros((8, 8, 8), np.uint8)
    mask[2:5, 2:5, 2:5] = 1
    for case, name, scale in (("a", "A.nii", 1), ("b", "b_dose.nii", 2), ("c", "c/dose.nii", 10), ("d", "e.nii", 1)):
        save(tmp_path / "masks" / f"{case}.nii", mask, np.eye(4))
        save(tmp_path / "doses" / name, ramp * scale, np.eye(4))
    assert means(tmp_path, "doses", "masks") == [3, 6, 30]
    said = capsys.readouterr().err
    assert "NOT in the dose tables: d." in said and "1 of the 4 dose file(s)" in said
    assert means(tmp_path, "doses/e.nii", "masks/d.nii") == [3]
    assert means(tmp_path, "masks", "masks") is None and "no dose belongs" in capsys.readouterr().err
    assert main(["score", "masks", "masks", "out"]) == 1 and (tmp_path / "out" / "dose.csv").exists()
    save(tmp_path / "ct.nii", ramp - 1000, np.eye(4))
    assert means(tmp_path, "ct.nii", "masks/d.nii") is None and "it is a scan" in capsys.readouterr().err
    assert means(tmp_path, "doses", "masks", "--dose_measures", "V95%") is None


@pytest.mark.slow
def test_scoring_gives_the_dose_differences_of_two_sets_in_one_file(scan, tmp_path):
    plan(scan)
    (tmp_path / "ai.yaml").write_text("rectum: Rectum_AI")
    (tmp_path / "levels.yaml").write_text("rectum: {delta_dmean_gy: 5, delta_D50: 3}")
    words = ["score", "export", "export", "out", "--prediction_organs", "ai.yaml"]
    assert main([*words, "--dose", "export", "--pass_levels", "levels.yaml"]) == 0
    (found,) = rows(tmp_path / "out" / "dose_differences.csv")
    assert [float(found[f"delta_{key}"]) for key in ("dmean_gy", "volume_cc")] == pytest.approx([4, 0], abs=0.02)
    assert [row["set"] for row in rows(tmp_path / "out" / "dose.csv")] == ["reference", "prediction"]
    assert [row["passed"] for row in rows(tmp_path / "out" / "passes.csv")] == ["yes", "no"]
    assert "Rectum_AI" in (tmp_path / "out" / "report.html").read_text()
    assert main(["dvh", "export", "export", "out"]) == 1  # it would replace the scores' report
    assert main(words) == 0
    files = [path for path in (tmp_path / "out").rglob("[!.]*.*") if not path.is_relative_to(tmp_path / "out/viewer")]
    assert sorted(path.name for path in files) == ["case.png", "cases.csv", "report.html", "summary.csv"]
    assert "Add --dose" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.slow
def test_mean_doses_agree_with_eclipse(shared, tmp_path):
    folder = shared / "data" / "dose" / "eclipse_prostate_phantom"
    structures = shared / "data" / "rtstruct" / "eclipse_prostate_phantom"
    assert main(["dvh", str(next(folder.glob("*.nrrd"))), str(structures), str(tmp_path / "out")]) == 0
    header, *lines = next(folder.glob("*.csv")).read_text().splitlines()
    table = np.genfromtxt(lines, delimiter=",")
    theirs = {
        title.partition("_")[0]: np.nansum(np.diff(table[:, at]) * (table[1:, at + 1] + table[:-1, at + 1])) / 200
        for at, title in enumerate(header.split(","))
        if "Dose" in title
    }
    ours = {row["organ"].replace(" ", ""): float(row["dmean_gy"]) for row in rows(tmp_path / "out" / "dose.csv")}
    assert len(theirs) == 6 and ours == pytest.approx(theirs, rel=0.01)
