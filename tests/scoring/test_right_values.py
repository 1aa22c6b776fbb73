"""Inputs that once gave a wrong score, dose or contour with exit status 0, each with its right result."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import voxmix
from exports import itk_series, write_dose, write_scan
from helpers import ROOT, load, rows, save
from layouts import save_segments
from voxmix.cli import main
from voxmix.errors import VoxmixError

ORDER = {"regions_class_order": [1, 2]}
LPS = np.diag([-1, -1, 1, 1])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in ``tmp_path``, and gives its exit status and all that it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("voxmix.image.dose.FEWEST_SAMPLES", 20_000)
    monkeypatch.setattr("voxmix.scoring.output._examples", lambda *_: [])
    return lambda line: (main(line.split()), "".join(capsys.readouterr()))


def box(*sides, shape=(20, 20, 10)):
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(*side) for side in sides)] = 1
    return mask


def by_organ(path, *columns):
    return {row["organ"]: [row[key] and float(row[key]) for key in columns] for row in rows(path)}


def ramp(scan, name="RD.dcm", start=-8, slope=1, **attributes):
    """30 Gy at the scan's first voxel, changing by ``slope`` Gy a millimetre along its columns."""
    origin, frame = scan.mm([0, 0, 0]), {"FrameOfReferenceUID": scan.slices[0].FrameOfReferenceUID}
    corner = origin + np.array([start, -8, -8])
    field = lambda at: np.clip(30 + slope * (at[..., 0] - origin[0]), 0, None)  # noqa: E731
    return write_dose(scan.folder / name, field, corner, **frame | attributes)


def test_a_rectum_that_overlaps_the_ptv_keeps_its_dose_and_its_dice(run, tmp_path):
    ptv, rectum = box((2, 8), (2, 8), (2, 6)), box((7, 13), (0, 10), (0, 10))
    for name, mask in (("a/PTV", ptv), ("a/rectum", rectum), ("b/rectum", rectum), ("a/dose", np.where(ptv, 76, 10))):
        save(tmp_path / f"{name}.nii.gz", mask.astype(np.float32))
    assert run("dvh a/dose.nii.gz a doses")[0] == 0
    assert by_organ(tmp_path / "doses/dose.csv", "dmax_gy", "v60gy_percent") == {"PTV": [76, 100], "rectum": [76, 4]}
    (tmp_path / "a/dose.nii.gz").unlink()
    assert run("score b a scores")[0] == 0
    assert by_organ(tmp_path / "scores/cases.csv", "dice") == {"PTV": [0], "rectum": [1]}


def test_organs_pair_by_name_where_the_predictions_number_them_otherwise(run, tmp_path):
    liver, spleen = box((1, 6), (1, 6), (1, 6)), box((10, 16), (1, 6), (1, 6))
    for folder, values, shift in (("data/labels", (1, 2), 0), ("perfect", (2, 1), 0), ("poor", (1, 2), 2)):
        save(tmp_path / folder / "c.nii.gz", np.roll(liver * values[0] + spleen * values[1], shift, 1))
        labels = {"background": 0, "Liver": values[0], "spleen": values[1]}
        (tmp_path / folder.partition("/")[0] / "dataset.json").write_text(json.dumps({"labels": labels}))
    save(tmp_path / "dose.nii", 10.0 * liver + 20 * spleen)
    for words in ("", "--labels data/dataset.json"):
        assert run(f"compare data out perfect=perfect poor=poor {words}")[0] == 0
        assert [float(row["dice"]) for row in rows(tmp_path / "out/cases.csv")] == [1, 1, 0.6, 0.6]
    assert run("dvh dose.nii perfect doses")[0] == 0
    assert by_organ(tmp_path / "doses/dose.csv", "dmean_gy") == {"spleen": [20], "Liver": [10]}


def test_values_are_not_taken_for_organs_that_lie_elsewhere(run, tmp_path):
    liver, spleen = box((1, 6), (1, 6), (1, 6)), box((10, 16), (1, 6), (1, 6))
    for name, mask in (("ref/c/liver", liver), ("ref/c/spleen", spleen), ("pred/c", 2 * liver + spleen)):
        save(tmp_path / f"{name}.nii.gz", mask)
    status, said = run("score pred ref out")
    assert status == 1 and "the predicted liver is the reference's spleen in 1 of 1 cases" in said
    save_segments(tmp_path / "other/c.seg.nrrd", {"kidney": liver, "spleen": spleen}, np.diag([1.5, 1.5, 2, 1]))
    assert run("score other ref out")[0] == 0
    assert [row["status"] for row in rows(tmp_path / "out/cases.csv")] == ["missed", "ok"]


def test_a_mask_and_an_rtstruct_with_the_same_voxels_get_the_same_dose(run, tmp_path):
    scan = write_scan(tmp_path / "ct", spacing=(5, 5, 3))
    scan.draw({"Rectum": scan.box((1.3, 4.4), (0.7, 4.1), (1, 4))})  # it holds the centres of 3 × 3 voxels
    save(tmp_path / "mask.nii", box((1, 4), (1, 4), (1, 4), shape=scan.array.shape), LPS @ scan.matrix)
    ramp(scan, slope=2.8)
    (tmp_path / "labels.yaml").write_text("1: rectum")
    assert run("compare ct out a=mask.nii b=ct/RS.dcm --dose ct --labels labels.yaml")[0] == 0
    assert [row["dice"] for row in rows(tmp_path / "out/cases.csv")] == ["1.0", "1.0"]
    assert [float(row["dmax_gy"]) for row in rows(tmp_path / "out/dose.csv")] == pytest.approx([79] * 3, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_a_body_s_dmax_is_never_below_that_of_a_target_in_it(run, tmp_path, seed):
    random = np.random.default_rng(seed)
    scan = write_scan(tmp_path / "ct", position=("HFS", "oblique")[seed % 2], spacing=(6, 6, 6))
    sides = {"body": ((0, 14), (0, 11), (0, 5)), "target": ((5, 8), (4, 7), (1, 3)), "skin": ((0, 2), (0, 3), (0, 1))}
    scan.draw({name: scan.box(*np.add(side[:2], 0.1), side[2]) for name, side in sides.items()})
    for name, side in sides.items():
        save(tmp_path / "masks" / f"{name}.nii", box(*side, shape=scan.array.shape), LPS @ scan.matrix)
    affine = nib.affines.from_matvec(np.eye(3) * 2.5, scan.mm([0, 0, 0]) - 45)
    dose = random.uniform(20, 40, (64, 56, 44))
    dose[tuple(np.linalg.solve(affine, [*scan.mm([6, 5, 1.5]), 1])[:3].round().astype(int))] = 80
    save(tmp_path / "dose.nii", dose, LPS @ affine)
    for structures in ("ct/RS.dcm", "masks"):
        assert run(f"dvh dose.nii {structures} out")[0] == 0
        doses = by_organ(tmp_path / "out/dose.csv", "dmin_gy", "dmax_gy")
        assert doses["body"][1] == doses["target"][1] == pytest.approx(80)
        assert doses["body"][0] <= min(doses["target"][0], doses["skin"][0])


def with_frame(path, index, frame="1.2.3.4"):
    dataset = pydicom.dcmread(path)
    dataset.StructureSetROISequence[index].ReferencedFrameOfReferenceUID = frame
    dataset.save_as(path)


@pytest.mark.parametrize("with_series", [False, True])
def test_a_structure_in_another_frame_of_reference_gets_no_dose(run, tmp_path, with_series):
    scan = write_scan(tmp_path / "ct", spacing=(2, 2, 3))
    with_frame(scan.draw(dict.fromkeys(("target", "target_mr"), scan.box((1, 6), (1, 6), (1, 4)))), 1)
    ramp(scan)
    for path in () if with_series else list(scan.folder.glob("IM*")):
        path.unlink()
    status, said = run("dvh ct ct out")
    assert status == 0 and "1 of 2 structures have no mean dose" in said
    doses = by_organ(tmp_path / "out/dose.csv", "volume_cc", "dmean_gy", "dmax_gy")
    assert doses == {"target": pytest.approx([0.9, 36, 41], 1e-2), "target_mr": ["", "", ""]}
    assert rows(tmp_path / "out/dose.csv")[1]["reason"] == "in another frame of reference than the dose"


def test_the_shared_export_with_two_frames(run, tmp_path, shared):
    folder = shared / "faults" / "other_frame"
    assert run(f"dvh {folder} {folder} out")[0] == 0
    doses = by_organ(tmp_path / "out/dose.csv", "volume_cc", "dmean_gy")
    assert doses == {"target": pytest.approx([3, 33.7], abs=0.005), "target_mr": ["", ""]}


@pytest.mark.parametrize(("slope", "dmax"), [(1, pytest.approx(41, abs=0.01)), (-1, "")])
def test_a_contour_that_leaves_the_dose_grid_has_no_mean_and_is_not_judged(run, tmp_path, slope, dmax):
    scan = write_scan(tmp_path / "ct", spacing=(2, 2, 3))
    scan.draw({"Rectum": scan.box((1, 6), (1, 6), (1, 4))})
    ramp(scan, start=6.95, slope=slope)
    (tmp_path / "levels.yaml").write_text("rectum: {delta_dmax_gy: 1, dice: 0.5}")
    status, said = run("score ct ct out --dose ct --pass_levels levels.yaml")
    assert status == 0 and "0 of 0 contours meet all their pass levels. 1 more cannot be judged" in said
    row = rows(tmp_path / "out/dose.csv")[0]
    assert [row[key] for key in ("dmin_gy", "dmean_gy", "d95_gy", "v20gy_percent")] == [""] * 4
    assert (row["dmax_gy"] and float(row["dmax_gy"])) == dmax  # a maximum at the grid's edge may be higher outside
    assert float(row["outside_percent"]) == pytest.approx(47, abs=0.5) and not rows(tmp_path / "out/dvh.csv")


def test_what_is_no_plan_s_dose_in_gy_is_used_only_when_the_user_says_what_it_is(run, tmp_path):
    scan = write_scan(tmp_path / "ct", spacing=(2, 2, 3))
    scan.draw({"Rectum": scan.box((1, 6), (1, 6), (1, 4))})
    ramp(scan, DoseSummationType="RECORD")
    save(tmp_path / "dose.nii", np.full(scan.array.shape, 6000.0), LPS @ scan.matrix)
    for dose, kind, mean in (("ct", "partial", 36), ("dose.nii", "cGy", 60), ("dose.nii", "Gy", 6000)):
        status, said = run(f"dvh {dose} ct out")
        assert status == 1 and f"--dose_is {kind}" in said
        assert run(f"dvh {dose} ct out --dose_is {kind}")[0] == 0
        assert by_organ(tmp_path / "out/dose.csv", "dmean_gy") == {"Rectum": [pytest.approx(mean, 1e-3)]}


@pytest.fixture
def rectum(tmp_path):
    """A reference, and predictions with one slice of it, with an island 120 mm away, and without a fault."""
    whole = box((2, 12), (2, 12), (2, 22), shape=(90, 14, 24))
    sets = {"ref": whole, "slice": whole * (np.arange(24) == 9), "good": np.roll(whole, 1, 2)}
    sets["island"] = whole + box((86, 88), (2, 4), (9, 10), shape=whole.shape)
    for name, mask in sets.items():
        save(tmp_path / name / "c.nii", mask.astype(np.uint8), np.diag([1.6, 1, 3, 1]))
    (tmp_path / "ref" / "dataset.json").write_text('{"labels": {"rectum": 1}}')


def test_a_misspelt_organ_in_the_pass_levels_is_an_error(run, tmp_path, rectum):
    (tmp_path / "levels.yaml").write_text("all: {dice: 0.5}\nrectun: {dice: 0.9}")
    status, said = run("score good ref out --pass_levels levels.yaml")
    assert status == 1 and "levels.yaml: unknown organ 'rectun'. Did you mean 'rectum'?" in said


def passed(run, tmp_path, levels, words=""):
    (tmp_path / "levels.yaml").write_text(levels)
    assert run(f"compare ref out slice=slice island=island good=good --pass_levels levels.yaml {words}")[0] == 0
    failed = {row["set"] for row in rows(tmp_path / "out/passes.csv") if row["passed"] != "yes"}
    return {"slice", "island", "good"} - failed


def test_levels_on_shared_slices_pass_nothing_that_lacks_most_of_the_organ(run, tmp_path, rectum):
    assert passed(run, tmp_path, "all: {shared_dice: 0.8, shared_hd95_mm: 7}") == {"island", "good"}
    island = rows(tmp_path / "out/cases.csv")[1]
    assert [float(island[key]) for key in ("hd95_mm", "stray_pieces", "hd_mm")] == pytest.approx([0, 1, 121.6])


def test_the_manual_s_levels_fail_a_single_slice_and_an_island(run, tmp_path, rectum):
    save(tmp_path / "dose.nii", np.ones((90, 14, 24)), np.diag([1.6, 1, 3, 1]))
    commissioning, scores = ((ROOT / "docs" / f"{page}.md").read_text() for page in ("commissioning", "scores"))
    examples = re.findall("echo '(.*)' > levels.yaml", commissioning) + re.findall("yaml\n(all:.*?)```", scores, re.S)
    assert [passed(run, tmp_path, levels, "--dose dose.nii") for levels in examples] == [{"good"}] * 2


def test_python_scores_as_the_command_does():
    reference = box((2, 8), (2, 8), (2, 4)) + 2 * box((0, 20), (0, 20), (4, 10))
    prediction = box((2, 8), (2, 8), (2, 8))
    (row,) = voxmix.score(prediction, reference, np.eye(4), {1: "liver", 2: "ignore"})
    assert (row.organ, row.dice) == ("liver", 1)
    with pytest.raises(VoxmixError, match=r"the reference: has label values that labels does not name: 2 \(2400 v"):
        voxmix.score(prediction, reference, np.eye(4), {1: "liver"})
    whole, core = voxmix.score(prediction, reference, np.eye(4), {"labels": {"whole": [1, 2], "core": 2}} | ORDER)
    assert (whole.dice, core.status) == (pytest.approx(432 / 2688), "missed")


@pytest.mark.parametrize("names", [["PAT_B", "PAT_C"], ["PAT_B"], ["PAT_B/liver"], ["prostate_01", "prostate_02"]])
@pytest.mark.parametrize("folder", ["masks", "."])
def test_an_equal_grid_does_not_identify_a_patient(run, tmp_path, names, folder):
    scan = write_scan(tmp_path / "ct", PatientID="PAT_A")
    for name in names:
        save(tmp_path / folder / f"{name}.nii.gz", box((1, 4), (1, 4), (1, 4), shape=(16, 12, 5)), LPS @ scan.matrix)
    status, said = run(f"convert {folder} ct out --format rtstruct")
    assert status == 1 and "an equal grid does not" in said and not list(tmp_path.glob("out/*.dcm"))
    assert run(f"convert {folder}/{names[0]}.nii.gz ct out --format rtstruct")[0] == 0


def extent(folder):
    """The least and the greatest x, y and z of the one RTSTRUCT's points, and the heights of its contours."""
    (path,) = folder.glob("*.dcm")
    contours = pydicom.dcmread(path).ROIContourSequence[0].ContourSequence
    points = np.concatenate([np.reshape(contour.ContourData, (-1, 3)) for contour in contours]).astype(float)
    return np.column_stack([points.min(axis=0), points.max(axis=0)]), np.unique(points[:, 2])


def test_copying_a_header_never_mirrors_unasked(run, tmp_path):
    scan = write_scan(tmp_path / "ct", spacing=(2, 2, 3))
    save(tmp_path / "mask.nii", box((1, 4), (7, 10), (1, 4), shape=scan.array.shape), np.diag([-2, 2, 3, 1]))
    status, said = run("convert mask.nii ct out --format rtstruct --repair copy_header")
    assert status == 1 and "axis order LAS, and its series in LPS" in said
    for repair, (first, last) in (("by_direction", (1.5, 4.5)), ("by_index", (6.5, 9.5))):
        assert run(f"convert mask.nii ct {repair} --format rtstruct --repair {repair}")[0] == 0
        assert extent(tmp_path / repair)[0] == pytest.approx(scan.mm([[0.5, first, 1], [3.5, last, 3]]).T)


@pytest.mark.parametrize("words", ["", "--repair resample"])
def test_a_mask_of_an_uneven_series_has_one_slice_for_each_file(run, tmp_path, words):

    heights = [0, 3, 6, 9, 12, 15, 21, 27, 33, 39]
    scan = write_scan(tmp_path / "ct", np.arange(1200).reshape(12, 10, 10), spacing=(2, 2, 3), heights=heights)
    mask = sitk.GetImageFromArray(box((2, 7), (1, 5), (2, 7), shape=scan.array.shape).T)
    mask.CopyInformation(itk_series(scan.folder))
    sitk.WriteImage(mask, tmp_path / "mask.nii.gz")
    assert run(f"convert mask.nii.gz ct out --format rtstruct {words}")[0] == 0
    assert extent(tmp_path / "out")[1] - scan.matrix[2, 3] == pytest.approx([6, 9, 12, 15, 21])
    assert [row.dice for row in voxmix.score("mask.nii.gz", "out", images="ct")] == [1]


def test_the_masks_of_one_patient_that_convert_wrote_get_their_doses(run, tmp_path):
    scan = write_scan(tmp_path / "ct", spacing=(2, 2, 3))
    scan.draw({"ring 1": scan.box((1, 6), (1, 6), (1, 4)), "opt": scan.box((3, 8), (1, 6), (1, 4))})
    ramp(scan)
    assert run("convert ct ct apart --format nifti --separate")[0] == 0
    for dose, masks in (("ct", "apart"), ("ct/RD.dcm", f"apart/{scan.series().case}")):
        assert run(f"dvh {dose} {masks} out")[0] == 0
        doses = by_organ(tmp_path / "out/dose.csv", "dmean_gy")
        assert doses == {"opt": [pytest.approx(40, 1e-3)], "ring_1": [pytest.approx(36, 1e-3)]}


@pytest.fixture
def two_sets(tmp_path):
    """An automatic rectum of 5 × 5 × 2 voxels, and the approved one of 5 × 5 × 3 in a later file."""
    scan = write_scan(tmp_path / "export", spacing=(2, 2, 3))
    for last, approval, label, date in ((3, "UNAPPROVED", "AI Auto", "20240130"), (4, "APPROVED", "CT_1", "20240201")):
        dataset = pydicom.dcmread(path := scan.draw({"Rectum": scan.box((1, 6), (1, 6), (1, last))}, f"{last}.dcm"))
        dataset.update({"ApprovalStatus": approval, "StructureSetLabel": label, "StructureSetDate": date})
        dataset.save_as(path)
    (tmp_path / "organs.yaml").write_text("rectum:")


@pytest.mark.parametrize(
    ("choice", "voxels"), [("Approved", 75), ("latest", 75), ("ct_1", 75), ("ai*", 50), ("2024-01-30", 50)]
)
def test_a_structure_set_is_chosen_by_approval_label_or_date(run, tmp_path, two_sets, choice, voxels):
    for line in ("import-dicom export data --organs organs.yaml", "convert export export masks --format nifti"):
        status, said = run(line)
        assert status == 1 and "Choose one file with --structure_set" in said
        assert run(f"{line} --structure_set {choice}")[0] == 0
    assert [load(path).sum() for folder in ("data/labelsTr", "masks") for path in tmp_path.glob(f"{folder}/*.gz")] == [
        voxels
    ] * 2
    assert run(f"score export export out --structure_set approved --prediction_structure_set {choice}")[0] == 0
    assert by_organ(tmp_path / "out/cases.csv", "dice") == {"rectum": [2 * voxels / (voxels + 75)]}


def test_each_set_of_a_comparison_chooses_its_file_and_no_label_is_quoted(run, tmp_path, two_sets):
    line = "compare export out a=export b=export --structure_set approved --prediction_structure_set a=earliest b="
    assert run(line + "latest")[0] == 0
    assert [row["dice"] for row in rows(tmp_path / "out/cases.csv")] == ["0.8", "1.0"]
    status, said = run(line + "other")
    assert status == 1 and "none is the structure set 'other'" in said and "CT_1" not in said.upper()


def test_a_wrong_frame_uid_is_accepted_on_request_where_the_file_names_the_series(run, tmp_path):
    scan = write_scan(tmp_path / "ct", spacing=(2, 2, 3))
    with_frame(scan.draw({"Rectum": scan.box((1, 6), (1, 6), (1, 4))}), 0)
    ramp(scan)
    (tmp_path / "organs.yaml").write_text("rectum:")
    lines = ("import-dicom ct data --organs organs.yaml", "convert ct ct masks --format nifti", "score masks ct scores")
    for line in lines:
        status, said = run(line)
        assert status == 1 and "pass --ignore_frame" in said
        assert run(f"{line} --ignore_frame")[0] == 0
    assert run("dvh ct ct doses --ignore_frame")[0] == 0
    assert by_organ(tmp_path / "doses/dose.csv", "dmean_gy") == {"Rectum": [pytest.approx(36, 1e-3)]}
    shutil.move(scan.draw({"Rectum": scan.box((1, 6), (1, 6), (1, 4))}, series="1.2.3", frame="1.2.3.4"), "other.dcm")
    assert run("convert other.dcm ct more --format nifti --ignore_frame")[0] == 1


def test_regions_are_scored_against_dicom_structures(run, tmp_path):
    scan = write_scan(tmp_path / "ct", spacing=(2, 2, 3))
    kidney, tumour = ((1, 9), (1, 6), (1, 4)), ((2, 4), (2, 4), (1, 3))
    scan.draw({"Kidney": scan.box(*kidney), "Tumour": scan.box(*tumour)})
    label_map = box(*kidney, shape=scan.array.shape) + box(*tumour, shape=scan.array.shape)
    save(tmp_path / "masks" / "MRN4711.nii", label_map, LPS @ scan.matrix)
    (tmp_path / "masks/dataset.json").write_text(json.dumps({"labels": {"kidney": [1, 2], "tumour": 2}} | ORDER))
    for sides in ("ct masks", "masks ct"):
        assert run(f"score {sides} out")[0] == 0
        scores = by_organ(tmp_path / "out/cases.csv", "dice", "reference_ml")
        assert {name.lower(): scores[name] for name in scores} == {"kidney": [1, 1.44], "tumour": [1, 0.096]}


def test_another_spelling_in_the_predictions_description_is_not_scored_as_a_miss(run, tmp_path):
    for folder, name in (("ref", "spleen"), ("pred", "Milz")):
        save(tmp_path / folder / "c.nii", box((1, 6), (1, 6), (1, 6)) + 2 * box((9, 16), (1, 6), (1, 6)))
        (tmp_path / folder / "dataset.json").write_text(json.dumps({"labels": {"liver": 1, name: 2}}))
    status, said = run("score pred ref out")
    assert status == 1 and "have no spleen, only liver, Milz" in said
    (tmp_path / "theirs.yaml").write_text("spleen: Milz")
    assert run("score pred ref out --prediction_organs theirs.yaml")[0] == 0
    assert by_organ(tmp_path / "out/cases.csv", "dice") == {"liver": [1], "spleen": [1]}


@pytest.mark.slow
def test_a_model_s_own_training_patients_are_left_out(run, tmp_path, trained, data):
    held_out = sorted(json.loads((trained / "splits_final.json").read_text())[0]["val"])
    assert run(f"predict {trained} {data} new")[0] == 0
    assert json.loads((tmp_path / "new/dataset.json").read_text())["labels"] == {"background": 0, "ball": 1, "cube": 2}
    status, said = run(f"compare {data} out new=new old={data}/labelsTr")
    assert status == 0 and "8 of 10 cases are of patients that a model was trained on, and are left out" in said
    assert sorted({row["case"] for row in rows(tmp_path / "out/cases.csv")}) == held_out
    assert run(f"score new {data} scores")[0] == 0
    assert [row["n"] for row in rows(tmp_path / "scores/summary.csv")] == ["2", "2"]
    for case in held_out:
        (tmp_path / "new" / f"{case}.nii.gz").unlink()
    status, said = run(f"compare {data} out new=new old={data}/labelsTr")
    assert status == 1 and "the comparison would be biased" in said

    (mask, *_) = sorted(tmp_path.glob("new/*.nii.gz"))
    write_scan(tmp_path / "ct", np.arange(20 * 22 * 18).reshape(20, 22, 18) % 99, spacing=(1.5, 1.5, 2))
    assert run(f"convert {mask} ct dicom --format rtstruct --repair by_index")[0] == 0
    assert run("convert dicom ct back --format nifti --separate")[0] == 0
    status, said = run("compare dicom again a=back b=back --images ct")
    assert status == 1 and "1 of 1 cases are of patients that a model was trained on" in said


def save_masks(root, scan, **cases):
    for case, names in cases.items():
        for index, name in enumerate(names):
            mask = box((3 * index, 3 * index + 2), (1, 5), (1, 4), shape=scan.array.shape)
            save(root / case / f"{name}.nii.gz", mask, LPS @ scan.matrix)


def test_a_case_s_only_mask_keeps_its_name_and_no_report_has_the_patient_s_id(run, tmp_path):
    scans = [write_scan(tmp_path / "ct" / str(number), PatientID=f"MRN471{number}") for number in (0, 1)]
    save_masks(tmp_path / "masks", scans[0], MRN4710=["Herz", "Lunge"], MRN4711=["Lunge"])
    assert run("convert masks ct dicom --format rtstruct")[0] == 0
    structures = pydicom.dcmread(tmp_path / "dicom" / f"{scans[1].series().case}.rtstruct.dcm").StructureSetROISequence
    assert [structure.ROIName for structure in structures] == ["Lunge"]
    ramp(scans[1])
    for line in ("score dicom masks out --images ct", "dvh ct masks doses --images ct"):
        assert run(line)[0] == 0
    assert not any("MRN" in path.read_text() for folder in ("out", "doses") for path in tmp_path.glob(f"{folder}/*.*"))
    status, said = run(f"score masks/MRN4711 dicom/{scans[0].series().case}.rtstruct.dcm other --images ct")
    assert status == 1 and "no reference is drawn on the same series" in said


def test_names_pair_in_any_spelling_and_a_sign_sets_a_structure_apart(run, tmp_path):
    scan = write_scan(tmp_path / "ct")
    names = ["PTV+5", "PTV - 5", "PTV>50", "(CTV) boost", "Kidney_L"]
    scan.draw({name: scan.box((3 * index, 3 * index + 2), (1, 5), (1, 4)) for index, name in enumerate(names)})
    assert run("convert ct ct apart --format nifti --separate")[0] == 0
    save_masks(tmp_path / "other", scan, MRN4711=["ptv+5", "ptv_5", "PTV above 50", "ctv_boost", "left kidney"])
    for sides in (("apart", "ct"), ("ct", "apart"), ("other", "ct"), ("apart", "other")):
        assert [row.dice for row in voxmix.score(*sides, images="ct")] == [1] * 5, sides
    save_masks(tmp_path / "foreign", scan, MRN4711=["Niere", "Leber"])
    with pytest.raises(VoxmixError, match=r"the predictions have no .*, only Leber, Niere"):
        voxmix.score("foreign", "other", images="ct")


def test_a_segment_is_never_taken_for_the_organ_of_its_value(run, tmp_path):
    save_segments(tmp_path / "data/labels/c.seg.nrrd", {"Sigmoid": box((1, 6), (1, 6), (1, 6))}, np.eye(4))
    save(tmp_path / "data/images/c.nii", np.indices((20, 20, 10), np.float32)[0], np.eye(4))
    (tmp_path / "data/dataset.json").write_text('{"labels": {"rectum": 1}}')
    for line in ("dvh data/images/c.nii data out", "check data"):
        status, said = run(line)
        assert status == 1 and "its segment 'Sigmoid' has the value of rectum" in said


def test_a_region_is_not_scored_without_a_part_that_has_another_name():
    kidney, tumour, cyst = (box((start, start + 4), (1, 6), (1, 6)) for start in (1, 5, 9))
    labels = {"labels": {"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}, "regions_class_order": [1, 3, 2]}
    with pytest.raises(VoxmixError, match=r"has no masses, and no rest of masses to make it of. It has cyst"):
        voxmix.score(
            {"kidney": kidney, "tumor": tumour, "cyst": cyst}, kidney + 2 * tumour + 3 * cyst, np.eye(4), labels
        )


def test_a_contour_that_reaches_into_ignored_voxels_has_no_dose(run, tmp_path):
    save(tmp_path / "ref/c.nii", box((2, 6), (2, 8), (2, 4)) + 2 * box((6, 20), (0, 20), (0, 10)))
    save(tmp_path / "pred/c.nii", box((2, 14), (2, 8), (2, 4)))
    save(tmp_path / "dose.nii", np.indices((20, 20, 10), np.float32)[0])
    (tmp_path / "ref/dataset.json").write_text('{"labels": {"rectum": 1, "ignore": 2}}')
    assert run("score pred ref out --dose dose.nii")[0] == 0
    doses = [(row["dmax_gy"], row["reason"]) for row in rows(tmp_path / "out/dose.csv")]
    assert doses == [("", "partly in voxels that nobody has annotated")] * 2


def test_no_set_gains_by_leaving_an_organ_out(run, tmp_path):
    scan = write_scan(tmp_path / "ct")
    scan.draw(
        {name: scan.box((3 * index, 3 * index + 2), (1, 5), (1, 4)) for index, name in enumerate(["Cord", "Eye"])}
    )
    save_masks(tmp_path / "few", scan, MRN4711=["cord"])
    save_masks(tmp_path / "all", scan, MRN4711=["cord", "eye"])
    assert run("compare ct out few=few all=all")[0] == 0
    assert [row["status"] for row in rows(tmp_path / "out/cases.csv")] == ["ok", "missed", "ok", "ok"]
    status, said = run("score all few other")
    assert status == 0 and "1 predicted contour without a reference, NOT scored: eye" in said


def test_exchanged_values_are_refused_unless_a_description_names_them(run, tmp_path):
    liver, spleen = box((1, 6), (1, 6), (1, 6)), box((10, 16), (1, 6), (1, 6))
    save(tmp_path / "ref/c.nii", liver + 2 * spleen)
    save(tmp_path / "pred/fold_0/c.nii", 2 * liver + spleen)
    (tmp_path / "ref/dataset.json").write_text('{"labels": {"liver": 1, "spleen": 2}}')
    status, said = run("score pred ref out")
    assert status == 1 and "Put a dataset.json beside those masks" in said
    assert [row.dice for row in voxmix.score("pred", "ref", labels="ref/dataset.json")] == [0, 0]
    (tmp_path / "pred/fold_0/dataset.json").write_text('{"labels": {"liver": 2, "spleen": 1}}')
    assert [row.dice for row in voxmix.score("pred", "ref")] == [1, 1]
    assert run("score pred ref out --dose ref")[0] == 1  # a label map is not its own dose


def test_contours_on_thicker_slices_than_a_mask_need_their_series(run, tmp_path):
    scan = write_scan(tmp_path / "ct", spacing=(2, 2, 3))
    scan.draw({"Rectum": scan.box((1, 6), (1, 6), (1, 4))}).rename(tmp_path / "RS.dcm")
    save(tmp_path / "rectum.nii", box((1, 6), (1, 6), (2, 11), shape=(16, 12, 15)), LPS @ scan.matrix / [1, 1, 3, 1])
    with pytest.raises(VoxmixError, match=r"thicker slices than the mask has. Give its series with --images"):
        voxmix.score("rectum.nii", "RS.dcm", labels={1: "rectum"})
