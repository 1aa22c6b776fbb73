import json

import numpy as np
import pytest

from exports import SECRETS, blank, enhance, write_phases, write_scan, zipped
from helpers import load, python, rows, save
from voxmix.cli import main
from voxmix.dataset.layouts import find_cases
from voxmix.dicom import rtstruct

ORGANS = "prostate: [Prostate]\nbladder: [Bladder, Blaas]\n"


def patient(root, folder, names=("Prostate", "Bladder"), **options):
    scan = write_scan(root / "exports" / f"Müller {folder}", **options)
    boxes = scan.box((1, 6), (1, 2), (1, 2)), scan.box((4, 12), (1, 2), (1, 2)), scan.box((1, 9), (5, 9), (0, 3))
    scan.draw(dict(zip(names, boxes, strict=False)), "RS1.2.826.19991231.dcm")
    return scan


def run(root, organs=ORGANS, *more):
    (root / "organs.yaml").write_text(organs)
    return main(
        ["import-dicom", str(root / "exports"), str(root / "data"), "--organs", str(root / "organs.yaml"), *more]
    )


def case_of(root, scan):
    return next(row["case"] for row in rows(root / "data.identifiers.csv") if row["path"] == str(scan.path(0)))


def test_names_differ_and_structures_overlap(tmp_path, capsys):
    first = patient(tmp_path, "a", ("Prostate", "Bladder", "bladder_old"))
    patient(tmp_path, "b", ("PROSTATE", "BLAAS"))
    command = ["import-dicom", str(tmp_path / "exports"), str(tmp_path / "data")]
    assert main(command) == 0
    assert "1  bladder_old\n" in capsys.readouterr().out
    assert main([*command, "--organs", str(tmp_path / "data" / "organs.yaml")]) == 0
    labels = list((tmp_path / "data" / "labelsTr").iterdir())
    assert [load(path)[:, 1, 1].tolist() for path in labels] == [[0, *[1] * 5, *[2] * 6, 0, 0, 0, 0]] * 2
    np.testing.assert_array_equal(load(tmp_path / "data/imagesTr" / f"{case_of(tmp_path, first)}.nii.gz"), first.array)

    assert run(tmp_path, "prostate: [Prostate]\nbladder: [Bla*]") == 1
    error = capsys.readouterr().err
    assert "bladder is matched by both 'Bladder' in file_" in error and "and 'bladder_old' in file_" in error
    assert run(tmp_path, "prostate: [Prostate]\nbladder: [Pro*]") == 1
    assert "matches both prostate and bladder" in capsys.readouterr().err


def test_one_bad_patient_is_reported_and_nobody_is_named(tmp_path, capsys):
    scans = [patient(tmp_path, "a"), patient(tmp_path, "b", ["Prostate"]), patient(tmp_path, "c", PatientID="=MRN4711")]
    bad = patient(tmp_path, "d", PatientID="other")
    bad.path(2).unlink()
    assert run(tmp_path) == 1
    said = "".join(capsys.readouterr())
    table = {row["case"]: row for row in rows(tmp_path / "data" / "cases.csv")}
    one, repeat, other = (table.pop(case_of(tmp_path, scan)) for scan in scans)
    assert not table and one["patient"] == repeat["patient"] != other["patient"]
    assert [row["not_contoured"] for row in (one, repeat, other)] == ["", "bladder", ""]
    links = rows(tmp_path / "data.identifiers.csv")
    assert {row["path"] for row in links if row["file"] in said} == {str(bad.path(1)), str(bad.path(3))}
    assert {row["PatientID"] for row in links} == {"MRN4711", "'=MRN4711", "other"}
    written = "".join(f"{path.name}{path.read_bytes()}" for path in (tmp_path / "data").rglob("*.*"))
    assert not any(secret in said + written for secret in SECRETS)
    assert main(["check", str(tmp_path / "data")]) == 0


def test_a_later_export_is_added_and_the_user_s_work_is_kept(tmp_path, capsys):
    scan = patient(tmp_path, "a", ("Prostate", "Vessie"))
    assert run(tmp_path) == 0
    case = case_of(tmp_path, scan)
    table, label = tmp_path / "data" / "cases.csv", tmp_path / "data" / "labelsTr" / f"{case}.nii.gz"
    table.write_text(table.read_text().replace("not_contoured", "not_contoured,site").replace("bladder", "bladder,A"))
    assert run(tmp_path, "prostate: Prostate\nbladder: Vessie") == 0
    assert load(label).max() == 2 and [(row["site"], row["not_contoured"]) for row in rows(table)] == [("A", "")]

    save(label, np.ones((2, 2, 2), np.uint8))
    assert run(tmp_path) == 1 and "has been edited" in capsys.readouterr().err
    assert run(tmp_path, ORGANS, "--overwrite") == 0 and load(label).shape == scan.array.shape
    assert run(tmp_path, "bladder: Vessie\nprostate: Prostate") == 1 and "in that order" in capsys.readouterr().err

    (tmp_path / "exports").rename(tmp_path / "old")
    patient(tmp_path, "later")
    assert run(tmp_path) == 0
    first, second = find_cases(tmp_path / "data").cases
    assert first.patient == second.patient


def test_a_damaged_file_in_one_flat_folder_does_not_stop_the_patients(tmp_path, capsys):
    for name in "ab":
        for path in list(patient(tmp_path, name).folder.iterdir()):
            path.rename(tmp_path / "exports" / f"{name}{path.name}")
    (tmp_path / "exports" / "7.dcm").touch()
    assert run(tmp_path) == 1 and "(7.dcm): is truncated" in capsys.readouterr().err
    assert len(find_cases(tmp_path / "data").cases) == 2


def test_an_export_given_as_a_data_set_points_to_the_import(tmp_path, capsys):
    patient(tmp_path, "a")
    assert main(["check", str(tmp_path / "exports")]) == 1
    assert "voxmix import-dicom" in (error := capsys.readouterr().err) and "Müller" not in error


def test_two_modalities_need_a_choice(tmp_path, capsys):
    patient(tmp_path, "a")
    patient(tmp_path, "b", modality="MR")
    assert run(tmp_path) == 1 and "Pass --modality" in capsys.readouterr().err
    assert run(tmp_path, ORGANS, "--modality", "mr") == 0
    description = json.loads((tmp_path / "data" / "dataset.json").read_text())
    assert (description["modality"], description["numTraining"]) == ({"0": "MR"}, 1)


@pytest.mark.parametrize("name", ["data/cases.csv", "data.identifiers.csv"])
def test_other_people_s_files_are_not_replaced(tmp_path, name):
    patient(tmp_path, "a")
    (tmp_path / "data").mkdir()
    (tmp_path / name).write_text("case\nmine\n")
    assert run(tmp_path, ORGANS, "--overwrite") == 1
    assert (tmp_path / name).read_text() == "case\nmine\n"


@pytest.mark.slow
def test_importing_needs_no_torch(tmp_path):
    patient(tmp_path, "a")
    code = "import sys; from voxmix.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    assert python("-c", code, "import-dicom", tmp_path / "exports", tmp_path / "data").stdout.endswith("0 False\n")


def test_a_copied_structure_set_is_no_clash_until_it_differs(tmp_path, capsys):
    scan = patient(tmp_path, "a")
    scan.draw({"Prostate": scan.box((1, 6), (1, 2), (1, 2))})
    assert run(tmp_path) == 0
    scan.draw({"Prostate": scan.box((1, 6), (2, 3), (1, 2))})
    assert run(tmp_path) == 1 and "prostate is matched by both" in capsys.readouterr().err


def test_a_later_export_with_fewer_organs_does_not_erase_the_others(tmp_path, capsys):
    scan = patient(tmp_path, "a")
    assert run(tmp_path) == 0
    (label,) = (tmp_path / "data" / "labelsTr").iterdir()
    scan.draw({"Prostate": scan.box((1, 6), (1, 2), (1, 2))}, "RS1.2.826.19991231.dcm")
    assert run(tmp_path) == 1 and "would lose bladder" in capsys.readouterr().err and load(label).max() == 2
    assert run(tmp_path, ORGANS, "--overwrite") == 0 and load(label).max() == 1


def test_the_user_s_own_cases_and_cells_outlast_a_later_import(tmp_path):
    case = patient(tmp_path, "a").series().case
    assert run(tmp_path) == 0
    table, described = tmp_path / "data" / "cases.csv", tmp_path / "data" / "dataset.json"
    table.write_text(f"case,patient,not_contoured,shift\n{case},P1,,-3\nmine,P2,bladder,1\n")
    description, mine = json.loads(described.read_text()), {"image": "imagesTr/mine.nii", "label": "labelsTr/mine.nii"}
    described.write_text(json.dumps(description | {"training": [*description["training"], mine]}))
    repeat = patient(tmp_path, "b").series().case
    assert run(tmp_path) == 0
    found = {row.pop("case"): list(row.values()) for row in rows(table)}
    assert found == {case: ["P1", "", "-3"], "mine": ["P2", "bladder", "1"], repeat: ["P1", "", ""]}
    description = json.loads(described.read_text())
    assert mine in description["training"] and description["numTraining"] == len(description["training"]) == 3


def test_a_lost_table_of_identifiers_never_splits_a_patient_in_silence(tmp_path, capsys):
    first, second = sorted((patient(tmp_path, name) for name in "ab"), key=lambda scan: scan.series().case)
    first.folder.rename(tmp_path / "later")
    assert run(tmp_path) == 0
    (tmp_path / "later").rename(first.folder)
    (tmp_path / "data.identifiers.csv").unlink()
    assert run(tmp_path) == 0 and len({row["patient"] for row in rows(tmp_path / "data" / "cases.csv")}) == 1
    assert "repeat scan" not in capsys.readouterr().err
    second.folder.rename(tmp_path / "earlier")
    (tmp_path / "data.identifiers.csv").unlink()
    assert run(tmp_path) == 0 and "1 earlier case(s) are not in" in capsys.readouterr().err


def labels(root):
    """Each imported label map, by the bytes of its scan."""
    cases = find_cases(root / "data").cases
    return {load(case.images[0]).astype(int).tobytes(): load(case.label) for case in cases}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["beside", "subfolder", "frames", "series_only"])
def test_patients_without_uids_each_get_their_own_contours(tmp_path, layout):
    arrays = np.random.default_rng(0).integers(0, 99, (2, 16, 12, 5))
    for index, array in enumerate(arrays):
        scan = write_scan(tmp_path / "exports" / str(index) / "CT", array)
        path = scan.draw({"Prostate": scan.box((1, 3 + index), (1, 2), (1, 2))})
        folder = {"beside": scan.folder, "subfolder": scan.folder.with_name("RS")}.get(layout, tmp_path / "exports")
        folder.mkdir(exist_ok=True)
        path.rename(folder / f"RS{index}")
        blank(scan.folder, "SeriesInstanceUID")
    emptied = ["SeriesInstanceUID"] * (layout != "series_only")
    if layout in ("beside", "subfolder"):
        emptied += ["FrameOfReferenceUID", "ReferencedFrameOfReferenceUID", "SOPInstanceUID"]
    blank(tmp_path / "exports", "PatientID", "PatientName", "StudyInstanceUID", *emptied)
    assert run(tmp_path) == 0
    assert [labels(tmp_path)[array.tobytes()].sum() for array in arrays] == [2, 3]
    assert len({row["patient"] for row in rows(tmp_path / "data" / "cases.csv")}) == 2


@pytest.mark.parametrize("subfolders", [False, True])
def test_contours_without_uids_never_go_to_the_neighbour_s_scan(tmp_path, capsys, subfolders):
    folder = patient(tmp_path, "a", ["Prostate"]).folder
    for path in list(folder.iterdir()) if subfolders else ():
        (folder / path.name[:2]).mkdir(exist_ok=True)
        path.rename(folder / path.name[:2] / path.name)
    for path in patient(tmp_path, "b", ["Bladder"]).folder.glob("IM*"):
        path.unlink()
    blank(tmp_path / "exports", "SeriesInstanceUID", "FrameOfReferenceUID", "ReferencedFrameOfReferenceUID")
    assert run(tmp_path) == 1 and "Put it in one folder with its series" in capsys.readouterr().err
    assert [label.max() for label in labels(tmp_path).values()] == [1]


def test_another_patient_with_the_same_series_uid_replaces_nobody(tmp_path, capsys):
    patient(tmp_path, "a", SeriesInstanceUID="1.2.3")
    assert run(tmp_path) == 0
    patient(tmp_path, "a", SeriesInstanceUID="1.2.3", PatientID="other")
    for _ in range(2):
        assert run(tmp_path) == 1 and "its series UID for another patient" in capsys.readouterr().err
    assert len(find_cases(tmp_path / "data").cases) == 1
    assert run(tmp_path, ORGANS, "--overwrite") == 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zip", "enhanced", "phases"])
def test_other_layouts_give_the_same_data_set(tmp_path, layout):
    patient(tmp_path / "clean", "a")
    assert run(tmp_path / "clean") == 0
    scan = patient(tmp_path, "a", AcquisitionNumber=2)
    if layout == "phases":
        shared = {name: scan.slices[0].get(name) for name in ("SeriesInstanceUID", "FrameOfReferenceUID")}
        write_scan(scan.folder / "more", -scan.array, AcquisitionNumber=1, **shared)
        assert run(tmp_path) == 1
    else:
        enhance(scan, [4, 3, 2, 1, 0]) if layout == "enhanced" else zipped(scan.folder)
    assert run(tmp_path, ORGANS, *["--phase", "2"] * (layout == "phases")) == 0
    np.testing.assert_equal(labels(tmp_path), labels(tmp_path / "clean"))


def test_contours_go_only_to_the_phase_that_they_are_drawn_on(tmp_path, capsys):
    scans = write_phases(tmp_path / "exports", np.random.default_rng(0).integers(0, 99, (3, 16, 12, 5)))
    for index, scan in enumerate(scans[:2]):
        scan.draw({"Prostate": scan.box((1, 3 + index), (1, 2), (1, 2))}, images=scan.slices)
    assert [run(tmp_path, ORGANS, "--phase", phase) for phase in "123"] == [0, 0, 1]
    assert "is drawn on phase 1, 2, not 3" in capsys.readouterr().err
    assert [labels(tmp_path)[scan.array.tobytes()].sum() for scan in scans[:2]] == [2, 3]
    assert len({row["patient"] for row in rows(tmp_path / "data" / "cases.csv")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [False, True])
def test_a_killed_import_is_refused_until_it_is_run_again(tmp_path, capsys, earlier):
    patient(tmp_path, "a")
    assert not earlier or run(tmp_path) == 0
    patient(tmp_path, "b", ["Prostate"])
    (tmp_path / "organs.yaml").write_text(ORGANS)
    code = "import os, sys; from voxmix.dicom import importing; from voxmix.cli import main; "
    code += "importing.describe = lambda *_: os._exit(0); main(sys.argv[1:])"
    python("-c", code, "import-dicom", tmp_path / "exports", tmp_path / "data", "--organs", tmp_path / "organs.yaml")
    assert run(tmp_path, ORGANS, "--modality", "MR") == 1  # a refusal finishes nothing
    assert main(["check", str(tmp_path / "data")]) == 1 and "did not finish" in "".join(capsys.readouterr())
    assert run(tmp_path) == 0 and main(["check", str(tmp_path / "data")]) == 0
    assert sorted(row["not_contoured"] for row in rows(tmp_path / "data" / "cases.csv")) == ["", "bladder"]
    assert run(tmp_path, ORGANS, "--modality", "MR") == 1 and main(["check", str(tmp_path / "data")]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["", "Bladder; rectum"])
def test_a_changed_case_keeps_the_cell_that_the_user_edited(tmp_path, capsys, cell):
    scan, organs, table = patient(tmp_path, "a", []), ORGANS + "rectum:", tmp_path / "data" / "cases.csv"
    box = scan.box((1, 6), (1, 2), (1, 2))
    scan.draw({"Prostate": box, "Rectum": scan.box((1, 6), (3, 4), (1, 2))})
    assert run(tmp_path, organs) == 0
    table.write_text(table.read_text().replace("bladder", cell))
    scan.draw({"Prostate": scan.box((1, 8), (1, 2), (1, 2)), "Rectum": scan.box((1, 6), (3, 4), (1, 2))})
    assert run(tmp_path, organs) == 0 and rows(table)[0]["not_contoured"] == cell
    assert [np.count_nonzero(label == 1) for label in labels(tmp_path).values()] == [7]
    scan.draw({"Blaas": box, "Rectum": scan.box((1, 6), (3, 4), (1, 2))})
    assert run(tmp_path, organs, "--overwrite") == 0  # or the lost organ would be learnt as background
    assert rows(table)[0]["not_contoured"] == f"{cell};prostate".lstrip(";")
    assert ("now has bladder" in capsys.readouterr().err) == bool(cell)


def test_a_label_that_was_filled_by_the_even_odd_rule_is_redone_unless_edited(tmp_path, monkeypatch):
    scan = write_scan(tmp_path / "exports", np.indices((20, 20, 2))[0])
    scan.draw({"Prostate": scan.box((1, 11), (1, 11), (0, 1)) + scan.box((6, 16), (6, 16), (0, 1))})
    with monkeypatch.context() as patch:  # as 0.3.0 did
        patch.setattr(rtstruct, "_XOR", "CLOSED_PLANAR")
        assert run(tmp_path) == 0
    (label,) = (tmp_path / "data" / "labelsTr").iterdir()
    assert load(label).sum() == 150
    assert run(tmp_path) == 0 and load(label).sum() == 175
    save(label, np.ones((20, 20, 2), np.uint8))
    assert run(tmp_path) == 0 and load(label).sum() == 800


def test_an_organ_that_looks_like_a_formula_stays_text_and_reads_back(tmp_path):
    patient(tmp_path, "a")
    for _ in range(2):
        assert run(tmp_path, "prostate:\n'=1+1': [x]\n'@sum': [y]") == 0
        assert rows(tmp_path / "data" / "cases.csv")[0]["not_contoured"] == "'=1+1;'@sum"
    assert main(["score", str(tmp_path / "data" / "labelsTr"), str(tmp_path / "data"), str(tmp_path / "out")]) == 0
    assert [row["status"] for row in rows(tmp_path / "out" / "cases.csv")] == ["ok", "not_contoured", "not_contoured"]
