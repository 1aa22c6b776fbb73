"""Which files and folders are taken for a case's masks, and which ``dataset.json`` describes them."""

import json
import os

import pytest

from voxmix.dataset import layouts
from voxmix.dataset.case_folders import CaseFolder
from voxmix.dataset.layouts import find_cases, find_scans, is_dataset, labels_by_case, open_dataset
from voxmix.util.names import is_organ_name

CODE = "case_0123abcdef"


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.nii.gz").touch()
    return root


def test_names_that_are_plainly_an_organ_s():
    organs = ["Parotid_L", "SpinalCord", "PTV", "LParotid", "femoral head right", "LUNGS", "Lens-R", "PTVs"]
    others = ["PAT_B", "PAT_B_prostate", "prostate_01", "lung_002", "liver7", "L", "_", "", "seg", "肝liver"]
    assert list(filter(is_organ_name, organs + others)) == organs


@pytest.mark.parametrize(
    ("files", "known", "expected"),
    [
        ("PAT_B PAT_C", {}, {"PAT_B": "PAT_B.nii.gz", "PAT_C": "PAT_C.nii.gz"}),
        ("site/lung_1 site/lung_2", {}, {"lung_1": "site/lung_1.nii.gz", "lung_2": "site/lung_2.nii.gz"}),
        ("Rectum x", {}, {"top": "."}),
        ("Rectum", {}, {"top": "."}),
        ("x y", {"cases": ["TOP"]}, {"top": "."}),
        ("x", {"cases": ["TOP"]}, {"top": "."}),
        ("seg", {"cases": ["TOP"]}, {"top": "seg.nii.gz"}),
        ("Big_Toe y", {"organs": ["big toe"]}, {"top": "."}),
        ("liver y", {"cases": ["Y"]}, {"liver": "liver.nii.gz", "y": "y.nii.gz"}),
        ("A/PTV A/x", {}, {"A": "A"}),
        ("A/liver B/spleen C", {}, {"A": "A", "B": "B", "C": "C.nii.gz"}),
        ("A/x A/y B/x B/z", {}, {"A": "A", "B": "B"}),
        ("A/x A/y", {"cases": ["a"]}, {"A": "A"}),
        ("A/x", {"organs": ["X"]}, {"A": "A"}),
        ("A/pred B/pred", {}, {"A": "A/pred.nii.gz", "B": "B/pred.nii.gz"}),
        ("A/a A/b", {"cases": ["A", "B"]}, {"a": "A/a.nii.gz", "b": "A/b.nii.gz"}),
        (f"{CODE}_phase50/x {CODE}_phase50/y", {}, {f"{CODE}_phase50": f"{CODE}_phase50"}),
        (f"body {CODE}/x {CODE}/y", {}, {"body": "body.nii.gz", CODE: CODE}),
    ],
)
def test_what_is_one_case(tmp_path, files, known, expected):
    top = touch(tmp_path / "top", files)
    assert labels_by_case(top, **known) == {case: top / path for case, path in expected.items()}


def test_the_skipped_folder_is_no_case(tmp_path):
    touch(tmp_path, "A/liver out/liver")
    assert labels_by_case(tmp_path, skip=tmp_path / "out") == {"A": tmp_path / "A"}


def test_a_description_among_the_masks(tmp_path):
    touch(tmp_path, f"p0 p1/toe {CODE}/x {CODE}/y other/p0 other/p1")
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "toe": 3}}))
    for source in (".", "p0.nii.gz", "p1", CODE):
        assert open_dataset(tmp_path / source).described().labels == {3: "toe"}
    assert open_dataset(tmp_path / "other").description is None


def test_folders_are_listed_in_proportion_to_the_cases(tmp_path, monkeypatch):
    listed, scandir, counts = [], os.scandir, []
    monkeypatch.setattr(os, "scandir", lambda folder: listed.extend(scandir(folder)) or scandir(folder))
    for count in (20, 200):
        names = [f"p{index}" for index in range(count)]
        root = touch(tmp_path / str(count), " ".join(f"{name}/liver {name}/x" for name in names))
        listed.clear()
        assert len(labels_by_case(open_dataset(root).masks, cases=names)) == count
        counts.append(len(listed))
    assert counts[1] <= 10 * counts[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [("imagesTr/a", True), ("Images/a Labels/a", True), ("data/case_00000/imaging", True), ("images/a b", False)],
)
def test_the_folders_that_take_no_results(tmp_path, files, expected):
    assert is_dataset(touch(tmp_path, files)) == expected


def test_a_new_layout_is_one_class_and_one_entry(tmp_path, monkeypatch):
    class Visits(layouts.FolderPerCase):
        def detect(self):
            scans = sorted(self.source.glob("*/visit/in.nii.gz"))
            self.folders = [CaseFolder(scan.parents[1], {"in": scan}, scan.with_name("out.nii.gz")) for scan in scans]
            return bool(scans)

    monkeypatch.setattr(layouts, "LAYOUTS", (Visits, *layouts.LAYOUTS))
    touch(tmp_path, "a/visit/in a/visit/out")
    scan, label = sorted(tmp_path.rglob("*.gz"))
    assert [(case.name, case.images, case.label) for case in find_cases(tmp_path).cases] == [("a", (scan,), label)]
    assert (find_scans(tmp_path), labels_by_case(tmp_path)) == ({"a": (scan,)}, {"a": label})
