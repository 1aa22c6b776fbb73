import json

import pytest

from helpers import blobs, save
from voxmix.dataset.cases import item_name
from voxmix.dataset.check import check_dataset
from voxmix.dataset.layouts import find_cases, find_scans, open_dataset
from voxmix.dataset.survey import Surveyor
from voxmix.errors import VoxmixError
from voxmix.scoring.options import Options
from voxmix.scoring.pairing import pair_cases
from voxmix.scoring.sources import open_sources

NAMES = ["case_00000", "case_00001"]
WITH_CYST = {1: "kidney", 2: "tumour", 3: "cyst"}
PLAIN = ("imaging.nii.gz", "segmentation.nii.gz")
OF_2021 = (
    *("Imaging.nii.gz", "aggregated_MAJ_seg.nii.gz", "aggregated_AND_seg.nii.gz", "aggregated_OR_seg.nii.gz"),
    *("segmentations/kidney_instance-1_annotation-1.nii.gz", "._imaging.nii.gz"),
)


def lay_out(folder, files=PLAIN, cases=NAMES):
    for name in ("kits.json", ".DS_Store", "LICENSE", *(f"{case}/{file}" for case in cases for file in files)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def found(dataset):
    return [(finding.case, finding.grade) for finding in dataset.findings]


@pytest.mark.parametrize(
    ("place", "files"),
    [("", PLAIN), ("Data", PLAIN), ("dataset", (*PLAIN, "instances/cyst_1.nii.gz")), ("kits21/data", OF_2021)],
)
def test_every_command_finds_the_same_cases(tmp_path, place, files):
    root, out = tmp_path / "root", tmp_path / "out"
    folder = lay_out(root / place, files)
    expected = [(name, (folder / name / files[0],), folder / name / files[1]) for name in NAMES]
    dataset = find_cases(root)
    assert [(case.name, case.images, case.label) for case in dataset.cases] == expected
    assert (dataset.description.labels, dataset.description.channels, dataset.findings) == (WITH_CYST, ("CT",), ())
    assert find_scans(root) == {name: scan for name, scan, _ in expected}

    name, scan, label = expected[1]
    assert find_scans(folder / name) == find_scans(scan[0]) == {name: scan}
    assert item_name({"image": str(scan[0])}) == name
    out.mkdir()
    (out / "CASE_00001.nii.gz").touch()
    for given, unpredicted in ((root, NAMES[:1]), (folder / name, []), (label, [])):
        (references, predictions), _ = open_sources([given, out], Options(), None)
        paired, cases = pair_cases(predictions, references), references.cases
        assert [(case, cases[case].scan, cases[case].mask) for case in paired] == expected[1:]
        assert ([*cases.keys() - paired.keys()], cases[name].described.labels) == (unpredicted, WITH_CYST)


def test_kits19_passes_the_check_without_a_cyst_or_its_test_cases(tmp_path):
    for seed, name in enumerate(NAMES):
        for file, array in zip(PLAIN, blobs(seed), strict=True):
            save(tmp_path / name / file, array)
    lay_out(tmp_path, PLAIN[:1], ["case_00210", "case_00211"])
    dataset = find_cases(tmp_path)
    assert dataset.description.labels == {1: "kidney", 2: "tumour"}
    assert [finding.message for finding in check_dataset(dataset, Surveyor(None)) if finding.grade != "note"] == [
        "2 case(s) have no label and are left out: case_00210, case_00211."
    ]
    assert len(find_scans(tmp_path)) == 4
    assert find_cases(lay_out(tmp_path, cases=["case_00400"])).description.labels == WITH_CYST


def test_images_that_were_not_downloaded(tmp_path, capsys):
    lay_out(tmp_path, PLAIN[1:])
    for find in (find_cases, find_scans):
        with pytest.raises(VoxmixError, match="Download the images"):
            find(tmp_path)
    assert open_dataset(tmp_path).images is None
    dataset = find_cases(lay_out(tmp_path, cases=NAMES[:1]))
    assert found(dataset) == [("case_00001", "error")] and "Download the images" in dataset.findings[0].message
    assert list(find_scans(tmp_path)) == NAMES[:1]
    assert "get no mask: case_00001" in "".join(capsys.readouterr())


def test_the_description_and_the_table_apply(tmp_path):
    lay_out(tmp_path / "data", cases=[*NAMES, "case_00002"])
    training = [{"image": f"./{name}/{PLAIN[0]}", "label": f"./{name}/{PLAIN[1]}"} for name in NAMES]
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"1": "Niere"}, "training": training}))
    (tmp_path / "data/cases.csv").write_text("case,site\nimaging,A\nCASE_00001,B\n")
    dataset = find_cases(tmp_path)
    assert {case.name: case.columns for case in dataset.cases} == {"case_00000": {}, "case_00001": {"site": "B"}}
    assert dataset.description.labels == open_dataset(tmp_path).described().labels == {1: "Niere"}
    assert found(dataset) == [("case_00002", "warning"), ("", "warning")]


def test_what_is_refused_and_what_is_another_layout(tmp_path):
    with pytest.raises(VoxmixError, match="has no label for case_00000"):
        find_cases(lay_out(tmp_path / "a", PLAIN[:1]))
    with pytest.raises(VoxmixError, match="would both be"):
        find_cases(lay_out(tmp_path / "b", (*PLAIN, "imaging.nii")))
    other = lay_out(tmp_path / "c", ["ct.nii.gz"], NAMES[:1])
    assert list(find_scans(other)) == ["ct"]
    with pytest.raises(VoxmixError, match=r"no cases found.*KiTS"):
        find_cases(other)
